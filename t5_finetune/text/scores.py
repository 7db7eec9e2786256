"""Scores from 0 to 100, each row in its own script, with bootstrap intervals."""

import math
import numbers
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, get_args

import numpy as np
import regex
from sacrebleu.metrics import BLEU, CHRF

from t5_finetune.errors import UserError
from t5_finetune.settings.jobs import Scorer
from t5_finetune.settings.running import Score
from t5_finetune.text import row_scores
from t5_finetune.text.reading.memory import plain
from t5_finetune.text.scripts import has_unspaced, is_unspaced

VARIANTS = {
    "character": "by character, lower-cased; corpus BLEU",
    "english": "rouge-score's words, stemmed; sacreBLEU 13a",
    "word": "by word in any alphabet, lower-cased; sacreBLEU intl",
    "t5-pegasus": "as the original finetune.py: by character, sets of n-grams, mean sentence BLEU",
}
NAMES = get_args(Score)
_RESAMPLES = 1000
_LETTER = regex.compile(r"\p{L}")
_CHRF = CHRF()


@dataclass(frozen=True)
class Scores:
    variant: str  # or several, joined with +, the commonest first
    values: dict[str, float]
    intervals: dict[str, tuple[float, float]]  # 95%, over rows
    rows: dict[str, list[float]]  # of the scores that are a mean over rows

    def __str__(self) -> str:
        figures = "  ".join(f"{name} {value:.2f}" for name, value in self.values.items())
        return f"{figures}  ({self.variant})"


class Difference(NamedTuple):
    """Of one system's score from another's, on the same rows."""

    value: float
    low: float  # the 95% interval
    high: float
    p_value: float  # two-sided

    def __str__(self) -> str:
        return f"{self.value:+.2f} ({self.low:+.2f} to {self.high:+.2f}), p {self.p_value:.3f}"


def _ascii_fraction(text: str) -> float | None:
    letters = _LETTER.findall(text)
    return sum(map(str.isascii, letters)) / len(letters) if letters else None


def choose_variants(references: Sequence[str]) -> list[str]:
    """One for each row. Where a row alone cannot tell, as English from German or "2024" from Chinese, all rows do."""
    heads = [reference[:500] for reference in references]
    mainly_unspaced = 2 * sum(map(is_unspaced, heads)) > len(heads)
    latin = [head for head in heads if not has_unspaced(head) and (_ascii_fraction(head) or 0) > 0.5]
    latin_variant = "english" if (_ascii_fraction(" ".join(latin)) or 0) >= 0.99 else "word"

    def of_row(head: str) -> str:
        if has_unspaced(head):
            return "character" if mainly_unspaced or is_unspaced(head) else "word"
        fraction = _ascii_fraction(head)
        if fraction is None:
            return "character" if mainly_unspaced else latin_variant
        return latin_variant if fraction > 0.5 else "word"

    return [of_row(head) for head in heads]


@cache
def _bleu(variant: str) -> BLEU:
    splitting = {"character": "char", "english": "13a", "word": "intl"}[variant]
    return BLEU(tokenize=splitting, lowercase=variant == "character", effective_order=True)


class _Statistics:
    """Each row's scores and counts, from which the scores of any resampling of the rows follow."""

    def __init__(self, predictions: list[str], references: list[list[str]], variant: str) -> None:
        if variant != "auto" and variant not in VARIANTS:
            raise UserError(f"There is no score variant {variant!r}. Choose from auto, {', '.join(VARIANTS)}.")
        variants = choose_variants([row[0] for row in references]) if variant == "auto" else [variant] * len(references)
        self.variant = "+".join(name for name, _ in Counter(variants).most_common())
        self.size = len(predictions)
        self.rows: dict[str, list[float]] = {}
        bleu_counts, chrf_counts = [], []
        for prediction, targets, row_variant in zip(predictions, references, variants, strict=True):
            if row_variant == "t5-pegasus":
                found = [row_scores.original_rouge(prediction, target) for target in targets]
                found = [figures | {"bleu": row_scores.original_bleu(prediction, targets)} for figures in found]
            else:
                prediction, *targets = (unicodedata.normalize("NFC", text) for text in (prediction, *targets))
                found = [row_scores.rouge(prediction, target, row_variant) for target in targets]
                bleu = _bleu(row_variant).sentence_score(prediction, targets)
                bleu_counts.append([*bleu.counts, *bleu.totals, bleu.sys_len, bleu.ref_len])
            for figures, target in zip(found, targets, strict=True):
                figures |= row_scores.answer_scores(prediction, target)
            for name in found[0]:
                self.rows.setdefault(name, []).append(100 * max(figures[name] for figures in found))
            # sacreBLEU's own significance tests get chrF's counts in this way; it has no public one.
            chrf_counts += _CHRF._extract_corpus_statistics([prediction], [[target] for target in targets])
        self._bleu_counts, self._chrf_counts = np.array(bleu_counts, float), np.array(chrf_counts, float)

    def add(self, name: str, values: list[float]) -> None:
        self.rows[name] = values

    def summaries(self, resamplings: Iterable[np.ndarray]) -> dict[str, np.ndarray]:
        """Each score under each resampling, which says how many times every row counts."""
        table = np.array(list(self.rows.values()))
        found = []
        for weights in resamplings:
            figures = dict(zip(self.rows, table @ weights / self.size, strict=True))
            figures["chrf"] = _CHRF._compute_f_score((weights @ self._chrf_counts).tolist())
            if self._bleu_counts.size:
                counts = (weights @ self._bleu_counts).round().astype(int).tolist()
                figures["bleu"] = BLEU.compute_bleu(counts[:4], counts[4:8], counts[8], counts[9], "exp").score
            found.append(figures)
        return {name: np.array([figures[name] for figures in found]) for name in NAMES if name in found[0]}

    def values(self) -> dict[str, float]:
        return {name: float(found[0]) for name, found in self.summaries([np.ones(self.size)]).items()}

    def resampled(self) -> dict[str, np.ndarray]:
        """The draws depend on the number of rows alone, so two systems' are paired."""
        return self.summaries(_resamplings(self.size))


