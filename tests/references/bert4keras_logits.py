"""bert4keras, in an environment of its own: python bert4keras_logits.py IDS.npz FOLDER MODEL [FOLDER MODEL ...]

For each export it writes the logits; then it changes the weights, and saves them with their logits in `resaved`.
"""

import sys
from pathlib import Path

import numpy as np
from bert4keras.models import build_transformer_model

ids = np.load(sys.argv[1])
inputs = [ids["source"], ids["decoder"]]
for folder, name in zip(map(Path, sys.argv[2::2]), sys.argv[3::2], strict=True):
    t5 = build_transformer_model(
        str(folder / "config.json"), str(folder / "model.ckpt"), name, return_keras_model=False, with_lm="linear"
    )
    np.save(folder / "logits.npy", t5.model(inputs))
    random = np.random.default_rng(0)
    t5.model.set_weights([w * random.uniform(0.5, 1.5, w.shape) for w in t5.model.get_weights()])
    (folder / "resaved").mkdir()
    (folder / "resaved/config.json").write_bytes((folder / "config.json").read_bytes())
    t5.model.save_weights(str(folder / "resaved/model.weights"))
    t5.model.save_weights(str(folder / "resaved/model.h5"))
    np.save(folder / "resaved/logits.npy", t5.model(inputs))
