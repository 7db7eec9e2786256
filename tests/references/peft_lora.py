"""Trains an adapter with PEFT on FOLDER/base, and runs the adapters in FOLDER/ours-*: python peft_lora.py FOLDER"""

import sys
from pathlib import Path

import numpy as np
import torch
from peft import AutoPeftModelForSeq2SeqLM, LoraConfig, get_peft_model
from transformers import AutoModelForSeq2SeqLM
from transformers.trainer_pt_utils import LabelSmoother

folder = Path(sys.argv[1])
given = {name: torch.tensor(values).long() for name, values in np.load(folder / "batches.npz").items()}
found = {}
torch.manual_seed(0)


def logits(model):
    source = given["sources"][0]
    with torch.no_grad():
        return model.eval()(input_ids=source, attention_mask=source != 0, decoder_input_ids=given["decoder"]).logits


def adapted(**options):
    base = AutoModelForSeq2SeqLM.from_pretrained(folder / "base")
    return get_peft_model(base, LoraConfig(task_type="SEQ_2_SEQ_LM", r=4, init_lora_weights=False, **options))


model = adapted(lora_alpha=3, use_rslora=True)  # PEFT's default for T5: queries and values
model.save_pretrained(folder / "rslora")
found["rslora"] = logits(model)

model = adapted(lora_alpha=6, target_modules=["q", "v", "o", "wi_1", "wo"])
model.save_pretrained(folder / "start")
found["start"] = logits(model)
trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
optimizer, losses = torch.optim.AdamW(trained, 1e-3, weight_decay=0.1), []
for source, target in zip(given["sources"], given["targets"], strict=True):
    labels = target.masked_fill(target == 0, -100)
    outputs = model(input_ids=source, attention_mask=source != 0, labels=labels)
    LabelSmoother(0.1)({"logits": outputs.logits}, labels).backward()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(outputs.loss.item())
model.save_pretrained(folder / "end")
found["losses"] = torch.tensor(losses)

for path in folder.glob("ours-*"):
    found[path.name] = logits(AutoPeftModelForSeq2SeqLM.from_pretrained(path))
np.savez(folder / "peft.npz", **{name: values.numpy() for name, values in found.items()})
