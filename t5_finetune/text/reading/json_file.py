"""JSON Lines and JSON documents, as rows."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

import json_stream

from t5_finetune.errors import UserError
from t5_finetune.text.reading.memory import plain, rows_of_columns
from t5_finetune.text.reading.table import Cells, Malformed, Row, Table
from t5_finetune.text.reading.text_file import MAX_RECORD, LocalFile, head, lines, open_text, suffix, too_long


class Number(str):
    """A JSON number as it was spelled: 1.50 stays "1.50"."""


# NaN is how pandas writes an empty cell.
_JSON = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda name: None, strict=False)


def _cells(value: Any) -> Cells | Malformed:
    return value if isinstance(value, dict | list) else Malformed("a JSON object was expected")


def json_line(line: str) -> Cells | Malformed:
    try:
        return _cells(_JSON.decode(line))
    except json.JSONDecodeError as error:
        return Malformed(f"not valid JSON ({error.msg}, character {error.pos + 1})")
    except RecursionError:
        return Malformed("JSON that is nested too deeply")


def _line_rows(file: LocalFile, encoding: str) -> Iterator[Row]:
    with open_text(file, encoding) as text:
        yield from ((number, json_line(line)) for number, line in enumerate(lines(text, file), 1) if line.strip())


class _Metered:
    """A text that ends early once an array's item has passed the limit, so that the parser never holds more."""

    def __init__(self, text: IO[str]) -> None:
        self._text = text
        self.in_item: int | None = None  # characters read since an item began

    @property
    def over_the_limit(self) -> bool:
        return (self.in_item or 0) > MAX_RECORD

    def read(self, size: int = -1) -> str:
        block = "" if self.over_the_limit else self._text.read(size)
        if self.in_item is not None:
            self.in_item += len(block)
        return block.replace("\ufeff", " ")

    def seekable(self) -> bool:
        return False


def _values(file: LocalFile, encoding: str) -> Iterator[Any]:
    """The items of an array, or objects that follow each other, one at a time."""
    count = 0
    with open_text(file, encoding) as text:
        metered = _Metered(text)
        try:
            for document in json_stream.load_many(metered):
                is_array = isinstance(document, json_stream.base.StreamingJSONList)
                metered.in_item = 0 if is_array else None
                for item in document if is_array else [document]:
                    yield plain(json_stream.to_standard_types(item))
                    count += 1
                    metered.in_item = 0 if is_array else None
        except (ValueError, OSError, RecursionError, RuntimeError) as error:
            place = f"{file}, item {count + 1}"
            if metered.over_the_limit:
                raise too_long(place) from None
            raise UserError(f"{place}: not valid JSON ({error}).") from None


def _rows_within(document: dict[str, Any]) -> list[Any] | None:
    """The rows of a table that is written as one object: by column, as pandas does, or under a key such as "data"."""
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [document["columns"], *document["data"]]
    values = list(document.values())
    tables = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(tables) == 1:
        return tables[0]
    if values and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        if all(key.isdecimal() for key in values[0]):
            return rows_of_columns({name: [column[key] for key in values[0]] for name, column in document.items()})
        return None
    if values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return rows_of_columns(document)
    return None


def _document_rows(file: LocalFile, encoding: str) -> Iterator[Row]:
    values = _values(file, encoding)
    first = list(islice(values, 2))
    if len(first) == 1 and head(file, encoding).lstrip().startswith("{"):
        first = _rows_within(first[0]) or first
    yield from enumerate(map(_cells, chain(first, values)), 1)


def json_table(file: LocalFile, encoding: str) -> Table:
    first, second, *_ = [*filter(str.strip, head(file, encoding, 2**20).split("\n")), "", ""]
    first = first.strip()
    if first.startswith("["):
        is_lines = first.endswith("]") and second.startswith("[")
    elif suffix(file.path) == ".json":
        is_lines = first != "{" and second.startswith("{")
    else:
        is_lines = first != "{"
    if is_lines or not first:
        return Table(file.name, lambda: _line_rows(file, encoding), "line", [encoding, "JSON Lines"])
    return Table(file.name, lambda: _document_rows(file, encoding), "item", [encoding, "JSON"])
