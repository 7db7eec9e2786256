"""Trains only the embedding's rows that the data uses.

Under Adam, a row that no input has gets no gradient and keeps no state, and weight decay moves all such rows by one
factor. So the step takes a small table of the used rows in the embedding's place, and the table is written back
whenever training pauses. The result is that of training the whole embedding.
"""

from collections.abc import Mapping

import keras
import numpy as np
from keras import ops

from t5_finetune.engines.base import Engine, Variables
from t5_finetune.feed.planner import round_up
from t5_finetune.model.batch import Batch, Tensor
from t5_finetune.model.config import ModelConfig
from t5_finetune.model.parameters import Parameter
from t5_finetune.settings.training import Recipe
from t5_finetune.training.optimizers import holding
from t5_finetune.weights.checkpoint import Tensors

WHOLE = "whole_embedding"  # among a step's weights: it lies on the devices too, but the step does not read it
_IDS = "embedding.ids"  # in a checkpoint's optimizer state: the token of each row of the embedding's slots


def rows_to_train(
    is_used: np.ndarray | None, config: ModelConfig, parameters: Mapping[str, Parameter], recipe: Recipe
) -> np.ndarray | None:
    """Their ids, or None for the whole embedding. `is_used` says for each token whether the data has it."""
    # A tied embedding has the output matrix's gradient in every row, and Adafactor's statistics span all rows.
    if is_used is None or config.tied or not parameters["embedding"].trainable or recipe.optimizer == "adafactor":
        return None
    ids = np.union1d(np.flatnonzero(is_used[: config.vocab_size]), [0, config.start_id])  # 0 pads a batch
    count = round_up(len(ids), 3)
    if count >= config.vocab_size:
        return None
    unused = np.setdiff1d(np.arange(config.vocab_size), ids)
    return np.union1d(ids, unused[: count - len(ids)]).astype(np.int32)


def with_state_of_rows(saved: Tensors, ids: np.ndarray | None, vocab_size: int) -> Tensors:
    """An optimizer's saved state, with the embedding's slots cut down or filled up to the rows of `ids`."""
    saved_ids = saved.pop(_IDS, slice(None))
    for name in [name for name in saved if name.startswith("embedding.")]:
        if ids is not None or not isinstance(saved_ids, slice):
            whole = np.zeros((vocab_size, saved[name].shape[1]), np.float32)
            whole[saved_ids] = saved[name]
            saved[name] = whole if ids is None else whole[ids]
    return saved


def _with_rows(embedding: Tensor, ids: Tensor, rows: Tensor, factor: Tensor) -> Tensor:
    return ops.scatter_update(embedding * factor, ids[:, None], rows)


class UsedRows:
    def __init__(self, engine: Engine, embedding: keras.Variable, ids: np.ndarray, rows: np.ndarray) -> None:
        self._embedding, self._ids = embedding, ids
        self._rewrite = engine.rewriter(_with_rows)
        with engine.scope():
            self._table = keras.Variable(holding(rows), rows.shape, "float32", name="embedding")
        self._row_of_token = np.zeros(embedding.shape[0], np.int32)
        self._row_of_token[ids] = np.arange(len(ids))
        self._factor = 1.0  # the weight decay that the other rows are owed

    @property
    def saved_state(self) -> Tensors:
        return {_IDS: self._ids}

    def in_place_of_embedding(self, weights: Variables) -> Variables:
        return {**weights, "embedding": self._table, WHOLE: self._embedding}

    def renumbered(self, batch: Batch) -> Batch:
        """With the table's rows as its inputs. Its labels stay the vocabulary's."""
        source, target = (side._replace(ids=self._row_of_token[side.ids]) for side in (batch.source, batch.target))
        return batch._replace(source=source, target=target)

    def decay(self, share: float) -> None:
        """An update took this share off every weight."""
        self._factor *= 1 - share

    def write_back(self) -> None:
        self._rewrite(self._embedding, self._ids, self._table.numpy(), np.float32(self._factor))
        self._factor = 1.0
