"""The engine, the server and the writers work with a model that is not a Whisper."""

import dataclasses
import json
import threading

import pytest
from starlette.testclient import TestClient

from shardwright import OptionError, SpeechEngine, WhisperEngine
from shardwright.speech.engine.recording import Recording
from shardwright.speech.notice import Notice
from shardwright.speech.server.access import Access
from shardwright.speech.server.app import make_app
from shardwright.speech.server.limits import Limits
from shardwright.speech.server.live import LiveStreams
from shardwright.speech.server.worker import Worker
from tests.speech.engine.beeps import BeepModel, beeps
from tests.speech.server.running import TRANSCRIPTIONS, wav

TUNE = ["low", "high", "middle", "middle", "high", "low", "low", "middle", "high", "low"]
WRITTEN = {
    "txt": "low high\n",
    "srt": "1\n00:00:00,000 --> 00:00:01,500\nlow high\n\n",
    "vtt": "WEBVTT\n\n00:00.000 --> 00:01.500\nlow high\n\n",
    "tsv": "start\tend\ttext\n0\t1500\tlow high\n",
    "md": "(0:00:00) low high\n",
}


def file_of(*names):
    return wav((beeps(*names) * 32767).astype("<i2").tobytes())


@pytest.fixture
def engine():
    return SpeechEngine(BeepModel(), batch_size=2)


@pytest.fixture
def client(engine):
    limits = Limits()
    worker = Worker(engine, limits)
    client = TestClient(
        make_app(worker, LiveStreams(worker, limits), "beeps", Access(None), limits), "http://127.0.0.1"
    )
    thread = threading.Thread(target=worker.run)
    thread.start()
    yield client
    worker.stop()
    thread.join()


@pytest.fixture
def post(client):
    return lambda file, **fields: client.post(TRANSCRIPTIONS, files={"file": file}, data=fields)


def test_files_of_several_windows_come_whole_in_order_and_on_time(engine, tmp_path):
    (tmp_path / "tune.wav").write_bytes(file_of(*TUNE))
    long, short = engine.transcribe_many([tmp_path / "tune.wav", beeps("high")])
    words = [(word.word.strip(), word.start) for segment in long.segments for word in segment.words]
    assert words == list(zip(TUNE, range(10), strict=True))
    assert [segment.id for segment in long.segments] == [0, 1, 2]
    assert (long.text, long.language, long.duration) == (" ".join(TUNE), "en", 10)
    assert short.text == "high"
    assert tuple(engine.segments(tmp_path / "tune.wav")) == long.segments


@pytest.mark.parametrize("format", [*WRITTEN, "json"])
def test_every_writer_does_without_whispers_measures(engine, format):
    written = engine.transcribe(beeps("low", "high")).render(format)
    if format == "json":
        (segment,) = json.loads(written)["segments"]
        assert list(segment) == ["id", "start", "end", "text", "tokens", "words", "checksums"]
        assert segment["text"] == " low high"
    else:
        assert written == WRITTEN[format]


def test_the_server_answers_in_every_form(post):
    assert post(file_of(*TUNE), prompt="Beeps.").json()["text"] == " ".join(TUNE)
    assert post(file_of("low", "high"), response_format="srt").text == WRITTEN["srt"]
    assert '"delta": "low high"' in post(file_of("low", "high"), stream="true").text
    segments = post(file_of("low", "high"), response_format="verbose_json").json()["segments"]
    assert segments == [{"id": 0, "start": 0, "end": 1.5, "text": " low high", "tokens": []}]
    assert post(file_of("low"), language="de").status_code == 400


def test_notices_are_in_every_form_of_answer(post, monkeypatch):
    doubt = Notice(kind="doubted", start=0.0, end=1.0, message="It may be « haut ».\r\nX: y")
    loss = Notice(kind="lost", start=1.0, end=1.5, message="A piece is missing.")
    assert "shardwright-notices" not in post(file_of("low")).headers
    result = Recording.result
    notices = (*[doubt] * 99, loss)
    monkeypatch.setattr(Recording, "result", lambda self: dataclasses.replace(result(self), notices=notices))
    for format in ("text", "srt", "vtt", "json", "verbose_json"):
        answer = post(file_of("low"), response_format=format)
        assert answer.headers["shardwright-notice-count"] == "100"
        assert len(answer.headers["shardwright-notices"]) < 3100
        assert [Notice(**each) for each in json.loads(answer.headers["shardwright-notices"])[:2]] == [loss, doubt]
        if "json" in format:
            assert tuple(Notice(**each) for each in answer.json()["notices"]) == notices
    done = json.loads(post(file_of("low"), stream="true").text.split("data: ")[-1])
    assert tuple(Notice(**each) for each in done["notices"]) == notices


def test_health_fails_for_as_long_as_the_model_does(client, post, monkeypatch):
    def fail(model):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with monkeypatch.context() as patch:
        patch.setattr(BeepModel, "step", fail)
        assert post(file_of("low")).status_code == 500
        assert client.get("/health").status_code == 503
        assert client.get("/health").json()["status"] == "failing"
    assert client.get("/health").json()["status"] == "ok"


def test_a_requests_text_is_not_tokenised_on_the_models_thread(post, monkeypatch):
    threads = []
    context = BeepModel.context
    monkeypatch.setattr(BeepModel, "context", lambda *a: threads.append(threading.current_thread().name) or context(*a))
    assert post(file_of("low"), prompt="Beeps. " * 40_000).status_code == 200
    assert {name.partition("_")[0] for name in threads} == {"shardwright-client"}


def test_a_model_that_cannot_detect_a_language_names_none(engine, monkeypatch):
    def nameless(model, context, window, prior):
        return (yield from transcribe(model, context, window, prior))._replace(language=None)

    transcribe = BeepModel.transcribe
    monkeypatch.setattr(BeepModel, "transcribe", nameless)
    monkeypatch.setattr(BeepModel, "language", lambda model, given: None)
    transcript = engine.transcribe(beeps(*TUNE))
    assert transcript.text == " ".join(TUNE)
    assert transcript.language is None
    assert {segment.language for segment in transcript.segments} == {None}
    assert "None" not in transcript.render("json")


def test_what_a_family_leaves_out_is_refused(engine):
    with pytest.raises(OptionError, match="live audio"):
        engine.stream()


def test_a_whisper_loads_as_the_subclass():
    assert type(SpeechEngine.from_pretrained("tiny", device="cpu")) is WhisperEngine
