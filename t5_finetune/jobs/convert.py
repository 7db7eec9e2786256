"""The jobs that make one model folder of another: vocab prune, vocab transfer and export."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from t5_finetune.console import excerpt
from t5_finetune.engines import choose_backend
from t5_finetune.errors import UserError, reading
from t5_finetune.feed.corpus_feed import TASK_CHARACTERS
from t5_finetune.files import new_folder
from t5_finetune.jobs.predicting import with_flags
from t5_finetune.jobs.session import demo_file
from t5_finetune.settings.data import CorpusReading, Reading
from t5_finetune.settings.jobs import Export, Prune, Transfer
from t5_finetune.text.reading.corpus import Corpus
from t5_finetune.text.reading.pairs import PairFile
from t5_finetune.text.tokenizers.word_piece import WordPiece
from t5_finetune.weights import bert4keras, huggingface, native, peft, vocabulary
from t5_finetune.weights.checkpoint import Checkpoint
from t5_finetune.weights.exported_tokenizers import Encode
from t5_finetune.weights.load import find_tokenizer, load_checkpoint

_COMPARED_TEXTS = 5000


@dataclass(frozen=True)
class Converted:
    """A model with another vocabulary."""

    path: Path
    tokens_before: int
    tokens: int
    parameters_before: int
    parameters: int

    def __str__(self) -> str:
        saved = self.parameters_before - self.parameters
        return (
            f"Vocabulary: {self.tokens_before:,} to {self.tokens:,} tokens. "
            f"Parameters: {self.parameters_before:,} to {self.parameters:,}.\n"
            f"Memory {'saved' if saved >= 0 else 'added'}: {4 * abs(saved) / 1e6:,.1f} MB of weights, and "
            f"{16 * abs(saved) / 1e6:,.1f} MB on each device when training with AdamW."
        )


@dataclass(frozen=True)
class IdComparison:
    """Of an exported tokenizer's ids with the model's."""

    origin: str
    texts: int
    differing: list[str]

    def __str__(self) -> str:
        if not self.differing:
            return f"Its tokenizer gives the model's ids on all {self.texts:,} texts of {self.origin}."
        count, example = len(self.differing), excerpt(min(self.differing, key=len), 60)
        return (
            f"Its tokenizer gives other ids than the model's on {count:,} of {self.texts:,} texts "
            f"({count / self.texts:.2%}) of {self.origin}, such as: {example}"
        )


@dataclass(frozen=True)
class Exported:
    path: Path
    usage: str
    comparison: IdComparison | None

    def __str__(self) -> str:
        written = f"Wrote {self.path}. {self.usage}"
        return f"{written}\n{self.comparison}" if self.comparison else written


def _write(old: Checkpoint, new: Checkpoint, folder: Path, output: Path) -> Converted:
    native.write(new, folder)
    return Converted(output, old.config.vocab_size, new.config.vocab_size, old.parameters, new.parameters)


def _texts_of_pairs(name: str, options: Reading) -> Iterator[str]:
    for record in PairFile(name, options):
        yield from (record.source, *record.references)


def _texts(settings: Prune) -> Iterator[str]:
    if settings.corpus:
        for window in Corpus(settings.corpus, CorpusReading.of(settings)).windows(TASK_CHARACTERS):
            yield from window.documents
    for name in settings.train:
        yield from _texts_of_pairs(name, Reading.of(settings))


def prune(settings: Prune) -> Converted:
    has_texts = bool(settings.corpus or settings.train)
    if bool(settings.keep) == has_texts or (settings.keep_tokenizer and not settings.keep):
        raise UserError("Give either texts (--corpus, --train) or a keep-list (--keep, perhaps with --keep-tokenizer).")
    output = Path(settings.output).expanduser()
    with new_folder(output) as folder:
        old = load_checkpoint(settings.model, settings)
        if settings.keep:
            with reading(settings.keep, "a JSON list of token ids"):
                keep = list(json.loads(Path(settings.keep).expanduser().read_bytes()))
        else:
            keep = vocabulary.needed_ids(old, _texts(settings), settings.min_count)
        ready = find_tokenizer(settings.keep_tokenizer) if settings.keep_tokenizer else None
        return _write(old, vocabulary.prune(old, keep, ready), folder, output)


def transfer(settings: Transfer) -> Converted:
    output = Path(settings.output).expanduser()
    with new_folder(output) as folder:
        tokenizer = find_tokenizer(settings.vocab)
        old = load_checkpoint(settings.model, settings)
        return _write(old, vocabulary.transfer(old, tokenizer), folder, output)


def _texts_to_compare(settings: Export) -> tuple[str, Iterator[str]]:
    if settings.data:
        return settings.data, _texts_of_pairs(settings.data, Reading.of(settings))
    predictions = Path(settings.model).expanduser().parent / "predictions.jsonl"
    if predictions.with_name("run.json").exists() and predictions.exists():
        with reading(predictions, "a run's predictions"):
            rows = map(json.loads, predictions.read_bytes().splitlines())
            texts = [text for row in rows for text in (row["source"], *row["references"])]
        return "the run's validation data", iter(texts)
    texts = list(_texts_of_pairs(demo_file("train.tsv"), Reading()))
    texts += Path(demo_file("corpus.txt")).read_text(encoding="utf-8").splitlines()
    return "the demo (--data names your own)", iter(texts)


def _compare(checkpoint: Checkpoint, encode: Encode, settings: Export) -> IdComparison:
    origin, all_texts = _texts_to_compare(settings)
    texts, tokenizer = list(islice(all_texts, _COMPARED_TEXTS)), checkpoint.need_tokenizer()
    return IdComparison(origin, len(texts), [text for text in texts if encode(text) != tokenizer.encode(text)])


def export(settings: Export) -> Exported:
    output = Path(settings.output).expanduser()
    with new_folder(output) as folder:
        checkpoint = with_flags(settings, keep_adapter=settings.format == "peft")
        if settings.format == "huggingface":
            encode = huggingface.write(checkpoint, folder)
            usage = "Load it with AutoModelForSeq2SeqLM and AutoTokenizer."
            if isinstance(checkpoint.tokenizer, WordPiece):
                usage += (
                    " That gives RoFormer's tokenizer, which needs rjieba and decodes Chinese with spaces; with "
                    "trust_remote_code=True, it gives exactly the model's."
                )
        elif settings.format == "peft":
            encode, has_base = peft.write(checkpoint, folder, output)
            usage = "Load it with PEFT's AutoPeftModelForSeq2SeqLM, and with AutoTokenizer."
            if has_base:
                usage += " Its base model lies beside it, since that has new tokens or is not one of Transformers'."
        elif settings.format == "bert4keras":
            encode = bert4keras.write(checkpoint, folder)
            name = bert4keras.model_name(checkpoint.config)
            usage = f"Load it with build_transformer_model(config.json, model.ckpt, model='{name}')."
        else:
            choose_backend("tensorflow")
            from t5_finetune.decoding.saved_model import write_saved_model  # which imports Keras

            write_saved_model(checkpoint, settings.batch_size, folder)
            encode, usage = None, "serve.py there shows how to call it."
        for task, template in checkpoint.input.templates().items():
            usage += f" Write each source {f'of {task} ' if task else ''}as {template!r}."
        if checkpoint.input.prefix:
            usage += f" Begin each source with {checkpoint.input.prefix!r}."
        return Exported(output, usage, _compare(checkpoint, encode, settings) if encode else None)
