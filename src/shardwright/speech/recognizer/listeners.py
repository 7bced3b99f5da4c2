"""Which words of a growing recording are final.

A timed network hears the last seconds again and again, and its times say which words are new. One without times hears
each phrase once, when it has ended.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.coverage import keep_out_of_pauses, span_of, word_key
from shardwright.speech.model import DecodeContext, ScoredWord, Steps
from shardwright.speech.recognizer.hearing import hear
from shardwright.speech.transcript.segment import Word
from shardwright.speech.vad.energy import last_pause
from shardwright.speech.vad.live import extended
from shardwright.speech.vad.regions import MARGIN
from shardwright.speech.vad.windows import Window

# In samples.
_SETTLED = SAMPLE_RATE * 2 // 5  # After a word on which two passes agree.
_CERTAIN = SAMPLE_RATE  # After this long, it needs no second pass.
_STALE = SAMPLE_RATE * 5 // 2  # After this long, it needs no word to follow it.
_PAUSE = SAMPLE_RATE // 2  # After a pause this long, all that came before is final.
_BREAK = 2 * SAMPLE_RATE  # After this long, the audio before is let go.
_OPENING = SAMPLE_RATE  # With less speech, a network may guess at another language.
_LEAST_CONTEXT = 5 * SAMPLE_RATE
_MOST_HELD = 9 * SAMPLE_RATE
_JITTER = SAMPLE_RATE  # Two passes time one word within this.
_PHRASE_PAUSE = SAMPLE_RATE * 7 // 10
_LONGEST_PHRASE = 15 * SAMPLE_RATE

_MATCHED = 4  # The final words that are looked for in a pass.


class _Listener:
    """Holds the audio that may yet be needed."""

    def __init__(self, context: DecodeContext, language: str | None) -> None:
        self.language = language
        self._context = context
        self._options = context.options
        self._step = min(context.window_size // 6, _LEAST_CONTEXT)
        self._audio = Window(0, np.zeros(0, np.float32), ())

    @property
    def pending(self) -> str:
        """The words that are not final yet."""
        return ""

    def hear(self, samples: np.ndarray, last: bool) -> Steps[list[Word]]:
        """The words that `samples` make final. With `last` that is all of them, and any later audio is new speech."""
        words: list[Word] = []
        steps = np.array_split(samples, len(samples) // self._step + 1)
        for count, step in enumerate(steps, 1):
            self._audio = extended(self._audio, step, self._options)
            words += yield from self._advance(last and count == len(steps))
        return words

    def _advance(self, last: bool) -> Steps[list[Word]]:
        raise NotImplementedError

    def _quiet(self) -> int:
        """The samples since the last speech."""
        return self._audio.end - self._audio.stretches[-1].end if self._audio.stretches else _BREAK

    def _words(self, audio: Window, since: int = 0) -> Steps[list[Word]]:
        if not audio.stretches:
            return []
        audio = audio.part(audio.stretches[0].start - MARGIN, audio.end)
        words, _ = yield from hear(audio, self.language, self._options, since)
        if self._context.scores_tokens:
            return [ScoredWord(**vars(each.word), scores=each.scores) for each in words]
        return [each.word for each in words]

    def _let_go(self, sample: int) -> None:
        self._audio = self._audio.part(min(sample, self._audio.end), self._audio.end)


class PhraseListener(_Listener):
    """Each word has the times of its whole phrase."""

    def _advance(self, last: bool) -> Steps[list[Word]]:
        audio = self._audio
        if not audio.stretches and not last:
            self._let_go(audio.end - _BREAK)
            return []
        pauses = [a.end for a, b in itertools.pairwise(audio.stretches or ()) if b.start - a.end >= _PHRASE_PAUSE]
        if last or self._quiet() >= _PHRASE_PAUSE:
            end = audio.end
        elif pauses:
            end = pauses[-1] + MARGIN
        elif len(audio.samples) >= _LONGEST_PHRASE:
            end = audio.start + last_pause(audio.samples)
        else:
            return []
        self._let_go(end)
        return (yield from self._words(audio.part(audio.start, end)))


class WordListener(_Listener):
    """A word is final when two passes agree on it, and the audio has gone on for a while after it."""

    def __init__(self, context: DecodeContext, language: str | None) -> None:
        super().__init__(context, language)
        self._final: list[Word] = []  # Those whose audio is still held.
        self._guess: list[Word] = []
        self._final_until = 0
        self._answered_until = 0

    @property
    def pending(self) -> str:
        """The words of the last pass that are not final."""
        return "".join(word.word for word in self._guess)

    def _advance(self, last: bool) -> Steps[list[Word]]:
        audio = self._audio
        words: list[Word] = []
        if self._guess or (audio.stretches and audio.stretches[-1].end > self._answered_until):
            flush = last or self._quiet() >= _PAUSE
            if flush and audio.stretches and not last:  # The next word may have begun, unknown to the detector.
                audio = audio.part(audio.start, audio.stretches[-1].end + MARGIN)
            found = yield from self._new_words(audio)
            count = len(found) if flush else self._count_final(found)
            words = found[:count]
            self._guess = found[count:]
            self._final += words
            if words:
                self._final_until = span_of(words[-1])[1]
            if flush:
                self._answered_until = audio.end
        if last:
            self._final = []
            self._let_go(self._audio.end)
        self._trim()
        return words

    def _new_words(self, audio: Window) -> Steps[list[Word]]:
        """Those after the final ones. A pass that lacks most of these has gone astray, and starts later instead."""
        since = max(self._final_until, self._answered_until)
        words = yield from self._words(audio, since)
        repeated = sum(any(_is_same(final, word) for word in words) for final in self._final)
        if len(self._final) >= _MATCHED and 2 * repeated < len(self._final):
            self._final = self._final[len(self._final) // 3 :]
            self._let_go(span_of(self._final[0])[0])
            audio = audio.part(self._audio.start, audio.end)
            words = yield from self._words(audio, since)
        found = self._after_final(words)
        earliest = self._final_until / SAMPLE_RATE
        return [
            replace(word, start=max(word.start, earliest), end=max(word.end, earliest))
            for word in keep_out_of_pauses(audio, found)
        ]

    def _after_final(self, words: list[Word]) -> list[Word]:
        """What follows the place where this pass has the last final words, or else the place where they were said."""
        ends = []
        for count, word in enumerate(words, 1):
            pairs = zip(reversed(words[:count]), self._final[: -_MATCHED - 1 : -1], strict=False)
            same = len(list(itertools.takewhile(lambda pair: _is_same(*pair), pairs)))
            if same:
                ends.append((same, -abs(span_of(word)[1] - self._final_until), count))
        if ends:
            return words[max(ends)[-1] :]
        return list(itertools.dropwhile(self._is_old, words))

    def _is_old(self, word: Word) -> bool:
        """Whether it is mostly before the end of the final words, or takes in most of the last."""
        start, end = span_of(word)
        covers_last = bool(self._final) and start < sum(span_of(self._final[-1])) // 2
        return covers_last or (start + end) // 2 <= self._final_until

    def _count_final(self, found: list[Word]) -> int:
        audio = self._audio
        spoken = sum(stretch.length for stretch in audio.stretches or ())
        if not self._final and spoken < _OPENING and len(audio.samples) < _LEAST_CONTEXT:
            return 0
        # The last word may be cut off, and its punctuation depends on what follows it.
        for index, word in enumerate(found[:-1]):
            agreed = any(_is_same(word, earlier) for earlier in self._guess)
            if audio.end - span_of(word)[1] < (_SETTLED if agreed else _CERTAIN):
                return index
        is_stale = bool(found) and audio.end - span_of(found[-1])[1] >= _STALE
        return len(found) if is_stale else max(len(found) - 1, 0)

    def _trim(self) -> None:
        """Keep a pass cheap: let go of the oldest final words, up to the end of a sentence if there is one."""
        audio = self._audio
        if self._quiet() >= _BREAK:
            cut = audio.end - _BREAK
        elif len(audio.samples) <= _MOST_HELD:
            return
        else:
            places = [
                (not before.word[-1].isalnum(), after.start - before.end, (span_of(before)[1] + span_of(after)[0]) // 2)
                for before, after in itertools.pairwise(self._final)
                if _LEAST_CONTEXT <= audio.end - span_of(after)[0] <= _MOST_HELD - SAMPLE_RATE
            ]
            open_from = span_of(self._guess[0])[0] - MARGIN if self._guess else audio.end
            cut = max(places)[-1] if places else min(audio.end - _MOST_HELD + SAMPLE_RATE, open_from)
        self._final = [word for word in self._final if span_of(word)[1] > cut]
        self._let_go(cut)


def _is_same(word: Word, other: Word) -> bool:
    return word_key(word.word) == word_key(other.word) and abs(span_of(word)[1] - span_of(other)[1]) <= _JITTER
