"""A stored run is found and resumed whatever has changed around it: the release, its settings, the base model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import FIXTURES, read_lines

from t5_finetune import DataGenerator, UserError, compare, finetune, generate, load_model, load_pairs, pretrain
from t5_finetune.jobs import finetune as job
from t5_finetune.runs import identity
from t5_finetune.runs.folder import RunFolder
from t5_finetune.runs.record import RunRecord
from t5_finetune.settings.base import option
from t5_finetune.settings.config import layered
from t5_finetune.settings.jobs import Finetune

FINETUNED, PRETRAINED = "start-news-965c7cfe", "start-corpus-0489d0b6"


class LaterFinetune(Finetune):
    """The settings of a later release: one is new, and two have new defaults."""

    new_setting: int = option(7, "a setting that no stored run knows")
    learning_rate: float = option(0.5, "a new default")
    seed: int = option(99, "a new default")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """What the first release wrote: run/ under that name, and two runs in their default folders.

    Attention's dropout has other masks now, so the expected losses are what format 2's release gave without it.
    """
    monkeypatch.setattr("t5_finetune.model.t5.T5._dropped_values", lambda model, values, seeds, site: values)
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1", tmp_path / "stored"))
    Path("default-folders").rename("checkpoints")


def losses(run):
    return [(line["step"], line["loss"]) for line in read_lines(run.folder / "metrics.jsonl") if "loss" in line]


def assert_went_on_as_it_would_have(run, name):
    assert run.folder == Path("checkpoints", name) and len(list(Path("checkpoints").iterdir())) == 2
    expected = json.loads(Path("default-folders-losses.json").read_text())[name]
    np.testing.assert_allclose(losses(run), expected, rtol=1e-5)


def test_format_1_is_found_in_its_default_folder_by_a_release_with_new_settings_and_defaults():
    shutil.rmtree("start")
    run = job.finetune(layered(LaterFinetune, "default-folder.toml", {"max_steps": 4}))
    assert_went_on_as_it_would_have(run, FINETUNED)
    record = RunRecord.read(run.folder)
    assert record.format_version == 2 and (record.settings["new_setting"], record.settings["seed"]) == (7, 0)
    assert "valid_token_accuracy" in run.metrics[1]
    assert finetune(config="default-folder.toml", max_steps=4).folder == run.folder


@pytest.mark.slow
def test_format_1_resumes_in_a_named_folder_and_its_model_opens():
    model = load_model("run/best")
    loss = model.evaluate(DataGenerator(load_pairs("pairs.tsv"), model.tokenizer, 32, 16))
    assert loss == pytest.approx(read_lines("run/metrics.jsonl")[-1]["valid_loss"], rel=1e-5)
    run = job.finetune(layered(LaterFinetune, "run.toml", {"max_steps": 4}))
    np.testing.assert_allclose(losses(run), json.loads(Path("losses.json").read_text()), rtol=1e-5)


@pytest.mark.slow
def test_format_2_resumes_with_state_for_the_used_rows_alone():
    shutil.copytree(FIXTURES / "format-2/run", "run-2")
    assert load_model("run-2/best").config.vocab_size == 62
    run = finetune(config="run.toml", output="run-2", max_steps=4)
    np.testing.assert_allclose(losses(run), json.loads((FIXTURES / "format-2/losses.json").read_text()), rtol=1e-5)
    state = RunFolder(run.folder).optimizer_state()
    assert len(state["embedding.mean"]) == len(state["embedding.ids"]) < 62


@pytest.mark.slow
def test_format_1_pretraining_is_found_in_its_default_folder():
    assert_went_on_as_it_would_have(pretrain(config="pretrain.toml", max_steps=4), PRETRAINED)


def test_generate_goes_on_with_what_format_1_half_wrote(capsys):
    whole = Path("generated.jsonl").read_bytes()
    Path("generated.jsonl").write_bytes(whole[: len(whole) // 2])
    generate(model="run/best", input="texts.txt", output="generated.jsonl")
    assert "already has" in capsys.readouterr().err and Path("generated.jsonl").read_bytes() == whole


@pytest.mark.parametrize(
    ("given", "difference"),
    [
        ({"beams": 3, "epochs": 9, "cpu_replicas": 2, "seed": 0, "new_setting": 7, "add_characters": False}, None),
        ({"model": "gone"}, None),
        ({"new_setting": 8}, "new_setting was 7 and is now 8"),
        ({"add_characters": True}, "add_characters was False and is now True"),
        ({"learning_rate": 0.5}, "learning_rate was 0.0003 and is now 0.5"),
        ({"model": "google/mt5-small"}, "model was 'other files' and is now 'google/mt5-small'"),
        ({"model": "run/best"}, "model was 'other files' and is now 'run/best'"),
    ],
)
def test_what_makes_another_run(given, difference):
    found = identity.differences(RunRecord.read(Path("run")), layered(LaterFinetune, "run.toml", given))
    assert found == ([difference] if difference else [])


def test_a_flag_that_is_left_out_is_not_silently_kept():
    with pytest.raises(UserError, match="batch_size was 4 and is now 32"):
        finetune(model="start", train="pairs.tsv", valid="pairs.tsv", output="run", max_source_length=32)


def test_other_data_or_another_recipe_leads_to_another_default_folder():
    def found(**given):
        settings = layered(Finetune, "default-folder.toml", given)
        return identity.find_default_folder(settings, "news", job.RunFiles(settings).belong_to)

    assert found() == found(beams=5, source_column="article") == Path("checkpoints", FINETUNED)
    assert found(seed=1) is found(source_column="headline") is None
    names = {
        identity.new_default_folder(layered(kind, "default-folder.toml", {}), "news", "")
        for kind in (Finetune, LaterFinetune)
    }
    assert len(names) == 1


def test_format_1_runs_can_be_compared():
    found = compare("run", Path("checkpoints", FINETUNED))
    assert found.settings["prefix"] == ["", "title: "] and found.best["best step"] == [1, 1]


def test_a_record_from_a_later_release_is_refused():
    Path("run/run.json").write_text('{"format_version": 3, "origins": {}}')
    with pytest.raises(UserError, match="Upgrade t5-finetune"):
        finetune(config="run.toml")
