"""Tokenizing and making pretraining pairs on one core, beside the original's method: bert4keras, jieba and pylcs.

Run it with PYTHONPATH=.venv-originals.
"""

import argparse
import gc
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.harness import print_table
from t5_finetune import load_pairs, load_tokenizer, pseudo_summaries
from t5_finetune.feed.updates import batched
from t5_finetune.settings import CorpusReading
from t5_finetune.text.corpus import Corpus
from t5_finetune.text.pseudo_summary import _chunks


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


def _timed(function: Callable[[str], Any], texts: list[str]) -> tuple[float, list]:
    gc.freeze()  # or collections would walk all of TensorFlow, which bert4keras has imported
    start = time.process_time()
    results = list(map(function, texts))
    return len(texts) / (time.process_time() - start), results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the public data (see docs/performance.md)")
    data = parser.parse_args().data
    os.environ.update(TF_KERAS="1", TF_USE_LEGACY_KERAS="1", TF_CPP_MIN_LOG_LEVEL="3")
    import jieba
    from bert4keras.snippets import text_segmentate
    from bert4keras.tokenizers import Tokenizer

    vocab = str(data / "tokenizers/t5_pegasus_vocab.txt")
    ours = load_tokenizer(vocab)
    theirs = Tokenizer(vocab, do_lower_case=True, pre_tokenize=lambda text: jieba.cut(text, HMM=False))
    for tokenizer in (ours, theirs):
        tokenizer.encode("载入词典 loading")

    def our_pairs(text: str) -> list:
        return [(ours.encode(source, 384), ours.encode(target, 128)) for source, target in pseudo_summaries(text)]

    def their_pairs(text: str) -> list:
        pairs = map(exhaustive_pair, _chunks(text_segmentate(text, 32, "\n。"), 768))
        return [
            (theirs.encode(source, maxlen=384)[0], theirs.encode(target, maxlen=128)[0]) for source, target in pairs
        ]

    abstracts = [source for source, _ in load_pairs(data / "csl/train.tsv")]
    documents = next(Corpus([str(data / "zhwiki/corpus.jsonl")], CorpusReading()).windows(10**8)).documents
    rows = []
    for name, texts, functions in [
        ("CSL abstracts to ids", abstracts, (ours.encode, lambda text: theirs.encode(text)[0])),
        ("Wikipedia passages to id pairs", documents, (our_pairs, their_pairs)),
        ("The same again, five to a document", list(map("\n".join, batched(documents, 5))), (our_pairs, their_pairs)),
    ]:
        (fast, found), (slow, expected) = (_timed(function, texts) for function in functions)
        same = sum(a == b for a, b in zip(found, expected, strict=True))
        rows.append([name, f"{fast:,.0f}", f"{slow:,.0f}", f"{fast / slow:.1f}", f"{same:,} of {len(texts):,}"])
    print_table(["A second", "Ours", "Original", "Ratio", "Same ids"], rows)


if __name__ == "__main__":
    main()
