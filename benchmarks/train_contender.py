"""One contender's part in benchmarks.train. Each makes a first update, which compiles, and is then timed."""

import importlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import serve
from benchmarks.workloads import WORKLOADS, Workload, as_a_run_deals, examples_of, timed_updates, used_tokens
from t5_finetune.feed import planner
from t5_finetune.feed.examples import Example, lengths_of, padded
from t5_finetune.feed.updates import Update
from t5_finetune.model.config import ModelConfig
from t5_finetune.settings.training import Building
from t5_finetune.training.measure import process_peak_bytes
from t5_finetune.weights.checkpoint import Checkpoint, random_tensors

STARTED = time.perf_counter()


def ours(job: dict[str, Any], workload: Workload, examples: list[Example], updates: list) -> dict[str, Any]:
    """The loop of the commands; or `model.fit`, with tf.data where TensorFlow is the engine."""
    from t5_finetune.engines import start_engine
    from t5_finetune.training.builder import place

    backend, _, through_fit = job["contender"].partition("-")
    settings = Building(backend=backend, precision=job["our_precision"], lora_rank=job["lora_rank"])
    checkpoint, size = Checkpoint(workload.config, random_tensors(workload.config, 0)), workload.batch_size
    is_used = None if through_fit else used_tokens(workload, examples)
    model = place(checkpoint, start_engine(settings), settings, is_used=is_used)
    del checkpoint
    is_balanced = not through_fit and not workload.is_pretraining
    # A run plans its shapes from the data that it trains on, and these are the examples that are timed.
    examples = [example for update in updates for example in update]
    updates = as_a_run_deals(workload, updates, is_balanced)
    if through_fit:
        data = [example for update in updates for example in update]
        if backend == "tensorflow":
            from t5_finetune.feed.dataset import to_dataset

            data = to_dataset(data, size, len(data))
        model.fit(data, batch_size=size, steps_per_epoch=1, verbose=0)
        start = time.perf_counter()
        model.fit(data, batch_size=size, verbose=0)
    else:
        trainer = model.make_trainer()
        trainer.plan(planner.Workload(lengths_of(examples), size, len(updates), is_balanced=is_balanced))
        results = trainer.run(map(Update, [updates[0], *updates]), 0, None)
        next(results)
        start = time.perf_counter()
        list(results)
    seconds = time.perf_counter() - start
    return {"start": start - STARTED, "seconds": seconds, "peak": model.engine.peak_bytes() or process_peak_bytes()}


def transformers_model(config: ModelConfig) -> Any:
    import torch
    from transformers import MT5Config, MT5ForConditionalGeneration

    sizes = {"d_model": config.hidden_dim, "d_ff": config.ffn_dim, "num_heads": config.heads, "d_kv": config.head_dim}
    layers = {"num_layers": config.encoder_layers, "num_decoder_layers": config.decoder_layers}
    model = MT5ForConditionalGeneration(MT5Config(vocab_size=config.vocab_size, use_cache=False, **sizes, **layers))
    # Transformers 5 ties a new model's output matrix, and mT5's is separate.
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) * config.hidden_dim**-0.5)
    return model


def with_lora(model: Any, rank: int | None, precision: str) -> Any:
    """PEFT with our defaults. It too holds the frozen matrices in the compute dtype."""
    if not rank:
        return model
    import peft
    import torch

    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.to(getattr(torch, precision))
    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    return peft.get_peft_model(model, config)


