"""Finds the row that names a table's columns."""

import re
from collections import Counter
from typing import Any, NamedTuple

from t5_finetune.settings.data import Reading
from t5_finetune.text.reading import names
from t5_finetune.text.reading.table import filled, normalized
from t5_finetune.text.template import Template

_ONE_WORD = re.compile(r"[^\W\d][\w-]{0,23}")


class Header(NamedTuple):
    place: int  # among the rows that were looked at
    certain: bool


def cell_length(cell: Any) -> int:
    return 0 if cell is None else len(str(cell).strip())


def has_known_names(cells: list[Any], options: Reading) -> bool:
    """Whether a row holds usual column names, or the ones that the user gave."""
    given = [options.source_column, *options.target_column]
    if options.source_template:
        given += Template(options.source_template).fields
    known = names.USUAL | {normalized(name) for name in given if name and not name.isdecimal()}
    count = sum(normalized(cells[index]) in known for index in filled(cells))
    return count > 0 and (count >= min(2, len(filled(cells))) or all(cell_length(cell) <= 30 for cell in cells))


def _stands_out(name: str, column: list[str]) -> bool:
    if min(map(len, column)) > max(12, 3 * len(name)):
        return True
    return bool(_ONE_WORD.fullmatch(name)) and sum(bool(_ONE_WORD.fullmatch(cell)) for cell in column) < len(column) / 5


def _might_be_a_header(rows: list[list[Any]]) -> bool:
    """Short labels, above a column whose cells are far longer, or are not single words as the labels are."""
    first = [str(cell or "").strip() for cell in rows[0]]
    rest = [row for row in rows[1:] if len(row) == len(first)]
    if len(rest) < 2 or any(len(cell) > 24 for cell in first):
        return False
    columns = [[str(row[i]).strip() for row in rest if cell_length(row[i])] for i in range(len(first))]
    # pandas writes its index under an empty name.
    named = [(name, column) for name, column in zip(first, columns, strict=True) if name and column]
    return any(_stands_out(name, column) for name, column in named)


def find_header(rows: list[list[Any]], options: Reading) -> Header | None:
    """Only titles and notes may stand above it: rows that fill fewer cells."""
    if options.header is False:
        return None
    counts = Counter(len(filled(cells)) for cells in rows)
    usual_count = max(counts, key=lambda count: (counts[count], count))
    if max(counts) == 1:  # a title fills as many cells as the header does
        for index, cells in enumerate(rows[:5]):
            if has_known_names(cells, options):
                return Header(index, certain=True)
    for index, cells in enumerate(rows[:20]):
        count = len(filled(cells))
        if (count > 1 or usual_count == 1) and has_known_names(cells, options):
            return Header(index, certain=True)
        if count > usual_count / 2:
            if options.header or _might_be_a_header(rows[index:]):
                return Header(index, certain=bool(options.header))
            break
    return Header(0, certain=True) if options.header else None
