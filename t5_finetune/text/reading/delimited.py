"""TSV and CSV: which delimiter, whether quotes are syntax, and the rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from t5_finetune.errors import UserError
from t5_finetune.settings.data import Reading
from t5_finetune.text.reading.table import Malformed, Row
from t5_finetune.text.reading.text_file import MAX_RECORD, lines, open_text, suffix, too_long

_SAMPLE_LINES = 500
_QUOTED_CELL = re.compile(r'"((?:[^"]++|"")*+)"')


def _parse(text: Iterable[str], delimiter: str, quoted: bool, path: Path) -> Iterator[Row]:
    if not quoted:
        yield from enumerate((line.removesuffix("\n").split(delimiter) for line in text), 1)
        return
    csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
    reader = csv.reader(text, delimiter=delimiter, strict=True, skipinitialspace=True)
    while True:
        line = reader.line_num + 1
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(f"{path}, line {line}") from None
            yield line, Malformed(f"a quoted cell is not closed properly by line {reader.line_num}", reader.line_num)


def _widths(rows: Iterable[Row]) -> Counter[int]:
    """How many rows have each number of cells; 0 stands for malformed."""
    return Counter(len(cells) if isinstance(cells, list) else 0 for _, cells in rows if cells not in ([], [""]))


def _fitting(widths: Counter[int]) -> int:
    return max((count for width, count in widths.items() if width > 1), default=0)


def _delimiter(sample: list[str], path: Path) -> str:
    if sample and (declared := re.fullmatch(r"sep=(.)\n", sample[0])):
        return declared[1]

    def share(delimiter: str) -> float:
        readings = [_widths(_parse(sample, delimiter, quoted, path)) for quoted in (True, delimiter != "\t")]
        return max(_fitting(widths) / max(1, widths.total()) for widths in readings)

    # Text is full of commas but seldom has a tab, so tabs win unless the name says otherwise.
    if suffix(path) != ".csv" and share("\t") >= 0.5:
        return "\t"
    return max("\t,;|", key=share)


def _tabs_are_quoted(path: Path, encoding: str | None) -> bool:
    """A spreadsheet quotes the cells that need it; a script that joins with tabs leaves quotes as text."""
    widths: Counter[int] = Counter()
    kinds: Counter[str] = Counter()
    first_line: dict[str, int] = {}
    with open_text(path, encoding) as file:
        for number, line in enumerate(lines(file, path), 1):
            if line != "\n":
                widths[line.count("\t") + 1] += 1
            if line.startswith('"') or '\t"' in line:
                for cell in line.removesuffix("\n").split("\t"):
                    if cell.startswith('"'):
                        whole = _QUOTED_CELL.fullmatch(cell)
                        kind = "open" if not whole else "escaped" if '"' in whole[1] else "plain"
                        kinds[kind] += 1
                        first_line.setdefault(kind, number)
        if not kinds["open"]:
            # With no doubled quote anywhere, a few wholly quoted cells are quotations, and many are syntax.
            return bool(kinds["escaped"]) or 2 * kinds["plain"] >= widths.total()
        misfits = widths.total() - _fitting(widths)
        if misfits or kinds["escaped"]:  # cells of several lines or with tabs, perhaps
            file.seek(0)
            quoted = _widths(_parse(lines(file, path), "\t", True, path))
            # Quoting must explain more rows than plain text does, or as many and the doubled quotes too.
            if not quoted[0] and quoted.total() - _fitting(quoted) < misfits + bool(kinds["escaped"]):
                return True
    if kinds["escaped"]:
        raise UserError(
            f"{path} has a cell in spreadsheet quotes on line {first_line['escaped']}, and one that merely begins "
            f"with a quote on line {first_line['open']}. Mend one, or give --quotes spreadsheet or --quotes literal."
        )
    return False


class Delimited:
    """The dialect is found once, since that may take a pass over the file."""

    def __init__(self, path: Path, options: Reading) -> None:
        self._path = path
        with open_text(path, options.encoding) as file:
            self._encoding = file.encoding
            self._delimiter = _delimiter(list(islice(lines(file, path), _SAMPLE_LINES)), path)
        if options.quotes:
            self._quoted = options.quotes == "spreadsheet"
        else:
            self._quoted = self._delimiter != "\t" or _tabs_are_quoted(path, self._encoding)

    def rows(self) -> Iterator[Row]:
        with open_text(self._path, self._encoding) as file:
            yield from _parse(lines(file, self._path), self._delimiter, self._quoted, self._path)
