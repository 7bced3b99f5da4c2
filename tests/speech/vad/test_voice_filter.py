"""The filter in a cutter. Most tests tell it where the speech is, so that they choose each case."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, strategies as st

from shardwright.speech.vad import voice_filter
from shardwright.speech.vad.regions import Stretch, within
from shardwright.speech.vad.voice_filter import VoiceFilter
from tests.speech.sounds import SECOND, hush, joined, music, ringing
from tests.speech.vad.test_windows import LOUD, in_blocks, new_cutter, windows

# Each kind of sound: whether it is loud, and the detector's confidence, sureness and power if it finds a stretch.
KINDS = {
    "silence": (False, None),
    "noise": (True, None),
    "suspect": (True, (0.6, False, 1.0)),
    "speech": (True, (0.99, True, 1.0)),
    "softer": (True, (0.99, True, 0.03)),
    "faint": (True, (0.99, True, 0.001)),
}


def cut(parts, careful=True, block=SECOND, **options):
    """The windows, and all stretches, of a recording given as (kind, seconds)."""
    samples, stretches = hush(0), []
    for kind, seconds in parts:
        (loud, heard), start = KINDS[kind], len(samples)
        samples = joined(samples, LOUD[: round(seconds * SECOND)] * loud)
        if heard:
            stretches.append(Stretch(start, len(samples), *heard[:2], power=heard[2]))
    with mock.patch.object(voice_filter, "find_stretches", lambda x, at: within(stretches, at, at + len(x))):
        cutter = new_cutter(voice=VoiceFilter(careful), **options)
        return list(windows(cutter, in_blocks(samples, block))), stretches


def outline(found):
    return [(round(w.start / SECOND, 1), round(w.end / SECOND, 1), "doubtful" if w.doubtful else "sure") for w in found]


def spans(*parts, **options):
    return outline(cut(parts, **options)[0])


RECORDINGS = st.lists(st.tuples(st.sampled_from(list(KINDS)), st.floats(0.1, 4) | st.floats(4, 35)), max_size=8)


@given(RECORDINGS, st.booleans(), st.booleans(), st.booleans(), st.integers(5000, 600_000))
def test_windows_go_forwards_and_skip_no_speech_whatever_the_blocks(parts, careful, gate, at_pauses, block):
    found, stretches = cut(parts, careful, gate=gate, at_pauses=at_pauses)
    edges = [edge for window in found for edge in (window.start, window.end)]
    assert edges == sorted(edges)
    assert all(0 < len(window.samples) <= 30 * SECOND for window in found)
    assert len(found) <= 2 * len(parts) + sum(seconds for _, seconds in parts) / 15
    for stretch in stretches:
        heard = sum(part.length for window in found for part in within([stretch], window.start, window.end))
        # Only the very end of a word that an earlier window had may be left over.
        assert heard > 0
        assert stretch.length - heard <= SECOND // 4
    again, _ = cut(parts, careful, block, gate=gate, at_pauses=at_pauses)
    assert [(w.start, w.end, w.stretches) for w in again] == [(w.start, w.end, w.stretches) for w in found]


def test_loud_sound_around_speech_is_heard_apart_or_if_not_careful_not_at_all():
    parts = [("noise", 8), ("speech", 5), ("noise", 12)]
    assert spans(*parts) == [(0, 7.6, "doubtful"), (7.6, 13.4, "sure"), (13.4, 25, "doubtful")]
    assert spans(*parts, careful=False) == [(7.6, 13.4, "sure")]


def test_a_suspect_is_heard_even_if_the_filter_is_not_careful():
    assert spans(("noise", 8), ("suspect", 0.5), ("noise", 8), careful=False) == [(7.6, 8.9, "doubtful")]


def test_a_short_pause_stays_in_its_window_and_so_may_a_line_of_a_song():
    assert spans(("speech", 5), ("noise", 1.5), ("speech", 5), careful=False) == [(0, 11.5, "sure")]
    assert spans(("speech", 5), ("noise", 8), ("speech", 5)) == [(0, 18, "sure")]
    assert spans(("speech", 29), ("noise", 8), ("speech", 5)) == [(0, 30, "sure"), (30, 42, "sure")]


def test_a_far_quieter_voice_gets_a_window_of_its_own():
    def turns(kind, seconds):
        return spans(("speech", 4), ("silence", 0.4), (kind, seconds), ("silence", 0.4), ("speech", 4))

    assert turns("faint", 3) == [(0, 4.2, "sure"), (4.2, 7.6, "sure"), (7.6, 11.8, "sure")]
    assert turns("softer", 3) == [(0, 11.8, "sure")]
    assert turns("faint", 0.4) == [(0, 9.2, "sure")]


def test_the_real_detector_parts_speech_from_music_and_ringing_whatever_the_blocks(spoken):
    samples = joined(ringing(1), spoken[0][0], music(33), spoken[1][0])
    small, large = (
        list(windows(new_cutter(voice=VoiceFilter(True)), in_blocks(samples, block))) for block in (1234, 500_000)
    )
    assert [(w.start, w.end, w.stretches) for w in small] == [(w.start, w.end, w.stretches) for w in large]
    edges = [edge / SECOND for window in small if not window.doubtful for edge in (window.start, window.end)]
    assert edges == pytest.approx(np.cumsum([6, len(spoken[0][0]) / SECOND, 33, len(spoken[1][0]) / SECOND]), abs=0.6)
