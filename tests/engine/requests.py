"""Requests and sources whose every move a test decides."""

import functools
import io
import threading
import wave

import torch

from shardwright.engine.scheduler import Request
from shardwright.engine.search import Search
from shardwright.engine.state import SearchState

PATIENCE = 120  # Seconds after which a wait for another thread counts as a hang.


class Windows(Request):
    """Log-mel windows, added to the engine's scheduler. `prompts` has a language and earlier tokens for each."""

    def __init__(self, engine, features, prompts=None, client=None, **options):
        super().__init__(client)
        rules = engine._rules({"temperature": 0.0, "timestamps": False, **options})
        self.results = [None] * len(features)
        self.searches = [
            Search(
                rules=rules,
                features=window.detach,
                on_result=functools.partial(self.note, number),
                language=language,
                context=context,
            )
            for number, (window, (language, context)) in enumerate(
                zip(features, prompts or [("en", [])] * len(features), strict=True)
            )
        ]
        self.waiting.extend(self.searches)
        engine._scheduler.add(self)

    def note(self, number, result, reread):
        self.results[number] = result
        if all(self.results):
            self.finish()


def finish(engine, *requests):
    """Take steps until all of `requests` are done."""
    engine._scheduler.wait(lambda: all(request.done for request in requests))


def decode(engine, features, prompts=None, **options):
    """The results of windows that have the engine to themselves."""
    request = Windows(engine, features, prompts, **options)
    finish(engine, request)
    assert request.error is None
    return request.results


def begun(engine, slots, **options):
    """The state of `slots` like searches before their first token."""
    search = Search(rules=engine._rules({"temperature": 0.0, **options}), features=None, on_result=None, language="en")
    state = SearchState.zeros(slots, search.width, 9, engine._assets.vocabulary.size, torch.device("cpu"))
    for slot in range(slots):
        search.begin(state[slot])
    return state


def same_results(ours, theirs):
    """Whether they differ by rounding at most."""
    return all(
        (a.tokens, a.temperature, a.ended) == (b.tokens, b.temperature, b.ended)
        and abs(a.avg_logprob - b.avg_logprob) < 1e-3
        and abs(a.no_speech_prob - b.no_speech_prob) < 1e-4
        for a, b in zip(ours, theirs, strict=True)
    )


def running(engine):
    """The searches that hold a slot."""
    return [search for batch in engine._scheduler._batches.values() for search in batch.searches]


def readers_end():
    """Whether all the threads that read audio come to their end."""
    readers = [thread for thread in threading.enumerate() if thread.name == "shardwright-audio"]
    for thread in readers:
        thread.join(PATIENCE)
    return not any(thread.is_alive() for thread in readers)


class Pipe:
    """`samples` as a WAV file, whose reader is held up until `flowing` is set."""

    def __init__(self, samples, flowing=False):
        self.flowing = threading.Event()
        self.asked = threading.Event()
        self._bytes = io.BytesIO()
        with wave.open(self._bytes, "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes((samples * 32767).astype("<i2").tobytes())
        self._bytes.seek(0)
        if flowing:
            self.flowing.set()

    def read(self, size):
        self.asked.set()
        assert self.flowing.wait(PATIENCE)
        return self._bytes.read(size)


class ReadOnDemand:
    """Stands in for `ReadAhead`, as a reader that is always ahead."""

    def __init__(self, items, depth, on_item):
        self.exhausted = False
        self.close = items.close
        self._items = items

    def take(self):
        item = next(self._items, None)
        self.exhausted = item is None
        return item
