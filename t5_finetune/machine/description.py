"""This machine's software and cards, in lines for a bug report."""

import importlib.metadata
import platform
import re
import subprocess
from contextlib import suppress
from itertools import combinations

import psutil

from t5_finetune.machine import nvidia

_PACKAGES = "t5-finetune keras tensorflow jax numpy nvidia-cuda-nvcc-cu12 nvidia-cudnn-cu12 nvidia-nccl-cu12"


def _nvidia_smi(*arguments: str) -> list[str]:
    """Its lines, or none where it is missing, fails or hangs."""
    try:
        done = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return re.sub(r"\x1b\[\d*m", "", done.stdout).splitlines()


def _describe_card(card: nvidia.Card) -> str:
    try:
        free = f"{nvidia.free_bytes(card) / 1e9:.1f}"
    except nvidia.DriverError as error:
        free = f"none ({error})"
    capability = "{}.{}".format(*card.capability)
    return f"GPU {card.number}: {card.name}, capability {capability}, {free} of {card.total_bytes / 1e9:.1f} GB free"


def _describe_links(cards: tuple[nvidia.Card, ...]) -> list[str]:
    if len(cards) < 2:
        return []
    routes: dict[str, list[str]] = {}
    for card, other in combinations(cards, 2):
        route = "peer to peer" if nvidia.has_peer_access(card, other) else "through host memory"
        routes.setdefault(route, []).append(f"{card.number}-{other.number}")
    lines = [f"Links {route}: {' '.join(pairs)}" for route, pairs in routes.items()]
    return lines + [f"  {line}" for line in _nvidia_smi("topo", "-m") if re.match(r"\s*GPU\d", line)]


def describe_machine() -> list[str]:
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES.split():
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    memory = psutil.virtual_memory().total / 1e9
    lines = [f"{platform.platform()}, {psutil.cpu_count()} cores, {memory:.0f} GB", ", ".join(versions)]
    if not (cards := nvidia.cards()):
        return [*lines, "Driver: NVIDIA's is missing, or shows no card."]
    driver = next(iter(_nvidia_smi("--query-gpu=driver_version", "--format=csv,noheader")), "of an unknown version")
    lines.append("Driver {}, for CUDA up to {}.{}".format(driver, *nvidia.cuda_version()))
    return [*lines, *map(_describe_card, cards), *_describe_links(cards)]
