import numpy as np
import pytest

from shardwright.speech.recognizer.protocol import Token
from tests.speech.engine.beeps import beeps
from tests.speech.recognizer.pitches import Pitches, pitch_engine
from tests.speech.sounds import hush, joined

TUNE = ["low", "high", "high", "high", "middle", "low", "low"]


def follow(engine, samples, piece=4000):
    """Each word, with the seconds that had been fed when it became final."""
    words = []
    with engine.stream(vad_filter=False) as stream:
        for end in range(piece, len(samples) + piece, piece):
            words += [(word, end / 16000) for word in stream.feed(samples[end - piece : end]).words]
        return words + [(word, len(samples) / 16000) for word in stream.finish().words]


@pytest.mark.parametrize("piece", [4000, 300_000])
def test_each_word_comes_once_with_its_time_and_passes_stay_short(piece):
    engine = pitch_engine(window_seconds=30.0)
    words = follow(engine, joined(beeps(*TUNE * 3), hush(5), beeps(*TUNE)), piece)
    assert [word.word.strip() for word, _ in words] == TUNE * 4
    assert [word.start for word, _ in words] == pytest.approx([*range(21), *range(26, 33)], abs=0.11)
    assert max(max(call) for call in engine.model.network.calls) <= (9.5 if piece == 4000 else 14)


def test_words_are_final_within_a_second():
    words = follow(pitch_engine(), joined(beeps(*TUNE * 2), hush(3)))
    assert max(fed - word.end for word, fed in words[4:]) <= 1.01


def test_words_whose_times_move_between_passes_are_not_repeated(monkeypatch):
    tokens = Pitches.tokens
    random = np.random.default_rng(0)

    def moved(self, samples):
        late = random.uniform(0, 0.4)
        return [token._replace(start=token.start + late, end=token.end + late) for token in tokens(self, samples)]

    monkeypatch.setattr(Pitches, "tokens", moved)
    assert [word.word.strip() for word, _ in follow(pitch_engine(), beeps(*TUNE * 3))] == TUNE * 3


def test_a_pass_that_goes_astray_is_made_again_from_a_later_word(monkeypatch):
    tokens = Pitches.tokens

    def astray(self, samples):
        seconds = len(samples) / 16000
        return [Token(9, " Yeah", seconds - 2, seconds - 1)] if seconds >= 7 else tokens(self, samples)

    monkeypatch.setattr(Pitches, "tokens", astray)
    assert [word.word.strip() for word, _ in follow(pitch_engine(), beeps(*TUNE * 2))] == TUNE * 2


def test_silence_is_not_given_to_the_network():
    engine = pitch_engine()
    assert follow(engine, hush(20)) == []
    assert engine.model.network.calls == []


def test_an_untimed_network_hears_each_phrase_once_when_it_ends():
    engine = pitch_engine(timed=False, window_seconds=30.0)
    words = follow(engine, joined(beeps("low", "high"), hush(3), beeps(*TUNE * 3)))
    assert [word.word.strip() for word, _ in words] == ["low", "high", *TUNE * 3]
    assert [(word.start, round(word.end), fed) for word, fed in words[:2]] == [(0, 2, 2.5)] * 2
    assert len(engine.model.network.calls) == 3
