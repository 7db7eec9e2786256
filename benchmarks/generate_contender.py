"""One contender's part in benchmarks.generate and benchmarks.serve. All go from strings to strings."""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

Generate = Callable[[list[str], int, int], list[str]]  # of texts, beams and a peer's batch size


class Job(NamedTuple):
    contender: str  # a library, and after a colon its precision, such as ctranslate2:int8
    model: str
    converted: str  # a folder for CTranslate2's form of the model
    max_source_length: int
    max_length: int
    peer_workers: int  # batches that CTranslate2 runs side by side; they divide the cores


def ours(job: Job, backend: str, precision: str) -> Generate:
    from t5_finetune import load_model

    model = load_model(job.model, backend=backend, precision=precision or "auto")
    settings = {"max_source_length": job.max_source_length, "max_length": job.max_length, "restore": False}
    return lambda texts, beams, batch_size: model.generate(texts, beams=beams, **settings)


def transformers(job: Job, precision: str) -> Generate:
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer, device = AutoTokenizer.from_pretrained(job.model), "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForSeq2SeqLM.from_pretrained(job.model, dtype=precision or "float32").to(device)

    def generate(texts: list[str], beams: int, batch_size: int) -> list[str]:
        sources = tokenizer(texts, truncation=True, max_length=job.max_source_length).input_ids
        order, outputs = sorted(range(len(texts)), key=lambda index: -len(sources[index])), [""] * len(texts)
        for start in range(0, len(texts), batch_size):
            group = order[start : start + batch_size]
            batch = tokenizer.pad({"input_ids": [sources[index] for index in group]}, return_tensors="pt").to(device)
            ids = model.generate(**batch, num_beams=beams, max_new_tokens=job.max_length)
            for index, text in zip(group, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True):
                outputs[index] = text
        return outputs

    return generate


def convert_for_ctranslate2(job: Job) -> None:
    import ctranslate2
    from transformers import AutoTokenizer

    quantization = job.contender.partition(":")[2] or None
    ctranslate2.converters.TransformersConverter(job.model).convert(
        job.converted, quantization=quantization, force=True
    )
    AutoTokenizer.from_pretrained(job.model).backend_tokenizer.save(f"{job.converted}/tokenizer.json")


def ctranslate2(job: Job, precision: str) -> Generate:
    """As it is deployed: without PyTorch, which it imports if it can and which takes seconds to load."""
    import sys

    sys.modules.update(dict.fromkeys(["torch", "transformers"]))  # type: ignore[arg-type]
    from ctranslate2 import Translator
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{job.converted}/tokenizer.json")
    tokenizer.enable_truncation(job.max_source_length)
    ids = tokenizer.get_vocab()
    threads = {"inter_threads": job.peer_workers, "intra_threads": max(1, (os.cpu_count() or 1) // job.peer_workers)}
    translator = Translator(job.converted, "auto", compute_type=precision or "float32", **threads)

    def generate(texts: list[str], beams: int, batch_size: int) -> list[str]:
        sources = [encoding.tokens for encoding in tokenizer.encode_batch(texts)]
        # It sorts the texts by length itself.
        results = translator.translate_batch(
            sources, beam_size=beams, max_batch_size=batch_size, max_decoding_length=job.max_length
        )
        return tokenizer.decode_batch([[ids[token] for token in result.hypotheses[0]] for result in results])

    return generate


_loaded: dict[Job, Generate] = {}


def _timed(job: Job, texts: list[str], beams: int, peer_batch_size: int) -> tuple[float, list[str]]:
    if job not in _loaded:
        name, _, precision = job.contender.partition(":")
        peer = {"transformers": transformers, "ctranslate2": ctranslate2}.get(name)
        _loaded[job] = peer(job, precision) if peer else ours(job, name, precision)
    start = time.perf_counter()
    outputs = _loaded[job](texts, beams, peer_batch_size)
    return time.perf_counter() - start, outputs


def _new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


class Contender:
    """It stays in a process of its own, so that contenders can take turns without loading again."""

    def __init__(self, job: Job) -> None:
        if job.contender.startswith("ctranslate2") and not Path(job.converted, "tokenizer.json").exists():
            with _new_process() as process:
                process.submit(convert_for_ctranslate2, job).result()
        self._job, self._process = job, _new_process()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._process.shutdown()

    def run(self, texts: list[str], beams: int = 1, peer_batch_size: int = 1) -> tuple[float, list[str]]:
        """The seconds taken, and the outputs."""
        return self._process.submit(_timed, self._job, texts, beams, peer_batch_size).result()
