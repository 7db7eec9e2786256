"""The rows that are being decoded. Their keys and values are on the devices, and all else is on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from t5_finetune.decoding.cached import FREE, Layout, Pages, Pool
from t5_finetune.decoding.guessing import SEARCHED_TOKENS, Guessing
from t5_finetune.decoding.programs import NewPages, Turn
from t5_finetune.decoding.request import Request
from t5_finetune.decoding.runtime import Runtime
from t5_finetune.decoding.search import Rules, State
from t5_finetune.decoding.shapes import SOURCE_PAGE, BatchShape, source_pages, target_page, target_pages
from t5_finetune.engines.base import Held, Program
from t5_finetune.settings.decoding import Decoding


class PageTable:
    """Which row has each page of a pool."""

    def __init__(self, count: int, positions: int) -> None:
        self.pages, self._positions = Pages(np.zeros(count, np.int32), np.full(count, FREE, np.int32)), positions
        self.free = count
        self._of_rows: dict[int, list[int]] = {}

    def of_row(self, row: int) -> list[int]:
        return self._of_rows.get(row, [])

    def grow(self, row: int, count: int) -> bool:
        """Give the row `count` pages in all, unless too few are free."""
        own = self._of_rows.setdefault(row, [])
        if count - len(own) > self.free:
            return False
        for page in np.flatnonzero(self.pages.start == FREE)[: count - len(own)] if count > len(own) else ():
            self.pages.row[page], self.pages.start[page] = row, len(own) * self._positions
            own.append(int(page))
            self.free -= 1
        return True

    def release(self, row: int) -> None:
        own = self._of_rows.pop(row, [])
        self.pages.start[own] = FREE
        self.free += len(own)


class _Part:
    """One replica's part of the batch."""

    def __init__(self, shape: BatchShape, beams: int, first_state: State) -> None:
        def for_all_rows(value: np.ndarray) -> np.ndarray:
            return np.stack([value] * shape.rows)

        self.state = State(*map(for_all_rows, first_state._replace(searching=np.False_)))
        self.rules = Rules(*map(for_all_rows, Rules.of(Decoding())))
        self.source_lengths = np.zeros(shape.rows, np.int32)
        self.source_ids = np.full((shape.rows, SEARCHED_TOKENS), -1, np.int32)
        self.source = PageTable(shape.source_pages, SOURCE_PAGE)
        self.target = PageTable(shape.target_pages, target_page(beams))
        self.free_rows = list(reversed(range(shape.rows)))


class _Place(NamedTuple):
    replica: int
    row: int


class SavedRow(NamedTuple):
    """A row on its way to a batch of another shape."""

    request: Request
    state: State
    source: Pool
    target: Pool


def _taken(pool: Pool, pages: list[int]) -> Pool:
    return Pool([keys[pages] for keys in pool.keys], [values[pages] for values in pool.values])


