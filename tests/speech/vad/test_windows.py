import tracemalloc

import numpy as np
import pytest
from hypothesis import given, strategies as st

from shardwright.speech.vad.windows import Window, WindowCutter
from tests.speech.whisper.heard import stretch

SECOND = 16000
LOUD = np.random.default_rng(0).uniform(0.1, 0.5, 100 * SECOND).astype(np.float32)


def new_cutter(**options):
    return WindowCutter(30 * SECOND, **{"gate": True, "at_pauses": False, **options})


def windows(cutter, blocks):
    """Give `cutter` a block whenever it needs one."""
    while not cutter.exhausted:
        if not cutter.needs_audio:
            yield from filter(None, [cutter.cut()])
        elif (block := next(blocks, None)) is not None:
            cutter.append(block)
        else:
            cutter.complete = True


def in_blocks(samples, block=SECOND):
    return (samples[start : start + block] for start in range(0, len(samples), block))


def spans(samples, block=SECOND, **options):
    return [(w.start / SECOND, w.end / SECOND) for w in windows(new_cutter(**options), in_blocks(samples, block))]


@given(st.lists(st.integers(1, 40 * SECOND), min_size=1, max_size=5), st.booleans(), st.integers(5000, 600_000))
def test_every_loud_sample_is_in_exactly_one_window(lengths, at_pauses, block):
    samples = np.concatenate([LOUD[:length] * (index % 2) for index, length in enumerate(lengths)] + [LOUD[:640]])
    cutter, seen = new_cutter(at_pauses=at_pauses), np.zeros(len(samples), int)
    for window in windows(cutter, in_blocks(samples, block)):
        assert 0 < len(window.samples) <= 30 * SECOND
        assert np.array_equal(window.samples, samples[window.start : window.end])
        seen[window.start : window.end] += 1
    assert seen.max() == 1
    assert seen[samples != 0].all()
    assert cutter.length == len(samples)
    assert spans(samples, block, at_pauses=at_pauses) == spans(samples, len(samples), at_pauses=at_pauses)


def test_long_silences_are_left_out_and_short_ones_kept():
    parts = [(10, 0), (5, 1), (3, 0), (5, 1), (50, 0), (4, 1), (9, 0)]
    samples = np.concatenate([LOUD[: seconds * SECOND] * loud for seconds, loud in parts])
    assert spans(samples) == [(9.5, 23.5), (72.5, 77.5)]
    assert spans(samples, gate=False) == [(0, 30), (30, 60), (60, 86)]


def test_only_the_clips_are_read():
    assert spans(LOUD, clips=[1, 2.5, 40, 75, 95]) == [(1, 2.5), (40, 70), (70, 75), (95, 100)]
    assert spans(LOUD, clips=[200]) == []


@pytest.mark.parametrize("clips", [(), (3500,)])
def test_an_hour_is_read_in_the_memory_of_a_few_windows(clips):
    blocks = (LOUD[:SECOND].copy() for _ in range(3600))
    tracemalloc.start()
    end = max(window.end for window in windows(new_cutter(gate=False, clips=clips), blocks))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert end == 3600 * SECOND
    assert peak < 6 * 30 * SECOND * 4


def test_a_part_of_the_last_window_can_be_heard_again():
    cutter = new_cutter()
    found = windows(cutter, in_blocks(LOUD))
    next(found)
    cutter.seek = 7 * SECOND
    again = next(found)
    assert again.start == 7 * SECOND
    assert np.array_equal(again.samples, LOUD[7 * SECOND : 37 * SECOND])


@pytest.mark.parametrize(
    ("spoken", "edge"), [([(0, 10)], 6.1), ([(0, 1), (1.9, 3), (3.1, 4), (4.4, 10)], 4.2)], ids=["a dip", "a pause"]
)
def test_halves_meet_in_a_pause_or_a_dip_that_is_not_near_an_end(spoken, edge):
    samples = LOUD[: 10 * SECOND].copy()
    samples[SECOND : 2 * SECOND] = 0
    samples[round(6.05 * SECOND) : round(6.15 * SECOND)] /= 10
    first, second = Window(0, samples, tuple(stretch(*each) for each in spoken)).halves()
    assert (first.start, first.end, second.end) == (0, second.start, 10 * SECOND)
    assert first.end / SECOND == pytest.approx(edge, abs=0.05)
