"""Generation beside CTranslate2 and Transformers. The contenders take turns; ratios are against the first."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from benchmarks.generate_contender import Contender, Job
from benchmarks.harness import installed, print_table


class Work(NamedTuple):
    name: str
    texts: list[str]
    beams: int
    peer_batch_size: int


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="google/flan-t5-small", help="a Hugging Face name or folder")
    parser.add_argument("--source-column")
    parser.add_argument("--prefix", default="summarize: ")
    parser.add_argument("--texts", type=int, default=192)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-source-length", type=int, default=512)
    parser.add_argument("--max-length", type=int, default=64)
    parser.add_argument("--converted", help="a folder in which to keep CTranslate2's form of the model")


def texts_of(path: str, flags: argparse.Namespace) -> list[str]:
    from t5_finetune.settings.data import Reading
    from t5_finetune.text.reading.pairs import PairFile

    file = PairFile(path, Reading(source_column=flags.source_column), targets=False)
    return [flags.prefix + record.source for record in islice(file, flags.texts)]


def job_of(contender: str, flags: argparse.Namespace, scratch: str, workers: int = 1) -> Job:
    converted = str(Path(flags.converted or scratch, contender.replace(":", "-")))
    return Job(contender, flags.model, converted, flags.max_source_length, flags.max_length, workers)


def spread(values: Sequence[float], digits: int = 1) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def same(outputs: Sequence[str], others: Sequence[str]) -> str:
    return f"{sum(one == other for one, other in zip(outputs, others, strict=True))} of {len(outputs)}"


def first_answer(job: Job, text: str) -> float:
    """Seconds from the start of a new process."""
    with Contender(job) as contender:
        start = time.perf_counter()
        contender.run([text])
        return time.perf_counter() - start


def compare_first_answers(jobs: Sequence[Job], text: str, rounds: int) -> None:
    seconds = [[first_answer(job, text) for job in jobs] for _ in range(1 + rounds)][1:]  # the first fills the caches
    rows = [[job.contender, spread(own)] for job, own in zip(jobs, zip(*seconds, strict=True), strict=True)]
    print_table(["", "First answer, s"], rows)


def compare_rates(jobs: Sequence[Job], work: Sequence[Work], rounds: int, warm_up: bool) -> None:
    with ExitStack() as stack:
        contenders = [stack.enter_context(Contender(job)) for job in jobs]
        for contender, job in zip(contenders, jobs, strict=True):
            compiles = job.contender.startswith(("tensorflow", "jax"))
            for _, texts, beams, _ in work if warm_up else ():
                contender.run(texts if compiles else texts[:2], beams)
        for name, texts, beams, batch_size in work:
            results = [[contender.run(texts, beams, batch_size) for contender in contenders] for _ in range(rounds)]
            rows = []
            for index, job in enumerate(jobs):
                rates = [len(texts) / turn[index][0] for turn in results]
                ratios = [turn[0][0] / turn[index][0] for turn in results]
                agreement = same(results[-1][index][1], results[-1][-1][1])
                rows.append([job.contender, spread(rates), spread(ratios, 2), agreement])
            print(f"\n{name}, beams {beams}; load average {os.getloadavg()[0]:.1f}")
            print_table(["", "Texts/s", "Ratio", f"Same as {jobs[-1].contender}"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", help="files of texts, or pair files")
    add_flags(parser)
    parser.add_argument(
        "--contenders",
        nargs="+",
        default=["ctranslate2:int8", "tensorflow:bfloat16"],
        help="transformers, ctranslate2, tensorflow or jax, and after a colon a precision",
    )
    parser.add_argument("--beams", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--beam-texts", type=int, help="fewer texts for beam search")
    parser.add_argument("--peer-batch-size", type=int, nargs="+", default=[16], help="one, or one for each file")
    parser.add_argument("--peer-workers", type=int, default=os.cpu_count(), help="CTranslate2's batches side by side")
    parser.add_argument("--first-answer", action="store_true", help="time a new process on one text instead")
    parser.add_argument("--cold", action="store_true", help="no untimed first pass, so that compiling counts")
    flags = parser.parse_args()
    work = [
        Work(Path(path).name, texts_of(path, flags)[: flags.beam_texts if beams > 1 else None], beams, batch_size)
        for beams in flags.beams
        for path, batch_size in zip(flags.data, cycle(flags.peer_batch_size))
    ]
    names = [name for name in flags.contenders if installed(name.partition(":")[0])]
    with tempfile.TemporaryDirectory() as scratch:
        if flags.first_answer:
            compare_first_answers([job_of(name, flags, scratch) for name in names], work[0].texts[0], flags.rounds)
        else:
            jobs = [job_of(name, flags, scratch, flags.peer_workers) for name in names]
            compare_rates(jobs, work, flags.rounds, not flags.cold)


if __name__ == "__main__":
    main()
