"""An example is a source's ids and a target's, with their special tokens and no padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from t5_finetune.errors import UserError
from t5_finetune.model.config import ModelConfig

Example = tuple[np.ndarray, np.ndarray]
_IGNORED_LABEL = -100  # what Transformers pads labels with


def lengths_of(examples: Sequence[Example]) -> np.ndarray:
    """[examples, 2]: the source's and the target's."""
    return np.array([(len(source), len(target)) for source, target in examples], np.int64).reshape(-1, 2)


def padded(sequences: Sequence[Any], rows: int = 0, length: int = 0, pad_id: int = 0) -> np.ndarray:
    ids = np.full((rows or len(sequences), length or max(map(len, sequences))), pad_id, np.int32)
    for row, sequence in zip(ids, sequences, strict=False):
        row[: len(sequence)] = sequence
    return ids


def _without_padding(ids: np.ndarray, config: ModelConfig) -> np.ndarray:
    is_text = (ids != config.pad_id) & (ids != _IGNORED_LABEL)
    if not is_text.any():
        raise UserError("An example's source or target is all padding.")
    first, last = np.flatnonzero(is_text)[[0, -1]]
    # A model that pads with its end token still needs one of them.
    keeps_end = config.pad_id == config.end_id and config.end_id in ids[last + 1 : last + 2]
    return ids[first : last + 1 + keeps_end]


def as_example(item: Any, config: ModelConfig) -> Example:
    """What a user's own generator yielded: checked, and without any padding at either end."""
    try:
        source, target = (np.asarray(side) for side in item)
        usable = all(side.ndim == 1 and side.size and side.dtype.kind in "iuf" for side in (source, target))
    except (TypeError, ValueError):
        usable = False
    if not usable:
        raise UserError(
            "A generator must yield (source_ids, target_ids) for one example at a time, as two flat lists of "
            f"integers with no batching; batches are made for you. It yielded {item!r:.100}"
        )
    return _without_padding(source.astype(np.int32), config), _without_padding(target.astype(np.int32), config)


def without_start(examples: Sequence[Example], config: ModelConfig) -> list[Example]:
    """Targets as labels. T5-PEGASUS's begin with the start token, [CLS], which is fed but not predicted."""
    return [
        (source, target[1:] if len(target) > 1 and target[0] == config.start_id else target)
        for source, target in examples
    ]


def check_ids(ids: np.ndarray, config: ModelConfig) -> None:
    """XLA clamps an index that is out of range, so a wrong tokenizer would otherwise go unnoticed."""
    if ids.size and not 0 <= ids.min() <= ids.max() < config.vocab_size:
        raise UserError(
            f"Token ids run from {ids.min()} to {ids.max()}, but the model has {config.vocab_size:,} tokens. "
            "Use the model's own tokenizer."
        )
