"""A fine-tuning run's files: how each is read, which task it belongs to, and what score fits that task."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from t5_finetune.errors import UserError
from t5_finetune.feed.encoded import EncodedPairs, fingerprint_of
from t5_finetune.runs.record import RunRecord
from t5_finetune.runs.validation import Task
from t5_finetune.settings.data import DataFile, Reading
from t5_finetune.settings.jobs import Finetune
from t5_finetune.text.labels import are_labels
from t5_finetune.text.reading import names
from t5_finetune.text.reading.pairs import PairFile, readable_again
from t5_finetune.text.reading.sample import NoSuchColumn
from t5_finetune.text.reading.table import normalized
from t5_finetune.text.template import TaskUnknown

ROLES = ("train", "valid", "test")
_SAMPLE_TARGETS = 1000  # of each training file, to tell whether they are labels


class TaskFile(NamedTuple):
    role: str
    task: str
    settings: DataFile
    pairs: PairFile


def _stem(file: DataFile) -> str:
    return (Path(file.path).name.partition(".")[0] if isinstance(file.path, str) else "") or "data"


def _task_names(files: Sequence[DataFile]) -> list[str]:
    """Files that name no task are named after themselves; or after their folders, or by number, if they must be."""
    unnamed = [file for file in files if not file.task]
    stems = Counter(map(_stem, unnamed))
    folders = Counter(Path(file.path).parent.name for file in unnamed if isinstance(file.path, str))

    def name(number: int, file: DataFile) -> str:
        if file.task or stems[_stem(file)] == 1:
            return file.task or _stem(file)
        folder = Path(file.path).parent.name if isinstance(file.path, str) else ""
        return folder if folder and folders[folder] == 1 else f"{_stem(file)}-{number}"

    return [name(number, file) for number, file in enumerate(files, 1)]


def joined_fingerprints(files: Sequence[TaskFile], fingerprints: Sequence[str]) -> dict[str, str | None]:
    """Of the training and the validation data, given each file's."""
    parts: dict[str, list[str]] = {role: [] for role in ROLES}
    for file, fingerprint in zip(files, fingerprints, strict=True):
        weight = file.settings.weight
        parts[file.role].append(fingerprint if weight == 1 else f"{fingerprint}*{weight:g}")
    return {"training data": " ".join(parts["train"]), "validation data": " ".join(parts["valid"]) or None}


def key_of(files: Sequence[TaskFile]) -> str:
    parts = [[file.role, file.pairs.key, file.settings.weight] for file in files if file.role != "test"]
    return xxhash.xxh3_64_hexdigest(json.dumps(parts).encode())


@contextmanager
def _naming_remedies(role: str, task: str, templates: Mapping[str, str]) -> Iterator[None]:
    """A run has other remedies for these two than the commands that read one file."""
    try:
        yield
    except TaskUnknown:
        raise UserError(
            f"Which of the tasks {dict(templates)} is the {role} data {task!r} of? Name it with task = in the file's "
            "table in a config, or give --source-template."
        ) from None
    except NoSuchColumn as error:
        if role == "train":
            raise
        flags = f"--{role}-source-column and --{role}-target-column"
        raise UserError(f"{error} This file's columns can be named with {flags}.") from None


