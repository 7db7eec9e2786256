"""Tokenizing and making pretraining pairs on one core, beside the original's method: bert4keras, jieba and pylcs.

Run it with PYTHONPATH=.venv-originals.
"""

import argparse
import gc
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import print_table
from benchmarks.workloads import wikipedia
from t5_finetune import load_pairs, load_tokenizer
from t5_finetune.feed.corpus_feed import Objective, _tasks
from t5_finetune.feed.encoded import Encoder
from t5_finetune.text.pseudo_summary import _chunks
from t5_finetune.text.tokenizers.base import Tokenizer
from t5_finetune.workers import batched

_FIRST_TEXT = "载入词典 loading"  # both sides load their dictionaries on first use


def exhaustive_pair(pieces: list[str]) -> list[str]:
    """Every remaining piece is tried in every round, on pylcs."""
    import pylcs

    def sides(chosen: set[int]) -> list[str]:
        return ["".join(p for i, p in enumerate(pieces) if (i in chosen) == wanted) for wanted in (False, True)]

    chosen: set[int] = set()
    while True:
        chosen.add(
            max((i for i in range(len(pieces)) if i not in chosen), key=lambda i: pylcs.lcs(*sides(chosen | {i})))
        )
        source, target = sides(chosen)
        if len(chosen) == len(pieces) - 1 or 4 * len(target) > len(source):
            return sorted((source, target), key=len, reverse=True)


def _timed(function: Callable[[list[str]], list], texts: list[str]) -> tuple[float, list]:
    gc.freeze()  # or collections would walk all of TensorFlow, which bert4keras has imported
    start = time.process_time()
    results = function(texts)
    return len(texts) / (time.process_time() - start), results


def our_ids(tokenizer: Tokenizer, texts: list[str]) -> list:
    """As finetune.py does."""
    return [ids for task in _tasks(texts) for ids in tokenizer.wrap_all(tokenizer.ids_of_all(task))]


def our_pairs(tokenizer: Tokenizer, texts: list[str]) -> list:
    """As train.py's workers do."""
    objective, random = Objective("pseudo-summary", Encoder(tokenizer, "", 384, 128)), np.random.default_rng(0)
    return [side for task in _tasks(texts) for example in objective.examples(task, random) for side in example]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the public data (see docs/performance.md)")
    data = parser.parse_args().data
    os.environ.update(TF_KERAS="1", TF_USE_LEGACY_KERAS="1", TF_CPP_MIN_LOG_LEVEL="3")
    import jieba
    from bert4keras.snippets import text_segmentate
    from bert4keras.tokenizers import Tokenizer as Original

    vocab = str(data / "tokenizers/t5_pegasus_vocab.txt")
    theirs = Original(vocab, do_lower_case=True, pre_tokenize=lambda text: jieba.cut(text, HMM=False))
    theirs.encode(_FIRST_TEXT)

    def loaded() -> Tokenizer:
        tokenizer = load_tokenizer(vocab)
        tokenizer.ids_of_all([_FIRST_TEXT])
        return tokenizer

    def their_ids(texts: list[str]) -> list:
        return [theirs.encode(text)[0] for text in texts]

    def their_pairs(texts: list[str]) -> list:
        pairs = (exhaustive_pair(chunk) for text in texts for chunk in _chunks(text_segmentate(text, 32, "\n。"), 768))
        return [
            theirs.encode(side, maxlen=most)[0] for pair in pairs for side, most in zip(pair, (384, 128), strict=True)
        ]

    abstracts = [source for source, _ in load_pairs(data / "csl/train.tsv")]
    documents = wikipedia(data)
    rows = []
    for name, texts, ours, original in [
        ("CSL abstracts to ids", abstracts, our_ids, their_ids),
        ("Wikipedia passages to id pairs", documents, our_pairs, their_pairs),
        ("Five passages to a document", list(map("\n".join, batched(documents, 5))), our_pairs, their_pairs),
    ]:
        rates = []
        for _ in range(3):  # each time with a new tokenizer, which has seen no word
            slow, expected = _timed(original, texts)
            fast, found = _timed(partial(ours, loaded()), texts)
            if list(map(list, found)) != expected:
                raise SystemExit(f"{name}: the ids differ from the original's.")
            rates.append([slow, fast])
        slow, fast = np.median(rates, axis=0)
        rows.append([name, f"{slow:,.0f}", f"{fast:,.0f} ({fast / slow:.1f}x)"])
    print_table(["A second", "Original", "Ours"], rows)


if __name__ == "__main__":
    main()
