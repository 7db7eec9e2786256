import json
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pandas
import pytest
import sacrebleu
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge import Rouge
from rouge_score.rouge_scorer import RougeScorer
from support import DEMO, FIXTURES, read_lines, shared

from t5_finetune import UserError, load_pairs, score
from t5_finetune.text import row_scores
from t5_finetune.text.labels import are_labels, confusion
from t5_finetune.text.scores import VARIANTS, paired_bootstrap


def assert_the_originals_figures(rows):
    found = score([row["prediction"] for row in rows], [row["reference"] for row in rows], "t5-pegasus").rows
    for name in ("rouge1", "rouge2", "rougeL", "bleu"):
        np.testing.assert_allclose(np.array(found[name]) / 100, [row[name] for row in rows], atol=1e-6, rtol=0)


def test_the_originals_figures_on_our_own_texts():
    assert_the_originals_figures(json.loads((FIXTURES / "originals/text.json").read_bytes())["scored"])


def test_the_originals_figures():
    rows = read_lines(shared("reference/t5_pegasus_scores.jsonl"))
    assert len(rows) == 152
    assert_the_originals_figures(rows)


@given(st.text("abcd\n", max_size=60), st.text("abcd\n", max_size=60))
def test_rouge_equals_rouge_score_however_subsequences_tie(prediction, reference):
    by_character = SimpleNamespace(tokenize=lambda text: list(text.replace("\n", "")))
    expected = RougeScorer(["rouge1", "rouge2", "rougeL", "rougeLsum"], tokenizer=by_character).score(
        reference, prediction
    )
    found = row_scores.rouge(prediction, reference, "character")
    assert found == pytest.approx({name: figures.fmeasure for name, figures in expected.items()})


@given(st.text("abcD. ", max_size=40), st.text("abcD. ", max_size=40))
def test_the_originals_rouge_equals_its_package(prediction, reference):
    prediction, reference = f"{prediction}a", f"b{reference}"
    expected = Rouge().get_scores(" ".join(prediction).lower(), " ".join(reference).lower())[0]
    found = row_scores.original_rouge(prediction, reference)
    assert list(found.values()) == pytest.approx([expected[f"rouge-{kind}"]["f"] for kind in "12l"], abs=1e-6)


def test_english_equals_rouge_score_and_sacrebleu_with_several_references():
    pairs = load_pairs(DEMO / "train.tsv")
    predictions = [source.replace(". ", ".\n") for source, _ in pairs]
    references = [
        [title, "\n".join(text.split("\n")[::-1])[9:]] for text, (_, title) in zip(predictions, pairs, strict=True)
    ]
    found = score(predictions, references)
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL", "rougeLsum"], use_stemmer=True)
    rows = [scorer.score_multi(*pair) for pair in zip(references, predictions, strict=True)]
    expected = {name: 100 * np.mean([row[name].fmeasure for row in rows]) for name in rows[0]}
    expected["bleu"] = sacrebleu.corpus_bleu(predictions, list(zip(*references, strict=True))).score
    expected["chrf"] = sacrebleu.corpus_chrf(predictions, list(zip(*references, strict=True))).score
    assert found.variant == "english" and {name: found.values[name] for name in expected} == pytest.approx(expected)
    assert all(found.intervals[name][0] < value < found.intervals[name][1] for name, value in expected.items())


def test_chinese_is_scored_by_character_and_other_alphabets_by_word():
    found = score(["今天天气很好"], ["今天 天气不好吗"])
    assert found.variant == "character"
    assert (found.values["rouge1"], found.values["rouge2"]) == pytest.approx((100 * 10 / 13, 100 * 6 / 11))
    russian = score(["сегодня очень хорошая погода"], ["сегодня очень хорошая погода"])
    assert russian.variant == "word" and russian.values == pytest.approx(dict.fromkeys(russian.values, 100))


def test_lsum_finds_sentences_in_text_of_one_line():
    values = score(["The river rose. Rain fell."], ["Rain fell. The river rose."]).values
    assert (values["rougeL"], values["rougeLsum"]) == pytest.approx((60, 100))


TEXT = st.sampled_from(["", ".", "。", " . .", "\n", "茶" * 600]) | st.text(max_size=20)


