"""Fine-tune and pretrain mT5 and T5-PEGASUS.

Names are imported on first use: the text side works without TensorFlow or Keras, and Keras must not be
imported before the backend is chosen.
"""

import importlib
from typing import Any

_HOMES = {
    "DataGenerator": "feed.generator",
    "UserError": "errors",
    "adapt_tokenizer": "text.tokenizers.adapt",
    "build_model": "training.builder",
    "load_model": "training.builder",
    "load_pairs": "text.reading.pairs",
    "load_tokenizer": "weights.load",
    "pseudo_summaries": "text.pseudo_summary",
    "score": "text.scores",
}
_JOBS = (
    "finetune pretrain generate evaluate inspect compare write_pseudo_summaries prune_vocab transfer_vocab export "
    "probe selftest serve"
)
_HOMES |= dict.fromkeys(_JOBS.split(), "jobs.functions")
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
