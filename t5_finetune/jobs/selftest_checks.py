"""The checks of `selftest`, as a program: it takes the settings and the checks' names, and prints a line for each."""

import json
import os
import sys
import tempfile
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from t5_finetune.engines import start_engine
from t5_finetune.engines.base import OutOfMemory
from t5_finetune.errors import UserError
from t5_finetune.feed.examples import Example, lengths_of, padded
from t5_finetune.feed.layout import empty_batch
from t5_finetune.feed.planner import Planner, Workload
from t5_finetune.feed.updates import Update
from t5_finetune.files import json_lines
from t5_finetune.jobs.catalog import JOBS
from t5_finetune.machine.hardware import has_gpu
from t5_finetune.model.config import ModelConfig
from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.jobs import Finetune, Selftest
from t5_finetune.settings.training import Building, Devices, Predicting
from t5_finetune.text.tokenizers.sentence_piece import SentencePiece
from t5_finetune.training.builder import place
from t5_finetune.weights import native
from t5_finetune.weights.checkpoint import Checkpoint, random_tensors

if TYPE_CHECKING:
    from t5_finetune.training.keras_model import T5Model

_BATCH_SIZE = 16
_UPDATES = 40
_LONG_SOURCE = 4096
_BYTES_OF_A_LONG_SOURCE = 2**28  # less than a pass over one takes, whatever the compiler does
_CPU: dict[str, Any] = {"gpus": "none"}


class Skipped(Exception):
    pass


def _greatest_ratio(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.max(np.abs(found / expected - 1)))


def _within(difference: float, limit: float, what: str) -> tuple[bool, str]:
    return difference <= limit, f"{what} differ by {difference:.1e} (limit {limit:.0e})"


