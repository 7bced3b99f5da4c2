"""OpenAI's realtime API, through its own client. Every event is held to the client's types."""

import base64
import contextlib
import io
import json

import av
import numpy as np
import pytest
from openai.types.beta.realtime import TranscriptionSessionUpdatedEvent
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from websockets.exceptions import ConnectionClosedError, InvalidStatus

from shardwright.speech.audio import load_audio
from shardwright.speech.coverage import bare_words
from shardwright.speech.server.decoding import Defaults
from tests.speech.engine.beeps import beeps
from tests.speech.recognizer.pitches import Pitches, pitch_engine
from tests.speech.server.running import TRANSCRIPTIONS, in_process, pcm, wav

EVENT = TypeAdapter(RealtimeServerEvent)
LOGPROBS = "item.input_audio_transcription.logprobs"
LUNCH = bare_words("Can you call me back after lunch?")
SECOND = bytes(32000)
AT_16K = {"type": "audio/pcm", "rate": 16000}


def converted(samples, codec="pcm_s16le", rate=24000):
    """16-bit samples at 16 kHz, as FFmpeg writes them in another raw format."""
    with av.open(buffer := io.BytesIO(), "w", codec.removeprefix("pcm_")) as container:
        stream = container.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.frombuffer(samples, "<i2")[None], "s16", "mono")
        frame.sample_rate = 16000
        container.mux(stream.encode(frame) + stream.encode(None))
    return buffer.getvalue()


class Session:
    """Keeps all the events that it has read."""

    def __init__(self, send, receive):
        self.send = send
        self._receive = receive
        self.events = []

    def update(self, include=None, **fields):
        session = {"type": "transcription", "audio": {"input": fields}} | ({"include": include} if include else {})
        self.send({"type": "session.update", "session": session})

    def append(self, data, size=9601):
        for start in range(0, len(data), size):
            audio = base64.b64encode(data[start : start + size]).decode()
            self.send({"type": "input_audio_buffer.append", "audio": audio})

    def commit(self):
        self.send({"type": "input_audio_buffer.commit"})

    def until(self, kind):
        while True:
            self.events.append(event := json.loads(self._receive()))
            if "audio" not in event.get("session", {}) or event["session"]["audio"]["input"]["format"] != AT_16K:
                EVENT.validate_python(event, strict=True)  # Its types know one rate.
            if event["type"].endswith(kind):
                return event
            assert event["type"] != "error", event

    def all(self, kind):
        return [event for event in self.events if event["type"].endswith(kind)]


@contextlib.contextmanager
def connected(server, **keywords):
    with server.client() as client, client.realtime.connect(**keywords) as connection:
        yield Session(connection.send, connection.recv_bytes)


@pytest.fixture
def session(server):
    with connected(server, extra_query={"intent": "transcription"}) as session:
        yield session


def test_the_server_finds_the_turns_and_their_deltas_add_up(session):
    session.update(include=[LOGPROBS], transcription={"model": "gpt-transcribe", "languages": ["en", "de"]})
    first = SECOND + pcm(1) + 2 * SECOND
    session.append(converted(first + pcm(3) + SECOND))
    turns = [session.until("completed") for _ in range(2)]
    assert "late again" in turns[0]["transcript"]
    assert turns[1]["transcript"] == "My sister keeps a small boat on the lake."
    for turn in turns:
        own = [event for event in session.events if event.get("item_id") == turn["item_id"]]
        started, stopped, committed, _ = (event for event in own if "delta" not in event)
        deltas = [event for event in own if "delta" in event]
        assert "".join(event["delta"] for event in deltas) == turn["transcript"]
        assert [each for event in deltas for each in event["logprobs"]] == turn["logprobs"]
        assert "".join(each["token"] for each in turn["logprobs"]) == turn["transcript"]
        assert turn["languages"] == [{"code": "en"}]
        assert turn["usage"]["seconds"] == (stopped["audio_end_ms"] - started["audio_start_ms"]) / 1000
    assert committed["previous_item_id"] == turns[0]["item_id"]
    assert started["audio_start_ms"] == pytest.approx(len(first) / 32 - 300, abs=250)
    assert stopped["audio_end_ms"] == pytest.approx(len(first + pcm(3)) / 32 + 500, abs=400)


