"""Devices, gradients, all-reduce and compilation, once for each backend."""

import importlib
import importlib.util
import os
import sys

from t5_finetune.engines.base import Engine
from t5_finetune.errors import UserError
from t5_finetune.machine.hardware import default_xla_flag
from t5_finetune.settings.training import Devices


def choose_backend(backend: str | None) -> str:
    """Fix Keras's backend, which is read once, when Keras is imported."""
    loaded = sys.modules["keras"].backend.backend() if "keras" in sys.modules else None
    backend = backend or loaded or os.environ.get("KERAS_BACKEND") or "tensorflow"
    if backend not in ("tensorflow", "jax"):
        raise UserError(f"Keras is set to {backend}. Set KERAS_BACKEND to tensorflow or jax.")
    if loaded not in (None, backend):
        raise UserError(f"Keras is already running on {loaded}. Set KERAS_BACKEND={backend} before importing it.")
    if backend not in sys.modules and importlib.util.find_spec(backend) is None:
        remedy = "Install the `jax` extra." if backend == "jax" else "Install it, or use --backend jax."
        raise UserError(f"The {backend} engine needs the {backend} package. {remedy}")
    os.environ["KERAS_BACKEND"] = backend
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    return backend


def start_engine(devices: Devices, training: bool = False) -> Engine:
    """Only training joins the cluster that TF_CONFIG describes."""
    if devices.precision == "float8":
        # XLA's own product kernels would take the float8 products first, and run them in bfloat16.
        default_xla_flag("xla_gpu_enable_triton_gemm", "false")
    engine = importlib.import_module(f"{__name__}.{choose_backend(devices.backend)}").start(devices, training)
    engine.memory_limit = devices.memory_limit_bytes
    return engine
