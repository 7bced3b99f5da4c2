import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosedError, InvalidStatus

from tests.speech.server.running import encoded, pcm, spoken


def converse(server, samples, size, query="language=en"):
    with server.live(query) as socket:
        for start in range(0, len(samples), size):
            socket.send(samples[start : start + size])
        socket.send("end")
        return [json.loads(message) for message in socket]


def test_words_come_before_the_audio_ends(server):
    with server.live() as socket:
        socket.send(pcm(1) + bytes(64000))
        update = json.loads(socket.recv())
        socket.send("end")
        assert [json.loads(message) for message in socket] == [{"type": "done", "words": [], "pending": ""}]
    assert update["type"] == "update"
    assert "late again" in spoken([update])
    assert set(update["words"][0]) == {"word", "start", "end", "probability"}


def test_streams_share_the_model_and_a_message_may_end_within_a_sample(server):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda number: converse(server, pcm(number), 7777), [1, 3])
    assert "late again" in spoken(first)
    assert "boat" not in spoken(first)
    assert "small boat" in spoken(second)


def test_a_backlog_drops_no_audio(server):
    messages = converse(server, pcm(1) + bytes(100 * 32000) + pcm(3), 500_000)
    boat = next(word for message in messages for word in message["words"] if "boat" in word["word"])
    assert "late again" in spoken(messages)
    assert 0 < boat["start"] - 100 - len(pcm(1)) / 32000 < len(pcm(3)) / 32000


def test_the_sample_rate_is_honoured(server):
    messages = converse(server, np.frombuffer(pcm(1), "<i2").repeat(3).tobytes(), 1 << 20, "sample_rate=48000")
    assert "late again" in spoken(messages)
    assert max(word["end"] for message in messages for word in message["words"]) <= len(pcm(1)) / 32000 + 0.01


@pytest.mark.parametrize(
    "query", ["language=klingon", "sample_rate=fast", "sample_rate=7", "beam_size=500", "mode=lanes"]
)
def test_a_bad_query_fails_the_handshake_with_its_cause(server, query):
    with pytest.raises(InvalidStatus, match="400") as raised:
        server.live(query).__enter__()
    assert query.partition("=")[0] in json.loads(raised.value.response.body)["error"]["message"]


def test_other_text_is_an_error(server):
    with server.live() as socket:
        socket.send('{"audio": "AAAA"}')
        assert json.loads(socket.recv())["type"] == "done"
        assert "binary messages" in json.loads(socket.recv())["error"]["message"]
        with pytest.raises(ConnectionClosedError, match="1008"):
            socket.recv()


@pytest.mark.parametrize(("cause", "seconds"), [("Float32", 3), ("Float32", 0.1), ("WebM", 3)])
def test_another_format_is_an_error_that_names_it(server, cause, seconds):
    samples = np.frombuffer(pcm(1), "<i2")[8000 : 8000 + int(16000 * seconds)]
    data = (samples / 32768).astype("<f4").tobytes() if cause == "Float32" else encoded(samples, "webm", "libopus")
    with server.live() as socket:
        socket.send(data)
        if seconds < 1:
            socket.send("end")
        assert cause in json.loads(socket.recv())["error"]["message"]
        with pytest.raises(ConnectionClosedError, match=f"1008.*{cause}"):
            socket.recv()
