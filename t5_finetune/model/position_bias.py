"""T5's relative position bias."""

import numpy as np
from keras import ops

from t5_finetune.model.batch import Tensor
from t5_finetune.model.config import ModelConfig


def position_buckets(offsets: np.ndarray, config: ModelConfig, bidirectional: bool) -> np.ndarray:
    """The bucket of each key position less query position: exact when near, logarithmic when far."""
    count = config.position_buckets // (2 if bidirectional else 1)
    distance = np.abs(offsets) if bidirectional else np.maximum(-offsets, 0)
    exact = count // 2
    far = np.log(np.maximum(distance, exact) / exact) / np.log(config.max_distance / exact) * (count - exact)
    # The nudge keeps a distance that lies exactly on a boundary in the upper bucket.
    bucket = np.where(distance < exact, distance, np.minimum(exact + (far + 1e-9).astype(int), count - 1))
    return bucket + count * (offsets > 0) if bidirectional else bucket


def position_bias(table: Tensor, queries: int, keys: int, config: ModelConfig, bidirectional: bool) -> Tensor:
    """[heads, query, key], by a small product and reshapes, so that its gradient needs no scatter."""
    offsets = queries + keys - 1
    buckets = position_buckets(np.arange(1 - queries, keys + 1), config, bidirectional)
    one_hot = np.eye(config.position_buckets, dtype=np.float32)[buckets]
    by_offset = ops.einsum("bh,ob->ho", table, one_hot)  # [heads, offsets + 1]
    # Rows that repeat with period offsets + 1, read with period offsets, each start one place later.
    repeated = ops.reshape(
        ops.broadcast_to(by_offset[:, None], (config.heads, queries, offsets + 1)), (config.heads, -1)
    )
    return ops.reshape(repeated[:, : queries * offsets], (config.heads, queries, offsets))[:, :, queries - 1 :]
