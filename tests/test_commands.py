"""The commands on their good paths, and mistakes in flags."""

import html.parser
import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from support import DEMO, ROOT, cli, placed, read_lines, saved, small_checkpoint

from t5_finetune import UserError, load_pairs, probe
from t5_finetune.cli.flags import parse
from t5_finetune.cli.main import run
from t5_finetune.jobs.catalog import JOBS
from t5_finetune.runs import history
from t5_finetune.settings.data import Input
from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.jobs import Finetune
from t5_finetune.settings.running import Running
from t5_finetune.training.measure import Measurement

MARKUP = "<script>alert('x')</script>"


def call(*arguments):
    return run([str(word) for word in arguments])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """finetune.py on Chinese, from random weights, in a folder of the user's."""
    home = tmp_path_factory.mktemp("home")
    documents = (DEMO / "corpus.txt").read_text(encoding="utf-8").splitlines()
    rows = [f"{text[:6]}，研究\t{MARKUP}{text[start : start + 40]}\n" for text in documents for start in (0, 9)]
    (home / "train.tsv").write_text("".join(rows), encoding="utf-8")
    (home / "test.tsv").write_text("".join(rows[:6]), encoding="utf-8")
    flags = "--model tiny --train train.tsv --test test.tsv --max-steps 30 --batch-size 19 --validate-every 7"
    flags += " --learning-rate 0.01 --beams 2 --max-source-length 40 --prefix 题: --gpus all --patience 9"
    arguments = [sys.executable, ROOT / "finetune.py", *flags.split()]
    first, again = (subprocess.run(arguments, cwd=home, capture_output=True, text=True) for _ in range(2))
    assert first.returncode == again.returncode == 0, first.stderr
    (folder,) = (home / "checkpoints").iterdir()
    return folder, first.stderr, again.stderr


def test_a_run_says_what_it_read_and_the_same_command_finds_it_again(trained):
    folder, first, again = trained
    for expected in ("40 pairs", "2 pairs are held out", "rows are cut at 40", "overlap: 6", "runs on the CPU"):
        assert expected in first
    assert "A step's time: compute" in first and "I0000" not in first and "WARNING" not in first
    assert "is complete" in again and "Model" not in again and again.splitlines()[-1] == first.splitlines()[-1]
    lines = read_lines(folder / "metrics.jsonl")
    losses = [line["loss"] for line in lines if "loss" in line]
    assert losses[-1] < losses[0] / 2
    assert {2, 7, 14} <= {line["step"] for line in lines if "valid_rougeL" in line}


def test_evaluate_gives_the_runs_test_score_from_the_model_and_from_predictions(trained, tmp_path, capsys):
    folder = trained[0]
    data, expected = folder.parent.parent / "test.tsv", json.loads((folder / "test.json").read_text())
    assert expected["variant"] == "character" and expected["rougeL"] > 20
    assert call("generate", "--model", folder / "best", "--input", data, "--output", tmp_path / "out.jsonl") == 0
    for source in (["--model", folder / "best"], ["--predictions", tmp_path / "out.jsonl"]):
        assert call("evaluate", *source, "--data", data, "--json") == 0
        found = json.loads(capsys.readouterr().out)
        assert all(found[name] == expected[name] for name in ("rouge1", "rougeL", "rougeLsum", "bleu", "intervals"))
    assert call("evaluate", "--predictions", tmp_path / "out.jsonl", "--data", DEMO / "valid.tsv") == 2
    assert "no prediction for this source" in capsys.readouterr().err


def test_the_report_stands_alone_and_keeps_users_text_as_text(trained):
    tags, texts = [], []

    class Page(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

        def handle_data(self, data):
            texts.append(data)

    Page().feed((trained[0] / "report.html").read_text(encoding="utf-8"))
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert [attributes["src"][:5] for tag, attributes in tags if tag == "img"] == ["data:"] * 6
    assert MARKUP in "".join(texts) and "The worst predictions" in "".join(texts)


def test_tensorboard_reads_the_logs(trained):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(trained[0] / "tensorboard")).Reload().Scalars("loss")
    lines = [line for line in read_lines(trained[0] / "metrics.jsonl") if "loss" in line]
    assert [(e.step, e.value) for e in events] == [(line["step"], pytest.approx(line["loss"])) for line in lines]


