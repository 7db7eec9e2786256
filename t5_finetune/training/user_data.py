"""The data that users give the model's methods, in the forms that the trainer and the predictor take."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from t5_finetune.errors import UserError
from t5_finetune.feed.examples import Example, as_example
from t5_finetune.feed.generator import DataGenerator
from t5_finetune.model.config import ModelConfig
from t5_finetune.workers import batched

RAN_OUT = "The data ran out. For several epochs, pass something that can be iterated again."


def _is_batched_dataset(data: Any) -> bool:
    if not hasattr(data, "element_spec"):
        return False
    specs = data.element_spec
    if not isinstance(specs, tuple) or len(specs) != 2 or not all(hasattr(spec, "shape") for spec in specs):
        raise UserError(f"A dataset must yield (source_ids, target_ids), and this one yields {specs}.")
    return specs[0].shape.rank == 2


class UserData:
    """A tf.data.Dataset of padded batches, or any iterable of examples. Each iteration is a new pass over it."""

    def __init__(self, data: Any, batch_size: int, config: ModelConfig) -> None:
        self._data, self._batch_size, self._config = data, batch_size, config
        self._is_batched = _is_batched_dataset(data)

    def __iter__(self) -> Iterator[list[Example]]:
        if not self._is_batched:
            return batched((as_example(item, self._config) for item in self._data), self._batch_size)
        return (
            [as_example(pair, self._config) for pair in zip(sources.numpy(), targets.numpy(), strict=True)]
            for sources, targets in self._data
        )

    def batch_count(self) -> int | None:
        try:
            return len(self._data) if self._is_batched else -(-len(self._data) // self._batch_size)
        except TypeError:
            return None

    def again_and_again(self) -> Iterator[list[Example]]:
        while True:
            batches = iter(self)
            if (first := next(batches, None)) is None:
                raise UserError(RAN_OUT)
            yield first
            yield from batches


def generator_of(data: Any) -> DataGenerator | None:
    """The data, or what its dataset was made from."""
    generator = getattr(data, "generator", data)
    return generator if isinstance(generator, DataGenerator) else None


def as_texts(texts: Any) -> list[str]:
    """A string, any iterable of strings, or a DataFrame with one column."""
    if isinstance(texts, str):
        return [texts]
    if hasattr(texts, "columns"):  # iterating over it would give the columns' names
        if len(texts.columns) != 1:
            raise UserError(f"generate takes one column of texts. Choose one of {list(texts.columns)}.")
        texts = texts[texts.columns[0]]
    listed = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, Mapping) else [texts]
    for number, text in enumerate(listed):
        if not isinstance(text, str):
            raise UserError(f"generate takes a string, or a list of strings. Item {number} is {text!r:.100}.")
    return listed


def zipped(sources: Any, targets: Any) -> list[tuple[Any, Any]]:
    """Keras's `x` and `y` as examples."""
    if not (isinstance(sources, Sized) and isinstance(targets, Sized)) or len(sources) != len(targets):
        raise UserError("With `y`, `x` holds the sources' ids and `y` as many targets' ids.")
    return list(zip(sources, targets, strict=True))  # type: ignore[call-overload]


def split_off(data: Any, share: float) -> tuple[Any, Any]:
    """As Keras's validation_split: the examples to train on, and the last ones to validate on."""
    if not isinstance(data, DataGenerator | Sequence):
        raise UserError("validation_split needs a DataGenerator or a list. With a dataset, give validation_data.")
    kept = int(len(data) * (1 - share))
    if not 0 < kept < len(data):
        raise UserError(f"validation_split={share} leaves one part of {len(data):,} examples empty.")
    if isinstance(data, DataGenerator):
        return data.with_pairs(data.pairs[:kept]), data.with_pairs(data.pairs[kept:])
    return data[:kept], data[kept:]
