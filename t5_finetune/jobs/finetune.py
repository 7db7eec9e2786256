"""The finetune command."""

import json
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from t5_finetune.console import excerpt, say
from t5_finetune.errors import UserError
from t5_finetune.feed.encoded import EncodedPairs
from t5_finetune.feed.survey import SIDES, check_unknown, describe, hold_out, survey
from t5_finetune.feed.updates import PairFeed
from t5_finetune.files import checksum, json_lines, replace_text
from t5_finetune.jobs.session import Session, demo_file, open_session
from t5_finetune.runs import history
from t5_finetune.runs.run import Run, Validation, assess
from t5_finetune.settings.data import Reading
from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.jobs import Finetune
from t5_finetune.text.reading.pairs import PairFile

_DEMO = {"model": "google/flan-t5-small", "batch_size": 8, "epochs": 2, "learning_rate": 5e-4, "validate_first": True}


def _demo(settings: Finetune) -> Finetune:
    given = Finetune.given_in(settings)
    if stray := [name for name in ("valid", "test", "source_column", "target_column") if name in given]:
        raise UserError(f"--{stray[0].replace('_', '-')} needs --train.")
    say("No --train was given, so this is the demo: headlines for a small model-written sample of local news.")
    return Finetune.parse(_DEMO | given | {"train": demo_file("train.tsv"), "valid": demo_file("valid.tsv")})


def _show_before_and_after(folder: Path) -> None:
    paths = [folder / "predictions_before.jsonl", folder / "predictions.jsonl"]
    if all(map(Path.exists, paths)):
        before, after = (map(json.loads, path.read_bytes().splitlines()) for path in paths)
        for old, new in islice(zip(before, after, strict=True), 4):
            print(f"\nSource:    {excerpt(new['source'])}\nReference: {new['references'][0]}")
            print(f"Before:    {excerpt(old['prediction'])}\nAfter:     {excerpt(new['prediction'])}")


def _validation(pairs: EncodedPairs, rows: np.ndarray, variant: str) -> Validation:
    wanted = set(rows.tolist())
    records = [record for row, record in enumerate(pairs.file) if row in wanted]
    return Validation([pairs[row] for row in rows], records, variant)


def _score_test(run: Run, session: Session, pairs: EncodedPairs, settings: Finetune) -> None:
    path, best = run.folder.path / "test.json", history.best(run.folder.lines, settings)
    subject: dict[str, Any] = {"step": best and best["step"], "data": pairs.fingerprint}
    result = json.loads(path.read_bytes()) if path.exists() else {}
    if not subject.items() <= result.items():
        model = session.best_model()
        figures, scores, rows = assess(
            model, _validation(pairs, np.arange(len(pairs)), settings.variant), settings.batch_size
        )
        result = subject | figures | ({"variant": scores.variant, "intervals": scores.intervals} if scores else {})
        replace_text(run.folder.path / "test_predictions.jsonl", json_lines(rows))
        replace_text(path, json.dumps(result, indent=2))
        run.report()
    shown = "  ".join(f"{name} {value:.2f}" for name, value in result.items() if isinstance(value, float))
    say(f"Test, with the model of step {result['step']:,}: {shown}  ({result.get('variant')})")


def finetune(settings: Finetune) -> None:
    is_demo = settings.train is None
    settings = _demo(settings) if is_demo else settings
    if settings.variant == "t5-pegasus" and settings.best_by == "rougeLsum":
        raise UserError("The t5-pegasus variant has no rougeLsum. Choose another --best-by.")
    decoding = Decoding(max_length=settings.max_target_length).changed(Decoding.given_in(settings))
    names = {"train": settings.train, "valid": settings.valid, "test": settings.test}
    files = {role: PairFile(name, Reading.of(settings)) for role, name in names.items() if name is not None}
    key = None if settings.output else [[checksum(f.path), repr(f.columns)] for r, f in files.items() if r != "test"]
    name = "demo" if is_demo else files["train"].path.name.partition(".")[0]
    with open_session(settings, name, key, lambda: chain.from_iterable((s, *t) for s, t in files["train"])) as session:
        data = {role: EncodedPairs(file, session.encoder, settings.workers) for role, file in files.items()}
        train = data["train"]
        surveys = [survey(pairs, None if role == "train" else train) for role, pairs in data.items()]
        for figures in surveys:
            say(describe(figures))
        for side in SIDES:
            check_unknown(surveys[0][side]["unknown"], settings.max_unknown, f"the training {side}s")
        valid = data.get("valid", train)
        if "valid" in data:
            rows, held = np.arange(len(train)), np.arange(len(valid))
        else:
            rows, held = hold_out(train, settings.seed)
            say(f"No --valid was given: {len(held):,} pairs are held out, which leaves {len(rows):,} to train on.")
        if "max_length" not in settings.model_fields_set:
            longest = min(settings.max_target_length, -(-int(train.lengths[:, 1].max()) // 8) * 8)
            decoding = decoding.changed({"max_length": max(longest, decoding.min_length)})
        identity = {"training data": train.fingerprint, "validation data": data.get("valid") and valid.fingerprint}
        feed = PairFeed(train, rows, settings.batch_size, settings.seed)
        run = session.train(feed, _validation(valid, held, settings.variant), decoding, identity, surveys, epochs=3)
        if "test" in data and session.is_chief:
            _score_test(run, session, data["test"], settings)
        if is_demo and session.is_chief:
            _show_before_and_after(run.folder.path)
