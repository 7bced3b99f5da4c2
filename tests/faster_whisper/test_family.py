from types import SimpleNamespace

import numpy as np
import pytest

from shardwright import Segment, Word
from shardwright.faster_whisper.family import is_suspect, without_inventions
from shardwright.speech.model import Decoded

WINDOW = SimpleNamespace(start=60 * 16000, end=90 * 16000)


def said(start, probability=0.9, seconds=0.4):
    """Five words from `start` seconds into the window."""
    starts = [60 + start + index * seconds for index in range(5)]
    words = tuple(Word(word=" a", start=at, end=at + seconds, probability=probability) for at in starts)
    return Segment(start=words[0].start, end=words[-1].end, text=" a a a a a", words=words)


@pytest.mark.parametrize(
    ("segments", "duration", "kept", "seek"),
    [
        pytest.param([said(0), said(10), said(20)], 200, 3, 90, id="speech between silences"),
        pytest.param([said(0), said(10, 0.1), said(20)], 200, 1, 70, id="unlikely words"),
        pytest.param([said(0), said(10, seconds=0.01), said(20)], 200, 1, 70, id="hasty words"),
        pytest.param([said(0), said(5, seconds=3), said(25)], 200, 1, 65, id="drawn-out words"),
        pytest.param([said(0), said(3, 0.1), said(20)], 200, 3, 90, id="speech just before"),
        pytest.param([said(0), said(10, 0.1), said(13)], 200, 3, 90, id="speech just after"),
        pytest.param([said(0), said(10, 0.1), said(12, 0.1), said(14)], 200, 1, 70, id="two in a row"),
        pytest.param([said(10, 0.1), said(12)], 200, 0, 70, id="heard again without the silence"),
        pytest.param([said(0, 0.1)], 200, 0, 61, id="always goes on"),
        pytest.param([said(0), said(27, 0.1)], 90, 1, 90, id="at the recording's end"),
    ],
)
def test_suspect_text_between_silences_is_dropped(segments, duration, kept, seek):
    context = SimpleNamespace(silence_threshold=2, duration=duration)
    suspects = [is_suspect(segment, np.zeros(938), 60) for segment in segments]
    decoded = without_inventions(context, WINDOW, Decoded(segments, "en", WINDOW.end), suspects, spoken_to=59)
    assert decoded.segments == segments[:kept]
    assert decoded.seek == seek * 16000


@pytest.mark.parametrize(
    ("voiced", "expected"), [(slice(320, 360), False), (slice(320, 325), True), (slice(0, 300), True)]
)
def test_words_with_enough_voice_in_them_are_never_suspect(voiced, expected):
    voice = np.zeros(938)
    voice[voiced] = 0.4
    assert is_suspect(said(10, 0.1), voice, 60) == expected
