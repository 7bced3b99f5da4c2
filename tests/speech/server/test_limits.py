import io
import json
import select
import socket as sockets

import av
import numpy as np
import openai
import pytest
from websockets.exceptions import ConnectionClosedError, InvalidStatus

from tests.speech.server.running import CLIP, FORM, answer, form, pcm, spoken, wav


@pytest.fixture(autouse=True)
def at_rest(strict):
    strict.wait_for(requests=0, streams=0)


def code(connection):
    status, body = answer(connection)
    return status, body["error"]["code"]


def matroska(*pieces):
    """Samples that start at given seconds, in a file that states no length, as a browser records."""
    with av.open(buffer := io.BytesIO(), "w", "matroska", options={"live": "1"}) as container:
        stream = container.add_stream("pcm_s16le", 16000, layout="mono")
        for start, samples in pieces:
            for offset in range(0, len(samples) // 2, 1600):
                piece = np.frombuffer(samples, "<i2")[None, offset : offset + 1600]
                frame = av.AudioFrame.from_ndarray(piece, "s16", "mono")
                frame.sample_rate = 16000
                frame.pts = start * 16000 + offset
                container.mux(stream.encode(frame))
    return buffer.getvalue()


def test_a_large_upload_is_refused_before_it_is_sent(strict):
    with strict.begin(FORM | {"Content-Length": 2_000_001}) as connection:
        assert code(connection) == (413, "upload_too_large")


def test_a_chunked_upload_is_refused_once_it_is_too_large(strict):
    body = form(bytes(2_100_000))
    with strict.begin(FORM | {"Transfer-Encoding": "chunked"}, b"%x\r\n%b\r\n" % (len(body), body)) as connection:
        assert code(connection) == (413, "upload_too_large")


def test_the_client_hears_the_refusal_though_it_sends_everything_first(strict):
    with pytest.raises(openai.APIStatusError, match="limit of 2 MB") as raised:
        strict.transcribe(bytes(30_000_000))
    assert raised.value.status_code == 413


def test_a_recording_may_reach_the_limit_but_not_pass_it(strict):
    assert strict.transcribe(wav(bytes(20 * 32000))).usage.seconds == 20
    with strict.begin_upload(wav(bytes(20 * 32000 + 320))) as connection:
        assert code(connection) == (413, "audio_too_long")


def test_a_long_recording_is_refused_before_any_is_transcribed_though_it_states_no_length(strict):
    # The language would be refused if the request got as far as the model.
    with strict.begin_upload(matroska((0, pcm(1) * 8)), language="klingon") as connection:
        assert code(connection) == (413, "audio_too_long")


def test_the_limit_holds_for_what_is_decoded(strict):
    with strict.begin_upload(matroska((0, pcm(1)), (50, pcm(2)))) as connection:
        assert code(connection) == (413, "audio_too_long")


def test_a_full_queue_refuses_at_once_and_has_room_when_a_client_leaves(strict):
    with strict.begin_upload(CLIP.read_bytes(), sent=999), strict.begin_upload(CLIP.read_bytes(), sent=999):
        strict.wait_for(requests=2)
        with pytest.raises(openai.RateLimitError, match="limit of 2 requests"):
            strict.transcribe()
    strict.wait_for(requests=0)
    assert "late again" in strict.transcribe().text


def test_streams_are_counted_until_they_leave(strict):
    with strict.live() as socket:
        with pytest.raises(InvalidStatus, match="429"):
            strict.live().__enter__()
        socket.send(pcm(1, 2))
    strict.wait_for(streams=0)


def test_idle_clients_are_let_go_and_a_stream_still_gets_its_words(strict):
    messages = []
    with strict.begin_upload(CLIP.read_bytes(), sent=999) as upload, strict.live() as socket:
        socket.send(pcm(1))
        with pytest.raises(ConnectionClosedError, match="1008"):
            messages.extend(map(json.loads, socket))
        assert code(upload) == (408, "idle")
    assert messages[-1]["error"]["code"] == "idle"
    assert "office" in spoken(messages)


def test_a_trickle_buys_no_time_and_a_slow_steady_upload_is_answered(strict):
    def closed(connection):
        try:
            return not connection.recv(9999)
        except ConnectionResetError:
            return True

    body = form(CLIP.read_bytes())
    silent, half, answered = (sockets.create_connection(("127.0.0.1", strict.port), 120) for _ in range(3))
    with silent, half, answered, strict.begin_upload(CLIP.read_bytes(), sent=999) as trickle:
        with strict.begin(FORM | {"Content-Length": len(body)}) as steady:
            answered.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            reply = b""
            while not reply.endswith(b"}"):
                reply += answered.recv(9999)
            for connection in (half, answered):
                connection.sendall(b"POST /v1/audio/transcriptions HTTP/1.1\r\nX-")
            sent = 0
            dripping = [half, answered, trickle.sock]
            while dripping:
                assert sent < len(body)
                steady.send(body[sent : sent + 2000])
                sent += 2000
                ended = select.select(dripping, [], [], 0.5)[0]
                dripping = [connection for connection in dripping if connection not in ended]
                for connection in dripping:
                    connection.send(b"x")
            steady.send(body[sent:])
            assert answer(steady)[0] == 200
        assert code(trickle) == (408, "idle")
        assert [closed(connection) for connection in (silent, half, answered)] == [True] * 3


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("keywords[]", ["word " * 49_000] * 2),
        ("keywords[]", ["word " * 200] * 30),
        ("keywords", [""] * 400),
        ("prompt", ["word " * 40_000] * 2),
        ("model", ["m" * 5000]),
        ("timestamp_granularities[]", ["word"] * 100),
        ("unheard_of", ["x"]),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_too_much_text_is_refused_by_its_name_before_the_rest_is_sent(strict, name, values):
    part = '--edge\r\nContent-Disposition: form-data; name="{}"\r\n\r\n{}\r\n'
    body = "".join(part.format(name, value) for value in values).encode()
    with strict.begin(FORM | {"Content-Length": 1_900_000}, body) as connection:
        status, refusal = answer(connection)
    assert status == 400
    assert name in refusal["error"]["message"]
    assert refusal["error"]["param"] == name.removesuffix("[]")


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("application/x-www-form-urlencoded", b"prompt=" + b"a" * 99_999),
        (FORM["Content-Type"], b"--edge\r\nX-Long: " + b"a" * 99_999),
        ("multipart/form-data", b"--edge\r\n"),
    ],
    ids=["urlencoded", "header", "no boundary"],
)
def test_a_body_that_is_no_proper_form_is_refused_before_the_rest_is_sent(strict, kind, body):
    with strict.begin({"Content-Type": kind, "Content-Length": 1_900_000}, body) as connection:
        assert answer(connection)[0] == 400


def test_keywords_that_the_model_has_no_room_for_are_refused_under_that_name(strict):
    with pytest.raises(openai.BadRequestError, match=r"keywords has \d+ tokens") as raised:
        strict.transcribe(extra_body={"keywords": ["a rather long phrase"] * 100})
    assert raised.value.param == "keywords"
