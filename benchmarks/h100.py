"""What XLA makes of the training step for an H100: kernels, traffic, memory and all-reduces. Nothing is run.

It needs the jax-cuda extra and no GPU. TensorFlow's step goes through JAX's compiler as StableHLO, for one replica.
With no device to try kernels on, XLA takes its default for each product, where a GPU would take the fastest.
"""

import argparse

from benchmarks.harness import installed, print_table, run_contender
from benchmarks.workloads import ON_GPU, WORKLOADS, add_data_flag


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}")
    add_data_flag(parser)
    parser.add_argument("--contenders", nargs="+", choices=["tensorflow", "jax"], default=["tensorflow", "jax"])
    parser.add_argument("--replicas", type=int, default=1, help="each takes the workload's batch")
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--optimizer", default="adamw")
    parser.add_argument("--precision", default="bfloat16")
    parser.add_argument("--lora-rank", type=int)
    parser.add_argument("--attention", choices=["fused", "plain"], default="fused")
    parser.add_argument("--remat", action="store_true")
    parser.add_argument("--shard", action="store_true")
    flags = parser.parse_args()
    engines = [name for name in filter(installed, flags.contenders) if name == "jax" or flags.replicas == 1]
    rows = []
    for workload in flags.workloads or ON_GPU:
        for name in engines:
            job = vars(flags) | {"data": flags.data and str(flags.data), "workload": workload, "contender": name}
            if found := run_contender("benchmarks.h100_contender", job):
                sizes = (f"{found[key] / 1e9:.2f}" for key in ("traffic", "held", "working"))
                counts = (f"{found[key]:,}" for key in ("kernels", "float8", "collectives"))
                exchange = (f"{found[key] / 1e9:.2f}" for key in ("exchanged", "overlapped"))
                rows.append([workload, name, *sizes, *counts, *exchange])
    header = ["Traffic GB, at most", "Held GB", "Working GB", "Kernels", "In float8", "Collectives", "Their GB"]
    print_table(["Workload", "Engine", *header, "Traffic GB meanwhile"], rows)


if __name__ == "__main__":
    main()
