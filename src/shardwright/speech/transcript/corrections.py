"""Finds what a person has corrected in a json, and carries that to the rest of it.

The json says each thing up to three times: in the whole text, in a segment, and in its words. Checksums tell which of
them still stands as it was written. Where they cannot, the segment counts, and the user is told.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from shardwright.speech.notice import excerpt
from shardwright.speech.text import graphemes
from shardwright.speech.transcript import edits
from shardwright.speech.transcript.labels import split_by_speaker, with_speaker
from shardwright.speech.transcript.segment import Segment, Turn

_MOST_QUOTED = 3

Written = tuple[Segment, Sequence[object]]
"""A segment as the file has it, and its checksums, if it has any."""


def checksum(text: str) -> str:
    """A checksum of `text` that its spacing does not change."""
    return f"{zlib.crc32(' '.join(text.split()).encode(errors='backslashreplace')):08x}"


def segment_checksums(segment: Segment) -> list[str]:
    """The checksums of a segment's words, of its own times and, if it has one, of its speaker."""
    speaker = [_speaker_checksum(segment)] if segment.speaker else []
    return [checksum(edits.words_text(segment)), _times_checksum(segment), *speaker]


def _times_checksum(segment: Segment) -> str:
    return checksum(f"{segment.start:.3f} {segment.end:.3f}")


def _speaker_checksum(segment: Segment) -> str:
    return checksum(f"speaker={segment.speaker}")


def corrected_texts(
    written: Sequence[Written], text: str | None, text_sum: object, warn: Callable[[str], None]
) -> list[Written]:
    """Segments whose words agree with them, each still with its checksums.

    Args:
        written: The file's segments in its order.
        text: The file's whole text, if it has one.
        text_sum: The checksum that is written beside it.
        warn: Is told of what may be a correction, and is not taken.
    """
    written = [(_with_spaced_words(segment), sums) for segment, sums in written]
    segments = [_with_words_text(segment, sums) for segment, sums in written]
    whole = " ".join((text or "").split())
    if passed_over := [change for each, sums in written for change in _doubts_of_words(each, sums, whole)]:
        warn(_passed_over("words", passed_over))
    joined = "".join(segment.text for segment in segments)
    all_words = "".join(edits.words_text(segment) for segment in segments)
    if text is not None and checksum(text) not in (text_sum, checksum(joined), checksum(all_words)):
        if segments and checksum(joined) == text_sum:
            shares = edits.share_out(text, [segment.text for segment in segments])
            segments = [replace(segment, text=share) for segment, share in zip(segments, shares, strict=True)]
        elif changes := edits.differences("".join(edits.spaced(each.text) for each in segments), text):
            warn(_passed_over('top-level "text"', changes))
    return [(_with_fitting_words(segment, sums), sums) for segment, (_, sums) in zip(segments, written, strict=True)]


def _with_spaced_words(segment: Segment) -> Segment:
    """Someone who types a word anew may leave out the space before it."""
    spoken = edits.words_text(segment)
    if not segment.words or edits.same_text(spoken, segment.text) or graphemes.is_unspaced(spoken):
        return segment
    words = (replace(word, word=f" {word.word}") if word.word[:1].isalnum() else word for word in segment.words)
    return replace(segment, words=tuple(words))


def _with_words_text(segment: Segment, sums: Sequence[object]) -> Segment:
    """The correction is in the words if the segment's own text is as it was written."""
    spoken = edits.words_text(segment)
    if not segment.words or checksum(segment.text) not in sums or edits.same_text(spoken, segment.text):
        return segment
    return replace(segment, text=spoken)


def _doubts_of_words(segment: Segment, sums: Sequence[object], whole: str) -> list[tuple[str, str]]:
    """Where a segment's words differ from it, unless it is known which of the two was edited."""
    spoken = edits.words_text(segment)
    if not segment.words or edits.same_text(spoken, segment.text):
        return []
    if checksum(segment.text) in sums or checksum(spoken) in sums or " ".join(spoken.split()) in whole:
        return []
    return edits.differences(segment.text, spoken)


def _with_fitting_words(segment: Segment, sums: Sequence[object]) -> Segment:
    fitted = edits.with_fitting_words(segment)
    retimed = segment.words and (segment.words[0].start, segment.words[-1].end) != (segment.start, segment.end)
    return edits.with_fitting_times(fitted) if retimed and _times_checksum(segment) not in sums else fitted


def _passed_over(place: str, changes: Sequence[tuple[str, str]]) -> str:
    quoted = [f'"{excerpt(used)}" and not "{excerpt(other)}"' for used, other in changes[:_MOST_QUOTED]]
    more = f", and {len(changes) - len(quoted):,} more" if len(changes) > len(quoted) else ""
    return (
        f"The segments differ from the {place}. The segments are used, so the text has {'; '.join(quoted)}{more}. "
        'If that is wrong, make the correction in the segment\'s "text".'
    )


def corrected_speakers(written: Sequence[Written], turns: Sequence[Turn]) -> tuple[list[Segment], list[Turn]]:
    """Segments that each have one speaker, as their words do, and the turns with the same changes of speaker."""
    corrected = []
    for segment, sums in written:
        speakers = {word.speaker for word in segment.words or () if word.speaker}
        if len(speakers) > 1 or (speakers and _speaker_checksum(segment) in sums):  # Any correction is in the words.
            words = tuple(replace(word, speaker=word.speaker or segment.speaker) for word in segment.words or ())
            parts = list(split_by_speaker(replace(segment, words=words)))
            old = segment.speaker
        else:
            parts = [with_speaker(segment, segment.speaker)]
            old = min(speakers, default=segment.speaker)
        corrected += parts
        for part in parts:
            if part.speaker and part.speaker != old:
                moved = Turn(start=part.start, end=part.end, speaker=part.speaker, channel=part.channel)
                turns = [piece for turn in turns for piece in (_cut(turn, moved) if turn.speaker == old else [turn])]
    return corrected, sorted(turns, key=lambda turn: turn.start)


def _cut(turn: Turn, moved: Turn) -> list[Turn]:
    start = max(turn.start, moved.start)
    end = min(turn.end, moved.end)
    if start >= end or turn.channel != moved.channel:
        return [turn]
    pieces = replace(turn, end=start), replace(moved, start=start, end=end), replace(turn, start=end)
    return [piece for piece in pieces if piece.start < piece.end]
