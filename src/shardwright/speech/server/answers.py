"""Transcripts and errors, in the shapes that OpenAI's client reads."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sequence
from string import ascii_uppercase
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, PlainTextResponse, Response

from shardwright.errors import AudioError, OptionError
from shardwright.speech.model import ScoredSegment, ScoredWord
from shardwright.speech.notice import Notice
from shardwright.speech.server.fields import HttpRequest
from shardwright.speech.server.limits import Refusal
from shardwright.speech.text.languages import LANGUAGES
from shardwright.speech.transcript.transcript import Segment, Transcript, Word

logger = logging.getLogger(__name__)

_SEGMENT_FIELDS = (
    "id",
    "seek",
    "start",
    "end",
    "text",
    "tokens",
    "temperature",
    "avg_logprob",
    "compression_ratio",
    "no_speech_prob",
    "channel",
)
NOTICE_HEADERS = ("Shardwright-Notice-Count", "Shardwright-Notices")
_NOTICE_HEADER_BYTES = 3000  # Proxies commonly refuse an answer with more than 4 kB of headers.
_ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


def transcript_response(transcript: Transcript, request: HttpRequest) -> Response:
    """The answer in the format that was asked for."""
    headers = _notice_headers(transcript.notices)
    if request.format == "text":
        return PlainTextResponse(transcript.text + "\n", headers=headers)
    if request.format in ("srt", "vtt"):
        return PlainTextResponse(transcript.render(request.format, **request.cues), headers=headers)
    body = _whole_text(transcript, request)
    if request.format == "verbose_json":
        body |= _details(transcript, request)
    if request.format == "diarized_json":
        letters = _Letters()
        segments = [_diarized(segment, letters) for segment in transcript.segments]
        body |= {"task": request.task, "duration": transcript.duration, "segments": segments}
    if request.task == "transcribe":
        body["usage"] = {"type": "duration", "seconds": transcript.duration}
    return JSONResponse(body | _notice_field(transcript.notices), headers=headers)


def _whole_text(transcript: Transcript, request: HttpRequest) -> dict[str, object]:
    spoken = Counter[str | None]()
    for segment in transcript.segments:
        spoken[segment.language or transcript.language] += max(round(1000 * (segment.end - segment.start)), 1)
    scores = logprobs_field(transcript.segments, opens=True) if request.decoding.scores_tokens else {}
    return {"text": transcript.text, **languages_field(spoken), **scores}


def languages_field(spoken: Counter[str | None]) -> dict[str, object]:
    """The languages that are known to have been `spoken`, the most spoken first."""
    return {"languages": [{"code": code} for code, amount in spoken.most_common() if code and amount]}


def logprobs_field(parts: Iterable[Segment | Word], opens: bool) -> dict[str, object]:
    """The tokens of `parts`, whose bytes join into their text. If that `opens` a transcript, it has no space first."""
    entries: list[dict[str, object]] = []
    for part in parts:
        text = part.text if isinstance(part, Segment) else part.word
        scores = part.scores if isinstance(part, ScoredSegment | ScoredWord) else ()
        for index, (spelling, logprob) in enumerate(scores):
            if index == 0:  # The engine settles the space before a word, whatever the model wrote.
                space = "" if opens and not entries else text.removesuffix(text.lstrip())
                spelling = space.encode() + spelling.lstrip()
            entries.append({"token": spelling.decode(errors="replace"), "bytes": list(spelling), "logprob": logprob})
    return {"logprobs": entries}


def _notice_field(notices: Sequence[Notice]) -> dict[str, object]:
    return {"notices": [_notice(notice) for notice in notices]} if notices else {}


def _notice_headers(notices: Sequence[Notice]) -> dict[str, str]:
    """Their number, and as many of them as a header holds, with the losses first."""
    if not notices:
        return {}
    items: list[str] = []
    size = 0
    for notice in sorted(notices, key=lambda notice: notice.kind != "lost"):
        item = json.dumps(_notice(notice)).replace("\x7f", "\\u007f")
        if size + len(item) <= _NOTICE_HEADER_BYTES:
            items.append(item)
            size += len(item) + 1
    return dict(zip(NOTICE_HEADERS, (str(len(notices)), f"[{','.join(items)}]"), strict=True))


def _notice(notice: Notice) -> dict[str, object]:
    return {name: value for name, value in dataclasses.asdict(notice).items() if value is not None}


def _details(transcript: Transcript, request: HttpRequest) -> dict[str, object]:
    code = "en" if request.task == "translate" else transcript.language or "unknown"
    details: dict[str, object] = {
        "task": request.task,
        "language": LANGUAGES.get(code, code),
        "duration": transcript.duration,
    }
    if "segment" in request.granularities:
        details["segments"] = [
            {name: value for name in _SEGMENT_FIELDS if (value := getattr(segment, name)) is not None}
            for segment in transcript.segments
        ]
    if "word" in request.granularities:
        words = (word for segment in transcript.segments for word in segment.words or ())
        details["words"] = [{"word": word.word.strip(), "start": word.start, "end": word.end} for word in words]
    return details


class _Letters(dict[str | None, str]):
    """OpenAI's labels, in the order in which they are asked for: A to Z, and then AA."""

    def __missing__(self, speaker: str | None) -> str:
        rounds, letter = divmod(len(self), len(ascii_uppercase))
        self[speaker] = (ascii_uppercase[rounds - 1] if rounds else "") + ascii_uppercase[letter]
        return self[speaker]


def _diarized(segment: Segment, letters: _Letters) -> dict[str, object]:
    return {
        "type": "transcript.text.segment",
        "id": f"seg_{segment.id}",
        "start": segment.start,
        "end": segment.end,
        "speaker": letters[segment.speaker],
        "text": segment.text.strip(),
    }


async def server_sent_events(
    first: Segment | Transcript, rest: AsyncIterator[Segment | Transcript], request: HttpRequest
) -> AsyncIterator[str]:
    """An event for each segment, and then the whole text. The status has been sent, so an error is an event too."""
    result = first
    letters = _Letters()
    try:
        while isinstance(result, Segment):
            delta = result.text.lstrip() if result is first else result.text
            plain: dict[str, object] = {"type": "transcript.text.delta", "delta": delta}
            if request.decoding.scores_tokens:
                plain |= logprobs_field([result], opens=result is first)
            yield _event(_diarized(result, letters) if result.speaker else plain)
            result = await anext(rest)
        yield _event({"type": "transcript.text.done", **_whole_text(result, request), **_notice_field(result.notices)})
    except Exception as error:
        yield _event(error_body(as_refusal(error)))


def _event(body: dict[str, object]) -> str:
    return f"data: {json.dumps(body)}\n\n"


def as_refusal(error: Exception) -> Refusal:
    """What a client is told of `error`. A fault of the server's own is only logged: it may name paths."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, error.detail)
    if isinstance(error, AudioError):
        return Refusal(400, str(error), code="invalid_audio", param="file")
    if isinstance(error, OptionError):
        return Refusal(400, str(error))
    logger.warning("A request failed: %r", error)
    return Refusal(500, "The server failed on this request. Its log has the cause.")


def error_body(refusal: Refusal) -> dict[str, Any]:
    """An error, which is the same in a response, an event and a WebSocket's message."""
    kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
    error = {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}
    return {"type": "error", "error": error}


def error_response(error: Exception) -> Response:
    """An error as a response, which also serves to refuse a WebSocket's handshake."""
    refusal = as_refusal(error)
    return JSONResponse(error_body(refusal), refusal.status, _ERROR_HEADERS.get(refusal.status))
