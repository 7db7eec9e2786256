"""Whether the host can feed 8 GPUs in pretraining: the processor time that one update's input takes, with no device."""

import argparse
import json
import tempfile
import time
from itertools import islice
from pathlib import Path

import psutil

from benchmarks.harness import print_table
from benchmarks.workloads import WORKLOADS, wikipedia
from t5_finetune import load_tokenizer
from t5_finetune.feed.corpus_feed import CorpusFeed, Objective
from t5_finetune.feed.encoded import Encoder
from t5_finetune.feed.planner import Planner
from t5_finetune.settings.data import CorpusReading
from t5_finetune.text.reading.corpus import Corpus

_REPLICAS = 8


def _processor_seconds() -> tuple[float, float]:
    return time.process_time(), sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the public data (see docs/performance.md)")
    parser.add_argument("--updates", type=int, default=100)
    flags = parser.parse_args()
    data, workload = flags.data, WORKLOADS["pretrain"]
    size, documents = _REPLICAS * workload.batch_size, wikipedia(data)
    encoder = Encoder(load_tokenizer(data / "tokenizers/t5_pegasus_vocab.txt"), "", 384, 128)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".jsonl") as file:
        for number in range(2 * size * flags.updates):
            print(json.dumps({"text": f"{number}{documents[number % len(documents)]}"}, ensure_ascii=False), file=file)
        file.flush()
        feed = CorpusFeed(Corpus([file.name], CorpusReading()), Objective("pseudo-summary", encoder), size, 0, None)
        planner, updates = Planner(feed.lengths, size, _REPLICAS, 1, 4, feed.longest), feed.updates(None)
        next(updates)  # the workers start
        before = _processor_seconds()
        for update in islice(updates, flags.updates):
            planner.batches(update.examples, workload.config)
        spent = [f"{1000 * (b - a) / flags.updates:.0f}" for a, b in zip(before, _processor_seconds(), strict=True)]
    print_table(["Pairs in an update", "Main process, ms", "All workers, ms"], [[str(size), *spent]])


if __name__ == "__main__":
    main()
