"""What a run would read, in figures; and the part of it that is held out."""

from typing import Any

import numpy as np

from t5_finetune.console import excerpt
from t5_finetune.errors import UserError
from t5_finetune.feed.encoded import EncodedPairs

SIDES = ("source", "target")
_HELD_SHARE = 0.05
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


def survey(pairs: EncodedPairs, training: EncodedPairs | None = None) -> dict[str, Any]:
    """With `training`, also how many of the rows' sources stand there too."""
    facts, columns, encoder = pairs.facts, pairs.file.columns, pairs.encoder
    source, references = next(iter(pairs.file))
    figures: dict[str, Any] = {
        "file": str(pairs.file.path),
        "rows": len(pairs),
        "columns": {"source": columns.name(columns.source), "target": columns.name(columns.target)},
        "example": {"source": source, "target": references[0]},
        "duplicates": len(pairs) - len(np.unique(facts["pair"])),
        "notes": pairs.notes,
    }
    for index, limit in enumerate((encoder.max_source_length, encoder.max_target_length)):
        figures[SIDES[index]] = length_figures(facts["whole"][:, index], limit, int(facts["unknown"][:, index].sum()))
    if training is not None:
        figures["overlap"] = int(np.isin(facts["source"], training.facts["source"]).sum())
    return figures


def describe_lengths(figures: dict[str, Any], unit: str = "tokens") -> str:
    lengths = f"{unit}: mean {figures['mean']:.0f}, longest {figures['longest']:,}"
    if unit != "tokens":
        return lengths
    return f"{lengths}; {figures['cut']:.1%} of rows are cut at {figures['limit']}; {figures['unknown']:.2%} unknown"


def describe(figures: dict[str, Any], unit: str = "tokens") -> str:
    lines = [f"{figures['file']}: {figures['rows']:,} pairs, {figures['duplicates']:,} of them duplicates"]
    for side in SIDES:
        lines.append(f"  {side}: column {figures['columns'][side]!r}, such as: {excerpt(figures['example'][side], 70)}")
        lines.append(f"          {describe_lengths(figures[side], unit)}")
    if "overlap" in figures:
        lines.append(f"  overlap: {figures['overlap']:,} of these sources also stand in the training data")
    return "\n".join(lines + [f"  {note}" for note in figures["notes"]])


def check_unknown(rate: float, limit: float, what: str) -> None:
    if rate > limit:
        raise UserError(
            f"The tokenizer turns {rate:.0%} of the tokens of {what} into unknown tokens, so the model cannot read "
            "them. Use a model for this language, such as google/mt5-small, or raise --max-unknown."
        )


def hold_out(pairs: EncodedPairs, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows to train on, and rows to validate on. No source is on both sides."""
    sources, first_rows = np.unique(pairs.facts["source"], return_index=True)
    if len(sources) < 2:
        raise UserError(f"{pairs.file.path} has only one distinct source, so none can be held out. Give --valid.")
    count = min(_MOST_HELD, max(1, round(_HELD_SHARE * len(sources))))
    held = np.random.default_rng(seed).choice(len(sources), count, replace=False)
    return np.flatnonzero(~np.isin(pairs.facts["source"], sources[held])), np.sort(first_rows[held])
