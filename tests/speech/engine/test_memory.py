"""What the engine holds on to, and what it must not share with its caller."""

import gc
import weakref

import numpy as np
import pytest
import torch

from shardwright.speech.whisper.family import Whisper
from shardwright.speech.whisper.model.slots import Slots
from tests.speech.whisper.toy import outline, toy_audio, toy_engine


def test_a_generator_may_fill_one_buffer_again_and_again():
    engine, clips = toy_engine(), [toy_audio(2, seed) for seed in range(6)]
    expected = list(map(outline, engine.transcribe_many(clips, temperature=0.0)))

    def refilled(buffer):
        for clip in clips:
            np.asarray(buffer)[:] = clip
            yield buffer

    assert len(set(map(repr, expected))) > 1
    for buffer in (np.zeros_like(clips[0]), torch.zeros(len(clips[0]))):
        assert list(map(outline, engine.transcribe_many(refilled(buffer), temperature=0.0))) == expected


def test_one_at_a_time_a_generator_may_close_each_file(example_speech):
    def opened():
        for name in ("clip-3.flac", "clip-5.flac"):
            with open(example_speech / name, "rb") as file:
                yield file

    assert all(each.duration > 1 for each in toy_engine(batch_size=1).transcribe_many(opened(), temperature=0.0))


def test_a_full_device_gets_its_caches_back_while_the_error_is_held(monkeypatch):
    caches = []

    def fail(slots):
        caches.append(weakref.ref(slots._buffers.self_kv))
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Slots, "step", fail)
    with pytest.raises(torch.OutOfMemoryError) as held:
        toy_engine(compile=False).transcribe(toy_audio(2))
    gc.collect()
    assert held.value
    assert caches[0]() is None


def test_streams_reserve_a_slot_each_and_a_server_its_batch_and_the_spare_slots(monkeypatch):
    reserved = []
    monkeypatch.setattr(Whisper, "needs_reserve", lambda *_: True)
    monkeypatch.setattr(Whisper, "reserve", lambda model, context, jobs: reserved.append(jobs))
    engine = toy_engine(batch_size=16)
    with engine.stream("en"), engine.stream("en"):
        pass
    engine.stream("en").close()
    engine.reserve(engine.model.context({}))
    assert reserved == [1, 2, 1, 16, 4]