class Checks:
    """Each public method gives whether its check passed, and the figure that decided it."""

    def __init__(self, settings: Selftest) -> None:
        self._all = settings.model_dump(include={"gpus", "cpu_replicas", "backend"}, exclude_none=True)
        if settings.gpus == "none" or (settings.gpus == "all" and not has_gpu()):
            self._all = {"cpu_replicas": 2} | self._all
        engine = start_engine(Devices.parse(self._all))
        self._engine, self._one = engine, _CPU
        self.devices = f"Checked with {engine.name} on {', '.join(engine.devices)}."
        if engine.on_gpu:
            self._one = {"gpus": "0" if settings.gpus == "all" else settings.gpus.partition(",")[0]}
        else:
            self.devices += " These are logical CPUs: no GPU was checked."
        # The task is to repeat a sentence's first words.
        random = np.random.default_rng(0)
        words = ["".join(random.choice(list("abcdefghijkl"), 4)) for _ in range(60)]
        sentences = [random.choice(words, random.integers(4, 16)).tolist() for _ in range(_BATCH_SIZE * _UPDATES)]
        self._pairs = [(" ".join(sentence), " ".join(sentence[:3])) for sentence in sentences]
        self._tokenizer = tokenizer = SentencePiece.train([source for source, _ in self._pairs], 200)
        self._examples: list[Example] = [
            (np.array(tokenizer.encode(source)), np.array(tokenizer.encode(target))) for source, target in self._pairs
        ]
        sizes = {
            "hidden_dim": 128,
            "ffn_dim": 256,
            "heads": 4,
            "head_dim": 64,
            "encoder_layers": 1,
            "decoder_layers": 1,
        }
        config = ModelConfig.of_size("tiny", tokenizer.vocab_size).changed(**sizes)
        self._checkpoint = Checkpoint(config, random_tensors(config, 0), tokenizer)

    def _model(self, kind: type[Building | Predicting], **values: Any) -> "T5Model":
        settings = kind.parse({"precision": "float32"} | values)
        return place(self._checkpoint, start_engine(settings), settings)

    @staticmethod
    def _train(model: "T5Model", examples: list[Example], batch_size: int) -> np.ndarray:
        """[updates, 2]: the loss and the gradient's norm."""
        trainer = model.make_trainer()
        updates = [Update(examples[start : start + batch_size]) for start in range(0, len(examples), batch_size)]
        trainer.plan(Workload(lengths_of(examples), batch_size, len(updates)))
        metrics = [result.metrics for result in trainer.run(updates, 0, len(updates))]
        return np.array([[one.totals.loss / one.totals.tokens, one.gradient_norm] for one in metrics])

    def _curve(self, **values: Any) -> np.ndarray:
        return self._train(self._model(Building, learning_rate=2e-3, **values), self._examples, _BATCH_SIZE)

    @cached_property
    def _curve_on_one(self) -> np.ndarray:
        return self._curve(**self._one)

    @cached_property
    def _predictors(self) -> list["T5Model"]:
        return [self._model(Predicting, **devices) for devices in (self._all, _CPU)]

    def logits(self) -> tuple[bool, str]:
        sources, targets = (padded(side) for side in zip(*self._examples[:_BATCH_SIZE], strict=True))
        found, expected = (model.logits(sources, targets) for model in self._predictors)
        return _within(float(np.abs(found - expected).max()), 2e-4, "they")

    def generation(self) -> tuple[bool, str]:
        sources, same = [source.tolist() for source, _ in self._examples[:_BATCH_SIZE]], 0
        for beams in (1, 4):
            decoding = Decoding(beams=beams, max_length=8)
            found, expected = (m.predictor.generate_ids(sources, self._tokenizer, decoding) for m in self._predictors)
            same += sum(ours == theirs for ours, theirs in zip(found, expected, strict=True))
        return same == 2 * len(sources), f"{same} of {2 * len(sources)} outputs are the same, greedy and with 4 beams"

    def attention(self) -> tuple[bool, str]:
        if not (self._engine.on_gpu and self._engine.has_bfloat16):
            raise Skipped("it needs a GPU with bfloat16")
        from t5_finetune.training.attention_check import fused_attention_fault

        fault = fused_attention_fault(self._engine, self._checkpoint.config, 256, 32)
        return fault is None, f"{fault}; runs will use plain attention" if fault else "outputs and gradients agree"

    def precision(self) -> tuple[bool, str]:
        if self._engine.on_gpu and not self._engine.has_bfloat16:
            raise Skipped("these cards have no bfloat16, and train in float32")
        losses, expected = self._curve(**self._one, precision="bfloat16")[:, 0], self._curve_on_one[:, 0]
        close, detail = _within(_greatest_ratio(losses, expected), 5e-2, f"over {_UPDATES} updates they")
        return close and losses[-1] < 0.9 * losses[
            0
        ], f"{detail}; the loss went from {losses[0]:.2f} to {losses[-1]:.2f}"

    def replicas(self) -> tuple[bool, str]:
        if len(self._engine.devices) == 1:
            raise Skipped("there is only one")
        found, expected = self._curve(**self._all)[:8], self._curve_on_one[:8]
        close, detail = _within(_greatest_ratio(found, expected), 1e-3, "losses and gradient norms")
        return close and found[-1, 0] < found[0, 0], detail

    def resume(self) -> tuple[bool, str]:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            (folder / "model").mkdir()
            native.write(self._checkpoint, folder / "model")
            rows = [{"source": source, "target": target} for source, target in self._pairs[: 7 * _BATCH_SIZE]]
            (folder / "pairs.jsonl").write_text(json_lines(rows))
            job = self._all | {"model": folder / "model", "train": folder / "pairs.jsonl", "precision": "float32"}
            job |= {"batch_size": _BATCH_SIZE, "learning_rate": 2e-3, "log_every": 1}
            for name, steps in (("unbroken", 6), ("stopped", 3), ("stopped", 6)):
                JOBS["finetune"].run(Finetune.parse(job | {"output": folder / name, "max_steps": steps}))
            logs = ((folder / name / "metrics.jsonl").read_text().splitlines() for name in ("stopped", "unbroken"))
            found, expected = (
                np.array([line["loss"] for line in map(json.loads, log) if "loss" in line]) for log in logs
            )
        close, detail = _within(_greatest_ratio(found, expected), 1e-3, "its losses and an unbroken run's")
        return close and found[-1] < found[0], detail

    def memory(self) -> tuple[bool, str]:
        """On GPUs the batch really is too large. The CPU cannot survive that, so there a limit stands in."""
        engine, replicas = self._engine, len(self._engine.devices)
        if engine.on_gpu:
            rows = max(engine.free_bytes()) // _BYTES_OF_A_LONG_SOURCE + 1
            examples = [(np.resize(source, _LONG_SOURCE), target) for source, target in self._examples]
            examples = [examples[number % len(examples)] for number in range(rows * replicas)]
            model, reference = self._model(Building, **self._all), {"accumulate": rows}
            (shape,) = Planner(lengths_of(examples), len(examples), replicas).shapes
            try:
                model.make_trainer().stepper.check_memory([empty_batch(shape, model.config)])
                return False, f"{rows} sources of {_LONG_SOURCE} tokens were taken to fit"
            except OutOfMemory:
                pass
        else:
            examples = self._examples[:_BATCH_SIZE]
            model, reference = self._model(Building, **self._all, memory_limit=0.001), {"accumulate": 1}
        found, passes = self._train(model, 2 * examples, len(examples)), model.make_trainer().planner.accumulate
        del model
        expected = self._train(self._model(Building, **self._all, **reference), 2 * examples, len(examples))
        close, detail = _within(_greatest_ratio(found, expected), 1e-3, "its losses and another division's")
        return close and passes > 1 and found[1, 0] < found[0, 0], f"it took {passes} passes; {detail}"


def main() -> None:
    # Only our answers may reach the parent, whatever the libraries print.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    def answer(**message: str) -> None:
        print(json.dumps(message), file=answers)

    try:
        checks = Checks(Selftest.model_validate_json(sys.argv[1]))
    except UserError as error:
        return answer(refused=str(error))
    answer(devices=checks.devices)
    for name in sys.argv[2:]:
        try:
            passed, detail = getattr(checks, name)()
        except Skipped as reason:
            answer(verdict="skipped", detail=str(reason))
        except Exception as error:  # whatever a device raises is this check's result
            answer(verdict="FAILED", detail=f"{type(error).__name__}: {' '.join(str(error).split())[-400:]}")
        else:
            answer(verdict="ok" if passed else "FAILED", detail=detail)


if __name__ == "__main__":
    main()
