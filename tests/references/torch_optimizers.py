"""The published optimizers on given gradients: python torch_optimizers.py IN.npz OUT.npz"""

import sys

import numpy as np
import torch
from adam_mini import Adam_mini
from transformers.optimization import Adafactor

given = np.load(sys.argv[1])
names = [name for name in given if not name.startswith("gradient")]
# Names under which adam-mini classes each weight rightly, and torch's [outputs, inputs] layout.
KINDS = {"embedding": "embed", "output": "lm_head", "query": "wq", "key": "wk", "value": "wv", "out": "wo"}
KINDS |= {"gate": "mlp", "up": "mlp", "down": "mlp", "norm": "norm", "position_bias": "bias"}


def theirs(name, array):
    return torch.tensor((array if name in ("embedding", "output") else array.T).copy())


results = {}
for kind in ("adamw", "adam-mini", "adafactor"):
    weights = {name: torch.nn.Parameter(theirs(name, given[name])) for name in names}
    groups = [
        {"params": [weight], "weight_decay": 0.0 if name.endswith(("norm", "bias")) else 0.1}
        for name, weight in weights.items()
    ]
    if kind == "adam-mini":
        named = [(KINDS[name.rpartition(".")[2]], weight) for name, weight in weights.items()]
        optimizer = Adam_mini(named, lr=0.01, weight_decay=0.1, dim=16, n_heads=2, verbose=False)
    elif kind == "adamw":
        optimizer = torch.optim.AdamW(groups, lr=0.01)
    else:
        optimizer = Adafactor(weights.values(), lr=0.01, relative_step=False)
    for step in range(20):
        for name, weight in weights.items():
            weight.grad = theirs(name, given[f"gradient.{name}"][step]) / 4
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
    results |= {f"{kind}/{name}": theirs(name, weight.detach().numpy()).numpy() for name, weight in weights.items()}
np.savez(sys.argv[2], **results)
