"""The TensorFlow engine's step as StableHLO, for timing on a GPU that has JAX but no TensorFlow.

`write` needs TensorFlow and no GPU; `time` needs only JAX. The figure is that of TensorFlow's programs under JAX's
XLA: it leaves out TensorFlow's runtime, the input pipeline and the all-reduce.
"""

import argparse
import json
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import numpy as np

from benchmarks.workloads import WORKLOADS, add_data_flag, examples_of
from t5_finetune.feed.examples import lengths_of
from t5_finetune.model.batch import Batch

if TYPE_CHECKING:
    from t5_finetune.training.keras_model import T5Model


def gpu_stepper(model: "T5Model", fused: bool) -> Any:
    """The step as it is traced for a GPU, on a machine that has none."""
    with patch.multiple(model.engine, on_gpu=True, has_bfloat16=True):
        trainer = model.make_trainer()
    if trainer.model.fused:
        trainer.model.fused.enabled = fused
    return trainer.stepper


def programs(stepper: Any, batch: Batch) -> dict[str, tuple[str, tuple]]:
    """The text and the arguments of each of TensorFlow's two programs.

    TensorFlow copies each result with an operation that StableHLO lacks and a GPU's compiler refuses. A conversion to
    the same type stands in for it.
    """
    return {
        part: (
            program.experimental_get_compiler_ir(*arguments)("stablehlo").replace("mhlo.copy", "stablehlo.convert"),
            arguments,
        )
        for part, program, arguments in [
            ("gradients", stepper.gradient_program, stepper.gradient_arguments(batch)),
            ("update", stepper.update_program, stepper.update_arguments()),
        ]
    }


def write(name: str, folder: Path, data: Path | None, precision: str, fused: bool) -> None:
    from t5_finetune.engines import start_engine
    from t5_finetune.feed.planner import Planner
    from t5_finetune.settings.training import Building
    from t5_finetune.training.builder import place
    from t5_finetune.weights.checkpoint import Checkpoint

    workload, settings = (
        WORKLOADS[name],
        Building.parse({"backend": "tensorflow", "gpus": "none", "precision": precision}),
    )
    model = place(Checkpoint(workload.config, {}), start_engine(settings), settings)
    stepper = gpu_stepper(model, fused)
    examples = examples_of(workload, data)
    (batch,) = Planner(lengths_of(examples), workload.batch_size, 1).batches(
        examples[: workload.batch_size], workload.config
    )[0]
    from t5_finetune.machine.tensorflow import tf

    folder.mkdir(parents=True, exist_ok=True)
    for part, (text, arguments) in programs(stepper, batch).items():
        (folder / f"{part}.mlir").write_text(text)
        # Arguments come in this order. Variables are filled at random where they run; the batch is real.
        leaves = [leaf for leaf in tf.nest.flatten(arguments) if leaf is not None]
        given = {str(n): leaf.numpy() for n, leaf in enumerate(leaves) if not isinstance(leaf, tf.Variable)}
        np.savez(folder / f"{part}.npz", **given)
    sources, targets = batch.source.grid.lengths, batch.target.grid.lengths
    work = {"examples": int(np.count_nonzero(sources)), "tokens": int(sources.sum() + targets.sum())}
    (folder / "work.json").write_text(json.dumps(work))


def _seconds(folder: Path, part: str, steps: int) -> float:
    import jax
    from jax.extend.backend import get_backend, get_compile_options

    text, given = (folder / f"{part}.mlir").read_text(), np.load(folder / f"{part}.npz")
    signature = text[text.index("@main(") :].partition("\n")[0].partition(") -> ")[0]
    arguments: list[Any] = []
    for number, declared in enumerate(signature.split("%arg")[1:]):
        *sizes, kind = declared.partition("tensor<")[2].partition(">")[0].split("x")
        if str(number) in given:
            value = given[str(number)]
        else:
            value = np.random.default_rng(0).random([int(size) for size in sizes], np.float32) / 100
        dtype = {"i64": np.int64, "bf16": jax.numpy.bfloat16}.get(kind)
        arguments.append(jax.device_put(np.asarray(value, dtype)))
    program = get_backend().compile_and_load(text, jax.devices()[:1], get_compile_options(1, 1))
    for step in range(steps + 2):
        if step == 2:
            jax.block_until_ready(arguments)
            start = time.perf_counter()
        results = program.execute(arguments)
        # TensorFlow updates variables in place: after the program's own result come their new values, in order.
        donated = [number for number, argument in enumerate(arguments) if argument.is_deleted()]
        for number, value in zip(donated, results[1:], strict=True):
            arguments[number] = value
    jax.block_until_ready(results)
    return (time.perf_counter() - start) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["write", "time"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workload", choices=WORKLOADS, default="finetune")
    add_data_flag(parser)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--fused", action="store_true", help="with cuDNN's attention, which only a GPU can time")
    parser.add_argument("--steps", type=int, default=50)
    flags = parser.parse_args()
    if flags.action == "write":
        return write(flags.workload, flags.folder, flags.data, flags.precision, flags.fused)
    import jax

    with jax.enable_x64():
        gradients, update = (_seconds(flags.folder, part, flags.steps) for part in ("gradients", "update"))
    work = json.loads((flags.folder / "work.json").read_text())
    rates = ", ".join(f"{count / (gradients + update):,.1f} {name}/s" for name, count in work.items())
    print(f"TensorFlow's step as StableHLO on {jax.devices()[0].device_kind}: {rates}")
    print(f"gradients {1000 * gradients:.1f} ms, update {1000 * update:.1f} ms")


if __name__ == "__main__":
    main()
