"""bert4keras's and Google's TensorFlow weights: name-based checkpoints, object-based ones, and Keras 2's HDF5."""

import json
import re
from collections import defaultdict
from operator import itemgetter
from pathlib import Path

import h5py
import numpy as np

from t5_finetune.errors import UserError, reading
from t5_finetune.model.config import ModelConfig
from t5_finetune.model.parameters import parameters_of
from t5_finetune.settings.decoding import FOREIGN_DECODING
from t5_finetune.text.tokenizers.base import Tokenizer
from t5_finetune.text.tokenizers.word_piece import WordPiece
from t5_finetune.weights.checkpoint import Checkpoint, Naming, Tensors, give_all, take_all, with_output_scale
from t5_finetune.weights.exported_tokenizers import Encode, write_for_bert4keras
from t5_finetune.weights.huggingface import layer_path
from t5_finetune.weights.native import read_json

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_TRAINING_STATE = re.compile(r"global_step|.*_slot_(v|vr|vc|m)")
_SUBLAYERS = {"MultiHeadSelfAttention": "self", "MultiHeadCrossAttention": "cross", "FeedForward": "ffn"}
_KERNEL_ORDER = ["q_dense", "k_dense", "v_dense", "i0_dense", "i1_dense", "o_dense"]
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu_erf", "gelu_erf": "gelu_erf", "gelu_tanh": "gelu_tanh", "swish": "silu"}


def _naming(config: ModelConfig, rms_names: bool = False) -> Naming:
    naming = {"embedding": ("shared/embedding", False), "output": ("decoder/logits/kernel", True)}
    for stack in ("encoder", "decoder"):
        naming[f"{stack}.norm"] = f"{stack}/{'rms_norm' if rms_names else 'final_layer_norm'}/scale", False
        naming[f"{stack}.position_bias"] = f"{stack}/block_000/layer_000/SelfAttention/relative_attention_bias", True
    parameters = parameters_of(config)
    for name in parameters.keys() - naming.keys():
        path = "{}/block_{:03}/layer_{:03}/{}".format(*layer_path(name, config)).replace(".", "/")
        if parameters[name].role == "norm":
            path = (path.replace("layer_norm", "rms_norm") if rms_names else path) + "/scale"
        elif ".ffn." in name:
            path += "/kernel"
        naming[name] = path, False
    return {name: naming[name] for name in parameters}


def _from_layers(layers: dict[str, list[np.ndarray]]) -> Tensors:
    """From Keras layers' weights, in their order of creation, to a name-based checkpoint's names."""
    gated = len(layers.get("Encoder-Transformer-0-FeedForward", ())) == 3
    feed_forward = ["gate", "up", "down"] if gated else ["up", "down"]
    ours: Tensors = {}
    for layer, values in layers.items():
        stack = layer.partition("-")[0].lower()
        names = {
            "Embedding-Token": ["embedding"],
            "Decoder-Output-LM": ["output"],
            f"{stack.title()}-Output-Norm": [f"{stack}.norm"],
            f"{stack.title()}-Embedding-Relative-Position": [f"{stack}.position_bias"],
        }.get(layer, [])
        if found := re.fullmatch(rf"(?:En|De)coder-Transformer-(\d+)-({'|'.join(_SUBLAYERS)})(-Norm)?", layer):
            part = _SUBLAYERS[found[2]]
            kernels = feed_forward if part == "ffn" else ["query", "key", "value", "out"]
            names = [f"{stack}.{found[1]}.{part}.{weight}" for weight in (["norm"] if found[3] else kernels)]
        if len(names) != len(values):  # left under its own name, to be reported as having no place
            names = [f"{layer}/{index}" for index in range(len(values))]
        ours |= {name: value.T if name == "output" else value for name, value in zip(names, values, strict=True)}
    depth = 1 + max((int(number) for layer in layers for number in re.findall(r"Transformer-(\d+)-", layer)), default=0)
    config = ModelConfig.of_size("tiny", 1).changed(gated=gated, encoder_layers=depth, decoder_layers=depth)
    naming = _naming(config)
    return give_all(ours, {name: naming.get(name, (name, False)) for name in ours})


def _read_hdf5(path: Path) -> Tensors:
    layers: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    with h5py.File(path) as file:
        groups = file.get("model_weights", file)
        for group in groups.values():
            # Only this attribute has the kernels' order: their dense_N names sort wrongly.
            for stored in group.attrs.get("weight_names", ()):
                name = stored.decode() if isinstance(stored, bytes) else stored
                layers[name.partition("/")[0]][name] = group[name][()]
    return _from_layers({layer: list(values.values()) for layer, values in layers.items()})


def _read_tensorflow(prefix: Path) -> tuple[Tensors, bool]:
    """The weights, and whether Google's training state stood beside them."""
    from t5_finetune.machine.tensorflow import tf

    reader = tf.train.load_checkpoint(str(prefix))
    names = list(reader.get_variable_to_shape_map())
    if _OBJECT_GRAPH not in names:
        weights = [name for name in names if not _TRAINING_STATE.fullmatch(name)]
        return {name: reader.get_tensor(name) for name in weights}, any("_slot_" in name for name in names)
    from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

    layers: dict[str, list[tuple[int, np.ndarray]]] = defaultdict(list)
    for node in TrackableObjectGraph.FromString(reader.get_tensor(_OBJECT_GRAPH)).nodes:
        for variable in node.attributes:
            key = variable.checkpoint_key
            if (
                key.startswith("layer_with_weights")
                and ".OPTIMIZER_SLOT" not in key
                and variable.name == "VARIABLE_VALUE"
            ):
                place = next((i for i, kernel in enumerate(_KERNEL_ORDER) if f"/{kernel}/" in key), 0)
                layers[variable.full_name.partition("/")[0]].append((place, reader.get_tensor(key)))
    ordered = {layer: [value for _, value in sorted(values, key=itemgetter(0))] for layer, values in layers.items()}
    return _from_layers(ordered), False


