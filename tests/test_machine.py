import zlib

import pytest
from google.protobuf.empty_pb2 import Empty
from google.protobuf.wrappers_pb2 import BytesValue
from support import cli

from t5_finetune.jobs import selftest
from t5_finetune.machine import nvidia
from t5_finetune.machine.compile_cache import compile_cache
from t5_finetune.settings.jobs import Selftest


@pytest.mark.parametrize(
    ("entry", "parse"),
    [
        (BytesValue(value=bytes(999)).SerializeToString(), Empty.FromString),
        (zlib.compress(bytes(999)), zlib.decompress),
    ],
    ids=["tensorflow", "jax"],
)
def test_a_compiled_program_that_was_cut_is_dropped(tmp_path, monkeypatch, entry, parse):
    monkeypatch.setenv("T5_FINETUNE_CACHE", str(tmp_path))
    folder = compile_cache("framework", "1", parse)
    for name in ("whole", "cut", "emptied"):
        (folder / name).write_bytes(entry)
    assert len(list(compile_cache("framework", "1", parse).glob("[a-z]*"))) == 3
    (folder / "cut").write_bytes(entry[:-5])
    (folder / "emptied").write_bytes(b"")
    assert [path.name for path in compile_cache("framework", "1", parse).glob("[a-z]*")] == ["whole"]


def test_unlike_cards_have_no_compile_cache(monkeypatch):
    cards = [nvidia.Card(0, "A", (8, 6), 1), nvidia.Card(1, "B", (8, 9), 1)]
    monkeypatch.setattr(nvidia, "cards", lambda: cards)
    assert compile_cache("framework", "1", Empty.FromString) is None


@pytest.mark.slow
def test_selftest_passes_on_logical_cpus_and_says_that_they_are():
    report = cli("selftest", "--backend", "jax").stdout
    assert report.count("\nok ") == len(selftest.CHECKS) - 1 and "no GPU was checked" in report
    assert "\nskipped cuDNN" in report


def test_selftest_reports_a_check_that_hangs(monkeypatch):
    monkeypatch.setattr(selftest, "CHECK_SECONDS", 0.01)
    checked = selftest.selftest(Selftest(checks=["logits", "resume"]))
    assert checked.exit_code == 1
    assert [outcome[:2] for outcome in checked.outcomes] == [("logits", "FAILED"), ("resume", "FAILED")]
    assert "no answer" in str(checked)
