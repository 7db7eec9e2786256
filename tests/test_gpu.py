"""TensorFlow's GPU runtime on the stand-in: what compiles, what fits, what is copied, and what crashes or hangs."""

import json
import os
import re
import subprocess
from contextlib import suppress

import psutil
import pytest
from support import ROOT, free_ports

from benchmarks.cards import STAND_IN, write_data

PYTHON = ROOT / ".venv-cuda/bin/python"
# A process that does no work for this long has hung. TensorFlow's allocator waits 10 seconds for memory, twice.
IDLE_SECONDS = 45

pytestmark = [
    pytest.mark.slow,
    pytest.mark.stand_in,
    pytest.mark.skipif(not PYTHON.exists(), reason="needs .venv-cuda: see docs/gpus.md"),
]


def start(cards, arguments, **variables):
    kept = {name: value for name, value in os.environ.items() if name not in ("CUDA_VISIBLE_DEVICES", "XLA_FLAGS")}
    environment = kept | {"KERAS_BACKEND": "tensorflow", "PYTHONPATH": str(ROOT)} | variables
    command = [PYTHON, STAND_IN, *cards.split(), "--", PYTHON, *map(str, arguments)]
    return psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment)


def output_of(process, code=0):
    """Goes by processor time, so that a slow machine is not taken for a hang."""
    worked = 0.0
    try:
        while True:
            with suppress(subprocess.TimeoutExpired):
                output = process.communicate(timeout=IDLE_SECONDS)[0]
                break
            family = [process, *process.children(recursive=True)]
            before, worked = worked, sum(sum(member.cpu_times()[:4]) for member in family)
            assert abs(worked - before) > 0.02 * IDLE_SECONDS, "it hangs"
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    assert process.returncode == code and "Traceback" not in output, output[-4000:]
    return output


def job(folder, vocab_size=1000, length=16, valid=2):
    """The arguments of two updates of the tiny model and a validation."""
    write_data(folder, vocab_size, {"train": 64, "valid": valid}, length, 4)
    files = ["--tokenizer", folder / "vocab.txt", "--train", folder / "train.tsv", "--valid", folder / "valid.tsv"]
    recipe = ["--model", "tiny", "--max-steps", 2, "--max-source-length", length, "--output", folder / "run"]
    return ["-m", "t5_finetune", "finetune", *files, *recipe]


def job_with_every_token(folder, vocab_size):
    """So that the whole embedding is trained."""
    arguments, words = job(folder, vocab_size), [f"w{number}" for number in range(vocab_size - 4)]
    rows = (f"\n{' '.join(words[start : start + 14])}\tw0 w1 w2 w3" for start in range(0, len(words), 14))
    with (folder / "train.tsv").open("a") as file:
        file.writelines(rows)
    return arguments


def finetune(cards, arguments, code=0, **variables):
    output = output_of(start(cards, arguments, **variables), code)
    assert "CPU." not in output and "Warning" not in output
    return output


def memory(output):
    """In GB: the peak, what is held, and what was free."""
    return map(
        float, re.search(r"memory: ([\d.]+) GB at the peak, of which ([\d.]+) GB.* had ([\d.]+)", output).groups()
    )


def test_a_batch_that_is_too_large_is_accumulated(tmp_path):
    output = finetune("--gpus 1 --memory-gb 8", job(tmp_path, length=2048))
    assert "accumulated over" in output and "Attention uses plain products" in output


def test_a_gpu_with_no_room_for_a_copy_of_the_gradients_joins_the_all_reduce(tmp_path):
    output = finetune(
        "--gpus 2 --memory-gb 4 --taken-gb 0.95", [*job_with_every_token(tmp_path, 500_000), "--batch-size", 2]
    )
    _, held, free = memory(output)
    assert free - held < held / 4 and "/GPU:1 50%" in output


def test_validation_generate_and_evaluate_fit_where_training_does(tmp_path):
    cards = "--gpus 1 --memory-gb 4"
    output = finetune(cards, [*job(tmp_path, length=1024, valid=256), "--batch-size", 1, "--beams", 2])
    assert "validation loss" in output
    evaluate = ["-m", "t5_finetune", "evaluate", "--model", tmp_path / "run/best", "--data", tmp_path / "valid.tsv"]
    assert "256 rows" in finetune(f"{cards} --taken-gb 1.5", [*evaluate, "--batch-size", 256])


