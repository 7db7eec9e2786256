"""Tasks whose targets are a few labels."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from t5_finetune.text.row_scores import canonical
from t5_finetune.text.scripts import word_count

OTHER = "(other)"
_MOST_LABELS = 200
_LABEL_WORDS = 3  # on average
_ROWS_FOR_A_LABEL = 3  # on average
_SHOWN_LABELS = 20


class Confusion(NamedTuple):
    labels: list[str]  # the commonest first
    counts: list[list[int]]  # [reference, prediction]


def are_labels(targets: Sequence[str]) -> bool:
    """Whether the targets are a few short texts that repeat."""
    distinct = {canonical(target) for target in targets}
    are_few = len(distinct) <= min(_MOST_LABELS, len(targets) / _ROWS_FOR_A_LABEL)
    return are_few and sum(map(word_count, distinct)) <= _LABEL_WORDS * len(distinct)


def confusion(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> Confusion:
    """Rare labels, and predictions that are no label, count together as OTHER."""
    spellings = {canonical(row[0]): row[0] for row in references}
    commonest = Counter(canonical(row[0]) for row in references).most_common(_SHOWN_LABELS)
    shown = {label: spellings[label] for label, _ in commonest}
    cells: Counter[tuple[str, str]] = Counter()
    for prediction, row in zip(predictions, references, strict=True):
        predicted, accepted = canonical(prediction), [canonical(reference) for reference in row]
        expected = predicted if predicted in accepted else accepted[0]
        cells[shown.get(expected, OTHER), shown.get(predicted, OTHER)] += 1
    labels = list(shown.values())
    if any(OTHER in cell for cell in cells):
        labels.append(OTHER)
    return Confusion(labels, [[cells[expected, predicted] for predicted in labels] for expected in labels])
