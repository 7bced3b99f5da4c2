"""Reads a transcript's json, as any release wrote it and as a person may have left it."""

from __future__ import annotations

import json
import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from shardwright.errors import DataError
from shardwright.speech.notice import Notice, excerpt
from shardwright.speech.transcript import edits
from shardwright.speech.transcript.corrections import corrected_speakers, corrected_texts
from shardwright.speech.transcript.segment import Segment, Turn, Word

logger = logging.getLogger(__name__)

_MOST_BYTES = 2**28  # An hour with words and speakers has about a megabyte.
_MOST_SECONDS = 1e9
_MEASURES = ("temperature", "avg_logprob", "compression_ratio", "no_speech_prob")
_NUMBER = (int, float)
_KINDS: dict[object, str] = {str: "text in quotation marks", int: "a whole number", _NUMBER: "a number", list: "a list"}


class Stored(NamedTuple):
    """The fields of a `Transcript`, and the recording that the file names, if it does."""

    fields: dict[str, Any]
    recording: str | None


class _Object:
    """An object of the file, whose values are checked as they are taken. Keys that nobody takes are passed over."""

    def __init__(self, values: object, place: str) -> None:
        self._place = place
        if not isinstance(values, dict):
            self.refuse(f"this must be an object in braces, not {_quoted(values)}")
        self._values: dict[str, Any] = values

    def refuse(self, cause: str) -> NoReturn:
        raise DataError(f"{self._place}: {cause}.")

    def optional(self, key: str, kind: type | tuple[type, ...]) -> Any:
        value = self._values.get(key)
        if kind is int and isinstance(value, float) and value.is_integer():
            return int(value)
        if value is not None and (isinstance(value, bool) or not isinstance(value, kind)):
            self.refuse(f'"{key}" must be {_KINDS[kind]}, not {_quoted(value)}')
        return value

    def required(self, key: str, kind: type | tuple[type, ...]) -> Any:
        if (value := self.optional(key, kind)) is None:
            self.refuse(f'"{key}" is missing')
        return value

    def seconds(self, key: str) -> float:
        if not 0 <= (value := self.required(key, _NUMBER)) <= _MOST_SECONDS:
            self.refuse(f'"{key}" must be seconds from 0 to {_MOST_SECONDS:.0f}, not {_quoted(value)}')
        return float(value)

    def times(self) -> dict[str, Any]:
        start = self.seconds("start")
        if (end := self.seconds("end")) < start:
            self.refuse(f"it ends at {end} s, before its start at {start} s")
        return {"start": start, "end": end}

    def channel(self) -> int | None:
        channel: int | None = self.optional("channel", int)
        if channel is not None and channel < 0:
            self.refuse(f'"channel" counts from 0, and cannot be {channel}')
        return channel

    def objects(self, key: str) -> Iterator[_Object]:
        for number, values in enumerate(self.optional(key, list) or (), 1):
            start = values.get("start") if isinstance(values, dict) else None
            at = f" (at {start} s)" if isinstance(start, float) else ""
            yield _Object(values, f"{self._place}, {key.removesuffix('s')} {number}{at}")


def read(path: Path) -> Stored:
    """Read the file, and carry its corrections to all of it. What may be one and is not taken is logged."""
    content = _parse(path)
    if not isinstance(content, dict) or content.get("segments") is None:
        raise DataError(f'{path} is not a transcript: it has no "segments". Give what --output-format json writes.')
    top = _Object(content, str(path))
    text = top.optional("text", str) or None  # Someone may blank it, so as not to correct it too.
    written = [(_segment(each), each.optional("checksums", list) or ()) for each in top.objects("segments")]
    written = corrected_texts(
        written, text, top.optional("checksum", str), lambda message: logger.warning("%s: %s", path, message)
    )
    segments, turns = corrected_speakers(written, [_turn(each) for each in top.objects("turns")])
    segments = _in_order(segments, text or "")
    duration = top.seconds("duration") if top.optional("duration", _NUMBER) is not None else None
    fields = {
        "text": "".join(segment.text for segment in segments).strip(),
        "segments": tuple(segments),
        "language": top.optional("language", str),
        "duration": max((segment.end for segment in segments), default=0.0) if duration is None else duration,
        "language_probability": top.optional("language_probability", _NUMBER),
        "notices": tuple(map(_notice, top.objects("notices"))),
        "turns": tuple(turns),
    }
    return Stored(fields, top.optional("file", str))


def _parse(path: Path) -> object:
    def unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
        values = dict(pairs)
        if len(values) < len(pairs):
            (key, _), *_ = Counter(key for key, _ in pairs).most_common(1)
            raise DataError(f'{path} has "{key}" twice in one object, once as {_quoted(values[key])}. Remove one.')
        return values

    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    if not content:
        raise DataError(f"{path} is empty.")
    if len(content) > _MOST_BYTES:
        raise DataError(f"{path} is over the limit of {_MOST_BYTES // 2**20} MB for a transcript.")
    try:
        return json.loads(content, strict=False, object_pairs_hook=unique)
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Give a transcript's json, saved as UTF-8.") from None
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and error.doc[error.pos] == "{":
            raise DataError(f"{path} holds several transcripts. Give each a file of its own.") from None
        is_trailing = error.doc[error.pos :].startswith(("]", "}")) and error.doc[: error.pos].rstrip().endswith(",")
        cause = "The comma after the last item must go" if is_trailing else error.msg
        near = error.doc[max(error.pos - 30, 0) : error.pos + 20]
        raise DataError(
            f"{path} is not valid JSON at line {error.lineno}, column {error.colno}, near {near!r}. {cause}."
        ) from None
    except (RecursionError, ValueError):
        raise DataError(f"{path} is not a transcript: it is nested too deeply, or has an endless number.") from None


def _segment(each: _Object) -> Segment:
    tokens = each.optional("tokens", list) or ()
    has_words = each.optional("words", list) is not None
    return Segment(
        **each.times(),
        **{name: each.optional(name, _NUMBER) for name in _MEASURES},
        seek=each.optional("seek", int),
        text=each.required("text", str),
        tokens=tuple(tokens),
        words=tuple(map(_word, each.objects("words"))) if has_words else None,
        language=each.optional("language", str),
        channel=each.channel(),
        speaker=each.optional("speaker", str),
    )


def _word(each: _Object) -> Word:
    probability = each.optional("probability", _NUMBER)
    return Word(
        **each.times(),
        word=each.required("word", str),
        probability=math.nan if probability is None else probability,
        speaker=each.optional("speaker", str),
    )


def _turn(each: _Object) -> Turn:
    return Turn(**each.times(), speaker=each.required("speaker", str), channel=each.channel())


def _notice(each: _Object) -> Notice:
    texts = {key: each.required(key, str) for key in ("kind", "message")}
    return Notice(**texts, start=each.seconds("start"), end=each.seconds("end"), channel=each.channel())


def _in_order(segments: list[Segment], text: str) -> list[Segment]:
    """The segments by their starts, numbered, and with the spaces between them that an edit has taken away."""
    segments = sorted(segments, key=lambda segment: segment.start)
    if not edits.same_text("".join(segment.text for segment in segments), text):
        segments[1:] = [edits.with_leading_space(s) if edits.lacks_space(s.text) else s for s in segments[1:]]
    return [replace(segment, id=number) for number, segment in enumerate(segments)]


def _quoted(value: object) -> str:
    return excerpt(json.dumps(value, ensure_ascii=False), 40)
