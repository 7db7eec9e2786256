"""Fine-tuning."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from t5_finetune.console import excerpt, say
from t5_finetune.errors import UserError
from t5_finetune.feed.encoded import EncodedPairs, Encoder, encode_files
from t5_finetune.feed.survey import SIDES, check_unknown, describe, hold_out, pooled_figures, survey
from t5_finetune.feed.updates import Ingredient, PairFeed
from t5_finetune.files import json_lines, replace_text
from t5_finetune.jobs.session import (
    Plan,
    Session,
    TrainedRun,
    demo_file,
    filled_in,
    open_session,
    result_of,
    stored_folder,
    with_stored_command,
)
from t5_finetune.jobs.tasks import RunFiles, TaskFile, joined_fingerprints, key_of, make_tasks, templates_of
from t5_finetune.runs import history, identity, validation
from t5_finetune.runs.folder import RunFolder, read_rows
from t5_finetune.runs.run import Run
from t5_finetune.runs.validation import Task, Validation
from t5_finetune.settings.base import flag
from t5_finetune.settings.data import Input, Lengths, Prompt
from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.jobs import Finetune
from t5_finetune.settings.vocabulary import NewTokens
from t5_finetune.text.tokenizers.adapt import adapt_tokenizer, commonest_missing
from t5_finetune.text.tokenizers.base import Tokenizer
from t5_finetune.weights.load import saved_settings

_DEMO = {"model": "google/flan-t5-small", "batch_size": 8, "epochs": 2, "learning_rate": 5e-4, "validate_first": True}
_EPOCHS = 3

Saved = tuple[Input, Decoding] | None
Encoded = list[tuple[TaskFile, EncodedPairs]]


def _demo(settings: Finetune) -> Finetune:
    for name in ("valid", "test", "source_column", "source_template", "target_column"):
        if getattr(settings, name):
            raise UserError(f"{flag(name)} needs --train.")
    say("No --train was given, so this is the demo: headlines for a small model-written sample of local news.")
    return filled_in(settings, _DEMO | {"train": demo_file("train.tsv"), "valid": demo_file("valid.tsv")})


def _before_and_after(folder: RunFolder) -> str:
    lines = []
    for old, new in islice(zip(read_rows(folder.first_predictions), read_rows(folder.predictions), strict=False), 4):
        lines += ["", f"Source:    {excerpt(new['source'])}", f"Reference: {new['references'][0]}"]
        lines += [f"Before:    {excerpt(old['prediction'])}", f"After:     {excerpt(new['prediction'])}"]
    return "\n".join(lines)


def _inherited(settings: Finetune, saved: Saved) -> dict[str, Any]:
    """The prefix and lengths of a model that was trained here before, which apply unless the user gives others."""
    if saved is None:
        return {}
    values = saved[0].lengths()
    defaults = Lengths().model_dump() | Decoding().model_dump()
    taken = {
        name: value
        for name, value in (values | saved[1].model_dump()).items()
        if value != defaults[name] and name not in settings.model_fields_set
    }
    if taken:
        say(f"Taken over from {settings.model}: {', '.join(f'{name} {value!r}' for name, value in taken.items())}.")
    return values


def _decoding(settings: Finetune, asked: Finetune, saved: Saved, longest_target: int) -> Decoding:
    """Unless it is given, the length limit is the model's; raised if the targets are longer than that model saw."""
    given = Decoding.given_in(asked)
    if "max_length" in given:
        return (saved[1] if saved else Decoding()).changed(given)
    limit = min(settings.max_target_length, -(-longest_target // 8) * 8)
    if saved and longest_target <= (saved[0].longest_target or 0):
        limit = saved[1].max_length
    elif saved and saved[1].max_length != Decoding().max_length:
        limit = max(limit, saved[1].max_length)
    start = saved[1] if saved else Decoding()
    return start.changed(given | {"max_length": max(limit, given.get("min_length", start.min_length))})


def _best_by(settings: Finetune, tasks: Sequence[Task]) -> str:
    figures = {task.figure for task in tasks}
    best_by = settings.best_by or (figures.copy().pop() if len(figures) == 1 else "score")
    if settings.variant == "t5-pegasus" and "rougeLsum" in {best_by, *figures}:
        raise UserError("The t5-pegasus variant has no rougeLsum. Choose another --best-by.")
    if "custom" in {best_by, *figures} and settings.scorer is None:
        raise UserError("The score named custom needs a scoring function, which only Python can give: --scorer.")
    described = [
        f"{task.name} by {task.figure}" + (" (its targets are labels)" if task.has_labels else "") for task in tasks
    ]
    if len(tasks) > 1:
        say(f"Tasks: {excerpt(', '.join(described), 600)}. best/ is chosen by the mean {best_by}.")
    else:
        say(f"best/ is chosen by {best_by}" + ("; the targets are labels." if tasks[0].has_labels else "."))
    return best_by


def _surveys(encoded: Encoded) -> list[dict[str, Any]]:
    training = [pairs for file, pairs in encoded if file.role == "train"]
    surveys = []
    for file, pairs in encoded:
        surveys.append(survey(pairs, () if file.role == "train" else training) | {"role": file.role})
        say(describe(surveys[-1]))
    return surveys


def _side(file: TaskFile, side: str) -> Iterator[str]:
    for record in file.pairs:
        yield record.source if side == "source" else record.references[0]


def _check_language(settings: Finetune, encoded: Encoded, surveys: list[dict[str, Any]]) -> None:
    for (file, pairs), figures in zip(encoded, surveys, strict=True):
        for side in SIDES if file.role == "train" else ():
            texts = _side(file, side)
            missing = partial(commonest_missing, pairs.encoder.tokenizer, texts)
            check_unknown(figures[side]["unknown"], settings.max_unknown, f"the {side}s of {file.pairs.name}", missing)


def _whole(encoded: Encoded, role: str) -> list[tuple[TaskFile, EncodedPairs, np.ndarray]]:
    return [(file, pairs, np.arange(len(pairs))) for file, pairs in encoded if file.role == role]


def _split(settings: Finetune, encoded: Encoded) -> tuple[list[Ingredient], list[Task]]:
    """What is trained on, and what is validated on."""
    training, held = _whole(encoded, "train"), _whole(encoded, "valid")
    if not held:
        rows, held_rows = hold_out([pairs for _, pairs, _ in training], settings.seed)
        held = [(file, pairs, chosen) for (file, pairs, _), chosen in zip(training, held_rows, strict=True)]
        training = [(file, pairs, chosen) for (file, pairs, _), chosen in zip(training, rows, strict=True)]
        counts = sum(map(len, held_rows)), sum(map(len, rows))
        say("No --valid was given: {:,} pairs are held out, which leaves {:,} to train on.".format(*counts))
    mix = [Ingredient(pairs, rows, file.settings.weight) for file, pairs, rows in training]
    files = [file for file, _, _ in training]
    if len(mix) > 1:
        total = sum(part.per_epoch for part in mix)
        parts = [f"{file.task} {part.per_epoch / total:.0%}" for file, part in zip(files, mix, strict=True)]
        say(f"An epoch has {total:,} pairs: {excerpt(', '.join(parts), 600)}.")
    return mix, make_tasks(held, files, settings.scorer is not None)


def _input(settings: Finetune, training: Sequence[TaskFile], longest_target: int) -> Input:
    templates = templates_of(training)
    return Input(
        **Prompt.of(settings).model_dump(),
        source_template=templates.pop("", None),
        task_templates=templates,
        max_target_length=settings.max_target_length,
        longest_target=longest_target,
    )


def _tokenizer(session: Session, settings: Finetune, training: Sequence[TaskFile]) -> Tokenizer:
    def texts() -> Iterator[str]:
        # In turns, so that a new tokenizer's sample has some of every file.
        readers = [iter(file.pairs) for file in training]
        while records := [record for reader in readers for record in islice(reader, 100)]:
            yield from (text for record in records for text in (record.source, *record.references))

    def adapt(tokenizer: Tokenizer) -> Tokenizer:
        pairs = ((settings.prefix + source, targets[0]) for file in training for source, targets, _ in file.pairs)
        return adapt_tokenizer(tokenizer, pairs, max_unknown=settings.max_unknown, **dict(NewTokens.of(settings)))

    return session.tokenizer(texts, adapt)


def _score_test(run: Run, session: Session, settings: Finetune, encoded: Encoded) -> dict[str, Any]:
    folder, best = run.folder, history.best(run.folder.lines, settings.best_by)
    held = _whole(encoded, "test")
    subject = {"step": best and best["step"], "data": " ".join(file.pairs.key for file, _, _ in held)}
    result = json.loads(folder.test.read_bytes()) if folder.test.exists() else {}
    if settings.scorer or settings.keep_column or not subject.items() <= result.items():
        tasks = make_tasks(held, [file for file, _ in encoded if file.role == "train"], settings.scorer is not None)
        found = Validation(tasks, settings.variant, settings.scorer).assess(session.best_model(), settings.batch_size)
        result = subject | found.figures
        replace_text(folder.test_predictions, json_lines(found.rows))
        replace_text(folder.test, json.dumps(result, indent=2, ensure_ascii=False))
        run.report()
    say(f"Test, with the model of step {result['step']:,}: {validation.describe(result)}")
    return result


def _run(
    session: Session, asked: Finetune, files: list[TaskFile], saved: Saved, templates: dict[str, str]
) -> TrainedRun:
    if session.checkpoint:
        saved = saved_settings(session.checkpoint)
    values = session.stored_values() or _inherited(asked, saved)
    settings = filled_in(asked, values | ({} if asked.max_steps else {"epochs": _EPOCHS}))
    _decoding(settings, asked, saved, settings.max_target_length)  # a mistake in these flags is named before the wait
    training = [file for file in files if file.role == "train"]
    tokenizer = _tokenizer(session, settings, training)
    every_pairs = encode_files([file.pairs for file in files], Encoder.of(tokenizer, settings), settings.workers)
    encoded = list(zip(files, every_pairs, strict=True))
    surveys = _surveys(encoded)
    _check_language(settings, encoded, surveys)
    mix, tasks = _split(settings, encoded)
    settings = filled_in(settings, {"best_by": _best_by(settings, tasks)})
    longest_target = max(int(part.pairs.lengths[:, 1].max()) for part in mix)
    decoding = _decoding(settings, asked, saved, longest_target)
    if session.checkpoint and saved and decoding != saved[1]:
        say("The decoding settings have changed. Earlier validations, and best/ for now, keep the old ones.")
    plan = Plan(
        PairFeed(mix, settings.batch_size, settings.seed, settings.balance_batches),
        Validation(tasks, settings.variant, settings.scorer),
        _input(settings, training, longest_target),
        decoding,
        joined_fingerprints(files, [pairs.fingerprint for pairs in every_pairs]),
        key_of(files),
        surveys,
        pooled_figures([part.pairs for part in mix]),
        templates,
        [pairs[row] for _, pairs, _ in _whole(encoded, "test") for row in pairs.lengths.argmax(axis=0)],
        np.any([part.pairs.is_used() for part in mix], axis=0),
    )
    run = session.train(settings, tokenizer, plan)
    test = _score_test(run, session, settings, encoded) if settings.test and session.is_chief else None
    return replace(result_of(run), test=test)


def finetune(settings: Finetune) -> TrainedRun:
    settings = with_stored_command(settings, "train")
    is_demo = not settings.train
    settings = _demo(settings) if is_demo else settings
    data = RunFiles(settings)
    name = "demo" if is_demo else data.name
    folder = stored_folder(settings, name, data.belong_to)
    saved: Saved = None
    if record := folder.record() if folder else None:
        templates = record.templates
    else:
        if not Path(settings.model).expanduser().exists():
            data.open({})  # a mistake in the data is named before anything is downloaded
        saved = saved_settings(settings.model)
        templates = saved[0].templates() if saved else {}
    files = data.open(templates)
    folder = folder or RunFolder(identity.new_default_folder(settings, name, key_of(files)))
    with open_session(settings, folder) as session:
        result = _run(session, settings, files, saved, templates)
    return replace(result, shown=_before_and_after(folder)) if is_demo and session.is_chief else result
