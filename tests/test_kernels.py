"""The kernels with gradients of their own: the CPU's, the activation, and the calls to cuDNN."""

import json
import re
from functools import partial

import numpy as np
import pytest
from keras import ops
from support import placed, random_examples, small_checkpoint

from t5_finetune.feed.examples import lengths_of
from t5_finetune.feed.layout import Shape, empty_batch
from t5_finetune.feed.planner import Workload
from t5_finetune.feed.updates import Update
from t5_finetune.machine.hardware import cpu_has_bfloat16
from t5_finetune.model import fused_attention
from t5_finetune.model.activation import activate
from t5_finetune.training import attention_check
from t5_finetune.training.attention_check import fused_attention_fault

pytestmark = pytest.mark.both_backends

CHECKPOINT = small_checkpoint(cross_position_bias=True)


def like_cudnn(target, settings, operands, results, ignore_lengths=False):
    """What cuDNN's kernel is documented to compute, with NaN wherever it need write nothing."""
    causal = json.loads(settings)["cudnn_fmha_backend_config"]["mask_type"] == "CAUSAL"
    tensors = [ops.cast(tensor, "float32") for tensor in operands]
    query, key, value = tensors[:3]
    is_backward, queries, keys = target.endswith("Backward"), np.arange(query.shape[1]), np.arange(key.shape[1])
    scores = ops.einsum("bqhd,bkhd->bhqk", query, key)
    if "Bias" in target:
        scores += tensors[5 if is_backward else 3]
    is_query, is_key = (ops.ones((query.shape[0], 1, len(n), 1), "bool") for n in (queries, keys))
    if not causal and not ignore_lengths:
        is_query = queries.astype("f")[:, None] < tensors[-2][:, None, None, None]
        is_key = keys.astype("f")[:, None] < tensors[-1][:, None, None, None]
    visible = keys <= queries[:, None] if causal else ops.swapaxes(is_key, 2, 3)
    scores = ops.where(visible, scores, -1e9)
    log_totals = tensors[3] if is_backward else ops.logsumexp(scores, axis=-1)
    weights = ops.where(is_query, ops.exp(scores - log_totals[..., None]), 0.0)
    if is_backward:
        upstream, output = tensors[4], tensors[6 if "Bias" in target else 5]
        mean = ops.where(is_query, ops.einsum("bqhd,bqhd->bhq", upstream, output)[..., None], 0.0)
        for_scores = weights * (ops.einsum("bqhd,bkhd->bhqk", upstream, value) - mean)
        found = [
            ops.where(is_query, ops.einsum("bhqk,bkhd->bhqd", for_scores, key), np.nan),
            ops.where(is_key, ops.einsum("bhqk,bqhd->bhkd", for_scores, query), np.nan),
            ops.where(is_key, ops.einsum("bhqk,bqhd->bhkd", weights, upstream), np.nan),
            ops.sum(for_scores, axis=0, keepdims=True),
        ]
    else:
        found = [ops.where(is_query, ops.einsum("bhqk,bkhd->bhqd", weights, value), np.nan), log_totals]
    return [*(ops.cast(tensor, result.dtype) for tensor, result in zip(found, results[:-1], strict=False)), None]


def test_the_check_finds_a_kernel_that_is_wrong_or_fails(monkeypatch):
    engine = placed(CHECKPOINT).engine
    assert fused_attention_fault(engine, CHECKPOINT.config, 8, 8).startswith("it fails with")  # a CPU has no cuDNN
    monkeypatch.setattr(engine, "custom_call", partial(like_cudnn, ignore_lengths=True))
    assert fused_attention_fault(engine, CHECKPOINT.config, 8, 8) == "its results differ"


