"""The server's socket, its two threads, and its signals."""

from __future__ import annotations

import signal
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FrameType

import uvicorn

from shardwright.errors import OptionError
from shardwright.speech.engine.engine import SpeechEngine
from shardwright.speech.server.access import Access
from shardwright.speech.server.app import make_app
from shardwright.speech.server.connections import timed_protocol
from shardwright.speech.server.decoding import Defaults
from shardwright.speech.server.limits import Limits
from shardwright.speech.server.live import LiveStreams
from shardwright.speech.server.sockets import MAX_MESSAGE_BYTES
from shardwright.speech.server.worker import Worker

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def listen(host: str, port: int, access: Access) -> socket.socket:
    """A listening socket, if `access` allows the address that `host` stands for. Port 0 is any free one."""
    if not 0 <= port < 1 << 16:
        raise OptionError(f"--port must be from 0 to 65535, not {port}.")
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        access.check_address(str(address[0]))
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise OptionError(f"Cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}.") from None
    # asyncio does this only for sockets of its own making. Without it a body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(
    engine: SpeechEngine,
    model: str,
    listener: socket.socket,
    access: Access,
    limits: Limits,
    say: Callable[[str], None],
    speaker_model: str | None,
    defaults: Defaults,
) -> None:
    """Run the model in this thread, the main one, and HTTP in another, until a signal has come and all is answered."""
    worker = Worker(engine, limits, speaker_model, defaults)
    live = LiveStreams(worker, limits)
    config = uvicorn.Config(
        make_app(worker, live, model, access, limits),
        http=timed_protocol(limits.idle_seconds),
        lifespan="off",
        log_level="warning",
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        ws_ping_interval=None,  # A pong would wait behind a backlog of audio. The idle limit finds dead clients.
    )
    server = _Server(config, live, say)
    for number in _STOP_SIGNALS:
        signal.signal(number, server.stop)
    with ThreadPoolExecutor(1, "shardwright-http") as thread:
        serving = thread.submit(server.run, [listener])
        serving.add_done_callback(lambda _: worker.stop())
        worker.run()
    serving.result()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, live: LiveStreams, say: Callable[[str], None]) -> None:
        super().__init__(config)
        self._live = live
        self._say = say

    def stop(self, number: int, frame: FrameType | None) -> None:
        self.should_exit = True
        for stop_signal in _STOP_SIGNALS:
            signal.signal(stop_signal, signal.SIG_DFL)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        host, port, *_ = self.servers[0].sockets[0].getsockname()
        self._say(f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}/v1")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Uvicorn waits for HTTP requests, but would cut the WebSockets off with their last words unsent."""
        for server in self.servers:
            server.close()
        self._say("Finishing what is in flight. A second signal stops at once.")
        await self._live.finish()
        await super().shutdown(sockets)
