"""The pairs that pretraining makes of a corpus."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from t5_finetune.console import say
from t5_finetune.errors import UserError
from t5_finetune.feed.corpus_feed import TASK_CHARACTERS, workers_for
from t5_finetune.files import is_stream, json_lines, output_file, replacing_file
from t5_finetune.settings.data import CorpusReading
from t5_finetune.settings.jobs import PseudoSummaries
from t5_finetune.text.pseudo_summary import pairs_of_all
from t5_finetune.text.reading.corpus import Corpus
from t5_finetune.workers import parallel_map


@dataclass(frozen=True)
class CorpusPairs:
    """Either the pairs were written, and `output` and `count` say where and how many; or `pairs` streams them."""

    output: Path | None = None
    count: int | None = None
    pairs: Iterator[tuple[str, str]] = field(default=iter(()), repr=False)

    def __str__(self) -> str:
        return ""


def _batches(corpus: Corpus, workers: int | None) -> Iterator[list[tuple[str, str]]]:
    tasks = (window.documents for window in corpus.windows(TASK_CHARACTERS))
    count = 0
    for pairs in parallel_map(pairs_of_all, tasks, workers_for(corpus, workers)):
        count += len(pairs)
        yield pairs
    say(f"{count:,} pairs." if count else "No pairs: a pair needs a document of three sentences or more.")


def write_pseudo_summaries(settings: PseudoSummaries) -> CorpusPairs:
    corpus = Corpus(settings.corpus, CorpusReading.of(settings))
    say(corpus.describe())
    batches = _batches(corpus, settings.workers)
    if not settings.output:
        return CorpusPairs(pairs=(pair for pairs in batches for pair in pairs))
    output = output_file(settings.output, [file.path for file in corpus.files])
    if output.exists() and not is_stream(output) and output.stat().st_size and not settings.overwrite:
        raise UserError(f"{output} already exists. Name another file, or give --overwrite.")
    count = 0
    with replacing_file(output) as file:
        for pairs in batches:
            file.write(json_lines({"source": source, "target": target} for source, target in pairs))
            count += len(pairs)
    return CorpusPairs(output, count)
