"""Who gets a slot and when, on the toy model. Order is counted in steps, and never in seconds."""

import itertools
import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shardwright import AudioError, JobError, ModelError
from shardwright.speech.audio.read_ahead import ReadAhead
from shardwright.speech.engine.request import Client, Request
from tests.ranks import run_ranks
from tests.speech.whisper.requests import (
    FEATURES,
    PATIENCE,
    QUICK,
    Pipe,
    Windows,
    decode,
    endless_engine,
    finish,
    running,
    same_results,
    take_steps,
)
from tests.speech.whisper.toy import outline, toy_audio, toy_engine, toy_features


@pytest.mark.parametrize("options", [{}, {"beam_size": 3}], ids=str)
def test_a_request_joins_in_mid_flight_and_may_finish_first(options):
    engine = endless_engine()
    first = Windows(engine, FEATURES[:1], max_new_tokens=30, **options)
    take_steps(engine, 5)
    second = Windows(engine, FEATURES[1:2], max_new_tokens=4, **options)
    take_steps(engine, 1)
    assert running(engine) == first.searches + second.searches
    finish(engine, second)
    assert running(engine) == first.searches
    together = finish(engine, first, second)
    alone = [decode(engine, FEATURES[i : i + 1], max_new_tokens=n, **options)[0] for i, n in enumerate((30, 4))]
    assert same_results(together, alone)


def test_a_freed_slot_is_filled_at_once_and_no_more_than_the_batch_size_run():
    engine = endless_engine(batch_size=2)
    long = Windows(engine, FEATURES[:1], client=Client(3600), max_new_tokens=30, beam_size=2)
    shorts = Windows(engine, FEATURES, max_new_tokens=4)
    while not shorts.done:
        take_steps(engine, 1)
        assert len(running(engine)) <= 2
    assert running(engine) == long.searches


def test_cancelling_frees_the_slot_at_the_next_step_and_spares_the_others():
    engine = endless_engine(batch_size=2)
    cancelled, kept, queued = (Windows(engine, window[None], max_new_tokens=20) for window in FEATURES[:3])
    take_steps(engine, 4)
    assert running(engine) == cancelled.searches + kept.searches
    cancelled.cancel()
    take_steps(engine, 1)
    assert running(engine) == kept.searches + queued.searches
    assert cancelled.done
    assert isinstance(cancelled.error, JobError)
    assert cancelled.results == [None]
    assert same_results(finish(engine, kept, queued), decode(engine, FEATURES[1:3], max_new_tokens=20))


def test_a_request_cancelled_before_its_turn_never_runs_and_one_that_is_done_stays_so():
    engine = toy_engine()
    request = Windows(engine, FEATURES)
    request.cancel()
    request.cancel()
    take_steps(engine, 1)
    assert request.done
    assert not running(engine)
    assert not any(search.encoded for search in request.searches)
    succeeded = Windows(engine, FEATURES[:1])
    finish(engine, succeeded)
    succeeded.cancel()
    take_steps(engine, 1)
    assert succeeded.error is None
    assert not engine._scheduler._requests


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_retry_holds_up_no_other_and_encodes_nothing_again(batch_size):
    engine, encoded = endless_engine(batch_size=batch_size), []
    encode = engine.model.runtime.encode
    engine.model.runtime.encode = lambda features: encoded.extend(features) or encode(features)
    hopeless = {"temperature": (0, 0.2, 0.4, 0.6), "compression_ratio_threshold": 0.0, "no_speech_threshold": None}
    retried = Windows(engine, FEATURES[:1], max_new_tokens=10, **hopeless)
    finish(engine, Windows(engine, FEATURES[1:2], max_new_tokens=10))
    assert retried.searches[0].attempt == 1
    finish(engine, retried)
    assert retried.searches[0].temperature == 0.6
    assert len(encoded) == 2


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_short_request_of_another_caller_gets_the_next_slot_that_a_long_one_frees(batch_size):
    engine = endless_engine(batch_size=batch_size)
    long = Windows(engine, toy_features(20), max_new_tokens=8)
    take_steps(engine, 4)
    finish(engine, Windows(engine, FEATURES[:1], max_new_tokens=2))
    assert sum(map(bool, long.results)) <= batch_size


def test_one_callers_requests_are_served_in_their_order():
    engine = endless_engine(batch_size=1)
    first = Windows(engine, FEATURES, max_new_tokens=3)
    second = Windows(engine, FEATURES, client=first.client, max_new_tokens=3)
    finish(engine, first)
    assert not any(second.results)


class Unreadable(Request):
    def poll(self, wanted):
        raise AudioError("damaged")


class Ungrateful(Windows):
    def note(self, number, result):
        raise KeyError("mine")


@pytest.mark.parametrize("options", [{}, {"beam_size": 3}, {"temperature": 0.5}], ids=str)
@pytest.mark.parametrize("compile", [False, True])
def test_a_failing_request_harms_no_other(compile, options):
    engine = toy_engine(batch_size=4, compile=compile)
    failing = [Windows(engine, FEATURES * math.nan, **options), Ungrateful(engine, FEATURES, **options), Unreadable()]
    engine.submit(failing[-1])
    together = decode(engine, FEATURES, **options)
    engine.run_until(lambda: all(request.done for request in failing))
    assert [type(request.error) for request in failing] == [ModelError, KeyError, AudioError]
    assert not running(engine)
    assert same_results(together, decode(toy_engine(compile=compile), FEATURES, **options))


