"""Ways for a run to die, against the real command."""

import http.server
import json
import os
import resource
import shutil
import signal
import subprocess
import threading
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
from support import DEMO, cli, command, free_ports, read_lines, saved, small_checkpoint

from t5_finetune.cli.main import run
from t5_finetune.weights import native

pytestmark = pytest.mark.slow
STEPS = 24


@pytest.fixture(scope="module")
def model(tmp_path_factory, pieces):
    return saved(small_checkpoint(pieces), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def job(model):
    def arguments(output, *more):
        data = ["--train", DEMO / "train.tsv", "--valid", DEMO / "valid.tsv", "--max-source-length", 24]
        recipe = ["--batch-size", 4, "--epochs", 2, "--learning-rate", 0.01, "--schedule", "linear"]
        rest = ["--optimizer", "adam-mini", "--precision", "float32", "--log-every", 1, "--save-every", 2]
        words = ["--model", model, *data, *recipe, *rest, "--output", output]
        flags = [(flag, value) for flag, value in zip(words[::2], words[1::2], strict=True) if flag not in more]
        return ["finetune", *(str(word) for flag in flags for word in flag), *map(str, more)]

    return arguments


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    cli(*job(folder))
    return folder


def column(folder, name):
    return [(line["step"], line[name]) for line in read_lines(folder / "metrics.jsonl") if name in line]


def assert_same_run(folder, expected, tolerance=0.0):
    for name in ("loss", "valid_loss", "learning_rate"):
        np.testing.assert_allclose(column(folder, name), column(expected, name), rtol=tolerance, err_msg=name)
    for part in ("best", "last"):
        ours, theirs = (native.read(path / part).tensors for path in (folder, expected))
        for name, tensor in theirs.items():
            np.testing.assert_allclose(ours[name], tensor, atol=10 * tolerance, rtol=0, err_msg=name)


def start(arguments, **environment):
    return subprocess.Popen(command(*arguments), stderr=subprocess.PIPE, text=True, env=os.environ | environment)


def wait_until(process, condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.001)


def logged(folder, count):
    path = folder / "metrics.jsonl"
    return lambda: path.exists() and path.read_text().count("\n") >= count


def ending(process, code):
    messages = process.communicate(timeout=200)[1]
    assert process.returncode == code and "Traceback" not in messages, messages
    return messages


def assert_ends_without_its_chief(worker, backend):
    messages = worker.communicate(timeout=200)[1]
    if backend == "jax" and worker.returncode == -signal.SIGABRT:  # JAX's own watch notices before ours
        assert "another task died" in messages
    else:
        assert worker.returncode == 2 and "lost another worker" in messages and "Traceback" not in messages, messages


def test_kill_during_a_save_then_ctrl_c_then_sigterm_lose_nothing(job, unbroken, tmp_path):
    process = start(job(tmp_path))
    wait_until(process, lambda: logged(tmp_path, 4)() and (tmp_path / ".last.partial").exists())
    process.kill()
    process.communicate()
    for number, lines in ((signal.SIGINT, 7), (signal.SIGTERM, 16)):
        process = start(job(tmp_path, "--save-every", 1000))
        wait_until(process, logged(tmp_path, lines))
        process.send_signal(number)
        assert "Resuming after step" in ending(process, 128 + number)
        assert json.loads((tmp_path / "last/state.json").read_text())["step"] == column(tmp_path, "loss")[-1][0]
    cli(*job(tmp_path))
    assert [step for step, _ in column(tmp_path, "loss")] == list(range(1, STEPS + 1))
    assert_same_run(tmp_path, unbroken)


def test_the_clock_saves_a_live_run_is_left_alone_and_another_engine_resumes(job, unbroken, tmp_path, capsys):
    process = start(job(tmp_path, "--save-every", 1000, "--save-minutes", 1e-6))
    wait_until(process, logged(tmp_path, 4))
    process.send_signal(signal.SIGSTOP)
    assert run(job(tmp_path)) == 2 and "Another run is using" in capsys.readouterr().err
    process.kill()
    process.communicate()
    # As where TensorFlow is not installed.
    blocker = tmp_path.with_name("without-tensorflow")
    blocker.mkdir(exist_ok=True)
    (blocker / "sitecustomize.py").write_text("import sys\nsys.modules['tensorflow'] = None\n")
    resumed = cli(*job(tmp_path, "--backend", "jax", "--cpu-replicas", 2, "--shard"), env={"PYTHONPATH": str(blocker)})
    assert "Resuming after step" in resumed.stderr and "JAX" in resumed.stderr and "cpu:1" in resumed.stderr
    assert_same_run(tmp_path, unbroken, 1e-5)


def test_a_damaged_checkpoint_then_a_full_disk_fall_back_to_the_one_before(job, unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    with (folder / "last/optimizer.safetensors").open("r+b") as file:
        file.seek(-9, os.SEEK_END)
        file.write(b"\x55" * 4)
    limit = (folder / "last/weights.safetensors").stat().st_size - 1
    full = cli(*job(folder), code=2, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)))
    assert "optimizer.safetensors" in full.stderr and "checkpoint before it" in full.stderr
    assert "Cannot write" in full.stderr and "is whole" in full.stderr
    assert f"Resuming after step {STEPS - 2}" in cli(*job(folder, "--cpu-replicas", 2, "--shard")).stderr
    assert_same_run(folder, unbroken, 1e-5)


