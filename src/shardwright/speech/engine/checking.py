"""Transcribing a window, and decoding again any of its speech that the model passed over."""

from __future__ import annotations

import difflib
import functools
import itertools
from dataclasses import replace

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.coverage import (
    USUAL_RATE,
    Span,
    bare_words,
    edges_of,
    is_sparse,
    letters,
    notice_on,
    says_more,
    span_of,
    speech_in,
    unwritten,
    written_spans,
)
from shardwright.speech.model import DecodeContext, Decoded, Prior, SpeechModel, Steps
from shardwright.speech.notice import Notice
from shardwright.speech.transcript.segment import Segment
from shardwright.speech.vad.windows import Window
from shardwright.speech.word_edges import fit_to_sound

_SLACK = SAMPLE_RATE * 3 // 10  # A segment's rough times may reach so far into speech that is not its own.
_REMNANT = SAMPLE_RATE // 2  # So little speech after a word is the end of it, as words are timed early.
_MOST_DEPTH = 7
_SHORTEST_HALVED = 2 * SAMPLE_RATE
_LONG = 5 * SAMPLE_RATE
_SENTENCE = 5  # Words. Two readings contradict each other if both have so many, and share less than the next figure.
_UNLIKE = 0.3
_FASTEST = 35  # Letters a second. More are a loop.


def transcribe_checked(
    model: SpeechModel, context: DecodeContext, window: Window, prior: Prior, depth: int = 0
) -> Steps[Decoded]:
    """The model's text for `window`, held against its speech. Each segment has its language."""
    decoded = yield from model.transcribe(context, window, prior)
    heard = window.part(window.start, decoded.seek)
    segments = [replace(each, language=decoded.language) for each in _with_fitted_words(heard, decoded.segments)]
    words = [word for segment in decoded.segments for word in segment.words or ()]
    if decoded.words:
        segments = [replace(each, words=tuple(own)) for each, own in zip(segments, decoded.words, strict=True)]
        words = list(itertools.chain(*decoded.words))
    notices = list(decoded.notices)
    # Beside a lost phrase the model would skip the user's prompt again, or copy it.
    alone = prior.alone or bool(context.options.initial_prompt or context.options.hotwords)
    reached = window.start
    for phrase in unwritten(heard, written_spans(words) if words else list(map(span_of, segments))):
        if phrase.start < reached or depth == _MOST_DEPTH:
            continue
        first, last = _concerned(heard, phrase, segments, reached)
        old = segments[first:last]
        start, end = _between_neighbours(heard.part(reached, heard.end), phrase, segments, first, last)
        leading = [*prior.segments, *segments[:first]]
        own = Prior(
            language=decoded.language, fixed=prior.fixed, segments=leading, final=prior.final, again=True, alone=alone
        )
        hear = functools.partial(_hear_again, model, context, depth + 1)
        new, said = yield from hear(_pieces(phrase, window, old) if prior.alone else [phrase], replace(own, alone=True))
        reached = phrase.end
        opens = prior.opens and first == 0 and bool(segments)
        before: list[Segment] = []
        if any(bare_words(segment.text) for segment in new):  # An "um" is not worth the risk.
            before, said_before = yield from hear([heard.part(start, phrase.start)], replace(own, opens=opens))
            after, said_after = yield from hear([heard.part(phrase.end, end)], own)
            new = [*before, *new, *after]
            said = [*said_before, *said, *said_after]
            reached = end
        elif old:
            continue
        seconds = speech_in(phrase, phrase.start, phrase.end) / SAMPLE_RATE
        is_better = says_more(_length(new), _length(old), phrase) or (not said and _contradicts(new, old))
        if is_better and opens and not before:  # The text would no longer start with the prefix.
            notices.append(notice_on(phrase, "doubted", "The prefix does not seem to fit, so speech may be missing."))
        elif is_better and _length(new) <= _FASTEST * (reached - start) / SAMPLE_RATE:
            segments[first:last] = new
            segments = list(itertools.accumulate(segments, _after))
            notices = [notice for notice in notices if notice.kind != "dropped"] + said
        elif not old and seconds >= 1 and not any(_overlaps(notice, phrase) for notice in notices):
            notices.append(notice_on(phrase, "doubted", "There seems to be speech here, but no words were found."))
    if decoded.words:
        segments = [replace(segment, words=None) for segment in segments]
    return Decoded(segments, decoded.language, decoded.seek, notices)


