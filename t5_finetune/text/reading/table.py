"""What every file format is read into: numbered rows of cells."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from t5_finetune.text.reading.text_file import BAD_BYTES


@dataclass(frozen=True)
class Malformed:
    problem: str
    last_line: int | None = None  # where the row ends, if it took in further lines


Cells = list[Any] | dict[str, Any]  # by position or by name
Row = tuple[int, Cells | Malformed]  # with its number, from 1
Column = int | str


@dataclass(frozen=True)
class Table:
    name: str
    rows: Callable[[], Iterator[Row]]
    unit: str = "line"  # what the rows' numbers count
    decisions: list[str] = field(default_factory=list)  # how it is read, for the user to see
    may_have_header: bool = True
    may_be_titles: bool = True  # whether two unnamed columns can be taken for title and content


class BadRow(Exception):
    pass


def normalized(name: Any) -> str:
    """A column's name, without differences of letter case, width and spacing."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", str(name)).strip()).casefold()


def filled(cells: list[Any]) -> list[int]:
    return [index for index, cell in enumerate(cells) if cell is not None and str(cell).strip()]


def is_blank(cells: Cells | Malformed) -> bool:
    if not isinstance(cells, list):
        return False
    return not (cells and str(cells[0] or "").strip()) and not filled(cells)


def key_paths(record: dict[str, Any]) -> Iterator[str]:
    """The names of a record's columns. A nested key is joined to its parent with a dot: translation.en."""
    for key, value in record.items():
        inner = value[0] if isinstance(value, list) and value else value
        if isinstance(inner, dict) and inner:
            yield from (f"{key}.{path}" for path in key_paths(inner))
        else:
            yield str(key)


def _nested(value: Any, path: str) -> Any:
    """Raises KeyError if there is nothing at `path`. In a list of objects, a key gives that key of each."""
    if value is None:
        return None
    if isinstance(value, list):
        first, _, rest = path.partition(".")
        if not first.isdecimal():
            return [_nested(item, path) for item in value]
        item = value[int(first)] if int(first) < len(value) else None
        return _nested(item, rest) if rest else item
    if isinstance(value, dict):
        wanted = normalized(path)
        for key, inner in value.items():
            if normalized(key) == wanted:
                return inner
        for key, inner in value.items():
            if wanted.startswith(start := f"{normalized(key)}."):
                return _nested(inner, wanted.removeprefix(start))
    raise KeyError(path)


def cell_at(cells: Cells, column: Any) -> Any:
    try:
        return cells[column]
    except IndexError:
        return None
    except KeyError:
        pass
    try:
        return _nested(cells, column)
    except KeyError:
        raise BadRow(f'"{column}" is missing') from None


def cell_texts(cells: Cells, column: Column) -> list[str]:
    """A cell's text, or those of its list, stripped, without the empty ones."""
    cell, texts = cell_at(cells, column), []
    for item in cell if isinstance(cell, list) else [cell]:
        if isinstance(item, list | dict | bytes):
            raise BadRow(f"a cell holds a {type(item).__name__} where text was expected")
        if item is not None and (text := str(item).strip()):
            texts.append(checked_text(text))
    return texts


def checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        if BAD_BYTES in text:
            raise BadRow("some bytes are not text in the file's encoding (is --encoding right?)") from None
        raise BadRow("it holds half of a surrogate pair, which is not text") from None
    if "\0" in text:
        raise BadRow("it holds a NUL, which is not text")
    return text
