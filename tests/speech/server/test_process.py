import json

import pytest
from websockets.exceptions import ConnectionClosedError

from tests.speech.server.running import CLIP, answer, form, pcm, running, spoken, until
from tests.speech.server.test_realtime import connected, converted


def test_sigterm_finishes_what_is_in_flight(tmp_path):
    with (
        running(tmp_path) as server,
        server.begin_upload(CLIP.read_bytes(), sent=999) as upload,
        server.live() as live,
        connected(server, model="gpt-live-transcribe") as session,
    ):
        session.append(converted(pcm(5)))
        session.update()
        session.until("updated")
        live.send(pcm(3))
        messages = [json.loads(live.recv())]
        server.wait_for(requests=1, streams=2)
        server.process.terminate()
        until(lambda: "Finishing" in server.log)
        with pytest.raises(ConnectionClosedError, match="1012"):
            messages.extend(map(json.loads, live))
        assert [message["type"] for message in messages[-2:]] == ["done", "error"]
        assert "lake" in spoken(messages)
        assert "lunch" in session.until("completed")["transcript"]
        with pytest.raises(ConnectionClosedError, match="1012"):
            session.until("anything")
        upload.send(form(CLIP.read_bytes())[999:])
        assert "late again" in answer(upload)[1]["text"]
        assert server.process.wait() == 0
