import contextlib
import json
import threading

import pytest
from openai.types.audio import TranscriptionDiarized, TranscriptionTextDoneEvent, TranscriptionTextSegmentEvent
from starlette.testclient import TestClient

from shardwright import SpeechEngine
from shardwright.speech.server.access import Access
from shardwright.speech.server.app import make_app
from shardwright.speech.server.limits import Limits
from shardwright.speech.server.live import LiveStreams
from shardwright.speech.server.worker import Worker
from tests.speech.engine.beeps import BeepModel
from tests.speech.engine.test_seam import file_of
from tests.speech.speakers.test_engine import TALK


@contextlib.contextmanager
def serving(speaker_model):
    worker = Worker(SpeechEngine(BeepModel()), Limits(), str(speaker_model))
    app = make_app(worker, LiveStreams(worker, Limits()), "beeps", Access(None), Limits())
    client = TestClient(app, "http://127.0.0.1")

    def post(route="transcriptions", **fields):
        data = {"response_format": "diarized_json", "chunking_strategy": "auto", **fields}
        return client.post(f"/v1/audio/{route}", files={"file": file_of(*TALK)}, data=data)

    thread = threading.Thread(target=worker.run)
    thread.start()
    try:
        yield post
    finally:
        worker.stop()
        thread.join()


@pytest.fixture(scope="module")
def post(toy_models):
    with serving(toy_models) as post:
        yield post


def test_the_answer_and_its_events_are_what_openais_client_expects(post):
    answer = TranscriptionDiarized.model_validate(post().json(), strict=True)
    assert (answer.text.split(), answer.duration) == (TALK, len(TALK))
    said = {(segment.speaker, word) for segment in answer.segments for word in segment.text.split()}
    assert said == {("A", "high"), ("B", "low"), ("C", "middle")}
    *events, last = (json.loads(event.removeprefix("data: ")) for event in post(stream="true").text.split("\n\n")[:-1])
    streamed = [TranscriptionTextSegmentEvent.model_validate(event, strict=True).model_dump() for event in events]
    assert streamed == [segment.model_dump() for segment in answer.segments]
    assert TranscriptionTextDoneEvent.model_validate(last).text == answer.text


def test_a_count_is_kept(post):
    assert {segment["speaker"] for segment in post(num_speakers="2").json()["segments"]} == {"A", "B"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"num_speakers": "two"}, "whole number"),
        ({"num_speakers": "0"}, "at least 1"),
        ({"num_speakers": "2", "response_format": "json"}, "needs the response_format"),
        ({"route": "translations"}, "not for translations"),
        ({"speaker_model": "mine.onnx"}, "does not support 'speaker_model'"),
    ],
)
def test_a_mistake_is_named(post, fields, cause):
    response = post(**fields)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_a_server_without_its_speaker_models_names_no_path_and_still_transcribes(tmp_path, caplog):
    with serving(tmp_path) as post:
        response = post()
        assert response.status_code == 503
        assert str(tmp_path) not in response.text
        assert str(tmp_path) in caplog.text
        assert post(response_format="json").json()["text"].split() == TALK
