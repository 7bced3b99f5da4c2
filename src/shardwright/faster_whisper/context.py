"""faster-whisper's options as the engine's decode context."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import cast

from shardwright.common.validation import require_number
from shardwright.errors import OptionError
from shardwright.faster_whisper.results import TranscriptionOptions
from shardwright.faster_whisper.utils import get_logger
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.options import TranscribeOptions, WhisperTask
from shardwright.speech.whisper.decoding.context import WhisperContext
from shardwright.speech.whisper.model import Runtime
from shardwright.speech.whisper.model.assets import Assets
from shardwright.speech.whisper.model.vocabulary import WhisperVocabulary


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
    """

    second_thoughts = False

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
    ) -> None:
        _refuse_unsupported(given)
        require_number("length_penalty", given.length_penalty, -10, 10)
        require_number("prompt_reset_on_temperature", given.prompt_reset_on_temperature, -1e9, 1e9)
        super().__init__(runtime, assets, _engine_options(given, assets.vocabulary, task, clips, batched))
        self.window_size = window_size
        self.trusted_temperature = given.prompt_reset_on_temperature
        self.opening_marks = given.prepend_punctuations
        self.closing_marks = given.append_punctuations
        self._length_exponent = given.length_penalty
        hotwords = self._tokens("hotwords", given.hotwords, self.max_context, keep_end=False)
        prompt = self._tokens("initial_prompt", given.initial_prompt, self.max_context - len(hotwords), keep_end=True)
        self.standing_prompt = hotwords + prompt if batched else hotwords
        self.opening_prompt = [] if batched else prompt

    def length_cost(self, length: int) -> float:
        return max(length, 1) ** self._length_exponent

    def _tokens(self, name: str, prompt: str | Iterable[int] | None, room: int, keep_end: bool) -> list[int]:
        """faster-whisper shortens a prompt that is too long, so programs pass whole transcripts."""
        vocabulary = self.vocabulary
        if isinstance(prompt, str):
            prompt = vocabulary.encode(" " + prompt.strip()) if prompt.strip() else None
        tokens = [] if prompt is None else list(prompt) if isinstance(prompt, Iterable) else [None]
        for token in tokens:
            is_id = isinstance(token, Integral) and token >= 0
            if not (is_id and (vocabulary.is_text(int(token)) or vocabulary.is_timestamp(int(token)))):
                raise OptionError(f"{name} must be text, or the ids of text and timestamps. It has {token!r}.")
        if len(tokens) > room:
            get_logger().warning("%s has %d tokens, and is cut to %d.", name, len(tokens), room)
            tokens = tokens[len(tokens) - room :] if keep_end else tokens[:room]
        return [int(token) for token in tokens]


def window_samples(chunk_length: float | None, longest: int) -> int:
    """The samples in a window of `chunk_length` seconds, for a model that hears up to `longest`."""
    require_number("chunk_length", chunk_length or longest, 1, longest)
    return round((chunk_length or longest) * SAMPLE_RATE)


def _refuse_unsupported(given: TranscriptionOptions) -> None:
    if given.prefix:
        raise OptionError("prefix is not supported. initial_prompt steers the text without forcing it.")
    if given.word_timestamps and given.hallucination_silence_threshold is not None:
        raise OptionError("hallucination_silence_threshold is not supported. vad_filter=True keeps silence out.")


def _engine_options(
    given: TranscriptionOptions, vocabulary: WhisperVocabulary, task: str, clips: Sequence[float], batched: bool
) -> TranscribeOptions:
    """The engine refuses settings that can have no effect, and faster-whisper does not, so they are left out here."""
    beam_size = given.beam_size if 0 in given.temperatures else 1
    return TranscribeOptions(
        task=cast(WhisperTask, "transcribe" if task == "translate" and not vocabulary.multilingual else task),
        beam_size=beam_size,
        patience=1 if beam_size == 1 else given.patience,
        temperature=given.temperatures,
        best_of=given.best_of,
        max_new_tokens=given.max_new_tokens,
        suppress_tokens=_suppressed(given.suppress_tokens, vocabulary),
        suppress_blank=bool(given.suppress_blank),
        repetition_penalty=given.repetition_penalty,
        no_repeat_ngram_size=given.no_repeat_ngram_size,
        timestamps=False if given.without_timestamps else None,
        max_initial_timestamp=given.max_initial_timestamp,
        mode="chunked" if batched else "sequential",
        word_timestamps=bool(given.word_timestamps),
        condition_on_previous_text=bool(given.condition_on_previous_text),
        compression_ratio_threshold=given.compression_ratio_threshold,
        logprob_threshold=_at_most("log_prob_threshold", given.log_prob_threshold, 0),
        no_speech_threshold=_at_most("no_speech_threshold", given.no_speech_threshold, 1),
        energy_gate=False,
        vad_filter=False,
        multilingual=bool(given.multilingual),
        clip_timestamps=clips,
    )


def _at_most(name: str, threshold: float | None, highest: float) -> float | None:
    """A threshold above all that its measure can reach acts as one at the `highest`."""
    if threshold is None:
        return None
    require_number(name, threshold, -float("inf"), float("inf"))
    return min(threshold, highest)


def _suppressed(tokens: Sequence[int] | None, vocabulary: WhisperVocabulary) -> list[int]:
    """Any list but an empty one also bans the control tokens."""
    if isinstance(tokens, str) or not isinstance(tokens, Iterable | None):
        raise OptionError(f"suppress_tokens must be a list of ids, such as [-1, 13], not {tokens!r}.")
    listed = [] if tokens is None else list(tokens)
    controls = [vocabulary.start, *range(min(vocabulary.tasks.values()), vocabulary.no_timestamps)]
    return listed + controls if listed else []
