"""One HTTP request, from its upload to its answer."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace
from typing import BinaryIO, cast

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from shardwright.speech.options import WhisperTask
from shardwright.speech.server.answers import server_sent_events, transcript_response
from shardwright.speech.server.fields import HttpRequest, read_request
from shardwright.speech.server.form import read_form
from shardwright.speech.server.limits import SLOWEST_UPLOAD, Limits, Places
from shardwright.speech.server.upload import Upload, check_length, find_chunks
from shardwright.speech.server.waiting import first_of, unless_idle
from shardwright.speech.server.worker import Worker
from shardwright.speech.transcript.transcript import Segment, Transcript


@dataclass
class Transcriptions:
    """An ASGI app and not a function, as it holds its place and its upload until the last of a streamed answer."""

    task: WhisperTask
    worker: Worker
    limits: Limits
    places: Places

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, self._within_limits(receive))
        self.limits.check_upload(int(request.headers.get("content-length", 0)))
        with self.places.take(), contextlib.suppress(ClientDisconnect):
            async with read_form(request) as form:
                asked = read_request(form, self.task, self.worker.defaults, self.limits)
                with Upload(asked.file) as upload:
                    answer = self._answer(asked, cast(BinaryIO, upload), scope, receive, send)
                    await first_of(answer, _departure(receive))

    def _within_limits(self, receive: Receive) -> Receive:
        """A chunked upload states no length, so the bytes are counted as they come. Each buys it a little time."""
        size = 0
        allowed = float(self.limits.idle_seconds)

        async def counted() -> Message:
            nonlocal size, allowed
            began = time.monotonic()
            try:
                message = await asyncio.wait_for(receive(), allowed)
            except asyncio.TimeoutError:
                raise self.limits.slow() from None
            count = len(message.get("body", b""))
            allowed = min(allowed - (time.monotonic() - began) + count / SLOWEST_UPLOAD, self.limits.idle_seconds)
            size += count
            self.limits.check_upload(size)
            return message

        return counted

    async def _answer(self, asked: HttpRequest, audio: BinaryIO, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._results(asked, audio)) as results:
            result = await anext(results)  # Until there is one, an error can still have its status.
            response: Response
            if asked.stream:
                response = StreamingResponse(server_sent_events(result, results, asked), media_type="text/event-stream")
            else:
                while not isinstance(result, Transcript):
                    result = await anext(results)
                response = await self.worker.in_thread(transcript_response, result, asked)
            await response(scope, receive, lambda message: unless_idle(send(message), self.limits.idle_seconds))

    async def _results(self, asked: HttpRequest, audio: BinaryIO) -> AsyncGenerator[Segment | Transcript, None]:
        decoding = asked.decoding
        seconds = await self.worker.in_thread(check_length, audio, decoding.options.get("track"), self.limits)
        chunks = None
        if asked.turns is not None:
            chunks = await self.worker.in_thread(find_chunks, audio, asked.turns, decoding.options, self.limits)
            decoding = replace(decoding, options=decoding.options | {"clip_timestamps": chunks.clips})
        async with contextlib.aclosing(self.worker.transcribe(audio, decoding, seconds)) as results:
            async for result in results:
                if chunks is not None and isinstance(result, Transcript):  # The engine stopped at the last turn's end.
                    notices = sorted(dict.fromkeys([*result.notices, *chunks.notices]), key=lambda each: each.start)
                    result = replace(result, duration=chunks.duration, notices=tuple(notices))
                yield result


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
