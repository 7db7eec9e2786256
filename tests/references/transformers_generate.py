"""Runs jobs on Hugging Face folders: python transformers_generate.py JOBS.json RESULTS.json"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

results = []
for job in json.loads(Path(sys.argv[1]).read_text()):
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(job["model"]), AutoTokenizer.from_pretrained(job["model"])
    batch = tokenizer(job["texts"], padding=True, return_tensors="pt", return_token_type_ids=False)
    ids = model.generate(**batch, **job.get("options", {}))
    with torch.no_grad():
        logits = model(**batch, decoder_input_ids=ids[: len(job["texts"])]).logits[:, :, :200]
    result = {"source": batch.input_ids.tolist(), "ids": ids.tolist(), "logits": logits.tolist()}
    result["texts"] = tokenizer.batch_decode(ids, skip_special_tokens=True)
    if job.get("ctranslate2"):
        import ctranslate2

        with tempfile.TemporaryDirectory() as converted:
            ctranslate2.converters.TransformersConverter(job["model"]).convert(converted, force=True)
            sources = [tokenizer.convert_ids_to_tokens(tokenizer(text).input_ids) for text in job["texts"]]
            banned = [[token] for token in tokenizer.convert_ids_to_tokens(model.generation_config.suppress_tokens)]
            outputs = ctranslate2.Translator(converted).translate_batch(
                sources,
                beam_size=1,
                max_decoding_length=model.generation_config.max_new_tokens,
                suppress_sequences=banned,
            )
            result["ctranslate2"] = [tokenizer.convert_tokens_to_ids(output.hypotheses[0]) for output in outputs]
    results.append(result)
Path(sys.argv[2]).write_text(json.dumps(results))
