"""A run's folder: who owns it, its checkpoints, and its log of metrics."""

import json
import os
import shutil
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from filelock import FileLock, Timeout

from t5_finetune.console import excerpt, say
from t5_finetune.errors import UserError
from t5_finetune.files import replace_text, replacing_folder
from t5_finetune.weights import native
from t5_finetune.weights.checkpoint import Checkpoint, Tensors

Line = dict[str, Any]


class RunFolder:
    """Holds the folder's lock while it is open. The system releases that when the process ends, however it ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.last, self.previous, self.best = path / "last", path / "previous", path / "best"
        self._record, self._metrics = path / "run.json", path / "metrics.jsonl"
        self._lock = FileLock(path / ".lock")
        self.lines: list[Line] = []

    def __enter__(self) -> Self:
        self.path.mkdir(parents=True, exist_ok=True)
        if not self._record.exists() and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
            raise UserError(f"{self.path} holds files that are not a run's. Name a new or empty folder with --output.")
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise UserError(f"Another run is using {self.path}. Wait for it, or name another --output.") from None
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._lock.release()
        if {entry.name for entry in self.path.iterdir()} <= {".lock"}:
            shutil.rmtree(self.path, ignore_errors=True)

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
        if problems or self.best.exists():
            problem = " ".join(problems) or f"{self.last} is missing."
            raise UserError(f"{problem} There is no whole checkpoint to resume from. Name another --output.")
        return None

    def claim(self, identity: dict[str, Any], checkpoint: Path | None) -> dict[str, Any] | None:
        """Make this run's the folder, and take it back to `checkpoint`, whose saved progress is returned."""
        if checkpoint is None:
            record: dict[str, Any] = {"format_version": native.FORMAT_VERSION, "identity": identity}
            replace_text(self._record, json.dumps(record, indent=2, ensure_ascii=False))
            replace_text(self._metrics, "")
            return None
        record = native.read_json(self._record)
        native.check_version(record, self._record)
        before = record["identity"]
        if changed := [name for name in identity if before.get(name, identity[name]) != identity[name]]:
            changes = "; ".join(f"{name} was {before.get(name)!r} and is now {identity[name]!r}" for name in changed)
            raise UserError(
                f"{self.path} holds a different run: {excerpt(changes, 400)}. Repeat its command to resume it, or "
                "name another --output."
            )
        if checkpoint != self.last:
            shutil.rmtree(self.last, ignore_errors=True)
            checkpoint.rename(self.last)
        if not self.best.exists() and (interrupted := self.path / ".best.old").exists():
            interrupted.rename(self.best)
        progress = self.progress()
        # Only a line with its end was written whole.
        written = self._metrics.read_text(encoding="utf-8").split("\n")[:-1] if self._metrics.exists() else []
        self.lines = [line for line in _parsed(written) if line["step"] <= progress["step"]]
        replace_text(self._metrics, "".join(json.dumps(line) + "\n" for line in self.lines))
        return progress

    def log(self, line: Line) -> None:
        self.lines.append(line)
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")

    def save_last(self, checkpoint: Checkpoint, optimizer: Tensors, progress: dict[str, Any]) -> None:
        with self._metrics.open("a") as file:
            os.fsync(file.fileno())
        if self.last.exists():  # so that there are never three on the disk
            shutil.rmtree(self.previous, ignore_errors=True)
        with replacing_folder(self.last, keep_as=self.previous) as folder:
            native.write_tensors(optimizer, folder / "optimizer.safetensors")
            (folder / "state.json").write_text(json.dumps(progress))
            native.write(checkpoint, folder)

    def save_best(self, checkpoint: Checkpoint) -> None:
        with replacing_folder(self.best) as folder:
            native.write(checkpoint, folder)

    def progress(self) -> dict[str, Any]:
        return native.read_json(self.last / "state.json")

    def optimizer_state(self) -> Tensors:
        return native.read_tensors(self.last / "optimizer.safetensors")


def _parsed(lines: list[str]) -> list[Line]:
    """A power cut can leave zeros or scraps after the last checkpoint's lines."""
    parsed = []
    for line in lines:
        try:
            parsed.append(json.loads(line))
        except json.JSONDecodeError:
            continue
    return parsed
