"""Reads the weights that torch.save wrote, in both of its formats, without torch and without running any of it."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable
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
    "IntStorage": np.dtype("<i4"),
    "ByteStorage": np.dtype("u1"),
    "BoolStorage": np.dtype("?"),
}
# Where Lightning, DeepSpeed and common training loops keep the weights, beside their optimizers and settings.
_WEIGHT_KEYS = ("state_dict", "module", "model_state_dict", "model")


class _View(NamedTuple):
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Inert:
    """Stands for any class or function that a pickle names. It takes whatever it is given, and does nothing."""

    named = ""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def _ignore(self, *arguments: object) -> "_Inert":
        return self

    __setstate__ = __setitem__ = __call__ = append = extend = add = _ignore


class _Unpickler(pickle.Unpickler):
    """Every name in the pickle maps to a stand-in of ours. Nothing is imported."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.dtypes: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _DTYPES:
            return name
        stand_ins = {
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_tensor_v2": lambda *arguments: _View(*arguments[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }
        return stand_ins.get(f"{module}.{name}") or type("Inert", (_Inert,), {"named": f"{module}.{name}"})

    def persistent_load(self, saved: Any) -> str | None:
        if saved[0] == "module":  # the source of a class, which the older format stores
            return saved[1]
        _, kind, key, _, _, *view = saved
        if any(view):
            raise ValueError("it has views of storages, which torch wrote before version 0.4")
        if kind not in _DTYPES:
            raise ValueError(f"it has tensors of the type {kind.named}")
        self.dtypes[key] = _DTYPES[kind]
        return key


def _refuse_code(saved: object, path: Path) -> None:
    if not isinstance(saved, _Inert):
        return
    if saved.named.startswith(("transformers.", "torch.nn.", "__main__.")):
        raise UserError(
            f"{path} is a whole pickled PyTorch model ({saved.named}), which cannot be opened without running its "
            "code. Save it with save_pretrained, or save its state_dict()."
        )
    raise UserError(f"{path} asks to run {saved.named}, which is refused: weights may be only tensors.")


def _weights_of(saved: Any, path: Path) -> dict[str, _View]:
    _refuse_code(saved, path)
    views = next((saved[key] for key in _WEIGHT_KEYS if key in saved), saved)
    _refuse_code(views, path)
    for name, view in views.items():
        _refuse_code(view, path)
        if not isinstance(view, _View):
            raise ValueError(f"{name} is not a tensor")
    return views


def _tensors(
    views: dict[str, _View], dtypes: dict[str, np.dtype], read: Callable[[str], bytes]
) -> dict[str, np.ndarray]:
    storages = {key: read(key) for key in {view.storage for view in views.values()}}
    tensors: dict[str, np.ndarray] = {}
    for name, view in views.items():
        dtype = dtypes[view.storage]
        strides = [stride * dtype.itemsize for stride in view.strides]
        # NumPy refuses a view that reaches outside its buffer.
        tensors[name] = np.ndarray(view.shape, dtype, storages[view.storage], view.offset * dtype.itemsize, strides)
    return tensors


def _read_zip(path: Path) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        if f"{root}/byteorder" in archive.namelist() and archive.read(f"{root}/byteorder") != b"little":
            raise ValueError("it was written on a big-endian machine")
        with archive.open(f"{root}/data.pkl") as file:
            unpickler = _Unpickler(file)
            views = _weights_of(unpickler.load(), path)
        return _tensors(views, unpickler.dtypes, lambda key: archive.read(f"{root}/data/{key}"))


def _read_legacy(path: Path) -> dict[str, np.ndarray]:
    """Five pickles (magic, version, system, tensors, storage keys), then each storage after its element count."""
    with path.open("rb") as file:
        magic = _Unpickler(file).load()
        _refuse_code(magic, path)
        if magic != _LEGACY_MAGIC:
            raise ValueError("it does not begin as torch's files do")
        unpicklers = [_Unpickler(file) for _ in range(4)]
        _, _, saved, keys = (unpickler.load() for unpickler in unpicklers)
        views, dtypes, storages = _weights_of(saved, path), unpicklers[2].dtypes, {}
        for key in keys:
            size = int.from_bytes(file.read(8), "little") * dtypes[key].itemsize
            storages[key] = file.read(min(size, path.stat().st_size))
        return _tensors(views, dtypes, storages.__getitem__)


def _signature(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(2)


def is_torch_file(path: Path) -> bool:
    """Whether it begins as a zip file or as a pickle of torch's protocol. TensorFlow's files share its suffixes."""
    is_tensorflow_part = path.with_suffix(".index").exists()
    return path.is_file() and not is_tensorflow_part and _signature(path) in (b"PK", b"\x80\x02")


def read_torch_file(path: Path) -> dict[str, np.ndarray]:
    with reading(path, "PyTorch weights"):
        return _read_zip(path) if _signature(path) == b"PK" else _read_legacy(path)
