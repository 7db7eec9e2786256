"""JSON Lines, JSON arrays, Parquet and workbooks, as rows."""

import datetime
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from t5_finetune.errors import UserError, reading
from t5_finetune.text.reading.table import Malformed, Row
from t5_finetune.text.reading.text_file import MAX_RECORD, lines, open_text, too_long

# Numbers keep their spelling: 1.50 stays "1.50". NaN is how pandas writes an empty cell.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda name: None, strict=False)
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_BLOCK = 2**20


def _cells(value: Any) -> list[Any] | dict[str, Any] | Malformed:
    return value if isinstance(value, dict | list) else Malformed("a JSON object was expected")


def json_line(line: str) -> list[Any] | dict[str, Any] | Malformed:
    try:
        return _cells(_JSON.decode(line))
    except json.JSONDecodeError as error:
        return Malformed(f"not valid JSON ({error.msg}, character {error.pos + 1})")
    except RecursionError:
        return Malformed("JSON that is nested too deeply")


def _json_values(file: IO[str], path: Path) -> Iterator[Row]:
    """The items of one array, or objects laid out over several lines, without holding the whole file."""
    text = file.read(_BLOCK).removeprefix("\ufeff")
    in_array = text.lstrip().startswith("[")
    start = text.index("[") + 1 if in_array else 0
    line, counted = 1, 0
    while True:
        start = _BETWEEN_VALUES.match(text, start).end()  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        if in_array and text.startswith("]", start):
            if (text[start + 1 :] + file.read(_BLOCK)).strip():
                raise UserError(f"{path}, line {line}: something follows the end of the JSON array.")
            return
        try:
            value, start = _JSON.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError) as error:
            size, more = len(text) - start, file.read(_BLOCK)
            if not more and not size and not in_array:
                return
            if more and size <= MAX_RECORD:
                text, start, counted = text[start:] + more, 0, 0
                continue
            problem = getattr(error, "msg", "nested too deeply") if size else "the array is not closed"
            if more and (problem.startswith("Unterminated") or getattr(error, "pos", 0) > len(text) - 8):
                raise too_long(f"{path}, line {line}") from None
            raise UserError(f"{path}, line {line}: not valid JSON ({problem}).") from None
        yield line, _cells(value)


def json_rows(path: Path, encoding: str | None) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        head = [line.strip() for line in islice(filter(str.strip, file.read(_BLOCK).lstrip("\ufeff").split("\n")), 2)]
        file.seek(0)
        first = head[0] if head else ""
        one_list_a_line = len(head) == 2 and first.endswith("]") and head[1].startswith("[")
        if first == "{" or (first.startswith("[") and not one_list_a_line):
            yield from _json_values(file, path)
        else:
            yield from ((number, json_line(line)) for number, line in enumerate(lines(file, path), 1) if line.strip())


def parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    with reading(path, "Parquet"), pyarrow.parquet.ParquetFile(path) as file:
        yield from enumerate((row for batch in file.iter_batches(4096) for row in batch.to_pylist()), 1)


def _as_shown(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{cell:.15g}"  # a spreadsheet's precision, and 7 for 7.0
    if isinstance(cell, datetime.datetime):
        return cell.isoformat(" ")
    return str(cell).replace("\r\n", "\n")


def sheets(path: Path) -> dict[str, list[Row]]:
    """The sheets that hold anything."""
    from python_calamine import CalamineWorkbook

    with reading(path, "a workbook"):
        book = CalamineWorkbook.from_path(path)
        grids = {
            name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
            for name in book.sheet_names
        }
    return {
        name: [(number, [_as_shown(cell) for cell in cells]) for number, cells in enumerate(grid, 1)]
        for name, grid in grids.items()
        if grid
    }
