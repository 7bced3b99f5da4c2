"""Transcribing a window, and decoding again any of its speech that the model passed over."""

from __future__ import annotations

from dataclasses import replace

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.coverage import (
    USUAL_RATE,
    is_sparse,
    keep_out_of_pauses,
    letters,
    notice_on,
    span_of,
    speech_in,
    unwritten,
    written_spans,
)
from shardwright.speech.model import DecodeContext, Decoded, Prior, SpeechModel, Steps
from shardwright.speech.notice import Notice
from shardwright.speech.transcript.segment import Segment
from shardwright.speech.vad.windows import Window

_SLACK = SAMPLE_RATE * 3 // 10  # A segment's rough times may reach so far into speech that is not its own.
_MOST_DEPTH = 5
_SHORTEST_HALVED = 2 * SAMPLE_RATE
# A second reading replaces the first if it adds so many letters for each second that was passed over, or this share.
_GAIN_A_SECOND = 4
_GAIN = 0.2
_LEAST_GAIN = 3
_FASTEST = 35  # Letters a second. More are a loop.


def transcribe_checked(
    model: SpeechModel, context: DecodeContext, window: Window, prior: Prior, depth: int = 0
) -> Steps[Decoded]:
    """The model's text for `window`, held against its speech. Each segment has its language."""
    decoded = yield from model.transcribe(context, window, prior)
    words = decoded.words or [word for segment in decoded.segments for word in segment.words or ()]
    segments = [_out_of_pauses(window, replace(segment, language=decoded.language)) for segment in decoded.segments]
    notices = list(decoded.notices)
    heard = window.part(window.start, decoded.seek)
    reached = window.start
    for phrase in unwritten(heard, written_spans(words) if words else list(map(span_of, segments))):
        if phrase.start < reached or depth == _MOST_DEPTH:
            continue
        first, last = _concerned(heard, phrase, segments, reached)
        old = segments[first:last]
        edges = [phrase.start, phrase.end, *(edge for segment in old for edge in span_of(segment))]
        # A segment's words may lie outside its rough times, so it gets all the sound that has no neighbour.
        start = reached if old and first == 0 else min(edges)
        reached = heard.end if old and last == len(segments) else max(edges)
        parts = [heard.part(start, phrase.start), phrase, heard.part(phrase.end, reached)]
        is_whole = prior.alone and (phrase.start, phrase.end) == (window.start, window.end)
        if is_whole:
            parts = phrase.halves() if _may_hold_repeats(phrase, old) else []
        new: list[Segment] = []
        said: list[Notice] = []
        for part in parts:
            alone = prior.alone or part is phrase
            while speech_in(part, part.start, part.end) > _SLACK // 2:
                before = [*prior.segments, *segments[:first], *new]
                own = Prior(language=decoded.language, fixed=prior.fixed, segments=before, alone=alone)
                found = yield from transcribe_checked(model, context, part, own, depth + 1)
                new += found.segments
                said += found.notices
                part = part.part(found.seek, part.end)
        seconds = speech_in(phrase, phrase.start, phrase.end) / SAMPLE_RATE
        gain = max(_LEAST_GAIN, min(_GAIN_A_SECOND * seconds, _GAIN * _length(old)))
        if _length(old) + gain <= _length(new) <= _FASTEST * (reached - start) / SAMPLE_RATE:
            segments[first:last] = new
            notices = [notice for notice in notices if notice.kind != "dropped"] + said
        elif not old and seconds >= 1 and not any(_overlaps(notice, phrase) for notice in notices):
            notices.append(notice_on(phrase, "doubted", "There seems to be speech here, but no words were found."))
    return Decoded(segments, decoded.language, decoded.seek, notices)


def _may_hold_repeats(phrase: Window, segments: list[Segment]) -> bool:
    """Whether a phrase that was heard alone has so little text that its words may come twice, with no clear pause."""
    speech = speech_in(phrase, phrase.start, phrase.end)
    divisible = len(phrase.stretches or ()) > 1 or speech >= _SHORTEST_HALVED
    return divisible and 0 < _length(segments) < USUAL_RATE * speech / SAMPLE_RATE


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


def _out_of_pauses(window: Window, segment: Segment) -> Segment:
    if not segment.words:
        return segment
    words = keep_out_of_pauses(window, segment.words)
    return replace(segment, start=words[0].start, end=words[-1].end, words=words)