class RunFiles:
    def __init__(self, settings: Finetune) -> None:
        self._settings, self.name = settings, _stem(settings.train[0])
        self._data = {role: [readable_again(file.path) for file in getattr(settings, role)] for role in ROLES}
        self._opened: dict[str, list[TaskFile]] = {}
        if any("weight" in file.model_fields_set for file in (*settings.valid, *settings.test)):
            raise UserError("A weight is for a training file. Every validation task counts once in the mean.")

    def _reading(self, role: str, task: str, file: DataFile, training: Sequence[TaskFile]) -> Reading:
        """The run's flags; over them the source and target of the task's training file; then what is for this file."""
        reading = Reading.of(self._settings)
        for other in [other for other in training if other.task == task][:1]:
            given = Reading.given_in(other.settings)
            columns = ("source_column", "source_template", "target_column", "target_lists")
            reading = reading.overruled_by({name: given[name] for name in columns if name in given})
        for_role = {
            name: getattr(self._settings, f"{role}_{name}", None) for name in ("source_column", "target_column")
        }
        reading = reading.overruled_by({name: value for name, value in for_role.items() if value})
        return reading.overruled_by(Reading.given_in(file))

    def open(self, templates: Mapping[str, str]) -> list[TaskFile]:
        """`templates` are those of the model that the run starts from."""
        key = json.dumps(templates)
        if key not in self._opened:
            opened: list[TaskFile] = []
            for role in ROLES:
                files, training = getattr(self._settings, role), [file for file in opened if file.role == "train"]
                keep = self._settings.keep_column if role != "train" or not self._settings.valid else ()
                for task, file, data in zip(_task_names(files), files, self._data[role], strict=True):
                    reading, offered = (
                        self._reading(role, task, file, training),
                        self._offered(task, templates, training),
                    )
                    with _naming_remedies(role, task, offered):
                        pairs = PairFile(data, reading, True, offered, keep)
                    opened.append(TaskFile(role, task, file, pairs))
            self._opened[key] = opened
        return self._opened[key]

    @staticmethod
    def _offered(task: str, saved: Mapping[str, str], training: Sequence[TaskFile]) -> Mapping[str, str]:
        """Held-out data follows the training files' templates, as those follow the model's."""
        templates = templates_of(training) if training else saved
        return {task: templates[task]} if task in templates else templates

    def belong_to(self, record: RunRecord) -> bool:
        files = [file for file in self.open(record.templates) if file.role != "test"]
        if record.files == key_of(files):
            return True
        return record.data == joined_fingerprints(files, [fingerprint_of(file.pairs) for file in files])


def templates_of(training: Sequence[TaskFile]) -> dict[str, str]:
    """As `Input.templates` gives them: none, one under an empty name, or one for each task."""
    distinct = {file.pairs.template for file in training}
    if len(distinct) == 1:
        template = distinct.pop()
        return {"": template} if template else {}
    by_task: dict[str, str] = {}
    for file in training:
        columns = file.pairs.columns
        by_task.setdefault(file.task, file.pairs.template or f"{{{columns.name(columns.sources[0])}}}")
    return by_task


def _fitting_figure(files: Sequence[TaskFile], has_labels: bool, has_scorer: bool) -> str:
    if told := next((file.settings.best_by for file in files if file.settings.best_by), None):
        return told
    if has_scorer:
        return "custom"
    if has_labels:
        return "exact"
    columns = files[0].pairs.columns
    has_answers = normalized(columns.name(columns.targets[0])) in names.ANSWERS
    return "f1" if has_answers else "rougeL"


def make_tasks(
    held: Sequence[tuple[TaskFile, EncodedPairs, np.ndarray]], training: Sequence[TaskFile], has_scorer: bool
) -> list[Task]:
    """`held` has the rows to score of each file. The files of one task are pooled."""
    tasks = []
    task_names = list(dict.fromkeys(file.task for file, _, _ in held))
    for name in task_names:
        files, examples, records = [], list[Any](), []
        for file, pairs, rows in held:
            if file.task == name:
                wanted = set(rows.tolist())
                files.append(file)
                examples += [pairs[row] for row in rows]
                records += [record for row, record in enumerate(islice(file.pairs, max(wanted) + 1)) if row in wanted]
        related = [file for file in training if file.task == name] or (training if len(task_names) == 1 else [])
        sample = [record for file in related[:10] for record in islice(file.pairs, _SAMPLE_TARGETS)]
        has_labels = are_labels([record.references[0] for record in (*records, *sample)])
        tasks.append(
            Task(name, examples, records, _fitting_figure([*files, *related], has_labels, has_scorer), has_labels)
        )
    return tasks
