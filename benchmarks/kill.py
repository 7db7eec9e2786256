"""Kills a run with SIGKILL at random moments, and checks that it ends exactly as an unbroken one does."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from t5_finetune.weights import native


def command(folder: Path, epochs: int, more: list[str]) -> list[str]:
    flags = f"--model tiny --epochs {epochs} --batch-size 8 --log-every 1 --save-every 2 --schedule linear"
    return [sys.executable, "-m", "t5_finetune", "finetune", *flags.split(), *more, "--output", str(folder)]


def outcome(folder: Path) -> list:
    timings = ("tokens_per_second", "examples_per_second", "elapsed")
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    metrics = [{name: value for name, value in line.items() if name not in timings} for line in lines]
    return [
        metrics,
        *(native.verified_manifest(folder / name)["checksums"][native.WEIGHTS] for name in ("best", "last")),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the run.")
    parser.add_argument("--kills", type=int, default=30)
    flags, more = parser.parse_known_args()
    draw, in_save, epochs = random.Random(0), 0, 2 * flags.kills
    with tempfile.TemporaryDirectory() as scratch:
        whole, broken = Path(scratch, "whole"), Path(scratch, "broken")
        subprocess.run(command(whole, epochs, more), check=True, capture_output=True)
        for number in range(flags.kills):
            process = subprocess.Popen(command(broken, epochs, more), stderr=subprocess.PIPE, text=True)
            # One in five falls in start-up. The others wait for training, and some of them for a save.
            if number % 5 == 0:
                time.sleep(draw.uniform(0, 6))
            else:
                next(
                    line for line in process.stderr or () if line.startswith("Step" if number % 2 else "Training with")
                )
                time.sleep(draw.uniform(0, 0.6))
                while number % 3 == 0 and process.poll() is None and not (broken / ".last.partial").exists():
                    time.sleep(0.001)
            if process.poll() is not None:
                raise SystemExit(f"The run ended by itself, with code {process.returncode}, before kill {number + 1}.")
            process.kill()
            process.communicate()
            in_save += any(path.is_dir() for path in broken.glob(".*.partial"))
        subprocess.run(command(broken, epochs, more), check=True, capture_output=True)
        if outcome(whole) != outcome(broken):
            raise SystemExit("The killed run differs from the unbroken one.")
        lines = len(outcome(whole)[0])
    print(f"{flags.kills} kills, {in_save} in a save: {lines} lines of metrics, best/ and last/ are identical.")


if __name__ == "__main__":
    main()
