"""Reads pytorch_model.bin, in both of torch's formats, without torch and without running anything that it names."""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from t5_finetune.errors import UserError, reading

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "FloatStorage": np.dtype("<f4"),
    "HalfStorage": np.dtype("<f2"),
    "DoubleStorage": np.dtype("<f8"),
    "BFloat16Storage": np.dtype(ml_dtypes.bfloat16),
    "LongStorage": np.dtype("<i8"),
}


class _View(NamedTuple):
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    """Every name in the pickle maps to a stand-in of ours, or is refused. Nothing is imported."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file)
        self.path = path
        self.dtypes: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _DTYPES:
            return name
        stand_ins = {
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_tensor_v2": lambda *arguments: _View(*arguments[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }
        if f"{module}.{name}" not in stand_ins:
            raise UserError(f"{self.path} asks to run {module}.{name}, which is refused: it may hold only tensors.")
        return stand_ins[f"{module}.{name}"]

    def persistent_load(self, saved: Any) -> str:
        _, kind, key, _, _, *view = saved
        if any(view):
            raise ValueError("it has views of storages, which torch wrote before version 0.4")
        self.dtypes[key] = _DTYPES[kind]
        return key


def _read_zip(path: Path) -> tuple[Any, dict[str, np.dtype], dict[str, bytes]]:
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        if f"{root}/byteorder" in archive.namelist() and archive.read(f"{root}/byteorder") != b"little":
            raise ValueError("it was written on a big-endian machine")
        with archive.open(f"{root}/data.pkl") as file:
            unpickler = _Unpickler(file, path)
            views = unpickler.load()
        return views, unpickler.dtypes, {key: archive.read(f"{root}/data/{key}") for key in unpickler.dtypes}


def _read_legacy(path: Path) -> tuple[Any, dict[str, np.dtype], dict[str, bytes]]:
    """Five pickles (magic, version, system, tensors, storage keys), then each storage after its element count."""
    with path.open("rb") as file:
        if _Unpickler(file, path).load() != _LEGACY_MAGIC:
            raise ValueError("it does not begin as torch's files do")
        unpicklers = [_Unpickler(file, path) for _ in range(4)]
        _, _, views, keys = (unpickler.load() for unpickler in unpicklers)
        dtypes, storages = unpicklers[2].dtypes, {}
        for key in keys:
            size = int.from_bytes(file.read(8), "little") * dtypes[key].itemsize
            storages[key] = file.read(min(size, path.stat().st_size))
        return views, dtypes, storages


def read_torch_file(path: Path) -> dict[str, np.ndarray]:
    with reading(path, "PyTorch weights"):
        with path.open("rb") as file:
            zipped = file.read(2) == b"PK"
        views, dtypes, storages = (_read_zip if zipped else _read_legacy)(path)
        tensors: dict[str, np.ndarray] = {}
        for name, view in views.items():
            if not isinstance(view, _View):
                raise ValueError(f"{name} is not a tensor")
            dtype, storage = dtypes[view.storage], storages[view.storage]
            strides = [stride * dtype.itemsize for stride in view.strides]
            # NumPy refuses a view that reaches outside its buffer.
            tensors[name] = np.ndarray(view.shape, dtype, storage, view.offset * dtype.itemsize, strides)
        return tensors
