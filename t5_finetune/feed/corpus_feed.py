"""Pretraining examples from a corpus of any size.

The corpus is read in windows. A window's documents are shuffled and handed to workers in tasks; the examples of a
group of tasks are shuffled again. A position is (epoch, window, group, example), so resuming reads one window and
remakes one group.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, groupby
from typing import Any, NamedTuple

import numpy as np
import xxhash

from t5_finetune.errors import UserError
from t5_finetune.feed.encoded import Encoder
from t5_finetune.feed.examples import Example, lengths_of
from t5_finetune.feed.survey import SIDES, length_figures
from t5_finetune.feed.updates import Update
from t5_finetune.machine.cluster import Cluster
from t5_finetune.text.pseudo_summary import pseudo_summaries
from t5_finetune.text.reading.corpus import Corpus, Place
from t5_finetune.text.span_corruption import corrupt
from t5_finetune.workers import batched, default_workers, parallel_map

WINDOW_CHARACTERS = 16_000_000
TASK_CHARACTERS = 100_000
GROUP_TASKS = 32
_HELD_FRACTION = 0.05
_HELD_EXAMPLES = 1000


@dataclass(frozen=True)
class Objective:
    name: str
    encoder: Encoder

    def examples(self, documents: list[str], random: np.random.Generator, cut: bool = True) -> list[Example]:
        tokenizer, limits = self.encoder.tokenizer, self.encoder.limits
        if self.name == "span-corruption":
            pairs = (pair for document in documents for pair in corrupt(document, tokenizer, *limits, random))
            return [(np.array(source, np.int32), np.array(target, np.int32)) for source, target in pairs]
        ids = tokenizer.ids_of_all([side for text in documents for pair in pseudo_summaries(text) for side in pair])
        sides = (tokenizer.wrap_all(ids[side::2], limit if cut else None) for side, limit in enumerate(limits))
        return list(zip(*sides, strict=True))

    def __call__(self, task: tuple[list[str], list[int]]) -> bytes:
        """A task's examples as integers, for another process or machine: the count of sides, their lengths, the ids."""
        sides = list(chain.from_iterable(self.examples(task[0], np.random.default_rng(task[1]))))
        return np.concatenate([[len(sides), *map(len, sides)], *sides], dtype=np.int32).tobytes()


def _unpack(data: bytes) -> Iterator[Example]:
    numbers = np.frombuffer(data, np.int32)
    lengths, ids = np.split(numbers[1:], numbers[:1])
    sides = np.split(ids, np.cumsum(lengths))[:-1]
    return zip(sides[::2], sides[1::2], strict=True)


class _Group(NamedTuple):
    epoch: int
    window: Place
    number: int
    start: float  # fractions of the epoch
    end: float


def workers_for(corpus: Corpus, asked: int | None) -> int:
    """None for a small corpus, which is processed sooner than a worker starts."""
    if corpus.bytes <= 10 * TASK_CHARACTERS:
        return 0
    return default_workers() if asked is None else asked


def _hash(document: str) -> int:
    return xxhash.xxh3_64_intdigest(document.encode())


def _tasks(documents: list[str]) -> list[list[str]]:
    ends = np.cumsum([len(document) for document in documents]) // TASK_CHARACTERS
    return [[documents[i] for i in task] for _, task in groupby(range(len(documents)), ends.__getitem__)]


