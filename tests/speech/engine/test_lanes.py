"""Long recordings in lanes, on the toy model's 3 s windows."""

import numpy as np
import pytest

from shardwright.speech.engine.cuts import Cut, LanePlanner
from shardwright.speech.engine.recording import Recording
from shardwright.speech.vad import prefetch
from shardwright.speech.vad.regions import Stretch
from shardwright.speech.vad.windows import Window
from tests.speech.sounds import SECOND
from tests.speech.whisper.requests import running
from tests.speech.whisper.toy import at, outline, toy_audio, toy_engine

pytestmark = pytest.mark.usefixtures("instant_audio")

BRIEF = {"temperature": 0, "max_new_tokens": 6}
# Where the speech of a window of 100 samples ends, and whether it is sure.
KINDS = {"pause": (90, True), "speech": (100, True), "word": (10, True), "music": (50, False)}


@pytest.fixture(autouse=True)
def little_speech_is_enough(monkeypatch):
    monkeypatch.setattr(prefetch, "ENOUGH", 50)


def planned(kinds, **options):
    """The start, the end and the lane of each piece that windows of these kinds come to."""
    cuts = []
    for start, kind in zip(range(0, 100 * len(kinds), 100), kinds, strict=True):
        window = None
        if kind != "silence":
            end, sure = KINDS[kind]
            window = Window(start, np.arange(start, start + 100), (Stretch(start, start + end, 1.0, sure),))
        cuts += [None, Cut(0, start + 100, window)]  # Each must be waited for.
    source = iter([*cuts, Cut(0, 100 * len(kinds), length=100 * len(kinds))])
    planner = LanePlanner(toy_engine().model.context(options))
    pieces = []
    while (cut := planner.next_cut(source.__next__)) is None or cut.length is None:
        if cut and cut.window:
            assert cut.window.samples.tolist() == list(range(cut.window.start, cut.seek))
            pieces.append((cut.window.start, cut.window.end, cut.lane))
    return pieces


def test_a_lane_takes_three_windows_and_in_chunked_mode_one():
    assert [lane for *_, lane in planned(["pause"] * 7)] == [0, 0, 0, 1, 1, 1, 2]
    assert [lane for *_, lane in planned(["speech"] * 3, mode="chunked")] == [0, 1, 2]


def test_a_lane_opens_on_enough_speech_to_name_its_language_unless_none_comes():
    assert [lane for *_, lane in planned(["word"] * 5 + ["pause"])] == [0] * 5 + [1]
    assert [lane for *_, lane in planned(["word"] * 9)] == [0] * 8 + [1]


@pytest.mark.parametrize(
    ("kinds", "pieces"),
    [
        ("pause pause speech pause pause", [(0, 100, 0), (100, 200, 0), (200, 400, 0), (400, 500, 1)]),
        ("speech speech speech speech speech", [(0, 400, 0), (400, 500, 1)]),
        ("speech silence speech", [(0, 100, 0), (200, 300, 0)]),
        ("music music speech music", [(0, 200, 0), (200, 300, 0), (300, 400, 0)]),
    ],
)
def test_windows_of_a_kind_with_no_pause_between_them_are_one_piece(kinds, pieces):
    assert planned(kinds.split()) == pieces


def test_the_model_says_where_the_windows_of_a_piece_meet_and_each_lane_reads_the_prompt_and_its_own_text(scripted):
    sentence = [at(0), 64, at(2)]
    transcript, asked = scripted([[*sentence, at(2)]], 16, initial_prompt="b")
    prompt = toy_engine().model.assets.vocabulary.encode(" b")
    asked.sort()
    assert asked[:3] == [(0, prompt), (2, prompt + sentence), (4, prompt + 2 * sentence)]
    first, second = (start for start, earlier in asked if earlier == prompt)
    assert 8 < second - first <= 12
    assert [segment.start for segment in transcript.segments] == pytest.approx([start for start, _ in asked])


def test_a_recording_of_up_to_four_windows_is_decoded_in_sequence():
    engine = toy_engine()
    short, long = toy_audio(12), toy_audio(26)
    for audio, options in ((short, {}), (long, {"clip_timestamps": [9, 21]})):
        expected = engine.transcribe(audio, mode="sequential", **options, **BRIEF)
        assert outline(engine.transcribe(audio, **options, **BRIEF)) == outline(expected)


@pytest.mark.parametrize("channels", ["mix", "split"])
def test_the_result_and_its_order_do_not_depend_on_the_batch_size(channels):
    audio = np.stack([toy_audio(26), toy_audio(26, seed=1)])
    results = []
    for size in (1, 8):
        seen = []
        transcript = toy_engine(batch_size=size).transcribe(audio, on_segment=seen.append, channels=channels, **BRIEF)
        assert [segment.start for segment in seen] == sorted(segment.start for segment in transcript.segments)
        results.append(outline(transcript))
    assert results[0] == results[1]


def test_one_recording_fills_the_batch_and_is_cut_no_further_ahead_than_that_needs():
    engine = toy_engine(batch_size=3)
    recording = engine.submit(Recording(toy_audio(600), engine.model.context(BRIEF), "en"))
    together = []
    held = []
    while recording.take().seconds < 30:
        engine._scheduler.step()
        together.append(len(running(engine)))
        lanes = [lane for channel in recording._channels for lane in channel._lanes]
        held.append(sum(len(cut.window.samples) for lane in lanes for cut, _ in lane.cuts))
    recording.cancel()
    assert max(together) == 3
    assert max(held) <= (3 + 1) * 12 * SECOND
