"""The one exception that reaches users as a message instead of a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """Something that the user can put right. The message names the cause."""


@contextmanager
def reading(path: object, kind: str) -> Iterator[None]:
    """Blame the file for whatever a parser raises on it: each library has exception types of its own."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        raise UserError(f"{path} cannot be read as {kind}: {error}") from error
