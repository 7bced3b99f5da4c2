import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardwright.jobs.finetune.batches import clip_features, shuffled
from shardwright.jobs.finetune.settings import Settings
from shardwright.speech.manifest import read_manifest


@given(st.integers(1, 30), st.integers(1, 9), st.integers(0, 40))
def test_each_epoch_has_every_row_once_and_a_resume_goes_on_where_it_was(count, batch_size, done):
    rows, per_epoch = list(range(count)), -(-count // batch_size)
    batches = list(itertools.islice(shuffled(rows, batch_size, 7, 0), done + 2 * per_epoch))
    assert sorted(itertools.chain(*batches[per_epoch : 2 * per_epoch])) == rows
    assert list(itertools.islice(shuffled(rows, batch_size, 7, done), 2 * per_epoch)) == batches[done:]


def test_epochs_and_seeds_have_their_own_orders():
    orders = [tuple(next(shuffled(range(20), 20, seed, done))) for seed in (0, 1) for done in (0, 1)]
    assert len(set(orders)) == 4


def test_spec_augment_blanks_part_of_the_speech_and_none_of_the_padding(example_speech):
    clip, config = read_manifest(example_speech).clips[0], SimpleNamespace(num_mel_bins=80, max_source_positions=1500)
    plain, masked, other = (clip_features(clip, config, seed) for seed in (None, (0, 1), (0, 2)))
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
