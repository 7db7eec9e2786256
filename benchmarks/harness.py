"""Each contender runs in a process of its own, one after another, and prints its result as a last line of JSON."""

import importlib.util
import json
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def run_contender(module: str, job: Mapping[str, Any]) -> dict[str, Any] | None:
    done = subprocess.run([sys.executable, "-m", module, json.dumps(job)], capture_output=True, text=True)
    if done.returncode:
        print(f"{job['contender']} failed:\n{done.stderr[-1500:]}", file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def serve(function: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    print(json.dumps(function(json.loads(sys.argv[1]))))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row) + " |", flush=True)
