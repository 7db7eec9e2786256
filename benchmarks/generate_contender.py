"""One contender's part in benchmarks.generate. All go from strings to strings, on inputs sorted by length."""

import os
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from typing import Any

from benchmarks.harness import serve
from t5_finetune.feed.examples import batched
from t5_finetune.settings.data import Reading
from t5_finetune.text.reading.pairs import PairFile

Generate = Callable[[list[str], int], list[str]]


def ours(job: dict[str, Any]) -> Generate:
    from t5_finetune import load_model

    model = load_model(job["model"], backend=job["contender"])
    settings = {name: job[name] for name in ("batch_size", "max_source_length", "max_length", "min_length")}
    return lambda texts, beams: model.generate(texts, beams=beams, **settings)


def theirs(job: dict[str, Any]) -> Generate:
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer, device = AutoTokenizer.from_pretrained(job["model"]), "cuda" if torch.cuda.is_available() else "cpu"
    if job["contender"] == "transformers":
        model = AutoModelForSeq2SeqLM.from_pretrained(job["model"]).to(device)

        def decode(sources: list[list[int]], beams: int) -> Any:
            batch = tokenizer.pad({"input_ids": sources}, return_tensors="pt").to(device)
            return model.generate(
                **batch, num_beams=beams, max_new_tokens=job["max_length"], min_new_tokens=job["min_length"]
            )
    else:
        import ctranslate2

        with tempfile.TemporaryDirectory() as folder:
            ctranslate2.converters.TransformersConverter(job["model"]).convert(folder, force=True)
            translator = ctranslate2.Translator(folder, device, compute_type="float32", intra_threads=os.cpu_count())

        def decode(sources: list[list[int]], beams: int) -> Any:
            limits = {"max_decoding_length": job["max_length"], "min_decoding_length": job["min_length"]}
            results = translator.translate_batch(
                list(map(tokenizer.convert_ids_to_tokens, sources)), beam_size=beams, **limits
            )
            return [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]

    def generate(texts: list[str], beams: int) -> list[str]:
        sources = tokenizer(texts, truncation=True, max_length=job["max_source_length"]).input_ids
        outputs: dict[int, str] = {}
        for group in batched(sorted(range(len(texts)), key=lambda index: -len(sources[index])), job["batch_size"]):
            decoded = tokenizer.batch_decode(
                decode([sources[index] for index in group], beams), skip_special_tokens=True
            )
            outputs.update(zip(group, decoded, strict=True))
        return [outputs[index] for index in range(len(texts))]

    return generate


def contend(job: dict[str, Any]) -> dict[str, Any]:
    file = PairFile(job["data"], Reading(source_column=job["source_column"]), targets=False)
    texts = [record.source for record in islice(file, job["texts"])]
    generate = (ours if job["contender"] in ("tensorflow", "jax") else theirs)(job)
    results = {}
    for beams in (1, 4):
        start = time.perf_counter()
        generate(sorted(texts, key=len)[-job["batch_size"] :], beams)
        warm = time.perf_counter()
        outputs = generate(texts, beams)
        results[str(beams)] = {"warm_up": warm - start, "seconds": time.perf_counter() - warm, "outputs": outputs}
    return results


if __name__ == "__main__":
    serve(contend)
