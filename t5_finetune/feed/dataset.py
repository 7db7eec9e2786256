"""Examples as a tf.data.Dataset."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from t5_finetune.errors import UserError
from t5_finetune.feed.examples import padded
from t5_finetune.machine.tensorflow import configure, tf
from t5_finetune.workers import batched


def to_dataset(examples: Iterable[Sequence[Any]], batch_size: int, count: int | None, pad_id: int = 0) -> Any:
    if batch_size < 1:
        raise UserError("batch_size must be at least 1.")
    configure()

    # Batching in Python costs one call from TensorFlow a batch, where `padded_batch` would cost one an example.
    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for batch in batched(examples, batch_size):
            sources, targets = zip(*batch, strict=True)
            yield padded(sources, pad_id=pad_id), padded(targets, pad_id=pad_id)

    with tf.device("/CPU:0"):
        dataset = tf.data.Dataset.from_generator(batches, output_signature=(tf.TensorSpec((None, None), tf.int32),) * 2)
        if count is not None:
            dataset = dataset.apply(tf.data.experimental.assert_cardinality(-(-count // batch_size)))
        return dataset.prefetch(4)
