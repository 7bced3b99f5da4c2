import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from shardwright.speech.whisper.decoding import letters
from shardwright.speech.whisper.decoding.dtw import dtw_onsets
from shardwright.speech.whisper.decoding.search import Search
from shardwright.speech.whisper.decoding.state import TEXT
from shardwright.speech.whisper.decoding.viterbi import best_spans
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


@given(st.lists(st.integers(1, 2), min_size=1, max_size=2), st.integers(4, 7), st.integers(0, 1000))
def test_words_take_the_best_of_all_paths_through_letters_and_gaps(lengths, frames, seed):
    random = np.random.default_rng(seed)
    scores = random.normal(size=(sum(lengths), frames))
    gaps = random.normal(size=(len(lengths) + 1, frames))
    words = [word for index, length in enumerate(lengths) for word in [None] + [index] * length] + [None]
    rows = {True: iter(gaps), False: iter(scores)}
    table = np.array([next(rows[word is None]) for word in words])
    every_path = itertools.combinations_with_replacement(range(len(words)), frames)
    whole = [path for path in every_path if all(row in path for row, word in enumerate(words) if word is not None)]
    best = max(whole, key=lambda path: table[path, range(frames)].sum())
    owned = [[frame for frame, row in enumerate(best) if words[row] == index] for index in range(len(lengths))]
    assert best_spans(scores, gaps, lengths) == [(own[0], own[-1] + 1) for own in owned]


def test_more_letters_than_frames_share_them():
    assert best_spans(np.ones((6, 2)), np.zeros((3, 2)), [3, 3]) == [(0, 1), (1, 2)]


def test_a_word_keeps_off_an_unwritten_sound_before_it(tiny, spoken):
    first, second = spoken[1][0], spoken[2][0]
    time = np.arange(9600) / 16000
    hum = 0.05 * sum(np.sin(2 * np.pi * 120 * partial * time) / partial for partial in range(1, 8))
    lead = np.concatenate([first, np.zeros(4800), hum, np.zeros(1600)])
    transcript = tiny.transcribe(np.concatenate([lead, second]).astype(np.float32), "en", word_timestamps=True)
    words = {word.word.strip(" .,"): word for segment in transcript.segments for word in segment.words}
    alone = tiny.transcribe(second, "en", word_timestamps=True).segments[0].words[0]
    assert words["My"].start - len(lead) / 16000 == pytest.approx(alone.start, abs=0.08)


@pytest.mark.parametrize("options", [{}, {"beam_size": 3}])
def test_the_words_probabilities_are_their_tokens_own(tiny, spoken, options, monkeypatch):
    results = []
    choose = Search.result
    monkeypatch.setattr(Search, "result", lambda *a: results.append((a[0].prompt, choose(*a))) or results[-1][1])
    samples = spoken[1][0]
    transcript = tiny.transcribe(samples, "en", word_timestamps=True, vad_filter=False, timestamps=False, **options)
    ((prompt, result),) = results
    runtime = tiny.model.runtime
    context = tiny.model.context({"timestamps": False})
    slots = runtime.slots()
    slot = slots.add(runtime.encode(context.features(samples)[None]))
    logits = slots.feed(slot, torch.tensor([prompt + result.tokens[:-1]]))[0][0, len(prompt) - 1 :]
    allowed = logits + context.suppressed[TEXT, : logits.shape[1]]
    expected = allowed.softmax(1)[range(len(result.tokens)), result.tokens]
    words = transcript.segments[0].words
    assert len(words) == len(result.tokens) - 1  # Each is one token, and then comes a full stop.
    assert [word.probability for word in words] == pytest.approx(expected[:-1].tolist(), abs=0.02)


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

    def cramped(prompt, tokens, spellings, forced_pass, positions):
        passes.extend(read(prompt, tokens, spellings, forced_pass, len(prompt) + sum(map(len, tokens)) + 20))
        return passes

    monkeypatch.setattr(letters, "_read", cramped)
    parts = tiny.transcribe(samples, "en", word_timestamps=True)
    assert len(passes) > 2
    ends = [[word.end for segment in each.segments for word in segment.words] for each in (whole, parts)]
    assert np.abs(np.subtract(*ends)).mean() < 0.05
