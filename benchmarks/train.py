"""Training beside Transformers: the same examples, dropout, clipping and AdamW, with float32 weights."""

import argparse
import shutil

import numpy as np

from benchmarks.harness import installed, print_table, run_contender
from benchmarks.workloads import ON_GPU, WORKLOADS, add_data_flag, batches, flops, lengths
from t5_finetune.model.parameters import parameters_of

OURS = {"tensorflow": "tensorflow", "jax": "jax"}
PEERS = {
    "transformers": "transformers",
    "transformers-grouped": "transformers",
    "transformers-compiled": "transformers",
    "keras-hub": "keras_hub",
}


def main() -> None:
    gpu = shutil.which("nvidia-smi") is not None
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}")
    add_data_flag(parser)
    parser.add_argument("--contenders", nargs="+", choices=[*OURS, *PEERS], default=[*OURS, *PEERS])
    parser.add_argument("--steps", type=int, default=50 if gpu else 6, help="updates to time")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="bfloat16" if gpu else "float32")
    flags = parser.parse_args()
    names = [name for name in flags.contenders if installed((OURS | PEERS)[name])]
    base = {"data": flags.data and str(flags.data), "steps": flags.steps, "precision": flags.precision}
    # The floor takes the best rates that any installed library reaches here.
    probes = [
        run_contender("benchmarks.train_contender", base | {"contender": name, "rates": True})
        for name in names
        if "-" not in name
    ]
    flop_rate, byte_rate = (max(rates[key] for rates in probes if rates) for key in ("flops", "bytes"))
    print(f"{flags.precision}; products at {flop_rate / 1e9:,.0f} GFLOP/s, memory at {byte_rate / 1e9:,.0f} GB/s")
    for name in flags.workloads or (ON_GPU if gpu else ["cpu"]):
        workload = WORKLOADS[name]
        timed = batches(workload, lengths(workload, flags.data), flags.steps)
        sizes = np.array([[len(source), len(target)] for batch in timed for source, target in batch])
        parameters = sum(parameter.size for parameter in parameters_of(workload.config).values())
        # AdamW reads four float32 numbers for each parameter, and writes three.
        floor = flops(workload.config, sizes) / flop_rate + flags.steps * 28 * parameters / byte_rate
        results = {
            contender: result
            for contender in names
            if (
                result := run_contender("benchmarks.train_contender", base | {"contender": contender, "workload": name})
            )
        }
        best = min((result["seconds"] for contender, result in results.items() if contender in PEERS), default=np.nan)
        print(f"\n{name}: {workload}, {4 * parameters / 1e6:,.0f} MB of gradients")
        print_table(
            ["", "Examples/s", "Real tokens/s", "Peak GB", "Start, s", "Against best peer", "Share of floor"],
            [
                [
                    contender,
                    f"{len(sizes) / result['seconds']:.1f}",
                    f"{sizes.sum() / result['seconds']:,.0f}",
                    f"{result['peak'] / 1e9:.1f}",
                    f"{result['start']:.0f}",
                    f"{best / result['seconds']:.2f}",
                    f"{floor / result['seconds']:.0%}",
                ]
                for contender, result in results.items()
            ],
        )


if __name__ == "__main__":
    main()
