"""Generation."""

import io
import json
import os
import stat
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from t5_finetune.console import say
from t5_finetune.errors import UserError
from t5_finetune.files import is_gzip, is_stream, json_lines, open_for_writing, output_file
from t5_finetune.jobs.predicting import Cut, Generating, Rows, open_data, predictions, saved_templates, with_flags
from t5_finetune.jobs.prediction_file import locked, rows_done, whole_lines
from t5_finetune.settings.data import Prompt, Reading
from t5_finetune.settings.jobs import Generate
from t5_finetune.text.reading.arriving import arriving_lines, begins_as_lines
from t5_finetune.text.reading.pairs import PairFile, Record
from t5_finetune.text.reading.table import BadRow, checked_text
from t5_finetune.text.reading.text_file import STANDARD_INPUT
from t5_finetune.text.template import Template, only_template


@dataclass(frozen=True)
class Predictions:
    """What `generate` gives. If it wrote a file, the rows are read from there when they are asked for."""

    count: int
    cut: Cut
    output: Path | None = None
    held: Rows = field(default_factory=list, repr=False)

    @property
    def rows(self) -> Rows:
        """Each has source and prediction; with several outputs, predictions; and the columns that were kept."""
        return [json.loads(line) for line in whole_lines(self.output)] if self.output else self.held

    @property
    def texts(self) -> list[str]:
        return [row["prediction"] for row in self.rows]

    def __str__(self) -> str:
        return ""  # the command has printed or written them as they came


def _template(settings: Generate) -> Template | None:
    """For texts that come without columns."""
    if settings.source_template:
        template: Template | None = Template(settings.source_template)
    else:
        template = only_template(saved_templates(settings))
    if template and len(template.fields) > 1:
        say(f"The template {template.text!r} has several columns, so each text is taken as a whole source.")
    return template


def _given_texts(settings: Generate) -> list[Record]:
    if settings.keep_column:
        raise UserError("--keep-column needs --input, with that column.")
    template, records = _template(settings), []
    for number, text in enumerate(settings.text, 1):
        try:
            records.append(Record(checked_text(template.wrap(text) if template else text), ()))
        except BadRow as problem:
            raise UserError(f"Text {number}: {problem}.") from None
    return records


def _live_input(settings: Generate) -> io.BufferedReader | None:
    """Standard input, if it is a terminal or a pipe with a text a line, and the answers are not for a file."""
    stream = getattr(sys.stdin, "buffer", None)
    is_standard_input = isinstance(settings.input, str) and settings.input == STANDARD_INPUT
    if not is_standard_input or not isinstance(stream, io.BufferedReader) or settings.output or settings.keep_column:
        return None
    if Reading.given_in(settings) or stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
        return None
    return stream if stream.isatty() or begins_as_lines(stream, Reading()) else None


def _answer_as_they_come(settings: Generate, stream: io.BufferedReader, show: Callable[[Rows], None]) -> Predictions:
    cut, template = Cut(), _template(settings)
    generating = Generating(with_flags(settings), settings, 0, cut)
    say("standard input: utf-8; a text a line, each answered as it comes.")
    for lines in arriving_lines(stream, generating.window_size):
        show(generating.rows([Record(template.wrap(line) if template else line, ()) for line in lines]))
    generating.say_what_was_cut()
    return Predictions(generating.done, cut)


def _write(settings: Generate, output: Path, records: Iterable[Record], total: int, cut: Cut) -> None:
    checkpoint, remaining, done = with_flags(settings), iter(records), 0
    with ExitStack() as stack:
        if not is_stream(output):
            stack.enter_context(locked(output))
            job = {"model": checkpoint.fingerprint, "seed": settings.seed, "keep_column": settings.keep_column}
            job |= Prompt.of(checkpoint.input).model_dump() | checkpoint.decoding.model_dump(mode="json")
            done = rows_done(output, job, remaining, settings.overwrite)
        if done:
            say(f"{output} already has {done:,} of the {total:,} predictions.")
        if done < total:
            file = stack.enter_context(open_for_writing(output, "at", is_gzip(output)))
            for rows in predictions(checkpoint, settings, remaining, done, total, cut):
                file.write(json_lines(rows))
                file.flush()


def generate(settings: Generate, show: Callable[[Rows], None] | None = None) -> Predictions:
    """With no output file, `show` takes the rows as they come, in place of their being kept."""
    if bool(settings.text) == (settings.input is not None):
        raise UserError("Give either the texts themselves or --input.")
    if clash := {"source", "prediction", "predictions"} & set(settings.keep_column):
        raise UserError(f"--keep-column {clash.pop()!r}: each line has a key of that name already.")
    if show and (stream := _live_input(settings)):
        return _answer_as_they_come(settings, stream, show)
    records: PairFile | list[Record]
    records = (
        _given_texts(settings) if settings.text else open_data(settings.input, settings, False, settings.keep_column)
    )
    inputs = [records.file.path] if isinstance(records, PairFile) and records.file else []
    output = output_file(settings.output, inputs) if settings.output else None
    total = sum(1 for _ in records)  # which checks every row first
    for note in records.left_out() if isinstance(records, PairFile) else ():
        say(note)
    cut = Cut()
    if output:
        _write(settings, output, records, total, cut)
        return Predictions(total, cut, None if is_stream(output) else output)
    held: Rows = []
    for rows in predictions(with_flags(settings), settings, records, 0, total, cut):
        (show or held.extend)(rows)
    return Predictions(total, cut, held=held)
