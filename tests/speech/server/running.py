"""A real `shardwright serve` on loopback, and ways to talk to it."""

import contextlib
import http.client
import io
import json
import os
import re
import subprocess
import sys
import threading
import time
import wave
from dataclasses import dataclass
from pathlib import Path

import av
import openai
from starlette.testclient import TestClient
from websockets.sync.client import connect

from shardwright.speech.audio import load_audio
from shardwright.speech.server.access import Access
from shardwright.speech.server.app import make_app
from shardwright.speech.server.limits import Limits
from shardwright.speech.server.live import LiveStreams
from shardwright.speech.server.worker import Worker

CLIPS = Path(__file__).parents[3] / "examples" / "speech"
CLIP = CLIPS / "clip-1.flac"
KEY = "open-sesame"
PAGE = "http://localhost:5173"
MODEL = {"device": "cpu", "quantize": "int8"}
TRANSCRIPTIONS = "/v1/audio/transcriptions"
FORM = {"Content-Type": "multipart/form-data; boundary=edge"}


@dataclass
class Server:
    process: subprocess.Popen
    folder: Path
    key: str | None
    port: int = 0

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def authorization(self):
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    def client(self, key=None):
        url = f"http://127.0.0.1:{self.port}/v1"
        return openai.OpenAI(base_url=url, api_key=key or self.key or "unused", max_retries=0)

    def transcribe(self, file=CLIP, **fields):
        with self.client() as client:
            return client.audio.transcriptions.create(model="whisper-1", file=file, **fields)

    def begin(self, headers, body=b"", method="POST", path=TRANSCRIPTIONS):
        """A connection on which the headers, and as much of a body as is given, have been sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.putrequest(method, path, skip_host="Host" in headers)
        for name, value in (self.authorization | headers).items():
            connection.putheader(name, value)
        connection.endheaders(body)
        return contextlib.closing(connection)

    def begin_upload(self, audio, sent=None, **fields):
        body = form(audio, **fields)
        return self.begin(FORM | {"Content-Length": len(body)}, body[:sent])

    def get(self, path, **headers):
        with self.begin(headers, method="GET", path=path) as connection:
            return answer(connection)

    def live(self, query="language=en", path="/v1/audio/live", **keywords):
        keywords.setdefault("additional_headers", self.authorization)
        return connect(f"ws://127.0.0.1:{self.port}{path}?{query}", proxy=None, **keywords)

    def wait_for(self, requests=0, streams=0):
        until(lambda: self.get("/health")[1] == {"status": "ok", "requests": requests, "streams": streams})


@contextlib.contextmanager
def running(folder, *flags, key=None):
    """It works in an empty folder, which also takes its temporary files."""
    work = folder / "work"
    work.mkdir()
    environment = {name: value for name, value in os.environ.items() if name != "SHARDWRIGHT_API_KEY"}
    environment |= {"TMPDIR": str(work)} | ({"SHARDWRIGHT_API_KEY": key} if key else {})
    model = [f"--{name}={value}" for name, value in MODEL.items()]
    command = [sys.executable, "-m", "shardwright", "serve", "--model=tiny", "--port=0", *model, *flags]
    with open(folder / "log", "w") as log, subprocess.Popen(command, cwd=work, env=environment, stderr=log) as process:
        try:
            server = Server(process, folder, key)
            until(lambda: "/v1\n" in server.log or process.poll() is not None)
            assert process.poll() is None, server.log
            server.port = int(re.search(r"Listening on http://127\.0\.0\.1:(\d+)/v1", server.log)[1])
            yield server
        finally:
            process.kill()
    assert "Traceback" not in server.log, server.log


@contextlib.contextmanager
def in_process(engine, **keywords):
    """A client of the app for `engine`, with no socket. The `keywords` are the worker's."""
    limits = Limits()
    worker = Worker(engine, limits, **keywords)
    app = make_app(worker, LiveStreams(worker, limits), "model", Access(None), limits)
    thread = threading.Thread(target=worker.run)
    thread.start()
    try:
        yield TestClient(app, "http://127.0.0.1", headers={"Host": "127.0.0.1"})
    finally:
        worker.stop()
        thread.join()


def until(condition):
    """Counted in tries and not in seconds, which a busy machine would use up."""
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    raise AssertionError("It never happened.")


def answer(connection):
    response = connection.getresponse()
    return response.status, json.load(response)


def form(audio, **fields):
    head = '--edge\r\nContent-Disposition: form-data; name="{}"{}\r\n\r\n'
    texts = "".join(f"{head.format(name, '')}{value}\r\n" for name, value in fields.items())
    return (texts + head.format("file", '; filename="talk"')).encode() + audio + b"\r\n--edge--\r\n"


def pcm(*numbers):
    """The example clips with these numbers, one after another."""
    return b"".join((load_audio(CLIPS / f"clip-{n}.flac") * 32767).astype("<i2").tobytes() for n in numbers)


def wav(samples):
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(samples)
    return buffer.getvalue()


def encoded(samples, format, codec, **options):
    with av.open(buffer := io.BytesIO(), "w", format, options=options) as container:
        stream = container.add_stream(codec, 16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
        frame.sample_rate = 16000
        container.mux(stream.encode(frame) + stream.encode(None))
    return buffer.getvalue()


def spoken(messages):
    return "".join(word["word"] for message in messages for word in message.get("words", ()))
