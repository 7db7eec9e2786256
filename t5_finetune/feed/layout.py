"""From the examples of one update to arrays of fixed shapes.

Each side of a batch holds its real tokens end to end, and the two index arrays that move them to and from the
[rows, length] grid of attention. Sources [5, 6, 1] and [7, 1], with length 3 and room for 6 tokens:

    ids    [5, 6, 1, 7, 1,  0]
    cell   [0, 1, 2, 3, 4, -1]      each token's place in the grid
    token  [0, 1, 2, 3, 4, -1]      each grid cell's token
    mask   [[1, 1, 1], [1, 1, 0]]
    keys   one word a token, from which its dropout masks are hashed
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from t5_finetune.errors import UserError
from t5_finetune.model.config import ModelConfig

Example = tuple[np.ndarray, np.ndarray]  # source ids, target ids
Batch = dict[str, Any]


class Shape(NamedTuple):
    """What one compiled pass holds on one replica."""

    rows: int
    source_length: int
    target_length: int
    source_tokens: int
    target_tokens: int


def without_start(examples: Sequence[Example], config: ModelConfig) -> list[Example]:
    """Targets as labels. T5-PEGASUS's begin with the start token, [CLS], which is fed but not predicted."""
    return [
        (source, target[1:] if len(target) > 1 and target[0] == config.start_id else target)
        for source, target in examples
    ]


def lengths_of(examples: Sequence[Example]) -> np.ndarray:
    return np.array([(len(source), len(target)) for source, target in examples], np.int64).reshape(-1, 2)


def check_ids(ids: np.ndarray, config: ModelConfig) -> None:
    """XLA clamps an index that is out of range, so a wrong tokenizer would otherwise go unnoticed."""
    if ids.size and not 0 <= ids.min() <= ids.max() < config.vocab_size:
        raise UserError(
            f"Token ids run from {ids.min()} to {ids.max()}, but the model has {config.vocab_size:,} tokens. "
            "Use the model's own tokenizer."
        )


def _hash(words: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def _side(sequences: list[np.ndarray], seeds: np.ndarray, rows: int, length: int, tokens: int) -> Batch:
    lengths = np.zeros(rows, np.int64)
    lengths[: len(sequences)] = [len(sequence) for sequence in sequences]
    mask = np.arange(length) < lengths[:, None]
    cells = np.flatnonzero(mask)
    real = len(cells)
    ids, cell, keys = np.zeros(tokens, np.int32), np.full(tokens, -1, np.int32), np.zeros(tokens, np.uint32)
    token = np.full(rows * length, -1, np.int32)
    if real:
        ids[:real], cell[:real], token[cells] = np.concatenate(sequences), cells, np.arange(real)
        keys[:real] = _hash(seeds[cells // length] + (cells % length).astype(np.uint64)) >> np.uint64(32)
    return {"ids": ids, "cell": cell, "token": token, "mask": mask, "keys": keys}


def lay_out(
    examples: Sequence[Example], chosen: Sequence[int], shape: Shape, config: ModelConfig, seed: int = 0, step: int = 0
) -> Batch:
    """One replica's pass over the `chosen` examples of an update, whose targets have no start token."""
    update = _hash(np.array([seed << 32 | step], np.uint64))
    seeds = _hash(update + np.arange(2, dtype=np.uint64)[:, None] + 2 * np.array(chosen, np.uint64))
    source = _side([examples[i][0] for i in chosen], seeds[0], shape.rows, shape.source_length, shape.source_tokens)
    target = _side([examples[i][1] for i in chosen], seeds[1], shape.rows, shape.target_length, shape.target_tokens)
    check_ids(np.concatenate([source["ids"], target["ids"]]), config)
    labels = np.where(target["cell"] >= 0, target["ids"], -1).astype(np.int32)
    first = target["cell"] % shape.target_length == 0
    target["ids"] = np.where(first, config.start_id, np.roll(target["ids"], 1)).astype(np.int32)
    return {"source": source, "target": target, "labels": labels}


def padded(sequences: Sequence[Any], rows: int = 0, length: int = 0, dtype: type = np.int32) -> np.ndarray:
    ids: np.ndarray = np.zeros((rows or len(sequences), length or max(map(len, sequences))), dtype)
    for row, sequence in zip(ids, sequences, strict=False):
        row[: len(sequence)] = sequence
    return ids
