"""The generator as a tf.data.Dataset."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from t5_finetune.errors import UserError
from t5_finetune.feed.generator import as_example
from t5_finetune.feed.layout import padded
from t5_finetune.feed.updates import batched
from t5_finetune.machine.tensorflow import configure, tf


def to_dataset(examples: Iterable[Any], batch_size: int, count: int | None) -> Any:
    if batch_size < 1:
        raise UserError("batch_size must be at least 1.")
    configure()

    # Batching in Python costs one call from TensorFlow a batch, where `padded_batch` would cost one an example.
    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for batch in batched(map(as_example, examples), batch_size):
            yield padded([source for source, _ in batch]), padded([target for _, target in batch])

    dataset = tf.data.Dataset.from_generator(batches, output_signature=(tf.TensorSpec((None, None), tf.int32),) * 2)
    if count is not None:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(-(-count // batch_size)))
    return dataset.prefetch(4)
