"""ROUGE and BLEU, from 0 to 100, in named variants, with bootstrap intervals."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import regex
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu
from rouge import Rouge
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer
from sacrebleu.metrics import BLEU

from t5_finetune.errors import UserError
from t5_finetune.text.scripts import is_unspaced, sentences

VARIANTS = {
    "character": "by character, lower-cased; corpus BLEU",
    "english": "rouge-score's words, stemmed; sacreBLEU 13a",
    "word": "by word in any alphabet, lower-cased; sacreBLEU intl",
    "t5-pegasus": "as the original finetune.py: by character, sets of n-grams, mean sentence BLEU",
}
_ROUGES = ["rouge1", "rouge2", "rougeL", "rougeLsum"]
_RESAMPLES = 1000


@dataclass(frozen=True)
class Scores:
    variant: str
    values: dict[str, float]
    intervals: dict[str, tuple[float, float]]  # 95%, over rows
    rows: dict[str, list[float]]

    def __str__(self) -> str:
        figures = "  ".join(f"{name} {value:.2f}" for name, value in self.values.items())
        return f"{figures}  ({self.variant})"


def choose_variant(references: Sequence[str]) -> str:
    text = " ".join(reference[:500] for reference in references[:: max(1, len(references) // 1000)])
    if is_unspaced(text):
        return "character"
    letters = regex.findall(r"\p{L}", text)
    return "english" if letters and sum(map(str.isascii, letters)) >= 0.99 * len(letters) else "word"


def _tokenizer(variant: str) -> Callable[[str], list[str]]:
    if variant == "english":
        return DefaultTokenizer(use_stemmer=True).tokenize
    pattern = regex.compile(r"\S" if variant == "character" else r"\w+")
    return lambda text: pattern.findall(text.lower())


def _one_sentence_a_line(text: str) -> str:
    """ROUGE-Lsum takes lines for sentences. Without this it would equal ROUGE-L on every generated text."""
    return text if "\n" in text else "\n".join(sentences(text))


def _original(prediction: str, references: Sequence[str]) -> list[float]:
    spaced = " ".join(prediction).lower()
    targets = [" ".join(reference).lower() for reference in references]
    best = [0.0, 0.0, 0.0]
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + len(spaced) + max(map(len, targets)))  # `rouge` recurses once a character
    try:
        for target in targets:
            if spaced.strip(".") and target.strip("."):  # it raises on these
                found = Rouge().get_scores(spaced, target)[0]
                best = [
                    max(old, found[name]["f"])
                    for old, name in zip(best, ("rouge-1", "rouge-2", "rouge-l"), strict=True)
                ]
    finally:
        sys.setrecursionlimit(limit)
    smoothing = SmoothingFunction().method1
    return [*best, sentence_bleu([t.split(" ") for t in targets], spaced.split(" "), smoothing_function=smoothing)]


def score(predictions: Sequence[str], references: Sequence[str | Sequence[str]], variant: str = "auto") -> Scores:
    """Each prediction has one reference or several; ROUGE takes the best of them."""
    if len(predictions) != len(references):
        raise UserError(f"There are {len(predictions):,} predictions for {len(references):,} references.")
    targets = [[row] if isinstance(row, str) else list(row) or [""] for row in references]
    variant = choose_variant([row[0] for row in targets]) if variant == "auto" else variant
    if variant not in VARIANTS:
        raise UserError(f"There is no score variant {variant!r}. Choose from auto, {', '.join(VARIANTS)}.")
    pairs = list(zip(predictions, targets, strict=True)) or [("", [""])]
    if variant == "t5-pegasus":
        names = ["rouge1", "rouge2", "rougeL", "bleu"]
        table = 100 * np.array([_original(*pair) for pair in pairs], float)
    else:
        names = _ROUGES
        scorer = RougeScorer(names, tokenizer=SimpleNamespace(tokenize=lru_cache(64)(_tokenizer(variant))))
        splitting = {"character": "char", "english": "13a", "word": "intl"}[variant]
        bleu = BLEU(tokenize=splitting, lowercase=variant == "character", effective_order=True)
        rows = []
        for prediction, row in pairs:
            rouge = scorer.score_multi([_one_sentence_a_line(text) for text in row], _one_sentence_a_line(prediction))
            counts = bleu.sentence_score(prediction, row)
            figures = [100 * rouge[name].fmeasure for name in names]
            rows.append([*figures, *counts.counts, *counts.totals, counts.sys_len, counts.ref_len])
        table = np.array(rows, float)

    def summary(weights: np.ndarray) -> list[float]:
        sums = weights @ table
        figures = (sums[: len(names)] / len(table)).tolist()
        if counts := [round(count) for count in sums[len(names) :]]:
            figures.append(BLEU.compute_bleu(counts[:4], counts[4:8], counts[8], counts[9], "exp").score)
        return figures

    random, size = np.random.default_rng(0), len(table)
    resampled = [summary(np.bincount(random.integers(size, size=size), minlength=size)) for _ in range(_RESAMPLES)]
    low, high = np.quantile(resampled, [0.025, 0.975], axis=0).tolist()
    every = list(dict.fromkeys([*names, "bleu"]))
    return Scores(
        variant,
        dict(zip(every, summary(np.ones(size)), strict=True)),
        dict(zip(every, zip(low, high, strict=True), strict=True)),
        dict(zip(names, table.T.tolist(), strict=False)),
    )
