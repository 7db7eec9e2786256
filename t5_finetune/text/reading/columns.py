"""Finds the header, and the source and target columns, from a file's first rows. It asks where it cannot tell."""

import re
import statistics
import unicodedata
from collections import Counter
from dataclasses import dataclass
from typing import Any

from t5_finetune.console import excerpt
from t5_finetune.errors import UserError
from t5_finetune.settings.data import Reading
from t5_finetune.text.reading.table import Malformed, Row

_USUAL = {
    "source": "source src content text article document input inputs body dialogue passage question source_text "
    "input_text 正文 内容 原文 文本 文章 输入 內容 內文",
    "target": "target tgt title summary highlights headline output outputs targets answer target_text "
    "标题 摘要 题目 输出 目标 標題",
}
# An abstract is the source of a title, and the target of an article.
_EITHER = {"abstract", "abst", "摘要"}
_CLEARLY_LONGER = 1.2


@dataclass(frozen=True)
class Columns:
    source: int | str
    target: int | str | None  # None when only sources are read
    width: int  # of rows that are lists
    header: list[str] | None
    starts_after: int  # the number of the header's row, or 0

    def name(self, column: Any) -> int | str:
        return self.header[column] if self.header else column


def fold(name: Any) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", str(name)).strip()).casefold()


def filled(cells: list[Any]) -> list[int]:
    return [index for index, cell in enumerate(cells) if cell is not None and str(cell).strip()]


def _given(names: list[str], given: str, path: object) -> int:
    matches = [i for i, name in enumerate(names) if name == given] or [
        i for i, name in enumerate(names) if fold(name) == fold(given)
    ]
    if len(matches) == 1:
        return matches[0]
    if not matches and given.isdecimal() and int(given) < len(names):
        return int(given)
    raise UserError(f'{path} has {"several columns" if matches else "no column"} "{given}". {_listing(names)}')


def _listing(names: list[str]) -> str:
    if not any(names):
        return f"It has no header, and {len(names)} columns, numbered from 0."
    return "Its columns are " + ", ".join(f'"{excerpt(name, 30)}"' for name in names[:40] if name) + "."


def _by_name(
    names: list[str], used: list[int], options: Reading, targets: bool, path: object, ask: str
) -> dict[str, int]:
    given = {"source": options.source_column, "target": options.target_column}
    sides = ["source", "target"] if targets else ["source"]
    chosen = {side: _given(names, name, path) for side in sides if (name := given[side]) is not None}
    if len(set(chosen.values())) < len(chosen):
        raise UserError("--source-column and --target-column name the same column.")
    for side in sides:
        if side in chosen:
            continue
        free = [index for index in used if index not in chosen.values()]
        fits = [index for index in free if fold(names[index]) in {*_USUAL[side].split(), *_EITHER}]
        other_side = "target" if side == "source" else "source"
        if other_side not in chosen and not any(
            fold(names[i]) in _USUAL[other_side].split() for i in set(free) - set(fits)
        ):
            fits = [index for index in fits if fold(names[index]) not in _EITHER] or fits
        if len(fits) > 1:
            raise UserError(f"{path} has several columns that could be the {side}: {[names[i] for i in fits]}. {ask}")
        # The column that is left over is taken only where its name is no evidence against it, as "id" would be.
        if fits or (len(free) == 1 and (not any(names) or not targets or given[other_side] is not None)):
            chosen[side] = (fits or free)[0]
    return chosen


def _length(cell: Any) -> int:
    return len(str(cell or "").strip())


def _is_named(cells: list[Any], options: Reading) -> bool:
    names = {name for usual in _USUAL.values() for name in usual.split()} | _EITHER
    names |= {fold(name) for name in (options.source_column, options.target_column) if name and not name.isdecimal()}
    usual = sum(fold(cells[index]) in names for index in filled(cells))
    return usual >= min(2, len(filled(cells))) or (usual > 0 and all(_length(cell) <= 30 for cell in cells))


def _looks_like_a_header(rows: list[list[Any]], width: int) -> bool:
    """Short labels above a column whose every other cell is far longer."""
    first, rest = rows[0], [row for row in rows[1:] if len(row) == width]
    if len(rest) < 2 or len(first) != width or any(_length(cell) > 24 for cell in first):
        return False
    shortest = [min((_length(row[i]) for row in rest if _length(row[i])), default=0) for i in range(width)]
    return all(first[i] for i in range(width) if shortest[i]) and any(
        shortest[i] > max(12, 3 * _length(first[i])) for i in range(width)
    )


def _find_header(rows: list[tuple[int, list[Any]]], width: int, options: Reading) -> int | None:
    """Its place in `rows`. Only titles and notes may stand above it: rows that fill fewer cells."""
    if options.header is False:
        return None
    for place, (_, cells) in enumerate(rows[:20]):
        count = len(filled(cells))
        if (count > 1 or width == 1) and _is_named(cells, options):
            return place
        if count > width / 2:
            if options.header or _looks_like_a_header([cells for _, cells in rows[place:]], len(cells)):
                return place
            break
    return 0 if options.header else None


def _headerless_pair(rows: list[list[Any]], used: list[int], path: object) -> dict[str, int]:
    first, second = (statistics.mean(_length(row[i]) for row in rows if len(row) > used[1]) for i in used)
    if first > _CLEARLY_LONGER * second:
        raise UserError(
            f"{path} has no header, so it would be read as title, then content; but its first column is the longer "
            f"({first:.0f} characters against {second:.0f}). Which is the source? "
            f"Give --source-column {used[0]} or --source-column {used[1]}."
        )
    return {"source": used[1], "target": used[0]}


def find_columns(
    sample: list[Row], options: Reading, targets: bool, path: object, flag: str = "--source-column"
) -> Columns:
    """`sample` holds the first rows that are not blank. Without `targets`, only the source is looked for."""
    ask = f"Give {flag}{' and --target-column' * targets}: a name, or a number from 0."
    records = [cells for _, cells in sample if isinstance(cells, dict)]
    rows = [(number, cells) for number, cells in sample if isinstance(cells, list)]
    if not records and not rows:
        problems = [f", line {number}: {cells.problem}" for number, cells in sample if isinstance(cells, Malformed)]
        raise UserError(f"{path}{problems[0] if problems else ' has no rows'}.")
    header, starts_after = None, 0
    if len(records) >= len(rows):
        names = list({fold(key): key for record in reversed(records) for key in record}.values())
        used = list(range(len(names)))
    else:
        usual = Counter(len(filled(cells)) for _, cells in rows).most_common()
        place = _find_header(rows, max(usual, key=lambda item: item[::-1])[0], options)
        if place is not None:
            starts_after, header = rows[place][0], [str(cell).strip() for cell in rows[place][1]]
            rows = rows[place:]
        width = len(header) if header else Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
        names = header or [""] * width
        used = sorted({index for _, cells in rows for index in filled(cells[:width])})
    chosen = _by_name(names, used, options, targets, path, ask)
    if not chosen and not any(names) and len(used) == 2:
        chosen = _headerless_pair([cells for _, cells in rows], used, path)
    if targets and len(used) < 2:
        raise UserError(f"{path} has one column, and pairs need two, divided by a tab, comma or semicolon.")
    if "source" not in chosen or (targets and "target" not in chosen):
        raise UserError(f"{path}: cannot tell which columns to read. {_listing(names)} {ask}")
    keys: list[Any] = names if len(records) >= len(rows) else list(range(len(names)))
    return Columns(
        keys[chosen["source"]], keys[chosen["target"]] if targets else None, len(names), header, starts_after
    )
