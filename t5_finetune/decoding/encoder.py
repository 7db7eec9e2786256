"""Runs the encoder on waiting texts, with as many in each row as it has room for."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from t5_finetune.decoding.programs import PackedSources
from t5_finetune.decoding.request import Request
from t5_finetune.decoding.runtime import Runtime
from t5_finetune.decoding.shapes import EncoderShape, encoder_length, power_of_two
from t5_finetune.engines.base import Held, Program

# Sums run over blocks of cells. A source that begins at a block's start is summed alike whatever shares its row.
# Under bfloat16 an output may depend on its neighbours anyway, so there sources follow one another with no gap.
_BLOCK = 64
_LONGEST_SHARED_ROW = 512  # attention's cost grows with a row's length, so only a longer source gets a longer row

Places = dict[Request, tuple[int, int]]  # each one's row, counted over all replicas, and its first cell


def _cells(request: Request, block: int) -> int:
    return -(-len(request.source) // block) * block


def pack(requests: Sequence[Request], rows: int, length: int, block: int) -> Places:
    """The first request, and then the longest that fit, each in the first row that has room."""
    places: Places = {}
    left = [requests[0], *sorted(requests[1:], key=lambda request: -len(request.source))]
    for row in range(rows):
        filled, skipped = 0, []
        for request in left:
            if filled + len(request.source) <= length:
                places[request] = row, filled
                filled += _cells(request, block)
            else:
                skipped.append(request)
        left = skipped
    return places


class Encoder:
    def __init__(self, runtime: Runtime, program: Program, prepared: Held) -> None:
        self._runtime, self._program, self._prepared = runtime, program, prepared
        self._block = _BLOCK if runtime.model.dtype == "float32" else 1

    def _ideal(self, requests: Sequence[Request], fits: Callable[[EncoderShape], bool]) -> EncoderShape:
        runtime, first = self._runtime, len(requests[0].source)
        cells = sum(_cells(request, self._block) for request in requests) / runtime.replicas
        longest = max(len(request.source) for request in requests)
        shared = min(max(longest, min(cells, _LONGEST_SHARED_ROW // 2)), _LONGEST_SHARED_ROW)
        length = max(encoder_length(first), power_of_two(shared) if len(requests) > 1 else 0)
        rows = min(power_of_two(cells / length), max(1, runtime.costs.encoder_tokens // length))
        while rows > 1 and not fits(EncoderShape(rows, length)):
            rows //= 2
        return EncoderShape(rows, length if fits(EncoderShape(rows, length)) else encoder_length(first))

    def choose(self, requests: Sequence[Request], backlog: int, fits: Callable[[EncoderShape], bool]) -> EncoderShape:
        """For the first of `requests` and any of the others. `backlog` texts are waiting in all."""
        runtime, chooser = self._runtime, self._runtime.encoder_shapes

        @cache
        def tokens(shape: EncoderShape) -> int:
            packed = pack(requests, shape.rows * runtime.replicas, shape.length, self._block)
            return sum(len(request.source) for request in packed)

        def cost(shape: EncoderShape) -> float:
            return runtime.costs.encoding(runtime.model.config, shape) / tokens(shape)

        ideal = self._ideal(requests, fits)
        usable = [shape for shape in chooser.compiled if shape.length >= len(requests[0].source) and fits(shape)]
        # What suits these texts need not suit all that wait, so only a part of the backlog counts.
        ahead = backlog * sum(len(request.source) for request in requests) / len(requests) / 4
        return chooser.choose(ideal, usable, cost, tokens(ideal), ahead)

    def run(self, requests: Sequence[Request], shape: EncoderShape) -> None:
        """Set `encoded` on the first of `requests`, and on those that fit in beside it."""
        replicas, config = self._runtime.replicas, self._runtime.model.config
        places = pack(requests, shape.rows * replicas, shape.length, self._block) if requests else {}
        ids = np.full((replicas, *shape), config.pad_id, np.int32)
        segments = np.full_like(ids, -1)
        for number, (request, (row, start)) in enumerate(places.items()):
            cells = row % replicas, row // replicas, slice(start, start + len(request.source))
            ids[cells], segments[cells] = request.source, number
        encoded = self._program(list(map(PackedSources, ids, segments)), Held(), self._prepared)
        self._runtime.encoder_shapes.add(shape)
        for request, (row, start) in places.items():
            request.encoded = encoded[row % replicas][row // replicas, start : start + len(request.source)].copy()