def test_generate_keeps_input_order_goes_on_after_a_stop_and_overwrites_nothing(tmp_path, pieces, capsys):
    checkpoint = replace(small_checkpoint(pieces), decoding=Decoding(max_length=5))
    model, output = saved(checkpoint, tmp_path / "model"), tmp_path / "out.jsonl"
    texts = [source[: 5 + 7 * number % 40].strip() for number, (source, _) in enumerate(load_pairs(DEMO / "train.tsv"))]
    texts[3] = ""
    (tmp_path / "in.txt").write_text("\n".join(texts) + "\n")
    arguments = ["generate", "--model", model, "--input", tmp_path / "in.txt", "--output", output, "--batch-size", 2]
    assert call(*arguments) == 0
    whole, expected = output.read_bytes(), placed(checkpoint).generate(texts)
    assert read_lines(output) == [{"source": s, "prediction": p} for s, p in zip(texts, expected, strict=True)]
    output.write_bytes(whole[: len(whole) // 2])
    assert call(*arguments) == 0 and output.read_bytes() == whole and "already has" in capsys.readouterr().err
    assert call(*arguments, "--beams", 2) == 2 and output.read_bytes() == whole
    assert call("generate", "--model", model, texts[0], texts[1]) == 0
    assert capsys.readouterr().out.splitlines() == expected[:2]
    assert cli("generate", "--model", model, input="\n".join(texts[:5])).stdout.splitlines() == expected[:5]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pieces", "words"])
def test_a_saved_model_gives_our_outputs_without_our_package(tmp_path, kind, request):
    settings = {"input": Input(prefix="茶 ", max_source_length=24), "decoding": Decoding(max_length=4, beams=2)}
    checkpoint = replace(small_checkpoint(request.getfixturevalue(kind), cross_position_bias=True), **settings)
    model, output = saved(checkpoint, tmp_path / "model"), tmp_path / "served"
    assert call("export", "--model", model, "--format", "saved-model", "--output", output, "--batch-size", 2) == 0
    texts = ["基于Web网络的研究，茶树喜欢温暖湿润的气候。" * 3, "The library opens", "蜜蜂"]
    script = f"import sys; sys.modules['t5_finetune'] = None; import serve; print(*serve.generate({texts}), sep='\\n')"
    served = subprocess.run([sys.executable, "-c", script], cwd=output, capture_output=True, text=True)
    assert served.stdout.splitlines() == placed(checkpoint).generate(texts, restore=False), served.stderr


def test_the_pretraining_demo_learns(tmp_path):
    done = subprocess.run([sys.executable, ROOT / "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "this is the demo" in done.stderr, done.stderr
    lines = [line for line in read_lines(next(tmp_path.glob("checkpoints/*/metrics.jsonl"))) if "valid_loss" in line]
    assert lines[-1]["valid_loss"] < lines[0]["valid_loss"] - 0.3 and lines[-1]["valid_token_accuracy"] > 0


def test_probe_chooses_the_fastest_that_fits_and_keeps_the_result(tmp_path, pieces, monkeypatch):
    def measure(model, settings, *workload):
        speed, peak = 10, 1e9
        if settings.remat:
            speed = 12
        elif settings.accumulate > 1:
            speed, peak = 20, 3e9  # over the limit
        elif settings.optimizer != "adamw":
            speed = 30  # but another result
        return Measurement(1, False, speed, speed, 0.0, 0, peak)

    monkeypatch.setattr("t5_finetune.jobs.probe.measure", measure)
    probe(model=saved(small_checkpoint(pieces), tmp_path), memory_limit=2, output=tmp_path / "hardware.toml")
    assert Finetune.given_in(parse("test", Finetune, ["--config", str(tmp_path / "hardware.toml")])) == {"remat": True}


@pytest.mark.slow
def test_probe_measures_each_choice_and_overwrites_nothing(tmp_path, pieces, capsys):
    model, config = saved(small_checkpoint(pieces), tmp_path / "model"), tmp_path / "hardware.toml"
    flags = ["--model", model, "--train", DEMO / "train.tsv", "--backend", "jax", "--steps", 2, "--output", config]
    assert call("probe", *flags, "--choices", "remat", "adafactor") == 0
    rows = capsys.readouterr().out.splitlines()
    assert (
        rows[1].startswith("--remat") and rows[2].startswith("--optimizer adafactor") and float(rows[1].split()[1]) > 0
    )
    assert Finetune.given_in(parse("test", Finetune, ["--config", str(config)])) == {"backend": "jax", "remat": True}
    assert call("probe", *flags) == 2


def test_a_tokenizer_that_cannot_read_the_data_stops_the_run(trained, tmp_path, capsys):
    data = trained[0].parent.parent / "train.tsv"
    (tmp_path / "zh.tsv").write_text(data.read_text(encoding="utf-8").replace(MARKUP, ""), encoding="utf-8")
    arguments = ["--model", "google/flan-t5-small", "--train", tmp_path / "zh.tsv", "--output", tmp_path / "run"]
    assert call("finetune", *arguments) == 2 and "into unknown tokens" in capsys.readouterr().err


def test_inspect_counts_and_tokenizes_only_once(tmp_path, words, capsys, monkeypatch):
    words.save(tmp_path)
    (tmp_path / "a.tsv").write_text(
        "网络\t基于网络研究\n网络\t基于网络研究\n\t无题\n茶树\t茶树☃研究网络基于\n", encoding="utf-8"
    )
    arguments = ["inspect", tmp_path / "a.tsv", "--model", tmp_path, "--max-source-length", 5, "--json"]
    assert call(*arguments, "--valid", tmp_path / "a.tsv") == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["rows"], found["duplicates"], found["valid"]["overlap"]) == (3, 1, 3)
    assert (found["source"]["cut"], found["source"]["unknown"], found["source"]["longest"]) == (1 / 3, 1 / 17, 7)
    assert "line 3" in found["notes"][0]
    with monkeypatch.context() as patch:
        patch.setattr("t5_finetune.feed.encoded._chunks", None)
        assert call(*arguments) == 0 and json.loads(capsys.readouterr().out)["source"] == found["source"]
        with pytest.raises(TypeError):  # so the file would have been read for tokenizing by that function
            call(*arguments, "--prefix", "another key")
    assert call("inspect", tmp_path / "a.tsv") == 0 and "characters: mean 7, longest 9" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("finetune --learning-rat 1", "Did you mean --learning-rate?"),
        ("finetune --batch-size 0", "--batch-size 0"),
        ("finetune --precision float16", "'bfloat16'"),
        ("finetune --gpus 0,0", "different GPU numbers"),
        ("finetune --learning-rate nan", "finite"),
        ("finetune --valid x.tsv", "--valid needs --train"),
        ("finetune --train missing.tsv", "missing.tsv does not exist"),
        ("pretrain --schedule linear", "needs --max-steps"),
        ("generate", "--model is required"),
        ("evaluate --data x", "either --model or --predictions"),
        ("finetune --lora 8", "--lora is not a flag of t5-finetune finetune.$|Did you mean --lora-"),
        ("finetune --seed 1 --seed 1 --seed 2", "--seed is given twice, as 1 and as 2"),
        ("finetune --remat --no-remat", "--remat is given twice"),
        ("fintune", "Did you mean finetune?"),
    ],
)
def test_a_mistake_gets_one_message_and_exit_code_2(arguments, message, capsys):
    assert run(arguments.split()) == 2
    assert re.search(message, capsys.readouterr().err.splitlines()[-1])


def test_help_and_flag_mistakes_load_nothing_heavy():
    script = f"""
import sys
from t5_finetune.cli.main import run
for name in {list(JOBS)}:
    assert run([*name.split(), "--wrong"]) == 2
    try:
        run([*name.split(), "--help"])
    except SystemExit as end:
        assert end.code == 0
assert not {{"numpy", "tensorflow", "keras", "jax"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_files_and_references_repeat_and_a_config_gives_each_file_its_settings(tmp_path):
    settings = parse(
        "test", Finetune, ["--train", "a", "--train", "b", "c", "--target-column", "x", "--target-column", "2"]
    )
    assert [file.path for file in settings.train] == ["a", "b", "c"] and settings.target_column == ["x", "2"]
    (tmp_path / "a.toml").write_text('[[train]]\npath = "a"\ntarget-column = 1\nweight = 0.5\n[[train]]\npath = "b"')
    first, second = parse("test", Finetune, ["--config", str(tmp_path / "a.toml")]).train
    assert (first.target_column, first.weight, second.target_column, second.weight) == (["1"], 0.5, [], 1)


def test_later_configs_win_flags_win_over_them_and_unknown_keys_are_errors(tmp_path):
    (tmp_path / "a.toml").write_text("batch-size = 3\nepochs = 4\nseed = 5\nremat = true")
    (tmp_path / "b.toml").write_text("epochs = 6\nseed = 7\ngpus = [0, 2]")
    files = ["--config", str(tmp_path / "a.toml"), "--config", str(tmp_path / "b.toml")]
    settings = parse("test", Finetune, ["--seed", "8", "--no-remat", *files])
    assert (settings.batch_size, settings.epochs, settings.seed, settings.gpus, settings.remat) == (
        3,
        6,
        8,
        "0,2",
        False,
    )
    (tmp_path / "b.toml").write_text("epoch = 6")
    with pytest.raises(UserError, match=r"b.toml: epoch is not a setting.*epochs"):
        parse("test", Finetune, files)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").rglob("*.toml")), ids=lambda path: path.name)
def test_shipped_configs_are_valid(path):
    kind = JOBS["pretrain" if "pretrain" in path.name else "finetune"][0]
    assert parse("test", kind, ["--config", str(path)]).model_fields_set


def test_best_patience_and_target_follow_any_figure():
    figures = [(0, 0.1, 99), (10, 3.0, 20), (20, 2.0, 30), (30, 1.5, 25), (40, 1.7, 24)]
    lines = [{"step": s, "valid_loss": loss, "valid_bleu": bleu, "elapsed": 6.0 * s} for s, loss, bleu in figures]
    assert [history.best(lines, name)["step"] for name in ("bleu", "loss")] == [20, 30]
    assert "early" in history.reason_to_stop(lines, Running(best_by="bleu", patience=2))
    assert history.reason_to_stop(lines, Running(best_by="loss", patience=2, target=1.4)) is None
    assert "step 30, after 0:03:00" in history.reason_to_stop(lines, Running(best_by="loss", target=1.6))
