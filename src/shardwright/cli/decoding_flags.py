"""The flags for the keywords of `transcribe`."""

from __future__ import annotations

from shardwright.cli.flags import (
    NAME,
    NUMBER,
    SWITCH,
    TEXT,
    WHOLE_OR_NONE,
    Flag,
    FlagGroup,
    Given,
    Kind,
    list_of,
    or_none,
)
from shardwright.common.validation import from_keywords
from shardwright.errors import OptionError
from shardwright.speech.options import TranscribeOptions
from shardwright.speech.text.languages import possible_language

_WIDTH = Kind("N", "a whole number", or_none(int, 1))
_FACTOR = Kind("X", "a number", or_none(float, 1.0))
_LIMIT = Kind("X|none", "a number, such as 0.5, or none", or_none(float))
_LANGUAGE = Kind(
    "NAME", "a language", lambda text: "auto" if text.lower() in ("none", "auto") else possible_language(text)
)
_CHANNELS = Kind("mix|split", "mix or split", str.lower)
_SECONDS = Kind("S,S,...", "seconds, such as 30,90", list_of(float))
_TOKENS = Kind("ID,ID,...", "token ids, such as -1,13", list_of(int))

RECORDING = FlagGroup(
    "Recordings and their text",
    Flag("language", _LANGUAGE, "Such as de or German, or auto. Default: a tuned model's, else auto.", common=True),
    Flag("multilingual", SWITCH, "Detect the language of each stretch of speech."),
    Flag("task", NAME, "transcribe, or translate into English. Default: transcribe, unless tuned to translate."),
    Flag("initial_prompt", TEXT, "Text that the model reads first, for names, spelling and style."),
    Flag("carry_initial_prompt", SWITCH, "Give the initial prompt to every window."),
    Flag("hotwords", TEXT, "Names and terms that the model reads before every window."),
    Flag("word_timestamps", SWITCH, "Time each word."),
    Flag("timestamps", SWITCH, "Have the model time its segments. Default: on, unless it was tuned without."),
    Flag("clip_timestamps", _SECONDS, "Only these parts: start,end,..."),
    Flag("channels", _CHANNELS, "Mix the channels, or transcribe each alone and label its text."),
    Flag("track", WHOLE_OR_NONE, "Which sound track, from 0. Default: the one that the file flags as its default."),
    Flag("sample_rate", WHOLE_OR_NONE, "With --live: standard input is raw 16-bit mono samples at this rate."),
    Flag("allow_damage", SWITCH, "Go on past a damaged stretch, with a warning."),
    Flag("vad_filter", SWITCH, "Skip sound with no voice unheard, or never. Default: Whisper checks it if loud."),
    Flag("energy_gate", SWITCH, "Keep silence from the model."),
    Flag("mode", NAME, "sequential, or chunked: cut at pauses and batch the pieces. Default: what the model needs."),
    Flag("condition_on_previous_text", SWITCH, "In sequential mode, let each window read the text before it."),
    defaults=TranscribeOptions,
)

SEARCH = FlagGroup(
    "Search",
    Flag("beam_size", _WIDTH, "Beams. 1 is greedy search."),
    Flag("patience", _FACTOR, "End beam search at beams x patience finished texts."),
    Flag("length_penalty", _LIMIT, "Rank by log-probability / ((5 + length) / 6)^X. Default: by its mean."),
    Flag("temperature", NUMBER, "Temperature of the first attempt. Default: 0."),
    Flag("temperature_increment_on_fallback", _LIMIT, "Added for each retry, up to 1; none is no retry. Default: 0.2."),
    Flag("best_of", _WIDTH, "Samples drawn at a temperature above 0."),
    Flag("seed", WHOLE_OR_NONE, "Seed for sampling."),
    Flag("compression_ratio_threshold", _LIMIT, "Retry a window whose text compresses more than this."),
    Flag("logprob_threshold", _LIMIT, "Retry a window whose mean log-probability is below this."),
    Flag("no_speech_threshold", _LIMIT, "Skip such a window instead, if no speech is likelier than this."),
    Flag("max_initial_timestamp", _LIMIT, "The latest second at which a window's first segment starts."),
    Flag("suppress_tokens", _TOKENS, "Tokens never to write. Default: -1, the model's list of non-speech symbols."),
    Flag("suppress_blank", SWITCH, "Forbid a window's text to start with a space alone, or to be empty."),
    Flag("repetition_penalty", NUMBER, "Above 1, make tokens that the window already has less likely."),
    Flag("no_repeat_ngram_size", WHOLE_OR_NONE, "Never repeat a run of this many tokens in a window. 0 is off."),
    Flag("max_new_tokens", WHOLE_OR_NONE, "The most tokens for a window. Default: 224."),
    Flag("check_every", WHOLE_OR_NONE, "Steps between checks for a search's end. Default: 1 on a CPU, 8 on a GPU."),
    defaults=TranscribeOptions,
)


def decoding_options(given: Given) -> Given:
    """The keywords for `transcribe_many`, from the flags of both groups. A mistake is refused before a model loads."""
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
