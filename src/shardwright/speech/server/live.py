"""Live audio over a WebSocket: samples come in binary messages, and words go back as JSON."""

from __future__ import annotations

import asyncio
import contextlib

import numpy as np
from starlette.websockets import WebSocket, WebSocketDisconnect

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.engine.live import Stream, Update
from shardwright.speech.server.answers import as_refusal, error_body
from shardwright.speech.server.fields import refuse_unknown
from shardwright.speech.server.limits import Limits, Places, Refusal
from shardwright.speech.server.samples import SampleCheck
from shardwright.speech.server.waiting import first_of, unless_idle
from shardwright.speech.server.worker import Decoding, Worker
from shardwright.speech.transcript.writers import live_fields

MAX_MESSAGE_BYTES = 1 << 24
_BACKLOG_BYTES = 1 << 20  # Half a minute at 16 kHz. Past it nothing is read, so TCP holds the sender back.
_SAMPLE_BYTES = 2
_CLOSE_CODES = {500: 1011, 503: 1012}  # An internal error, and a restart. Any other is the client's fault:
_POLICY_VIOLATION = 1008
_REASON_BYTES = 123


class LiveStreams:
    """All of a server's WebSockets."""

    def __init__(self, worker: Worker, limits: Limits) -> None:
        self.places = Places("live streams", limits.max_streams)
        self._worker = worker
        self._limits = limits
        self._stopping = asyncio.Event()

    async def serve(self, socket: WebSocket) -> None:
        """One stream, from its handshake to its close."""
        query = socket.query_params
        refuse_unknown(query, ("language", "prompt", "sample_rate", "model"))
        rate = query.get("sample_rate", str(SAMPLE_RATE))
        options = {"sample_rate": int(rate) if rate.isdecimal() and len(rate) < 10 else rate}
        decoding = Decoding(query.get("language") or None, query.get("prompt", ""), options)
        with (
            self.places.take(),
            contextlib.closing(await self._worker.stream(decoding)) as stream,
            contextlib.suppress(WebSocketDisconnect),
        ):
            await socket.accept()
            check = SampleCheck(options["sample_rate"])
            await _Session(socket, stream, check, self._limits, self._worker).run(self._stopping)

    async def finish(self) -> None:
        """Read no more, and return when every stream has been sent the words of what was read."""
        self._stopping.set()
        while self.places.taken:
            await asyncio.sleep(0.05)


class _Session:
    """Reads on while the model works, so that a stream that falls behind catches up in one larger step."""

    def __init__(self, socket: WebSocket, stream: Stream, check: SampleCheck, limits: Limits, worker: Worker) -> None:
        self._socket = socket
        self._stream = stream
        self._limits = limits
        self._worker = worker
        self._check: SampleCheck | None = check  # Until there are words, which show that it is audio.
        self._backlog = bytearray()
        self._arrived = asyncio.Event()
        self._taken = asyncio.Event()
        self._ended = False
        self._refusal: Refusal | None = None

    async def run(self, stopping: asyncio.Event) -> None:
        try:
            await first_of(self._listen(stopping), self._transcribe())
        except WebSocketDisconnect:
            return
        except Exception as error:
            self._refusal = as_refusal(error)
        if self._refusal is None:
            return await self._socket.close()
        with contextlib.suppress(Refusal):  # It does not read either.
            await self._send(error_body(self._refusal))
            # A client that is still sending sees only this.
            reason = str(self._refusal).encode()[:_REASON_BYTES].decode(errors="ignore")
            await self._socket.close(_CLOSE_CODES.get(self._refusal.status, _POLICY_VIOLATION), reason)

    async def _listen(self, stopping: asyncio.Event) -> None:
        """It ends only if the client leaves. However the audio ends, what came of it is transcribed."""
        try:
            await first_of(self._read_audio(), _refuse_when(stopping))
        except Refusal as refusal:
            self._refusal = refusal
        self._ended = True
        self._arrived.set()
        while True:
            await self._receive()

    async def _read_audio(self) -> None:
        while isinstance(message := await unless_idle(self._receive(), self._limits), bytes):
            self._backlog += message
            self._arrived.set()
            while len(self._backlog) >= _BACKLOG_BYTES:
                self._taken.clear()
                await self._taken.wait()
        if message != "end":
            raise Refusal(400, "Send 16-bit samples in binary messages, and then the text message 'end'.")

    async def _receive(self) -> bytes | str:
        message = await self._socket.receive()
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        return message["text"] if message.get("bytes") is None else message["bytes"]

    async def _transcribe(self) -> None:
        pending = ""
        while not self._ended or len(self._backlog) >= _SAMPLE_BYTES:
            if len(self._backlog) < _SAMPLE_BYTES:
                self._arrived.clear()
                await self._arrived.wait()
                continue
            update = await self._worker.in_thread(self._feed, self._take())
            if update.words or update.pending != pending:
                pending = update.pending
                await self._tell("update", update)
        await self._tell("done", await self._worker.in_thread(self._finish))

    def _feed(self, data: bytes) -> Update:
        if self._check is not None:
            self._check.feed(data)
        update = self._stream.feed(np.frombuffer(bytearray(data), "<i2"))
        if update.words:
            self._check = None
        return update

    def _finish(self) -> Update:
        update = self._stream.finish()
        if self._check is not None and not update.words:
            self._check.feed(b"", last=True)
        return update

    def _take(self) -> bytes:
        """The whole samples that have come. A message may end in the middle of one."""
        size = min(len(self._backlog), _BACKLOG_BYTES) // _SAMPLE_BYTES * _SAMPLE_BYTES
        samples = bytes(self._backlog[:size])
        del self._backlog[:size]
        self._taken.set()
        return samples

    async def _tell(self, kind: str, update: Update) -> None:
        await self._send({"type": kind, "words": list(map(live_fields, update.words)), "pending": update.pending})

    async def _send(self, body: dict[str, object]) -> None:
        await unless_idle(self._socket.send_json(body), self._limits)


async def _refuse_when(stopping: asyncio.Event) -> None:
    await stopping.wait()
    raise Refusal(503, "The server is shutting down.", code="shutting_down")
