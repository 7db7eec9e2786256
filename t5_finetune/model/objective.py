"""A token loss, summed over a batch in chunks, so that the logits of all its tokens are never held at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from keras import ops

from t5_finetune.model import cpu_kernels
from t5_finetune.model.batch import Batch, Tensor, Totals, Weights
from t5_finetune.model.loss import TokenLoss, cross_entropy
from t5_finetune.model.projection import logits
from t5_finetune.model.remat import put_row
from t5_finetune.model.t5 import T5

CHUNK_LOGITS = 2**26  # 256 MB of float32
_SMALL_CHUNK_LOGITS, _LEAST_CHUNK_TOKENS = 2**23, 128


def chunk_count(tokens: int, vocab_size: int, width: int, trains_matrix: bool) -> int:
    """Chunks need a float32 sum of the matrix's gradient, so they save nothing unless the logits are larger than it."""
    if trains_matrix and tokens <= 1.25 * width:
        return 1
    return min(tokens, -(-tokens * vocab_size // CHUNK_LOGITS))


class _Sums(NamedTuple):
    figures: Tensor  # the loss's value, then its totals
    hidden_gradient: Tensor
    rows_gradient: Tensor  # of the output matrix's trained rows


@dataclass(frozen=True)
class Objective:
    model: T5
    token_loss: TokenLoss = cross_entropy
    zero_totals: Totals = Totals()  # noqa: RUF009 (a tuple)

    def _chunk(self, hidden: Tensor, matrix: Tensor, labels: Tensor, trained: range) -> _Sums:
        loss = self.token_loss(logits(hidden, matrix), labels)
        gradient = ops.cast(loss.gradient, hidden.dtype)
        transposed = cpu_kernels.transposed if self.model.trains_on_cpu and trained else ops.transpose
        rows_gradient = ops.matmul(transposed(gradient[:, trained.start : trained.stop]), hidden)
        figures = ops.stack([loss.value, *loss.totals])
        return _Sums(figures, ops.matmul(gradient, matrix), ops.cast(rows_gradient, "float32"))

    def _all_chunks(self, hidden: Tensor, matrix: Tensor, labels: Tensor, trained: range | None) -> _Sums:
        """`trained` are the rows of the matrix that get a gradient; with None, no gradient is made at all."""
        rows = trained or range(0)
        tokens, width = hidden.shape
        count = chunk_count(tokens, matrix.shape[0], width, len(rows) == matrix.shape[0])
        if trained is None:  # with no gradient to add up, small chunks cost nothing
            count = max(count, min(tokens // _LEAST_CHUNK_TOKENS, tokens * matrix.shape[0] // _SMALL_CHUNK_LOGITS))
        if count == 1:
            return self._chunk(hidden, matrix, labels, rows)
        size = -(-tokens // count)
        padding = count * size - tokens
        hidden = ops.reshape(ops.pad(hidden, ((0, padding), (0, 0))), (count, size, width))
        labels = ops.reshape(ops.pad(labels, ((0, padding),), constant_values=-1), (count, size))

        # A real loop: unrolled, the compiler would be free to keep every chunk's logits alive at once.
        def add_chunk(index: Tensor, carried: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            sums, chunk = _Sums(*carried), self._chunk(hidden[index], matrix, labels[index], rows)
            figures = sums.figures + chunk.figures
            if trained is None:
                return figures, sums.hidden_gradient, sums.rows_gradient
            hidden_gradient = put_row(sums.hidden_gradient, index, chunk.hidden_gradient)
            return figures, hidden_gradient, sums.rows_gradient + chunk.rows_gradient

        no_figures = ops.zeros((1 + len(self.zero_totals),))
        start = no_figures, ops.zeros_like(hidden), ops.zeros((len(rows), width))
        sums = _Sums(*ops.fori_loop(0, count, add_chunk, start))
        return sums._replace(hidden_gradient=ops.reshape(sums.hidden_gradient, (-1, width))[:tokens])

    def totals(self, weights: Weights, batch: Batch) -> Tensor:
        """For validation: the totals as one vector, which reaches the host in one copy."""
        hidden, matrix = self.model(weights, batch.source, batch.target), self.model.output_matrix(weights)
        return self._all_chunks(hidden, matrix, batch.labels, None).figures[1:]

    def __call__(self, weights: Weights, batch: Batch) -> tuple[Tensor, Totals]:
        """For training: the summed loss, which can be differentiated, and the totals."""
        matrix = ops.stop_gradient(self.model.output_matrix(weights))
        trained_rows, trained_ids = self.model.trained_output_rows(weights)

        # The gradients are made while each chunk's logits are at hand, so no logit is stored or computed twice.
        @ops.custom_gradient
        def figures_of(hidden: Tensor, rows: Tensor, matrix: Tensor) -> tuple[Tensor, Callable]:
            sums = self._all_chunks(ops.stop_gradient(hidden), ops.stop_gradient(matrix), batch.labels, trained_ids)

            def gradients(upstream: Tensor) -> tuple[Tensor | None, ...]:
                for_hidden, for_rows = (
                    ops.cast(ops.cast(gradient, "float32") * upstream[0], self.model.dtype)
                    for gradient in (sums.hidden_gradient, sums.rows_gradient)
                )
                return for_hidden, for_rows, None

            return sums.figures, gradients

        figures = figures_of(self.model(weights, batch.source, batch.target), trained_rows, matrix)
        value, *totals = ops.unstack(figures)
        return value, Totals(*totals)