def test_another_recipe_or_other_data_never_touches_a_run_and_more_epochs_go_on(job, unbroken, tmp_path, capsys):
    folder = shutil.copytree(unbroken, tmp_path / "run")

    def contents():
        return {path: path.read_bytes() for path in folder.rglob("*.*") if path.name != ".lock"}

    before = contents()
    for change, message in [
        (["--learning-rate", 0.5], "learning_rate was 0.01 and is now 0.5"),
        (["--train", DEMO / "valid.tsv"], "training data was"),
        (["--model", unbroken / "best"], "model was"),
        (["--source-column", 0], "training data was"),
    ]:
        assert run(job(folder, *change)) == 2 and message in capsys.readouterr().err
    assert run(job(folder)) == 0 and "is complete" in capsys.readouterr().err
    assert contents() == before
    (tmp_path / "notes.txt").write_text("mine")
    assert run(job(tmp_path)) == 2 and "not a run's" in capsys.readouterr().err
    cli(*job(folder, "--epochs", 3))
    assert column(folder, "loss")[:STEPS] == column(unbroken, "loss") and column(folder, "loss")[-1][0] == 36
    for name in ("last", "previous"):
        (folder / name / "weights.safetensors").write_bytes(b"")
    assert run(job(folder)) == 2 and "no whole checkpoint" in capsys.readouterr().err


def test_a_loss_that_stays_infinite_stops_the_run_and_reaches_no_checkpoint(job, pieces, tmp_path):
    checkpoint = small_checkpoint(pieces)
    checkpoint.tensors["output"][::2] = 3e38
    stopped = cli(*job(tmp_path / "run", "--model", saved(checkpoint, tmp_path / "model")), code=2)
    assert "not finite in updates 1 to 10" in stopped.stderr
    assert native.read(tmp_path / "run/last").fingerprint == native.read(tmp_path / "model").fingerprint
    assert all(np.isfinite(x).all() for x in native.read_tensors(tmp_path / "run/last/optimizer.safetensors").values())


def test_the_checkpoint_is_saved_before_it_is_scored(job, tmp_path, monkeypatch):
    monkeypatch.setattr("t5_finetune.runs.validation.score", None)
    with pytest.raises(TypeError):
        run(job(tmp_path, "--validate-every", 1))
    assert json.loads((tmp_path / "last/state.json").read_text())["step"] == 1
    monkeypatch.undo()
    assert run(job(tmp_path, "--max-steps", 1)) == 0
    assert [step for step, _ in column(tmp_path, "valid_loss")] == [1]


def large_corpus(path):
    documents = (DEMO / "corpus.txt").read_text(encoding="utf-8").splitlines()
    path.write_text("".join(f"{n}{documents[n % 20]}\n" for n in range(3000)), encoding="utf-8")
    return path


