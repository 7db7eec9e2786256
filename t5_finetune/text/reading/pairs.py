"""The one reader of pairs, from a file of any format or from memory."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from t5_finetune.console import say
from t5_finetune.errors import UserError
from t5_finetune.files import checksum
from t5_finetune.settings.data import Reading
from t5_finetune.settings.keywords import naming_keywords
from t5_finetune.text.reading import names
from t5_finetune.text.reading.columns import Columns, find_columns
from t5_finetune.text.reading.delimited import delimited_table
from t5_finetune.text.reading.json_file import Number, json_table
from t5_finetune.text.reading.memory import memory_table
from t5_finetune.text.reading.sample import Sample
from t5_finetune.text.reading.structured import parquet_rows, sheets
from t5_finetune.text.reading.table import (
    BadRow,
    Cells,
    Column,
    Malformed,
    Row,
    Table,
    cell_at,
    cell_texts,
    checked_text,
    filled,
    is_blank,
    normalized,
)
from t5_finetune.text.reading.text_file import (
    JSON_SUFFIXES,
    MAX_RECORD,
    LocalFile,
    encoding_of,
    head,
    starts_as_json,
    suffix,
    too_long,
)
from t5_finetune.text.scripts import join_sentences

_SAMPLE_ROWS = 1000
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_LONGEST_NAME = 40  # of a column, in characters


class Record(NamedTuple):
    source: str
    references: tuple[str, ...]  # the first is the target
    kept: dict[str, Any] | None = None  # the columns that go with the prediction


@dataclass
class _Tally:
    count: int = 0
    first: list[str] = field(default_factory=list)

    def add(self, place: str) -> None:
        self.count += 1
        if len(self.first) < 10:
            self.first.append(place)

    def __str__(self) -> str:
        return ", ".join([*self.first, "…"] if self.count > len(self.first) else self.first)


def _as_json(cell: Any) -> Any:
    if isinstance(cell, Number):
        return json.loads(cell)
    if isinstance(cell, list):
        return [_as_json(item) for item in cell]
    if isinstance(cell, dict):
        return {key: _as_json(item) for key, item in cell.items()}
    return cell if cell is None or isinstance(cell, int | float) else checked_text(str(cell))


def readable_again(data: Any) -> Any:
    """A path as a LocalFile and an iterator as a list, so that a pipe or a generator can have several readers."""
    if isinstance(data, str | os.PathLike):
        return LocalFile(os.fspath(data))
    return list(data) if isinstance(data, Iterator) else data


class PairFile:
    """Records, streamed and checked. Without `targets` it reads sources alone, and keeps the empty ones.

    `templates` are those that a model saved, by task. `keep` names columns to carry along with each record.
    """

    def __init__(
        self,
        data: Any,
        options: Reading,
        targets: bool = True,
        templates: Mapping[str, str] | None = None,
        keep: Sequence[str] = (),
    ) -> None:
        self.options, self.targets, self._templates, self._keep = options, targets, templates or {}, keep
        data = readable_again(data)
        self.file = data if isinstance(data, LocalFile) else None
        self._table = self._file_table(self.file) if self.file else memory_table(data, targets)
        self.name = self._table.name
        self.columns = self._columns(self._table)
        self._empty, self._skipped = _Tally(), _Tally()

    def _columns(self, table: Table) -> Columns:
        rows = list(islice((row for row in table.rows() if not is_blank(row[1])), _SAMPLE_ROWS))
        return find_columns(Sample(rows, table, self.options), self.options, self.targets, self._templates, self._keep)

    def _sheet(self, file: LocalFile) -> Table:
        tables = {
            name: Table(file.name, rows.__iter__, "row", [f"sheet {name!r}"])
            for name, rows in sheets(file.path).items()
        }
        if self.options.sheet in tables:
            return tables[self.options.sheet]
        if not tables:
            raise UserError(f"{file} has no rows.")
        fitting = [table for table in tables.values() if len(tables) == 1 or self._holds_pairs(table)]
        if len(fitting) != 1 or self.options.sheet:
            raise UserError(f"{file} has data on the sheets {list(tables)}. Choose one with --sheet.")
        return fitting[0]

    def _holds_pairs(self, table: Table) -> bool:
        try:
            self._columns(table)
        except UserError:
            return False
        return True

    def _file_table(self, file: LocalFile) -> Table:
        kind = suffix(file.path)
        if kind in _WORKBOOKS:
            return self._sheet(file)
        if kind == ".parquet":
            return Table(file.name, partial(parquet_rows, file.path), "row", ["Parquet"])
        encoding = encoding_of(file, self.options.encoding)
        if kind in JSON_SUFFIXES or (kind not in (".tsv", ".csv") and starts_as_json(head(file, encoding))):
            return json_table(file, encoding)
        return delimited_table(file, encoding, self.options, self.targets)

    @property
    def text_bytes(self) -> int:
        """Roughly how much text there is."""
        if self.file is None:
            return sum(len(record.source) for record in self)
        is_compressed = self.file.path.suffix in (".gz", ".parquet")
        return self.file.path.stat().st_size * (4 if is_compressed else 1)

    @property
    def template(self) -> str | None:
        """What a model that is trained on these sources must save."""
        template = self.columns.wrapper or self.columns.template
        return template.text if template else None

    @property
    def decisions(self) -> list[str]:
        """All that was detected or assumed, beside the choice of columns."""
        columns, found = self.columns, list(self._table.decisions)
        if columns.width:
            found.append(f"header on {self._table.unit} {columns.starts_after}" if columns.header else "no header")
        return found + columns.decisions

    def describe(self) -> str:
        columns = self.columns
        parts = [*self.decisions, f"source: {self.template or columns.name(columns.sources[0])!r}"]
        for title, chosen in (("target", columns.targets), ("unused", columns.unused)):
            if chosen:
                parts.append(f"{title}: " + ", ".join(repr(columns.name(column)) for column in chosen))
        return f"{self.name}: {'; '.join(parts)}."

    @cached_property
    def key(self) -> str:
        """Equal for two readers only if they give the same pairs."""
        if self.file is None:
            digest = xxhash.xxh3_128()
            for record in self:
                digest.update(json.dumps(record[:2]).encode())
            return digest.hexdigest()
        described = [self.file.path.name, checksum(self.file.path), self.options.model_dump(), self.template]
        return xxhash.xxh3_128_hexdigest(json.dumps(described).encode())

    def _source_part(self, cells: Cells, column: Column) -> str:
        may_be_missing = column in self.columns.optional and isinstance(cells, dict) and column not in cells
        if may_be_missing and normalized(column) not in map(normalized, cells):
            return ""
        return join_sentences(cell_texts(cells, column))

    @cached_property
    def _plain_columns(self) -> tuple[Any, Any] | None:
        """The source's and the target's, if a record is no more than those two cells."""
        columns = self.columns
        is_plain = len(columns.targets) == 1 and not (columns.template or columns.wrapper or columns.kept)
        return (columns.sources[0], columns.targets[0]) if is_plain else None

    def _record(self, cells: Cells | Malformed) -> Record:
        columns, plain = self.columns, self._plain_columns
        # Most rows of most files are this simple, and a run reads millions of them before its first step.
        if plain and type(cells) is list and len(cells) == columns.width > 0:
            source, target = cells[plain[0]], cells[plain[1]]
            if type(source) is type(target) is str and (target := target.strip()):
                return Record(checked_text(source.strip()), (checked_text(target),))
        if isinstance(cells, Malformed):
            raise BadRow(cells.problem)
        if isinstance(cells, list) != bool(columns.width):
            raise BadRow("lists and objects are mixed")
        if isinstance(cells, list) and len(cells) != columns.width:
            # Editors drop a line's trailing empty cells, and spreadsheets add some.
            last = max(map(int, (*columns.sources, *columns.targets)))
            if len(cells) <= last or filled(cells[columns.width :]):
                count = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
                raise BadRow(f"{count} where {columns.width} were expected")
        if columns.template:
            source = columns.template.fill([self._source_part(cells, column) for column in columns.sources])
        else:
            source = join_sentences(cell_texts(cells, columns.sources[0]))
        if columns.wrapper:
            source = columns.wrapper.wrap(source)
        references: list[str] = []
        for column in columns.targets:
            texts = cell_texts(cells, column)
            references += [", ".join(texts)] if texts and self.options.target_lists == "join" else texts
        kept = {name: _as_json(cell_at(cells, column)) for name, column in columns.kept.items()} if self._keep else None
        return Record(source, tuple(references), kept)

    def _order_under(self, number: int, cells: list[Any]) -> list[int] | None:
        """If this row is the header again, as where files were joined: where each of our columns now stands."""
        header = [normalized(name) for name in self.columns.header or ()]
        found = [normalized(cell) for cell in cells]
        if found == header:
            return list(range(len(header)))
        if sorted(found) == sorted(header):
            return [found.index(name) for name in header]
        if len(found) > 1 and set(found) <= names.USUAL and len(set(found)) == len(found):
            raise UserError(
                f"{self.name}, {self._table.unit} {number}: {cells} is the header of another table. Keep the two in "
                "separate files, and repeat --train."
            )
        return None

    def _data_rows(self) -> Iterator[Row]:
        """Rows below the header. Amid a list of sources a blank row is an empty source, so that none shifts."""
        columns, order = self.columns, None
        keeps_blanks = not self.targets and columns.width > 0 and not columns.unused and len(columns.sources) == 1
        blanks: list[Row] = []
        for number, cells in self._table.rows():
            if number <= columns.starts_after:
                continue
            if is_blank(cells):
                blanks += [(number, [""] * columns.width)] if keeps_blanks else []
                continue
            if blanks:
                yield from blanks
                blanks = []
            if columns.header and isinstance(cells, list):
                may_be_header = len(str(cells[0])) <= _LONGEST_NAME and len(str(cells[-1])) <= _LONGEST_NAME
                if may_be_header and (new_order := self._order_under(number, cells)):
                    order = new_order if new_order != sorted(new_order) else None
                    continue
                if order and len(cells) == len(order):
                    cells = [cells[index] for index in order]
                elif order:
                    cells = Malformed(f"{len(cells)} cells where {len(order)} were expected")
            yield number, cells

    def __iter__(self) -> Iterator[Record]:
        self._empty, self._skipped = _Tally(), _Tally()
        found, unit = False, self._table.unit
        for number, cells in self._data_rows():
            try:
                record = self._record(cells)
            except BadRow as problem:
                if not self.options.skip_bad_rows:
                    place = f"{self.name}, {unit} {number}"
                    raise UserError(f"{place}: {problem}. Mend it, or give --skip-bad-rows.") from None
                last = getattr(cells, "last_line", None) or number
                self._skipped.add(f"{number}-{last}" if last > number else str(number))
                continue
            if len(record.source) + sum(map(len, record.references)) > MAX_RECORD:
                raise too_long(f"{self.name}, {unit} {number}")
            if self.targets and not (record.source and record.references):
                self._empty.add(str(number))
            else:
                found = True
                yield record
        if not found:
            raise UserError(" ".join([f"{self.name} has no usable rows.", *self.left_out()]))

    def left_out(self) -> list[str]:
        """What the last pass over the file did not yield."""
        return [
            f"Left out of {Path(self.name).name}: {tally.count:,} {what} ({self._table.unit} {tally})."
            for tally, what in ((self._empty, "with an empty source or target"), (self._skipped, "malformed"))
            if tally.count
        ]

    def read(self) -> list[Record]:
        records = list(self)
        for note in self.left_out():
            say(note)
        return records


@naming_keywords()
def load_pairs(
    path: Any, source_column: str | int | None = None, target_column: str | int | None = None, **options: Any
) -> list[tuple[str, str]]:
    """The (source, target) strings of a file, a DataFrame or a data set.

    `options` are the other reading flags, such as `source_template` and `encoding`.
    """
    reading = Reading.parse({"source_column": source_column, "target_column": target_column, **options})
    return [(record.source, record.references[0]) for record in PairFile(path, reading).read()]
