import collections
import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, strategies as st

from shardwright.speech.audio import load_audio
from shardwright.tuning.data.augment import Augmentation
from shardwright.tuning.run.batches import RowOrder
from shardwright.tuning.settings import Settings
from shardwright.tuning.tasks.frontend import AudioFrontend
from shardwright.tuning.tasks.task import SampleSeed


@given(st.integers(1, 30), st.integers(1, 9))
def test_each_epoch_has_every_row_of_every_set_once(count, batch_size):
    rows, per_epoch = list(range(count)), -(-count // batch_size)
    order = RowOrder([rows[:3], rows[3:]], (), batch_size, 7)
    assert sorted(itertools.chain(*map(order.rows, range(per_epoch + 1, 2 * per_epoch + 1)))) == rows


def test_epochs_and_seeds_have_their_own_orders():
    orders = [tuple(RowOrder([range(20)], (), 20, seed).rows(step)) for seed in (0, 1) for step in (1, 2)]
    assert len(set(orders)) == 4


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=4), st.integers(1, 9), st.integers(1, 40))
def test_weights_give_each_set_its_share_and_its_rows_equal_turns(weights, batch_size, steps):
    sets = [[(number, row) for row in range(3 + 5 * number)] for number in range(len(weights))]
    batches = list(map(RowOrder(sets, weights, batch_size, 0).rows, range(1, steps + 1)))
    assert {len(batch) for batch in batches} == {batch_size}
    assert RowOrder(sets, weights, batch_size, 0).rows(steps) == batches[-1]
    seen = collections.Counter(itertools.chain(*batches))
    for rows, weight in zip(sets, weights, strict=True):
        turns = [seen[row] for row in rows]
        assert sum(turns) == pytest.approx(steps * batch_size * weight / sum(weights), abs=len(weights) / 2)
        assert max(turns) - min(turns) <= 1


def test_with_weights_an_epoch_is_one_pass_over_the_first_set():
    assert RowOrder([range(90), range(100_000)], [9, 1], 10, 0).steps_per_epoch == 10


def test_spec_augment_blanks_part_of_the_speech_and_none_of_the_padding(example_speech):
    sound = AudioFrontend(SimpleNamespace(num_mel_bins=80, max_source_positions=1500), None, Augmentation(), masks=True)
    samples = load_audio(example_speech / "clip-1.flac")
    plain, masked, other = (sound.features(samples, seed) for seed in (None, SampleSeed(0, 1, 0), SampleSeed(0, 2, 0)))
    blanked = masked != plain
    assert 0 < blanked[:, :370].float().mean() < 0.7
    assert not masked[blanked].any()
    assert not blanked[:, 371:].any()
    assert not torch.equal(masked, other)


@pytest.mark.parametrize(
    ("decay", "rates"), [("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464]), ("none", [1] * 4)]
)
def test_the_rate_warms_up_and_decays(flags, decay, rates):
    settings = Settings(**flags | {"learning_rate": None, "warmup_steps": 2, "decay": decay})
    assert [settings.rate_at(step, 6, 1.0) for step in range(1, 7)] == pytest.approx([0.5, 1, *rates], abs=1e-4)
