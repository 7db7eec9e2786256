"""The scores of one prediction against its references, from 0 to 1."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import chain, pairwise

import regex
from rapidfuzz.distance import LCSseq

from t5_finetune.text.scripts import UNSPACED, sentences
from t5_finetune.text.subsequence import matched_tokens

_WORDS = regex.compile(rf"[{UNSPACED}]|[\w--[{UNSPACED}]]+", regex.V1)
_IDLE_SPACE = regex.compile(rf"(?<=[\W{UNSPACED}]) | (?=[\W{UNSPACED}])")


@cache
def _english_tokenizer() -> Callable[[str], list[str]]:
    from rouge_score.tokenizers import DefaultTokenizer  # with NLTK, which takes a second and 100 MB

    return DefaultTokenizer(use_stemmer=True).tokenize


_TOKENIZERS: dict[str, Callable[[str], list[str]]] = {
    "character": regex.compile(r"\S").findall,
    "english": lambda text: _english_tokenizer()(text),
    "word": _WORDS.findall,
}


def _f_measure(common: int, predicted: int, expected: int) -> float:
    return 2 * common / (predicted + expected) if common else 0.0


def _overlap(predicted: Counter, expected: Counter) -> float:
    return _f_measure((predicted & expected).total(), predicted.total(), expected.total())


@lru_cache(16)
def _tokens_by_sentence(text: str, variant: str) -> list[list[str]]:
    """ROUGE-Lsum takes lines for sentences. A text of one line is divided at its sentence ends."""
    text = text.lower()
    return [_TOKENIZERS[variant](part) for part in (text.split("\n") if "\n" in text else sentences(text))]


def rouge(prediction: str, reference: str, variant: str) -> dict[str, float]:
    """Equal to rouge-score's figures on the same tokens."""
    predicted_sentences, expected_sentences = (_tokens_by_sentence(text, variant) for text in (prediction, reference))
    predicted, expected = list(chain(*predicted_sentences)), list(chain(*expected_sentences))
    in_order = Counter(matched_tokens(expected_sentences, predicted_sentences)) & Counter(predicted)
    return {
        "rouge1": _overlap(Counter(predicted), Counter(expected)),
        "rouge2": _overlap(Counter(pairwise(predicted)), Counter(pairwise(expected))),
        "rougeL": _f_measure(LCSseq.similarity(predicted, expected), len(predicted), len(expected)),
        "rougeLsum": _f_measure(in_order.total(), len(predicted), len(expected)),
    }


def original_rouge(prediction: str, reference: str) -> dict[str, float]:
    """As t5-pegasus's finetune.py has it from `rouge` 1.0.1: by character, counting each n-gram once."""
    predicted_sentences, expected_sentences = (
        [part.split() or [""] for part in " ".join(text).lower().split(".") if part] for text in (prediction, reference)
    )
    predicted, expected = list(chain(*predicted_sentences)), list(chain(*expected_sentences))
    in_order = set(matched_tokens(predicted_sentences, expected_sentences))
    return {
        "rouge1": _overlap(Counter(set(predicted)), Counter(set(expected))),
        "rouge2": _overlap(Counter(set(pairwise(predicted))), Counter(set(pairwise(expected)))),
        "rougeL": _f_measure(len(in_order), len(set(predicted)), len(set(expected))),
    }


def original_bleu(prediction: str, references: Sequence[str]) -> float:
    from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

    predicted, *expected = (" ".join(text).lower().split(" ") for text in (prediction, *references))
    return sentence_bleu(expected, predicted, smoothing_function=SmoothingFunction().method1)


def canonical(text: str) -> str:
    """Without differences of letter case and width, or of spaces that divide no two words."""
    spaced = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return _IDLE_SPACE.sub("", spaced)


def answer_scores(prediction: str, reference: str) -> dict[str, float]:
    """Exact match, and F1 over words, of which each Chinese character is one."""
    if canonical(prediction) == canonical(reference):
        return {"exact": 1.0, "f1": 1.0}
    predicted, expected = (
        Counter(_WORDS.findall(unicodedata.normalize("NFKC", text).casefold())) for text in (prediction, reference)
    )
    return {"exact": 0.0, "f1": _overlap(predicted, expected)}
