"""What every file format is read into: numbered rows of cells."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Malformed:
    problem: str
    last_line: int | None = None  # where the row ends, if it took in further lines


# A line or row number from 1, and cells by position or by name.
Row = tuple[int, list[Any] | dict[str, Any] | Malformed]
