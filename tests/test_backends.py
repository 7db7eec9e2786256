import os
import subprocess
import sys

import pytest
from support import ROOT, needs


@needs("jax")
@pytest.mark.parametrize(
    "selection",
    [
        ["tests/test_training.py", "-k", "division_of_work or fast_layout or launches_nothing"],
        pytest.param(
            ["-k", "not (division_of_work_changes or fast_layout or launches_nothing)"], marks=pytest.mark.slow
        ),
    ],
    ids=["the update", "the rest"],
)
def test_on_the_other_backend(selection):
    """Keras's backend is fixed for the life of a process."""
    other = "jax" if os.environ["KERAS_BACKEND"] == "tensorflow" else "tensorflow"
    arguments = ["-m", "pytest", "-q", "-n0", "-p", "no:cacheprovider", "-m", "both_backends", *selection]
    environment = os.environ | {"KERAS_BACKEND": other}
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
