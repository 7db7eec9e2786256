"""Tries the fused attention kernel on the user's own card, and lets training use it only if it equals the plain one."""

import os
import platform
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import psutil
from keras import ops

from t5_finetune.console import excerpt, say
from t5_finetune.engines.base import Engine
from t5_finetune.files import cache_folder
from t5_finetune.model.attention import Attention, attend
from t5_finetune.model.batch import Tensor, Weights
from t5_finetune.model.config import ModelConfig
from t5_finetune.model.fused_attention import fused_attend

_TOLERANCE = 0.04  # of the plain result's norm. Rounding to bfloat16 stays under 0.01
_LONGEST = 512  # the plain kernel's memory grows with the square of this


class _Case(NamedTuple):
    query: Tensor  # [rows, heads, length, head_dim]
    key: Tensor
    value: Tensor
    upstream: Tensor
    query_lengths: Tensor
    key_lengths: Tensor
    bias: Tensor | None


class _Cases(NamedTuple):
    encoder: _Case
    decoder: _Case
    cross: _Case


def _cases(config: ModelConfig, source_length: int, target_length: int) -> _Cases:
    """Each has a full row, a short one, and one that only fills the batch."""
    random = np.random.default_rng(0)

    def case(queries: int, keys: int, has_bias: bool) -> _Case:
        query, key, value, upstream = (
            random.standard_normal((3, config.heads, length, config.head_dim), np.float32)
            for length in (queries, keys, keys, queries)
        )
        query_lengths, key_lengths = (np.array([n, n // 2 + 1, 0], np.int32) for n in (queries, keys))
        bias = random.standard_normal((config.heads, queries, keys), np.float32) if has_bias else None
        return _Case(query / np.float32(config.head_dim**0.5), key, value, upstream, query_lengths, key_lengths, bias)

    return _Cases(
        case(source_length, source_length, True),
        case(target_length, target_length, True),
        case(target_length, source_length, config.cross_position_bias),
    )


def _output_and_gradients(engine: Engine, kernel: Callable, case: _Case, causal: bool) -> list[Tensor]:
    """With zeros for padding, which the model never reads."""

    def real(values: Tensor, lengths: Tensor) -> Tensor:
        is_real = ops.arange(values.shape[2], dtype="int32")[:, None] < lengths[:, None, None, None]
        return ops.where(is_real, ops.cast(values, "float32"), 0.0)

    def output_of(arguments: list[Tensor]) -> Tensor:
        attention = Attention(causal=True) if causal else Attention(case.key_lengths, query_lengths=case.query_lengths)
        attention = attention._replace(bias=arguments[3] if case.bias is not None else None)
        return real(kernel(*(ops.cast(tensor, "bfloat16") for tensor in arguments[:3]), attention), case.query_lengths)

    arguments = [case.query, case.key, case.value, *([] if case.bias is None else [case.bias])]
    query, key, value, *bias = engine.pullback(output_of, arguments, case.upstream)
    real_keys = partial(real, lengths=case.key_lengths)
    return [output_of(arguments), real(query, case.query_lengths), real_keys(key), real_keys(value), *bias]


def _norms(engine: Engine, weights: Weights, cases: _Cases) -> Tensor:
    """[results, 2]: of the plain kernel's, and of the fused one's difference from it."""
    norms = []
    for name, case in cases._asdict().items():
        plain, fused = (
            _output_and_gradients(engine, kernel, case, causal=name == "decoder")
            for kernel in (attend, partial(fused_attend, engine.custom_call))
        )
        for wanted, found in zip(plain, fused, strict=True):
            norms.append(ops.stack([ops.sqrt(ops.sum(ops.square(part))) for part in (wanted, found - wanted)]))
    return ops.stack(norms)


def fused_attention_fault(engine: Engine, config: ModelConfig, source_length: int, target_length: int) -> str | None:
    """None if, on every replica, outputs and gradients equal the plain kernel's."""
    cases = _cases(config, min(source_length, _LONGEST), min(target_length, _LONGEST))
    try:
        norms = np.array(engine.replicate(partial(_norms, engine), {})([cases] * len(engine.devices)))
    except Exception as error:  # each compiler and each release of cuDNN has its own kinds
        reason = str(error).rpartition('\n  File "')[2].split("\n\n", 1)[-1]  # TensorFlow begins with a traceback
        return f"it fails with {type(error).__name__}: {excerpt(reason, 160)}"
    # Written so that a NaN, or a result of nothing but zeros, fails too.
    return None if (norms[..., 1] < _TOLERANCE * norms[..., 0]).all() else "its results differ"


def _guarded_fault(engine: Engine, config: ModelConfig, source_length: int, target_length: int) -> str | None:
    """A kernel can also end the process. A note that is left during the check tells the next run so."""
    notes = cache_folder("attention")
    for note in notes.glob(f"{platform.node()} {engine.name} *"):
        if not psutil.pid_exists(int(note.name.split()[-1])):
            return f"an earlier run ended while it did so. Delete '{note}' to try again"
    note = notes / f"{platform.node()} {engine.name} {os.getpid()}"
    note.touch()
    try:
        return fused_attention_fault(engine, config, source_length, target_length)
    finally:
        note.unlink(missing_ok=True)


def use_fused_attention(engine: Engine, config: ModelConfig, source_length: int, target_length: int) -> bool:
    fault = _guarded_fault(engine, config, source_length, target_length)
    if fault:
        say(f"Attention uses plain products, which are slower. cuDNN's kernel was tried on this card, and {fault}.")
    return fault is None