def _hear_again(
    model: SpeechModel, context: DecodeContext, depth: int, parts: list[Window], prior: Prior
) -> Steps[tuple[list[Segment], list[Notice]]]:
    segments: list[Segment] = []
    notices: list[Notice] = []
    for part in parts:
        while speech_in(part, part.start, part.end) > _SLACK // 2:
            found = yield from transcribe_checked(model, context, part, prior, depth)
            prior = replace(prior, opens=prior.opens and not found.segments)
            segments += found.segments
            notices += found.notices
            part = part.part(found.seek, part.end)
    return segments, notices


def _contradicts(new: list[Segment], old: list[Segment]) -> bool:
    """Whether `old` is another sentence. A model that skips one may give its times to the next."""
    ours, theirs = ([word for each in side for word in bare_words(each.text)] for side in (new, old))
    if min(len(ours), len(theirs)) < _SENTENCE or 3 * len(ours) < 2 * len(theirs):
        return False
    return difflib.SequenceMatcher(None, ours, theirs).ratio() < _UNLIKE


def _between_neighbours(window: Window, phrase: Window, segments: list[Segment], first: int, last: int) -> Span:
    """The sound of `phrase`, and all of `window` that may be that of the segments from `first` to before `last`."""
    if first == last:
        return phrase.start, phrase.end
    start = edges_of(segments[first - 1])[1] if first else window.start
    for stretch in window.stretches or ():
        if first and start < stretch.end <= start + _REMNANT:
            start = stretch.end
            break
    end = edges_of(segments[last])[0] if last < len(segments) else window.end
    return min(max(start, window.start), phrase.start), max(end, phrase.end)


def _pieces(phrase: Window, window: Window, old: list[Segment]) -> list[Window]:
    """How to hear a `phrase` that was passed over though its `window` had no prompt. It may repeat itself."""
    speech = speech_in(phrase, phrase.start, phrase.end)
    if (phrase.start, phrase.end) != (window.start, window.end):
        return phrase.halves() if speech > _LONG else [phrase]
    divisible = len(phrase.stretches or ()) > 1 or speech >= _SHORTEST_HALVED
    return phrase.halves() if divisible and 0 < _length(old) < USUAL_RATE * speech / SAMPLE_RATE else []


def _after(before: Segment, segment: Segment) -> Segment:
    """`segment`, with no time earlier than the end of the one `before` it."""
    if segment.start >= before.end:
        return segment
    words = segment.words and tuple(
        replace(word, start=max(word.start, before.end), end=max(word.end, before.end)) for word in segment.words
    )
    return replace(segment, start=before.end, end=max(segment.end, before.end), words=words)


def _overlaps(notice: Notice, window: Window) -> bool:
    return notice.start < window.end / SAMPLE_RATE and notice.end > window.start / SAMPLE_RATE


def _concerned(window: Window, phrase: Window, segments: list[Segment], reached: int) -> tuple[int, int]:
    """The range of the segments that claim the speech of `phrase`. If none does, it is empty, at the phrase's place.

    Words that come twice may be timed at the wrong place, so a neighbour with too little text counts too.
    """
    middles = [sum(span_of(segment)) // 2 for segment in segments]
    first = sum(middle < phrase.start for middle in middles)
    last = sum(middle <= phrase.end for middle in middles)

    def claims(index: int) -> bool:
        return middles[index] >= reached and speech_in(phrase, *span_of(segments[index])) > _SLACK

    def is_thin(index: int) -> bool:
        return middles[index] >= reached and is_sparse(window, segments[index])

    for belongs in (claims, is_thin):
        if first > 0 and belongs(first - 1):
            first -= 1
        if last < len(segments) and belongs(last):
            last += 1
    return first, last


def _length(segments: list[Segment]) -> int:
    return sum(letters(segment.text) for segment in segments)


def _with_fitted_words(window: Window, segments: list[Segment]) -> list[Segment]:
    fitted = iter(fit_to_sound(window, [word for segment in segments for word in segment.words or ()]))
    groups = [tuple(itertools.islice(fitted, len(segment.words or ()))) for segment in segments]
    return [
        replace(segment, start=words[0].start, end=words[-1].end, words=words) if words else segment
        for segment, words in zip(segments, groups, strict=True)
    ]
