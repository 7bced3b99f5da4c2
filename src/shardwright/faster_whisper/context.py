"""faster-whisper's options as the engine's decode context."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import cast

from shardwright.common.validation import require_count, require_number
from shardwright.errors import OptionError
from shardwright.faster_whisper.results import TranscriptionOptions
from shardwright.faster_whisper.utils import get_logger
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.options import MAX_HYPOTHESES, TranscribeOptions, WhisperTask
from shardwright.speech.whisper.decoding.context import WhisperContext
from shardwright.speech.whisper.model import Runtime
from shardwright.speech.whisper.model.assets import Assets
from shardwright.speech.whisper.model.vocabulary import WhisperVocabulary

# The decoder's positions that prompts always leave: six for the tokens that steer it, and a short segment's worth.
_KEPT_FREE = 30


class FasterWhisperContext(WhisperContext):
    """It also sets what the engine has no keyword for.

    Args:
        runtime: The model.
        assets: Its tokens.
        given: The caller's options.
        task: "transcribe" or "translate".
        clips: Seconds at which the parts to decode start and end, in turn. Empty for all.
        window_size: The most samples in a window.
        batched: Each clip is decoded by itself.
        non_speech: Gives the ids that -1 stands for in `suppress_tokens`.

    Attributes:
        silence_threshold: If set, suspect text between silences of so many seconds is dropped.
        duration: The seconds of sound that are decoded, once they are known.
    """

    second_thoughts = False
    duration = math.inf

    def __init__(
        self,
        runtime: Runtime,
        assets: Assets,
        given: TranscriptionOptions,
        *,
        task: str,
        clips: Sequence[float],
        window_size: int,
        batched: bool,
        non_speech: Callable[[], Sequence[int]],
    ) -> None:
        options = replace(
            _engine_options(given, assets.vocabulary, task, clips, batched),
            suppress_tokens=_suppressed(given.suppress_tokens, assets.vocabulary, non_speech),
        )
        # The engine refuses to translate with turbo. A conversion does not say whether it was tuned to.
        super().__init__(runtime, assets, replace(options, task="transcribe"))
        self.options = replace(self.options, task=options.task)
        if options.task == "translate" and not assets.can_translate:
            get_logger().warning("large-v3-turbo was not trained to translate, so the text may not be in English.")
        self.window_size = window_size
        self.trusted_temperature = _clamp(
            "prompt_reset_on_temperature", given.prompt_reset_on_temperature, -1, math.inf, math.inf
        )
        self.opening_marks = given.prepend_punctuations or ""
        self.closing_marks = given.append_punctuations or ""
        self.silence_threshold = None
        if given.word_timestamps and given.hallucination_silence_threshold is not None:
            self.silence_threshold = _clamp("hallucination_silence_threshold", given.hallucination_silence_threshold)
        self._length_exponent = _clamp("length_penalty", given.length_penalty, -10, 10, 1)
        self._set_prompts(given, batched)

    def _set_prompts(self, given: TranscriptionOptions, batched: bool) -> None:
        """The hotwords, the earlier text and the prefix may each take half of the decoder, while it has room."""
        each = self.max_context
        room = max(self.runtime.shape.text_positions - _KEPT_FREE, each)
        hotwords = self._tokens("hotwords", given.hotwords or None, each, keep_end=False)
        self.max_context = min(len(hotwords) + each, room)
        prompt = self._tokens("initial_prompt", given.initial_prompt, self.max_context - len(hotwords), keep_end=True)
        self.standing_prompt = hotwords + prompt if batched else hotwords
        self.opening_prompt = [] if batched else prompt
        self.prefix = self._tokens("prefix", given.prefix or None, each, keep_end=False)
        self.before_prefix = prompt[max(len(prompt) + len(self.prefix) - room, 0) :]

    def length_cost(self, length: int) -> float:
        return max(length, 1) ** self._length_exponent

    def _tokens(self, name: str, prompt: str | Iterable[int] | None, room: int, keep_end: bool) -> list[int]:
        """faster-whisper shortens a prompt that is too long, so programs pass whole transcripts."""
        vocabulary = self.vocabulary
        if isinstance(prompt, str):
            tokens = vocabulary.encode(" " + prompt.strip()) if prompt.strip() else []
        else:
            ids = _ids(name, prompt, 0)
            if ids and max(ids) >= vocabulary.size:
                raise OptionError(f"{name} has {max(ids)}, but this model's ids end at {vocabulary.size - 1}.")
            # A tokenizer puts control tokens around text. The decoder gets its own.
            tokens = [token for token in ids if vocabulary.is_text(token) or vocabulary.is_timestamp(token)]
        if len(tokens) > room:
            get_logger().warning("%s has %d tokens, and is cut to %d.", name, len(tokens), room)
            tokens = tokens[len(tokens) - room :] if keep_end else tokens[:room]
        return tokens


def window_samples(chunk_length: float | None, longest: int) -> int:
    """The samples in a window of `chunk_length` seconds, for a model that hears up to `longest`."""
    require_number("chunk_length", chunk_length or longest, 1, math.inf)
    return round(min(chunk_length or longest, longest) * SAMPLE_RATE)


def _engine_options(
    given: TranscriptionOptions, vocabulary: WhisperVocabulary, task: str, clips: Sequence[float], batched: bool
) -> TranscribeOptions:
    """The engine refuses values that can have no effect, or no more than another. faster-whisper takes them."""
    temperatures = [_clamp("temperature", each, 0, 100) for each in given.temperatures]
    beam_size = 1 if given.beam_size is None or 0 not in temperatures else given.beam_size
    require_count("beam_size", beam_size)

    def threshold(name: str, low: float, high: float) -> float | None:
        value = getattr(given, name)
        return None if value is None else _clamp(name, value, low, high)

    return TranscribeOptions(
        task=cast(WhisperTask, task if vocabulary.multilingual else "transcribe"),
        beam_size=beam_size,
        patience=1 if beam_size == 1 else _clamp("patience", given.patience, 1 / beam_size, MAX_HYPOTHESES, 1),
        temperature=temperatures,
        best_of=(given.best_of or 1) if any(temperatures) else 1,
        max_new_tokens=given.max_new_tokens,
        suppress_blank=bool(given.suppress_blank),
        repetition_penalty=1 if given.repetition_penalty is None else given.repetition_penalty,
        no_repeat_ngram_size=given.no_repeat_ngram_size or 0,
        timestamps=False if given.without_timestamps else None,
        max_initial_timestamp=threshold("max_initial_timestamp", 0, 30),
        mode="chunked" if batched else "sequential",
        word_timestamps=bool(given.word_timestamps),
        condition_on_previous_text=bool(given.condition_on_previous_text),
        compression_ratio_threshold=threshold("compression_ratio_threshold", 0, math.inf),
        logprob_threshold=threshold("log_prob_threshold", -math.inf, 0),
        no_speech_threshold=threshold("no_speech_threshold", 0, 1),
        energy_gate=False,
        vad_filter=False,
        multilingual=bool(given.multilingual),
        clip_timestamps=clips,
    )


def _clamp(
    name: str, value: float | None, low: float = 0, high: float = math.inf, default: float | None = None
) -> float:
    """A number beyond the range in which it matters acts as one at the range's end."""
    value = default if value is None else value
    if not isinstance(value, Real) or math.isnan(value):
        raise OptionError(f"{name} must be a number, not {value!r}.")
    return min(max(float(value), low), high)


def _ids(name: str, tokens: Iterable[int] | None, least: float) -> list[int]:
    listed = list(tokens) if isinstance(tokens, Iterable) else [] if tokens is None else None
    if listed is None or not all(isinstance(token, Integral) and token >= least for token in listed):
        raise OptionError(f"{name} is not a list of token ids, such as [13, 400]: {tokens!r:.60}.")
    return [int(token) for token in listed]


def _suppressed(
    tokens: Iterable[int] | None, vocabulary: WhisperVocabulary, non_speech: Callable[[], Sequence[int]]
) -> list[int]:
    """Any list but an empty one also bans the control tokens."""
    listed = _ids("suppress_tokens", tokens, -math.inf)
    if not listed:
        return []
    controls = [vocabulary.start, *range(min(vocabulary.tasks.values()), vocabulary.no_timestamps)]
    signs = non_speech() if -1 in listed else ()
    return [*(token for token in listed if 0 <= token < vocabulary.size), *signs, *controls]