def test_a_dead_data_worker_ends_the_run_with_a_message(model, tmp_path):
    corpus = large_corpus(tmp_path / "corpus.txt")
    process = start(["pretrain", "--model", model, "--corpus", corpus, "--output", tmp_path / "run", "--workers", 1])

    def kill_a_worker():
        with suppress(psutil.NoSuchProcess):  # libraries start short-lived children as they load
            for child in psutil.Process(process.pid).children():
                if "t5_finetune.workers" in " ".join(child.cmdline()):
                    child.kill()
                    return True

    wait_until(process, kill_a_worker)
    assert "A data worker died" in ending(process, 2)


def test_no_network_and_a_missing_model_get_one_message(job, tmp_path):
    class NotFound(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    server = http.server.HTTPServer(("127.0.0.1", 0), NotFound)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    arguments = job(tmp_path / "run", "--model", "someone/model")
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hub")}
    assert "no such public model" in cli(*arguments, code=2, env=hub).stderr
    server.shutdown()
    server.server_close()
    assert "cannot be downloaded" in cli(*arguments, code=2, env=hub).stderr
    assert not (tmp_path / "run").exists()


def test_a_gpu_that_is_missing_or_unusable_gets_one_message(job, tmp_path):
    assert "There is no GPU 3" in cli(*job(tmp_path / "run", "--gpus", "0,3"), code=2).stderr
    driver = tmp_path / "nvidia-smi"
    driver.write_text("#!/bin/sh\necho 'GPU 0: a card'\n")
    driver.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "99"}
    assert "GPU that TensorFlow cannot use" in cli(*job(tmp_path / "run"), code=2, env=environment).stderr


def start_cluster(arguments):
    workers = [f"127.0.0.1:{port}" for port in free_ports(2)]
    tasks = [{"cluster": {"worker": workers}, "task": {"type": "worker", "index": index}} for index in range(2)]
    return [start(arguments, TF_CONFIG=json.dumps(task)) for task in tasks]


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_two_workers_give_one_processs_losses_and_survive_a_killed_worker(job, unbroken, tmp_path, backend):
    arguments = job(tmp_path, "--backend", backend)
    chief, other = start_cluster(arguments)
    wait_until(chief, logged(tmp_path, 5))
    other.kill()
    other.communicate()
    assert "lost another worker" in ending(chief, 2)
    for index, process in enumerate(start_cluster(arguments)):
        messages = ending(process, 0)
        assert "Resuming after step" in messages and f"as worker {index} of 2" in messages
    assert_same_run(tmp_path, unbroken, 1e-5)


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_a_signal_to_a_worker_saves_and_a_killed_chief_ends_the_others(job, tmp_path, backend):
    arguments = job(tmp_path, "--backend", backend, "--epochs", 10_000, "--save-every", 1000)
    chief, other = start_cluster(arguments)
    wait_until(chief, logged(tmp_path, 3))
    other.terminate()
    ending(chief, 128 + signal.SIGTERM)
    assert_ends_without_its_chief(other, backend)
    step = json.loads((tmp_path / "last/state.json").read_text())["step"]
    assert step == column(tmp_path, "loss")[-1][0]
    chief, other = start_cluster(arguments)
    wait_until(chief, logged(tmp_path, len(read_lines(tmp_path / "metrics.jsonl")) + 2))
    chief.kill()
    assert f"Resuming after step {step}." in chief.communicate()[1]
    assert_ends_without_its_chief(other, backend)


def test_two_workers_share_the_making_of_pretraining_pairs(model, tmp_path):
    corpus = large_corpus(tmp_path / "corpus.txt")
    arguments = ["pretrain", "--model", model, "--corpus", corpus, "--backend", "jax", "--workers", 0]
    arguments += ["--max-steps", 6, "--log-every", 1, "--max-source-length", 32, "--max-target-length", 8]
    cli(*arguments, "--output", tmp_path / "one")
    for process in start_cluster([*arguments, "--output", tmp_path / "two"]):
        ending(process, 0)
    assert_same_run(tmp_path / "two", tmp_path / "one", 1e-5)
