"""`transcribe_many` and `segments` over the scheduler, on the toy model's 3 s windows."""

import dataclasses
import gc
import itertools
import weakref

import pytest

from shardwright import AudioError, OptionError
from shardwright.speech.whisper.decoding.batch import SearchBatch
from shardwright.speech.whisper.decoding.search import Search
from tests.speech.whisper.requests import PATIENCE, BrokenPipe, Pipe, readers_end, running
from tests.speech.whisper.toy import outline, toy_audio, toy_engine

RECORDINGS = [toy_audio(seconds, seed) for seed, seconds in enumerate([8, 1, 3.5, 0.3])]
QUICK = {"language": "en", "timestamps": False, "temperature": 0}


@pytest.mark.parametrize(
    ("options", "threshold"),
    [({}, -1.55), ({"mode": "chunked", "word_timestamps": True}, -1.55), ({"beam_size": 2, "timestamps": False}, -1.3)],
    ids=str,
)
def test_results_do_not_depend_on_the_batch(options, threshold, monkeypatch):
    tried, begin = set(), Search.begin
    monkeypatch.setattr(Search, "begin", lambda search, state: tried.add(search.temperature) or begin(search, state))
    options = options | {"language": [None, "de", None, "fr"], "temperature": (0, 0.4), "logprob_threshold": threshold}
    alone, together = (list(toy_engine(batch_size=size).transcribe_many(RECORDINGS, **options)) for size in (1, 3))
    assert list(map(outline, alone)) == list(map(outline, together))
    assert [transcript.language for transcript in alone[1::2]] == ["de", "fr"]
    assert tried == {0, 0.4}


@pytest.mark.usefixtures("instant_audio")
def test_windows_of_different_recordings_share_a_batch(monkeypatch):
    sizes, step = [], SearchBatch.step
    monkeypatch.setattr(SearchBatch, "step", lambda self: sizes.append(len(self.searches)) or step(self))
    list(toy_engine(batch_size=3).transcribe_many([toy_audio(1)] * 7, timestamps=False, temperature=0))
    assert max(sizes) == 3
    assert sizes.count(3) > len(sizes) / 2


@pytest.mark.usefixtures("instant_audio")
def test_inputs_are_taken_lazily():
    counter = itertools.count()
    results = toy_engine(batch_size=2).transcribe_many((toy_audio(1 + 20 * (n > 1)) for n in counter), timestamps=False)
    assert next(results).duration == 1
    assert next(counter) <= 4


def test_dropping_the_results_stops_the_readers():
    results = toy_engine(batch_size=2).transcribe_many([toy_audio(1), *[toy_audio(60)] * 9], **QUICK)
    assert next(results).duration == 1
    results.close()
    assert readers_end()


def test_a_bad_input_fails_in_its_turn_and_spares_the_others():
    broken = toy_audio(9)
    broken[-1] = float("nan")
    sources, errors, engine = [RECORDINGS[1], "gone.wav", broken, RECORDINGS[3]], [], toy_engine()
    results = engine.transcribe_many(sources, lambda source, error: errors.append(str(error)), temperature=0)
    assert [result and result.duration for result in results] == [1, None, None, 0.3]
    assert "gone.wav" in errors[0]
    assert "NaN" in errors[1]
    results = engine.transcribe_many(sources, temperature=0)
    assert next(results).duration == 1
    with pytest.raises(AudioError, match=r"gone\.wav"):
        next(results)


@pytest.mark.parametrize("mode", ["sequential", "chunked"])
def test_a_source_that_fails_midway_gives_up_its_slots_and_spares_the_others(mode):
    engine, options = toy_engine(), {**QUICK, "mode": mode}
    broken, spared = engine.transcribe_many([BrokenPipe(toy_audio(30)), RECORDINGS[0]], lambda *_: None, **options)
    assert broken is None
    assert not running(engine)
    assert outline(spared) == outline(engine.transcribe(RECORDINGS[0], **options))


def test_none_in_place_of_a_recording_goes_to_on_error_like_any_bad_input():
    failed = []
    results = toy_engine().transcribe_many([None, RECORDINGS[1]], lambda source, _: failed.append(source), **QUICK)
    assert [result and result.duration for result in results] == [None, 1]
    assert failed == [None]


def test_segments_are_reported_as_they_come_and_equal_the_result():
    seen = []
    transcript = toy_engine().transcribe(RECORDINGS[0], on_segment=seen.append, timestamps=False, mode="sequential")
    assert len(seen) > 2
    assert tuple(seen) == transcript.segments
    assert dataclasses.asdict(seen[-1])["id"] == len(seen) - 1


@pytest.mark.parametrize("mode", ["sequential", "chunked"])
def test_progress_rises_to_each_recordings_end(mode):
    seen = [[] for _ in RECORDINGS]
    results = toy_engine().transcribe_many(RECORDINGS, on_progress=lambda n, s: seen[n].append(s), mode=mode, **QUICK)
    for transcript, seconds in zip(list(results), seen, strict=True):
        assert seconds == sorted(seconds)
        assert seconds[-1] == transcript.duration


