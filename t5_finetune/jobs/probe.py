"""Measures each way to fit a model in memory, or how training scales over devices."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from t5_finetune.console import say
from t5_finetune.errors import UserError
from t5_finetune.feed.encoded import Encoder, encode_files
from t5_finetune.files import replace_text
from t5_finetune.settings.base import flag
from t5_finetune.settings.data import Reading
from t5_finetune.settings.jobs import Probe
from t5_finetune.settings.training import Building
from t5_finetune.text.reading.pairs import PairFile
from t5_finetune.training.measure import Measurement, measure
from t5_finetune.weights.load import tokenizer_of

Choice = dict[str, Any]
# These leave the run's result as it is, so the fastest of them can be chosen for the user.
_EXACT: dict[str, Choice] = {
    "plain": {},
    "accumulate": {"accumulate": 4},
    "remat": {"remat": True},
    "shard": {"shard": True},
    "offload": {"offload": True},
}
_INEXACT: dict[str, Choice] = {
    "adam-mini": {"optimizer": "adam-mini"},
    "adafactor": {"optimizer": "adafactor"},
    "float8": {"precision": "float8"},
}
# Tried in turn if no single choice fits.
_COMBINED: list[Choice] = [
    {"remat": True, "accumulate": 4, "shard": True},
    {"remat": True, "accumulate": 16, "shard": True, "offload": True},
]


def _flags(choice: Choice) -> str:
    words = [flag(name) if value is True else f"{flag(name)} {value}" for name, value in choice.items()]
    return " ".join(words) or "(plain)"


class Trial(NamedTuple):
    choice: Choice
    measurement: Measurement | None  # None if it ran out of memory
    over_the_limit: bool = False

    def __str__(self) -> str:
        if not (found := self.measurement):
            return f"{_flags(self.choice):34}out of memory"
        row = f"{_flags(self.choice):34}{found.examples_per_second:11.1f}{found.tokens_per_second:10,.0f}"
        row += f"{found.transfer_share:10.0%}{found.held_bytes / 1e9:9.2f}{found.peak_bytes / 1e9:9.2f}"
        return f"{row}  over the limit" if self.over_the_limit else row


@dataclass(frozen=True)
class Probed:
    trials: list[Trial]
    conclusion: str
    fastest: Choice | None = None  # None after a measurement of scaling

    def __str__(self) -> str:
        heading = f"{'':34}{'examples/s':>11}{'tokens/s':>10}{'transfer':>10}{'held GB':>9}{'peak GB':>9}"
        return "\n".join([heading, *map(str, self.trials), self.conclusion])


def _lengths(settings: Probe) -> np.ndarray:
    tokenizer = tokenizer_of(settings.model, settings)
    if settings.train is None or tokenizer is None:
        say("With no --train and tokenizer to go by, every example has the greatest lengths.")
        return np.array([[settings.max_source_length, settings.max_target_length]])
    encoder = Encoder.of(tokenizer, settings)
    lengths = encode_files([PairFile(settings.train, Reading.of(settings))], encoder)[0].lengths
    return np.random.default_rng(0).permutation(lengths)[:50_000]


class _Trials:
    def __init__(self, settings: Probe) -> None:
        self._settings, self._lengths = settings, _lengths(settings)
        self._base = Building.given_in(settings) | {"accumulate": settings.accumulate or 1}
        self.made: list[Trial] = []
        self.fitting: list[tuple[Choice, Measurement]] = []

    def run(self, choice: Choice, batch_size: int | None = None) -> Measurement | None:
        settings, options = self._settings, Building.parse(self._base | choice)
        say(f"Trying {_flags(choice)}")
        found = measure(settings.model, options, self._lengths, batch_size or settings.batch_size, settings.steps)
        over = found is not None and found.peak_bytes > (settings.memory_limit_bytes or float("inf"))
        self.made.append(Trial(choice, found, over))
        if found and not over:
            self.fitting.append((choice, found))
        return found


def _scaling(settings: Probe, trials: _Trials) -> Probed:
    """--batch-size on each device, so that every device has the same work however many there are."""
    if not (everyone := trials.run({})):
        raise UserError("The batch does not fit. Run probe without --scaling first.")
    gpus = settings.gpus.split(",") if settings.gpus != "all" else [str(n) for n in range(everyone.replicas)]
    rates = {}
    for count in sorted({min(2**power, everyone.replicas) for power in range(7)}):
        devices = {"gpus": ",".join(gpus[:count])} if everyone.on_gpu else {"cpu_replicas": count}
        if found := trials.run(devices, count * settings.batch_size):
            rates[count] = found.examples_per_second
    speed_ups = {count: rate / rates[1] for count, rate in rates.items()} if 1 in rates else {}
    lines = [f"{n} device(s): {gain:.2f} times one, {gain / n:.0%} of perfect scaling" for n, gain in speed_ups.items()]
    return Probed(trials.made, "\n".join(lines))


def probe(settings: Probe) -> Probed:
    output = Path(settings.output)
    if not settings.scaling and output.exists() and not settings.overwrite:
        raise UserError(f"{output} already exists. Name another --output, or give --overwrite.")
    if unknown := set(settings.choices) - {*_EXACT, *_INEXACT}:
        raise UserError(f"--choices {min(unknown)}: choose from {', '.join(_EXACT | _INEXACT)}.")
    trials = _Trials(settings)
    if settings.scaling:
        return _scaling(settings, trials)
    replicas = None
    for name, choice in (_EXACT | _INEXACT).items():
        if name in (settings.choices or [name]) and not (name == "shard" and replicas == 1):
            found = trials.run(choice)
            replicas = found.replicas if found else replicas

    def exact() -> list[tuple[Choice, Measurement]]:
        return [trial for trial in trials.fitting if trial[0] not in _INEXACT.values()]

    for choice in _COMBINED:
        if not exact():
            trials.run(choice)
    if not trials.fitting:
        raise UserError("Nothing fits. Try `t5-finetune vocab prune`, or a lower --max-source-length.")
    choice, found = max(exact() or trials.fitting, key=lambda trial: trial[1].examples_per_second)
    # The flags that the trials ran under belong to the result too.
    given = settings.model_dump(
        include={"backend", "precision", "remat", "shard", "offload", "accumulate"}, exclude_unset=True
    )
    lines = [
        f"# From t5-finetune probe, for batches of {settings.batch_size} on {found.replicas} device(s):",
        f"# {found.examples_per_second:.1f} examples a second, with a peak of {found.peak_bytes / 1e9:.2f} GB.",
        *(f"{name} = {json.dumps(value)}" for name, value in (given | choice).items()),
    ]
    replace_text(output, "\n".join(lines) + "\n")
    return Probed(trials.made, f"The fastest that fits is {_flags(choice)}. Use it with --config {output}", choice)
