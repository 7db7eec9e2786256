"""How files are read, and what becomes the model's input."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

from pydantic import model_validator

from t5_finetune.errors import UserError
from t5_finetune.settings.base import Settings, option
from t5_finetune.settings.running import Score


class _Files(Settings):
    """Reading files"""

    encoding: str | None = option(None, "the text encoding, such as gbk (default: detected)")
    skip_bad_rows: bool = option(False, "leave out malformed rows instead of stopping")


class CorpusReading(_Files):
    """Reading files"""

    text_column: str | None = option(None, "the key that holds a JSON line's text (default: found by name)")
    documents: Literal["lines", "paragraphs"] | None = option(
        None, "whether plain text has a document a line, or between blank lines (default: detected)"
    )


class Reading(_Files):
    """Reading files"""

    source_column: str | None = option(None, "the column to read from: a name, or a number from 0")
    source_template: str | None = option(None, "a source made of columns, such as '{question} {context}'")
    target_column: list[str] = option([], "the column to learn to write; repeat it for further references")
    target_lists: Literal["references", "join"] | None = option(
        None, "whether a target that is a list holds several references, or items to join with commas"
    )
    quotes: Literal["spreadsheet", "literal"] | None = option(
        None, "whether a quote that opens a cell is spreadsheet syntax or text (default: detected)"
    )
    header: bool | None = option(None, "whether the first row names the columns (default: detected)")
    sheet: str | None = option(None, "the sheet of a workbook (default: the one that holds pairs)")

    @model_validator(mode="after")
    def _one_kind_of_source(self) -> Self:
        if self.source_column is not None and self.source_template is not None:
            raise ValueError("Give --source-column or --source-template, not both.")
        return self

    def overruled_by(self, changes: Mapping[str, Any]) -> "Reading":
        """A source that `changes` names replaces this one, whether each is a column or a template."""
        values = Reading.given_in(self)
        if {"source_column", "source_template"} & set(changes):
            values |= {"source_column": None, "source_template": None}
        return Reading.parse(values | dict(changes))


class DataFile(Reading):
    """One of a run's files, or data in memory, with the settings that apply to it alone."""

    path: Any = option(..., "a file; from Python also pairs, a DataFrame or a data set")
    task: str | None = option(None, "files of one task are scored together (default: the file's name)")
    weight: float = option(1.0, "how many times each row is seen in an epoch", gt=0, le=1000)
    best_by: Score | None = option(None, "this task's figure in the mean score (default: by its targets)")

    @classmethod
    def list_from(cls, value: Any) -> list["DataFile"]:
        """`value` is a path, data in memory, a table of settings with a `path`, or a list of any of these."""
        several = isinstance(value, list | tuple) and (not value or _is_whole_source(value[0]))
        return [cls._from(item) for item in (value if several else [value])]

    @classmethod
    def _from(cls, item: Any) -> "DataFile":
        if isinstance(item, DataFile):
            return item
        if _is_table_of_settings(item):
            if "path" not in item:
                raise UserError(f"A table of a file's settings needs its path, as in path = 'train.tsv': {item!r:.200}")
            return cls.parse({key.replace("-", "_"): value for key, value in item.items()})
        return cls.parse({"path": list(item) if isinstance(item, Iterator) else item})


def _is_table_of_settings(item: Any) -> bool:
    """A row of data may have a column named path too, but then most of its keys are not settings."""
    if not isinstance(item, Mapping):
        return False
    known = [key for key in item if str(key).replace("-", "_") in DataFile.model_fields]
    return 2 * len(known) > len(item) or (len(item) == 2 and "path" in item)


def _is_whole_source(item: Any) -> bool:
    """As opposed to one row of data."""
    if isinstance(item, Mapping):
        return _is_table_of_settings(item)
    if isinstance(item, list | tuple):
        return bool(item) and all(isinstance(row, tuple | Mapping) for row in item)
    return isinstance(item, str | os.PathLike | DataFile) or hasattr(item, "columns") or hasattr(item, "features")


class Prompt(Settings):
    """The model's input"""

    prefix: str = option("", "text put before every source, such as 'summarize: '")
    max_source_length: int = option(512, "tokens of a source that are kept", ge=3, le=32768)


class Lengths(Prompt):
    """The model's input"""

    max_target_length: int = option(128, "tokens of a target that are kept", ge=3, le=32768)


class Input(Prompt):
    """What a model saves of the way that it was trained, for generation and further fine-tuning to follow."""

    source_template: str | None = option(None, "how its sources were made of columns")
    task_templates: dict[str, str] = option({}, "the same by task, if its tasks had different templates")
    max_target_length: int | None = option(None, "tokens of a target that were kept")
    longest_target: int | None = option(None, "tokens of the longest target that it was trained on")

    def lengths(self) -> dict[str, Any]:
        """The prefix and the limits, as settings of a further run."""
        return self.model_dump(include=set(Lengths.model_fields), exclude_none=True)

    def templates(self, task: str | None = None) -> dict[str, str]:
        """The templates that a source may need, by task."""
        if task is None:
            return {"": self.source_template} if self.source_template else self.task_templates
        if task not in self.task_templates:
            known = f"Its tasks are {', '.join(self.task_templates)}." if self.task_templates else "Leave it out."
            raise UserError(f"--task {task!r}: the model has no template for such a task. {known}")
        return {task: self.task_templates[task]}
