"""What fine-tuning and pretraining do alike: open the run folder, find the tokenizer, and train or resume."""

import glob
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from t5_finetune.console import say
from t5_finetune.engines import start_engine
from t5_finetune.engines.base import Engine
from t5_finetune.errors import UserError
from t5_finetune.feed.encoded import Encoder
from t5_finetune.feed.updates import Feed
from t5_finetune.files import sampled_checksum
from t5_finetune.machine.cluster import chiefs_word, described
from t5_finetune.model.config import SIZES
from t5_finetune.runs import history
from t5_finetune.runs.folder import RunFolder
from t5_finetune.runs.progress import Progress
from t5_finetune.runs.run import Run, Validation
from t5_finetune.settings.data import Input, Lengths
from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.jobs import Finetune, Pretrain
from t5_finetune.settings.loading import Loading
from t5_finetune.settings.training import Building, Predicting, Recipe
from t5_finetune.text.tokenizers.sentence_piece import SentencePiece
from t5_finetune.training.builder import place
from t5_finetune.weights.load import load_checkpoint, tokenizer_of

Training = Finetune | Pretrain
_TOKENIZER_CHARACTERS = 3_000_000  # that a new tokenizer learns from
_MODEL_FILE = re.compile(r"\.(safetensors|bin|pth?|index|weights|h5|hdf5|model)$|^(vocab.*\.txt|tokenizer\.json)$")


def demo_file(name: str) -> str:
    """An installed package has its own copy of data/demo."""
    package = Path(__file__).parent.parent
    return str(next(folder for folder in (package / "demo", package.parent / "data/demo") if folder.exists()) / name)


def _model_files(path: Path) -> list[Path]:
    found = path.iterdir() if path.is_dir() else [path, *path.parent.glob(f"{glob.escape(path.name)}.*")]
    return sorted(file for file in found if file.is_file() and _MODEL_FILE.search(file.name))


def recipe_of(settings: Training) -> dict[str, Any]:
    """The settings that decide what is learned and which model is best. The others may change when a run resumes."""
    fixed = {"model", "batch_size", "best_by", "objective", "variant", "text_column", "documents"}
    fixed |= {*Recipe.model_fields, *Lengths.model_fields, *Loading.model_fields, *Decoding.model_fields}
    recipe = settings.model_dump(include=fixed)
    for name in ("model", "tokenizer"):
        # Files are known by their contents: they may move, and another model may come to stand in their place.
        path = Path(recipe[name] or "").expanduser()
        if recipe[name] not in (None, *SIZES) and (files := _model_files(path)):
            recipe[name] = f"the files {sampled_checksum(files)}"
    return recipe


@contextmanager
def open_session(
    settings: Training, data_name: str, data_key: Any, texts: Callable[[], Iterable[str]]
) -> Iterator["Session"]:
    """The default folder is one that only the same recipe on the same data, `data_key`, leads back to."""
    digest = xxhash.xxh32_hexdigest(json.dumps([recipe_of(settings), data_key]).encode())
    name = re.sub(r"[^\w.-]+", "-", f"{Path(settings.model).name}-{data_name}")
    folder = RunFolder(Path(settings.output or f"checkpoints/{name}-{digest}").expanduser())
    # Alone, the engine starts only once the data is known to be good.
    engine, (workers, index) = None, described()
    if len(workers) > 1:
        say(f"Worker {index} of {len(workers)} is waiting for the others to start.")
        engine = start_engine(settings, training=True)
    cluster = engine and engine.cluster
    with cluster or nullcontext(), nullcontext() if cluster and cluster.index else folder:
        yield Session(settings, folder, texts, engine)


class Session:
    def __init__(
        self, settings: Training, folder: RunFolder, texts: Callable[[], Iterable[str]], engine: Engine | None
    ) -> None:
        """`texts` teach a new tokenizer, if the model is a size and none is named."""
        self.settings, self.folder, self._engine = settings, folder, engine
        self.cluster = engine.cluster if engine else None
        self.is_chief = not (self.cluster and self.cluster.index)
        if self.cluster and not self.is_chief:
            self.cluster.gather(b"")  # the chief has put the folder in order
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
        self.encoder = Encoder.of(tokenizer, settings)

    def engine(self) -> Engine:
        self._engine = self._engine or start_engine(self.settings)
        return self._engine

    def best_model(self) -> Any:
        settings = Predicting.parse({"precision": self.settings.predicting_precision})
        return place(load_checkpoint(self.folder.best, Loading()), self.engine(), settings)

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
        identity = recipe_of(settings) | data
        saved = folder.claim(identity, self._latest) if self.is_chief else self._latest and folder.progress()
        if self.cluster:
            if self.is_chief:
                self.cluster.gather(b"")
            limits = settings.model_dump(include={"epochs", "max_steps", "validate_every"})
            if len(set(self.cluster.gather(json.dumps([identity, limits, saved]).encode()))) > 1:
                raise UserError(
                    "The workers differ in their flags, data or checkpoint. They must share one --output folder."
                )
        about = {"data": surveys, "settings": settings.model_dump() | decoding.model_dump()}
        run = Run(folder, settings, feed, validation, Progress(**(saved or {})), about)
        say(f"Run folder: {folder.path}")
        if chiefs_word(self.cluster, run.complete):
            say(f"This run is complete at step {run.progress.step:,}. To go on, raise --epochs or --max-steps.")
        else:
            engine = self.engine()
            start, options = (folder.last, Loading()) if saved else (settings.model, settings)
            checkpoint = load_checkpoint(start, options, settings.seed, self.encoder.tokenizer)
            checkpoint = replace(checkpoint, input=Input.of(settings), decoding=decoding)
            about["architecture"] = checkpoint.config.describe()
            model = place(checkpoint, engine, Building.of(settings))
            del checkpoint
            if not self.is_chief:
                run.follow(model)
                return run
            run.train(model)
            if parts := run.progress.time_of_a_step():
                say(f"A step's time: {parts}.")
        if reason := history.reason_to_stop(folder.lines, settings):
            say(reason)
        say(f"The best model is {folder.best}, and the report is {folder.path / 'report.html'}")
        return run
