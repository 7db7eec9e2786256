"""What fine-tuning and pretraining do alike: open the run folder, find the tokenizer, and train or resume."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from t5_finetune.console import excerpt, say
from t5_finetune.engines import start_engine
from t5_finetune.engines.base import Engine
from t5_finetune.errors import UserError
from t5_finetune.feed.examples import Example
from t5_finetune.feed.updates import Feed
from t5_finetune.machine.cluster import chiefs_word, described
from t5_finetune.model.config import SIZES
from t5_finetune.runs import history, identity
from t5_finetune.runs.folder import Line, RunFolder
from t5_finetune.runs.identity import Training
from t5_finetune.runs.progress import Progress
from t5_finetune.runs.record import RunRecord
from t5_finetune.runs.run import Run
from t5_finetune.runs.validation import Validation
from t5_finetune.settings.data import Input
from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.jobs import Finetune, Pretrain
from t5_finetune.settings.loading import Loading
from t5_finetune.settings.training import Building, Predicting
from t5_finetune.text.tokenizers.base import Tokenizer
from t5_finetune.text.tokenizers.sentence_piece import SentencePiece
from t5_finetune.training.builder import place
from t5_finetune.weights.load import load_checkpoint, tokenizer_of

if TYPE_CHECKING:
    from t5_finetune.training.keras_model import T5Model

Kind = TypeVar("Kind", Finetune, Pretrain)
_TOKENIZER_CHARACTERS = 3_000_000  # that a new tokenizer learns from


@dataclass(frozen=True)
class TrainedRun:
    """What `finetune` and `pretrain` give. In a cluster, only the first worker's has figures."""

    folder: Path
    best: Path  # model folders
    last: Path
    report: Path
    step: int
    best_step: int | None
    scores: dict[str, Any]  # the best model's validation figures; with several tasks, each one's under "tasks"
    metrics: list[Line] = field(repr=False)
    test: dict[str, Any] | None = None
    shown: str = field(default="", repr=False)  # what the command prints

    def __str__(self) -> str:
        return self.shown


@dataclass(frozen=True)
class Plan:
    """What a job has made of its data."""

    feed: Feed
    validation: Validation
    input: Input
    decoding: Decoding
    data: dict[str, str | None]  # fingerprints
    files: str  # a key of the files
    surveys: list[dict[str, Any]]
    lengths: dict[str, Any]  # figures of the training sources and targets
    templates: dict[str, str] = field(default_factory=dict)  # that were taken over from the model
    later: Sequence[Example] = ()  # the longest examples of the test data
    is_used: np.ndarray | None = None  # for each token, whether the training data has it; None if that is not known


def demo_file(name: str) -> str:
    """An installed package has its own copy of data/demo."""
    package = Path(__file__).parent.parent
    return str(next(folder for folder in (package / "demo", package.parent / "data/demo") if folder.exists()) / name)


def filled_in(settings: Kind, values: Mapping[str, Any]) -> Kind:
    """With `values` for the settings that the user did not give."""
    return type(settings).parse(
        dict(values) | {name: getattr(settings, name) for name in identity.given_names(settings)}
    )


def with_stored_command(settings: Kind, data: str) -> Kind:
    """A command that names a run's folder and no `data` goes on with what that run was last given."""
    record = RunRecord.read(Path(settings.output).expanduser()) if settings.output else None
    if getattr(settings, data) or record is None or data not in record.settings:
        return settings
    stored = {name: record.settings[name] for name in record.given if name in record.settings}
    for role in ("train", "valid", "test", "corpus"):
        paths = [item["path"] if isinstance(item, dict) else item for item in stored.get(role, [])]
        if None in paths and not getattr(settings, role):
            raise UserError(f"The run in {settings.output} read its data from Python or a pipe. Give --{role} again.")
    for role in identity.ORIGINS:
        if role in stored:
            stored[role] = record.origins[role].path or stored[role]
    if settings.epochs or settings.max_steps:
        stored |= {"epochs": None, "max_steps": None}
    say(f"No --{data} was given, so the run in {settings.output} goes on with the settings and data that it had.")
    return filled_in(settings, {name: value for name, value in stored.items() if name in type(settings).model_fields})


