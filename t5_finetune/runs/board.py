"""TensorBoard logs. They mirror metrics.jsonl, so a resumed run writes them afresh and each step stands once."""

import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from t5_finetune.runs.folder import Line


class Board:
    def __init__(self, folder: Path, lines: list[Line]) -> None:
        folder.mkdir(exist_ok=True)
        for earlier in folder.glob("events.out.tfevents.*.run"):
            earlier.unlink()
        self._path = folder / f"events.out.tfevents.{int(time.time())}.run"
        self._write([Event(wall_time=time.time(), file_version="brain.Event:2")])
        self.add(lines)

    def _write(self, events: list[Event]) -> None:
        with self._path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())

    def add(self, lines: list[Line]) -> None:
        events = [Event(wall_time=time.time(), step=line["step"]) for line in lines]
        for event, line in zip(events, lines, strict=True):
            tagged = {name.replace("valid_", "valid/"): value for name, value in line.items()}
            for task, figures in line.get("tasks", {}).items():
                tagged |= {f"valid/{task}/{name}": value for name, value in figures.items()}
            for tag, value in tagged.items():
                if isinstance(value, float):
                    event.summary.value.add(tag=tag, simple_value=value)
        self._write(events)
