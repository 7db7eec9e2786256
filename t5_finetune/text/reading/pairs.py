"""The one reader of pair files."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from t5_finetune.console import say
from t5_finetune.errors import UserError
from t5_finetune.settings.data import Reading
from t5_finetune.text.reading.columns import Columns, filled, find_columns, fold
from t5_finetune.text.reading.delimited import Delimited
from t5_finetune.text.reading.structured import json_rows, parquet_rows, sheets
from t5_finetune.text.reading.table import Malformed, Row
from t5_finetune.text.reading.text_file import (
    JSON_SUFFIXES,
    MAX_RECORD,
    existing_file,
    lines,
    open_text,
    starts_as_json,
    suffix,
    too_long,
)
from t5_finetune.text.scripts import join_sentences

_SAMPLE_ROWS = 1000
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_UNWRITABLE = re.compile("[\0\ud800-\udfff]")


class Record(NamedTuple):
    source: str
    references: tuple[str, ...]  # the first is the target


@dataclass
class _Tally:
    count: int = 0
    first: list[str] = field(default_factory=list)

    def add(self, place: str) -> None:
        self.count += 1
        if len(self.first) < 10:
            self.first.append(place)

    def __str__(self) -> str:
        return ", ".join(self.first) + ", …" * (self.count > len(self.first))


class BadRow(Exception):
    pass


def cell_texts(cells: list[Any] | dict[str, Any], column: Any) -> list[str]:
    """A cell's text, or those of its list, stripped, without the empty ones."""
    if isinstance(cells, dict) and column not in cells:
        spellings = [key for key in cells if fold(key) == fold(column)]
        if not spellings:
            raise BadRow(f'"{column}" is missing')
        column = spellings[0]
    cell, texts = cells[column], []
    for item in cell if isinstance(cell, list) else [cell]:
        if isinstance(item, list | dict | bytes):
            raise BadRow(f"a cell holds a {type(item).__name__} where text was expected")
        if item is not None and (text := str(item).strip()):
            if _UNWRITABLE.search(text):
                raise BadRow("a cell holds a NUL or half of a surrogate pair, which is not text")
            texts.append(text)
    return texts


def _not_blank(rows: Iterator[Row]) -> Iterator[Row]:
    return (row for row in rows if not isinstance(row[1], list) or any(str(cell or "").strip() for cell in row[1]))


class PairFile:
    """A file's records, streamed and checked. Without `targets` it reads sources alone, and keeps the empty ones."""

    def __init__(self, path: str | Path, options: Reading, targets: bool = True) -> None:
        self.path, self.options, self.targets = existing_file(path), options, targets
        self._unit = "row" if suffix(self.path) in (*_WORKBOOKS, ".parquet") else "line"
        self._rows = self._choose_format()
        self.columns = self._columns(self._rows())
        self._empty, self._skipped = _Tally(), _Tally()

    def _columns(self, rows: Iterator[Row]) -> Columns:
        return find_columns(list(islice(_not_blank(rows), _SAMPLE_ROWS)), self.options, self.targets, self.path)

    def _choose_sheet(self) -> list[Row]:
        book, wanted = sheets(self.path), self.options.sheet
        if wanted in book or (not wanted and len(book) <= 1):
            return book[wanted] if wanted else next(iter(book.values()), [])
        fitting = []
        for rows in () if wanted else book.values():
            try:
                self._columns(iter(rows))
            except UserError:
                continue
            fitting.append(rows)
        if len(fitting) != 1:
            raise UserError(f"{self.path} has data on the sheets {list(book)}. Choose one with --sheet.")
        return fitting[0]

    def _choose_format(self) -> Callable[[], Iterator[Row]]:
        kind, options = suffix(self.path), self.options
        if kind in _WORKBOOKS:
            return self._choose_sheet().__iter__
        if kind == ".parquet":
            return partial(parquet_rows, self.path)
        if kind in JSON_SUFFIXES or (kind not in (".tsv", ".csv") and starts_as_json(self._head())):
            return partial(json_rows, self.path, options.encoding)
        if kind != ".csv" and not self.targets and not options.source_column and self._is_plain_text():
            return self._plain_rows
        return Delimited(self.path, options).rows

    def _plain_rows(self) -> Iterator[Row]:
        with open_text(self.path, self.options.encoding) as file:
            yield from ((number, {"text": line}) for number, line in enumerate(lines(file, self.path), 1))

    def _head(self) -> str:
        with open_text(self.path, self.options.encoding) as file:
            return file.read(2**16).lstrip("\ufeff")

    def _is_plain_text(self) -> bool:
        head = [line.strip() for line in self._head().split("\n") if line.strip()]
        return 2 * sum("\t" in line for line in head) < len(head)

    def _record(self, cells: list[Any] | dict[str, Any] | Malformed) -> Record:
        columns = self.columns
        if isinstance(cells, Malformed):
            raise BadRow(cells.problem)
        if isinstance(cells, list) != isinstance(columns.source, int):
            raise BadRow("lists and objects are mixed")
        if isinstance(cells, list) and len(cells) != columns.width:
            # Editors drop a line's trailing empty cells, and spreadsheets add some.
            last = max(int(columns.source), int(columns.target or 0))
            if len(cells) <= last or filled(cells[columns.width :]):
                raise BadRow(f"{len(cells)} cell{'s' * (len(cells) > 1)} where {columns.width} were expected")
        references = () if columns.target is None else tuple(cell_texts(cells, columns.target))
        return Record(join_sentences(cell_texts(cells, columns.source)), references)

    def __iter__(self) -> Iterator[Record]:
        self._empty, self._skipped = _Tally(), _Tally()
        found = False
        for number, cells in _not_blank(self._rows()):
            if number <= self.columns.starts_after or cells == self.columns.header:  # joined files repeat it
                continue
            try:
                record = self._record(cells)
            except BadRow as problem:
                if not self.options.skip_bad_rows:
                    place = f"{self.path}, {self._unit} {number}"
                    raise UserError(f"{place}: {problem}. Mend it, or give --skip-bad-rows.") from None
                last = getattr(cells, "last_line", None) or number
                self._skipped.add(f"{number}-{last}" if last > number else str(number))
                continue
            if len(record.source) + sum(map(len, record.references)) > MAX_RECORD:
                raise too_long(f"{self.path}, {self._unit} {number}")
            if self.targets and not (record.source and record.references):
                self._empty.add(str(number))
            else:
                found = True
                yield record
        if not found:
            raise UserError(" ".join([f"{self.path} has no usable rows.", *self.left_out()]))

    def left_out(self) -> list[str]:
        """What the last pass over the file did not yield."""
        return [
            f"Left out of {self.path.name}: {tally.count:,} {what} ({self._unit} {tally})."
            for tally, what in ((self._empty, "with an empty source or target"), (self._skipped, "malformed"))
            if tally.count
        ]

    def read(self) -> list[Record]:
        records = list(self)
        for note in self.left_out():
            say(note)
        return records


def load_pairs(
    path: str | Path, source_column: str | int | None = None, target_column: str | int | None = None, **options: Any
) -> list[tuple[str, str]]:
    """The (source, target) strings of a file. `options` are the other reading flags, such as `encoding`."""
    reading = Reading.parse({"source_column": source_column, "target_column": target_column, **options})
    return [(source, references[0]) for source, references in PairFile(path, reading).read()]
