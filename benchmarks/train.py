"""Training beside Transformers: the same examples, dropout, clipping and AdamW, with float32 weights."""

import argparse
from statistics import median

import numpy as np

from benchmarks.harness import installed, median_and_range, peers_precision, print_table, run_contender
from benchmarks.workloads import ON_GPU, WORKLOADS, add_data_flag, examples_of, flops, timed_updates
from t5_finetune.machine.hardware import has_gpu
from t5_finetune.model.parameters import parameters_of

OURS = {"tensorflow": "tensorflow", "jax": "jax", "tensorflow-fit": "tensorflow", "jax-fit": "jax"}
PEERS = {
    "transformers": "transformers",
    "transformers-grouped": "transformers",
    "transformers-compiled": "transformers",
    "keras-hub": "keras_hub",
}


def main() -> None:
    gpu = has_gpu()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}")
    add_data_flag(parser)
    parser.add_argument("--contenders", nargs="+", choices=[*OURS, *PEERS], default=[*OURS, *PEERS])
    parser.add_argument("--steps", type=int, default=50 if gpu else 6, help="updates to time")
    parser.add_argument("--precision", choices=["auto", "float32", "bfloat16"], default="auto")
    parser.add_argument("--rounds", type=int, default=3, help="in each, the contenders run one after another")
    parser.add_argument("--lora-rank", type=int, help="train LoRA on every projection; Transformers then uses PEFT")
    flags = parser.parse_args()
    names = [name for name in flags.contenders if installed((OURS | PEERS)[name])]
    base = {"data": flags.data and str(flags.data), "steps": flags.steps, "lora_rank": flags.lora_rank}
    base |= {"our_precision": flags.precision, "precision": peers_precision(flags.precision)}
    # The floor takes the best rates that any installed library reaches here.
    probes = [
        run_contender("benchmarks.train_contender", base | {"contender": name, "rates": True})
        for name in {name.partition("-")[0] for name in names} - {"keras"}
    ]
    flop_rate, byte_rate = (max(rates[key] for rates in probes if rates) for key in ("flops", "bytes"))
    print(f"{base['precision']}; products at {flop_rate / 1e9:,.0f} GFLOP/s, memory at {byte_rate / 1e9:,.0f} GB/s")
    for name in flags.workloads or (ON_GPU if gpu else ["cpu"]):
        workload = WORKLOADS[name]
        timed = timed_updates(workload, examples_of(workload, flags.data), flags.steps)
        sizes = np.array([[len(source), len(target)] for batch in timed for source, target in batch])
        parameters = sum(parameter.size for parameter in parameters_of(workload.config).values())
        # AdamW reads four float32 numbers for each parameter, and writes three.
        floor = flops(workload.config, sizes) / flop_rate + flags.steps * 28 * parameters / byte_rate
        results: dict[str, list[dict]] = {}
        for contender in names * flags.rounds:
            job = base | {"contender": contender, "workload": name}
            if result := run_contender("benchmarks.train_contender", job):
                results.setdefault(contender, []).append(result)
        seconds = {contender: np.array([one["seconds"] for one in rounds]) for contender, rounds in results.items()}
        best = min((median(times) for contender, times in seconds.items() if contender in PEERS), default=np.nan)
        print(f"\n{name}: {workload}, {4 * parameters / 1e6:,.0f} MB of gradients")
        print_table(
            ["", "Examples/s", "Real tokens/s", "Peak GB", "Start, s", "Against best peer", "Share of floor"],
            [
                [
                    contender,
                    median_and_range((len(sizes) / times).tolist(), 1),
                    f"{sizes.sum() / median(times):,.0f}",
                    f"{max(one['peak'] for one in results[contender]) / 1e9:.1f}",
                    f"{median(one['start'] for one in results[contender]):.0f}",
                    f"{best / median(times):.2f}",
                    "" if flags.lora_rank else f"{floor / median(times):.0%}",
                ]
                for contender, times in seconds.items()
            ],
        )


if __name__ == "__main__":
    main()
