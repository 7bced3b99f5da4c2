import asyncio
import contextlib
import io
import threading

import pytest

from shardwright.speech.server.decoding import Decoding
from shardwright.speech.server.limits import Limits, Refusal
from shardwright.speech.server.worker import Worker
from shardwright.speech.whisper.decoding.batch import SearchBatch
from tests.speech.recognizer.pitches import Pitches, pitch_engine
from tests.speech.server.running import pcm, until, wav


@pytest.fixture
def worker(engine):
    worker = Worker(engine, Limits())
    (thread := threading.Thread(target=worker.run)).start()
    yield worker
    worker.stop()
    thread.join()


async def first_segment(worker, samples):
    async with contextlib.aclosing(worker.transcribe(io.BytesIO(wav(samples)), Decoding(languages=["en"]))) as results:
        return await anext(results)


def test_a_request_that_is_given_up_takes_no_more_windows(worker, engine, monkeypatch):
    windows, admit = [], SearchBatch.admit
    monkeypatch.setattr(
        SearchBatch, "admit", lambda batch, searches: (windows.extend(searches), admit(batch, searches))
    )
    asyncio.run(first_segment(worker, pcm(*range(1, 9)) * 12))
    until(lambda: not engine._scheduler._requests)
    assert 1 <= len(windows) < 6


def test_the_models_thread_survives_a_failed_step(worker, monkeypatch):
    def fail(batch):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(SearchBatch, "step", fail)
        asyncio.run(first_segment(worker, pcm(1)))
    assert asyncio.run(worker.works())
    assert "late again" in asyncio.run(first_segment(worker, pcm(1))).text


@pytest.fixture
def pitch_worker():
    """It has a model that must be told its language, and takes no prompt."""
    worker = Worker(pitch_engine(needs_language=True), Limits())
    (thread := threading.Thread(target=worker.run)).start()
    yield worker
    worker.stop()
    thread.join()


def test_a_model_that_needs_a_language_passes_its_trial_after_a_failure(pitch_worker, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Pitches, "recognize", lambda *_: 1 / 0)
        asyncio.run(first_segment(pitch_worker, pcm(1)))
    assert asyncio.run(pitch_worker.works())


def test_a_field_that_the_model_cannot_honour_is_refused_by_its_own_name(pitch_worker):
    with pytest.raises(Refusal, match=r"^prompt='Dear all' cannot be honoured.* takes .*keywords") as refusal:
        asyncio.run(pitch_worker.stream(Decoding(languages=["en"], prompt="Dear all")))
    assert refusal.value.param == "prompt"
