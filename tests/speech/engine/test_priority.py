"""Live and short work goes first, long work still ends, and paused work waits. All is counted in steps."""

import math
from collections import Counter

import pytest

from shardwright.speech.engine import live, scheduler
from shardwright.speech.engine.request import Client, Request
from shardwright.speech.whisper.decoding.batch import SearchBatch
from tests.speech.whisper.requests import (
    FEATURES,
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
from tests.speech.whisper.toy import outline, toy_audio

BRIEF = {**QUICK, "max_new_tokens": 12}
HOUR = 3600


@pytest.fixture
def cost(monkeypatch):
    """The model's work: searches begun, and tokens for each."""
    counts = Counter()
    admit = SearchBatch.admit
    step = SearchBatch.step
    monkeypatch.setattr(SearchBatch, "admit", lambda b, new: counts.update(begun=len(new)) or admit(b, new))
    monkeypatch.setattr(SearchBatch, "step", lambda b: counts.update(tokens=len(b.searches)) or step(b))
    return counts


def cost_of(cost, work):
    before = cost.copy()
    work()
    return cost - before


def long_uploads(engine, count, windows=FEATURES):
    return [Windows(engine, windows, client=Client(HOUR), max_new_tokens=30) for _ in range(count)]


@pytest.mark.parametrize("steps", [0, 3, 20])
@pytest.mark.parametrize("kind", [{"seconds": 5}, {"live": True}, {}], ids=str)
def test_beside_sixteen_long_uploads_urgent_work_costs_what_it_costs_alone(cost, kind, steps):
    engine = endless_engine()
    results = []

    def short():
        results.extend(decode(engine, FEATURES[:1], client=Client(**kind), max_new_tokens=9))

    alone = cost_of(cost, short)
    long_uploads(engine, 16)
    take_steps(engine, steps)
    assert cost_of(cost, short) == alone
    assert same_results(results[:1], results[1:])


@pytest.mark.parametrize(("uploads", "passes"), [(0, 4), (2, 2)])
def test_a_stream_makes_half_as_many_passes_while_long_work_waits_for_them(monkeypatch, uploads, passes):
    monkeypatch.setattr(live, "_TOLERATED_LAG", math.inf)
    engine = endless_engine()
    long_uploads(engine, uploads)
    made = []

    def serve_all(task):
        made.append(engine.submit(task))
        engine.run_until(lambda: task.done)
        return task

    stream = live.Stream(serve_all, engine.model, engine.model.context({"timestamps": False, "temperature": 0}), "en")
    for piece in toy_audio(2).reshape(4, -1):
        stream.feed(piece)
    assert len(made) == passes


@pytest.mark.usefixtures("instant_audio")
@pytest.mark.parametrize("known", [False, True])
def test_a_long_array_is_long_work_at_once_and_a_file_after_its_first_windows(cost, known):
    engine = endless_engine()
    alone = cost_of(cost, lambda: decode(engine, FEATURES[:1], max_new_tokens=9))
    segments = engine.segments(toy_audio(61) if known else Pipe(toy_audio(61), flowing=True), **BRIEF)
    next(segments)
    take_steps(engine, 3)
    assert running(engine)
    assert cost_of(cost, lambda: decode(engine, FEATURES[:1], max_new_tokens=9)) == alone


class Polled(Request):
    def __init__(self, on_poll):
        super().__init__(Client(HOUR))
        self.on_poll = on_poll

    def poll(self, wanted):
        self.on_poll()
        return []


def test_long_work_detects_no_voice_and_starts_nothing_once_urgent_work_has_come(cost):
    engine = endless_engine()
    polls = []
    short = []

    def on_poll():
        polls.append(None)
        if not short:
            short.append(Windows(engine, FEATURES[:1], max_new_tokens=9))

    long_uploads(engine, 1)
    for _ in range(5):
        engine.submit(Polled(on_poll))
    take_steps(engine, 1)
    finish(engine, *short)
    assert len(polls) == 1
    assert cost["begun"] == 1
    take_steps(engine, 1)
    assert len(polls) == 6


def test_long_work_waits_a_moment_for_a_short_requests_audio_but_not_for_good(monkeypatch):
    engine = endless_engine()
    long_uploads(engine, 1)
    engine.submit(Request())
    monkeypatch.setattr(scheduler, "_READING_SECONDS", HOUR)
    take_steps(engine, 3)
    assert not running(engine)
    monkeypatch.setattr(scheduler, "_READING_SECONDS", 0)
    take_steps(engine, 1)
    assert running(engine)


@pytest.mark.parametrize(("batch_size", "flood"), [(1, 1), (1, 3), (4, 1), (4, 9)])
def test_long_work_ends_under_a_flood_of_short_work(batch_size, flood, monkeypatch):
    monkeypatch.setattr(scheduler, "_MOST_HELD", 20)
    engine = endless_engine(batch_size=batch_size)
    long = Windows(engine, FEATURES[:3], client=Client(HOUR), max_new_tokens=4)
    shorts = []
    for _ in range(400):
        shorts = [short for short in shorts if not short.done]
        shorts += [Windows(engine, FEATURES[:1], max_new_tokens=5) for _ in range(flood - len(shorts))]
        take_steps(engine, 1)
        assert len(running(engine)) <= batch_size + 1
        if long.done:
            break
    assert long.done
    assert same_results(long.results, decode(endless_engine(), FEATURES[:3], max_new_tokens=4))


def test_a_live_pass_goes_before_a_queue_of_short_clips():
    engine = endless_engine(batch_size=1)
    shorts = [Windows(engine, FEATURES[:1], max_new_tokens=4) for _ in range(9)]
    take_steps(engine, 1)
    decode(engine, FEATURES[:1], client=Client(live=True), max_new_tokens=4)
    assert sum(short.done for short in shorts) == 1


@pytest.mark.usefixtures("instant_audio")
@pytest.mark.parametrize("seconds", [2, 30])
def test_a_generator_that_nobody_reads_costs_other_calls_nothing_and_goes_on_later(cost, seconds):
    engine = endless_engine(batch_size=4)
    sources = [toy_audio(2), *(toy_audio(12, seed) for seed in range(5))]
    expected = list(map(outline, engine.transcribe_many(sources, **BRIEF)))

    def other():
        engine.transcribe(toy_audio(seconds), **BRIEF)

    alone = cost_of(cost, other)
    paused = engine.transcribe_many(sources, **BRIEF)
    first = next(paused)
    assert running(engine)
    assert cost_of(cost, other) == alone
    assert list(map(outline, [first, *paused])) == expected


@pytest.mark.usefixtures("instant_audio")
def test_two_generators_read_in_turns_start_no_window_more_than_twice(cost):
    engine = endless_engine(batch_size=4)
    sources = [toy_audio(2, seed) for seed in range(12)]
    expected = list(map(outline, engine.transcribe_many(sources, **BRIEF)))
    alone = cost.pop("begun")
    pairs = list(zip(*(engine.transcribe_many(sources, **BRIEF) for _ in range(2)), strict=True))
    assert [list(map(outline, each)) for each in zip(*pairs, strict=True)] == [expected] * 2
    assert cost["begun"] <= 4 * alone
