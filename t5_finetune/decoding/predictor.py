"""Runs a model without training it, over all of an engine's devices: generation, loss and logits."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import xxhash
from keras import ops

from t5_finetune.console import say
from t5_finetune.decoding.cached import Cache, CachedDecoder
from t5_finetune.decoding.search import Search
from t5_finetune.engines.base import Engine, Variables
from t5_finetune.errors import UserError
from t5_finetune.feed.layout import Example, check_ids, lay_out, lengths_of, padded, without_start
from t5_finetune.feed.planner import Planner, round_up
from t5_finetune.feed.updates import batched
from t5_finetune.model.attention import padded_side
from t5_finetune.model.loss import batch_totals
from t5_finetune.model.t5 import T5, Weights, logits
from t5_finetune.settings.data import Input
from t5_finetune.settings.decoding import Decoding
from t5_finetune.text.tokenizers.base import Tokenizer

Tensor = Any


def generate_ids(
    model: T5, tokenizer: Tokenizer, decoding: Decoding, weights: Weights, batch: Mapping[str, Any]
) -> Tensor:
    """[batch, outputs, max_length + 1]: the ids, then 1 where the model would rather have begun with a sentinel."""
    source, config = padded_side(batch["source"]), model.config
    decoder = CachedDecoder(model, weights, source, batch["keys"].shape[1], decoding.max_length)
    sentinel = next((number for number in tokenizer.sentinel_ids if number < config.vocab_size), None)

    def step(tokens: Tensor, position: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
        scores, cache = decoder.step(tokens, position, cache)
        if sentinel is not None:
            first = scores[:, 0]
            wanted = ops.cond(
                position == 0, lambda: first[:, sentinel] >= ops.max(first, axis=-1), lambda: cache["untuned"]
            )
            cache = cache | {"untuned": wanted}
        return scores, cache

    search = Search(
        step, decoder.reorder, decoding, config.start_id, config.end_id, tokenizer.unwritten(config.vocab_size)
    )
    live = ops.any(source["mask"], axis=1)
    ids, cache = search(decoder.empty_cache() | {"untuned": ops.zeros_like(live)}, live, batch["keys"])
    untuned = ops.broadcast_to(ops.cast(cache["untuned"], "int32")[:, None, None], (*ids.shape[:2], 1))
    return ops.concatenate([ids, untuned], axis=-1)


def hypotheses(decoding: Decoding) -> int:
    return decoding.outputs if decoding.sample else decoding.beams


def padded_logits(model: T5, weights: Weights, batch: Mapping[str, Any]) -> Tensor:
    scores = logits(
        model(weights, padded_side(batch["source"]), padded_side(batch["target"])), model.output_matrix(weights)
    )
    return ops.reshape(scores, (*batch["target"].shape, -1))


class Predictor:
    def __init__(self, engine: Engine, model: T5, weights: Variables) -> None:
        self._engine, self._model, self._weights = engine, model, weights
        self._programs: dict[Any, Callable] = {}
        self._shapes: dict[Decoding, set[tuple[int, int]]] = {}
        self._waste: Counter[tuple[Decoding, int, int]] = Counter()
        self._said_untuned = False

    def _run(self, key: Any, function: Callable, batches: Sequence[Any]) -> list[np.ndarray]:
        if key not in self._programs:
            self._programs[key] = self._engine.replicate(function, self._weights)
        try:
            return [np.asarray(result) for result in self._programs[key](batches)]
        except Exception as error:
            if self._engine.is_out_of_memory(error):
                raise UserError("The device ran out of memory while predicting. Lower the batch size.") from error
            raise

    def logits(self, source_ids: Any, decoder_ids: Any) -> np.ndarray:
        sources, targets = np.asarray(source_ids), np.asarray(decoder_ids)
        if sources.ndim != 2 or targets.ndim != 2 or len(sources) != len(targets) or not sources.size * targets.size:
            raise UserError(f"logits takes two [batch, length] arrays of ids, not {sources.shape} and {targets.shape}.")
        check_ids(np.concatenate([sources, targets], axis=1), self._model.config)
        replicas = len(self._engine.devices)
        spare = ((0, -len(sources) % replicas), (0, 0))
        shares = zip(
            np.split(np.pad(sources, spare), replicas), np.split(np.pad(targets, spare), replicas), strict=True
        )
        batches = [{"source": source.astype(np.int32), "target": target.astype(np.int32)} for source, target in shares]
        return np.concatenate(self._run("logits", partial(padded_logits, self._model), batches))[: len(sources)]

    def loss(self, examples: Sequence[Example], batch_size: int) -> dict[str, float]:
        """The mean over all target tokens, and the share of them that is predicted right."""
        config, totals = self._model.config, np.zeros(3)
        examples = without_start(examples, config)
        planner = Planner(lengths_of(examples), min(batch_size, len(examples)), len(self._engine.devices))
        for group in batched(examples, batch_size):
            for shape, shares in planner.passes(lengths_of(group)):
                batches = [lay_out(group, chosen, shape, config) for chosen in shares]
                totals += np.sum(self._run("loss", partial(batch_totals, self._model), batches), axis=0)
        return {"loss": float(totals[0] / totals[1]), "accuracy": float(totals[2] / totals[1])}

    def batch_size(self, decoding: Decoding) -> int:
        """Texts in one round over all devices, unless the user says otherwise."""
        each = (
            max(1, 256 // hypotheses(decoding)) if self._engine.on_gpu else max(1, min(32, 128 // hypotheses(decoding)))
        )
        return each * len(self._engine.devices)

    def _shape(self, decoding: Decoding, rows: int, length: int) -> tuple[int, int]:
        """A compiled shape that fits. A tighter one is compiled once its absence has cost about as much as that."""
        known = self._shapes.setdefault(decoding, set())
        tight = rows, max(32, round_up(length, 2 if length < 128 else 3))
        best = min((s for s in known if s[0] >= rows and s[1] >= length), key=lambda s: s[0] * s[1], default=tight)
        self._waste[decoding, *tight] += best[0] * best[1] - tight[0] * tight[1]
        if self._waste[decoding, *tight] > (3_000_000 if self._engine.on_gpu else 30_000):
            best = tight
        known.add(best)
        return best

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
        config, replicas = self._model.config, len(self._engine.devices)
        size = batch_size or self.batch_size(decoding)
        rows = min(-(-size // replicas), 1 << (-(-len(sources) // replicas) - 1).bit_length())
        order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
        key = decoding.changed({"restore": True})
        program = partial(generate_ids, self._model, tokenizer, decoding)
        results: list[list[list[int]]] = [[] for _ in sources]
        untuned = 0
        for group in batched(order, rows * replicas):
            shape = self._shape(key, rows, len(sources[group[0]]))
            shares = [group[replica::replicas] for replica in range(replicas)]
            batches = []
            for share in shares:
                # A sample depends on the seed and the text's number, not on its batch.
                keys = [
                    [xxhash.xxh32_intdigest(b"%d %d" % (first + i, n), seed) for n in range(hypotheses(decoding))]
                    for i in share
                ]
                ids = padded([sources[index] for index in share], *shape)
                check_ids(ids, config)
                batches.append({"source": ids, "keys": padded(keys, shape[0], hypotheses(decoding), np.uint32)})
            for share, generated in zip(shares, self._run(key, program, batches), strict=True):
                for index, outputs in zip(share, generated.tolist(), strict=False):
                    untuned += outputs[0][-1]
                    results[index] = [ids[: [*ids[:-1], config.end_id].index(config.end_id)] for ids in outputs]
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
    ) -> tuple[list[list[str]], int]:
        """Each text's outputs, which are empty for an empty text; and how many texts were cut."""
        whole = [tokenizer.ids(settings.prefix + text) for text in texts]
        sources = [tokenizer.wrap(ids, settings.max_source_length) for ids in whole]
        outputs = [
            [tokenizer.decode(ids, text if decoding.restore else None) if text.strip() else "" for ids in own]
            for text, own in zip(
                texts, self.generate_ids(sources, tokenizer, decoding, batch_size, seed, first), strict=True
            )
        ]
        return outputs, sum(len(tokenizer.wrap(ids)) > settings.max_source_length for ids in whole)
