"""Config files."""

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from t5_finetune.errors import UserError, reading
from t5_finetune.settings.base import Settings, closest

Kind = TypeVar("Kind", bound=Settings)


def _read(path: Path, kind: type[Settings]) -> dict[str, Any]:
    with reading(path, "TOML"):
        values = {key.replace("-", "_"): value for key, value in tomllib.loads(path.read_text("utf-8-sig")).items()}
    for key in values:
        if key not in kind.names():
            meant = closest(key, kind.names())
            hint = f" Did you mean {meant}?" if meant else ""
            raise UserError(f"{path}: {key} is not a setting of this command.{hint}")
    return values


def layered(kind: type[Kind], configs: str | Path | Sequence[str | Path], given: Mapping[str, Any]) -> Kind:
    """Later files win over earlier ones, and what is `given` wins over them all."""
    values: dict[str, Any] = {}
    for path in [configs] if isinstance(configs, str | Path) else configs:
        values |= _read(Path(path).expanduser(), kind)
    return kind.parse(values | dict(given))
