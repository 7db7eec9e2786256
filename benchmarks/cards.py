"""Whether usual jobs fit usual cards with default flags, and their peaks, on the stand-in GPU.

Each job trains, validates, scores a test set, saves and resumes, on made-up texts that all reach the default limits
of 512 and 128 tokens. TensorFlow's allocator and compiler are real; no value and no time is.
"""

import argparse
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import print_table

STAND_IN = Path(__file__).parent.parent / "tests/stand_in_gpu/run"


class Case(NamedTuple):
    size: str
    vocab_size: int
    cards: str  # the stand-in's flags


CASES = {
    "mt5-small": Case("small", 250_112, "--gpus 1 --memory-gb 8"),
    "t5-pegasus": Case("base", 50_000, "--gpus 2 --memory-gb 11 --capability 75"),
    "mt5-base": Case("base", 250_112, "--gpus 2 --memory-gb 16"),
    "mt5-base-shared": Case("base", 250_112, "--gpus 4 --memory-gb 16 --taken-gb 3"),
    "tiny": Case("tiny", 1000, "--gpus 2 --memory-gb 3"),
}


def write_data(folder: Path, vocab_size: int, rows: dict[str, int], source_length: int, target_length: int) -> None:
    """vocab.txt, and a NAME.tsv for each entry of `rows`."""
    words, draw = [f"w{number}" for number in range(vocab_size - 4)], random.Random(0).choices
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words]))
    for name, count in rows.items():
        pairs = (
            f"{' '.join(draw(words, k=source_length))}\t{' '.join(draw(words, k=target_length))}" for _ in range(count)
        )
        (folder / f"{name}.tsv").write_text("\n".join(["source\ttarget", *pairs]))


def _try(case: Case, more_flags: list[str]) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_data(folder, case.vocab_size, {"train": 96, "valid": 300, "test": 300}, 512, 128)
        command = [sys.executable, str(STAND_IN), *case.cards.split(), "--", sys.executable, "-m", "t5_finetune"]
        command += ["finetune", "--model", case.size, "--tokenizer", f"{folder}/vocab.txt", "--output", f"{folder}/run"]
        for name in ("train", "valid", "test"):
            command += [f"--{name}", f"{folder}/{name}.tsv"]
        messages = ""
        for steps in ("1", "2"):
            done = subprocess.run([*command, "--max-steps", steps, *more_flags], capture_output=True, text=True)
            if done.returncode == 2:
                return [f"refused: {done.stderr.splitlines()[-1]}", "", "", "", ""]
            if done.returncode:
                raise SystemExit(done.stderr[-3000:])
            messages += done.stderr
    if "Resuming after step 1" not in messages or messages.count("\nTest") != 2:
        raise SystemExit(messages)
    passes = re.search(r"accumulated over (\d+)", messages)
    figures = re.findall(r"memory: ([\d.]+) GB at the peak, of which ([\d.]+) GB.* had ([\d.]+) GB", messages)
    peak, held, free = max(figures, key=lambda found: float(found[0]))
    return ["trains and resumes", passes[1] if passes else "1", held, peak, free]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Flags after -- go to the runs.")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    names = parser.parse_args(sys.argv[1:end]).cases or [name for name in CASES if name != "tiny"]
    rows = [[name, CASES[name].cards, *_try(CASES[name], sys.argv[end + 1 :])] for name in names]
    print_table(["Model", "Cards", "Outcome", "Passes", "Held GB", "Peak GB", "Free GB, fullest card"], rows)


if __name__ == "__main__":
    main()