def test_a_check_that_ended_its_process_is_not_made_again(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("T5_FINETUNE_CACHE", str(tmp_path))
    engine, notes = placed(CHECKPOINT).engine, []
    monkeypatch.setattr(attention_check, "fused_attention_fault", lambda *_: notes.extend(tmp_path.glob("attention/*")))
    assert attention_check.use_fused_attention(engine, CHECKPOINT.config, 8, 8) and not notes[0].exists()
    notes[0].touch()
    monkeypatch.setattr("psutil.pid_exists", lambda number: False)
    assert not attention_check.use_fused_attention(engine, CHECKPOINT.config, 8, 8) and len(notes) == 1
    assert "an earlier run ended" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("remat", [False, True])
def test_training_through_cudnns_calls_equals_plain_attention(monkeypatch, capsys, remat):
    examples, metrics = random_examples(13), {}
    for attention in ("plain", "auto"):
        model = placed(CHECKPOINT, train=True, precision="bfloat16", attention=attention, remat=remat)
        for name, value in {"on_gpu": True, "has_bfloat16": True, "custom_call": like_cudnn}.items():
            monkeypatch.setattr(model.engine, name, value)
        trainer = model.make_trainer()
        monkeypatch.setattr(model.engine, "on_gpu", False)
        trainer.plan(Workload(lengths_of(examples), 8, 2))
        results = trainer.run([Update(examples[:8]), Update(examples[8:])], 0, 2)
        metrics[attention] = [(result.metrics.totals.loss, result.metrics.gradient_norm) for result in results]
        assert ("with fused attention" in capsys.readouterr().err) == (attention == "auto")
    np.testing.assert_allclose(metrics["auto"], metrics["plain"], rtol=0.02)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("backward", [False, True])
def test_the_calls_have_the_settings_that_jax_gives_cudnn(causal, backward):
    from jax._src.cudnn import fused_attention_stablehlo as theirs
    from jax._src.interpreters.mlir import ir, make_ir_context

    def without_defaults(value):
        """As protocol buffers read them."""
        if isinstance(value, dict):
            kept = {name: without_defaults(item) for name, item in value.items()}
            return {name: item for name, item in kept.items() if item not in ("0", "0.0", "False", [])}
        return [str(item) for item in value] if isinstance(value, list) else str(value)

    mask = theirs.MaskType.CAUSAL if causal else theirs.MaskType.PADDING
    with make_ir_context():
        arguments = 2, 3, 8, 16, ir.BF16Type.get(), 1.0, 0, 0.0, mask, theirs.AttentionLayout.BTNH.value
        wanted = json.loads(theirs.create_dot_product_attention_backend_config(*arguments, None, 1, False, backward))
    found = json.loads(fused_attention._settings((2, 3, 8, 16), causal, backward))
    wanted, found = (without_defaults(one)["cudnn_fmha_backend_config"] for one in (wanted, found))
    wanted["intermediate_tensor_shape"]["layout"] = {"minor_to_major": ["3", "2", "1", "0"]}
    assert found == wanted


@pytest.mark.parametrize("name", ["relu", "silu", "gelu_erf", "gelu_tanh"])
@pytest.mark.parametrize("gated", [False, True])
def test_activations_and_their_gradients_equal_keras(name, gated):
    engine = placed(CHECKPOINT).engine
    plain = {"relu": ops.relu, "silu": ops.silu}.get(name, partial(ops.gelu, approximate=name == "gelu_tanh"))
    upstream, *arguments = 3 * np.random.default_rng(0).standard_normal((2 + gated, 200), np.float32)

    def both(weights, inputs):
        functions = (lambda x: activate(name, *x)), (lambda x: plain(x[0]) * (x[1] if gated else 1.0))
        return [[function(inputs[1:]), *engine.pullback(function, inputs[1:], inputs[0])] for function in functions]

    ((found, expected),) = engine.replicate(both, {})([[upstream, *arguments]])
    np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        (Shape(4, 96, 24, 296, 72, 4), {}),
        (Shape(1, 128, 8, 128, 8, 1), {"remat": True}),
        (Shape(8, 40, 16, 200, 88, 6), {"lora_rank": 8}),
    ],
    ids=str,
)
def test_on_the_cpu_no_large_product_falls_to_xlas_plain_loop(shape, settings):
    """XLA takes that loop for a bfloat16 product in a form that its library lacks. It is 70 times slower."""
    checkpoint = small_checkpoint(vocab_size=999, hidden_dim=128, ffn_dim=256, heads=2, head_dim=64)
    model = placed(checkpoint, train=True, precision="bfloat16", **settings)
    if model.engine.name != "TensorFlow" or not cpu_has_bfloat16():
        pytest.skip("only TensorFlow trains in bfloat16 on a CPU, and only on one that has it")
    text = model.make_trainer().stepper.compiled_text(empty_batch(shape, model.config))
    computations = {block.split()[0]: block for block in text.split("\n\n") if block.strip()}
    in_library = set(re.findall(r"kind=kCustom, calls=(%[\w.-]+)", text))
    assert sum(" dot(" in computations[name] for name in in_library) > 20
    others = "\n".join(block for name, block in computations.items() if name not in in_library)
    assert not re.findall(r"= bf16\S+ dot\(.*", others)
