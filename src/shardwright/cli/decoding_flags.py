"""The flags for the keywords of `transcribe`."""

from __future__ import annotations

from shardwright.cli.flags import NUMBER, NUMBER_OR_NONE, Flag, FlagGroup, Given, Kind, flags_of, or_none
from shardwright.common.validation import from_keywords
from shardwright.errors import OptionError
from shardwright.speech.options import RecordingFields, SearchFields, SpeakerFields, TranscribeOptions
from shardwright.speech.text.languages import possible_language

# In openai-whisper, none turns beams and sampling off.
_WIDTH = Kind("N", "a whole number", or_none(int, 1))
_FACTOR = Kind("X", "a number", or_none(float, 1.0))
_LANGUAGE = Kind(
    "NAME", "a language", lambda text: "auto" if text.lower() in ("none", "auto") else possible_language(text)
)

RECORDING = FlagGroup(
    "Recordings and their text",
    Flag("language", _LANGUAGE, "Such as de or German, or auto. Default: a tuned model's, else auto."),
    *flags_of(RecordingFields, takes_none=True).values(),
    common=["language"],
)
SPEAKERS = FlagGroup("Speakers", *flags_of(SpeakerFields, takes_none=True).values(), common=["diarize"])
SEARCH = FlagGroup(
    "Search",
    *flags_of(SearchFields, takes_none=True, beam_size=_WIDTH, best_of=_WIDTH, patience=_FACTOR).values(),
    Flag("temperature", NUMBER, "Temperature of the first attempt. Default: 0."),
    Flag("temperature_increment_on_fallback", NUMBER_OR_NONE, "Added for each retry, up to 1, or none. Default: 0.2."),
)


def decoding_options(given: Given) -> Given:
    """The keywords for `transcribe_many`, from the flags of these groups. A mistake is refused before a model loads."""
    options = dict(given)
    language = options.pop("language", None)
    if "temperature" in options or "temperature_increment_on_fallback" in options:
        step = options.pop("temperature_increment_on_fallback", 0.2)
        options["temperature"] = _temperatures(options.get("temperature", 0.0), step)
    from_keywords(TranscribeOptions, options)
    return {"language": language, **options}


def _temperatures(first: float, step: float | None) -> list[float]:
    if not step or not 0 <= first <= 1:
        return [first]
    if not step >= 0.01:
        raise OptionError(f"--temperature-increment-on-fallback must be 0.01 or more, or none, not {step}.")
    return [round(first + index * step, 6) for index in range(int((1 - first) / step + 1e-6) + 1)]
