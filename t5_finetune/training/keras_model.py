"""The model that users hold: a Keras face over the predictor and the trainer."""

import gc
import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from t5_finetune.console import say
from t5_finetune.decoding.predictor import Predictor
from t5_finetune.decoding.programs import PaddedPairs, padded_logits
from t5_finetune.engines import start_engine
from t5_finetune.engines.base import Engine, Variables
from t5_finetune.errors import UserError
from t5_finetune.feed.generator import DataGenerator
from t5_finetune.files import new_folder, replacing_folder
from t5_finetune.model.batch import Tensor
from t5_finetune.model.fused_attention import FusedAttention
from t5_finetune.model.loss import cross_entropy
from t5_finetune.model.objective import Objective
from t5_finetune.model.parameters import parameters_of
from t5_finetune.model.t5 import T5
from t5_finetune.model.tuning import parameters_to_train, with_frozen
from t5_finetune.settings.data import Input, Prompt
from t5_finetune.settings.keywords import naming_keywords
from t5_finetune.settings.training import Building, Devices, Predicting, Recipe
from t5_finetune.text.template import only_template
from t5_finetune.text.tokenizers.adapt import MAX_UNKNOWN, checked_for_fit
from t5_finetune.training.fit import Fit, evaluate
from t5_finetune.training.memory import MemoryNeeds
from t5_finetune.training.optimizers import OPTIMIZERS, Optimizer, holding
from t5_finetune.training.originals import Originals
from t5_finetune.training.trainer import Trainer
from t5_finetune.training.used_rows import UsedRows, rows_to_train, with_state_of_rows
from t5_finetune.training.user_data import UserData, as_texts, generator_of, split_off, zipped
from t5_finetune.weights import keras_file, native
from t5_finetune.weights.adapter import ready_to_train
from t5_finetune.weights.checkpoint import Checkpoint, Tensors


def _snapshot(variable: keras.Variable) -> np.ndarray:
    """Its present value, read-only. On the CPU it shares the variable's buffer, which updates then leave alone."""
    value = np.asarray(ops.convert_to_tensor(variable.value))
    value.flags.writeable = False
    return value


