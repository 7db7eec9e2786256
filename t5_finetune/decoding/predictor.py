"""Runs a model without training it, over all of an engine's devices: generation, loss and logits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from t5_finetune.console import say
from t5_finetune.decoding.held_out_loss import HeldOutLoss
from t5_finetune.decoding.programs import PaddedPairs, hypotheses, padded_logits
from t5_finetune.decoding.request import outputs_of, requests_for, source_of, text_of
from t5_finetune.decoding.runtime import Runtime
from t5_finetune.decoding.scheduler import PreparedModel, Scheduler
from t5_finetune.decoding.search import Method, Vocabulary
from t5_finetune.decoding.shapes import EncoderShape, encoder_length
from t5_finetune.engines.base import Engine, OutOfMemory, Variables
from t5_finetune.errors import UserError
from t5_finetune.feed.examples import Example, check_ids
from t5_finetune.model.t5 import T5
from t5_finetune.settings.data import Input
from t5_finetune.settings.decoding import Decoding
from t5_finetune.text.tokenizers.base import Tokenizer


@dataclass(frozen=True)
class Generated:
    outputs: list[list[str]]  # for each text; they are empty for an empty text
    cut_sources: int  # texts that were longer than max_source_length
    cut_outputs: int  # texts whose first output reached max_length without ending
    max_length: int  # the greatest limit at which an output was cut

    def __iter__(self) -> Iterator[Any]:
        return iter((self.outputs, self.cut_sources))


class WarmUp(NamedTuple):
    run: Callable[[], None]
    reckoned_bytes: int  # on each replica


class Predictor:
    def __init__(self, engine: Engine, model: T5, weights: Variables) -> None:
        self._engine, self._model, self._replicas = engine, model, len(engine.devices)
        self.runtime = Runtime(engine, model, weights)
        self._logits = engine.replicate(partial(padded_logits, model), weights)
        self.losses = HeldOutLoss(self.runtime, weights)
        self._said_untuned = False

    def logits(self, source_ids: Any, decoder_ids: Any) -> np.ndarray:
        sources, targets = np.asarray(source_ids), np.asarray(decoder_ids)
        if sources.ndim != 2 or targets.ndim != 2 or len(sources) != len(targets) or not sources.size * targets.size:
            raise UserError(f"logits takes two [batch, length] arrays of ids, not {sources.shape} and {targets.shape}.")
        check_ids(np.concatenate([sources, targets], axis=1), self._model.config)
        extra_rows = ((0, -len(sources) % self._replicas), (0, 0))
        parts = (np.split(np.pad(ids, extra_rows).astype(np.int32), self._replicas) for ids in (sources, targets))
        batches = [PaddedPairs(*pair) for pair in zip(*parts, strict=True)]
        try:
            results = self._logits(batches)
        except OutOfMemory as error:
            raise OutOfMemory("These logits do not fit in the device's memory. Ask for fewer rows at once.") from error
        return np.concatenate(results)[: len(sources)]

    def loss(self, examples: Sequence[Example], batch_size: int) -> dict[str, float]:
        """`losses` of one task."""
        return self.losses([examples], batch_size)[0]

    def batch_size(self, decoding: Decoding) -> int:
        """The most texts that run at once over all devices, unless the user says otherwise."""
        each = 256 // hypotheses(decoding) if self._engine.on_gpu else min(64, 128 // hypotheses(decoding))
        return max(1, each) * self._replicas

    def vocabulary(self, tokenizer: Tokenizer) -> Vocabulary:
        size = self._model.config.vocab_size
        first_sentinel = next((token for token in tokenizer.sentinel_ids if token < size), None)
        return Vocabulary(tokenizer.unwritten(size, True), tokenizer.unwritten(size, False), first_sentinel)

    def _scheduler(self, tokenizer: Tokenizer, decoding: Decoding, batch_size: int | None) -> Scheduler:
        rows = (batch_size or self.batch_size(decoding)) * hypotheses(decoding) // decoding.beams
        return Scheduler(PreparedModel(self.runtime), Method.of(decoding), self.vocabulary(tokenizer), rows)

    def warm_ups(
        self, tasks: Sequence[Sequence[Example]], batch_size: int, tokenizer: Tokenizer, decoding: Decoding | None
    ) -> list[WarmUp]:
        """They compile what validation on these tasks begins with, and may run side by side."""
        batching = self.losses.plan(tasks, batch_size)[0]
        warm_ups = [WarmUp(partial(self.losses.warm_up, batching), self.losses.reckon(batching))]
        if decoding:
            scheduler = self._scheduler(tokenizer, decoding, None)
            sources = [source.tolist() for source, _ in tasks[0][: self.batch_size(decoding)]]
            requests = [requests_for(source, tokenizer, decoding, 0, 0)[0] for source in sources]
            shape, longest = scheduler.sizing.ideal(requests, 1), max(map(len, sources))

            def warm_up() -> None:
                with closing(scheduler):
                    scheduler.warm_up(shape, [scheduler.encoder_shape(requests)], longest)

            warm_ups.append(WarmUp(warm_up, scheduler.sizing.reckon(shape, longest)))
        return warm_ups

    def check_memory(
        self, examples: Sequence[Example], tokenizer: Tokenizer | None = None, decoding: Decoding | None = None
    ) -> None:
        """Raise OutOfMemory unless the longest of these can be validated, and with `decoding` also generated for.

        Nothing is compiled where the reckoning shows that there is room.
        """
        longest = max((source for source, _ in examples), key=len), max((target for _, target in examples), key=len)
        if self.losses.reckon(self.losses.plan([[longest]], 1)[0]) > self.runtime.budget():
            self.loss([longest], 1)
        if tokenizer and decoding:
            length = len(longest[0])
            limit = decoding.for_sources(length).max_length
            with closing(self._scheduler(tokenizer, decoding, 1)) as scheduler:
                shape = scheduler.sizing.shape_for(1, [length], [limit], limit)
                if scheduler.sizing.reckon(shape, length) > self.runtime.budget():
                    scheduler.warm_up(shape, [EncoderShape(1, encoder_length(length))], length)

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
        by_text = [requests_for(list(ids), tokenizer, decoding, seed, first + at) for at, ids in enumerate(sources)]
        with closing(self._scheduler(tokenizer, decoding, batch_size)) as scheduler:
            for requests in by_text:
                check_ids(requests[0].source, self._model.config)
                scheduler.waiting.extend(requests)
            while scheduler.waiting or scheduler.running:
                scheduler.step()
        untuned = sum(request.untuned and not request.rules.sentinels for request, *_ in by_text)
        if 2 * untuned > len(sources) and not self._said_untuned:
            self._said_untuned = True
            say("This model wants to begin with a sentinel such as <extra_id_0>: it is untuned. Fine-tune it first.")
        return [outputs_of(requests, decoding) for requests in by_text]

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
        prepared = [source_of(text, tokenizer, settings) for text in texts]
        sources = [source for source, _ in prepared]
        generated = self.generate_ids(sources, tokenizer, decoding, batch_size, seed, first)
        outputs, cut_at = [], []
        for text, source, sequences in zip(texts, sources, generated, strict=True):
            outputs.append([text_of(ids, text, tokenizer, decoding) for ids in sequences])
            if text.strip() and len(sequences[0]) == decoding.for_sources(len(source)).max_length:
                cut_at.append(len(sequences[0]))
        cut_sources = sum(was_cut for _, was_cut in prepared)
        return Generated(outputs, cut_sources, len(cut_at), max(cut_at, default=decoding.max_length))