def test_validation_that_cannot_fit_is_refused_before_the_first_update(tmp_path):
    output = finetune("--gpus 1 --memory-gb 3", [*job(tmp_path), "--beams", 256, "--max-length", 8000], code=2)
    assert "Generating for one text" in output and "--beams" in output and "Training with" not in output


def test_a_model_that_does_not_fit_is_refused_with_a_remedy_that_works(tmp_path):
    cards, arguments = "--gpus 1 --memory-gb 3", [*job_with_every_token(tmp_path, 600_000), "--batch-size", 1]
    refusal = finetune(cards, arguments, code=2)
    assert "has 1.19 GB free" in refusal and "state take 1.23 GB" in refusal
    remedy = re.search(r"It should fit with (.*?)(, or with|\.$)", refusal, re.MULTILINE)[1]
    assert "validation loss" in finetune(cards, [*arguments, *remedy.split()])
    (tmp_path / "small").mkdir()
    assert "No flag makes it fit" in finetune("--gpus 1 --memory-gb 1", job(tmp_path / "small", 500_000), code=2)


def test_the_compile_cache_knows_the_card_and_a_toolkit_on_the_system_is_not_used(tmp_path):
    toolkit = tmp_path / "cuda/bin"
    toolkit.mkdir(parents=True)
    (toolkit / "ptxas").write_text(
        f"#!/bin/sh\necho 'release 13.0, V13.0.88'\ncase $1 in --version) ;; *) touch {tmp_path}/used; exit 1;; esac\n"
    )
    (toolkit / "ptxas").chmod(0o755)
    variables = {"T5_FINETUNE_CACHE": str(tmp_path / "cache"), "PATH": f"{toolkit}:{os.environ['PATH']}"}
    variables["CUDA_HOME"] = str(toolkit.parent)
    for capability, precision in ((90, "mixed_bfloat16"), (70, "float32")):
        (folder := tmp_path / str(capability)).mkdir()
        assert f"in {precision}." in finetune(f"--gpus 1 --capability {capability}", job(folder), **variables)
    caches = list(tmp_path.glob("cache/tensorflow-*"))
    assert len(caches) == 2 and all(list(cache.glob("*GPU*.pb")) for cache in caches)
    assert not (tmp_path / "used").exists()


def test_two_machines_reduce_through_nccl(tmp_path):
    script = """
import ctypes, sys
from t5_finetune.cli.main import run
assert run(sys.argv[1:]) == 0
print("reduced", ctypes.c_int64.in_dll(ctypes.CDLL("libcuda.so.1"), "stand_in_all_reduce_elements").value)
"""
    workers, arguments = [f"127.0.0.1:{port}" for port in free_ports(2)], ["-c", script, *job(tmp_path)[2:]]
    tasks = [{"cluster": {"worker": workers}, "task": {"type": "worker", "index": index}} for index in range(2)]
    processes = [start("--gpus 1 --memory-gb 4", arguments, TF_CONFIG=json.dumps(task)) for task in tasks]
    for output in map(output_of, processes):
        assert int(re.search(r"reduced (\d+)", output)[1]) > 2 * 300_000  # two updates of the tiny model


def test_selftest_names_the_cards_and_fails_where_no_kernel_computes():
    arguments = ["-m", "t5_finetune", "selftest", "--checks", "logits", "memory"]
    output = output_of(start("--gpus 2 --memory-gb 4 --taken-gb 1", arguments), code=1)
    assert "GPU 0: Stand-in GPU, capability 8.9, 2.8 of 4.3 GB free" in output and "peer to peer: 0-1" in output
    assert "FAILED  Logits match the CPU's: they differ" in output
    assert re.search(r"FAILED  A batch that is too large is recovered from: it took \d+ passes", output)


@pytest.mark.parametrize(
    ("cards", "scenario"),
    [
        ("--gpus 2 --memory-gb 4", "updates_allocate_little_and_hold_what_was_reckoned"),
        ("--gpus 2 --memory-gb 12 --capability 90", "replicas_work_side_by_side_with_our_own_kernels_alone"),
        ("--gpus 1 --memory-gb 4", "a_pass_that_just_fails_gives_its_memory_back"),
        ("--gpus 1 --memory-gb 4", "failures_leave_the_allocator_whole"),
        ("--gpus 2 --memory-gb 16 --taken-gb 3", "jax_would_take_what_is_free_on_the_fullest_card"),
    ],
)
def test_inside_a_process(cards, scenario):
    assert "passed" in output_of(start(cards, [STAND_IN.with_name("scenarios.py"), scenario]))
