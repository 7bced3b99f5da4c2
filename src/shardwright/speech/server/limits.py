"""What the server takes on, and its refusal of the rest. The command's help reads it, so it imports no web library."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

from shardwright.common.options import check_options, option
from shardwright.errors import ShardwrightError

SLOWEST_UPLOAD = 2000
"""Bytes a second. An upload that falls `idle_seconds` behind this pace has stalled."""


class Refusal(ShardwrightError):
    """A request that gets an HTTP status in place of a result. `code` and `param` are as in OpenAI's errors."""

    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """The most work that the server takes on. docs/speech/serving.md says what happens past each limit."""

    max_upload_mb: int = option(500, "The largest upload, in megabytes.", low=1)
    max_audio_seconds: int = option(4 * 3600, "The longest uploaded recording, in seconds.", low=1)
    max_requests: int = option(64, "The most requests that may be uploading, waiting or running.", low=1)
    max_streams: int = option(8, "The most live streams and realtime sessions at a time.", low=1)
    max_beams: int = option(10, "The largest beam_size or best_of that a client may ask for.", low=1)
    idle_seconds: int = option(60, "How long a connection, an upload or a live stream may stall.", low=1)
    session_idle_seconds: int = option(900, "How long a realtime session may send nothing.", low=1)

    def __post_init__(self) -> None:
        check_options(self)

    def check_upload(self, size: int) -> None:
        """Refuse a request's body of this many bytes, if that is too many."""
        if size > self.max_upload_mb * 10**6:
            message = f"The upload is over this server's limit of {self.max_upload_mb} MB. Compress it, or split it."
            raise Refusal(413, message, code="upload_too_large", param="file")

    def check_audio(self, seconds: float) -> None:
        """Refuse a recording that lasts at least this long, if that is too long."""
        if seconds > self.max_audio_seconds:
            message = f"The recording is over this server's limit of {self.max_audio_seconds} seconds. Split it."
            raise Refusal(413, message, code="audio_too_long", param="file")

    def check_beams(self, name: str, count: int, default: int) -> None:
        """Refuse a search of this many rows, if that is too many and more than the server's own `default`."""
        if count > (most := max(self.max_beams, default)):
            raise Refusal(400, f"{name} is over this server's limit of {most}.", param=name)

    def slow(self) -> Refusal:
        """Return the refusal for an upload that has stalled, or trickles."""
        message = f"The upload fell {self.idle_seconds} seconds behind a pace of {SLOWEST_UPLOAD} bytes a second."
        return Refusal(408, message, code="idle")


class Places:
    """Room for `most` clients of one `kind` at a time. Only the event loop's thread may use it."""

    def __init__(self, kind: str, most: int) -> None:
        self.taken = 0
        self._kind = kind
        self._most = most

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        """Hold a place, or refuse at once."""
        if self.taken >= self._most:
            message = f"The server is at its limit of {self._most} {self._kind}. Try again shortly."
            raise Refusal(429, message, code="rate_limit_exceeded")
        self.taken += 1
        try:
            yield
        finally:
            self.taken -= 1
