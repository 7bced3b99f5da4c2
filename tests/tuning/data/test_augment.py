import numpy as np
import pytest

from shardwright import DataError
from shardwright.tuning.data.augment import Augmentation, find_noises
from tests.tuning.small import write_tone

TIMES = np.arange(16000) / 16000
SEEDS = [(0, step, 0) for step in range(20)]


def level(samples, hertz):
    return 2 * np.abs(np.fft.rfft(samples, 16000))[hertz] / 16000


def tones(*pitches):
    return sum(0.1 * np.sin(2 * np.pi * hertz * TIMES) for hertz in pitches).astype(np.float32)


def changed(augmentation, samples):
    results = [augmentation.apply(samples, 1.0, seed) for seed in SEEDS]
    assert all(np.array_equal(augmentation.apply(samples, 1.0, s), r) for s, r in zip(SEEDS, results, strict=True))
    others = [result for result in results if not np.array_equal(result, samples)]
    assert 5 <= len(others) <= 15
    return others


def test_a_telephone_keeps_only_its_band():
    for result in changed(Augmentation(["telephone"]), tones(100, 1000, 5000)):
        assert [level(result, hertz) for hertz in (100, 1000, 5000)] == pytest.approx([0, 0.1, 0], abs=1e-3)


def test_noise_is_5_to_20_decibels_below_the_clip(tmp_path):
    with pytest.raises(DataError, match="has none"):
        find_noises(tmp_path)
    write_tone(tmp_path / "hum.wav", 0.25, 2000)
    for result in changed(Augmentation(["noise"], find_noises(tmp_path)), tones(500)):
        assert 4.9 < 20 * np.log10(level(result, 500) / level(result, 2000)) < 20.1


def test_speed_changes_length_and_pitch_but_never_overfills_the_window():
    augmentation = Augmentation(["speed"])
    assert {augmentation.speed(seed, 0.97) for seed in SEEDS} == {1, 1.05, 1.1}
    faster = augmentation.apply(tones(1000), 1.1, SEEDS[0])
    assert (len(faster), level(faster, 1100)) == pytest.approx((16000 / 1.1, 0.1 / 1.1), rel=0.01)