class RunningBatch:
    def __init__(self, runtime: Runtime, beams: int, shape: BatchShape, saved: Sequence[SavedRow] = ()) -> None:
        """It takes as many of the `saved` rows as it has room for."""
        self.shape, self._runtime, self._beams = shape, runtime, beams
        self.running: dict[Request, _Place] = {}  # the oldest first
        self._dtype = ml_dtypes.bfloat16 if runtime.model.dtype == "bfloat16" else np.float32
        self._first_state = State.first(beams, shape.length, runtime.model.config)
        self._parts = [_Part(shape, beams, self._first_state) for _ in range(runtime.replicas)]
        sources = [self._empty_pool(shape.source_pages, SOURCE_PAGE, bool(saved)) for _ in self._parts]
        targets = [self._empty_pool(shape.target_pages, target_page(beams) * beams, bool(saved)) for _ in self._parts]
        for row in saved:
            if self.admit(row.request, len(row.target.keys[0]), leave_room=False):
                self._restore(row, sources, targets)
        self._sources, self._targets = runtime.engine.hold(sources), runtime.engine.hold(targets)

    def _empty_pool(self, pages: int, slots: int, writable: bool) -> Pool:
        """Unless the host will write to them, all layers are one array, which is then copied to a device once."""
        config = self._runtime.model.config
        zeros, layers = np.zeros((pages, config.heads, slots, config.head_dim), self._dtype), config.decoder_layers
        arrays = [zeros.copy() if writable else zeros for _ in range(2 * layers)]
        return Pool(arrays[:layers], arrays[layers:])

    def _restore(self, saved: SavedRow, sources: list[Pool], targets: list[Pool]) -> None:
        replica, row = self.running[saved.request]
        part, width = self._parts[replica], 1 + saved.request.max_length
        for array, value in zip(part.state, saved.state, strict=True):
            if value.ndim == 2:  # the two batches may record outputs of different lengths
                array[row, :, :width] = value[:, :width]
            else:
                array[row] = value
        pools = (sources[replica], saved.source, part.source), (targets[replica], saved.target, part.target)
        for pool, pages, table in pools:
            for array, values in zip([*pool.keys, *pool.values], [*pages.keys, *pages.values], strict=True):
                array[table.of_row(row)] = values

    def save(self) -> list[SavedRow]:
        if not self.running:
            return []
        sources, targets = self._runtime.engine.fetch(self._sources), self._runtime.engine.fetch(self._targets)
        saved = []
        for request, (replica, row) in self.running.items():
            part = self._parts[replica]
            source = _taken(sources[replica], part.source.of_row(row))
            target = _taken(targets[replica], part.target.of_row(row))
            saved.append(SavedRow(request, State(*(array[row] for array in part.state)), source, target))
        return saved

    def admit(self, request: Request, first_pages: int = 1, leave_room: bool = True) -> bool:
        """Give it a row and pages on the emptiest replica that has them. `leave_room` is for outputs to grow into."""
        pages = source_pages(len(request.source))
        grows = leave_room and request.max_length > target_page(self._beams)

        def has_room(part: _Part) -> bool:
            spare = (self.shape.rows - len(part.free_rows)) // 4 if grows else 0
            return bool(part.free_rows) and part.source.free >= pages and part.target.free >= first_pages + spare

        replicas = [replica for replica, part in enumerate(self._parts) if has_room(part)]
        if not replicas or request.max_length > self.shape.length:
            return False
        replica = max(replicas, key=lambda replica: len(self._parts[replica].free_rows))
        part = self._parts[replica]
        row = part.free_rows.pop()
        part.source.grow(row, pages)
        part.target.grow(row, first_pages)
        part.source_lengths[row] = len(request.source)
        part.source_ids[row] = -1
        part.source_ids[row, : len(request.source)] = request.source[:SEARCHED_TOKENS]
        for array, value in zip([*part.state, *part.rules], [*self._first_state, *request.rules], strict=True):
            array[row] = value
        self.running[request] = _Place(replica, row)
        return True

    def release(self, request: Request) -> None:
        replica, row = self.running.pop(request)
        part = self._parts[replica]
        part.source.release(row)
        part.target.release(row)
        part.state.searching[row] = False
        part.free_rows.append(row)

    def make_room(self, steps: int) -> list[Request]:
        """Give each row the pages for its next steps. Returns the youngest, which had to leave for that."""
        evicted = []
        for request, (replica, row) in list(self.running.items()):
            pages = target_pages(min(request.position + steps * self.shape.width, request.max_length), self._beams)
            while request in self.running and not self._parts[replica].target.grow(row, pages):
                evicted.append(next(other for other, at in reversed(self.running.items()) if at.replica == replica))
                self.release(evicted[-1])
        return evicted

    def insert(self, requests: Sequence[Request], prepared: Held) -> None:
        """Write the keys and values of these admitted, encoded requests to their pages."""
        runtime, hidden_dim = self._runtime, self._runtime.model.config.hidden_dim
        at_once = min(self.shape.source_pages, runtime.costs.encoder_tokens // SOURCE_PAGE // 2)
        new: list[list[tuple[int, np.ndarray]]] = [[] for _ in self._parts]
        for request in requests:
            replica, row = self.running[request]
            assert request.encoded is not None
            for number, page in enumerate(self._parts[replica].source.of_row(row)):
                new[replica].append((page, request.encoded[number * SOURCE_PAGE : (number + 1) * SOURCE_PAGE]))
        for first in range(0, max(1, *map(len, new)), at_once):
            encoded = np.zeros((len(new), at_once, SOURCE_PAGE, hidden_dim), self._dtype)
            places = np.full((len(new), at_once), self.shape.source_pages, np.int32)
            for replica, pages in enumerate(new):
                for index, (page, tokens) in enumerate(pages[first : first + at_once]):
                    places[replica, index], encoded[replica, index, : len(tokens)] = page, tokens
            runtime.insert()(list(map(NewPages, encoded, places)), self._sources, prepared)

    def advance(self, program: Program, steps: int, prepared: Held) -> list[Request]:
        """Returns the requests that have taken these steps. Those that ended have left the batch."""
        turns, width = [], self.shape.width
        for part in self._parts:
            layout = Layout(part.source_lengths, part.source.pages, part.target.pages)
            guessing = Guessing(part.source_ids, np.arange(width, dtype=np.int32)) if width > 1 else None
            turns.append(Turn(part.state, part.rules, layout, np.int32(steps), guessing))
        for part, state in zip(self._parts, program(turns, self._targets, self._sources, prepared), strict=True):
            part.state = State(*map(np.array, state))
        advanced, end_id = list(self.running), self._runtime.model.config.end_id
        for request, (replica, row) in list(self.running.items()):
            state = self._parts[replica].state
            # The host bounds positions itself, so that a search ends whatever a device answers.
            taken = min(max(int(state.position[row]) - request.position, steps), steps * width)
            request.position = min(request.position + taken, request.max_length)
            ended = request.position == request.max_length or not state.searching[row]
            if ended or self._beams == 1:
                sequences = state.outputs[row, :, : request.position].tolist()
                request.outputs = [ids[: [*ids, end_id].index(end_id)] for ids in sequences]
            if ended:
                request.untuned, request.encoded, request.ended = bool(state.untuned[row]), None, True
                self.release(request)
        return advanced
