import itertools
import time
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright import AudioError
from shardwright.speech.windows import ReadAhead, Tape

SECOND = 16000
LOUD = np.random.default_rng(0).uniform(0.1, 0.5, 100 * SECOND).astype(np.float32)


def tape(samples, block=SECOND, **options):
    blocks = (samples[start : start + block] for start in range(0, len(samples), block))
    return Tape(blocks, 30 * SECOND, **{"gate": True, "at_pauses": False, **options})


def spans(tape):
    return [(window.start / SECOND, window.end / SECOND) for window in tape.pieces()]


@given(st.lists(st.integers(1, 40 * SECOND), min_size=1, max_size=5), st.booleans(), st.integers(5000, 600_000))
def test_every_loud_sample_is_in_exactly_one_window(lengths, at_pauses, block):
    samples = np.concatenate([LOUD[:length] * (index % 2) for index, length in enumerate(lengths)] + [LOUD[:640]])
    source, seen = tape(samples, block, at_pauses=at_pauses), np.zeros(len(samples), int)
    for window in source.pieces():
        assert 0 < len(window.samples) <= 30 * SECOND
        assert np.array_equal(window.samples, samples[window.start : window.end])
        seen[window.start : window.end] += 1
    assert seen.max() == 1 and seen[samples != 0].all()
    assert source.length == len(samples)


def test_long_silences_are_left_out_and_short_ones_kept():
    parts = [(10, 0), (5, 1), (3, 0), (5, 1), (50, 0), (4, 1), (9, 0)]
    samples = np.concatenate([LOUD[: seconds * SECOND] * loud for seconds, loud in parts])
    assert spans(tape(samples)) == [(9.5, 23.5), (72.5, 77.5)]
    assert spans(tape(samples, gate=False)) == [(0, 30), (30, 60), (60, 86)]


def test_only_the_clips_are_read():
    assert spans(tape(LOUD, clips=[1, 2.5, 40, 75, 95])) == [(1, 2.5), (40, 70), (70, 75), (95, 100)]
    assert spans(tape(LOUD, clips=[200])) == []


@pytest.mark.parametrize("clips", [(), (3500,)])
def test_an_hour_is_read_in_the_memory_of_a_few_windows(clips):
    blocks = (LOUD[:SECOND].copy() for _ in range(3600))
    tracemalloc.start()
    end = max(window.end for window in Tape(blocks, 30 * SECOND, gate=False, at_pauses=False, clips=clips).pieces())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert end == 3600 * SECOND and peak < 6 * 30 * SECOND * 4


def test_reading_ahead_is_bounded_and_stops_when_closed():
    made = []

    def items():
        try:
            for item in itertools.count():
                made.append(item)
                yield item
        finally:
            made.append("closed")

    reader = ReadAhead(items(), 3)
    assert next(reader) == 0
    while len(made) < 5:
        time.sleep(0.001)
    reader.close()
    assert made == [0, 1, 2, 3, 4, "closed"] and list(reader) == []


def test_an_error_comes_after_what_was_read_before_it():
    def items():
        yield 1
        raise AudioError("damaged")

    reader = ReadAhead(items(), 3)
    assert next(reader) == 1
    with pytest.raises(AudioError):
        next(reader)
