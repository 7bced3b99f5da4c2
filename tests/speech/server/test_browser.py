"""Web pages in a real browser, from an origin that is named and from one that is not."""

import base64
import contextlib
import json
import os
import queue
import re
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.speech.server.running import CLIPS, pcm, running, wav

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium")]

KEY = "b3Blbi/sesame+=="  # As `openssl rand -base64` writes one.
MANUAL = re.search(r"```js\n(.*?)```", (CLIPS.parents[1] / "docs/speech/serving.md").read_text("utf-8"), re.DOTALL)[1]
SCRIPT = """
const given = await (await fetch("/given")).json();
const bytes = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
const key = given.key;
const file = new Blob([bytes(given.wav)]);
const attempt = (work) => work().catch((error) => `refused: ${error.name}`);

function converse(path, protocols, messages, last) {
  return new Promise((resolve) => {
    const socket = new WebSocket(`ws://127.0.0.1:8000${path}`, protocols);
    let heard = "";
    socket.onopen = () => messages.forEach((message) => socket.send(message));
    socket.onmessage = ({ data }) => (heard += data).includes(last) && resolve(heard);
    socket.onclose = ({ code }) => resolve(`refused: ${code}`);
  });
}

function upload(headers) {
  const body = new FormData();
  body.set("file", file);
  return fetch("http://127.0.0.1:8000/v1/audio/transcriptions", { method: "POST", headers, body });
}

const offered = ["realtime", `openai-insecure-api-key.${encodeURIComponent(key)}`];
const events = [
  { type: "session.update", session: { audio: { input: { format: { type: "audio/pcm", rate: 16000 } } } } },
  { type: "input_audio_buffer.append", audio: given.pcm },
].map((event) => JSON.stringify(event));
const found = {
  manual: await attempt(async () => { MANUAL; return text; }),
  wrong_key: await attempt(async () => (await upload({ Authorization: "Bearer wrong" })).status),
  realtime: await converse("/v1/realtime", offered, events, "transcription.completed"),
  live: await converse("/v1/audio/live", offered, [bytes(given.pcm), "end"], '"done"'),
  no_key: await converse("/v1/realtime", [], [], "session.created"),
};
await fetch("/found", { method: "POST", body: JSON.stringify(found) });
""".replace("MANUAL", MANUAL)


class Site(ThreadingHTTPServer):
    """Serves the page, and takes what it found."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Pages)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.found = queue.Queue()
        self.pages = {}

    def visit(self, server, profile):
        samples = pcm(1) + bytes(32000)
        audio = {"pcm": base64.b64encode(samples).decode(), "wav": base64.b64encode(wav(samples)).decode()}
        script = SCRIPT.replace(":8000", f":{server.port}")
        self.pages = {"/": f'<script type="module">{script}</script>', "/given": json.dumps({"key": KEY, **audio})}
        flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking"]
        flags += ["disable-component-update", "disable-sync", "no-proxy-server", f"user-data-dir={profile}"]
        flags.append("host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            flags.append("no-sandbox")
        command = [CHROMIUM, *(f"--{flag}" for flag in flags), self.origin]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as browser:
            try:
                return self.found.get(timeout=180)
            finally:
                browser.terminate()


class Pages(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(self.server.pages.get(self.path, "").encode())

    def do_POST(self):
        self.server.found.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.do_GET()


@contextlib.contextmanager
def site():
    with Site() as served:
        threading.Thread(target=served.serve_forever).start()
        try:
            yield served
        finally:
            served.shutdown()


@pytest.mark.parametrize("key", [KEY, None], ids=["with a key", "without"])
def test_a_named_page_is_served_and_another_is_refused(tmp_path, key):
    with site() as named, site() as other, running(tmp_path, f"--allow-origin={named.origin}/", key=key) as server:
        served = named.visit(server, tmp_path / "first")
        refused = other.visit(server, tmp_path / "second")
    for route in ("manual", "realtime", "live"):
        assert "office" in served[route], route
    assert served["wrong_key"] == (401 if key else 200)
    assert ("session.created" in served["no_key"]) == (key is None)
    assert set(refused.values()) == {"refused: TypeError", "refused: 1006"}
    assert "sesame" not in server.log
