"""The model that users hold: a keras.Model whose `fit` runs our own step."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from t5_finetune.decoding.predictor import Predictor, padded_logits
from t5_finetune.engines import start_engine
from t5_finetune.engines.base import Engine
from t5_finetune.errors import UserError
from t5_finetune.files import new_folder, replacing_folder
from t5_finetune.model.config import ModelConfig
from t5_finetune.model.parameters import parameters_of
from t5_finetune.model.t5 import T5
from t5_finetune.settings.data import Input
from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.training import Building, Devices, Memory, Predicting, Recipe
from t5_finetune.text.tokenizers.sentence_piece import SentencePiece
from t5_finetune.text.tokenizers.word_piece import WordPiece
from t5_finetune.training.builder import place
from t5_finetune.training.fit import evaluate, fit
from t5_finetune.training.optimizers import OPTIMIZERS, Optimizer
from t5_finetune.training.trainer import Trainer
from t5_finetune.weights import native
from t5_finetune.weights.checkpoint import Checkpoint


@keras.saving.register_keras_serializable("t5_finetune")
class T5Model(keras.Model):
    def __init__(self, checkpoint: Checkpoint, engine: Engine, settings: Building, trainable: bool) -> None:
        """`builder.place` calls this, inside the engine's scope."""
        precision = settings.precision
        if precision == "auto":
            precision = "bfloat16" if trainable and engine.has_bfloat16 else "float32"
        super().__init__(name="t5", dtype="float32" if precision == "float32" else "mixed_bfloat16")
        self.engine, self.settings = engine, settings
        self.config, self.tokenizer = checkpoint.config, checkpoint.tokenizer
        self.input_settings, self.decoding = checkpoint.input, checkpoint.decoding
        for name, (shape, _, _) in parameters_of(self.config).items():
            value = checkpoint.tensors.get(name)
            initializer = "zeros" if value is None else lambda shape, dtype, value=value: ops.convert_to_tensor(value)
            self.add_weight(shape, initializer, "float32", name=name, autocast=False)
        self.built = True
        predicting = T5(self.config, settings.predicting_precision, wrap=engine.trace_once)
        self.predictor = Predictor(engine, predicting, self.named_weights)
        if trainable:
            self.compile(OPTIMIZERS[settings.optimizer](Recipe.of(settings), self.config, engine.trace_once))

    @property
    def named_weights(self) -> dict[str, Any]:
        return {variable.name: variable for variable in self.weights}

    def compile(self, optimizer: Any = None, **others: Any) -> None:
        if not isinstance(optimizer, Optimizer) or others:
            raise UserError(
                "build_model has compiled the model: give it optimizer=, learning_rate= and the like. Keras's own "
                "optimizers and losses give wrong updates on several devices."
            )
        super().compile(optimizer=optimizer, jit_compile=False)  # our step makes its own XLA programs

    def make_trainer(self) -> Trainer:
        if "_trainer" not in vars(self):
            if getattr(self, "optimizer", None) is None:
                raise UserError("load_model gives a model for prediction. To train it, open it with build_model.")
            remat, float8 = self.engine.pullback if self.settings.remat else None, self.settings.precision == "float8"
            wrap = partial(self.engine.trace_once, layer=True)
            model = T5(self.config, self.compute_dtype, self.settings.dropout, float8, wrap, remat)
            self._trainer = Trainer(self.engine, model, self.named_weights, self.optimizer, Memory.of(self.settings))
        return self._trainer

    def fit(self, x: Any, **options: Any) -> keras.callbacks.History:
        """Train on a tf.data.Dataset, a DataGenerator, or any iterable of (source_ids, target_ids).

        Takes Keras's epochs, initial_epoch, steps_per_epoch, batch_size, validation_data, validation_steps,
        callbacks and verbose.
        """
        if frozen := [variable.name for variable in self.weights if not variable.trainable]:
            raise UserError(f"Freezing weights is not supported, and {frozen[0]} is frozen.")
        self.history = fit(self, x, **options)
        return self.history

    def evaluate(
        self, x: Any, batch_size: int = 32, steps: int | None = None, return_dict: bool = False, verbose: Any = 0
    ) -> Any:
        """The mean loss over all target tokens; with `return_dict`, the token accuracy too."""
        figures = evaluate(self, x, batch_size, steps)
        return figures if return_dict else figures["loss"]

    def call(self, inputs: Sequence[Any]) -> Any:
        """`logits` on backend tensors, neither compiled nor spread over devices."""
        batch = dict(zip(("source", "target"), inputs, strict=True))
        weights = {name: ops.convert_to_tensor(variable) for name, variable in self.named_weights.items()}
        return padded_logits(T5(self.config, self.compute_dtype), weights, batch)

    def logits(self, source_ids: Any, decoder_ids: Any) -> np.ndarray:
        """Float32 [batch, length, vocabulary] for ids padded with 0. `decoder_ids` are fed as given, with no shift."""
        return self.predictor.logits(source_ids, decoder_ids)

    def generate(
        self, texts: str | Sequence[str], batch_size: int | None = None, seed: int = 0, **settings: Any
    ) -> Any:
        """A string for each text, or a list of strings if `outputs` is over 1.

        `settings` are the decoding flags, `prefix` and `max_source_length`; those saved with the model fill the rest.
        """
        if isinstance(texts, str):
            return self.generate([texts], batch_size, seed, **settings)[0]
        texts = list(texts)
        if not all(isinstance(text, str) for text in texts):
            raise UserError("generate takes a string, or a list of strings.")
        given = {name: settings.pop(name) for name in Input.model_fields if name in settings}
        input_settings, decoding = (
            Input.parse(self.input_settings.model_dump() | given),
            self.decoding.changed(settings),
        )
        tokenizer = self._without_weights().need_tokenizer()
        outputs, _ = self.predictor.generate(texts, tokenizer, input_settings, decoding, batch_size, seed)
        return outputs if decoding.outputs > 1 else [own[0] for own in outputs]

    def _without_weights(self) -> Checkpoint:
        return Checkpoint(self.config, {}, self.tokenizer, self.input_settings, self.decoding)

    def checkpoint(self) -> Checkpoint:
        return replace(self._without_weights(), tensors={name: v.numpy() for name, v in self.named_weights.items()})

    def save(self, filepath: str | Path, overwrite: bool = True, **options: Any) -> None:
        """Write a model folder, which `load_model` and --model take; or a Keras file, if the name ends in .keras."""
        path = Path(filepath)
        if path.suffix == ".keras":
            return super().save(filepath, overwrite=overwrite, **options)
        names = {entry.name for entry in path.iterdir()} if path.is_dir() else set()
        only_a_model = names <= {native.MANIFEST, native.WEIGHTS, SentencePiece.file_name, WordPiece.file_name}
        with (replacing_folder if overwrite and native.MANIFEST in names and only_a_model else new_folder)(
            path
        ) as folder:
            native.write(self.checkpoint(), folder)

    def get_config(self) -> dict[str, Any]:
        return {
            "format_version": native.FORMAT_VERSION,
            "config": self.config.model_dump(),
            "tokenizer": self.tokenizer and [self.tokenizer.file_name, base64.b64encode(self.tokenizer.data).decode()],
            "input": self.input_settings.model_dump(),
            "decoding": self.decoding.model_dump(),
            "recipe": self.optimizer.recipe.model_dump() if getattr(self, "optimizer", None) else None,
        }

    def get_compile_config(self) -> None:
        """`from_config` compiles."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "T5Model":
        native.check_version(config, Path("The Keras file"))
        tokenizer = None
        if config["tokenizer"]:
            name, data = config["tokenizer"]
            tokenizer = (WordPiece if name == WordPiece.file_name else SentencePiece)(base64.b64decode(data))
        saved = Input.parse(config["input"]), Decoding.parse(config["decoding"])
        checkpoint = Checkpoint(ModelConfig.model_validate(config["config"]), {}, tokenizer, *saved)
        return place(
            checkpoint, start_engine(Devices()), Building.parse(config["recipe"]) if config["recipe"] else Predicting()
        )
