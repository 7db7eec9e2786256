"""A run's folder: who owns it, its checkpoints, and its log of metrics."""

import json
import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from filelock import FileLock, Timeout

from t5_finetune.console import say
from t5_finetune.errors import UserError
from t5_finetune.files import checksum, replace_text, replacing_folder
from t5_finetune.runs.record import RunRecord
from t5_finetune.weights import native
from t5_finetune.weights.checkpoint import Checkpoint, Tensors

Line = dict[str, Any]
_OPTIMIZER, _STATE = "optimizer.safetensors", "state.json"
_RENAMED = {"accuracy": "token_accuracy", "valid_accuracy": "valid_token_accuracy"}  # since format version 1


def with_current_names(figures: Line) -> Line:
    return {_RENAMED.get(name, name): value for name, value in figures.items()}


def read_rows(path: Path) -> list[Line]:
    """The whole lines of a JSON Lines file of ours. A power cut can leave zeros or scraps at its end."""
    rows = []
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else ():
        with suppress(ValueError):
            rows.append(json.loads(line))
    return rows


def _written_by_us(checkpoint: Path) -> set[str]:
    try:
        listed = set(json.loads((checkpoint / native.MANIFEST).read_bytes())["checksums"])
    except (OSError, ValueError, LookupError, TypeError):
        listed = {_OPTIMIZER, _STATE, *native.FILE_NAMES}
    return {native.MANIFEST, *listed}


def _move_users_files(checkpoint: Path, heir: Path) -> None:
    """What a user has put beside a checkpoint's files, such as an export, goes on to the folder that follows it."""
    if not checkpoint.is_dir() or checkpoint.is_symlink():
        return
    ours = _written_by_us(checkpoint)
    for entry in [entry for entry in checkpoint.iterdir() if entry.name not in ours]:
        names = (f"{entry.name}.{number}" if number else entry.name for number in count())
        entry.rename(next(heir / name for name in names if not os.path.lexists(heir / name)))


def _retire(checkpoint: Path, heir: Path) -> None:
    _move_users_files(checkpoint, heir)
    if checkpoint.is_symlink():
        checkpoint.unlink()
    shutil.rmtree(checkpoint, ignore_errors=True)


class RunFolder:
    """Holds the folder's lock while it is open. The system releases that when the process ends, however it ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.last, self.previous, self.best = path / "last", path / "previous", path / "best"
        self.report, self.test = path / "report.html", path / "test.json"
        self.predictions, self.first_predictions = path / "predictions.jsonl", path / "predictions_before.jsonl"
        self.best_predictions, self.test_predictions = path / "best_predictions.jsonl", path / "test_predictions.jsonl"
        self._metrics, self._old_best = path / "metrics.jsonl", path / ".best.old"
        self._lock = FileLock(path / ".lock")
        self.lines: list[Line] = []
        self.frozen: native.FrozenWeights | None = None

    def __enter__(self) -> Self:
        self._is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        if not RunRecord.read(self.path) and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
            raise UserError(f"{self.path} holds files that are not a run's. Name a new or empty folder with --output.")
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise UserError(f"Another run is using {self.path}. Wait for it, or name another --output.") from None
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._lock.release()
        if self._is_new and {entry.name for entry in self.path.iterdir()} <= {".lock"}:
            shutil.rmtree(self.path, ignore_errors=True)

    def record(self) -> RunRecord | None:
        """Of the run that there is to resume, if any."""
        return RunRecord.read(self.path) if self.last.exists() or self.previous.exists() else None

    def read_metrics(self) -> list[Line]:
        return [with_current_names(line) for line in read_rows(self._metrics)]

    def latest(self) -> Path | None:
        """The newest checkpoint that is whole. Nothing is changed."""
        problems: list[str] = []
        for folder in filter(Path.exists, (self.last, self.previous)):
            try:
                native.verified_manifest(folder)
            except native.Damaged as error:
                problems.append(str(error))
            else:
                if problems:
                    say(f"{problems[0]} Going on from the checkpoint before it.")
                return folder
        # A best/ from before the first update holds nothing that starting again would lose.
        validated = [line["step"] for line in self.read_metrics() if "valid_loss" in line]
        if problems or (self.best.exists() and (not self._metrics.exists() or any(validated))):
            problem = " ".join(problems) or f"{self.last} is missing."
            raise UserError(f"{problem} There is no whole checkpoint to resume from. Name another --output.")
        return None

    def go_back_to(self, checkpoint: Path | None) -> None:
        """Make `checkpoint` the last one, and drop the lines that were logged after it."""
        if checkpoint and checkpoint != self.last:
            _retire(self.last, heir=checkpoint)
            checkpoint.rename(self.last)
        if self._old_best.exists() and not self.best.exists():
            self._old_best.rename(self.best)
        _retire(self._old_best, heir=self.best)
        self.frozen = native.FrozenWeights.of(self.last) if checkpoint else None
        step = self.progress()["step"] if checkpoint else -1
        self.lines = [line for line in self.read_metrics() if line["step"] <= step]
        replace_text(self._metrics, "".join(json.dumps(line) + "\n" for line in self.lines))

    def write_line(self, line: Line) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")

    def save_frozen(self, tensors: Tensors) -> None:
        """Once in a run. Checkpoints then hold only the other weights."""
        path = self.path / native.FROZEN
        with replacing_folder(self.path / ".frozen") as folder:
            native.write_tensors(tensors, folder / native.FROZEN)
        (self.path / ".frozen" / native.FROZEN).replace(path)
        (self.path / ".frozen").rmdir()
        self.frozen = native.FrozenWeights(path, checksum(path))

    def save_last(self, checkpoint: Checkpoint, optimizer: Tensors, progress: dict[str, Any]) -> None:
        with self._metrics.open("a") as file:
            os.fsync(file.fileno())
        if self.last.exists():  # so that there are never three on the disk
            _retire(self.previous, heir=self.last)
        with replacing_folder(self.last, keep_as=self.previous) as folder:
            native.write_tensors(optimizer, folder / _OPTIMIZER)
            (folder / _STATE).write_text(json.dumps(progress))
            native.write(checkpoint, folder, self.frozen, whole=False)
        _move_users_files(self.previous, heir=self.last)

    def save_best(self, checkpoint: Checkpoint) -> None:
        with replacing_folder(self.best, keep_as=self._old_best) as folder:
            native.write(checkpoint, folder, self.frozen)
        _retire(self._old_best, heir=self.best)

    def progress(self) -> dict[str, Any]:
        return native.read_json(self.last / _STATE)

    def optimizer_state(self) -> Tensors:
        return native.read_tensors(self.last / _OPTIMIZER)
