"""One client's WebSocket, whichever protocol it speaks."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Mapping

from starlette.websockets import WebSocket, WebSocketDisconnect

from shardwright.speech.server.access import KEY_PROTOCOL
from shardwright.speech.server.limits import Limits, Refusal
from shardwright.speech.server.waiting import first_of, unless_idle

MAX_MESSAGE_BYTES = 21 << 20  # OpenAI takes 15 MiB of audio in one event, as base64.
_CLOSE_CODES = {500: 1011, 503: 1012}  # An internal error, and a restart. Any other is the client's fault:
_POLICY_VIOLATION = 1008
_REASON_BYTES = 123


class Peer:
    """A client that may stall or leave, of a server that may be `stopping`."""

    def __init__(self, socket: WebSocket, limits: Limits, stopping: asyncio.Event) -> None:
        self._socket = socket
        self._limits = limits
        self._stopping = stopping

    async def accept(self) -> None:
        """End the handshake. A browser gives up unless one of the protocols that it offered is chosen."""
        offered = self._socket.scope.get("subprotocols", [])
        await self._socket.accept(min(offered, key=lambda name: name.startswith(KEY_PROTOCOL), default=None))

    async def receive(self, idle_seconds: int) -> bytes | str:
        """The next message. Raises `Refusal` if none comes in time, or the server stops."""
        return await first_of(unless_idle(self._receive(), idle_seconds), self._refuse_when_stopping())

    async def departure(self) -> None:
        """Pass over all messages, and raise `WebSocketDisconnect` when the client leaves."""
        while True:
            await self._receive()

    async def send(self, body: Mapping[str, object]) -> None:
        """Send one message of JSON. Raises `Refusal` if the client does not read."""
        await unless_idle(self._socket.send_text(json.dumps(body)), self._limits.idle_seconds)

    async def close(self, refusal: Refusal | None = None) -> None:
        """Close with the cause, which is all that a client sees if it is still sending."""
        if refusal is None:
            closing = self._socket.close()
        else:
            reason = str(refusal).encode(errors="replace")[:_REASON_BYTES].decode(errors="ignore")
            closing = self._socket.close(_CLOSE_CODES.get(refusal.status, _POLICY_VIOLATION), reason)
        await unless_idle(closing, self._limits.idle_seconds)

    async def _receive(self) -> bytes | str:
        message = await self._socket.receive()
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        return message["text"] if message.get("bytes") is None else message["bytes"]

    async def _refuse_when_stopping(self) -> bytes | str:
        await self._stopping.wait()
        raise Refusal(503, "The server is shutting down.", code="shutting_down")
