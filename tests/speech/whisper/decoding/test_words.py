import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from shardwright.speech.whisper.decoding import letters
from shardwright.speech.whisper.decoding.dtw import dtw_onsets
from shardwright.speech.whisper.decoding.words import median_of_seven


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


def test_letters_that_overflow_the_decoder_are_timed_in_several_passes(tiny, spoken, monkeypatch):
    samples = np.concatenate([samples for samples, _ in spoken[1:4]])
    whole = tiny.transcribe(samples, "en", word_timestamps=True)
    passes = []
    read = letters._read

    def cramped(prompt, tokens, spellings, forced_pass, context):
        shape = SimpleNamespace(text_positions=len(prompt) + sum(map(len, tokens)) + 20)
        small = SimpleNamespace(runtime=SimpleNamespace(shape=shape), heads=context.heads)
        passes.extend(read(prompt, tokens, spellings, forced_pass, small))
        return passes

    monkeypatch.setattr(letters, "_read", cramped)
    parts = tiny.transcribe(samples, "en", word_timestamps=True)
    assert len(passes) > 2
    ends = [[word.end for segment in each.segments for word in segment.words] for each in (whole, parts)]
    assert np.abs(np.subtract(*ends)).mean() < 0.05