@keras.saving.register_keras_serializable("t5_finetune")
class T5Model(keras.Model):
    def __init__(self, checkpoint: Checkpoint, needs: MemoryNeeds) -> None:
        """`on_devices` calls this, inside the engine's scope."""
        super().__init__(name="t5", dtype="float32" if needs.dtype == "float32" else "mixed_bfloat16")
        self.engine, self.settings, self._needs = needs.engine, needs.settings, needs
        self.config, self.tokenizer = checkpoint.config, checkpoint.tokenizer
        self.input_settings, self.decoding = checkpoint.input, checkpoint.decoding
        rounded = {}
        for name, parameter in needs.parameters.items():
            value, dtype = checkpoint.tensors.get(name), parameter.stored_dtype(needs.dtype)
            if value is None:  # a Keras file's weights follow later
                value = np.zeros(parameter.shape, dtype)
            elif dtype != "float32":
                rounded[name], value = value, value.astype(dtype)
            self.add_weight(
                parameter.shape, holding(value), dtype, trainable=parameter.trainable, autocast=False, name=name
            )
        self.built = True
        self._originals = Originals()
        self._originals.keep(rounded)
        # Weights that are held only in bfloat16 also predict in it: there may be no room for a float32 copy.
        is_rounded = any(variable.dtype == "bfloat16" for variable in self.weights)
        dtype = "bfloat16" if is_rounded else self.settings.predicting_precision
        model = T5(self.config, dtype, trace_once=self.engine.trace_once, frozen=self.frozen, joins_kernels=True)
        self.predictor = Predictor(self.engine, model, self.named_weights)
        self._trainer: Trainer | None = None
        self._used_rows: UsedRows | None = None

    @classmethod
    def on_devices(
        cls,
        checkpoint: Checkpoint,
        engine: Engine,
        settings: Building | Predicting,
        optimizer_state: Tensors | None = None,
        is_used: np.ndarray | None = None,
    ) -> "T5Model":
        """A model that cannot fit is refused before anything is allocated.

        With an `optimizer_state`, even an empty one, training goes on with the checkpoint's adapter as it is.
        `is_used` says for each token whether the training data has it, if all of that data is known.
        """
        training = isinstance(settings, Building)
        if settings.precision == "float8" and not training:
            raise UserError("--precision float8 is for training. Predict in bfloat16 or float32.")
        if engine.on_gpu:
            gc.collect()  # an earlier model's variables are freed only with its compiled functions
        bfloat16 = training and engine.has_bfloat16 if settings.precision == "auto" else settings.precision != "float32"
        all_settings = Building.parse(Building.given_in(settings))
        dtype = "bfloat16" if bfloat16 else "float32"
        if training and optimizer_state is None:
            checkpoint = ready_to_train(checkpoint, all_settings)
        config = checkpoint.config
        parameters = parameters_to_train(all_settings, config) if training else parameters_of(config)
        ids = rows_to_train(is_used, config, parameters, all_settings)
        used_rows = None if ids is None else len(ids)
        needs = MemoryNeeds(engine, config, parameters, all_settings, dtype, engine.free_bytes(), used_rows)
        if training:
            needs.check_for_training(checkpoint.input.max_source_length)
        else:
            needs.check_for_prediction()
        with engine.reporting_memory():
            if training:
                engine.reserve_memory()
            with engine.scope():
                model = cls(checkpoint, needs)
            if ids is not None:
                embedding = checkpoint.tensors.get("embedding")
                rows = np.zeros((len(ids), config.hidden_dim), np.float32) if embedding is None else embedding[ids]
                model._used_rows = UsedRows(engine, model.named_weights["embedding"], ids, rows)
            if training:
                model._make_optimizer(with_state_of_rows(optimizer_state or {}, ids, config.vocab_size))
        return model

    def _make_optimizer(self, saved: Tensors) -> None:
        engine, settings = self.engine, self.settings
        with engine.scope():
            kind = OPTIMIZERS[settings.optimizer]
            optimizer = kind(Recipe.of(settings), self.config, self._needs.step_parameters, engine.trace_once)
            self.compile(optimizer)
            for name in {"iterations", "learning_rate"} & set(saved):
                optimizer.state[name].assign(saved[name])
        sizes = {name: parameter.size for name, parameter in optimizer.parameters.items()}
        optimizer.allocate(engine.state_scopes(sizes, settings), saved)

    @property
    def named_weights(self) -> Variables:
        """In the order of `parameters_of`."""
        variables = {variable.name: variable for variable in self.weights}
        return {name: variables[name] for name in self._needs.parameters}

    @property
    def frozen(self) -> frozenset[str]:
        return frozenset(name for name, v in self.named_weights.items() if not (v.trainable and self.trainable))

    def _follow_trainable(self) -> None:
        """Users may set Keras's `trainable` between two calls of `fit`. What stays trainable keeps its state."""
        parameters = with_frozen(self._needs.parameters, set(self.frozen))
        if parameters == self._needs.parameters:
            return
        for name, variable in self.named_weights.items():
            if parameters[name].trainable and variable.dtype != "float32":
                raise UserError(f"{name} was frozen by build_model, and is held in bfloat16. Build the model again.")
        saved = {name: variable.numpy() for name, variable in self.optimizer.state.items()}
        self._needs, self._trainer = replace(self._needs, parameters=parameters), None
        del self.optimizer
        gc.collect()
        with self.engine.reporting_memory():
            self._make_optimizer(saved)

    def take_weights(self, checkpoint: Checkpoint) -> None:
        """The trained weights of another checkpoint of this run. That needs no room for a second model."""
        with self.engine.reporting_memory(), self.engine.scope():
            for variable in self.trainable_weights:
                variable.assign(checkpoint.tensors[variable.name])

    def compile(self, optimizer: Any = None, **others: Any) -> None:
        if not isinstance(optimizer, Optimizer) or others:
            raise UserError(
                "build_model has compiled the model: give it optimizer=, learning_rate= and the like. Keras's own "
                "optimizers and losses give wrong updates on several devices."
            )
        super().compile(optimizer=optimizer, jit_compile=False)  # our step makes its own XLA programs

    def make_trainer(self) -> Trainer:
        if getattr(self, "optimizer", None) is None:
            raise UserError("load_model gives a model for prediction. To train it, open it with build_model.")
        self._follow_trainable()
        if self._trainer is None:
            engine, settings = self.engine, self.settings
            can_fuse = engine.on_gpu and engine.has_bfloat16 and self.compute_dtype == "bfloat16"
            can_fuse = can_fuse and settings.attention == "auto"
            model = T5(
                self.config,
                self.compute_dtype,
                settings.dropout,
                float8=settings.precision == "float8",
                trace_once=engine.trace_layer_once,
                barrier=engine.barrier,
                remat=engine.pullback if settings.remat else None,
                frozen=self.frozen,
                lora_dropout=settings.lora_dropout,
                fused=FusedAttention(engine.custom_call) if can_fuse else None,
                trains_on_cpu=not engine.on_gpu,
            )
            objective = Objective(model, partial(cross_entropy, label_smoothing=settings.label_smoothing))
            with engine.reporting_memory():
                self._trainer = Trainer(objective, self.named_weights, self.optimizer, self._needs, self._used_rows)
        return self._trainer

    def _adopt_settings_of(self, generator: DataGenerator, max_unknown: float) -> None:
        """So that generation prepares texts as training did."""
        if self.tokenizer and generator.tokenizer.fingerprint != self.tokenizer.fingerprint:
            raise UserError("The generator's tokenizer is not the model's. Give it `model.tokenizer`.")
        self.tokenizer = checked_for_fit(generator.tokenizer, generator.pairs, max_unknown)
        self.input_settings = Input(
            prefix=generator.prefix,
            max_source_length=generator.max_source_length,
            max_target_length=generator.max_target_length,
        )
        self.decoding = self.decoding.changed({"max_length": generator.max_target_length})

    @naming_keywords()
    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        batch_size: int | None = None,
        epochs: int = 1,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_data: Any = None,
        validation_split: float = 0.0,
        validation_steps: int | None = None,
        callbacks: Iterable[keras.callbacks.Callback] | None = None,
        verbose: int | str = "auto",
        max_unknown: float = MAX_UNKNOWN,
        **others: Any,
    ) -> keras.callbacks.History:
        """Train on a tf.data.Dataset, a DataGenerator, any iterable of (source_ids, target_ids), or arrays of ids."""
        if others:
            raise UserError(
                f"fit does not take {min(others)}. A DataGenerator shuffles; `help(model.fit)` has the rest."
            )
        fit = Fit(self, self.make_trainer(), self.predictor, callbacks or [])
        data, size = x if y is None else zipped(x, y), batch_size or 32
        if generator := generator_of(data):
            self._adopt_settings_of(generator, max_unknown)
        if validation_split and validation_data is None:
            data, validation_data = split_off(data, validation_split)
        validation = None if validation_data is None else UserData(validation_data, size, self.config)
        epoch_numbers = range(initial_epoch, epochs)
        return fit(
            UserData(data, size, self.config), epoch_numbers, steps_per_epoch, validation, validation_steps, verbose
        )

    @naming_keywords()
    def evaluate(
        self, x: Any, batch_size: int = 32, steps: int | None = None, return_dict: bool = False, verbose: Any = 0
    ) -> Any:
        """The mean loss over all target tokens; with `return_dict`, the token accuracy too."""
        figures = evaluate(self.predictor, UserData(x, batch_size, self.config), steps)
        return figures if return_dict else figures["loss"]

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        """`logits` on backend tensors, neither compiled nor spread over devices."""
        weights = {name: ops.convert_to_tensor(variable) for name, variable in self.named_weights.items()}
        return padded_logits(T5(self.config, self.compute_dtype), weights, PaddedPairs(*inputs))

    @naming_keywords()
    def logits(self, source_ids: Any, decoder_ids: Any) -> np.ndarray:
        """Float32 [batch, length, vocabulary] for padded ids. `decoder_ids` are fed as given, with no shift."""
        return self.predictor.logits(source_ids, decoder_ids)

    def predict(self, x: Any, batch_size: int | None = None, verbose: Any = 0) -> np.ndarray:
        """`logits` of (source_ids, decoder_ids), a batch at a time."""
        if not isinstance(x, tuple | list) or len(x) != 2 or any(isinstance(side, str) for side in x):
            raise UserError("predict takes (source_ids, decoder_ids), and gives logits. For texts, use `generate`.")
        (sources, targets), size = x, batch_size or 32
        starts = range(0, max(1, len(sources), len(targets)), size)
        return np.concatenate([self.logits(sources[at : at + size], targets[at : at + size]) for at in starts])

    @naming_keywords()
    def generate(
        self, texts: Any, batch_size: int | None = None, seed: int = 0, task: str | None = None, **settings: Any
    ) -> Any:
        """A string for each text, or a list of strings if `outputs` is over 1.

        `settings` are the decoding flags, `prefix` and `max_source_length`; those saved with the model fill the rest.
        The texts go into the model's source template; `task` says which, if it learned several.
        """
        given = {name: settings.pop(name) for name in Prompt.model_fields if name in settings}
        input_settings = Input.parse(self.input_settings.model_dump() | given)
        decoding, tokenizer = self.decoding.changed(settings), self._without_weights().need_tokenizer()
        sources = as_texts(texts)
        if template := only_template(input_settings.templates(task)):
            sources = [template.wrap(text) for text in sources]
        generated = self.predictor.generate(sources, tokenizer, input_settings, decoding, batch_size, seed)
        if generated.cut_outputs and "max_length" not in settings:
            say(
                f"{generated.cut_outputs:,} of {len(generated.outputs):,} outputs were cut at {generated.max_length:,} "
                "tokens. Raise --max-length for longer ones."
            )
        outputs = generated.outputs if decoding.outputs > 1 else [best for best, *_ in generated.outputs]
        return outputs[0] if isinstance(texts, str) else outputs

    def summary(self, print_fn: Callable[[str], object] = print, **layout: Any) -> None:
        """The architecture, and the parameters of each part. The model has no Keras layers to list."""
        counts: Counter[str] = Counter()
        for name, parameter in parameters_of(self.config).items():
            counts[name.partition(".")[0]] += parameter.size
        trainable = sum(math.prod(variable.shape) for variable in self.trainable_weights)
        rows = [
            f"{part:12}{count:>16,}"
            for part, count in [*counts.items(), ("total", counts.total()), ("trainable", trainable)]
        ]
        print_fn("\n".join([f"T5: {self.config.describe()}", *rows]))

    def _without_weights(self) -> Checkpoint:
        return Checkpoint(self.config, {}, self.tokenizer, self.input_settings, self.decoding)

    def tensors(self, names: Container[str]) -> Tensors:
        """The float32 values of these weights."""
        chosen = {name: variable for name, variable in self.named_weights.items() if name in names}
        return {name: self._originals.in_float32(name, _snapshot(variable)) for name, variable in chosen.items()}

    def checkpoint(self, trained_only: bool = False) -> Checkpoint:
        names = set(self.named_weights) - (self.frozen if trained_only else set())
        return replace(self._without_weights(), tensors=self.tensors(names))

    def optimizer_state(self) -> Tensors:
        """As `on_devices` takes it."""
        state = {name: _snapshot(variable) for name, variable in self.optimizer.state.items()}
        return state | (self._used_rows.saved_state if self._used_rows else {})

    def save_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        """Keras's own order depends on what is frozen. Ours is that of `parameters_of`, and all is float32."""
        for number, name in enumerate(self.named_weights):
            store[str(number)] = self.tensors({name})[name]

    def load_own_variables(self, store: Mapping[str, np.ndarray]) -> None:
        if len(store.keys()) != len(self.weights):
            raise UserError(f"The file has {len(store.keys())} weights, and this model has {len(self.weights)}.")
        rounded = {}
        for number, (name, variable) in enumerate(self.named_weights.items()):
            value = np.asarray(store[str(number)])
            if variable.dtype != "float32":
                rounded[name] = value
            with self.engine.scope():
                variable.assign(value.astype(variable.dtype, copy=False))
        self._originals.keep(rounded)

    def save(self, filepath: str | Path, overwrite: bool = True, **options: Any) -> None:
        """Write a model folder, which `load_model` and --model take; or a Keras file, if the name ends in .keras."""
        given = Path(filepath).expanduser()
        path = given.resolve()  # a link stays, and leads to the new model
        if given.suffix == ".keras":
            return super().save(given, overwrite=overwrite, **options)
        names = {entry.name for entry in path.iterdir()} if path.is_dir() else set()
        only_a_model = names <= native.FILE_NAMES
        writing = replacing_folder if overwrite and native.MANIFEST in names and only_a_model else new_folder
        with writing(path) as folder:
            native.write(self.checkpoint(), folder)

    def get_config(self) -> dict[str, Any]:
        frozen = [name for name, parameter in self._needs.parameters.items() if not parameter.trainable]
        recipe = self.optimizer.recipe.model_dump() if getattr(self, "optimizer", None) else None
        return keras_file.to_config(self._without_weights()) | {"recipe": recipe, "frozen": frozen}

    def get_compile_config(self) -> None:
        """`from_config` compiles."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "T5Model":
        settings = Building.parse(config["recipe"]) if config["recipe"] else Predicting()
        model = cls.on_devices(keras_file.from_config(config), start_engine(Devices()), settings, optimizer_state={})
        if config["recipe"]:
            for name in config.get("frozen", ()):
                model.named_weights[name].trainable = False
            model._follow_trainable()
        return model
