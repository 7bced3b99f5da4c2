from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from shardwright.tuning.data.clips import Clip, Manifest, Timing
from shardwright.tuning.data.packing import in_turn, in_windows
from shardwright.tuning.data.subtitles import Cue


def packed(spans):
    cues = tuple(Cue(start, end, f"w{number}", number) for number, (start, end) in enumerate(spans, 1))
    recording = Clip("a.mp3", "", None, None, 0.0, None, "a.srt", 1, timing=Timing(cues), whole=True)
    return in_windows(Manifest(Path(), [recording], []), 30), cues


@given(st.lists(st.tuples(st.integers(0, 20_000), st.integers(-50, 3_300)), min_size=1, max_size=30))
def test_every_cue_is_whole_in_one_window_or_a_bad_row(spans):
    manifest, cues = packed(sorted((start / 100, (start + length) / 100) for start, length in spans))
    bad = {problem.row for problem in manifest.problems}
    assert bad == {cue.number for cue in cues if not 0 < round(cue.end - cue.start, 6) <= 30}
    found = [(window, cue) for window in manifest.clips for cue in window.timing.cues]
    for (window, cue), expected in zip(found, (cue for cue in cues if cue.number not in bad), strict=True):
        assert (window.offset + cue.start, window.offset + cue.end) == pytest.approx(expected[:2], abs=1e-5)
        assert cue.text == expected.text
        assert 0 <= cue.start < cue.end <= window.duration <= 30
    for window in manifest.clips:
        turns = in_turn(window.timing.cues)
        assert " ".join(cue.text for cue in turns) == window.text
        times = [time for cue in turns for time in cue[:2]]
        assert times == sorted(times)


def test_a_window_starts_where_the_last_ended_unless_a_long_pause_comes():
    windows = packed([(2, 12), (13, 28), (29, 35), (100, 104)])[0].clips
    assert [(window.offset, window.duration, window.row) for window in windows] == [
        (0, 28, 1),
        (28, 7, 3),
        (99.5, 4.5, 4),
    ]
    assert [window.timing.following for window in windows] == [29, None, None]
    assert windows[2].timing.pause == (35.5, 30)


def test_cues_that_overlap_share_a_window_where_they_can():
    windows = packed([(0, 10), (12, 29), (26, 34)])[0].clips
    assert [window.text for window in windows] == ["w1", "w2 w3"]
