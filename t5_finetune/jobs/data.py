"""The commands that only read text: inspect and pseudo-summaries."""

import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from t5_finetune.console import say
from t5_finetune.errors import UserError
from t5_finetune.feed.corpus_feed import TASK_CHARACTERS, workers_for
from t5_finetune.feed.encoded import EncodedPairs, Encoder
from t5_finetune.feed.survey import SIDES, describe, survey
from t5_finetune.files import json_lines, replacing_file
from t5_finetune.model.config import SIZES
from t5_finetune.settings.data import CorpusReading, Reading
from t5_finetune.settings.jobs import Inspect, PseudoSummaries
from t5_finetune.text.pseudo_summary import pseudo_summaries
from t5_finetune.text.reading.corpus import Corpus
from t5_finetune.text.reading.pairs import PairFile
from t5_finetune.text.tokenizers.base import Tokenizer
from t5_finetune.workers import parallel_map


class _Characters(Tokenizer):
    """Counts characters, where no model says what a token is."""

    vocab_size = 1
    unknown_id = -1

    def ids(self, text: str) -> list[int]:
        return [0] * len(text)

    def wrap(self, ids: list[int], max_length: int | None = None) -> list[int]:
        return ids[:1]

    def wrap_all(self, texts: Iterable[np.ndarray], max_length: int | None = None) -> list[np.ndarray]:
        return [ids[:1] for ids in texts]

    def text(self, ids: Sequence[int]) -> str:
        return ""

    def fold(self, character: str) -> str:
        return character


def inspect(settings: Inspect) -> None:
    files = [PairFile(name, Reading.of(settings)) for name in (settings.file, settings.valid) if name is not None]
    named = settings.tokenizer or (None if settings.model in SIZES else settings.model)
    if named:
        from t5_finetune.weights.load import load_tokenizer
    tokenizer, unit = (load_tokenizer(named), "tokens") if named else (_Characters(b""), "characters")
    encoder = Encoder.of(tokenizer, settings)
    first, *others = (EncodedPairs(file, encoder) for file in files)
    surveys = [survey(first), *(survey(other, first) for other in others)]
    if not settings.as_json:
        say("\n".join(describe(figures, unit) for figures in surveys), result=True)
        return
    for figures in surveys:
        for side in SIDES:
            del figures[side]["histogram"]
            figures[side] |= {} if named else dict.fromkeys(("limit", "cut", "unknown"))
    print(
        json.dumps(
            surveys[0] | {"unit": unit} | ({"valid": surveys[1]} if others else {}), indent=2, ensure_ascii=False
        )
    )


def _pair_lines(documents: list[str]) -> str:
    return json_lines({"source": a, "target": b} for document in documents for a, b in pseudo_summaries(document))


def write_pseudo_summaries(settings: PseudoSummaries) -> None:
    corpus = Corpus(settings.corpus, CorpusReading.of(settings))
    output = Path(settings.output) if settings.output else None
    if output and output.resolve() in corpus.files:
        raise UserError(f"--output {output} is part of the corpus.")
    if output and output.exists() and output.stat().st_size and not settings.overwrite:
        raise UserError(f"{output} already exists. Name another file, or give --overwrite.")
    tasks = (window.documents for window in corpus.windows(TASK_CHARACTERS))
    count = 0
    with ExitStack() as stack:
        file = stack.enter_context(replacing_file(output)) if output else sys.stdout
        for lines in parallel_map(_pair_lines, tasks, workers_for(corpus, settings.workers)):
            file.write(lines)
            count += lines.count("\n")
    say(f"{count:,} pairs." + " A pair needs a document of three sentences or more." * (not count))