def ends_despite(interruption, work):
    """Whether `work` ends if `interruption` runs in its thread at every call and return, as a finalizer may."""
    ended = threading.Event()

    def run():
        sys.setprofile(lambda *_: interruption())
        work()
        sys.setprofile(None)
        ended.set()

    threading.Thread(target=run, daemon=True).start()
    return ended.wait(PATIENCE)


def test_the_collector_may_cancel_a_dropped_request_in_the_midst_of_a_step():
    engine = endless_engine()
    kept, dropped = (Windows(engine, window[None], max_new_tokens=4) for window in FEATURES[:2])
    scheduler = engine._scheduler
    assert ends_despite(lambda: (scheduler.cancel(dropped), scheduler.wake()), lambda: finish(engine, kept))
    assert kept.error is None
    assert isinstance(dropped.error, JobError)


def test_the_collector_may_close_a_reader_in_the_midst_of_taking_from_it():
    stopped = threading.Event()

    def endless():
        try:
            yield from itertools.count()
        finally:
            stopped.set()

    reader = ReadAhead(endless(), 2, lambda: None)
    assert ends_despite(reader.close, reader.take)
    assert stopped.wait(PATIENCE)


def test_threads_share_one_engine_and_each_gets_what_it_gets_alone():
    engine = toy_engine(batch_size=3)
    calls = [
        lambda: outline(engine.transcribe(toy_audio(7, 1), temperature=0, word_timestamps=True)),
        lambda: outline(engine.transcribe(toy_audio(7, 2), "de", beam_size=2, temperature=0, mode="chunked")),
        lambda: [outline(each) for each in engine.transcribe_many([toy_audio(2, 3)] * 3, temperature=0.5)],
        lambda: [segment.tokens for segment in engine.segments(toy_audio(7, 4), **QUICK)],
        lambda: engine.generate(FEATURES, "fr"),
    ]
    start = threading.Barrier(len(calls))

    def with_the_others(call):
        start.wait(PATIENCE)
        return [call(), call()]

    with ThreadPoolExecutor(len(calls)) as pool:
        together = list(pool.map(with_the_others, calls))
    assert together == [[call()] * 2 for call in calls]
    assert not running(engine)
    assert not engine._scheduler._requests


def test_a_thread_with_a_blocked_source_holds_up_no_other_thread():
    engine, audio = toy_engine(batch_size=1), toy_audio(4)
    slow = Pipe(audio)
    with ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(engine.transcribe, slow, **QUICK)
        assert slow.asked.wait(PATIENCE)
        meanwhile = engine.transcribe(Pipe(audio, flowing=True), **QUICK)
        assert not blocked.done()
        slow.flowing.set()
        assert outline(blocked.result(PATIENCE)) == outline(meanwhile)


def _slow_source_on_ranks():
    sources = [Pipe(toy_audio(4)), toy_audio(8, 1), "gone.wav"]
    options = {"temperature": (0, 0.4), "beam_size": 2, "word_timestamps": True, "on_error": lambda *_: None}

    def release_at_the_others_end(number, seconds):
        if (number, seconds) == (1, 8):
            sources[0].flowing.set()

    split = list(toy_engine(tp=2).transcribe_many(sources, on_progress=release_at_the_others_end, **options))
    assert sources[0].asked.is_set() == (torch.distributed.get_rank() == 0)
    whole = toy_engine(tp=1).transcribe_many([Pipe(toy_audio(4), flowing=True), *sources[1:]], **options)
    return [[transcript and outline(transcript) for transcript in results] for results in (split, whole)]


def test_two_ranks_build_one_batch_around_a_slow_source_and_a_missing_one():
    for split, whole in run_ranks(2, _slow_source_on_ranks):
        assert split == whole
        assert split[2] is None


def _cancels_on_ranks():
    engine, rank = endless_engine(tp=2), torch.distributed.get_rank()
    by_first, by_second = (Windows(engine, window[None], max_new_tokens=20) for window in FEATURES[:2])
    take_steps(engine, 3)
    [by_first, by_second][rank].cancel()
    take_steps(engine, 1)
    assert isinstance(by_first.error, JobError)
    assert running(engine) == by_second.searches
    whole = endless_engine(tp=1)
    assert same_results(finish(engine, by_second), decode(whole, FEATURES[1:2], max_new_tokens=20))

    long = Windows(engine, FEATURES, max_new_tokens=20)
    take_steps(engine, 5)
    assert same_results(decode(engine, FEATURES[:1], max_new_tokens=20), decode(whole, FEATURES[:1], max_new_tokens=20))
    assert not any(long.results)
    assert same_results(finish(engine, long), decode(whole, FEATURES, max_new_tokens=20))

    segments = engine.segments(toy_audio(60), max_new_tokens=9, **QUICK)
    next(segments)
    segments.close()
    assert same_results(decode(engine, FEATURES, max_new_tokens=3), decode(whole, FEATURES, max_new_tokens=3))
    assert not running(engine)
    assert not engine._scheduler._requests


def test_rank_0_alone_decides_what_is_cancelled_or_held():
    run_ranks(2, _cancels_on_ranks)
