import numpy as np
import pytest
import sacrebleu
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from support import DEMO, read_lines, shared

from t5_finetune import load_pairs, score
from t5_finetune.text.scores import VARIANTS


def test_the_originals_figures():
    rows = read_lines(shared("reference/t5_pegasus_scores.jsonl"))
    found = score([row["prediction"] for row in rows], [row["reference"] for row in rows], "t5-pegasus").rows
    assert len(rows) == 152
    for name in ("rouge1", "rouge2", "rougeL", "bleu"):
        np.testing.assert_allclose(np.array(found[name]) / 100, [row[name] for row in rows], atol=1e-6, rtol=0)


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