@settings(max_examples=40)
@given(TEXT, TEXT, st.sampled_from(["auto", *VARIANTS]))
def test_no_input_makes_a_score_raise(prediction, reference, variant):
    assert all(0 <= value <= 100.001 for value in score([prediction], [reference], variant).values.values())


def test_each_row_is_scored_in_its_own_script():
    english, chinese = ["The river rose again"] * 5, ["今天天气很好"] * 5
    among_english = score([*english, "茶树开花了"], [*english, "茶树开花了"])
    assert among_english.variant == "english+character" and among_english.rows["rougeL"][-1] == 100
    assert among_english.values["bleu"] == pytest.approx(100)
    assert score([*chinese, "Prices rise in the north"], [*chinese, "Another storm is near"]).rows["rouge1"][-1] == 0
    mixed = score([*english, "iPhone 15 Pro 降价", "дождь"], [*english, "iPhone 15 Pro 发布", "дождь"]).rows["rouge1"]
    assert mixed[-2:] == pytest.approx([60, 100])


def test_composed_and_decomposed_accents_score_alike():
    assert score("un café très fort", "un cafe\u0301 tre\u0300s fort").values["rouge2"] == 100


def test_lsum_finds_sentences_in_lower_case_text():
    assert score(["the river rose. rain fell."], ["Rain fell. The river rose."]).values["rougeLsum"] == 100


@pytest.mark.parametrize("variant", ["character", "t5-pegasus"])
def test_a_row_of_10_000_characters_needs_little_memory(variant):
    text = ((DEMO / "corpus.txt").read_text(encoding="utf-8").replace("\n", "") * 4)[:10_000]
    tracemalloc.start()
    found = score([text[3000:] + text[:3000]], [text], variant)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.values["rouge1"] == 100 and peak < 50e6


def test_exact_match_and_token_f1():
    predictions = ["Positive ", "on Friday morning", "-1", "北京 大学", "ＡＢ", "c"]
    rows = score(predictions, ["positive", ["Monday", "Friday"], "1", "北京大学", "a b", "C++"]).rows
    assert rows["exact"] == [100, 0, 0, 100, 0, 0]
    assert rows["f1"][:2] == [100, 50]


def test_a_users_scoring_function_is_averaged_and_checked():
    found = score(["ab", "abcd"], ["x", ["y", "z"]], scorer=lambda text, references: len(text) * len(references))
    assert found.values["custom"] == 5 and found.intervals["custom"] == (2, 8)
    with pytest.raises(UserError, match="finite number"):
        score(["a"], ["b"], scorer=lambda text, references: None)


def test_a_lone_string_is_one_row_and_missing_references_are_named():
    assert score("a text", "a text").rows["rouge2"] == [100] == score("a text", ["other", "a text"]).rows["rouge2"]
    frame = pandas.DataFrame({"prediction": ["one two", "three"], "reference": ["one two", None]})
    assert score(frame[["prediction"]], frame["prediction"]).rows["exact"] == [100, 100]
    for references in (frame["reference"], ["one two", float("nan")]):
        with pytest.raises(UserError, match="reference of row 2 is missing"):
            score(frame["prediction"], references)


def test_labels_are_recognized_and_their_confusion_counted():
    assert are_labels(["good", "bad", "Good"] * 3) and not are_labels(
        [title for _, title in load_pairs(DEMO / "train.tsv")]
    )
    found = confusion(["Good", "bad", "good", "fine"], [["good"], ["good"], ["good"], ["bad"]])
    assert found == (["good", "bad", "(other)"], [[2, 1, 0], [0, 0, 1], [0, 0, 0]])


def test_the_paired_bootstrap_finds_a_small_steady_gain_that_separate_intervals_hide():
    references = [["yes"]] * 200
    first, second = ["yes"] * 100 + ["no"] * 100, ["yes"] * 112 + ["no"] * 88
    assert score(first, references).intervals["exact"][1] > score(second, references).intervals["exact"][0]
    _, better, shuffled = (
        found["exact"] for found in paired_bootstrap([first, second, second[::-1]], references, "auto")
    )
    assert better[0] == 56 and better[1].value == 6 and better[1].low > 0 and better[1].p_value < 0.01
    assert shuffled[1].value == 6 and shuffled[1].low < 0 and shuffled[1].p_value > 0.2
