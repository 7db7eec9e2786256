"""Runs a model without training it, over all of an engine's devices: generation, loss and logits.

Each batch is sized by a reckoning of its memory. One that proves too large harms nothing, and is made smaller.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xxhash

from t5_finetune.console import say
from t5_finetune.decoding import programs
from t5_finetune.decoding.memory import generation_bytes, loss_bytes
from t5_finetune.decoding.programs import PaddedPairs, Sources, Vocabulary, hypotheses
from t5_finetune.decoding.shapes import CPU_COSTS, GPU_COSTS, BatchShape, ShapeChooser, padded_length
from t5_finetune.engines.base import Engine, OutOfMemory, Variables
from t5_finetune.errors import UserError
from t5_finetune.feed.examples import Example, batched, check_ids, lengths_of, padded
from t5_finetune.feed.planner import Planner
from t5_finetune.model.batch import Totals
from t5_finetune.model.objective import Objective
from t5_finetune.model.t5 import T5
from t5_finetune.settings.data import Input
from t5_finetune.settings.decoding import Decoding
from t5_finetune.text.tokenizers.base import Tokenizer


@dataclass(frozen=True)
class Generated:
    outputs: list[list[str]]  # for each text; they are empty for an empty text
    cut_sources: int  # texts that were longer than max_source_length
    cut_outputs: int  # texts whose first output reached max_length without ending
    max_length: int

    def __iter__(self) -> Iterator[Any]:
        return iter((self.outputs, self.cut_sources))


class Predictor:
    def __init__(self, engine: Engine, model: T5, weights: Variables) -> None:
        self._engine, self._model, self._weights = engine, model, weights
        self._replicas = len(engine.devices)
        self._programs: dict[Hashable, Callable] = {}
        self._choosers: dict[Hashable, ShapeChooser] = {}
        self._too_much = math.inf  # the least reckoning of a batch that did not fit
        self._said_untuned = False

    def _run(self, key: Hashable, function: Callable, batches: Sequence[tuple]) -> list[np.ndarray]:
        if key not in self._programs:
            self._programs[key] = self._engine.replicate(function, self._weights)
        return self._programs[key](batches)

    def _budget(self) -> float:
        return min(self._too_much - 1, *self._engine.free_bytes())

    def _refusal(self, work: str, reckoned: int, error: OutOfMemory, remedy: str) -> OutOfMemory:
        free = min(self._engine.free_bytes())
        needed = error.needed if error.needed and error.needed > free else max(reckoned, free)
        return OutOfMemory(
            f"{work} needs about {needed / 1e9:.2f} GB of memory, and the fullest device has {free / 1e9:.2f} GB "
            f"beside the model. {remedy}"
        )

    def logits(self, source_ids: Any, decoder_ids: Any) -> np.ndarray:
        sources, targets = np.asarray(source_ids), np.asarray(decoder_ids)
        if sources.ndim != 2 or targets.ndim != 2 or len(sources) != len(targets) or not sources.size * targets.size:
            raise UserError(f"logits takes two [batch, length] arrays of ids, not {sources.shape} and {targets.shape}.")
        check_ids(np.concatenate([sources, targets], axis=1), self._model.config)
        extra_rows = ((0, -len(sources) % self._replicas), (0, 0))
        parts = (np.split(np.pad(ids, extra_rows).astype(np.int32), self._replicas) for ids in (sources, targets))
        batches = [PaddedPairs(*pair) for pair in zip(*parts, strict=True)]
        try:
            results = self._run("logits", partial(programs.padded_logits, self._model), batches)
        except OutOfMemory as error:
            raise OutOfMemory("These logits do not fit in the device's memory. Ask for fewer rows at once.") from error
        return np.concatenate(results)[: len(sources)]

    def _loss_bytes(self, planner: Planner) -> int:
        return loss_bytes(self._model.config, self._model.dtype, planner.shapes[0])

    def loss(self, examples: Sequence[Example], batch_size: int) -> dict[str, float]:
        """The mean over all target tokens, and the share of them that is predicted right."""
        lengths, size = lengths_of(examples), min(batch_size, len(examples))
        while True:
            planner = Planner(lengths, size, self._replicas)
            can_shrink = size > self._replicas
            if not can_shrink or self._loss_bytes(planner) <= self._budget():
                try:
                    totals = self._totals(examples, size, planner)
                except OutOfMemory as error:
                    if not can_shrink:
                        work = "The loss of one example of {:,} and {:,} tokens".format(*lengths.max(axis=0))
                        remedy = "Lower --max-source-length or --max-target-length."
                        raise self._refusal(work, self._loss_bytes(planner), error, remedy) from error
                    self._too_much = self._loss_bytes(planner)
                else:
                    return {"loss": totals.loss / totals.tokens, "accuracy": totals.correct / totals.tokens}
            size = -(-size // 2)

    def _totals(self, examples: Sequence[Example], batch_size: int, planner: Planner) -> Totals:
        sums = np.zeros(len(Totals._fields))
        for group in batched(examples, batch_size):
            for batches in planner.batches(group, self._model.config):
                sums += np.sum(self._run("loss", Objective(self._model).totals, batches), axis=0)
        return Totals(*sums.tolist())

    def batch_size(self, decoding: Decoding) -> int:
        """The most texts in one round over all devices, unless the user says otherwise."""
        each = 256 // hypotheses(decoding) if self._engine.on_gpu else min(32, 128 // hypotheses(decoding))
        return max(1, each) * self._replicas

    def _generation_bytes(self, decoding: Decoding, shape: BatchShape) -> int:
        model = self._model
        return generation_bytes(model.config, model.dtype, *shape, hypotheses(decoding), decoding.max_length)

    def check_memory(
        self, examples: Sequence[Example], tokenizer: Tokenizer | None = None, decoding: Decoding | None = None
    ) -> None:
        """Raise OutOfMemory unless the longest of these can be validated, and with `decoding` also generated for.

        Nothing is compiled where the reckoning shows that there is room.
        """
        longest = max((source for source, _ in examples), key=len), max((target for _, target in examples), key=len)
        if self._loss_bytes(Planner(lengths_of([longest]), 1, 1)) > self._budget():
            self.loss([longest], 1)
        if tokenizer and decoding:
            shape = BatchShape(1, padded_length(len(longest[0])))
            if self._generation_bytes(decoding.for_sources(len(longest[0])), shape) > self._budget():
                self.generate_ids([longest[0].tolist()], tokenizer, decoding)

    def _sources(self, sources: Sequence[Sequence[int]], seeds: np.ndarray, shape: BatchShape) -> Sources:
        config, filling = self._model.config, shape.rows - len(sources)
        ids = padded(sources, shape.rows, shape.length, config.pad_id)
        check_ids(ids, config)
        lengths = np.array([len(source) for source in sources] + [0] * filling, np.int32)
        return Sources(ids, lengths, np.pad(seeds, ((0, filling), (0, 0))))

    def _search(
        self,
        sources: Sequence[Sequence[int]],
        seeds: np.ndarray,
        numbers: list[int],
        vocabulary: Vocabulary,
        decoding: Decoding,
        most_rows: int,
    ) -> Iterator[tuple[int, np.ndarray]]:
        """For each of these sources, longest first: its number, and its row of the program's result."""
        replicas = self._replicas
        key = decoding.model_copy(update={"restore": True}), xxhash.xxh3_64_intdigest(vocabulary.banned.tobytes())
        costs = GPU_COSTS if self._engine.on_gpu else CPU_COSTS
        chooser = self._choosers.setdefault(key, ShapeChooser(replicas, costs))
        program = partial(programs.generate_ids, self._model, vocabulary, decoding)
        numbers, done, budget = sorted(numbers, key=lambda number: -len(sources[number])), 0, self._budget()

        def fits(shape: BatchShape) -> bool:
            return self._generation_bytes(decoding, shape) <= min(budget, self._too_much - 1)

        while done < len(numbers):
            waiting = numbers[done : done + most_rows * replicas]
            shape = chooser.choose([len(sources[number]) for number in waiting], most_rows, fits)
            groups = [waiting[: shape.rows * replicas][replica::replicas] for replica in range(replicas)]
            batches = [self._sources([sources[number] for number in group], seeds[group], shape) for group in groups]
            try:
                results = self._run(key, program, batches)
            except OutOfMemory as error:
                reckoned = self._generation_bytes(decoding, shape)
                if shape == (1, padded_length(len(sources[waiting[0]]))):
                    work = f"Generating for one text of {len(sources[waiting[0]]):,} tokens"
                    remedy = "Lower --max-source-length, --max-length or --beams."
                    raise self._refusal(work, reckoned, error, remedy) from error
                self._too_much = reckoned
                continue
            for group, result in zip(groups, results, strict=True):
                yield from zip(group, result, strict=False)
                done += len(group)

    def generate_ids(
        self,
        sources: Sequence[Sequence[int]],
        tokenizer: Tokenizer,
        decoding: Decoding,
        batch_size: int | None = None,
        seed: int = 0,
        first: int = 0,
    ) -> list[list[list[int]]]:
        """For each source, its outputs up to the end token. `first` is the first source's number in the whole input."""
        decoding = decoding.for_sources(max(map(len, sources), default=0))
        config, count = self._model.config, hypotheses(decoding)
        most_rows = -(-(batch_size or self.batch_size(decoding)) // self._replicas)
        # A sample depends on the seed and the text's number, not on its batch.
        seeds = np.zeros((len(sources), count), np.uint32)
        for number, output in np.ndindex(seeds.shape) if decoding.sample else ():
            seeds[number, output] = xxhash.xxh32_intdigest(b"%d %d" % (first + number, output), seed)
        first_sentinel = next((token for token in tokenizer.sentinel_ids if token < config.vocab_size), None)
        uses_sentinels = [tokenizer.uses_sentinels(source) for source in sources]
        results: list[list[list[int]]] = [[] for _ in sources]
        untuned = 0
        for allowed in sorted(set(uses_sentinels)):
            vocabulary = Vocabulary(tokenizer.unwritten(config.vocab_size, allowed), first_sentinel)
            numbers = [number for number, uses in enumerate(uses_sentinels) if uses == allowed]
            for number, rows in self._search(sources, seeds, numbers, vocabulary, decoding, most_rows):
                untuned += 0 if allowed else rows[0, -1]
                results[number] = [ids[: [*ids, config.end_id].index(config.end_id)] for ids in rows[:, :-1].tolist()]
        if 2 * untuned > len(sources) and not self._said_untuned:
            self._said_untuned = True
            say("This model wants to begin with a sentinel such as <extra_id_0>: it is untuned. Fine-tune it first.")
        return results

    def generate(
        self,
        texts: Sequence[str],
        tokenizer: Tokenizer,
        settings: Input,
        decoding: Decoding,
        batch_size: int | None = None,
        seed: int = 0,
        first: int = 0,
    ) -> Generated:
        whole = [tokenizer.ids(settings.prefix + text) for text in texts]
        sources = [tokenizer.wrap(ids, settings.max_source_length) for ids in whole]
        decoding = decoding.for_sources(max(map(len, sources), default=0))
        outputs, cut_outputs = [], 0
        generated = self.generate_ids(sources, tokenizer, decoding, batch_size, seed, first)
        for text, sequences in zip(texts, generated, strict=True):
            if not text.strip():
                outputs.append([""] * len(sequences))
                continue
            outputs.append([tokenizer.decode(ids, text if decoding.restore else None) for ids in sequences])
            cut_outputs += len(sequences[0]) == decoding.max_length
        cut_sources = sum(len(tokenizer.wrap(ids)) > settings.max_source_length for ids in whole)
        return Generated(outputs, cut_sources, cut_outputs, decoding.max_length)
