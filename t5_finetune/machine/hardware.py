"""What this machine has, as far as it can be known without a framework."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

from t5_finetune.console import say
from t5_finetune.errors import UserError
from t5_finetune.machine import nvidia
from t5_finetune.settings.training import Devices


def cpu_features() -> set[str]:
    info = Path("/proc/cpuinfo")
    found = re.search(r"^(?:flags|Features)\s*:(.*)$", info.read_text(), re.MULTILINE) if info.exists() else None
    return set(found[1].split()) if found else set()


def cpu_has_bfloat16() -> bool:
    return bool(cpu_features() & {"avx512_bf16", "amx_bf16"})


def has_gpu() -> bool:
    """Whether there is a card, even if it cannot be used: a driver and its library may be of different versions."""
    if nvidia.cards():
        return True
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return False
    try:
        return "GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=20).stdout
    except subprocess.TimeoutExpired:
        raise UserError("The NVIDIA driver does not answer (nvidia-smi hangs). Use --gpus none for the CPU.") from None


def reuse_freed_memory() -> None:
    """Make glibc keep large freed blocks. XLA on the CPU allocates gigabytes each step, and fresh pages are slow."""
    if platform.libc_ver()[0] == "glibc" and not shutil.which("nvidia-smi"):
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # from malloc.h
        for parameter, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(parameter, value)


def give_back_freed_memory() -> None:
    """After compiling, which leaves hundreds of megabytes in small blocks that nothing will ask for again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def default_xla_flag(name: str, value: str) -> None:
    """Set a flag, unless the user has. XLA reads its flags once, when it starts."""
    flags = os.environ.get("XLA_FLAGS", "")
    if name not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --{name}={value}".strip()


def float8_products(program: str) -> int:
    """How many of a compiled GPU program's products have a float8 kernel."""
    return program.count('custom_call_target="__cublas$lt$matmul$f8"')


def wants_gpus(devices: Devices) -> bool:
    return devices.gpus != "none" and not devices.cpu_replicas


def choose_gpus(devices: Devices, usable: int, framework: str, extra: str) -> list[int]:
    """The numbers of the GPUs to use; none means the CPU."""
    if not wants_gpus(devices):
        return []
    if not usable and has_gpu():
        raise UserError(
            f"This machine has an NVIDIA GPU that {framework} cannot use, most likely for lack of the CUDA 12 "
            f"libraries. Install the `{extra}` extra, or use --gpus none for the CPU."
        )
    if devices.gpus == "all":
        if not usable:
            say("No GPU was found, so this runs on the CPU.")
        return list(range(usable))
    numbers = [int(number) for number in devices.gpus.split(",")]
    if max(numbers) >= usable:
        raise UserError(f"There is no GPU {max(numbers)}: {framework} finds {usable}, numbered from 0.")
    return numbers