@pytest.mark.parametrize(("format", "codec"), [("audio/pcmu", "pcm_mulaw"), ("audio/pcma", "pcm_alaw")])
def test_a_telephones_audio_is_transcribed_when_it_is_committed(session, format, codec):
    session.update(format={"type": format}, turn_detection=None)
    session.append(converted(pcm(5) + SECOND, codec, 8000), 160)
    session.commit()
    turn = session.until("completed")
    assert bare_words(turn["transcript"]) == LUNCH
    assert turn["usage"]["seconds"] == pytest.approx(len(pcm(5) + SECOND) / 32000, abs=0.01)
    assert not session.all("speech_started")


def test_deltas_come_before_the_commit_and_cleared_audio_leaves_no_trace(server):
    with connected(server, model="gpt-live-transcribe") as session:
        assert session.until("created")["session"]["audio"]["input"]["turn_detection"] is None
        session.append(converted(pcm(1, 2)), 1 << 20)
        cleared = session.until("delta")["item_id"]
        session.send({"type": "input_audio_buffer.clear"})
        session.until("cleared")
        session.events.clear()
        session.append(converted(pcm(5)))
        session.commit()
        assert bare_words(session.until("completed")["transcript"]) == LUNCH
        assert cleared not in [event.get("item_id") for event in session.events]


def test_each_turn_has_its_own_language(session, real_speech):
    german = (load_audio(real_speech / "fleurs" / "fleurs-de-001.ogg")[:96000] * 32767).astype("<i2").tobytes()
    session.update(format=AT_16K, turn_detection=None, transcription={"languages": ["en", "de"]})
    for samples in (pcm(1), german, pcm(5)):
        session.append(samples)
        session.commit()
    turns = [session.until("completed") for _ in range(3)]
    assert [turn["languages"] for turn in turns] == [[{"code": code}] for code in ("en", "de", "en")]
    assert "Wasser" in turns[1]["transcript"]
    assert bare_words(turns[2]["transcript"]) == LUNCH


def test_an_update_changes_only_what_it_names(session):
    def after(**fields):
        session.update(**fields)
        return session.until("updated")["session"]["audio"]["input"]

    after(transcription={"language": "de", "prompt": "Hallo."}, turn_detection={"type": "server_vad", "threshold": 0.7})
    now = after(transcription={"languages": ["fr", "es"]}, noise_reduction={"type": "near_field"})
    assert now["transcription"] == {"languages": ["fr", "es"], "prompt": "Hallo."}
    assert (now["turn_detection"]["threshold"], now["noise_reduction"]) == (0.7, None)
    pause = after(turn_detection={"type": "semantic_vad", "eagerness": "low"})["turn_detection"]
    assert (pause["type"], pause["silence_duration_ms"]) == ("server_vad", 2000)
    assert after(transcription={"model": "gpt-live-transcribe"})["turn_detection"] is None