def test_a_blocked_source_holds_up_no_other_and_results_stay_in_order():
    engine = toy_engine(batch_size=1)
    slow = Pipe(RECORDINGS[2])

    def release_at_the_others_end(number, seconds):
        if (number, seconds) == (1, 8):
            slow.flowing.set()

    results = list(engine.transcribe_many([slow, RECORDINGS[0]], on_progress=release_at_the_others_end, **QUICK))
    alone = [engine.transcribe(source, **QUICK) for source in (Pipe(RECORDINGS[2], flowing=True), RECORDINGS[0])]
    assert list(map(outline, results)) == list(map(outline, alone))


def test_closing_the_results_does_not_wait_for_a_blocked_source():
    slow = Pipe(RECORDINGS[2])
    results = toy_engine().transcribe_many([RECORDINGS[1], slow], **QUICK)
    next(results)
    assert slow.asked.wait(PATIENCE)
    results.close()
    slow.flowing.set()
    assert readers_end()


def test_a_finished_recordings_audio_is_let_go_without_the_collector():
    engine = toy_engine()
    audio = toy_audio(4)
    held = weakref.ref(audio)
    gc.disable()
    try:
        engine.transcribe(audio, **QUICK)
        del audio
        assert readers_end()
        assert held() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "options",
    [
        QUICK,
        {"beam_size": 2, "word_timestamps": True, "temperature": (0, 0.4)},
        {"mode": "chunked", "multilingual": True, "temperature": 0},
        None,
    ],
    ids=str,
)
def test_finished_work_leaves_none_of_our_objects_to_the_collector(options):
    engine = toy_engine()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        if options:
            engine.transcribe(toy_audio(4), **options)
        else:
            with engine.stream("en") as stream:
                stream.feed(toy_audio(4))
                stream.finish()
            del stream
        assert readers_end()
        gc.collect()
        left = {type(item) for item in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not [kind for kind in left if kind.__module__.startswith("shardwright.")]


def test_an_error_in_a_callback_cancels_the_call_and_leaves_the_engine_usable():
    engine = toy_engine()
    expected = engine.transcribe(RECORDINGS[1], **QUICK)
    with pytest.raises(ZeroDivisionError):
        engine.transcribe(toy_audio(60), on_segment=lambda segment: 1 / 0, **QUICK)
    assert outline(engine.transcribe(RECORDINGS[1], **QUICK)) == outline(expected)
    assert not running(engine)


def test_a_callback_may_use_the_engine():
    engine, inner = toy_engine(), []

    def transcribe_another(segment):
        inner.append(outline(engine.transcribe(RECORDINGS[1], **QUICK)))

    outer = engine.transcribe(RECORDINGS[0], on_segment=transcribe_another, **QUICK)
    assert outline(outer) == outline(engine.transcribe(RECORDINGS[0], **QUICK))
    assert inner == [outline(engine.transcribe(RECORDINGS[1], **QUICK))] * len(outer.segments)


def test_lazy_segments_equal_the_transcripts():
    engine = toy_engine()
    assert tuple(engine.segments(RECORDINGS[0], mode="sequential", **QUICK)) == (
        engine.transcribe(RECORDINGS[0], mode="sequential", **QUICK).segments
    )


def test_segments_decode_only_what_is_asked_for_and_closing_them_stops_the_work(monkeypatch):
    engine, admitted, admit = toy_engine(), [], SearchBatch.admit
    monkeypatch.setattr(SearchBatch, "admit", lambda self, searches: admitted.extend(searches) or admit(self, searches))
    segments = engine.segments(toy_audio(60), mode="sequential", **QUICK)
    assert not admitted
    assert next(segments).start == 0
    assert len(admitted) == 1
    segments.close()
    assert readers_end()
    engine.transcribe(RECORDINGS[1], **QUICK)
    assert len(admitted) == 2


def test_two_lazy_iterators_on_one_engine_can_be_read_in_turns():
    engine = toy_engine(batch_size=2)
    sources = [toy_audio(9, seed) for seed in (1, 2)]
    pairs = list(itertools.zip_longest(*(engine.segments(source, **QUICK) for source in sources)))
    for source, segments in zip(sources, zip(*pairs, strict=True), strict=True):
        expected = engine.transcribe(source, **QUICK).segments
        assert [(s.start, s.tokens) for s in segments if s] == [(s.start, s.tokens) for s in expected]


def test_segments_refuse_a_mistake_at_the_call_and_raise_damage_after_what_came_before_it():
    with pytest.raises(OptionError, match="beam_size"):
        toy_engine().segments(RECORDINGS[1], beam_size=0)
    segments = toy_engine().segments(BrokenPipe(toy_audio(30)), mode="sequential", **QUICK)
    assert next(segments).start == 0
    with pytest.raises(AudioError, match="the line went dead"):
        list(segments)
