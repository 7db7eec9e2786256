"""A step's memory on one device, from XLA's analysis of the JAX engine's programs. Nothing is trained.

It compiles for the device at hand, and a GPU's compiler fuses and orders work differently from the CPU's.
"""

import argparse
from typing import Any

from benchmarks.harness import print_table
from t5_finetune.engines import start_engine
from t5_finetune.feed.layout import Shape, lay_out
from t5_finetune.model.config import SIZES, ModelConfig
from t5_finetune.settings import Building
from t5_finetune.training.builder import place
from t5_finetune.weights.checkpoint import Checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="base")
    parser.add_argument("--vocab-size", type=int, default=250_112)
    parser.add_argument("--lengths", type=int, nargs=2, default=[512, 64], help="every example has these")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--accumulate", type=int, nargs="+", default=[1])
    parser.add_argument("--optimizer", default="adamw")
    parser.add_argument("--precision", default="bfloat16")
    parser.add_argument("--remat", action="store_true")
    flags = parser.parse_args()
    chosen = {"optimizer": flags.optimizer, "precision": flags.precision, "remat": flags.remat}
    settings, config = (
        Building.parse({"backend": "jax", "gpus": "all"} | chosen),
        ModelConfig.of_size(flags.size, flags.vocab_size),
    )
    engine = start_engine(settings)
    stepper: Any = place(Checkpoint(config, {}), engine, settings).make_trainer().stepper
    rows = []
    for accumulate in flags.accumulate:
        count = -(-flags.batch_size // accumulate // len(engine.devices))
        source, target = flags.lengths
        batch = lay_out([], [], Shape(count, source, target, count * source, count * target, count), config)
        programs = [
            stepper.gradient_program.lower(*stepper.gradient_arguments([batch] * len(engine.devices))),
            stepper.update_program.lower(*stepper.update_arguments()),
        ]
        analyses = [program.compile().memory_analysis() for program in programs]
        working = max(own.temp_size_in_bytes + own.output_size_in_bytes - own.alias_size_in_bytes for own in analyses)
        held = stepper.held_bytes()
        rows.append([str(accumulate), *(f"{size / 1e9:.2f}" for size in (held, working, held + working))])
    print(f"{chosen} on {engine.devices[0]}")
    print_table(["Accumulate", "Held GB", "Working GB", "Total GB"], rows)


if __name__ == "__main__":
    main()
