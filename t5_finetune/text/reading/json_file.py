"""JSON Lines and JSON documents, as rows."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from t5_finetune.errors import UserError
from t5_finetune.text.reading.memory import rows_of_columns
from t5_finetune.text.reading.table import Cells, Malformed, Row, Table
from t5_finetune.text.reading.text_file import MAX_RECORD, LocalFile, head, lines, open_text, suffix, too_long


class Number(str):
    """A JSON number as it was spelled: 1.50 stays "1.50"."""


# NaN is how pandas writes an empty cell.
_JSON = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda name: None, strict=False)
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_BLOCK = 2**20
_LONGEST_WORD = 16  # characters: a block may end within -Infinity, or within an escaped surrogate pair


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


def _values(file: LocalFile, encoding: str) -> Iterator[Any]:
    """The items of an array, or objects that follow each other, one at a time.

    The streaming libraries respell numbers, or refuse the NaN that pandas writes, so `json` decodes each value.
    """
    with open_text(file, encoding) as text:
        buffer, count = text.read(_BLOCK).lstrip("\ufeff \t\n"), 0
        in_array = buffer.startswith("[")
        start = 1 if in_array else 0
        while True:
            start, place = _BETWEEN_VALUES.match(buffer, start).end(), f"{file}, item {count + 1}"  # type: ignore[union-attr]
            if in_array and buffer.startswith("]", start):
                if (buffer[start + 1 :] + text.read(_BLOCK)).strip():
                    raise UserError(f"{file}: something follows the end of the JSON array.")
                return
            try:
                value, start = _JSON.raw_decode(buffer, start)
            except (json.JSONDecodeError, RecursionError) as error:
                rest = buffer[start:]
                is_cut = isinstance(error, json.JSONDecodeError) and (
                    error.msg.startswith("Unterminated") or error.pos > len(buffer) - _LONGEST_WORD
                )
                if is_cut and in_array and len(rest) > MAX_RECORD:
                    raise too_long(place) from None
                if is_cut and (more := text.read(max(_BLOCK, len(rest)))):
                    buffer, start = rest + more, 0
                    continue
                if not rest and not in_array:
                    return
                problem = getattr(error, "msg", "nested too deeply") if rest else "the array is not closed"
                raise UserError(f"{place}: not valid JSON ({problem}).") from None
            count += 1
            yield value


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
