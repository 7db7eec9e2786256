"""The folder in which a framework keeps its compiled programs between runs."""

import os
import platform
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import xxhash

from t5_finetune.files import cache_folder
from t5_finetune.machine import nvidia
from t5_finetune.machine.hardware import cpu_features


def _remove_damaged(folder: Path, parse: Callable[[bytes], object]) -> None:
    """Each entry is parsed once after it was written or changed. The framework compiles a missing one again."""
    stamp, next_stamp = folder / ".checked", folder / f".checking-{os.getpid()}"
    checked_at = stamp.stat().st_mtime_ns if stamp.exists() else 0
    next_stamp.touch()
    for entry in folder.glob("[!.]*"):
        with suppress(FileNotFoundError):  # another process got there first
            if entry.suffix == ".tmp" or entry.stat().st_ctime_ns < checked_at:
                continue
            data = entry.read_bytes()
            try:
                parse(data)
            except Exception:  # each parser has its own kinds
                data = b""
            if not data:
                entry.unlink()
    next_stamp.replace(stamp)


def compile_cache(framework: str, version: str, parse: Callable[[bytes], object]) -> Path | None:
    """None if no cache can be used safely. `parse` raises on an entry that is damaged.

    Machines may share a home folder, and a program that was compiled for one processor or card can crash another.
    """
    kinds_of_card = {(card.name, card.capability) for card in nvidia.cards()}
    if len(kinds_of_card) > 1:
        return None  # TensorFlow would load one card's programs onto the other
    hardware = [platform.machine(), *sorted(cpu_features())]
    if kinds_of_card:
        hardware.append(repr([*kinds_of_card, nvidia.cuda_version()]))
    try:
        folder = cache_folder(f"{framework}-{version}-{xxhash.xxh3_64_hexdigest(' '.join(hardware).encode())}")
        _remove_damaged(folder, parse)
    except OSError:
        return None
    # TensorFlow fails the step when it cannot write to its cache.
    return folder if shutil.disk_usage(folder).free > 2**30 else None
