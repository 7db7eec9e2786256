"""One engine's part in benchmarks.h100: compile its two programs for a described device, and read the result."""

import math
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.harness import serve
from benchmarks.stablehlo import gpu_stepper, programs
from benchmarks.workloads import WORKLOADS, examples_of, planned_shape, used_tokens
from t5_finetune.engines import start_engine
from t5_finetune.engines.base import Stepper
from t5_finetune.feed.layout import empty_batch
from t5_finetune.machine.hardware import float8_products
from t5_finetune.model.batch import Batch
from t5_finetune.settings.training import Building
from t5_finetune.training.builder import place
from t5_finetune.weights.checkpoint import Checkpoint

_H100 = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 12 minor: 8 }  dnn_version_info { major: 9 minor: 7 }
gpu_device_info {
  cuda_compute_capability { major: 9 }  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84929347584  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}"""
_INSTRUCTION = re.compile(r"%(\S+) = (.*?) ([\w-]+)\((.*?)\)(?:, (.*))?$", re.MULTILINE)
_NO_KERNEL = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}
_COLLECTIVE = re.compile("all-reduce|all-gather|reduce-scatter")


def _bytes(shapes: str) -> int:
    arrays = re.findall(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shapes)
    return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", sizes))) for bits, sizes in arrays)


def _tally(text: str, heading: str = "ENTRY ") -> Counter[str]:
    """Traffic is every kernel's operands and results, whole: it ignores caches, and that a slice reads only a part."""
    found: Counter[str] = Counter()
    under_way = 0  # collectives
    sizes = {}
    for name, shapes, kind, operands, rest in _INSTRUCTION.findall(
        text.partition(f"\n{heading}")[2].partition("\n}")[0]
    ):
        sizes[name] = _bytes(shapes)
        read = sum(sizes[operand] for operand in set(re.findall(r"%([\w.-]+)", operands)))
        if kind == "while":
            trips = int(re.findall(r'"known_trip_count":\{"n":"(\d+)"', rest)[0])
            inner = _tally(text, re.findall(r"body=(%[\w.-]+)", rest)[0] + " ")
            found.update({key: trips * count for key, count in inner.items()})
        elif kind.endswith("-done"):
            under_way -= bool(_COLLECTIVE.match(kind) or _COLLECTIVE.match(name))
        elif kind in _NO_KERNEL:
            continue
        elif _COLLECTIVE.match(kind) or (kind.endswith("-start") and _COLLECTIVE.match(name)):
            found.update(collectives=1, exchanged=read)
            under_way += kind.endswith("-start")
        else:
            found.update(kernels=1, traffic=read + sizes[name], overlapped=(read + sizes[name]) * bool(under_way))
    return found


def _on_tensorflow(devices: list[Any], stepper: Stepper, batch: Batch) -> list[Any]:
    from jax.extend.backend import get_compile_options
    from jax.extend.mlir import ir
    from jax.interpreters.mlir import make_ir_context
    from jaxlib.xla_client import DeviceList

    modules = [ir.Module.parse(text, make_ir_context()) for text, _ in programs(stepper, batch).values()]
    return [devices[0].client.compile(one, DeviceList(tuple(devices)), get_compile_options(1, 1)) for one in modules]


def contend(job: dict[str, Any]) -> dict[str, Any]:
    os.environ["JAX_PLATFORMS"] = "cpu"
    chosen = {name: job[name] for name in ("optimizer", "precision", "remat", "shard", "lora_rank", "accumulate")}
    settings, workload = (
        Building.parse(chosen | {"backend": job["contender"], "gpus": "none"}),
        WORKLOADS[job["workload"]],
    )
    engine = start_engine(settings)
    checkpoint = Checkpoint(workload.config, {})
    examples = examples_of(workload, job["data"] and Path(job["data"]))
    batch = empty_batch(planned_shape(workload, examples, job["replicas"], job["accumulate"]), workload.config)

    from jax.experimental.topologies import get_topology_desc

    devices = get_topology_desc(platform="cuda", target_config=_H100, topology=f"1x1x{job['replicas']}").devices
    if job["contender"] == "jax":
        from t5_finetune.engines.jax import JaxEngine

        engine = JaxEngine(devices, True, None)
        engine.on_gpu = False  # a described device has no memory to ask about
    model = place(checkpoint, engine, settings, is_used=used_tokens(workload, examples))
    stepper = gpu_stepper(model, fused=job["attention"] == "fused")
    needs = model._needs.with_passes(job["accumulate"])
    stepper.plan_sums(needs.sums_dtype, job["accumulate"])
    if job["contender"] == "jax":
        compiled = [one.runtime_executable() for one in (stepper.compiled_pass(batch), stepper.compiled_update())]
    else:
        compiled = _on_tensorflow(devices, stepper, batch)
    texts = [program.hlo_modules()[0].to_string() for program in compiled]
    each_pass, update = map(_tally, texts)
    found = {
        key: job["accumulate"] * each_pass[key] + update[key]
        for key in ("kernels", "traffic", "collectives", "exchanged", "overlapped")
    }
    memory = [program.get_compiled_memory_stats() for program in compiled]
    return found | {
        "float8": float8_products(texts[0]),
        "held": max(needs.held_bytes()),
        "working": max(m.temp_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes for m in memory),
    }


if __name__ == "__main__":
    serve(contend)
