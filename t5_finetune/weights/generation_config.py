"""Transformers' generation_config.json, in both directions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from t5_finetune.console import say
from t5_finetune.settings.decoding import FOREIGN_DECODING, Decoding
from t5_finetune.weights.checkpoint import Checkpoint

# Our settings, and their names there.
_ALWAYS = {
    "max_length": "max_new_tokens",
    "min_length": "min_new_tokens",
    "beams": "num_beams",
    "no_repeat_ngram": "no_repeat_ngram_size",
    "repetition_penalty": "repetition_penalty",
    "outputs": "num_return_sequences",
}
_WITH_BEAMS = {"length_penalty": "length_penalty"}
_WITH_SAMPLING = {"sample": "do_sample", "temperature": "temperature", "top_k": "top_k", "top_p": "top_p"}
# Settings that we lack, and the values at which they do nothing.
_UNSUPPORTED = {
    "early_stopping": False,
    "num_beam_groups": 1,
    "encoder_no_repeat_ngram_size": 0,
    "typical_p": 1.0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "bad_words_ids": None,
    "suppress_tokens": None,
}
_LIBRARY_MAX_LENGTH = 20  # which older versions wrote into every config


def _names(beams: int, sample: bool) -> dict[str, str]:
    return _ALWAYS | (_WITH_BEAMS if beams > 1 else {}) | (_WITH_SAMPLING if sample else {})


def read(saved: Mapping[str, Any]) -> Decoding:
    """From a generation config, or from an older model config, which holds the same keys."""
    saved = {name: value for name, value in saved.items() if value is not None}
    # These two count the start token.
    if saved.get("max_length", _LIBRARY_MAX_LENGTH) != _LIBRARY_MAX_LENGTH:
        saved.setdefault("max_new_tokens", saved["max_length"] - 1)
    if saved.get("min_length"):
        saved.setdefault("min_new_tokens", saved["min_length"] - 1)
    ignored = [name for name, neutral in _UNSUPPORTED.items() if saved.get(name, neutral) != neutral]
    beams, sample = saved.get("num_beams", 1), bool(saved.get("do_sample"))
    if beams > 1 and sample:
        sample, ignored = False, [*ignored, "do_sample with beams"]
    if ignored:
        say(f"These generation settings of the model are not applied: {', '.join(ignored)}.")
    values = {ours: saved[theirs] for ours, theirs in _names(beams, sample).items() if theirs in saved}
    return FOREIGN_DECODING.changed(values)


def write(checkpoint: Checkpoint) -> dict[str, Any]:
    decoding, config = checkpoint.decoding.for_sources(checkpoint.input.max_source_length), checkpoint.config
    values = {theirs: getattr(decoding, ours) for ours, theirs in _names(decoding.beams, decoding.sample).items()}
    values |= {"decoder_start_token_id": config.start_id, "eos_token_id": config.end_id, "pad_token_id": config.pad_id}
    if tokenizer := checkpoint.tokenizer:
        # Transformers cannot allow sentinels for only some sources, so this is the rule for a source with none.
        allowed = tokenizer.uses_sentinels([])
        if barred := np.flatnonzero(tokenizer.unwritten(config.vocab_size, allowed)).tolist():
            values["suppress_tokens"] = barred
    return values
