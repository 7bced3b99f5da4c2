"""Whether what Whisper wrote for a window was said in it."""

from __future__ import annotations

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.text.languages import UNSPACED
from shardwright.speech.vad.regions import clear_speech
from shardwright.speech.vad.windows import Window
from shardwright.speech.whisper.decoding.context import Result, WhisperContext

# What Whisper invents is a stock phrase, a credit line or one syllable again and again, so it has few different words.
_MANY_WORDS = 10
_SUNG_LOGPROB = -0.9
_SPOKEN_LOGPROB = -0.8
_SPOKEN_NO_SPEECH = 0.5
_LOOP_RATIO = 2.4


def holds_speech(context: WhisperContext, window: Window, result: Result, language: str) -> bool:
    """The less the detector heard, the more it takes."""
    plain = result.ended and result.compression_ratio < _LOOP_RATIO
    if not window.doubtful:
        return not context.is_silence(result) or (plain and _detector_knows_better(window))
    if result.avg_logprob > _SUNG_LOGPROB and _has_many_words(context, result, language):
        return True
    sure = result.avg_logprob > _SPOKEN_LOGPROB and result.no_speech_prob < _SPOKEN_NO_SPEECH
    return bool(window.stretches) and sure and plain


def leaves_speech_out(window: Window, written_to: int) -> bool:
    """Whether plain speech begins after the sample at which Whisper closed the window's last segment."""
    return clear_speech(stretch for stretch in window.stretches or () if stretch.start >= written_to) >= SAMPLE_RATE


def _detector_knows_better(window: Window) -> bool:
    """Whisper expects no speech in a window that has a single word, and now and then in one that is full of them."""
    stretches = window.stretches or ()
    lone = any(stretch.word for stretch in stretches) and sum(stretch.length for stretch in stretches) < SAMPLE_RATE
    return lone or clear_speech(stretches) >= SAMPLE_RATE


def _has_many_words(context: WhisperContext, result: Result, language: str) -> bool:
    language = "en" if context.options.task == "translate" else language

    def words(tokens: list[int]) -> set[str]:
        found = context.vocabulary.split_words(context.vocabulary.text_tokens(tokens), language)
        return {"".join(filter(str.isalnum, word)).casefold() for word, _ in found} - {""}

    # On noise Whisper may recite its prompt. Where words have no spaces, these are characters or little more.
    return len(words(result.tokens) - words(context.standing_prompt)) >= _MANY_WORDS * (
        2 if language in UNSPACED else 1
    )
