from pathlib import Path

import numpy as np
import pytest

from shardwright.speech.audio import load_audio
from shardwright.speech.vad.turns import TurnOptions, find_turns

CLIPS = Path(__file__).parents[3] / "examples" / "speech"


@pytest.fixture(scope="module")
def talk():
    """Two sentences, each after a second of silence."""
    silence = np.zeros(16000, np.float32)
    return np.concatenate([part for n in (3, 5) for part in (silence, load_audio(CLIPS / f"clip-{n}.flac"))])


def test_turns_do_not_depend_on_how_the_audio_is_divided(talk):
    edges, seconds = find_turns([talk], TurnOptions())
    assert len(edges) == 4
    assert edges[-1] == seconds == len(talk) / 16000
    assert find_turns(np.split(talk, range(0, len(talk), 333)), TurnOptions())[0] == edges


def test_quiet_speech_has_the_same_turns(talk):
    expected, _ = find_turns([talk], TurnOptions())
    assert find_turns([talk / 300], TurnOptions())[0] == pytest.approx(expected, abs=0.1)


def test_padding_reaches_back_but_not_into_the_turn_before(talk):
    bare, _ = find_turns([talk], TurnOptions(prefix_padding_ms=0))
    assert find_turns([talk], TurnOptions(prefix_padding_ms=200))[0][0] == pytest.approx(bare[0] - 0.2)
    assert find_turns([talk], TurnOptions(prefix_padding_ms=5000))[0] == [0, bare[1], bare[1], bare[3]]


def test_noise_has_no_turn():
    noise = np.random.default_rng(0).normal(0, 0.003, 5 * 16000).astype(np.float32)
    assert find_turns([noise], TurnOptions())[0] == []


def test_every_lone_word_is_a_turn(real_speech):
    words = [load_audio(path) for path in sorted((real_speech / "fsdd").glob("*.wav"))[::4]]
    edges, _ = find_turns((np.pad(word, (16000, 32000 - len(word))) for word in words), TurnOptions())
    assert len(words) > 50
    assert {start // 3 for start in edges[::2]} == set(range(len(words)))
