"""The generate command."""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from t5_finetune.console import Bar, say
from t5_finetune.engines import start_engine
from t5_finetune.errors import UserError
from t5_finetune.feed.updates import batched
from t5_finetune.files import json_lines, replace_text
from t5_finetune.settings.data import Input, Reading
from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.jobs import Evaluate, Export, Generate
from t5_finetune.settings.training import Predicting
from t5_finetune.signals import stop_afterwards
from t5_finetune.text.reading.pairs import PairFile
from t5_finetune.training.builder import place
from t5_finetune.weights.checkpoint import Checkpoint
from t5_finetune.weights.load import load_checkpoint

_WINDOW_BATCHES = 16  # are sorted by length together, and written together


def with_flags(settings: Generate | Evaluate | Export) -> Checkpoint:
    """The model, with the user's flags over its saved input and decoding settings."""
    checkpoint = load_checkpoint(str(settings.model), settings)
    input_settings = Input.parse(checkpoint.input.model_dump() | Input.given_in(settings))
    return replace(checkpoint, input=input_settings, decoding=checkpoint.decoding.changed(Decoding.given_in(settings)))


def predictions(
    checkpoint: Checkpoint, settings: Generate | Evaluate, texts: Iterable[str], first: int, total: int
) -> Iterator[list[dict[str, Any]]]:
    """Rows in input order, a window at a time. Ctrl-C takes effect once the window in hand has been taken."""
    tokenizer, decoding = checkpoint.need_tokenizer(), checkpoint.decoding
    model = place(checkpoint, start_engine(settings), Predicting.of(settings))
    size = settings.batch_size or model.predictor.batch_size(decoding)
    cut = 0
    with Bar("Generating") as bar:
        for window in batched(texts, _WINDOW_BATCHES * size):
            with stop_afterwards():
                outputs, cut_here = model.predictor.generate(
                    window, tokenizer, checkpoint.input, decoding, size, settings.seed, first
                )
                yield [
                    {"source": text, "prediction": own[0]} | ({"predictions": own} if len(own) > 1 else {})
                    for text, own in zip(window, outputs, strict=True)
                ]
            first, cut = first + len(window), cut + cut_here
            if total > len(window):
                bar.show(first / total, f"{first:,} of {total:,}")
    if cut:
        say(
            f"{cut:,} of {total:,} texts were cut at {checkpoint.input.max_source_length} tokens (--max-source-length)."
        )


def _rows_done(output: Path, job: dict[str, Any], texts: Iterator[str], overwrite: bool) -> int:
    """How many of `texts` the output already answers; they are taken from the iterator. A torn line is removed."""
    record = output.with_name(f".{output.name}.job")
    if overwrite or not output.exists() or not output.stat().st_size:
        output.write_bytes(b"")
        replace_text(record, json.dumps(job))
        return 0
    refusal = f"{output} already holds other results. Name another file, or give --overwrite."
    if not record.exists() or record.read_text() != json.dumps(job):
        raise UserError(refusal)
    done = size = 0
    with output.open("r+b") as file:
        for line in file:
            if line.endswith(b"\n"):
                if not line.startswith(json_lines([{"source": next(texts, None)}]).encode()[:-2] + b","):
                    raise UserError(refusal)
                done, size = done + 1, size + len(line)
        file.truncate(size)
    return done


def generate(settings: Generate) -> None:
    if settings.text and settings.input:
        raise UserError("Give the texts on the command line or with --input, not both.")
    with ExitStack() as stack:
        file, name = None, settings.input
        if not settings.text:
            if name in (None, "-"):
                if sys.stdin.isatty():
                    say("Type a text a line, then Ctrl-D.")
                copy = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "standard-input"
                with copy.open("wb") as target:
                    shutil.copyfileobj(sys.stdin.buffer, target)
                name = str(copy)
            file = PairFile(str(name), Reading.of(settings), targets=False)
        total = len(settings.text) if file is None else sum(1 for _ in file)  # which checks every row first
        for note in file.left_out() if file else ():
            say(note)
        texts = iter(settings.text) if file is None else (record.source for record in file)
        checkpoint = with_flags(settings)
        if not settings.output:
            for rows in predictions(checkpoint, settings, texts, 0, total):
                print(
                    "\n".join(text for row in rows for text in row.get("predictions", [row["prediction"]])), flush=True
                )
            return
        output = Path(settings.output).expanduser()
        if file and output.resolve() == file.path.resolve():
            raise UserError("--output is the same file as --input.")
        output.parent.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(output.with_name(f".{output.name}.lock"), timeout=0))
        except Timeout:
            raise UserError(f"Another job is writing {output}.") from None
        job = (
            {"model": checkpoint.fingerprint, "seed": settings.seed}
            | checkpoint.input.model_dump()
            | checkpoint.decoding.model_dump()
        )
        done = _rows_done(output, job, texts, settings.overwrite)
        if done:
            say(f"{output} already has {done:,} of the {total:,} predictions.")
        with output.open("a", encoding="utf-8") as results:
            for rows in predictions(checkpoint, settings, texts, done, total) if done < total else ():
                results.write(json_lines(rows))
                results.flush()
