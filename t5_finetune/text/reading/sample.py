"""A table's first rows, and what its columns are called."""

import statistics
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from t5_finetune.console import excerpt
from t5_finetune.errors import UserError
from t5_finetune.settings.data import Reading
from t5_finetune.text.reading import names
from t5_finetune.text.reading.header import find_header
from t5_finetune.text.reading.table import (
    BadRow,
    Cells,
    Column,
    Malformed,
    Row,
    Table,
    cell_at,
    filled,
    key_paths,
    normalized,
)


class NoSuchColumn(UserError):
    pass


class Sample:
    """A table's first rows that are not blank, and its columns' names."""

    def __init__(self, rows: list[Row], table: Table, options: Reading) -> None:
        self.table = table
        records = [cells for _, cells in rows if isinstance(cells, dict)]
        lists = [(number, cells) for number, cells in rows if isinstance(cells, list)]
        if not records and not lists:
            for number, cells in rows:
                if isinstance(cells, Malformed):
                    raise UserError(f"{table.name}, {table.unit} {number}: {cells.problem}.")
            raise UserError(f"{table.name} has no rows.")
        self.header: list[str] | None = None
        self.starts_after, self.width, self.header_is_certain = 0, 0, True
        self.rows: Sequence[Cells] = records
        self.names: dict[Column, str] = {}
        if len(records) >= len(lists):
            spellings: dict[str, str] = {}
            for path in dict.fromkeys(path for record in records for path in key_paths(record)):
                spellings.setdefault(normalized(path), path)
            self.names = {path: path for path in spellings.values()}
            self.in_use = list(self.names)
        else:
            self._take_lists(lists, options)

    def _take_lists(self, lists: list[tuple[int, list[Any]]], options: Reading) -> None:
        rows = [cells for _, cells in lists]
        asked = options.header or not (options.source_column or "0").isdecimal()
        if found := find_header(rows, options) if self.table.may_have_header or asked else None:
            self.header = [str(cell or "").strip() for cell in rows[found.place]]
            self.starts_after, self.header_is_certain = lists[found.place][0], found.certain
            rows = rows[found.place :]
        self.width = len(self.header) if self.header else Counter(map(len, rows)).most_common(1)[0][0]
        self.names = dict(enumerate(self.header or [""] * self.width))
        self.in_use = [*sorted({index for cells in rows for index in filled(cells[: self.width])})]
        self.rows = rows[1:] if self.header else rows

    @property
    def has_names(self) -> bool:
        return any(self.names.values())

    def label(self, column: Column) -> str:
        """What the user would type for this column."""
        return self.names[column] or str(column) if column in self.names else str(column)

    def flag_value(self, column: Column) -> str:
        return repr(self.label(column)) if self.names.get(column) else str(column)

    def meaning(self, column: Column) -> str:
        return normalized(self.label(column))

    def listing(self) -> str:
        if not self.has_names:
            return f"It has no header, and {len(self.names)} columns, numbered from 0."
        shown = [f'"{excerpt(name, 40)}"' for name in self.names.values() if name]
        return f"Its columns are {', '.join(shown[:40])}."

    def values(self, column: Column) -> list[Any]:
        found = []
        for cells in self.rows:
            with suppress(BadRow):
                found.append(cell_at(cells, column))
        return [value for value in found if value not in (None, "", [])]

    def texts(self, column: Column) -> list[str]:
        return [" ".join(map(str, v)) if isinstance(v, list) else str(v).strip() for v in self.values(column)]

    def mean_length(self, column: Column) -> float:
        return statistics.fmean(map(len, self.texts(column) or [""]))

    def matches(self, given: str) -> list[Column]:
        exact = [column for column, name in self.names.items() if name == given]
        if found := exact or [column for column, name in self.names.items() if normalized(name) == normalized(given)]:
            return found
        if given.isdecimal():
            return list(self.names)[int(given) : int(given) + 1]
        return [given] if not self.width and self.values(given) else []  # such as choices.0

    def find(self, given: str) -> Column:
        found = self.matches(given)
        if len(found) != 1:
            problem = "several columns" if found else "no column"
            raise NoSuchColumn(f'{self.table.name} has {problem} "{given}". {self.listing()}')
        return found[0]

    def named(self, usual: set[str], taken: Sequence[Column] = ()) -> list[Column]:
        return [column for column in self.in_use if column not in taken and self.meaning(column) in usual]

    def choices(self, flag: str, columns: Sequence[Column]) -> str:
        return " or ".join(f"{flag} {self.flag_value(column)}" for column in columns[:6])

    def pick(self, side: str, taken: Sequence[Column], other_is_known: bool, flag: str) -> Column | None:
        """The column whose name says that it is the source, or the target."""
        usual, others = (names.SOURCES, names.TARGETS) if side == "source" else (names.TARGETS, names.SOURCES)
        fits = self.named(usual | names.EITHER, taken)
        if not other_is_known and not self.named(others, [*taken, *fits]):
            fits = [column for column in fits if self.meaning(column) not in names.EITHER] or fits
        if side == "target" and "question" in map(self.meaning, taken):  # and not, say, its article's title
            fits = self.named(names.ANSWERS, taken) or fits
        if len(fits) > 1:
            joined = f", or {self.template_flag(fits)} to use them all" if flag == "--source-column" else ""
            raise UserError(
                f"{self.table.name} has several columns that could be the {side}: {[self.label(c) for c in fits]}. "
                f"Give {self.choices(flag, fits)}{joined}."
            )
        return fits[0] if fits else None

    def template_flag(self, columns: Sequence[Column]) -> str:
        in_order = [column for column in self.names if column in columns]
        return "--source-template " + repr(" ".join(f"{{{self.label(column)}}}" for column in in_order))
