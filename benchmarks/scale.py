"""Time to the first update, and peak memory, as the data grows tenfold: through the real commands."""

import argparse
import json
import random
import tempfile
from pathlib import Path

from benchmarks.harness import print_table, watch
from benchmarks.workloads import wikipedia
from t5_finetune import load_pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the public data (see docs/performance.md)")
    parser.add_argument("--pairs", type=int, nargs="*", default=[240_000, 2_400_000])
    parser.add_argument("--documents", type=int, nargs="*", default=[40_000, 400_000])
    flags = parser.parse_args()
    data = flags.data
    model = ["--model", "tiny", "--tokenizer", data / "tokenizers/t5_pegasus_vocab.txt", "--log-every", 1]
    pairs, rows, draw = load_pairs(data / "csl/train.tsv"), [], random.Random(0)
    documents = wikipedia(data)
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        for count in flags.pairs:
            with (home / "pairs.tsv").open("w", encoding="utf-8") as file:
                for number, (source, target) in enumerate(draw.choices(pairs, k=count)):
                    file.write(f"{target}\t{number}{source[:110]}\n".replace('"', ""))  # LCSTS's length
            for attempt in ("first run", "second run"):
                arguments = ["finetune", *model, "--train", home / "pairs.tsv", "--max-steps", 1, "--max-length", 4]
                rows.append([f"finetune, {count:,} pairs, {attempt}", *watch(arguments, home / f"{count} {attempt}")])
        for count in flags.documents:
            with (home / "corpus.jsonl").open("w", encoding="utf-8") as file:
                for number, text in enumerate(draw.choices(documents, k=count)):
                    file.write(json.dumps({"text": f"{number}{text}"}, ensure_ascii=False) + "\n")
            corpus, size = ["--corpus", home / "corpus.jsonl"], f"{(home / 'corpus.jsonl').stat().st_size / 1e6:.0f} MB"
            arguments = ["pretrain", *model, *corpus, "--max-steps", 5, "--batch-size", 8]
            rows.append([f"pretrain, {size}", *watch(arguments, home / f"pretrain {count}")])
            rows.append(
                [
                    f"pseudo-summaries, {size}, to its end",
                    *watch(["pseudo-summaries", *corpus], home / f"{count}.jsonl"),
                ]
            )
    print_table(["", "Seconds", "Peak GB"], rows)


if __name__ == "__main__":
    main()
