"""Requests and sources whose every move a test decides."""

import io
import itertools
import threading
import wave

import torch

from shardwright.speech.engine.request import Request
from shardwright.speech.whisper.decoding.search import Search
from shardwright.speech.whisper.decoding.state import SearchState
from tests.speech.whisper.toy import END, toy_engine, toy_features, toy_model

FEATURES = toy_features(4)
QUICK = {"language": "en", "timestamps": False, "temperature": 0}
PATIENCE = 120  # Seconds after which a wait for another thread counts as a hang.
# Greedy and sampled searches of one row share a batch. So do the beam searches, and the searches of three samples.
MIXTURE = [
    {},
    {"timestamps": True},
    {"temperature": 0.7, "seed": 3},
    {"temperature": 1.0, "timestamps": True, "max_initial_timestamp": 0.1},
    {"suppress_tokens": list(range(200)), "suppress_blank": False},
    {"repetition_penalty": 0.4, "max_new_tokens": 14},
    {"no_repeat_ngram_size": 1, "task": "translate", "check_every": 3},
    {"beam_size": 3},
    {"beam_size": 3, "timestamps": True, "patience": 2.0, "length_penalty": 0.3},
    {"beam_size": 3, "repetition_penalty": 0.4, "no_repeat_ngram_size": 2, "max_new_tokens": 9},
    {"temperature": 0.5, "best_of": 3},
    {"temperature": 1.5, "best_of": 3, "timestamps": True},
]
PROMPTS = [("en", []), (None, [9, 8, 7]), ("fr", list(range(30, 49))), (None, []), ("de", [5])]


class Windows(Request):
    """Log-mel windows, added to the engine's scheduler. `prompts` has a language and earlier tokens for each."""

    def __init__(self, engine, features, prompts=None, client=None, **options):
        super().__init__(client)
        context = engine.model.context({"temperature": 0.0, "timestamps": False, **options})
        self.results = [None] * len(features)
        self.searches = [
            Search(
                context=context,
                features=window.detach,
                language=language,
                previous=previous,
            )
            for window, (language, previous) in zip(features, prompts or [("en", [])] * len(features), strict=True)
        ]
        for number, search in enumerate(self.searches):
            self.run(self.decode(number, search))
        engine.submit(self)

    def decode(self, number, search):
        result, _ = yield from search.run()
        self.note(number, result)

    def note(self, number, result):
        self.results[number] = result
        if all(self.results):
            self.finish()


def endless_engine(**keywords):
    """Its searches write exactly `max_new_tokens` tokens."""
    model = toy_model()
    model.proj_out.weight[END, 0] = -100
    return toy_engine(model, **keywords)


def take_steps(engine, count):
    for _ in range(count):
        engine._scheduler.step()


def mixture(engine, features):
    """Yield a new request for each of `MIXTURE`, with one window and one of `PROMPTS`."""
    for options, window, prompt in zip(MIXTURE, itertools.cycle(features), itertools.cycle(PROMPTS)):
        yield Windows(engine, window[None], [prompt], **options)


def results_alone(engine, requests):
    """The results of lazily made `requests`, each of which has the engine to itself."""
    return [result for request in requests for result in finish(engine, request)]


def finish(engine, *requests):
    """Take steps until all of `requests` have succeeded, and give their results."""
    engine.run_until(lambda: all(request.done for request in requests))
    assert not any(request.error for request in requests)
    return [result for request in requests for result in request.results]


def decode(engine, features, prompts=None, **options):
    """The results of windows that have the engine to themselves."""
    return finish(engine, Windows(engine, features, prompts, **options))


def begun(engine, slots, **options):
    """The state of `slots` like searches before their first token."""
    search = Search(context=engine.model.context({"temperature": 0.0, **options}), features=None, language="en")
    state = SearchState.zeros(slots, search.width, 9, engine.model.assets.vocabulary.size, torch.device("cpu"))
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
    models = (engine.model, engine._scheduler.pools.spare)
    return [search for model in models for batch in model.batches.values() for search in batch.searches]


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


class BrokenPipe(Pipe):
    """It flows, and then fails in place of its end."""

    def __init__(self, samples):
        super().__init__(samples, flowing=True)

    def read(self, size):
        if size and self._bytes.tell() > 0.9 * len(self._bytes.getbuffer()):
            raise OSError("the line went dead")
        return super().read(size)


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
