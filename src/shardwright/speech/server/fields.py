"""The fields of OpenAI's form. Each is honoured, or refused by name."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, BinaryIO

from starlette.datastructures import FormData, UploadFile

from shardwright.speech.options import WhisperTask
from shardwright.speech.server.limits import Refusal
from shardwright.speech.server.worker import Decoding

_FORMATS = ("json", "text", "srt", "vtt", "verbose_json", "diarized_json")
_SPEAKER_COUNTS = ("num_speakers", "min_speakers", "max_speakers")
FIELDS = (
    "file",
    "model",
    "language",
    "languages",
    "prompt",
    "keywords",
    "temperature",
    "response_format",
    "timestamp_granularities",
    "stream",
    "chunking_strategy",
    "allow_damage",  # Not OpenAI's. The error for a damaged recording offers it.
    "track",  # Nor is this, which the notice of several sound tracks offers.
    *_SPEAKER_COUNTS,  # Nor are these.
)
# The bytes of all of a field's values together. Programs pass all their earlier text as the prompt.
_MAX_BYTES = {"prompt": 300_000, "keywords": 20_000}
_MAX_OTHER_BYTES = 4_000


@dataclass(frozen=True, kw_only=True)
class HttpRequest:
    """What one HTTP request asks for."""

    file: BinaryIO
    task: WhisperTask
    decoding: Decoding
    format: str
    granularities: Collection[str]
    stream: bool


def read_request(form: FormData, task: WhisperTask) -> HttpRequest:
    """Check the values of a form. Its `model` may be anything, and is not read."""
    if not isinstance(file := form.get("file"), UploadFile):
        raise no_file()
    format = _choice(form, "response_format", _FORMATS)
    stream = _switch(form, "stream")
    granularities = _choices(form, "timestamp_granularities", ("segment", "word"))
    _choice(form, "chunking_strategy", ("auto",))  # Windows are always cut where the voice detector says.
    if stream and format not in ("json", "text", "diarized_json"):
        raise Refusal(400, f"stream gives text alone, and not {format}.", param="response_format")
    if "word" in granularities and format != "verbose_json":
        raise Refusal(400, "Word timestamps need the response_format verbose_json.", param="timestamp_granularities")
    options = {
        "task": task,
        "word_timestamps": "word" in granularities,
        "hotwords": _hotwords(_texts(form, "keywords")),
        "allow_damage": _switch(form, "allow_damage"),
        "track": _whole_number(form, "track"),
        **_speakers(form, format, task),
        **_temperature(form),
    }
    decoding = Decoding(_single(form, "language", "languages"), _single(form, "prompt") or "", options)
    return HttpRequest(
        file=file.file, task=task, decoding=decoding, format=format, granularities=granularities, stream=stream
    )


def no_file() -> Refusal:
    """The refusal of a request that has no recording, or several."""
    return Refusal(400, "Send one recording, as the file 'file' of a multipart/form-data request.", param="file")


def check_size(sent: str, size: int) -> None:
    """Refuse the field that was `sent` under this name, if its values so far have too many bytes."""
    name = sent.removesuffix("[]")
    if size > (most := _MAX_BYTES.get(name, _MAX_OTHER_BYTES)):
        message = f"{sent} is over this server's limit of {most} bytes for all its values together. Shorten it."
        raise Refusal(400, message, code="field_too_large", param=name)


def refuse_unknown(names: Iterable[str], known: Collection[str]) -> None:
    """A field that was passed over might have changed the result."""
    for name in (name.removesuffix("[]") for name in names):
        if name not in known:
            raise Refusal(400, f"This server does not support {name!r}. It takes {', '.join(known)}.", param=name)


def _hotwords(keywords: list[str]) -> str | None:
    """A lone phrase gets a comma too, or each of its words would be one."""
    is_lone_phrase = len(keywords) == 1 and " " in keywords[0].strip()
    return (f"{keywords[0]}," if is_lone_phrase else ", ".join(keywords)) or None


def _texts(form: FormData, *names: str) -> list[str]:
    """The values that are not empty. OpenAI's client sends a list's items under its name and brackets."""
    values = [value for name in names for value in form.getlist(name) + form.getlist(f"{name}[]")]
    return [str(value) for value in values if value]


def _single(form: FormData, *names: str) -> str | None:
    values = set(_texts(form, *names))
    if len(values) > 1:
        raise Refusal(400, f"Give one {names[0]} or none, not {len(values)}.", param=names[0])
    return next(iter(values), None)


def _choices(form: FormData, name: str, allowed: tuple[str, ...]) -> list[str]:
    """The values of a field. The default is the first that is allowed."""
    values = [value.lower() for value in _texts(form, name)]
    if wrong := [value for value in values if value not in allowed]:
        raise Refusal(400, f"{name} must be one of {', '.join(allowed)}, not {wrong[0]!r}.", param=name)
    return values or [allowed[0]]


def _choice(form: FormData, name: str, allowed: tuple[str, ...]) -> str:
    _single(form, name)
    return _choices(form, name, allowed)[0]


def _switch(form: FormData, name: str) -> bool:
    return _choice(form, name, ("false", "true")) == "true"


def _speakers(form: FormData, format: str, task: WhisperTask) -> dict[str, Any]:
    counts = {name: count for name in _SPEAKER_COUNTS if (count := _whole_number(form, name)) is not None}
    if format != "diarized_json":
        if counts:
            raise Refusal(400, f"{min(counts)} needs the response_format diarized_json.", param=min(counts))
        return {}
    if task != "transcribe":
        raise Refusal(400, "diarized_json is for transcriptions, and not for translations.", param="response_format")
    return {"diarize": True, **counts}


def _whole_number(form: FormData, name: str) -> int | None:
    if (text := _single(form, name)) is None:
        return None
    if not text.isdecimal() or len(text) > 9:
        raise Refusal(400, f"{name} must be a whole number, not {text!r}.", param=name)
    return int(text)


def _temperature(form: FormData) -> dict[str, Any]:
    """As with OpenAI, 0 means: start at 0, and try a failed window again at higher ones."""
    text = _single(form, "temperature") or "0"
    try:
        value = round(float(text), 6)  # Logits over a far smaller one would overflow.
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1:
        raise Refusal(400, f"temperature must be a number from 0 to 1, not {text!r}.", param="temperature")
    return {"temperature": value} if value else {}