def _config(stored: Tensors, path: Path) -> ModelConfig:
    """From the tensors' shapes, since config.json is often missing or belongs to another size."""

    def shape(name: str) -> tuple[int, ...]:
        if name not in stored:
            raise UserError(f"{path} is not a T5: it lacks {name}.")
        return stored[name].shape

    def depth(stack: str) -> int:
        return len({name.split("/")[1] for name in stored if name.startswith(f"{stack}/block_")})

    first = "encoder/block_000/layer_00"
    vocab_size, hidden_dim = shape("shared/embedding")
    heads, buckets = shape(f"{first}0/SelfAttention/relative_attention_bias")
    gated = f"{first}1/DenseReluDense/wi_0/kernel" in stored
    return ModelConfig(
        vocab_size=vocab_size,
        hidden_dim=hidden_dim,
        ffn_dim=shape(f"{first}1/DenseReluDense/wo/kernel")[0],
        heads=heads,
        head_dim=shape(f"{first}0/SelfAttention/q")[1] // heads,
        encoder_layers=depth("encoder"),
        decoder_layers=depth("decoder"),
        position_buckets=buckets,
        gated=gated,
        tied="decoder/logits/kernel" not in stored,
        activation="gelu_tanh" if gated else "relu",
    )


def read(path: Path, tokenizer: Tokenizer | None) -> Checkpoint:
    """`path` is an HDF5 file, or a TensorFlow checkpoint's prefix."""
    with reading(path, "bert4keras or TensorFlow weights"):
        stored, has_slots = (_read_hdf5(path), False) if path.is_file() else _read_tensorflow(path)
        config = _config(stored, path)
    tensors = take_all(stored, _naming(config, "encoder/rms_norm/scale" in stored), config, path)
    # Fine-tuned weights are often saved beside Google's, so its gin file speaks only for its own checkpoints.
    has_gin = path.name.startswith("model.ckpt-") and path.with_name("operative_config.gin").exists()
    if has_slots or (has_gin and not isinstance(tokenizer, WordPiece)):
        origin = f"Google's TensorFlow checkpoint {path.name}, so Google's function"
        return Checkpoint(config.as_function("google"), tensors, decoding=FOREIGN_DECODING, origin=origin)
    config = config.as_function("bert4keras")
    saved = read_json(path.with_name("config.json")) if path.with_name("config.json").exists() else {}
    if activation := saved.get("hidden_act"):
        name = str(activation[0] if isinstance(activation, list) else activation)
        if name not in _ACTIVATIONS:
            raise UserError(f"{path.with_name('config.json')} names the activation {name}, which is not supported.")
        config = config.changed(activation=_ACTIVATIONS[name])
    config = config.changed(cross_position_bias=bool(saved.get("cross_position_bias", True)))
    origin = f"bert4keras's weights {path.name}, so bert4keras's function"
    return Checkpoint(config, tensors, decoding=FOREIGN_DECODING, origin=origin)


def model_name(config: ModelConfig) -> str:
    """The `model` argument of bert4keras's build_transformer_model."""
    return "mt5.1.1" if config.gated else "t5.1.0"


def write(checkpoint: Checkpoint, folder: Path) -> Encode | None:
    """Returns how bert4keras will encode a text."""
    from t5_finetune.machine.tensorflow import tf

    config, tensors = checkpoint.config, checkpoint.tensors
    if config.gated:
        config, tensors = with_output_scale(checkpoint, True)
    fixed = {"position_buckets": 32, "max_distance": 128, "norm_epsilon": 1e-6, "decoder_layers": config.encoder_layers}
    for name, value in (
        fixed | {"tied": not config.gated, "scale_output": True, "bias_per_layer": False, "pad_id": 0}
    ).items():
        if getattr(config, name) != value:
            raise UserError(
                f"bert4keras cannot compute this model: it needs {name} {value}, not {getattr(config, name)}."
            )
    stored = give_all(tensors, _naming(config, rms_names=config.gated))
    with tf.device("/CPU:0"):
        names, values = list(stored), [tf.constant(value) for value in stored.values()]
        tf.raw_ops.SaveV2(
            prefix=str(folder / "model.ckpt"), tensor_names=names, shape_and_slices=[""] * len(names), tensors=values
        )
    activation = next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == config.activation)
    saved = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_dim,
        "intermediate_size": config.ffn_dim,
        "num_attention_heads": config.heads,
        "attention_head_size": config.head_dim,
        "num_hidden_layers": config.encoder_layers,
        "hidden_act": [activation, "linear"] if config.gated else activation,
        "hidden_dropout_prob": 0.1,
        "cross_position_bias": config.cross_position_bias,
    }
    (folder / "config.json").write_text(json.dumps(saved, indent=2))
    return write_for_bert4keras(checkpoint.tokenizer, folder) if checkpoint.tokenizer else None
