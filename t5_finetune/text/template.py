"""Source templates, such as "question: {question} context: {context}"."""

import re
from collections.abc import Mapping, Sequence

from t5_finetune.errors import UserError

_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}]+\}|[{}])")


class Template:
    """Column names in braces, with literal text between. It is parsed once, so a row's text is never a template."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.fields: list[str] = []
        self._literals = [""]  # before each field, and after the last
        for index, part in enumerate(_BRACES.split(text)):
            if index % 2 == 0:
                self._literals[-1] += part
            elif part in ("{{", "}}"):
                self._literals[-1] += part[0]
            elif len(part) == 1:
                raise UserError(f"--source-template {text!r} has a lone {part}. Write a literal brace twice.")
            else:
                self.fields.append(part[1:-1].strip())
                self._literals.append("")
        if not self.fields:
            raise UserError(f"--source-template {text!r} names no column. Put a column's name in braces: {{text}}.")

    def fill(self, values: Sequence[str]) -> str:
        """A value for each field. If all are empty, so is the source."""
        if not any(values):
            return ""
        filled = "".join(literal + value for literal, value in zip(self._literals, [*values, ""], strict=True))
        return filled.strip()

    def wrap(self, text: str) -> str:
        """A lone text in the template's only field, unless it has the template's form already."""
        if len(self.fields) > 1:
            return text
        before, after = self._literals
        if text.startswith(before.lstrip()) and text.endswith(after.rstrip()):
            return text
        return self.fill([text.strip()])


class TaskUnknown(UserError):
    pass


def only_template(templates: Mapping[str, str]) -> Template | None:
    """The template for texts that come without columns, from a model's templates by task."""
    if len(set(templates.values())) > 1:
        choices = " or ".join(f"--task {task!r}" for task in templates)
        raise TaskUnknown(f"The model learned several tasks, each with its template. Which is this? Give {choices}.")
    return next(map(Template, templates.values()), None)
