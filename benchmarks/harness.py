"""Each contender runs in a process of its own, one after another, and prints its result as a last line of JSON."""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from t5_finetune.machine.hardware import cpu_has_bfloat16, has_gpu


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def peers_precision(asked: str) -> str:
    """Under "auto" the peers take bfloat16 wherever the hardware has it, as we do."""
    if asked != "auto":
        return asked
    return "bfloat16" if has_gpu() or cpu_has_bfloat16() else "float32"


def median_and_range(figures: Sequence[float], digits: int = 2) -> str:
    median = f"{statistics.median(figures):.{digits}f}"
    return median if len(figures) == 1 else f"{median} ({min(figures):.{digits}f} to {max(figures):.{digits}f})"


def run_contender(module: str, job: Mapping[str, Any]) -> dict[str, Any] | None:
    done = subprocess.run([sys.executable, "-m", module, json.dumps(job)], capture_output=True, text=True)
    if done.returncode:
        print(f"{job['contender']} failed:\n{done.stderr[-1500:]}", file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def serve(function: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    print(json.dumps(function(json.loads(sys.argv[1]))))


def watch(arguments: list, folder: Path) -> list[str]:
    """Seconds to the first line of metrics, or to the end; and the peak resident GB of the process and its workers."""
    command = [sys.executable, "-m", "t5_finetune", *map(str, arguments), "--output", str(folder)]
    environment = os.environ | {"T5_FINETUNE_CACHE": str(folder.parent / "cache")}
    start, first, peak = time.perf_counter(), None, 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children()]))
        if first is None and (folder / "metrics.jsonl").exists() and (folder / "metrics.jsonl").stat().st_size:
            first = time.perf_counter()
        time.sleep(0.1)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed")
    return [f"{(first or time.perf_counter()) - start:.0f}", f"{peak / 1e9:.2f}"]


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row) + " |", flush=True)
