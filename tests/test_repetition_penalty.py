import json
from dataclasses import replace

import pytest
from support import needs, placed, reference, saved, small_checkpoint

from t5_finetune import export
from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.loading import Loading
from t5_finetune.weights.load import load_checkpoint

TEXTS = ["The library opens at nine.", "Bees visit the tea trees in spring, and the farmers sell honey."]


@pytest.mark.slow
@needs("transformers")
def test_the_penalty_is_transformers_and_travels_with_an_export(tmp_path, pieces):
    checkpoint = replace(small_checkpoint(pieces, heads=2), decoding=Decoding(max_length=40, repetition_penalty=1.3))
    export(model=saved(checkpoint, tmp_path / "ours"), format="huggingface", output=tmp_path / "theirs")
    assert load_checkpoint(str(tmp_path / "theirs"), Loading()).decoding == checkpoint.decoding
    # Their random numbers are not ours, so sampling is compared where one token is left to draw.
    cases = [
        ({}, {}),
        ({"beams": 3}, {"num_beams": 3}),
        ({"sample": True, "top_p": 1e-6}, {"do_sample": True, "top_p": 1e-6}),
        ({"repetition_penalty": 0.7}, {"repetition_penalty": 0.7}),
    ]
    jobs = [{"model": str(tmp_path / "theirs"), "texts": TEXTS, "options": options} for _, options in cases]
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    reference("transformers_generate.py", tmp_path / "jobs.json", tmp_path / "results.json")
    model, sources = placed(checkpoint), [pieces.encode(text) for text in TEXTS]

    def ours(changes):
        return [own[0] for own in model.predictor.generate_ids(sources, pieces, checkpoint.decoding.changed(changes))]

    for (changes, _), result in zip(cases, json.loads((tmp_path / "results.json").read_text()), strict=True):
        assert ours(changes) == [ids[1 : [*ids, pieces.end_id].index(pieces.end_id)] for ids in result["ids"]]
    for changes, _ in cases[:2]:
        assert ours(changes) != ours(changes | {"repetition_penalty": 1.0})
