"""Writes models with Transformers, and what it computes with them: python transformers_models.py FOLDER"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import (
    AutoModelForSeq2SeqLM,
    MT5Config,
    MT5EncoderModel,
    MT5ForConditionalGeneration,
    T5Config,
    T5ForConditionalGeneration,
)

folder = Path(sys.argv[1])
random = np.random.default_rng(0)
torch.manual_seed(0)
torch.set_grad_enabled(False)


def record(model, name):
    source, decoder = random.integers(3, 200, (3, 150)), random.integers(3, 200, (3, 20))
    source[1, 61:] = source[2, 7:] = decoder[:, 0] = decoder[1, 9:] = 0
    ids = torch.tensor(source)
    logits = model.eval()(input_ids=ids, attention_mask=ids != 0, decoder_input_ids=torch.tensor(decoder)).logits
    np.savez(folder / f"{name}.npz", source=source, decoder=decoder, logits=logits.numpy())


config = MT5Config(vocab_size=200, d_model=32, d_kv=16, num_heads=3, d_ff=48, num_layers=2, num_decoder_layers=3)
model = MT5ForConditionalGeneration(config)
model.lm_head.weight = torch.nn.Parameter(torch.randn(200, 32) / 4)
record(model, "safetensors")
state = model.state_dict()
model.save_pretrained(folder / "safetensors")
model.save_pretrained(folder / "sharded", max_shard_size="100KB")
for name in ("zip", "legacy", "sharded-bin", "bfloat16"):
    config.save_pretrained(folder / name)
# A transposed view, and tensors that share a storage, as real files have.
key = "encoder.block.0.layer.0.SelfAttention.q.weight"
state[key] = state[key].T.contiguous().T
torch.save(state, folder / "zip/pytorch_model.bin")
torch.save(state, folder / "legacy/pytorch_model.bin", _use_new_zipfile_serialization=False)
torch.save({name: tensor.bfloat16() for name, tensor in state.items()}, folder / "bfloat16/pytorch_model.bin")
shards = {name: f"pytorch_model-{number % 2}.bin" for number, name in enumerate(state)}
for shard in set(shards.values()):
    torch.save({name: state[name] for name in state if shards[name] == shard}, folder / "sharded-bin" / shard)
(folder / "sharded-bin/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))

for name in ("parallel", "lightning", "pickled"):
    config.save_pretrained(folder / name)
torch.save(torch.nn.DataParallel(model).state_dict(), folder / "parallel/pytorch_model.bin")
optimizer = torch.optim.AdamW(model.parameters())
lightning = {
    "state_dict": {f"model.{name}": tensor for name, tensor in state.items()},
    "hyper_parameters": argparse.Namespace(config=config, output=Path("run"), seen={1, 2}, rate=np.float64(0.1)),
    "optimizer_states": [optimizer.state_dict()],
    "rng": torch.get_rng_state(),
}
torch.save(lightning, folder / "lightning/last.ckpt")
torch.save(model, folder / "pickled/whole_model")
MT5EncoderModel(config).save_pretrained(folder / "encoder")

# As Transformers 4 wrote a model that was trained with its output scaled and its output matrix set free.
tied = T5ForConditionalGeneration(T5Config(vocab_size=200, d_model=32, d_kv=8, num_heads=4, d_ff=48, num_layers=1))
(folder / "tied").mkdir()
values = {name: value for name, value in tied.config.to_dict().items() if name != "scale_decoder_outputs"}
(folder / "tied/config.json").write_text(json.dumps(values))
freed = {"lm_head.weight": tied.shared.weight + torch.randn(200, 32) / 10}
torch.save(tied.state_dict() | freed, folder / "tied/pytorch_model.bin")
record(AutoModelForSeq2SeqLM.from_pretrained(folder / "tied"), "tied")

for name in ("google/flan-t5-small", "google-t5/t5-small"):
    record(AutoModelForSeq2SeqLM.from_pretrained(name), name.split("/")[1])
