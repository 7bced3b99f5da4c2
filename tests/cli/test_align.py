from pathlib import Path

import pytest

from shardwright.cli import align
from shardwright.speech.engine.engine import SpeechEngine
from tests.cli.conftest import write_wav
from tests.speech.engine.beeps import BeepModel, beeps

TIMED = "1\n00:00:00,000 --> 00:00:01,500\nLow,\nhigh!\n\n2\n00:00:02,000 --> 00:00:02,500\nLow.\n\n"


@pytest.fixture
def loads(command, monkeypatch):
    """Writes tune.wav with subtitles that are a minute late, and lists the loads of the model that hears beeps."""
    write_wav("tune.wav", beeps("low", "high", "low"))
    Path("tune.srt").write_text(TIMED.replace("00:00:", "00:01:"))
    loaded = []
    monkeypatch.setattr(align, "load_engine", lambda flags: loaded.append(flags) or SpeechEngine(BeepModel()))
    return loaded


def test_subtitles_are_printed_in_time(command, loads):
    assert command("align", "tune.wav", "tune.srt", "--language", "en") == (0, TIMED, "")


def test_what_is_not_spoken_is_a_warning(command, loads):
    Path("tune.txt").write_text("Low high low.\nAnd the rest is silence.\n")
    status, _, messages = command("align", "tune.wav", "tune.txt", "-o", "out", "-f", "json")
    assert status == 0
    assert 'not heard: "And the rest is silence."' in messages
    assert Path("out/tune.json").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tune.wav", "tune.srt", "-o", "."], "is an input"),
        (["none.wav", "tune.srt"], "none.wav"),
        (["tune.srt", "tune.wav"], "tune.wav is not UTF-8"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(command, loads, arguments, cause):
    status, _, messages = command("align", *arguments)
    assert status == 1
    assert cause in messages
    assert not loads
