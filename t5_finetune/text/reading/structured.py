"""Parquet and workbooks, as rows."""

import datetime
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from t5_finetune.errors import reading
from t5_finetune.text.reading.memory import plain
from t5_finetune.text.reading.table import Row


def parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    with reading(path, "Parquet"), pyarrow.parquet.ParquetFile(path) as file:
        yield from enumerate((plain(row) for batch in file.iter_batches(4096) for row in batch.to_pylist()), 1)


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
