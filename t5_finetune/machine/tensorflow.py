"""Imports and configures TensorFlow. Other modules take `tf` from here, because the settings are read only once."""

import importlib.metadata
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from google.protobuf.empty_pb2 import Empty

from t5_finetune.errors import UserError
from t5_finetune.machine import nvidia
from t5_finetune.machine.compile_cache import compile_cache
from t5_finetune.machine.hardware import default_xla_flag
from t5_finetune.workers import default_workers

# Any use of TensorFlow, such as making a dataset, fixes the device list, so logical CPUs are set aside beforehand.
_SPARE_CPUS = 8
_LEAST_THREADS = 4


@contextmanager
def _quietly() -> Iterator[None]:
    """TensorFlow's libraries write to file descriptor 2 as they load, before they read their log level."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    sys.stderr.flush()
    saved = os.dup(2)
    with tempfile.TemporaryFile() as noise:
        if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3":
            os.dup2(noise.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)


@contextmanager
def _naming_the_compile_cache() -> Iterator[None]:
    """Only while TensorFlow reads its flags: a child process may see other cards, and must not inherit the folder."""
    flags, folder = os.environ.get("TF_XLA_FLAGS", ""), None
    if "persistent_cache_directory" not in flags:
        with suppress(importlib.metadata.PackageNotFoundError):
            folder = compile_cache("tensorflow", importlib.metadata.version("tensorflow"), Empty.FromString)
    if folder:
        os.environ["TF_XLA_FLAGS"] = f'{flags} --tf_xla_persistent_cache_directory="{folder}"'.strip()
    try:
        yield
    finally:
        os.environ["TF_XLA_FLAGS"] = flags


def _prefer_the_installed_ptxas() -> None:
    """XLA would take a system toolkit's ptxas first, and that of CUDA 13 cannot compile for a V100."""
    package = importlib.util.find_spec("nvidia")
    for location in (package and package.submodule_search_locations) or ():
        if (Path(location) / "cuda_nvcc/bin/ptxas").exists():
            default_xla_flag("xla_gpu_cuda_data_dir", f'"{Path(location) / "cuda_nvcc"}"')


def _import_tensorflow() -> ModuleType:
    if nvidia.cards():
        _prefer_the_installed_ptxas()
        # `set_memory_growth` has no effect once there are logical CPUs, and this has.
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    else:
        # TensorFlow's own pool keeps a step's gigabytes of working memory in one piece. Its default limit is 64 GB.
        os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
        os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(2**24))
    with _naming_the_compile_cache(), _quietly():
        try:
            import tensorflow
        except ImportError as error:
            raise UserError(f"This needs TensorFlow, which cannot be imported: {error}") from error
        tensorflow.config.list_physical_devices()  # reads the flags, and starts no device
    return tensorflow


tf: Any = _import_tensorflow()


def configure(cpus: int = 1, gpus: list[int] | None = None, gpu_bytes: int | None = None) -> None:
    """Make `cpus` logical CPUs, hide all but `gpus` and limit their memory, unless TensorFlow has already started."""
    physical = tf.config.list_physical_devices("GPU")
    with suppress(RuntimeError):
        logical = [tf.config.LogicalDeviceConfiguration()] * max(cpus, _SPARE_CPUS)
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)
        # A program that is being compiled holds one of these threads. By default there is one for each core.
        if not tf.config.threading.get_inter_op_parallelism_threads() and default_workers() < _LEAST_THREADS:
            tf.config.threading.set_inter_op_parallelism_threads(_LEAST_THREADS)
    if gpus is None:
        return
    with suppress(RuntimeError):
        tf.config.set_visible_devices([physical[number] for number in sorted(gpus)], "GPU")
        for number in gpus if gpu_bytes else ():
            limit = min(gpu_bytes or 0, nvidia.usable_bytes(nvidia.cards()[number]))
            configuration = tf.config.LogicalDeviceConfiguration(memory_limit=max(1, limit // 2**20))
            tf.config.set_logical_device_configuration(physical[number], [configuration])


def allocator_limits() -> dict[str, int]:
    """The most that TensorFlow will allocate on each of this process's devices, by names such as "GPU:0".

    The public way to ask, `list_local_devices`, would start the GPUs that have been hidden.
    """
    from tensorflow.python import pywrap_tfe
    from tensorflow.python.client.pywrap_tf_session import TF_DeviceListMemoryBytes
    from tensorflow.python.eager.context import context

    context().ensure_initialized()
    devices, limits = pywrap_tfe.TFE_ContextListDevices(context()._handle), {}
    this_task = context().host_address_space()
    for index in range(pywrap_tfe.TF_DeviceListCount(devices)):
        task, _, name = pywrap_tfe.TF_DeviceListName(devices, index).partition("/device:")
        if this_task.startswith(task):
            limits[name] = TF_DeviceListMemoryBytes(devices, index)
    pywrap_tfe.TF_DeleteDeviceList(devices)
    return limits


def graph(function: Callable, **options: Any) -> Any:
    return tf.function(function, autograph=False, **options)


def read(variables: Any) -> Any:
    """The values of a nest of variables, or of arrays. None stays None."""
    return tf.nest.map_structure(lambda leaf: None if leaf is None else tf.convert_to_tensor(leaf), variables)
