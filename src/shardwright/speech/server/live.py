"""Live audio over a WebSocket: samples come in binary messages, and words go back as JSON."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from starlette.websockets import WebSocket, WebSocketDisconnect

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.engine.live import Stream, Update
from shardwright.speech.server.answers import as_refusal, error_body
from shardwright.speech.server.decoding import HINTS, LIVE_OPTIONS, read_decoding
from shardwright.speech.server.limits import Limits, Places, Refusal
from shardwright.speech.server.realtime.session import RealtimeSession
from shardwright.speech.server.samples import SampleCheck
from shardwright.speech.server.sockets import Peer
from shardwright.speech.server.values import Values, refuse_unknown
from shardwright.speech.server.waiting import first_of
from shardwright.speech.server.worker import Worker
from shardwright.speech.transcript.writers import live_fields

_BACKLOG_BYTES = 1 << 20  # Half a minute at 16 kHz. Past it nothing is read, so TCP holds the sender back.
_SAMPLE_BYTES = 2


class LiveStreams:
    """All of a server's WebSockets."""

    def __init__(self, worker: Worker, limits: Limits) -> None:
        self.places = Places("live streams", limits.max_streams)
        self._worker = worker
        self._limits = limits
        self._stopping = asyncio.Event()

    async def serve(self, socket: WebSocket) -> None:
        """One stream of bare samples, from its handshake to its close."""
        refuse_unknown(socket.query_params, ("sample_rate", *HINTS, *LIVE_OPTIONS))
        values = Values(socket.query_params.multi_items())
        text = values.single("sample_rate") or str(SAMPLE_RATE)
        rate = int(text) if text.isdecimal() and len(text) < 10 else text
        decoding = read_decoding(values, self._worker.defaults, self._limits, live=True)
        decoding = replace(decoding, options=decoding.options | {"sample_rate": rate})
        with self._admit(socket) as peer, contextlib.closing(await self._worker.stream(decoding)) as stream:
            await peer.accept()
            await _Session(peer, stream, SampleCheck(rate), self._limits, self._worker).run()

    async def serve_realtime(self, socket: WebSocket) -> None:
        """One of OpenAI's transcription sessions."""
        refuse_unknown(socket.query_params, ("model", "intent"))
        values = Values(socket.query_params.multi_items())
        values.choice("intent", ("transcription",))
        with self._admit(socket) as peer:
            session = RealtimeSession(peer, self._worker, self._limits, values.single("model"))
            await peer.accept()
            await session.run()

    async def finish(self) -> None:
        """Read no more, and return when every stream has been sent the words of what was read."""
        self._stopping.set()
        while self.places.taken:
            await asyncio.sleep(0.05)

    @contextlib.contextmanager
    def _admit(self, socket: WebSocket) -> Iterator[Peer]:
        with self.places.take(), contextlib.suppress(WebSocketDisconnect):
            yield Peer(socket, self._limits, self._stopping)


class _Session:
    """Reads on while the model works, so that a stream that falls behind catches up in one larger step."""

    def __init__(self, peer: Peer, stream: Stream, check: SampleCheck, limits: Limits, worker: Worker) -> None:
        self._peer = peer
        self._stream = stream
        self._limits = limits
        self._worker = worker
        self._check: SampleCheck | None = check  # Until there are words, which show that it is audio.
        self._backlog = bytearray()
        self._arrived = asyncio.Event()
        self._taken = asyncio.Event()
        self._ended = False
        self._refusal: Refusal | None = None

    async def run(self) -> None:
        try:
            await first_of(self._listen(), self._transcribe())
        except WebSocketDisconnect:
            return
        except Exception as error:
            self._refusal = as_refusal(error)
        if self._refusal is not None:
            await self._peer.send(error_body(self._refusal))
        await self._peer.close(self._refusal)

    async def _listen(self) -> None:
        """It ends only if the client leaves. However the audio ends, what came of it is transcribed."""
        try:
            await self._read_audio()
        except Refusal as refusal:
            self._refusal = refusal
        self._ended = True
        self._arrived.set()
        await self._peer.departure()

    async def _read_audio(self) -> None:
        while isinstance(message := await self._peer.receive(self._limits.idle_seconds), bytes):
            self._backlog += message
            self._arrived.set()
            while len(self._backlog) >= _BACKLOG_BYTES:
                self._taken.clear()
                await self._taken.wait()
        if message != "end":
            raise Refusal(400, "Send 16-bit samples in binary messages, and then the text message 'end'.")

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
        await self._peer.send({"type": kind, "words": list(map(live_fields, update.words)), "pending": update.pending})
