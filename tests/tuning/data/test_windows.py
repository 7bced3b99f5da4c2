from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from shardwright.speech.audio import load_audio
from shardwright.tuning.data.clips import Clip, Manifest, Timing, read_manifest
from shardwright.tuning.data.subtitles import Cue, read_cues
from shardwright.tuning.data.windows import in_turn, in_windows
from tests.tuning.data.files import write_srt


def packed(spans, uncued=()):
    cues = tuple(Cue(start, end, f"w{number}", number) for number, (start, end) in enumerate(spans, 1))
    recording = Clip("a.mp3", "", None, None, 0.0, None, "a.srt", 1, timing=Timing(cues), whole=True)
    return in_windows(Manifest(Path(), [recording], []), 30, uncued=iter([uncued])), cues


@given(st.lists(st.tuples(st.integers(0, 20_000), st.integers(-50, 3_300)), min_size=1, max_size=30))
def test_every_cue_is_whole_in_one_window_or_in_none_for_a_reason(spans):
    manifest, cues = packed(sorted((start / 100, (start + length) / 100) for start, length in spans))
    bad = {cue.number for cue in cues if not any(cue.text in window.text.split() for window in manifest.clips)}
    unusable = {cue.number for cue in cues if not 0 < round(cue.end - cue.start, 6) <= 30}
    assert bad >= {problem.row for problem in manifest.problems} >= unusable
    for cue in cues:
        if cue.number in bad - unusable:
            assert any(other is not cue and other.start < cue.end and cue.start <= max(other[:2]) for other in cues)
    found = [(window, cue) for window in manifest.clips for cue in window.timing.cues]
    for (window, cue), expected in zip(found, (cue for cue in cues if cue.number not in bad), strict=True):
        assert (window.offset + cue.start, window.offset + cue.end) == pytest.approx(expected[:2], abs=1e-5)
        assert cue.text == expected.text
        assert 0 <= cue.start < cue.end <= window.duration <= 30
    for window in manifest.clips:
        inside = [c for c in cues if min(c.end, window.offset + window.duration) - max(c.start, window.offset) > 1e-5]
        assert " ".join(cue.text for cue in inside) == window.text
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


def test_cues_that_overlap_for_longer_than_a_window_are_in_none(caplog):
    manifest, _ = packed([(0, 1), (2, 20), (18, 40), (41, 42)])
    assert [window.text for window in manifest.clips] == ["w1", "w4"]
    assert not manifest.problems
    assert "leaving out 2 cues" in caplog.text
    assert [problem.row for problem in packed([(0, 1), (2, 20), (18, 40)])[0].problems] == [2, 3]


def test_a_window_neither_runs_on_into_speech_without_a_cue_nor_has_the_text_before_it():
    first, second = packed([(2, 12), (20, 35)], [(1, 19.0)])[0].clips
    assert first.timing.following is None
    assert second.timing.before == ()
    assert second.offset == 19


@pytest.mark.parametrize("kept", [slice(None), slice(0, None, 2), slice(1, None, 2), slice(3, 6)])
def test_speech_that_subtitles_leave_out_is_in_no_window(example_speech, tmp_path, kept):
    talk = example_speech.parent / "talk"
    said = [cue[:3] for cue in read_cues(talk / "talk.en.srt")]
    (tmp_path / "talk.ogg").symlink_to(talk / "talk.ogg")
    write_srt(tmp_path / "talk.srt", said[kept])
    windows = in_windows(read_manifest(tmp_path), 30).clips
    assert " ".join(window.text for window in windows) == " ".join(text for *_, text in said[kept])
    samples = load_audio(talk / "talk.ogg")
    for start, end, _ in set(said) - set(said[kept]):
        for window in windows:
            shared = samples[
                round(16000 * max(start, window.offset)) : round(16000 * min(end, window.offset + window.duration))
            ]
            assert abs(shared).max(initial=0) < 0.05 * abs(samples).max()
    if kept == slice(None):
        assert len(windows) == 2
