"""A session's events. They are read and answered at once, while the model follows behind."""

from __future__ import annotations

import base64
import json
import secrets
from dataclasses import replace
from typing import Any

import numpy as np
from starlette.websockets import WebSocketDisconnect

from shardwright.errors import OptionError
from shardwright.speech.server.answers import as_refusal, error_body
from shardwright.speech.server.limits import Limits, Refusal
from shardwright.speech.server.realtime.buffer import Edge, InputBuffer
from shardwright.speech.server.realtime.settings import Settings
from shardwright.speech.server.realtime.transcriber import Item, Transcriber
from shardwright.speech.server.sockets import Peer
from shardwright.speech.server.waiting import first_of
from shardwright.speech.server.worker import Worker

_SLICE_BYTES = 1 << 18  # A large event is decoded in these, as the model makes room.
_NO_SAMPLES = np.zeros(0, np.float32)


class RealtimeSession:
    """One client's session. A mistake in an event gets an `error`, changes nothing, and leaves the session open."""

    def __init__(self, peer: Peer, worker: Worker, limits: Limits, model: str | None) -> None:
        self._peer = peer
        self._worker = worker
        self._limits = limits
        self._id = _new_id("sess")
        self._settings = Settings().with_transcription({"model": model} if model else {})
        self._decoding = self._settings.decoding(worker.defaults, limits)
        self._buffer = InputBuffer(self._settings)
        self._transcriber = Transcriber(worker, self._tell)
        self._item: Item | None = None
        self._previous_id: str | None = None
        self._refusal: Refusal | None = None
        self._handlers = {
            "session.update": self._update,
            "transcription_session.update": self._update,
            "input_audio_buffer.append": self._append,
            "input_audio_buffer.commit": self._commit,
            "input_audio_buffer.clear": self._clear,
        }

    async def run(self) -> None:
        """Serve the client until it leaves, or is sent away."""
        try:
            await self._tell("session.created", session={"id": self._id, **self._settings.describe()})
            await first_of(self._listen(), self._transcriber.run())
        except WebSocketDisconnect:
            return
        except Exception as error:
            self._refusal = as_refusal(error)
            await self._tell_error(self._refusal, None)
        await self._peer.close(self._refusal)

    async def _listen(self) -> None:
        """A session that is idle, or whose server stops, gets its open turn and no `error`, so clients reconnect."""
        while True:
            try:
                message = await self._peer.receive(self._limits.session_idle_seconds)
            except Refusal as refusal:
                self._refusal = refusal
                break
            await self._handle(message)
        if self._item is not None:
            await self._commit({})
        self._transcriber.end()
        await self._peer.departure()

    async def _handle(self, message: str | bytes) -> None:
        event: dict[str, Any] = {}
        try:
            event = _parse(message)
            if (handler := self._handlers.get(event["type"])) is None:
                takes = ", ".join(self._handlers)
                text = f"This server only transcribes, and does not support {event['type'][:100]!r}. It takes {takes}."
                raise Refusal(400, text, code="invalid_value", param="type")
            await handler(event)
        except (OptionError, Refusal) as error:
            refusal = as_refusal(error)
            if refusal.code in ("invalid_audio", "idle"):  # Every later event would be refused too.
                raise
            await self._tell_error(refusal, event.get("event_id"))

    async def _update(self, event: dict[str, Any]) -> None:
        is_beta = event["type"] != "session.update"
        if event.get("session") is None:
            raise Refusal(400, f"{event['type']} needs a session.", param="session")
        settings = (self._settings.updated_in_beta if is_beta else self._settings.updated)(event["session"])
        decoding = settings.decoding(self._worker.defaults, self._limits)
        if decoding != self._decoding:  # What the model cannot honour is refused now, and not at the next turn.
            (await self._worker.stream(decoding)).close()
        self._settings = settings
        self._decoding = decoding
        self._buffer.configure(settings)
        if self._item is not None and settings.turns is None:  # Otherwise someone is speaking, and may finish first.
            self._item.decoding = replace(decoding, scores_tokens=self._item.decoding.scores_tokens)
        described = settings.describe_in_beta() if is_beta else settings.describe()
        await self._tell(event["type"] + "d", session={"id": self._id, **described})

    async def _append(self, event: dict[str, Any]) -> None:
        try:
            data = base64.b64decode(event["audio"], validate=True)
        except (KeyError, TypeError, ValueError):
            raise Refusal(400, "audio must be the samples' bytes in base64.", param="audio") from None
        for start in range(0, len(data), _SLICE_BYTES):
            in_doubt = not self._transcriber.has_words
            part = data[start : start + _SLICE_BYTES]
            for piece in await self._worker.in_thread(self._buffer.append, part, in_doubt):
                if isinstance(piece, Edge):
                    await self._pass_edge(piece)
                elif len(piece):
                    await self._transcriber.add(self._open_item(), piece)

    async def _pass_edge(self, edge: Edge) -> None:
        item = self._open_item()
        if edge.starts:
            await self._tell("input_audio_buffer.speech_started", item_id=item.id, audio_start_ms=edge.milliseconds)
        else:
            await self._tell("input_audio_buffer.speech_stopped", item_id=item.id, audio_end_ms=edge.milliseconds)
            await self._close_item(_NO_SAMPLES)

    async def _commit(self, event: dict[str, Any]) -> None:
        samples = self._buffer.drain()
        if self._item is None and not len(samples):
            message = "The input audio buffer is empty, so there is nothing to commit."
            raise Refusal(400, message, code="input_audio_buffer_commit_empty")
        await self._close_item(samples)

    async def _clear(self, event: dict[str, Any]) -> None:
        self._buffer.drain()
        if self._item is not None:
            self._item.dropped = True
        self._item = None
        await self._tell("input_audio_buffer.cleared")

    def _open_item(self) -> Item:
        self._item = self._item or Item(_new_id("item"), self._decoding)
        return self._item

    async def _close_item(self, samples: np.ndarray) -> None:
        item = self._open_item()
        self._item = None
        previous, self._previous_id = self._previous_id, item.id
        await self._tell("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous)
        message = {"id": item.id, "type": "message", "role": "user", "status": "completed"}
        content = [{"type": "input_audio", "transcript": None}]
        for kind in ("conversation.item.added", "conversation.item.done"):
            await self._tell(kind, item=message | {"content": content}, previous_item_id=previous)
        await self._transcriber.add(item, samples, ends_item=True)

    async def _tell_error(self, refusal: Refusal, event_id: object) -> None:
        cause = {"event_id": event_id if isinstance(event_id, str) else None}
        await self._tell("error", error=error_body(refusal)["error"] | cause)

    async def _tell(self, kind: str, **fields: object) -> None:
        await self._peer.send({"type": kind, "event_id": _new_id("event"), **fields})


def _parse(message: str | bytes) -> dict[str, Any]:
    try:
        event = json.loads(message)
    except (ValueError, RecursionError):
        event = None
    if not isinstance(event, dict) or not isinstance(event.get("type"), str):
        text = "Send each event as a JSON object with a type. Bare samples go to /v1/audio/live."
        raise Refusal(400, text, code="invalid_event")
    return event


def _new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(10)}"
