"""Pseudo-summaries and scores by t5-pegasus's method, from the libraries that its scripts call.

Usage: original_text.py IN.json OUT.json, where IN.json has "documents" and "scored" rows. It made
fixtures/originals/text.json from that file's own texts, which are model-written.
"""

import json
import sys
from pathlib import Path

import pylcs
from bert4keras.snippets import text_segmentate
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu
from rouge import Rouge


def chunks(document):
    chunk = []
    for piece in text_segmentate(document, 32, "\n。"):
        if len(chunk) >= 3 and len("".join([*chunk, piece])) > 768:
            yield chunk
            chunk = []
        chunk.append(piece)
    if len(chunk) >= 3:
        yield chunk


def pair(pieces):
    def sides(chosen):
        return ["".join(p for i, p in enumerate(pieces) if (i in chosen) == wanted) for wanted in (False, True)]

    chosen = set()
    while True:
        rest = [i for i in range(len(pieces)) if i not in chosen]
        chosen.add(max(rest, key=lambda i: pylcs.lcs(*sides(chosen | {i}))))
        source, target = sides(chosen)
        if len(rest) == 2 or 4 * len(target) > len(source):
            return sorted((source, target), key=len, reverse=True)


def scores(prediction, reference):
    predicted, expected = " ".join(prediction).lower(), " ".join(reference).lower()
    figures = dict.fromkeys(("rouge1", "rouge2", "rougeL", "bleu"), 0.0)
    if predicted.strip():
        found = Rouge().get_scores(predicted, expected)[0]
        figures = {f"rouge{kind.upper()}": found[f"rouge-{kind}"]["f"] for kind in "12l"}
        smoothing = SmoothingFunction().method1
        figures["bleu"] = sentence_bleu([expected.split(" ")], predicted.split(" "), smoothing_function=smoothing)
    return figures


given = json.loads(Path(sys.argv[1]).read_bytes())
for row in given["documents"]:
    row["pairs"] = [pair(chunk) for chunk in chunks(row["text"])]
for row in given["scored"]:
    row.update(scores(row["prediction"], row["reference"]))
Path(sys.argv[2]).write_text(json.dumps(given, ensure_ascii=False, indent=1) + "\n", encoding="utf-8")
