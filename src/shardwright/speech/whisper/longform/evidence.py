"""Whether what Whisper wrote for a window was said in it."""

from __future__ import annotations

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.coverage import letters, word_key
from shardwright.speech.text.languages import UNSPACED
from shardwright.speech.vad.regions import clear_speech
from shardwright.speech.vad.windows import Window
from shardwright.speech.whisper.decoding.context import Result, WhisperContext

# What Whisper invents is a stock phrase, a credit line or one syllable again and again, so it has few different words.
_MANY_WORDS = 10
_FEW_WORDS = 4
_WORDS_A_SECOND = 0.9  # Between those two, a short window needs no more words than a slow song has in it.
_SUNG_LOGPROB = -0.9
_SPOKEN_LOGPROB = -0.8
_SPOKEN_NO_SPEECH = 0.5
_FASTEST = 25  # Letters a second. A longer text cannot have been said in what the detector suspects.
_LOOP_RATIO = 2.4


def holds_speech(context: WhisperContext, window: Window, result: Result, language: str) -> bool:
    """The less the detector heard, the more it takes."""
    if window.doubtful:
        return proves_speech(context, window, result, language)
    if not context.is_silence(result):
        return True
    return _is_plain(result) and _detector_knows_better(context, window, result, language)


def proves_speech(context: WhisperContext, window: Window, result: Result, language: str) -> bool:
    """Whether the text is good enough to be believed where there is reason to doubt that anything was said."""
    plain = _is_plain(result)
    if result.avg_logprob > _SUNG_LOGPROB:
        expected = _WORDS_A_SECOND * len(window.samples) / SAMPLE_RATE if plain else _MANY_WORDS
        needed = min(max(expected, _FEW_WORDS), _MANY_WORDS)
        # On noise Whisper may recite its prompt. Where words have no spaces, these are characters or little more.
        new = set(_words(context, result.tokens, language)) - set(_words(context, context.standing_prompt, language))
        if len(new) >= needed * (2 if context.written_language(language) in UNSPACED else 1):
            return True
    sure = result.avg_logprob > _SPOKEN_LOGPROB and result.no_speech_prob < _SPOKEN_NO_SPEECH
    suspected = sum(stretch.length for stretch in window.stretches or ()) / SAMPLE_RATE
    return sure and plain and letters(context.vocabulary.decode(result.tokens)) <= _FASTEST * suspected


def leaves_speech_out(window: Window, written_to: int) -> bool:
    """Whether plain speech begins after the sample at which Whisper closed the window's last segment."""
    return clear_speech(stretch for stretch in window.stretches or () if stretch.start >= written_to) >= SAMPLE_RATE


def _is_plain(result: Result) -> bool:
    return result.ended and result.compression_ratio < _LOOP_RATIO


def _detector_knows_better(context: WhisperContext, window: Window, result: Result, language: str) -> bool:
    """Whisper expects no speech in a window that has a single word, and now and then in one that is full of them."""
    stretches = window.stretches or ()
    lone = any(stretch.word for stretch in stretches) and sum(stretch.length for stretch in stretches) < SAMPLE_RATE
    words = _words(context, result.tokens, language)
    stutters = len(words) > 2 and len(set(words)) == 1  # A sneeze or a bark is written so.
    return (lone and not stutters) or clear_speech(stretches) >= SAMPLE_RATE


def _words(context: WhisperContext, tokens: list[int], language: str) -> list[str]:
    vocabulary = context.vocabulary
    found = vocabulary.split_words(vocabulary.text_tokens(tokens), context.written_language(language))
    return [key for word, _ in found if (key := word_key(word))]
