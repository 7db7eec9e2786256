"""Data that Python hands over, as rows: pairs, dictionaries, a DataFrame or a Hugging Face data set.

Neither library is imported: each kind is known by its methods.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from t5_finetune.errors import UserError
from t5_finetune.text.reading.table import Malformed, Row, Table


def plain(value: Any) -> Any:
    """With Python's own types in place of NumPy's, and None for each way to write a missing value."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if type(value).__name__ in ("NAType", "NaTType") or value != value:
        return None
    return value


def rows_of_columns(columns: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _frame_rows(frame: Any) -> Iterator[Any]:
    names = list(frame.columns)
    for cells in frame.itertuples(index=False, name=None) if hasattr(frame, "itertuples") else frame.iter_rows():
        # A frame that was made of pairs has numbers for names.
        yield cells if names == [0, 1] else dict(zip(names, cells, strict=True))


def _data_set_rows(data: Any) -> Iterator[dict[str, Any]]:
    """Classes are stored as numbers, and a model is to write their names."""
    labels = {name: kind.names for name, kind in (data.features or {}).items() if hasattr(kind, "int2str")}
    for row in data:
        yield row | {
            name: known[row[name]] if row[name] in range(len(known)) else None for name, known in labels.items()
        }


def _row(item: Any, needs_targets: bool) -> dict[str, Any] | Malformed:
    item = plain(item)
    if isinstance(item, dict):
        return item
    if isinstance(item, list) and len(item) == 2:
        return {"source": item[0], "target": item[1]}
    if not needs_targets and not isinstance(item, list):
        return {"source": item}
    return Malformed(f"a (source, target) pair or a dictionary was expected, not {item!r:.60}")


def memory_table(data: Any, needs_targets: bool) -> Table:
    name = f"the {type(data).__name__} given"
    if isinstance(data, Mapping):
        if any(hasattr(value, "features") for value in data.values()):
            raise UserError(f"The data set has the splits {list(data)}. Give one of them.")
        lengths = {len(column) if hasattr(column, "__len__") else None for column in data.values()}
        if len(lengths) != 1 or None in lengths or any(isinstance(column, str) for column in data.values()):
            raise UserError("A dictionary of data needs a list for each column, all of one length.")
        data = rows_of_columns(data)
    elif hasattr(data, "to_pylist"):
        data = data.to_pylist()
    elif not isinstance(data, Iterable) or isinstance(data, bytes):
        raise UserError(f"Data is a path, pairs, a DataFrame or a data set, not {data!r:.60}.")

    def rows() -> Iterator[Row]:
        items = data
        if hasattr(type(data), "itertuples") or hasattr(type(data), "iter_rows"):
            items = _frame_rows(data)
        elif hasattr(data, "features"):
            items = _data_set_rows(data)
        return enumerate((_row(item, needs_targets) for item in items), 1)

    return Table(name, rows, "row")