def stored_folder(settings: Training, data_name: str, has_same_data: Callable[[RunRecord], bool]) -> RunFolder | None:
    """The folder that the user named, or the default folder of a stored run of this command."""
    if settings.output:
        return RunFolder(Path(settings.output).expanduser())
    found = identity.find_default_folder(settings, data_name, has_same_data)
    return RunFolder(found) if found else None


@contextmanager
def open_session(settings: Training, folder: RunFolder) -> Iterator["Session"]:
    # Alone, the engine starts only once the data is known to be good.
    engine, (workers, index) = None, described()
    if len(workers) > 1:
        say(f"Worker {index} of {len(workers)} is waiting for the others to start.")
        engine = start_engine(settings, training=True)
    cluster = engine and engine.cluster
    with cluster or nullcontext(), nullcontext() if cluster and cluster.index else folder:
        yield Session(settings, folder, engine)


def _new_tokenizer(size: str, texts: Iterable[str]) -> Tokenizer:
    sample, characters = [], 0
    for text in texts:
        sample.append(text)
        if (characters := characters + len(text)) > _TOKENIZER_CHARACTERS:
            break
    if not characters:
        raise UserError("The data holds no text.")
    return SentencePiece.train(sample, 8000 if size == "tiny" else 32000)


class Session:
    def __init__(self, asked: Training, folder: RunFolder, engine: Engine | None) -> None:
        """`asked` holds the settings as the user gave them."""
        self._asked, self.folder, self._engine = asked, folder, engine
        self.cluster = engine.cluster if engine else None
        self.is_chief = not (self.cluster and self.cluster.index)
        if self.cluster and not self.is_chief:
            self.cluster.gather(b"")  # the chief has put the folder in order
        self._model: T5Model | None = None
        self.checkpoint = folder.latest()
        self.record = folder.record()
        if self.record:
            self._refuse(identity.differences(self.record, asked))

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            raise UserError(
                f"{self.folder.path} holds a different run: {excerpt('; '.join(differences), 400)}. Repeat its "
                "command to resume it, or name another --output."
            )

    def stored_values(self) -> dict[str, Any]:
        """The recipe of the run that is resumed, if there is one."""
        return identity.applied_values(self.record, type(self._asked)) if self.record else {}

    def tokenizer(self, texts: Callable[[], Iterable[str]], adapt: Callable[[Tokenizer], Tokenizer]) -> Tokenizer:
        """A stored run's own; or the model's, or for a size one that learns from `texts`, adapted to the data."""
        settings = self._asked
        if self.checkpoint:
            stored = tokenizer_of(self.checkpoint, Loading())
            assert stored is not None
            return stored
        tokenizer = tokenizer_of(settings.model, settings)
        if tokenizer is None and settings.model not in SIZES:
            load_checkpoint(settings.model, settings).need_tokenizer()
        return adapt(tokenizer or _new_tokenizer(settings.model, texts()))

    def engine(self) -> Engine:
        self._engine = self._engine or start_engine(self._asked)
        return self._engine

    def best_model(self) -> "T5Model":
        """In place of the model that was trained, if there is one: a device may have no room for two."""
        best = load_checkpoint(self.folder.best, Loading(), keep_adapter=self._model is not None)
        if self._model is None:
            asked = self._asked
            settings = Predicting.parse({"precision": asked.predicting_precision, "memory_limit": asked.memory_limit})
            return place(best, self.engine(), settings)
        self._model.take_weights(best)
        self._model.decoding = best.decoding
        return self._model

    def note(self, **changes: Any) -> None:
        """Change the run's record."""
        assert self.record is not None
        self.record = self.record.model_copy(update=changes)
        if self.is_chief:
            self.record.write(self.folder.path)

    def _claim(self, settings: Training, plan: Plan) -> None:
        """Check that the data is the stored run's, then record this command and go back to the checkpoint."""
        stored = self.record
        if stored:
            changed = [name for name, now in plan.data.items() if stored.data.get(name) != now]
            self._refuse([f"{name} was {stored.data.get(name)!r} and is now {plan.data[name]!r}" for name in changed])
            if identity.has_changed_in_place(stored, self._asked):
                say(
                    f"{settings.model} has changed since this run began, which goes on from its own checkpoint. To "
                    "start from the new model, name another --output."
                )
        origins = {role: identity.origin_of(getattr(settings, role)) for role in identity.ORIGINS}
        values = identity.stored_settings(settings) | plan.decoding.model_dump(mode="json")
        given = set(identity.given_names(self._asked))
        if stored:
            origins = stored.origins
            values |= {role: stored.settings[role] for role in identity.ORIGINS if role not in given}
            given |= set(identity.ORIGINS) & set(stored.given)
        self.record = RunRecord(
            settings=values,
            given=sorted(given),
            origins=origins,
            data=plan.data,
            files=plan.files,
            templates=plan.templates,
            tasks={task.name: {"figure": task.figure, "has_labels": task.has_labels} for task in plan.validation.tasks},
            finished=bool(stored and stored.finished),
        )
        if self.is_chief:
            self.record.write(self.folder.path)
            self.folder.go_back_to(self.checkpoint)

    def _check_workers_agree(self, settings: Training, saved: dict[str, Any]) -> None:
        assert self.cluster is not None and self.record is not None
        if self.is_chief:
            self.cluster.gather(b"")
        limits = settings.model_dump(include={"epochs", "max_steps", "validate_every"})
        origins = [origin.files or origin.name for origin in self.record.origins.values()]
        described = json.dumps([identity.recipe_of(settings), origins, self.record.data, limits, saved])
        if len(set(self.cluster.gather(described.encode()))) > 1:
            raise UserError(
                "The workers differ in their flags, data or checkpoint. They must share one --output folder."
            )

    def train(self, settings: Training, tokenizer: Tokenizer, plan: Plan) -> Run:
        """`settings` are those that apply: the user's, filled in by the job."""
        folder = self.folder
        self._claim(settings, plan)
        assert self.record is not None
        saved = folder.progress() if self.checkpoint else {}
        if self.cluster:
            self._check_workers_agree(settings, saved)
        about = {"data": plan.surveys, "lengths": plan.lengths, "settings": self.record.settings}
        run = Run(folder, settings, plan.feed, plan.validation, Progress(**saved), about)
        say(f"Run folder: {folder.path}")
        if chiefs_word(self.cluster, run.complete):
            say(f"This run is complete at step {run.progress.step:,}. To go on, raise --epochs or --max-steps.")
        else:
            self.note(finished=False)
            engine = self.engine()
            start, options = (folder.last, Loading()) if saved else (settings.model, settings)
            checkpoint = load_checkpoint(start, options, settings.seed, tokenizer, keep_adapter=True)
            checkpoint = replace(checkpoint, input=plan.input, decoding=plan.decoding)
            state = folder.optimizer_state() if saved else None
            model = self._model = place(checkpoint, engine, Building.of(settings), state, plan.is_used)
            del checkpoint, state
            about["architecture"] = model.config.describe()
            if not self.is_chief:
                run.follow(model)
                return run
            run.train(model, plan.later)
            if parts := run.progress.time_of_a_step():
                say(f"A step's time: {parts}.")
        self.note(finished=True)
        if reason := history.reason_to_stop(folder.lines, settings):
            say(reason)
        if fall := history.fall_from_the_start(folder.lines, settings.best_by):
            say(fall)
        say(f"The best model is {folder.best}, and the report is {folder.report}")
        return run


def result_of(run: Run) -> TrainedRun:
    folder = run.folder
    best = history.best(folder.lines, run.settings.best_by) or {}
    scores = {
        name.removeprefix("valid_"): value for name, value in best.items() if name.startswith(("valid_", "tasks"))
    }
    paths = folder.path, folder.best, folder.last, folder.report
    return TrainedRun(*paths, run.progress.step, best.get("step"), scores, folder.lines)
