import itertools

import pytest

from shardwright import WhisperEngine
from shardwright.speech.engine import feed
from shardwright.speech.whisper.decoding.context import Result
from shardwright.speech.whisper.decoding.search import Search
from tests.speech.whisper.requests import ReadOnDemand
from tests.speech.whisper.toy import START, toy_audio, toy_engine

TINY = "openai/whisper-tiny"


@pytest.fixture(scope="session")
def tiny():
    return WhisperEngine.from_pretrained(TINY, device="cpu", dtype="fp32")


@pytest.fixture(scope="session")
def processor():
    from transformers import WhisperProcessor

    return WhisperProcessor.from_pretrained(TINY)


@pytest.fixture(scope="session")
def stock():
    from transformers import WhisperForConditionalGeneration

    return WhisperForConditionalGeneration.from_pretrained(TINY).eval().requires_grad_(False)


@pytest.fixture
def instant_audio(monkeypatch):
    """Audio is there whenever it is asked for, so the order of the work does not depend on any thread."""
    monkeypatch.setattr(feed, "ReadAhead", ReadOnDemand)


@pytest.fixture
def scripted(monkeypatch, instant_audio):
    """Transcribe with given tokens for each window. Gives the transcript, and each window's start and earlier text."""
    create = Search.__init__

    def run(script, seconds, engine=None, **options):
        answers = itertools.chain(script, itertools.repeat(script[-1]))
        searches = []

        def create_answered(search, **fields):
            create(search, **fields)
            answer = next(answers)
            sure = {"temperature": 0.0, "avg_logprob": -0.1, "compression_ratio": 1.0, "no_speech_prob": 0.0}
            given = answer if isinstance(answer, dict) else {"tokens": answer}
            search.result = lambda *_: Result(logprobs=[0.0] * len(given["tokens"]), **sure | given)
            searches.append(search)

        monkeypatch.setattr(Search, "__init__", create_answered)
        transcript = (engine or toy_engine()).transcribe(toy_audio(seconds), "en", **options)
        return transcript, [(s.seed / 16000, s.prompt[1 : s.prompt.index(START)]) for s in searches]

    return run
