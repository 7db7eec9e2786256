"""The float32 values of frozen weights that the devices hold only in bfloat16, so that saving loses no digit."""

import tempfile

import numpy as np

from t5_finetune.files import cache_folder


class Originals:
    """They lie in a file with no name, which takes no memory and ends with the process."""

    def __init__(self) -> None:
        self._arrays: dict[str, np.ndarray] = {}

    def keep(self, tensors: dict[str, np.ndarray]) -> None:
        if not tensors:
            return
        # Not in /tmp, which is often memory.
        with tempfile.TemporaryFile(dir=cache_folder("frozen")) as file:
            for tensor in tensors.values():
                file.write(np.ascontiguousarray(tensor, np.float32).data)
            file.flush()
            values, start = np.memmap(file, np.float32, "r"), 0
        for name, tensor in tensors.items():
            self._arrays[name] = values[start : start + tensor.size].reshape(tensor.shape)
            start += tensor.size

    def in_float32(self, name: str, value: np.ndarray) -> np.ndarray:
        """The original of a weight's `value`, unless something else has been assigned to the weight since."""
        original = self._arrays.get(name)
        if original is not None and np.array_equal(original.astype(value.dtype).view("u2"), value.view("u2")):
            return original
        return value.astype(np.float32, copy=False)
