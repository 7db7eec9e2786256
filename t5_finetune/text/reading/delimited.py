"""TSV and CSV: which delimiter, whether quotes are syntax, and the rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from t5_finetune.errors import UserError
from t5_finetune.settings.data import Reading
from t5_finetune.text.reading.header import has_known_names
from t5_finetune.text.reading.table import Malformed, Row, Table
from t5_finetune.text.reading.text_file import MAX_RECORD, LocalFile, lines, open_text, suffix, too_long

_DECLARED = re.compile(r"sep=(.)\n")  # Excel's first line
_FENCE = "```"  # around a table that was copied from Markdown
_NO_DELIMITER = "\0"
_DELIMITER_NAMES = {"\t": "tabs", ",": "commas", ";": "semicolons"}
_SAMPLE_LINES = 500
_QUOTED_CELL = re.compile(r'"((?:[^"]++|"")*+)"')


def _parse(text: Iterable[str], delimiter: str, quoted: bool, path: LocalFile) -> Iterator[Row]:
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


def _delimiter(sample: list[str], path: LocalFile) -> str:
    if sample and (declared := _DECLARED.fullmatch(sample[0])):
        return declared[1]

    def fraction(delimiter: str) -> float:
        readings = [_widths(_parse(sample, delimiter, quoted, path)) for quoted in (True, delimiter != "\t")]
        return max(_fitting(widths) / max(1, widths.total()) for widths in readings)

    # Text is full of commas but seldom has a tab, so tabs win unless the name says otherwise.
    if suffix(path.path) != ".csv" and fraction("\t") >= 0.5:
        return "\t"
    return max("\t,;|", key=fraction)


def _tabs_are_quoted(path: LocalFile, encoding: str) -> bool:
    """A spreadsheet quotes the cells that need it; a script that joins with tabs leaves quotes as text."""
    widths: Counter[int] = Counter()
    kinds: Counter[str] = Counter()
    first_line: dict[str, int] = {}
    with open_text(path, encoding) as file:
        if not any('"' in block for block in iter(lambda: file.read(2**20), "")):
            return False
        file.seek(0)
        for number, line in enumerate(lines(file, path), 1):
            if line != "\n":
                widths[line.count("\t") + 1] += 1
            if line.startswith('"') or '\t"' in line:
                for cell in line.removesuffix("\n").split("\t"):
                    if cell.startswith('"'):
                        whole = _QUOTED_CELL.fullmatch(cell)
                        kind = "open"
                        if whole:
                            kind = "escaped" if '"' in whole[1] else "plain"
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


def _is_one_column(sample: list[str], delimiter: str, path: LocalFile, options: Reading, needs_targets: bool) -> bool:
    """Whether the delimiters in these lines are only the punctuation of a text a line."""
    rows = [cells for _, cells in _parse(sample, delimiter, True, path) if isinstance(cells, list) and cells]
    if any(len(cells) > 1 and has_known_names(cells, options) for cells in rows[:5]):
        return False
    if delimiter == "\t":
        with_tabs = sum("\t" in line.strip() for line in sample)
        return not needs_targets and 2 * with_tabs < len(rows)
    if options.source_template or options.target_column or (options.source_column or "").isdecimal():
        return False
    text, widths = "".join(sample), Counter(map(len, rows))
    if not re.search(rf"{re.escape(delimiter)}(?![ \n]|\d{{3}}\b)", text):  # as in prose, a space follows each
        return not any(line.rstrip().endswith(delimiter) for line in sample[:1])
    if needs_targets:
        return False
    return suffix(path.path) != ".csv" or _fitting(widths) < 0.9 * widths.total()


def delimited_table(path: LocalFile, encoding: str, options: Reading, needs_targets: bool) -> Table:
    """The dialect is found once, since that may take a pass over the file."""
    with open_text(path, encoding) as file:
        sample = list(islice(lines(file, path), _SAMPLE_LINES))
    delimiter, kind = _delimiter(sample, path), suffix(path.path)
    is_declared = bool(sample and _DECLARED.fullmatch(sample[0]))
    if not is_declared and _is_one_column(sample, delimiter, path, options, needs_targets):
        delimiter = _NO_DELIMITER
    if options.quotes:
        quoted = options.quotes == "spreadsheet"
    elif delimiter == _NO_DELIMITER and kind != ".tsv":
        quoted = kind == ".csv" and not _widths(_parse(sample, delimiter, True, path))[0]
    else:
        quoted = delimiter not in ("\t", _NO_DELIMITER) or _tabs_are_quoted(path, encoding)

    is_fenced = delimiter != _NO_DELIMITER and any(line.startswith(_FENCE) for line in sample[:1])

    def rows() -> Iterator[Row]:
        with open_text(path, encoding) as file:
            found = islice(_parse(lines(file, path), delimiter, quoted, path), 1 if is_declared else 0, None)
            yield from (row for row in found if row[1] != [_FENCE]) if is_fenced else found

    if delimiter == _NO_DELIMITER:
        form = "one column, not divided at any mark"
    else:
        form = f"divided by {_DELIMITER_NAMES.get(delimiter, repr(delimiter))}"
    return Table(
        path.name,
        rows,
        decisions=[encoding, form, "spreadsheet quotes" if quoted else "quotes are text"],
        may_have_header=delimiter != _NO_DELIMITER or kind in (".csv", ".tsv"),
        may_be_titles=delimiter == "\t" or kind == ".csv",
    )