def _resamplings(size: int) -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    for _ in range(_RESAMPLES):
        yield np.bincount(random.integers(size, size=size), minlength=size).astype(float)


def _interval(draws: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(draws, [0.025, 0.975]).tolist()
    return low, high


def _column(data: Any, what: str) -> list[Any]:
    """A lone string is one row, and a DataFrame must have one column."""
    if isinstance(data, str):
        return [data]
    if hasattr(data, "columns"):
        if len(data.columns) != 1:
            raise UserError(f"The {what} are a table of {len(data.columns)} columns. Give one of them.")
        data = data[data.columns[0]]
    if not isinstance(data, Iterable) or isinstance(data, dict | set | bytes):
        raise UserError(f"The {what} must be a string or a list, not {data!r:.60}.")
    return [plain(item) for item in data]


def _text(value: Any, what: str, number: int) -> str:
    if not isinstance(value, str | int):
        problem = "is missing (None or NaN)" if value is None else f"is not text: {value!r:.60}"
        raise UserError(f"The {what} of row {number} {problem}.")
    return str(value)


def as_texts(predictions: Any) -> list[str]:
    return [_text(output, "prediction", number) for number, output in enumerate(_column(predictions, "predictions"), 1)]


def _checked(predictions: Any, references: Any) -> tuple[list[str], list[list[str]]]:
    outputs, rows = as_texts(predictions), _column(references, "references")
    if isinstance(predictions, str) and all(isinstance(row, str) for row in rows):
        rows = [rows]  # the references of the one prediction
    if len(outputs) != len(rows):
        raise UserError(f"There are {len(outputs):,} predictions for {len(rows):,} references.")
    if not outputs:
        raise UserError("There are no predictions to score.")
    targets = [
        [_text(target, "reference", number) for target in (row or [""] if isinstance(row, list) else [row])]
        for number, row in enumerate(rows, 1)
    ]
    return outputs, targets


def _users_score(scorer: Scorer, prediction: str, references: list[str]) -> float:
    value = plain(scorer(prediction, references))
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise UserError(f"The scorer must return a finite number, and gave {value!r:.60} for {prediction!r:.60}.")
    return float(value)


def score(predictions: Any, references: Any, variant: str = "auto", scorer: Scorer | None = None) -> Scores:
    """Each prediction has one reference or a list of them, of which the best counts.

    `scorer(prediction, references)` gives a number for one row. Its mean is the score named "custom".
    """
    outputs, targets = _checked(predictions, references)
    statistics = _Statistics(outputs, targets, variant)
    if scorer:
        statistics.add("custom", [_users_score(scorer, *row) for row in zip(outputs, targets, strict=True)])
    intervals = {name: _interval(draws) for name, draws in statistics.resampled().items()}
    return Scores(statistics.variant, statistics.values(), intervals, statistics.rows)


def paired_bootstrap(
    systems: Sequence[list[str]], references: list[list[str]], variant: str, custom: Sequence[list[float]] = ()
) -> list[dict[str, tuple[float, Difference]]]:
    """Each system's scores, and how they differ from the first's. `custom` holds each system's rows of that score."""
    tables = [_Statistics(predictions, references, variant) for predictions in systems]
    for table, rows in zip(tables, custom, strict=False):
        table.add("custom", rows)
    values, draws = [table.values() for table in tables], [table.resampled() for table in tables]

    def difference(system: int, name: str) -> Difference:
        gaps = draws[system][name] - draws[0][name]
        against = min((gaps <= 0).sum(), (gaps >= 0).sum())
        p_value = min(1.0, 2 * (int(against) + 1) / (len(gaps) + 1))
        return Difference(values[system][name] - values[0][name], *_interval(gaps), p_value)

    return [
        {name: (value, difference(system, name)) for name, value in values[system].items()}
        for system in range(len(systems))
    ]
