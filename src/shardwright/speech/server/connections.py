"""Connections that never come to a whole request."""

from __future__ import annotations

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol


def timed_protocol(seconds: float) -> type[asyncio.Protocol]:
    """HTTP, on connections that are dropped after `seconds` with no request in progress.

    uvicorn's own timer runs only after an answer, and any byte stops it for good.
    """

    class Timed(H11Protocol):
        _timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._start_timer()

        def on_response_complete(self) -> None:
            self._start_timer()
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            if self._timer is not None:
                self._timer.cancel()
            super().connection_lost(exc)

        def _start_timer(self) -> None:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self.loop.call_later(seconds, self._expire, self.transport.get_write_buffer_size())

        def _expire(self, unsent: int) -> None:
            is_websocket = self.transport.get_protocol() is not self
            if is_websocket or (self.cycle is not None and not self.cycle.response_complete):
                return
            if 0 < self.transport.get_write_buffer_size() < unsent:  # The client is still reading its answer.
                self._start_timer()
            else:
                self.transport.abort()

    return Timed
