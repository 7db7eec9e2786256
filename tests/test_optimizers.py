import math

import numpy as np
import pytest
from support import FIXTURES, needs, originals, placed, reference, small_checkpoint

from t5_finetune.model.batch import Totals
from t5_finetune.model.config import ModelConfig
from t5_finetune.model.parameters import parameters_of

CHECKPOINT = small_checkpoint(heads=2)
RECORDED = FIXTURES / "optimizers.npz"  # what references/torch_optimizers.py writes


def gradients():
    """Their sizes vary by element, so that a wrong block shows, and by step, so that only some steps are clipped."""
    random = np.random.default_rng(0)
    drawn = {
        name: (random.normal(size=(20, *t.shape)) * random.uniform(0, 0.15, t.shape)).T * random.uniform(0.2, 2, 20)
        for name, t in CHECKPOINT.tensors.items()
    }
    return {name: value.T.astype(np.float32) for name, value in drawn.items()}


@needs("transformers")
@pytest.mark.slow
def test_the_published_optimizers_still_give_the_recorded_weights(tmp_path):
    np.savez(tmp_path / "in.npz", **CHECKPOINT.tensors, **{f"gradient.{k}": v for k, v in gradients().items()})
    reference("torch_optimizers.py", tmp_path / "in.npz", tmp_path / "out.npz", **originals())
    for name, weight in np.load(tmp_path / "out.npz").items():
        np.testing.assert_allclose(np.load(RECORDED)[name], weight, atol=1e-6, rtol=0, err_msg=name)


@pytest.mark.parametrize("kind", ["adamw", "adam-mini", "adafactor"])
def test_twenty_steps_follow_the_published_optimizer(kind):
    from keras import ops, tree

    # Transformers' Adafactor also multiplies the decay by each weight's size; ours decays alike in all three.
    decay = 0.0 if kind == "adafactor" else 0.1
    optimizer = placed(CHECKPOINT, train=True, optimizer=kind, learning_rate=0.01, weight_decay=decay).optimizer
    weights, state = tree.map_structure(ops.convert_to_tensor, (CHECKPOINT.tensors, optimizer.state))
    every_step = gradients()
    for step in range(20):
        given = {name: ops.convert_to_tensor(value[step]) for name, value in every_step.items()}
        totals = Totals(*ops.unstack(ops.convert_to_tensor([1.0, 4.0, 0.0])))
        weights, state, _ = optimizer.update(weights, state, given, totals, optimizer.squared_norm(given), 1.0)
    for name, weight in weights.items():
        np.testing.assert_allclose(weight, np.load(RECORDED)[f"{kind}/{name}"], atol=1e-5, rtol=0, err_msg=name)


@pytest.mark.parametrize(("kind", "most"), [("adam-mini", 0.51), ("adafactor", 0.01)])
def test_state_beside_adamws_on_mt5_small(kind, most):
    from t5_finetune.training.optimizers import OPTIMIZERS

    config = ModelConfig.of_size("small", 250_112)

    parameters = parameters_of(config)

    def size(name):
        slots = (OPTIMIZERS[name].slot_shapes(parameter, config) for parameter in parameters.values())
        return sum(math.prod(shape) for shapes in slots for shape in shapes.values())

    assert size(kind) <= most * size("adamw")
    assert OPTIMIZERS["adam-mini"].slot_shapes(parameters["encoder.0.self.query"], config)["square"] == (1, 6)