def theirs(job: dict[str, Any], config: ModelConfig, updates: list) -> dict[str, Any]:
    """The arithmetic of Transformers' Trainer, with none of its overhead."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = with_lora(transformers_model(config), job["lora_rank"], job["precision"]).to(device).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 3e-4, weight_decay=0.0, fused=True)
    widths, forward = [0, 0], model
    if job["contender"].endswith("compiled"):  # one shape, so that CUDA graphs apply
        widths = [max(len(example[side]) for update in updates for example in update) for side in (0, 1)]
        forward = torch.compile(model, mode="reduce-overhead" if device == "cuda" else "default")

    def train(some: list) -> None:
        for update in some:
            source, target = (
                torch.tensor(padded([example[side] for example in update], length=widths[side])).long().to(device)
                for side in (0, 1)
            )
            with torch.autocast(device, torch.bfloat16, enabled=job["precision"] == "bfloat16"):
                loss = forward(
                    input_ids=source, attention_mask=source != 0, labels=target.masked_fill(target == 0, -100)
                ).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()

    train(updates[: 3 if device == "cuda" else 1])
    start = time.perf_counter()
    train(updates)
    seconds = time.perf_counter() - start
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else process_peak_bytes()
    return {"start": start - STARTED, "seconds": seconds, "peak": peak}


def keras_hub(job: dict[str, Any], config: ModelConfig, updates: list) -> dict[str, Any]:
    """The same framework's own T5, through Keras's `fit` under XLA, in one shape."""
    import keras
    import keras_hub

    keras.config.set_dtype_policy("float32" if job["precision"] == "float32" else "mixed_bfloat16")
    sizes = config.vocab_size, config.encoder_layers, config.heads, config.hidden_dim, config.ffn_dim, config.head_dim
    backbone = keras_hub.models.T5Backbone(*sizes, activation="gelu", tie_embedding_weights=False)
    model = keras_hub.models.T5Seq2SeqLM(backbone)
    optimizer = keras.optimizers.AdamW(3e-4, weight_decay=0.0, global_clipnorm=1.0)
    model.compile(optimizer=optimizer, weighted_metrics=None, jit_compile=True)
    sources, labels = (padded([example[side] for update in updates for example in update]) for side in (0, 1))
    inputs = {"encoder_token_ids": sources, "encoder_padding_mask": sources != 0}
    inputs |= {"decoder_token_ids": np.pad(labels, ((0, 0), (1, 0)))[:, :-1], "decoder_padding_mask": labels != 0}
    fit = partial(model.fit, inputs, labels, sample_weight=labels != 0, batch_size=len(updates[0]), verbose=0)
    fit(steps_per_epoch=1)
    start = time.perf_counter()
    fit()
    return {"start": start - STARTED, "seconds": time.perf_counter() - start, "peak": process_peak_bytes()}


def _best_seconds(call: Callable[[], Any]) -> float:
    times = []
    for _ in range(6):
        start = time.perf_counter()
        float(call()[0, 0])
        times.append(time.perf_counter() - start)
    return min(times)


def rates(job: dict[str, Any]) -> dict[str, Any]:
    """Of a large product and a large sum."""
    if job["contender"] == "transformers":
        library = importlib.import_module("torch")
        gpu = library.cuda.is_available()
        options = {"dtype": getattr(library, job["precision"]), "device": "cuda" if gpu else "cpu"}
        square, wide = library.ones((8192 if gpu else 2048,) * 2, **options), library.ones((8192, 16384), **options)
        compiled: Any = lambda function: function  # noqa: E731
    else:
        from t5_finetune.engines import start_engine

        engine = start_engine(Building(backend=job["contender"]))
        library = importlib.import_module("keras.ops")
        square, wide = (
            library.ones((8192 if engine.on_gpu else 2048,) * 2, job["precision"]),
            library.ones((8192, 16384), job["precision"]),
        )

        def compiled(function: Callable) -> Callable:
            if job["contender"] == "jax":
                return engine.trace_once(function)
            from t5_finetune.machine.tensorflow import graph

            return graph(function, jit_compile=True)

    product, total = compiled(lambda x: x @ x), compiled(lambda x: library.sum(x, axis=1, keepdims=True))
    size = np.prod(wide.shape) * (2 if job["precision"] == "bfloat16" else 4)
    return {
        "flops": 2 * square.shape[0] ** 3 / _best_seconds(lambda: product(square)),
        "bytes": size / _best_seconds(lambda: total(wide)),
    }


def contend(job: dict[str, Any]) -> dict[str, Any]:
    if job.get("rates"):
        return rates(job)
    workload = WORKLOADS[job["workload"]]
    examples = examples_of(workload, job["data"] and Path(job["data"]))
    updates, name = timed_updates(workload, examples, job["steps"]), job["contender"]
    if name.startswith(("tensorflow", "jax")):
        return ours(job, workload, examples, updates)
    if not name.endswith("grouped"):
        updates = as_a_run_deals(workload, updates, is_balanced=False)
    return (keras_hub if name == "keras-hub" else theirs)(job, workload.config, updates)


if __name__ == "__main__":
    serve(contend)
