"""An error, a signal, a fork or a forgotten call harms nobody else, and loses nothing in silence."""

import multiprocessing
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shardwright import JobError
from shardwright.speech.engine.recording import Recording
from shardwright.speech.notice import Notice
from shardwright.speech.whisper.decoding.batch import SearchBatch
from tests.speech.whisper.requests import (
    FEATURES,
    PATIENCE,
    QUICK,
    Windows,
    decode,
    endless_engine,
    finish,
    same_results,
    take_steps,
)
from tests.speech.whisper.toy import outline, toy_audio, toy_engine


@pytest.mark.parametrize("place", [0, 2])
@pytest.mark.parametrize("method", ["admit", "step"])
def test_a_broken_step_fails_only_the_caller_who_breaks_it_alone(method, place, monkeypatch):
    engine = endless_engine()
    expected = decode(engine, FEATURES, max_new_tokens=20)
    original = getattr(SearchBatch, method)

    def fail(batch, *new):
        result = original(batch, *new)
        slots = [slot for slot, search in enumerate(batch.searches) if search.context.options.seed == 13]
        if slots and (new or batch._state.step[slots[0]] > 9):
            raise MemoryError("planted")
        return result

    monkeypatch.setattr(SearchBatch, method, fail)
    requests = [Windows(engine, FEATURES, max_new_tokens=20, seed=13 * (number == place)) for number in range(3)]
    culprit = requests.pop(place)
    assert same_results(finish(engine, *requests), expected * 2)
    with pytest.raises(MemoryError, match="planted"):
        culprit.result()


def test_callers_who_fit_only_apart_all_get_their_results(monkeypatch):
    engine = endless_engine()
    expected = decode(engine, FEATURES[:1], max_new_tokens=9)
    step = SearchBatch.step

    def fail(batch):
        if len(batch.searches) > 1:
            raise torch.OutOfMemoryError
        return step(batch)

    monkeypatch.setattr(SearchBatch, "step", fail)
    requests = [Windows(engine, FEATURES[:1], max_new_tokens=9) for _ in range(4)]
    assert same_results(finish(engine, *requests), expected * 4)


def test_an_interruption_within_the_model_is_raised_and_every_job_starts_again(monkeypatch):
    engine = endless_engine()
    expected = decode(engine, FEATURES, max_new_tokens=9)
    requests = [Windows(engine, FEATURES, max_new_tokens=9) for _ in range(2)]
    take_steps(engine, 4)

    def fail(batch):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SearchBatch, "step", fail)
        finish(engine, *requests)
    assert same_results(finish(engine, *requests), expected * 2)


@pytest.mark.skipif(threading.current_thread() is not threading.main_thread(), reason="signals need the main thread")
@pytest.mark.parametrize("method", ["poll", "receive", "deliver"])
def test_ctrl_c_within_another_threads_request_stops_only_the_main_threads_call(method, monkeypatch):
    engine = endless_engine()
    audio = toy_audio(20, 1)
    expected = outline(engine.transcribe(audio, **QUICK))
    original = getattr(Recording, method)
    others = []
    struck = []

    def interrupted(recording, *arguments):
        if not others:
            others.append(pool.submit(engine.transcribe, audio, **QUICK))
        if recording.source is audio and threading.current_thread() is threading.main_thread() and not struck:
            struck.append(None)
            signal.raise_signal(signal.SIGINT)
        return original(recording, *arguments)

    monkeypatch.setattr(Recording, method, interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as pool:
            mine = Recording(toy_audio(600), engine.model.context({"timestamps": False}), "en")
            with pytest.raises(KeyboardInterrupt):
                engine.submit(mine).result()
            assert outline(others[0].result(PATIENCE)) == expected
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)


def in_child(function):
    """What `function` gives or raises after a fork."""
    context = multiprocessing.get_context("fork")
    answers, sender = context.Pipe()

    def run():
        try:
            sender.send(function())
        except JobError as error:
            sender.send(str(error))

    (child := context.Process(target=run)).start()
    try:
        assert answers.poll(PATIENCE), "The child hangs."
        return answers.recv()
    finally:
        child.kill()
        child.join()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_after_a_fork_the_child_gets_its_text_or_an_error_that_names_the_fork(monkeypatch):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        engine = toy_engine()

        def transcribe():
            torch.ones(1 << 20).sin()  # Large enough for OpenMP's threads.
            return outline(engine.transcribe(toy_audio(2), **QUICK))

        expected = transcribe()
        begun = engine.segments(toy_audio(60), mode="sequential", **QUICK)
        next(begun)
        assert in_child(transcribe) == expected
        assert "fork" in in_child(lambda: list(begun))
        assert next(begun).start > 0
        with monkeypatch.context() as patch:
            patch.setattr(engine._scheduler, "_stepper", object())
            assert "fork" in in_child(transcribe)
        assert transcribe() == expected
    finally:
        torch.set_num_threads(threads)


def test_leaving_a_stream_with_words_in_it_raises_them_unless_they_are_dropped_on_purpose(caplog):
    engine = toy_engine()
    with engine.stream("en", temperature=0) as stream:
        stream.feed(toy_audio(0.4))
        last = "".join(word.word for word in stream.finish().words).strip()
    assert last
    with pytest.raises(JobError, match="finish") as raised, engine.stream("en", temperature=0) as stream:
        stream.feed(toy_audio(0.4))
    assert repr(last) in str(raised.value)
    with pytest.raises(ZeroDivisionError), engine.stream("en") as stream:
        pending = stream.feed(toy_audio(0.6)).pending.strip()
        raise ZeroDivisionError
    assert repr(pending) in caplog.text
    with engine.stream("en") as stream:
        stream.feed(toy_audio(0.4))
        stream.close()
    with engine.stream("en") as stream:
        pass
    assert stream.closed


def test_lost_sound_is_logged_unless_the_caller_takes_the_notices(monkeypatch, caplog):
    notices = [Notice(kind=kind, start=0, end=1, message=f"It was {kind}.") for kind in ("lost", "doubted")]
    take = Recording.take

    def take_with_notices(recording):
        progress = take(recording)
        return progress._replace(notices=notices if progress.done else [])

    monkeypatch.setattr(Recording, "take", take_with_notices)
    engine = toy_engine()
    engine.transcribe(toy_audio(1), **QUICK)
    list(engine.segments(toy_audio(1), **QUICK))
    assert caplog.messages == ["the array: It was lost."] * 2
    taken = []
    list(engine.transcribe_many([toy_audio(1)], on_notice=lambda _, notice: taken.append(notice), **QUICK))
    assert taken == notices
    assert len(caplog.messages) == 2
