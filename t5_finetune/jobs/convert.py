"""The commands that make one model folder of another: vocab prune, vocab transfer and export."""

import json
from collections.abc import Iterator
from pathlib import Path

from t5_finetune.console import say
from t5_finetune.errors import UserError, reading
from t5_finetune.feed.corpus_feed import TASK_CHARACTERS
from t5_finetune.files import new_folder
from t5_finetune.jobs.generate import with_flags
from t5_finetune.settings.data import CorpusReading, Reading
from t5_finetune.settings.jobs import Export, Prune, Transfer
from t5_finetune.text.reading.corpus import Corpus
from t5_finetune.text.reading.pairs import PairFile
from t5_finetune.weights import bert4keras, huggingface, native, vocabulary
from t5_finetune.weights.checkpoint import Checkpoint
from t5_finetune.weights.load import load_checkpoint, load_tokenizer


def _write(old: Checkpoint, new: Checkpoint, folder: Path) -> None:
    native.write(new, folder)
    saved = old.parameters - new.parameters
    print(
        f"Vocabulary: {old.config.vocab_size:,} to {new.config.vocab_size:,} tokens. "
        f"Parameters: {old.parameters:,} to {new.parameters:,}.\n"
        f"Memory {'saved' if saved >= 0 else 'added'}: {4 * abs(saved) / 1e6:,.1f} MB of weights, and "
        f"{16 * abs(saved) / 1e6:,.1f} MB on each device when training with AdamW."
    )


def _texts(settings: Prune) -> Iterator[str]:
    if settings.corpus:
        for window in Corpus(settings.corpus, CorpusReading.of(settings)).windows(TASK_CHARACTERS):
            yield from window.documents
    for name in settings.train:
        for source, references in PairFile(name, Reading.of(settings)):
            yield from (source, *references)


def prune(settings: Prune) -> None:
    if bool(settings.keep) == bool(settings.corpus or settings.train) or (
        settings.keep_tokenizer and not settings.keep
    ):
        raise UserError("Give either texts (--corpus, --train) or a keep-list (--keep, perhaps with --keep-tokenizer).")
    with new_folder(Path(settings.output)) as folder:
        old = load_checkpoint(settings.model, settings)
        if settings.keep:
            with reading(settings.keep, "a JSON list of token ids"):
                keep = list(json.loads(Path(settings.keep).read_bytes()))
        else:
            keep = vocabulary.needed_ids(old, _texts(settings), settings.min_count)
        ready = load_tokenizer(settings.keep_tokenizer) if settings.keep_tokenizer else None
        _write(old, vocabulary.prune(old, keep, ready), folder)


def transfer(settings: Transfer) -> None:
    with new_folder(Path(settings.output)) as folder:
        tokenizer = load_tokenizer(settings.vocab)
        old = load_checkpoint(settings.model, settings)
        _write(old, vocabulary.transfer(old, tokenizer), folder)


def export(settings: Export) -> None:
    with new_folder(Path(settings.output)) as folder:
        checkpoint = with_flags(settings)
        if settings.format == "huggingface":
            huggingface.write(checkpoint, folder)
            usage = "Load it with AutoModelForSeq2SeqLM and AutoTokenizer."
        elif settings.format == "bert4keras":
            bert4keras.write(checkpoint, folder)
            name = bert4keras.model_name(checkpoint.config)
            usage = f"Load it with build_transformer_model(config.json, model.ckpt, model='{name}')."
        else:
            from t5_finetune.engines import choose_backend

            choose_backend("tensorflow")
            from t5_finetune.decoding.saved_model import write_saved_model

            write_saved_model(checkpoint, settings.batch_size, folder)
            usage = "serve.py there shows how to call it."
    prefix = f" Begin each source with {checkpoint.input.prefix!r}." * bool(checkpoint.input.prefix)
    say(f"Wrote {settings.output}. {usage}{prefix}")
