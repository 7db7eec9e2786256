import os
import subprocess
import sys

import pytest
from support import ROOT, needs


@needs("jax")
@pytest.mark.parametrize("name", ["training", "decoding", "fit", "bert4keras"])
def test_on_the_other_backend(name):
    """Keras's backend is fixed for the life of a process."""
    other = "jax" if os.environ["KERAS_BACKEND"] == "tensorflow" else "tensorflow"
    arguments = ["-m", "pytest", "-q", "-n0", "-p", "no:cacheprovider", "-m", "both_backends", f"tests/test_{name}.py"]
    environment = os.environ | {"KERAS_BACKEND": other}
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