class CorpusFeed:
    steps_per_epoch: int | None = None

    def __init__(
        self,
        corpus: Corpus,
        objective: Objective,
        batch_size: int,
        seed: int,
        workers: int | None,
        cluster: Cluster | None = None,
    ) -> None:
        self._cluster = cluster
        self._corpus, self._objective = corpus, objective
        self._batch_size, self._seed, self._workers = batch_size, seed, workers_for(corpus, workers)
        self.held: set[int] = set()
        self.validation: list[Example] = []
        self.figures = self._hold_out()
        self.lengths = lengths_of(self.validation)
        self.is_balanced = False
        self.longest = objective.encoder.limits

    def _hold_out(self) -> dict[str, Any]:
        """Take validation documents from the first window. Training passes over them, and over their copies."""
        window = next(self._corpus.windows(WINDOW_CHARACTERS, self._seed), None)
        documents = list(dict.fromkeys(window.documents)) if window else []
        random = np.random.default_rng(self._seed)
        whole: list[Example] = []
        for index in random.permutation(len(documents)):
            if examples := self._objective.examples([documents[index]], random)[: _HELD_EXAMPLES // 10]:
                self.held.add(_hash(documents[index]))
                self.validation += examples
                whole += self._objective.examples([documents[index]], random, cut=False)[: len(examples)]
                if len(self.held) >= _HELD_FRACTION * len(documents) or len(self.validation) >= _HELD_EXAMPLES:
                    break
        if not self.validation:
            raise UserError(
                "No training pair can be made from the start of this corpus. A pseudo-summary needs a document of "
                "three sentences or more; if each line is one sentence, give --documents paragraphs."
            )
        encoder, figures = self._objective.encoder, {}
        for index, limit in enumerate(encoder.limits):
            unknown = sum(int((example[index] == encoder.tokenizer.unknown_id).sum()) for example in whole)
            figures[SIDES[index]] = length_figures(lengths_of(whole)[:, index], limit, unknown)
        return figures

    def _work(
        self, epoch: int, place: Place, first_group: int, groups: deque[_Group]
    ) -> Iterator[tuple[list[str], list[int]]]:
        """One epoch's tasks. Each one's group is added to `groups` as it is handed out."""
        for window in self._corpus.windows(WINDOW_CHARACTERS, self._seed + epoch, place):
            seed = [self._seed, epoch, window.place.file, window.place.line]
            order = np.random.default_rng(seed).permutation(len(window.documents))
            tasks = _tasks([window.documents[i] for i in order if _hash(window.documents[i]) not in self.held])
            fractions = np.linspace(window.start, window.end, len(tasks) + 1).tolist()
            for index in range(first_group * GROUP_TASKS, len(tasks)):
                number = index // GROUP_TASKS
                span = fractions[number * GROUP_TASKS], fractions[min((number + 1) * GROUP_TASKS, len(tasks))]
                groups.append(_Group(epoch, window.place, number, *span))
                yield tasks[index], [*seed, index]
            first_group = 0

    def _examples(self, epoch: int, place: Place, first_group: int, skip: int) -> Iterator[tuple[Example, Any, float]]:
        groups: deque[_Group] = deque()
        work, tasks = (
            partial(parallel_map, self._objective, workers=self._workers),
            self._work(epoch, place, first_group, groups),
        )
        results = self._cluster.share(work, tasks) if self._cluster else work(tasks)
        for group, packed in groupby(results, lambda _: groups.popleft()):
            examples = list(chain.from_iterable(map(_unpack, packed)))
            order = np.random.default_rng([self._seed, epoch, group.window.line, group.number]).permutation(
                len(examples)
            )
            for done in range(skip + 1, len(examples) + 1):
                fraction = group.start + (group.end - group.start) * done / len(examples)
                yield examples[order[done - 1]], [epoch, list(group.window), group.number, done], fraction
            skip = 0

    def updates(self, position: Any) -> Iterator[Update]:
        first_epoch, place, group, skip = position or (0, Place(), 0, 0)
        for epoch in count(first_epoch):
            batches = batched(self._examples(epoch, Place(*place), group, skip), self._batch_size)
            batch = next(batches, None)
            if batch is None:
                raise UserError("The corpus is too small: once validation is held out, it gives no training pair.")
            for following in chain(batches, [None]):
                assert batch is not None
                _, after, fraction = batch[-1]
                if following is None:
                    yield Update([item[0] for item in batch], [epoch + 1, list(Place()), 0, 0], epoch + 1)
                else:
                    yield Update([item[0] for item in batch], after, epoch + min(fraction, 0.9999))
                batch = following
            place, group, skip = Place(), 0, 0
