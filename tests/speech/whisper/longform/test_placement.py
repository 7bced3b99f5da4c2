"""Words are placed from the queries of their own decoding, on whisper-tiny."""

import itertools

import numpy as np
import pytest

from shardwright.speech.whisper.decoding.context import WhisperContext
from shardwright.speech.whisper.longform import passage
from shardwright.speech.whisper.model.slots import Slots
from tests.speech.sounds import SECOND, hush, joined


@pytest.fixture
def seen(monkeypatch):
    """Each window's rough words, and None for each forced pass."""
    events = []
    place = passage.rough_words
    force = Slots.queries
    monkeypatch.setattr(passage, "rough_words", lambda *a: events.append(place(*a) or "none") or place(*a))
    monkeypatch.setattr(Slots, "queries", lambda *a: events.append(None) or force(*a))
    return events


def test_words_are_placed_in_their_own_sentences_with_no_forced_pass(tiny, spoken, seen):
    parts = [joined(samples, hush(1)) for samples, _ in spoken[:3]]
    tiny.transcribe(joined(*parts), "en", initial_prompt="Hello.")
    (segments,) = seen
    middles = [(word.start + word.end) / 2 for word in itertools.chain(*segments)]
    counts, _ = np.histogram(middles, np.cumsum([0, *map(len, parts)]) / SECOND)
    assert counts.tolist() == [len(sentence.split()) for _, sentence in spoken[:3]]


def test_speech_that_they_leave_out_gets_a_forced_pass_and_is_heard_again(tiny, spoken, seen, monkeypatch):
    def without_the_middle(context, samples):
        if len(samples) > len(first) + len(middle) + len(last) // 2:
            samples = joined(first, np.zeros_like(middle), last)[: len(samples)]
        return features(context, samples)

    first, middle, last = (joined(samples, hush(0.5)) for samples, _ in spoken[:3])
    features = WhisperContext.features
    monkeypatch.setattr(WhisperContext, "features", without_the_middle)
    transcript = tiny.transcribe(joined(first, middle, last), "en", initial_prompt="Hello.")
    assert seen[1] is None
    assert len(transcript.text.split()) == sum(len(sentence.split()) for _, sentence in spoken[:3])


def test_beams_have_no_one_row_of_queries_and_get_a_forced_pass(tiny, spoken, seen):
    tiny.transcribe(spoken[0][0], "en", initial_prompt="Hello.", beam_size=2)
    assert seen == ["none", None]
