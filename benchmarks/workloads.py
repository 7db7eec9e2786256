"""The training workloads: a model with random weights, and examples of real ids."""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np

from t5_finetune import DataGenerator, load_pairs, load_tokenizer, pseudo_summaries
from t5_finetune.feed.balance import shuffled_batches
from t5_finetune.feed.examples import Example, lengths_of
from t5_finetune.feed.layout import Shape
from t5_finetune.feed.planner import Planner
from t5_finetune.model.config import ModelConfig
from t5_finetune.settings.data import CorpusReading
from t5_finetune.text.reading.corpus import Corpus

_LARGER_SIZES = {
    "large": {"hidden_dim": 1024, "ffn_dim": 2816, "heads": 16},
    "xl": {"hidden_dim": 2048, "ffn_dim": 5120, "heads": 32},
}


class Workload(NamedTuple):
    size: str
    vocab_size: int
    batch_size: int
    lengths: str

    @property
    def is_pretraining(self) -> bool:
        """It streams its data, so it can neither balance its updates nor know which tokens will come."""
        return self.lengths == "zhwiki"

    @property
    def config(self) -> ModelConfig:
        if self.size not in _LARGER_SIZES:
            return ModelConfig.of_size(self.size, self.vocab_size)
        sizes = _LARGER_SIZES[self.size] | {"encoder_layers": 24, "decoder_layers": 24}
        return ModelConfig.of_size("base", self.vocab_size).changed(**sizes)


WORKLOADS = {
    "cpu": Workload("small", 50_000, 16, "csl"),
    "finetune": Workload("base", 50_000, 32, "csl"),
    "finetune-128": Workload("base", 50_000, 128, "csl"),
    "multilingual": Workload("small", 250_112, 32, "csl"),
    "pretrain": Workload("base", 50_000, 96, "zhwiki"),
    "batch-4": Workload("small", 50_000, 4, "csl"),
    "news-256": Workload("small", 50_000, 256, "news"),
    "long": Workload("small", 50_000, 4, "long"),
    "uneven": Workload("small", 50_000, 16, "uneven"),
    "mt5-base": Workload("base", 250_112, 32, "full"),
    "mt5-large": Workload("large", 250_112, 32, "full"),
    "mt5-xl": Workload("xl", 250_112, 32, "full"),
    "tiny": Workload("tiny", 1000, 4, "news"),  # for the tests, which keep the benchmarks running
}
ON_GPU = ["finetune", "finetune-128", "multilingual", "pretrain"]
# Mean, deviation and limit of the source's and the target's tokens.
_DRAWN = {
    "csl": ((141, 55, 256), (15, 4, 32)),
    "zhwiki": ((240, 75, 384), (85, 25, 128)),
    "news": ((24, 8, 48), (8, 2, 16)),
    "long": ((700, 250, 1024), (60, 20, 128)),
    "full": ((512, 0, 512), (64, 0, 64)),
}


def add_data_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, help="a folder with the public data (see docs/performance.md)")


def wikipedia(data: Path) -> list[str]:
    return next(Corpus([str(data / "zhwiki/corpus.jsonl")], CorpusReading()).windows(10**8)).documents


def _drawn(workload: Workload) -> list[Example]:
    """Lengths like the public data's, and ids whose frequencies fall off as words' do."""
    random = np.random.default_rng(0)
    if workload.lengths == "uneven":  # mostly short, with a long tail up to the default limits
        sizes = random.lognormal(np.log([110, 14]), [0.7, 0.3], (2000, 2)).clip(3, [512, 128])
    else:
        sides = [random.normal(mean, spread, 2000).clip(3, limit) for mean, spread, limit in _DRAWN[workload.lengths]]
        sizes = np.stack(sides, axis=1)

    def ids(length: float) -> np.ndarray:
        return 3 + random.zipf(1.3, int(length)) % (workload.vocab_size - 3)

    return [(ids(source), ids(target)) for source, target in sizes]


def examples_of(workload: Workload, data: Path | None) -> list[Example]:
    """The public data's real ids if `data` holds it, else drawn ones."""
    if data and workload.lengths == "csl":
        pairs = load_pairs(data / "csl_prompted/dev.tsv", 1, 2)
        generator = DataGenerator(pairs, load_tokenizer(data / "tokenizers/sentencepiece_cn.model"), 256, 32)
    elif data and workload.lengths == "zhwiki":
        pairs = [pair for text in wikipedia(data) for pair in pseudo_summaries(text)]
        generator = DataGenerator(pairs, load_tokenizer(data / "tokenizers/t5_pegasus_vocab.txt"), 384, 128)
    else:
        return _drawn(workload)
    return [(np.array(source), np.array(target)) for source, target in generator]


def timed_updates(workload: Workload, examples: list[Example], count: int) -> list[list[Example]]:
    """Evenly spaced batches of the examples sorted by length, which is the least padding that a peer can have."""
    size = workload.batch_size
    ordered = sorted(examples, key=lambda example: -len(example[0]))
    starts = ((np.arange(count) + 0.5) / count * (len(ordered) - size)).astype(int)
    return [ordered[start : start + size] for start in starts]


def as_a_run_deals(workload: Workload, updates: list[list[Example]], is_balanced: bool) -> list[list[Example]]:
    """The same examples, shuffled."""
    examples = [example for update in updates for example in update]
    return list(shuffled_batches(examples, workload.batch_size, is_balanced))


def used_tokens(workload: Workload, examples: list[Example]) -> np.ndarray | None:
    """What a run would know of its data's tokens."""
    if workload.is_pretraining:
        return None
    return np.isin(np.arange(workload.vocab_size), np.concatenate([side for example in examples for side in example]))


def planned_shape(workload: Workload, examples: list[Example], replicas: int = 1, passes: int = 1) -> Shape:
    """Each replica takes the workload's batch."""
    size = workload.batch_size * replicas
    return Planner(lengths_of(examples), size, replicas, passes, is_balanced=not workload.is_pretraining).shapes[0]


def flops(config: ModelConfig, sizes: np.ndarray) -> float:
    """Of the products that these examples need, forward and backward, on real tokens."""
    source, target = sizes.astype(float).T
    inner = config.heads * config.head_dim
    attention, ffn = 4 * config.hidden_dim * inner, 3 * config.hidden_dim * config.ffn_dim
    encoder = source * (attention + ffn) + 2 * inner * source**2
    decoder = target * (1.5 * attention + ffn) + source * attention / 2 + 2 * inner * target * (target + source)
    output = target * config.hidden_dim * config.vocab_size
    return float(6 * (config.encoder_layers * encoder + config.decoder_layers * decoder + output).sum())
