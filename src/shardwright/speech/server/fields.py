"""The fields of an upload's form."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

from starlette.datastructures import FormData, UploadFile

from shardwright.common.options import declared
from shardwright.speech.options import SpeakerFields, WhisperTask
from shardwright.speech.server.decoding import FILE_OPTIONS, HINTS, Decoding, Defaults, read_decoding
from shardwright.speech.server.limits import Limits, Refusal
from shardwright.speech.server.values import Values, refuse_unknown
from shardwright.speech.transcript.cue_limits import CueLimits
from shardwright.speech.vad.turns import TurnOptions

_FORMATS = ("json", "text", "srt", "vtt", "verbose_json", "diarized_json")
_CHUNKING = "chunking_strategy[{}]"
FIELDS = (
    "file",
    *HINTS,
    "response_format",
    "timestamp_granularities",
    "stream",
    "include",
    "chunking_strategy",
    *map(_CHUNKING.format, ["type", *declared(TurnOptions)]),
    *FILE_OPTIONS,
    *declared(CueLimits),
)


@dataclass(frozen=True, kw_only=True)
class HttpRequest:
    """What one HTTP request asks for.

    Attributes:
        cues: The keywords of `render`, for srt and vtt.
        turns: The recording is to be cut into these, and not where the engine would cut it.
    """

    file: BinaryIO
    task: WhisperTask
    decoding: Decoding
    format: str
    granularities: Collection[str]
    stream: bool
    cues: dict[str, Any]
    turns: TurnOptions | None


def read_request(form: FormData, route: WhisperTask, defaults: Defaults, limits: Limits) -> HttpRequest:
    """Check the values of a form that was sent to the route for this task."""
    if not isinstance(file := form.get("file"), UploadFile):
        raise no_file()
    values = Values(pair for pair in form.multi_items() if pair[0] != "file")
    decoding = read_decoding(values, defaults, limits)
    format = values.choice("response_format", _FORMATS)
    stream = values.choice("stream", ("false", "true")) == "true"
    granularities = values.choices("timestamp_granularities", ("segment", "word"))
    scores_tokens = bool(values.choices("include", ("logprobs",)))
    if stream and format not in ("json", "text", "diarized_json"):
        raise Refusal(400, f"stream gives text alone, and not {format}.", param="response_format")
    if "word" in granularities and format != "verbose_json":
        raise Refusal(400, "Word timestamps need the response_format verbose_json.", param="timestamp_granularities")
    if scores_tokens and format != "json" and not (stream and format == "text"):
        raise Refusal(400, "logprobs need the response_format json.", param="include")
    if (turns := _turns(values)) and values.texts("clip_timestamps"):
        raise Refusal(400, "Give clip_timestamps or a server_vad chunking_strategy, not both.", param="clip_timestamps")
    if route == "translate":
        values.choice("task", ("translate",))
    task = route if route == "translate" else decoding.options.get("task", route)
    cues = _cues(values, format, defaults)
    options = decoding.options | {"task": task} | _speakers(values, format, task)
    if "word" in granularities or CueLimits(**cues).need_words:
        options["word_timestamps"] = True
    if format == "verbose_json" and not granularities:
        granularities = ["segment", "word"] if options.get("word_timestamps") else ["segment"]
    return HttpRequest(
        file=file.file,
        task=task,
        decoding=replace(decoding, options=options, scores_tokens=scores_tokens),
        format=format,
        granularities=granularities,
        stream=stream,
        cues=cues,
        turns=turns,
    )


def no_file() -> Refusal:
    """The refusal of a request that has no recording, or several."""
    return Refusal(400, "Send one recording, as the file 'file' of a multipart/form-data request.", param="file")


def _cues(values: Values, format: str, defaults: Defaults) -> dict[str, Any]:
    asked = values.options(declared(CueLimits))
    if format in ("srt", "vtt"):
        return {**defaults.cues, **asked}
    if shaping := [name for name, value in asked.items() if value]:
        raise Refusal(400, f"{shaping[0]} needs the response_format srt or vtt.", param=shaping[0])
    return {}


def _speakers(values: Values, format: str, task: WhisperTask) -> dict[str, Any]:
    if format != "diarized_json":
        if counts := [name for name in declared(SpeakerFields) if values.texts(name)]:
            raise Refusal(400, f"{counts[0]} needs the response_format diarized_json.", param=counts[0])
        return {}
    if task != "transcribe":
        raise Refusal(400, "diarized_json is for transcriptions, and not for translations.", param="response_format")
    return {"diarize": True}


def _turns(values: Values) -> TurnOptions | None:
    """A voice detector always places the windows, so `server_vad` differs from `auto` only once it is adjusted."""
    if (text := values.single("chunking_strategy") or "").startswith("{"):  # As typed by hand, and not in brackets.
        values = _chunking_fields(text)
    values.choice("chunking_strategy", ("auto", "server_vad"))
    values.choice(_CHUNKING.format("type"), ("server_vad",))
    adjusted = values.options(declared(TurnOptions), _CHUNKING)
    return TurnOptions(**adjusted) if adjusted else None


def _chunking_fields(text: str) -> Values:
    try:
        fields = {_CHUNKING.format(name): value for name, value in json.loads(text).items()}
    except (ValueError, RecursionError):
        raise Refusal(400, "chunking_strategy is not valid JSON.", param="chunking_strategy") from None
    refuse_unknown(fields, FIELDS)
    return Values.from_json(fields)
