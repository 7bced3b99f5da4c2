import io
import json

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