def updating(**fields):
    return {"type": "session.update", "session": {"type": "transcription", "audio": {"input": fields}}}


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        ({"type": "input_audio_buffer.commit"}, "empty"),
        ({"type": "input_audio_buffer.append", "audio": "not base64!"}, "base64"),
        ({"type": "input_audio_buffer.append"}, "base64"),
        ({"type": "response.create"}, "only transcribes"),
        ({"type": "session.update", "session": {"type": "realtime", "instructions": "Hi."}}, "only transcribes"),
        ({"type": "session.update", "session": {"include": ["all"]}}, "logprobs"),
        ({"type": "session.update", "session": []}, "object"),
        (updating(format={"type": "audio/opus"}), "audio/pcmu"),
        (updating(format={"type": "audio/pcm", "rate": 7}), "Hz"),
        (updating(turn_detection=None, transcription={"language": "klingon"}), "klingon"),
        (updating(transcription={"keywords": ["word " * 300]}), "keywords has"),
        (updating(transcription={"prompt": {"text": "Hi."}}), "prompt must be text"),
        (updating(transcription={"beam_size": 64}), "limit of 10"),
        (updating(turn_detection={"type": "server_vad", "threshold": 5}), "0 to 1"),
        (updating(turn_detection={"silence": 5}), "'silence'"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_mistake_is_an_error_that_changes_nothing(server, event, cause):
    with server.live("", "/v1/realtime") as socket:
        session = Session(lambda event: socket.send(json.dumps(event)), socket.recv)
        session.send(event | {"event_id": "mine"})
        error = session.until("error")["error"]
        assert cause in error["message"]
        assert error["event_id"] == "mine"
        session.update()
        assert session.until("updated")["session"] == session.events[0]["session"]


@pytest.mark.parametrize("message", [b"\x00\x01\xff", "end", "[]", "[" * 99999, '{"type": []}'], ids=len)
def test_what_is_no_event_is_an_error(server, message):
    with server.live("", "/v1/realtime") as socket:
        socket.send(message)
        assert Session(None, socket.recv).until("error")["error"]["code"] == "invalid_event"


def test_floats_end_the_session_with_their_name(session):
    session.append((np.frombuffer(pcm(1), "<i2") / 32768).astype("<f4").tobytes(), 1 << 20)
    assert "Float32" in session.until("error")["error"]["message"]
    with pytest.raises(ConnectionClosedError, match="1008"):
        session.until("anything")


def test_the_beta_clients_update_is_understood(server):
    client = server.client().with_options(websocket_base_url=f"ws://127.0.0.1:{server.port}/v1")
    with client, client.beta.realtime.connect(model="whisper-1") as connection:
        fields = {"input_audio_format": "g711_ulaw", "input_audio_transcription": {"language": "en"}}
        connection.transcription_session.update(session=fields)
        connection.recv()
        updated = connection.recv()
    assert isinstance(updated, TranscriptionSessionUpdatedEvent)
    assert updated.session.input_audio_format == "g711_ulaw"
    assert updated.session.input_audio_transcription.language == "en"


def test_an_idle_session_gets_its_open_turn_and_frees_its_place(strict):
    strict.wait_for(streams=0)
    with connected(strict) as session:
        with pytest.raises(InvalidStatus, match="429"):
            strict.live().__enter__()
        session.append(converted(pcm(3))[:-24000], 1 << 20)
        assert "small boat" in session.until("completed")["transcript"]
        with pytest.raises(ConnectionClosedError, match="idle for 2 seconds"):
            session.until("anything")
    strict.wait_for(streams=0)


@contextlib.contextmanager
def hearing_pitches(**attributes):
    """A session of manual commits with another family of model, whose right text is known."""
    with (
        in_process(pitch_engine(**attributes), defaults=Defaults(options={"vad_filter": False})) as client,
        client.websocket_connect("/v1/realtime") as socket,
    ):
        session = Session(socket.send_json, socket.receive_text)
        session.update(include=[LOGPROBS], format=AT_16K, turn_detection=None)
        yield client, session


def tune(*words):
    return (beeps(*words) * 32767).astype("<i2").tobytes()


@pytest.mark.parametrize("timed", [True, False])
def test_each_commit_has_its_own_words_though_they_repeat(timed):
    turns = [["low", "high"], ["high"], ["high"], [], ["middle", "low", "low"]]
    with hearing_pitches(timed=timed) as (client, session):
        for words in turns:
            session.append(tune(*words) if words else SECOND)
            session.commit()
        found = [session.until("completed") for _ in turns]
        uploaded = client.post(TRANSCRIPTIONS, files={"file": wav(tune("low", "high"))}, data={"include[]": "logprobs"})
    assert [turn["transcript"].split() for turn in found] == turns
    assert [each["token"] for each in found[0]["logprobs"]] == ["lo", "w", " hi", "gh"]
    assert uploaded.json()["logprobs"] == found[0]["logprobs"]


def test_a_turn_that_breaks_the_model_fails_alone(monkeypatch):
    with hearing_pitches() as (_, session):
        with monkeypatch.context() as patch:
            patch.setattr(Pitches, "recognize", lambda *_: 1 / 0)
            session.append(tune("low"))
            session.commit()
            assert session.until("failed")["error"]["type"] == "server_error"
        session.append(tune("high"))
        session.commit()
        assert session.until("completed")["transcript"] == "high"


def test_an_update_within_a_turn_loses_no_word():
    with hearing_pitches() as (_, session):
        session.update(transcription={"language": "en"})
        session.append(tune("low"))
        session.update(transcription={"language": "de"})
        session.append(tune("high", "middle"))
        session.commit()
        turn = session.until("completed")
    assert turn["transcript"] == "low high middle"
    assert turn["languages"] == [{"code": "de"}, {"code": "en"}]
