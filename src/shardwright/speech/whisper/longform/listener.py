"""Which words of a growing recording are final.

The last seconds are decoded again and again, with the words that are final forced as the start of the text. A word
becomes final when two passes agree on it, and the audio has gone on for a while after it.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from dataclasses import dataclass, replace

import numpy as np

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.coverage import (
    bare_words,
    keep_out_of_pauses,
    letters,
    says_more,
    span_of,
    speech_in,
    unwritten,
    word_key,
    written_spans,
)
from shardwright.speech.model import Probabilities, Steps, likeliest
from shardwright.speech.text.languages import UNSPACED
from shardwright.speech.transcript.transcript import Word
from shardwright.speech.vad.live import extended
from shardwright.speech.vad.regions import MARGIN, within
from shardwright.speech.vad.windows import Window
from shardwright.speech.whisper.decoding.context import WhisperContext
from shardwright.speech.whisper.decoding.search import Search
from shardwright.speech.whisper.decoding.words import time_words
from shardwright.speech.whisper.longform.evidence import proves_speech
from shardwright.speech.whisper.longform.language import (
    SURE_CHANGE,
    best_by_decoding,
    detect,
    phrase_windows,
    rivals_of,
    strays,
)
from shardwright.speech.whisper.longform.scores import scored_words

# In seconds. A word is settled by the sound after it, and Whisper invents an ending for a word that is cut off.
_SETTLED = 0.9
_DOUBTED = 2.0  # For a word whose probability is below the next.
_LIKELY = 0.6
_CERTAIN = 2.5  # After this long, it needs no second pass.
_PAUSE = 1.0  # After a pause this long, all that came before is final.
_BREAK = 2.0  # After this long, the audio before is let go.
_OVERLAP = 4.0  # Of final words, kept when older ones are let go.
_SKIPPED = 2.5  # Of speech with no word for it: the model took the forced text for the whole.
_TELLING = 3.0  # Of speech, for its language to be trusted.
_BRIEF = 2.0  # Of speech. More is no stray noise, however weak the detector finds it.
_SCRAP = 0.15  # Less speech is the fringe of a word that is final.
_STRAY = 0.1  # Words wait while their language is less probable than this.
_TOKENS_A_SECOND = 20  # More are a loop.


@dataclass(frozen=True)
class _TimedWord:
    word: Word
    tokens: list[int]

    @property
    def key(self) -> str:
        return word_key(self.word.word)


class WhisperListener:
    """One stream's passes.

    Attributes:
        language: The one that was given or last detected.
    """

    def __init__(self, context: WhisperContext, language: str | None) -> None:
        self.language = language
        self._context = context
        self._language_is_known = language is not None
        self._follows_language = language is None
        self._astray = False  # The phrase that is being spoken may be in another language.
        self._turn_before: str | None = None  # The language of the last turn, until this one has a final word.
        self._may_differ = False  # This turn sounds like another.
        self._cleared = -1  # The start of the last such phrase that was not.
        self._alone = False  # The audio that is held gets no prompt, as the model passed over it with one.
        self._audio = Window(0, np.zeros(0, np.float32))
        self._previous = context.opening_prompt
        self._final: list[_TimedWord] = []  # Those whose audio is still held.
        self._guess: list[_TimedWord] = []
        self._final_until = 0.0
        self._answered_until = 0
        self._wordless_until = 0  # The end of the last sound that was heard on its own, and had no words to add.
        self._most_held = context.window_size * 2 // 5

    @property
    def pending(self) -> str:
        """The words of the last pass that are not final."""
        return "".join(heard.word.word for heard in self._guess)

    def hear(self, samples: np.ndarray, last: bool) -> Steps[list[Word]]:
        """The words that `samples` make final. With `last` that is all of them, and any later audio is new speech."""
        words: list[Word] = []
        steps = np.array_split(samples, len(samples) // self._most_held + 1)
        for count, step in enumerate(steps, 1):
            self._audio = extended(self._audio, step, self._context.options)
            if len(self._audio.samples):
                words += yield from self._advance(last and count == len(steps))
        return words

    def _advance(self, last: bool) -> Steps[list[Word]]:
        stretches = self._audio.stretches
        end = self._audio.end
        quiet = _seconds(end - stretches[-1].end) if stretches else _BREAK
        words: list[Word] = []
        if self._guess or (stretches and stretches[-1].end > self._answered_until):
            flush = last or quiet >= _PAUSE
            words = yield from self._pass(flush)
            if flush:
                self._answered_until = end
        if last or quiet >= _BREAK:
            cut = end if last else max(end - _samples(_BREAK), stretches[-1].end if stretches else 0)
            self._let_go(len(self._final), cut)
            self._language_is_known &= not self._context.multilingual
        else:
            self._trim()
        if last and self._follows_language:
            self._turn_before = self._turn_before or self.language
        return words

    def _pass(self, flush: bool) -> Steps[list[Word]]:
        found = yield from self._decode()
        phrase = phrase_windows(self._audio)[-1]
        if self._astray and self._spoken(_seconds(phrase.start)) >= _TELLING:
            (probabilities,) = yield from detect(self._context, [phrase.samples])
            self._astray = False
            self._cleared = phrase.start
            if likeliest(probabilities) != self.language and max(probabilities.values()) >= SURE_CHANGE:
                return (yield from self._start_afresh(phrase.start, likeliest(probabilities), flush))
        if (cut := (yield from self._skipped(found, flush))) is not None:
            return (yield from self._start_afresh(cut, None, flush))
        reached = found[-1].word.end if found else self._final_until
        if not found and (self._final or self._previous) and self._spoken(reached) > (_PAUSE if flush else _SKIPPED):
            self._let_go(len(self._final), _samples(self._final_until))
            self._previous = []
            found = yield from self._decode()
        count = len(found) if flush else self._count_final(found)
        self._guess = found[count:]
        self._final += found[:count]
        if count:
            self._final_until = found[count - 1].word.end
            self._language_is_known |= self._spoken() >= _TELLING
            if self._turn_before not in (None, self.language):
                self._previous = []
            self._turn_before = None
        return [heard.word for heard in found[:count]]

    def _skipped(self, found: list[_TimedWord], flush: bool) -> Steps[int | None]:
        """Where to start afresh, if the model has passed over speech, as it does when a sentence comes again."""
        audio = self._audio
        if not self._context.options.detects_voice:
            return None
        # The final words stay in, or the end of the last, which is timed early, would look like a phrase with no words.
        settled = audio.part(audio.start, audio.end - (0 if flush else _samples(_SETTLED)))
        final_until = max(_samples(self._final_until), audio.start)
        words = [heard.word for heard in found]
        for whole in unwritten(settled, [(audio.start, final_until), *written_spans(words)]):
            phrase = whole.part(final_until, whole.end)
            if self._final or not self._alone or speech_in(audio, audio.start, phrase.start):
                cut = phrase.start
            elif speech_in(audio, phrase.end, settled.end):
                cut = phrase.end
            else:
                continue
            if (yield from self._has_more(phrase, words)):
                return cut
        return None

    def _has_more(self, phrase: Window, words: list[Word]) -> Steps[bool]:
        """Whether `phrase`, heard on its own, surely has more text than `words` give it.

        It may be a laugh or an "um", which the model rightly left out. Alone, such a sound gets an invented phrase.
        """
        if speech_in(phrase, self._wordless_until, phrase.end) <= _samples(_SCRAP):
            return False
        context = self._context.one_pass
        result, _ = yield from Search(
            context=context,
            features=functools.partial(context.features, phrase.samples),
            language=self.language,
            token_limit=_token_limit(len(phrase.samples)),
        ).run()
        new = bare_words(context.vocabulary.decode(result.tokens))
        old = bare_words("".join(word.word for word in words if phrase.start <= sum(span_of(word)) / 2 < phrase.end))
        is_believed = proves_speech(context, phrase, result, str(self.language))
        if is_believed and says_more(letters("".join(new)), letters("".join(old)), phrase):
            return True
        self._wordless_until = phrase.end
        return False

    def _start_afresh(self, cut: int, language: str | None, flush: bool) -> Steps[list[Word]]:
        """Finish the audio before the sample `cut`, and hear the rest in another `language`, or else with no prompt."""
        whole = self._audio
        cut = max(cut, _samples(self._final_until))
        self._audio = whole.part(whole.start, cut)
        words = (yield from self._pass(flush=True)) if self._spoken(self._final_until) > _SCRAP else []
        self._audio = whole
        self._let_go(len(self._final), cut)
        self._previous = []
        self._guess = []
        self._alone = language is None
        self.language = language or self.language
        return words + (yield from self._pass(flush))

    def _count_final(self, found: list[_TimedWord]) -> int:
        opening = self._may_differ or not self._language_is_known or not (self._final or self._previous)
        if opening and self._spoken() < _TELLING and len(self._audio.samples) < self._most_held:
            return 0
        if self._astray:
            return 0
        now = _seconds(self._audio.end)
        agreed = True
        # The last word's punctuation depends on what follows it.
        for index, (heard, earlier) in enumerate(zip(found[:-1], [*self._guess, *[None] * len(found)], strict=False)):
            agreed = agreed and earlier is not None and heard.key == earlier.key
            wait = _CERTAIN if not agreed else _SETTLED if heard.word.probability >= _LIKELY else _DOUBTED
            if now - heard.word.end < wait:
                return index
        return max(len(found) - 1, 0)

    def _spoken(self, since: float = 0.0) -> float:
        """The seconds of speech that are held."""
        return _seconds(sum(s.length for s in within(self._audio.stretches or (), _samples(since), self._audio.end)))

    def _decode(self) -> Steps[list[_TimedWord]]:
        """The words after the final ones."""
        context = self._context
        audio = self._audio
        self._astray = False
        self._may_differ = False
        if not audio.stretches:
            return []
        if not self._final:
            audio = audio.part(audio.stretches[0].start - MARGIN, audio.end)
        prefix = [token for heard in self._final for token in heard.tokens]
        known = self.language if (self._language_is_known and not self._turn_before) or self._final else None
        detected: Probabilities = {}

        def note_language(probabilities: Probabilities) -> None:
            detected.update(probabilities)
            self._follow_turn(first, probabilities)

        search = Search(
            context=context,
            features=functools.partial(context.features, audio.samples),
            language=known,
            on_language=note_language,
            previous=[] if self._alone else context.standing_prompt + self._previous,
            prefix=prefix,
            draft=[token for heard in self._guess for token in heard.tokens],
            token_limit=_token_limit(audio.end - max(audio.start, _samples(self._final_until))),
            seed=audio.end,
        )
        first = weakref.proxy(search)  # A circle of references would keep the encoder's output until a collection.
        result, outcome = yield from search.run()
        if detected and (rivals := rivals_of(search, result, detected)):
            search = search.again(language=(yield from best_by_decoding(search, result, detected, rivals)))
            result, outcome = yield from search.run()
        language = self.language = str(search.language)
        phrase = phrase_windows(self._audio)[-1]
        if known and self._follows_language and phrase.start > self._cleared:
            phrase = phrase.part(audio.start, audio.end)
            if self._spoken(_seconds(phrase.start)) >= _PAUSE:
                self._astray = bool(strays(audio, outcome, known, [phrase], _STRAY))
        if not context.vocabulary.text_tokens(result.tokens):
            return []
        # With only seconds to compare it with, the detector takes a bark or a sneeze for a word, though a weak one.
        is_weak = not prefix and self._spoken() < _BRIEF and not speech_in(audio, audio.start, audio.end)
        if is_weak and not proves_speech(context, audio, result, language):
            return []
        words = time_words(result, search, outcome.forced_pass, audio)
        if context.scores_tokens:
            words = scored_words(words, result, context.vocabulary)
        return self._fitted([_TimedWord(*pair) for pair in words])

    def _follow_turn(self, search: Search, probabilities: Probabilities) -> None:
        """A turn keeps the last one's language unless it is sure to have another, in which it reads no earlier text."""
        if self._turn_before in (None, search.language):
            return
        self._may_differ = True
        is_sure = max(probabilities.values()) >= SURE_CHANGE and self._spoken() >= _PAUSE
        if is_sure or not self._language_is_known:
            search.previous = [] if self._alone else self._context.standing_prompt
        else:
            search.language = self._turn_before

    def _fitted(self, found: list[_TimedWord]) -> list[_TimedWord]:
        """Keep the words after the final ones and within the speech, as the last takes in any silence after it."""
        assert self._audio.stretches
        earliest = max(self._final_until, _seconds(self._audio.stretches[0].start - MARGIN // 2))
        latest = max(earliest, _seconds(self._audio.stretches[-1].end))
        fitted = []
        for heard, word in zip(found, keep_out_of_pauses(self._audio, [each.word for each in found]), strict=True):
            start = min(max(word.start, earliest), latest)
            earliest = min(max(word.end, start), latest)
            fitted.append(replace(heard, word=replace(word, start=round(start, 2), end=round(earliest, 2))))
        spaced = self._context.written_language(self.language) not in UNSPACED
        if fitted and spaced and not self._final and not fitted[0].word.word[0].isspace():  # As tuned models write.
            fitted[0] = replace(fitted[0], word=replace(fitted[0].word, word=" " + fitted[0].word.word))
        return fitted

    def _trim(self) -> None:
        """Keep a pass cheap: let go of the oldest final words, up to the end of a sentence if there is one."""
        audio = self._audio
        most_tokens = self._context.max_context // 2
        if len(audio.samples) <= self._most_held and sum(len(heard.tokens) for heard in self._final) <= most_tokens:
            return
        now = _seconds(audio.end)
        options = []
        for count, (before, after) in enumerate(itertools.pairwise(self._final), 1):
            kept = now - after.word.start
            mark = before.word.word.rstrip()[-1:]
            if (
                kept <= _seconds(self._most_held) * 2 / 3
                and sum(len(h.tokens) for h in self._final[count:]) <= most_tokens
            ):
                options.append((kept >= _OVERLAP, mark in ".?!。？！", not mark.isalnum(), kept, count))
        if options:
            count = max(options)[-1]
            before, after = self._final[count - 1 : count + 1]
            self._let_go(count, _samples((before.word.end + after.word.start) / 2))
        else:
            self._let_go(len(self._final), _samples(self._final_until))
        if len(self._audio.samples) > self._most_held * 5 // 4:  # It has been heard often, and held no words.
            self._let_go(len(self._final), audio.end - self._most_held)

    def _let_go(self, count: int, sample: int) -> None:
        """Drop the audio before `sample`. The first `count` final words become the earlier text."""
        self._alone = False
        if count:
            tokens = [token for heard in self._final[:count] for token in heard.tokens]
            room = min(self._context.max_context // 4, self._context.max_context - len(self._context.standing_prompt))
            previous = self._previous + tokens if self._context.options.condition_on_previous_text else []
            self._previous = previous[max(len(previous) - room, 0) :]
            self._final = self._final[count:]
        self._audio = self._audio.part(min(sample, self._audio.end), self._audio.end)


def _token_limit(samples: int) -> int:
    return round(_TOKENS_A_SECOND * (_seconds(samples) + 1))


def _seconds(samples: int) -> float:
    return samples / SAMPLE_RATE


def _samples(seconds: float) -> int:
    return round(seconds * SAMPLE_RATE)
