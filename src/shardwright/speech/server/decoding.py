"""What a client asks of the model: OpenAI's fields and `transcribe`'s own options, over the server's defaults."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardwright.common.options import declared
from shardwright.speech.options import StreamKeywords, TranscribeOptions
from shardwright.speech.server.limits import Limits, Refusal
from shardwright.speech.server.values import Values

HINTS = ("model", "language", "languages", "prompt", "keywords")
"""OpenAI's fields for the model, on every route. The `model` may be anything."""

# No client may name a file or hold the model's thread, and the response's format says whether speakers are found.
_WITHHELD = ("speaker_model", "check_every", "diarize", "sample_rate")
FILE_OPTIONS = tuple(name for name in declared(TranscribeOptions) if name not in _WITHHELD)
LIVE_OPTIONS = tuple(name for name in FILE_OPTIONS if name in StreamKeywords.__annotations__)

_MOST_ATTEMPTS = 11


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """What `serve`'s flags say.

    Attributes:
        options: The keywords of `transcribe`.
        cues: The keywords of `CueLimits`.
    """

    language: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    cues: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """The settings of one request, or of one live stream.

    Attributes:
        languages: Those that may be spoken, as they were named. None leaves it to the model.
        prompt: It may have any length.
        options: The other keywords of `transcribe`.
    """

    languages: Sequence[str] = ()
    prompt: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    scores_tokens: bool = False


def read_decoding(values: Values, defaults: Defaults, limits: Limits, live: bool = False) -> Decoding:
    """What `values` ask for, with the `defaults` for the rest. A `live` stream has fewer options."""
    declarations = declared(TranscribeOptions)
    asked = values.options({name: declarations[name] for name in (LIVE_OPTIONS if live else FILE_OPTIONS)})
    for name in ("beam_size", "best_of"):
        limits.check_beams(name, asked.get(name, 1), defaults.options.get(name, 1))
    if keywords := values.texts("keywords"):
        _refuse_both(values, "keywords", "hotwords")
        asked["hotwords"] = _hotwords(keywords)
    if "temperature" in asked:
        asked["temperature"] = _temperatures(asked["temperature"], defaults)
    dropped = _in_conflict(defaults.options, asked, names_language=values.single("language") not in (None, "auto"))
    usable = (StreamKeywords.__annotations__ if live else declarations).keys() - dropped
    options = {name: value for name, value in defaults.options.items() if name in usable} | asked
    default_prompt = options.pop("initial_prompt", None)
    prompt = (values.single("prompt", "initial_prompt") or "").strip() or default_prompt or ""
    return Decoding(languages=_languages(values, defaults), prompt=prompt, options=options)


def _languages(values: Values, defaults: Defaults) -> list[str]:
    language = values.single("language")
    languages = values.items("languages")
    if languages and language and languages != [language]:
        _refuse_both(values, "languages", "language")
    return languages or list(filter(None, [language or defaults.language]))


def _refuse_both(values: Values, name: str, other: str) -> None:
    if values.texts(other):
        raise Refusal(400, f"Give {name} or {other}, not both.", param=name)


def _hotwords(keywords: list[str]) -> str:
    """A lone phrase gets a comma too, or each of its words would be one."""
    is_lone_phrase = len(keywords) == 1 and " " in keywords[0].strip()
    return f"{keywords[0]}," if is_lone_phrase else ", ".join(keywords)


def _temperatures(given: float | Sequence[float], defaults: Defaults) -> Sequence[float]:
    """The temperature of each attempt. As with OpenAI, a lone 0 retries a failed window at higher ones."""
    # Logits over a far smaller one would overflow.
    attempts = tuple(round(each, 6) for each in (given if isinstance(given, Sequence) else [given]))
    if not 0 < len(attempts) <= _MOST_ATTEMPTS or max(attempts) > 1:
        message = f"temperature must be a number from 0 to 1, or a list of up to {_MOST_ATTEMPTS}, not {given!r}."
        raise Refusal(400, message, param="temperature")
    if isinstance(given, Sequence) or attempts[0]:
        return attempts
    usual = TranscribeOptions().temperatures
    own = defaults.options.get("temperature", usual)
    return usual if own[0] else own


def _in_conflict(defaults: Mapping[str, Any], asked: Mapping[str, Any], names_language: bool) -> set[str]:
    """The defaults that give way to what is `asked`, since a client cannot know of them."""
    dropped = {"multilingual"} if names_language else set()
    if 0 not in asked.get("temperature", [0]) and "beam_size" not in asked:
        dropped |= {"beam_size", "patience"}
    if asked.get("beam_size") == 1:
        dropped.add("patience")
    if asked.get("beam_size", 1) > 1 and 0 not in defaults.get("temperature", [0]):
        dropped.add("temperature")
    return dropped
