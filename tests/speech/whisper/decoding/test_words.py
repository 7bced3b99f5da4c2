import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from shardwright.speech.whisper.decoding.words import dtw_onsets, median_of_seven


def test_the_median_network_is_a_median():
    every_pattern = torch.tensor(list(itertools.product([0.0, 1.0], repeat=7)))  # Enough to prove a sorting network.
    expected = torch.nn.functional.pad(every_pattern, (3, 3), mode="reflect").unfold(1, 7, 1).median(2).values
    assert torch.equal(median_of_seven(every_pattern), expected)


def paths(row, column):
    if row == column == 0:
        yield [(0, 0)]
    elif min(row, column) >= 0:
        for before in ((row - 1, column), (row, column - 1), (row - 1, column - 1)):
            yield from ([*path, (row, column)] for path in paths(*before))


@given(st.integers(1, 4), st.integers(1, 6), st.integers(0, 1000))
def test_the_alignment_is_the_cheapest_of_all_paths(rows, columns, seed):
    costs = np.random.default_rng(seed).normal(size=(rows, columns))
    best = min(paths(rows - 1, columns - 1), key=lambda path: sum(costs[cell] for cell in path))
    assert dtw_onsets(costs) == [min(column for at, column in best if at == row) for row in range(rows)]


def test_word_times_follow_pauses_put_between_sentences(tiny, spoken):
    clips = [np.pad(samples, (0, 24000)) for samples, _ in spoken[1:4]]
    transcript = tiny.transcribe(np.concatenate(clips), "en", word_timestamps=True)
    words = {word.word.strip(" .,"): word for segment in transcript.segments for word in segment.words}
    starts = np.cumsum([len(clip) / 16000 for clip in clips])
    assert [words["My"].start, words["It"].start] == pytest.approx(starts[:2] + 0.1, abs=0.3)
    assert [words["window"].end, words["lake"].end] == pytest.approx(starts[:2] - 1.5, abs=0.3)
    assert words["window"].probability > 0.8
