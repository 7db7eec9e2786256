"""Imports and configures TensorFlow. Other modules take `tf` from here, because the settings are read only once."""

import importlib.metadata
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from t5_finetune.errors import UserError
from t5_finetune.machine.hardware import compile_cache

# Any use of TensorFlow, such as making a dataset, fixes the device list, so logical CPUs are set aside beforehand.
_SPARE_CPUS = 8


def _import_quietly() -> ModuleType:
    """TensorFlow's libraries write to file descriptor 2 as they load, before they read their log level."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    sys.stderr.flush()
    saved = os.dup(2)
    with tempfile.TemporaryFile() as noise:
        if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3":
            os.dup2(noise.fileno(), 2)
        try:
            import tensorflow
        except ModuleNotFoundError as error:
            raise UserError(f"This needs TensorFlow, which cannot be imported: {error}") from error
        finally:
            os.dup2(saved, 2)
            os.close(saved)
    return tensorflow


def _use_compile_cache() -> None:
    flags = os.environ.get("TF_XLA_FLAGS", "")
    with suppress(importlib.metadata.PackageNotFoundError):
        folder = compile_cache("tensorflow", importlib.metadata.version("tensorflow"))
        if folder and "persistent_cache_directory" not in flags:
            os.environ["TF_XLA_FLAGS"] = f'{flags} --tf_xla_persistent_cache_directory="{folder}"'.strip()


_use_compile_cache()
tf: Any = _import_quietly()


def configure(cpus: int = 1, gpus: list[int] | None = None) -> None:
    """Make `cpus` logical CPUs and hide all but `gpus`, unless TensorFlow has already started."""
    physical = tf.config.list_physical_devices("GPU")
    with suppress(RuntimeError):
        logical = [tf.config.LogicalDeviceConfiguration()] * max(cpus, _SPARE_CPUS)
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)
    with suppress(RuntimeError):
        if gpus is not None:
            tf.config.set_visible_devices([physical[number] for number in sorted(gpus)], "GPU")
        for gpu in tf.config.get_visible_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)


def graph(function: Callable, **options: Any) -> Any:
    return tf.function(function, autograph=False, **options)


def read(variables: Any) -> Any:
    """The values of a nest of variables, or of tensors."""
    return tf.nest.map_structure(tf.convert_to_tensor, variables)
