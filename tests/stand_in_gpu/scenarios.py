"""What test_gpu.py checks from inside a process on the stand-in. The argument names the function to run."""

import ctypes
import gc
import sys
import warnings

import numpy as np

from t5_finetune.engines import start_engine
from t5_finetune.engines.base import OutOfMemory
from t5_finetune.feed.examples import lengths_of
from t5_finetune.feed.layout import Shape, empty_batch
from t5_finetune.feed.planner import Workload
from t5_finetune.feed.updates import Update
from t5_finetune.machine import nvidia
from t5_finetune.model.config import ModelConfig
from t5_finetune.settings.training import Building, Devices, Predicting
from t5_finetune.training.builder import place
from t5_finetune.weights.checkpoint import Checkpoint

DRIVER = ctypes.CDLL("libcuda.so.1")
MEGABYTE = 2**20


def counter(name):
    return ctypes.c_int64.in_dll(DRIVER, f"stand_in_{name}").value


def model_of(vocab_size, kind=Building, **values):
    config = ModelConfig.of_size("tiny", vocab_size).changed(encoder_layers=1, decoder_layers=1)
    settings = kind.parse(values)
    return place(Checkpoint(config, {}), start_engine(settings), settings)


def examples(count, length=8):
    return [(np.ones(length, int), np.ones(4, int))] * count


def planned(model, data):
    trainer = model.make_trainer()
    trainer.plan(Workload(lengths_of(data), len(data), 2))
    return trainer


def extra_megabytes(model, work):
    """The most that any GPU allocates during `work` beyond what it held before, and that stays afterwards."""
    import tensorflow as tf

    replicas = model.engine.replicas
    for device in replicas.devices:
        tf.config.experimental.reset_memory_stats(device)
    before = np.array(replicas.memory_in_use("current"))
    work()
    return [(replicas.memory_in_use(figure) - before).max() / MEGABYTE for figure in ("peak", "current")]


def updates_allocate_little_and_hold_what_was_reckoned():
    """The gradients take 195 MB, and the largest of them half of that."""
    for values, most in [
        ({}, 1),
        ({"optimizer": "adafactor"}, 8),
        ({"optimizer": "adam-mini", "shard": True}, 8),
        ({"offload": True}, 200),  # new weights come from the host a tensor at a time
    ]:
        model, data = model_of(400_000, **values), examples(4)
        trainer = planned(model, data)
        reduced = counter("all_reduce_elements")
        list(trainer.run([Update(data)], 0, 1))
        assert counter("all_reduce_elements") - reduced > 2 * 51_200_000
        peak, kept = extra_megabytes(model, lambda trainer=trainer: trainer.stepper.apply(1.0))
        assert peak < most and kept < 0.1, (values, peak, kept)
        in_use, reckoned = model.engine.replicas.memory_in_use("current"), trainer._needs.held_bytes()
        np.testing.assert_allclose(in_use, reckoned, rtol=0.01, err_msg=str(values))
        del model, trainer
        gc.collect()


def replicas_work_side_by_side_with_our_own_kernels_alone():
    warnings.simplefilter("error", UserWarning)  # a gradient of over 10**8 values made TensorFlow warn
    free = nvidia.free_bytes(nvidia.cards()[0])
    model, data = model_of(1_600_000, Predicting), examples(4)
    model.predictor.loss(data, 4)
    assert free - nvidia.free_bytes(nvidia.cards()[0]) < 0.5 * free, "prediction takes only what it needs"
    del model
    model = model_of(1_600_000, optimizer="adafactor")
    trainer = planned(model, data)
    list(trainer.run([Update(data)], 0, 1))
    model.checkpoint()
    assert counter("prebuilt_modules") == 0
    import tensorflow as tf

    with tf.device("/GPU:0"):
        tf.cast(tf.constant(np.zeros(3, np.float32)), tf.int64)
    assert counter("prebuilt_modules") > 0, "the counter works"

    (batches,) = trainer.planner.batches(data, model.config)
    between_gpus, to_host = counter("peer_bytes"), counter("to_host_bytes")
    ctypes.c_double.in_dll(DRIVER, "stand_in_kernel_seconds").value = 1000.0
    trainer.stepper.accumulate(batches, True)
    # Each kernel now takes a quarter of an hour, so getting here shows that the host waited for none.
    assert (counter("peer_bytes"), counter("to_host_bytes")) == (between_gpus, to_host)
    print("passed", flush=True)
    ctypes.CDLL(None)._exit(0)


def a_pass_that_just_fails_gives_its_memory_back():
    """It lacks less than the gradient sums give up during the check, which is 195 MB."""
    import tensorflow as tf

    model = model_of(400_000)
    stepper, batch = model.make_trainer().stepper, empty_batch(Shape(1, 8, 128, 8, 128, 1), model.config)
    needed, _ = extra_megabytes(model, lambda: stepper.check_memory([batch]))
    with tf.device("/GPU:0"):
        # What stays free must lie beside the sums, as it does on a smaller card.
        rest = int(model.engine.free_bytes()[0] / MEGABYTE - needed)
        free, taken = (
            tf.raw_ops.Empty(shape=[megabytes, MEGABYTE // 4], dtype=tf.float32, init=False)
            for megabytes in (int(needed) - 80, rest)
        )
    del free
    before = model.engine.free_bytes()[0]
    with np.testing.assert_raises(OutOfMemory):
        stepper.check_memory([batch])
    assert abs(model.engine.free_bytes()[0] - before) < MEGABYTE
    del taken


def failures_leave_the_allocator_whole():
    """With guesses that are far too low, launches really run out of memory."""
    from t5_finetune.decoding import held_out_loss
    from t5_finetune.training import memory

    memory._VALUE_BYTES["bfloat16"] = 0.01
    model, data = model_of(1000), examples(16, 3072)
    trainer, failures = model.make_trainer(), []
    check = trainer.stepper.check_memory

    def counting_failures(batches):
        try:
            check(batches)
        except OutOfMemory as error:
            failures.append(error.needed)
            raise

    trainer.stepper.check_memory = counting_failures
    before = model.engine.free_bytes()[0]
    assert planned(model, data).planner.accumulate > 1 and len(failures) == 1 and failures[0] > before
    list(trainer.run([Update(data)] * 2, 0, 2))
    assert abs(model.engine.free_bytes()[0] - before) < MEGABYTE

    held_out_loss.loss_bytes = lambda config, dtype, shape: shape.rows
    model.predictor.loss(data * 2, 32)
    assert model.predictor.runtime.too_much <= 32

    # A pass that was never planned loses the model. That is said, and the process still ends in order.
    for expected in ("higher --accumulate", "new process"):
        try:
            trainer.stepper.accumulate([empty_batch(Shape(16, 3072, 8, 49152, 64, 16), model.config)], True)
        except OutOfMemory as error:
            assert expected in str(error)
        else:
            raise AssertionError("it fitted")


def jax_would_take_what_is_free_on_the_fullest_card():
    import os

    from t5_finetune.engines.jax import choose_memory_fraction

    # Of 16,384 MB, a context takes 400, another process 3,072 on GPU 0, and 1,536 are left to NCCL and cuBLAS.
    for values, megabytes in (({}, 11_376), ({"gpus": "1"}, 14_448), ({"memory_limit": 4.0}, 4e9 / MEGABYTE)):
        choose_memory_fraction(Devices.parse(values))
        assert abs(float(os.environ.pop("XLA_CLIENT_MEM_FRACTION")) * 16_384 - megabytes) < 2


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("passed")
