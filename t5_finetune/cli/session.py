"""What fine-tuning and pretraining do alike: open the run folder, find the tokenizer, and train or resume."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from t5_finetune.cli.commands import Finetune, Pretrain
from t5_finetune.console import say
from t5_finetune.engines import start_engine
from t5_finetune.errors import UserError
from t5_finetune.feed.encoded import Encoder
from t5_finetune.feed.updates import Feed
from t5_finetune.model.config import SIZES
from t5_finetune.settings import Building, Decoding, Input, Lengths, Loading, Recipe
from t5_finetune.text.sentence_piece import SentencePiece
from t5_finetune.training import history
from t5_finetune.training.builder import place
from t5_finetune.training.run import Progress, Run, Validation
from t5_finetune.training.run_folder import RunFolder
from t5_finetune.weights.load import load_checkpoint, tokenizer_of

Training = Finetune | Pretrain
_TOKENIZER_CHARACTERS = 3_000_000  # that a new tokenizer learns from


def demo_file(name: str) -> str:
    """An installed package has its own copy of data/demo."""
    package = Path(__file__).parent.parent
    return str(next(folder for folder in (package / "demo", package.parent / "data/demo") if folder.exists()) / name)


def recipe_of(settings: Training) -> dict[str, Any]:
    """The settings that decide what is learned and which model is best. The others may change when a run resumes."""
    fixed = {"model", "batch_size", "best_by", "objective", "variant", "text_column", "documents"}
    fixed |= {*Recipe.model_fields, *Lengths.model_fields, *Loading.model_fields, *Decoding.model_fields}
    recipe = settings.model_dump(include=fixed)
    for name in ("model", "tokenizer"):
        if recipe[name] and recipe[name] not in SIZES and Path(recipe[name]).exists():
            recipe[name] = str(Path(recipe[name]).resolve())
    return recipe


def open_folder(settings: Training, data_name: str, data_key: Any) -> RunFolder:
    """By default a folder that only the same recipe on the same data leads back to."""
    if settings.output:
        return RunFolder(Path(settings.output).expanduser())
    digest = xxhash.xxh32_hexdigest(json.dumps([recipe_of(settings), data_key]).encode())
    name = re.sub(r"[^\w.-]+", "-", f"{Path(settings.model).name}-{data_name}")
    return RunFolder(Path("checkpoints") / f"{name}-{digest}")


class Session:
    def __init__(self, settings: Training, folder: RunFolder, texts: Callable[[], Iterable[str]]) -> None:
        """`texts` teach a new tokenizer, if the model is a size and none is named."""
        self.settings, self.folder = settings, folder
        self._latest = folder.latest()
        tokenizer = tokenizer_of(self._latest, Loading()) if self._latest else tokenizer_of(settings.model, settings)
        if tokenizer is None:
            if settings.model not in SIZES:
                load_checkpoint(settings.model, settings).need_tokenizer()
            sample, size = [], 0
            for text in texts():
                sample.append(text)
                if (size := size + len(text)) > _TOKENIZER_CHARACTERS:
                    break
            if not size:
                raise UserError("The data holds no text.")
            tokenizer = SentencePiece.train(sample, 8000 if settings.model == "tiny" else 32000)
        self.encoder = Encoder(tokenizer, settings.prefix, settings.max_source_length, settings.max_target_length)

    def train(
        self,
        feed: Feed,
        validation: Validation,
        decoding: Decoding,
        data: dict[str, Any],
        surveys: list[dict[str, Any]],
        epochs: int,
    ) -> Run:
        """`data` identifies the data; `epochs` applies if the user set no length."""
        settings, folder = self.settings, self.folder
        if not settings.epochs and not settings.max_steps:
            settings = settings.model_copy(update={"epochs": epochs})
        saved = folder.claim(recipe_of(settings) | data, self._latest)
        about = {"data": surveys, "settings": settings.model_dump() | decoding.model_dump()}
        run = Run(folder, settings, feed, validation, Progress(**(saved or {})), about)
        say(f"Run folder: {folder.path}")
        if run.complete:
            say(f"This run is complete at step {run.progress.step:,}. To go on, raise --epochs or --max-steps.")
        else:
            engine = start_engine(settings)
            start, options = (folder.last, Loading()) if saved else (settings.model, settings)
            checkpoint = load_checkpoint(start, options, settings.seed, self.encoder.tokenizer)
            checkpoint = replace(checkpoint, input=Input.of(settings), decoding=decoding)
            about["architecture"] = checkpoint.config.describe()
            model = place(checkpoint, engine, Building.of(settings))
            del checkpoint
            run.train(model)
        if reason := history.reason_to_stop(folder.lines, settings):
            say(reason)
        say(f"The best model is {folder.best}, and the report is {folder.path / 'report.html'}")
        return run
