import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import DEMO

from t5_finetune.feed.balance import balanced
from t5_finetune.feed.encoded import Encoder, encode_files
from t5_finetune.feed.examples import lengths_of, without_start
from t5_finetune.feed.layout import lay_out
from t5_finetune.feed.planner import Planner
from t5_finetune.feed.survey import hold_out
from t5_finetune.model.config import ModelConfig
from t5_finetune.settings.data import Reading
from t5_finetune.text.reading.pairs import PairFile

CONFIG = ModelConfig.of_size("tiny", 99).changed(start_id=98)
IDS = st.lists(st.integers(1, 97), min_size=1, max_size=40).map(np.array)


@given(st.lists(st.tuples(IDS, IDS), min_size=1, max_size=12), st.integers(1, 4), st.integers(1, 3), st.integers(1, 12))
def test_every_example_is_laid_out_once_and_whole(examples, replicas, accumulate, batch_size):
    longest = lengths_of(examples).max(axis=0)
    planner = Planner(lengths_of(examples[:2]), 25 * batch_size // 12, replicas, accumulate, longest=longest)
    seen = []
    for shape, microbatches in planner.passes(lengths_of(examples)):
        assert shape in planner.shapes and len(microbatches) == replicas
        for microbatch in microbatches:
            source, target, labels = lay_out(examples, microbatch, shape, CONFIG)
            for row, number in enumerate(microbatch.numbers):
                sources, targets = (side.grid.token[row, : side.grid.lengths[row]] for side in (source, target))
                assert source.ids[sources].tolist() == examples[number][0].tolist()
                assert labels[targets].tolist() == examples[number][1].tolist()
                assert target.ids[targets].tolist() == [98, *examples[number][1][:-1]]
                rows, places = np.nonzero(source.packed.example == row)
                assert len(set(rows)) == 1
                assert (places - places[0]).tolist() == list(range(len(places)))
                assert source.ids[source.packed.token[rows, places]].tolist() == examples[number][0].tolist()
            for grid in (source.grid, target.grid, source.packed):
                real = grid.cell >= 0
                assert grid.token.ravel()[grid.cell[real]].tolist() == list(range(real.sum()))
                assert grid.lengths.sum() == (grid.token >= 0).sum() == real.sum()
            assert (labels >= 0).sum() == sum(len(examples[number][1]) for number in microbatch.numbers)
            seen += microbatch.numbers
    assert sorted(seen) == list(range(len(examples)))


def test_a_leading_start_token_is_fed_but_not_predicted():
    ((_, target),) = without_start([(np.array([5]), np.array([98, 7, 1]))], CONFIG)
    assert target.tolist() == [7, 1]


def test_planned_shapes_are_few_and_mostly_real_tokens_balanced_over_replicas():
    random = np.random.default_rng(0)
    lengths = np.stack([random.normal(140, 55, 3200).clip(9, 256), random.normal(15, 4, 3200).clip(3, 32)], 1).astype(
        int
    )
    planner = Planner(lengths, 32, 2, shapes=4)
    passes = [(update, *own) for update in lengths.reshape(-1, 32, 2) for own in planner.passes(update)]
    assert len(planner.shapes) <= 4 and len(passes) <= 105
    assert lengths[:, 0].sum() > 0.9 * sum(2 * shape.source_tokens for _, shape, _ in passes)
    assert np.median([update[a.numbers].sum() / update[b.numbers].sum() for update, _, (a, b) in passes]) < 1.02


def test_a_long_tail_of_lengths_does_not_give_each_source_a_long_row():
    lengths = np.random.default_rng(0).lognormal([4.7, 2.6], [0.7, 0.3], (3200, 2)).clip(3, [512, 32]).astype(int)
    planner = Planner(lengths, 32, 1)
    assert planner.shapes[0].packed_rows <= 14
    assert sum(len(planner.passes(update)) for update in lengths.reshape(-1, 32, 2)) <= 105


def test_held_out_sources_never_stand_in_training(tmp_path, pieces):
    (tmp_path / "a.tsv").write_text((DEMO / "train.tsv").read_text() * 3)
    files = encode_files([PairFile(tmp_path / "a.tsv", Reading())], Encoder(pieces, "", 64, 16))
    (train,), (held,) = hold_out(files, 0)
    assert len(held) == 2 and len(train) == 138 and not set(held % 48) & set(train % 48)
    assert held.tolist() == hold_out(files, 0)[1][0].tolist() != hold_out(files, 1)[1][0].tolist()


def test_balanced_updates_take_every_example_once_and_fit_one_tight_shape():
    lengths = np.random.default_rng(0).normal([141, 15], [55, 4], (2005, 2)).clip(3, [256, 32]).astype(int)
    order = balanced(lengths.sum(axis=1), 16)
    assert sorted(order) == list(range(2005)) and list(order[2000:]) == list(range(2000, 2005))
    updates = lengths[order[:2000]].reshape(-1, 16, 2)
    # The order within a stratum stays random, so that lengths do not drift through an epoch.
    assert abs(np.corrcoef(updates.sum(axis=(1, 2)), np.arange(125))[0, 1]) < 0.25
    planner, loose = Planner(lengths, 16, 1, is_balanced=True), Planner(lengths, 16, 1)
    assert planner.shapes[0].source_tokens < 1.06 * 16 * 141 < 1.15 * 16 * 141 < loose.shapes[0].source_tokens
    assert np.mean([len(planner.passes(update)) for update in updates]) < 1.04
