"""What a run would read, in figures; and the part of it that is held out."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from t5_finetune.console import excerpt
from t5_finetune.errors import UserError
from t5_finetune.feed.encoded import EncodedPairs

SIDES = ("source", "target")
_HELD_FRACTION = 0.05
_MOST_HELD = 1000


def length_figures(lengths: np.ndarray, limit: int, unknown: int) -> dict[str, Any]:
    """Of one side's token counts before cutting."""
    top = max(limit, int(np.quantile(lengths, 0.995)))
    counts, edges = np.histogram(np.minimum(lengths, top), np.arange(0.5, top + top // 40 + 2, top // 40 + 1))
    return {
        "mean": float(lengths.mean()),
        "median": float(np.median(lengths)),
        "longest": int(lengths.max()),
        "limit": limit,
        "cut": float((lengths > limit).mean()),
        "unknown": unknown / int(lengths.sum()),
        "histogram": {"edges": edges.tolist(), "counts": counts.tolist()},
    }


def survey(pairs: EncodedPairs, training: Sequence[EncodedPairs] = ()) -> dict[str, Any]:
    """With `training`, also how many of the rows' sources stand there too."""
    facts, file, columns = pairs.facts, pairs.file, pairs.file.columns
    first = next(iter(file))
    targets = [columns.name(column) for column in columns.targets]
    figures: dict[str, Any] = {
        "file": file.name,
        "rows": len(pairs),
        "decisions": file.decisions,
        "columns": {
            "source": file.template or columns.name(columns.sources[0]),
            "target": targets[0] if len(targets) == 1 else targets,
        },
        "template": file.template,
        "unused_columns": [columns.name(column) for column in columns.unused],
        "example": {"source": first.source, "target": first.references[0]},
        "duplicates": len(pairs) - _distinct(facts["pair"]),
        "notes": list(pairs.notes),
    }
    for index, limit in enumerate(pairs.encoder.limits):
        figures[SIDES[index]] = length_figures(facts["whole"][:, index], limit, int(facts["unknown"][:, index].sum()))
    if training:
        found = [np.isin(facts["source"], other.facts["source"]) for other in training]
        figures["overlap"] = int(np.any(found, axis=0).sum())
    return figures


def pooled_figures(files: Sequence[EncodedPairs]) -> dict[str, Any]:
    """Each side's `length_figures`, over all the files."""
    figures = {}
    for index, limit in enumerate(files[0].encoder.limits):
        lengths = np.concatenate([pairs.facts["whole"][:, index] for pairs in files])
        unknown = sum(int(pairs.facts["unknown"][:, index].sum()) for pairs in files)
        figures[SIDES[index]] = length_figures(lengths, limit, unknown)
    return figures


def _distinct(hashes: np.ndarray) -> int:
    ordered = np.sort(hashes)
    return 1 + int(np.count_nonzero(ordered[1:] != ordered[:-1]))


def describe_lengths(figures: dict[str, Any], unit: str = "tokens") -> str:
    lengths = f"{unit}: mean {figures['mean']:.0f}, longest {figures['longest']:,}"
    if unit != "tokens":
        return lengths
    return f"{lengths}; {figures['cut']:.1%} of rows are cut at {figures['limit']}; {figures['unknown']:.2%} unknown"


def describe(figures: dict[str, Any], unit: str = "tokens") -> str:
    lines = [f"{figures['file']}: {figures['rows']:,} pairs, {figures['duplicates']:,} of them duplicates"]
    if figures["decisions"]:
        lines.append(f"  read as: {'; '.join(figures['decisions'])}")
    for side in SIDES:
        kind = "template" if side == "source" and figures["template"] else "column"
        lines.append(f"  {side}: {kind} {figures['columns'][side]!r}, such as: {excerpt(figures['example'][side], 70)}")
        lines.append(f"          {describe_lengths(figures[side], unit)}")
    if figures["unused_columns"]:
        lines.append(f"  unused columns: {excerpt(', '.join(map(repr, figures['unused_columns'])), 300)}")
    if "overlap" in figures:
        lines.append(f"  overlap: {figures['overlap']:,} of these sources also stand in the training data")
    return "\n".join(lines + [f"  {note}" for note in figures["notes"]])


def check_unknown(rate: float, limit: float, what: str, examples: Callable[[], str] = str) -> None:
    """`examples` gives a sentence that names the commonest unknown characters."""
    if rate > limit:
        problem = f"The tokenizer turns {rate:.0%} of the tokens of {what} into unknown tokens."
        remedy = "Use a model for this language, such as google/mt5-small, or raise --max-unknown."
        raise UserError(" ".join(filter(None, [problem, examples(), remedy])))


def hold_out(files: Sequence[EncodedPairs], seed: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each file's rows to train on, and its rows to validate on. No source is on both sides, in any file."""
    held_rows, held_sources = [], []
    for pairs in files:
        sources, first_rows = np.unique(pairs.facts["source"], return_index=True)
        if len(sources) < 2:
            raise UserError(f"{pairs.file.name} has only one distinct source, so none can be held out. Give --valid.")
        count = max(1, min(_MOST_HELD // len(files), round(_HELD_FRACTION * len(sources))))
        held = np.random.default_rng(seed).choice(len(sources), count, replace=False)
        held_rows.append(np.sort(first_rows[held]))
        held_sources.append(sources[held])
    every_held = np.concatenate(held_sources)
    training_rows = [np.flatnonzero(~np.isin(pairs.facts["source"], every_held)).astype(np.uint32) for pairs in files]
    for pairs, rows in zip(files, training_rows, strict=True):
        if not len(rows):
            raise UserError(f"Holding out validation pairs leaves nothing of {pairs.file.name}. Give --valid.")
    return training_rows, held_rows
