"""Generation beside Transformers and CTranslate2, in float32, with the share of outputs that equal Transformers'."""

import argparse

from benchmarks.harness import installed, print_table, run_contender

CONTENDERS = ["transformers", "ctranslate2", "tensorflow", "jax"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a pair file")
    parser.add_argument("--model", default="google/flan-t5-small", help="a Hugging Face name or folder")
    parser.add_argument("--source-column")
    parser.add_argument("--texts", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--max-source-length", type=int, default=256)
    parser.add_argument("--max-length", type=int, default=32)
    parser.add_argument("--min-length", type=int, default=0)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    flags = parser.parse_args()
    results = {
        name: result
        for name in flags.contenders
        if installed(name)
        and (result := run_contender("benchmarks.generate_contender", vars(flags) | {"contender": name}))
    }
    reference_name = next(iter(results))
    for beams in ("1", "4"):
        rows, reference = [], results[reference_name][beams]
        for name, result in results.items():
            found, count = result[beams], len(reference["outputs"])
            same = sum(a == b for a, b in zip(found["outputs"], reference["outputs"], strict=True))
            speeds = [f"{count / found['seconds']:.1f}", f"{reference['seconds'] / found['seconds']:.2f}"]
            rows.append([name, *speeds, f"{found['warm_up']:.0f}", f"{same} of {count}"])
        print(f"\nBeams: {beams}")
        print_table(["", "Texts/s", f"Against {reference_name}", "First batch, s", "Same outputs"], rows)


if __name__ == "__main__":
    main()
