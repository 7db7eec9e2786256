"""What NVIDIA's driver says of this machine's cards. The frameworks need some of it before they start."""

import ctypes
from functools import cache
from typing import NamedTuple

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute, in cuda.h


class Card(NamedTuple):
    number: int  # among those that CUDA_VISIBLE_DEVICES leaves
    name: str
    capability: tuple[int, int]
    total_bytes: int


class DriverError(OSError):
    pass


@cache
def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise DriverError(f"NVIDIA's driver answered {function} with error {status}.")


def _integer(function: str, *arguments: int) -> int:
    result = ctypes.c_int()
    _call(function, ctypes.byref(result), *arguments)
    return result.value


def _card(number: int) -> Card:
    device, name, total = _integer("cuDeviceGet", number), ctypes.create_string_buffer(256), ctypes.c_size_t()
    _call("cuDeviceGetName", name, len(name), device)
    _call("cuDeviceTotalMem_v2", ctypes.byref(total), device)
    major, minor = (_integer("cuDeviceGetAttribute", key, device) for key in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR))
    return Card(number, name.value.decode(), (major, minor), total.value)


@cache
def cards() -> tuple[Card, ...]:
    return tuple(map(_card, range(_integer("cuDeviceGetCount")))) if _driver() else ()


def cuda_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports. Ask only if there are cards."""
    version = _integer("cuDriverGetVersion")
    return version // 1000, version % 1000 // 10


def has_peer_access(card: Card, other: Card) -> bool:
    devices = (_integer("cuDeviceGet", end.number) for end in (card, other))
    return bool(_integer("cuDeviceCanAccessPeer", *devices))


def free_bytes(card: Card) -> int:
    """What other processes and a CUDA context leave. Ask before a framework starts on the card."""
    device, context = _integer("cuDeviceGet", card.number), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    try:
        _call("cuCtxSetCurrent", context)
        _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    finally:
        _call("cuCtxSetCurrent", None)
        _call("cuDevicePrimaryCtxRelease_v2", device)
    return free.value


def usable_bytes(card: Card) -> int:
    """What a framework's allocator may take. NCCL, cuBLAS and the loaded kernels allocate outside it.

    The allowance for them is TensorFlow's for recent cards.
    """
    return max(0, free_bytes(card) - 1536 * 2**20)
