"""Who says what: the labels of speakers and channels, and the names that a user gives them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardwright.errors import OptionError
from shardwright.speech.transcript.pieces import one_line
from shardwright.speech.transcript.segment import Segment, Turn

_NUMBERED = re.compile(r"Speaker ([1-9][0-9]{0,5})")


class Voice(NamedTuple):
    """What tells one person's text from another's."""

    channel: int | None
    speaker: str | None

    @property
    def label(self) -> str:
        """What a reader is shown, on one line. It is empty if nothing is known."""
        return one_line(self.speaker or "").strip() or ("" if self.channel is None else f"ch{self.channel}")


def voice_of(part: Segment | Turn) -> Voice:
    """Whose a segment or a turn is."""
    return Voice(part.channel, part.speaker)


def speaker_label(index: int) -> str:
    """The label of a speaker who has no name. The first to be heard has index 0."""
    return f"Speaker {index + 1}"


def with_speaker(segment: Segment, speaker: str | None) -> Segment:
    """`segment` and all its words as said by `speaker`."""
    words = segment.words and tuple(replace(word, speaker=speaker) for word in segment.words)
    return replace(segment, speaker=speaker, words=words)


def split_by_speaker(segment: Segment) -> Iterator[Segment]:
    """A segment for each run of words with one speaker. The first keeps all the tokens."""
    runs = [tuple(run) for _, run in itertools.groupby(segment.words or (), lambda word: word.speaker)]
    if len(runs) < 2:
        yield replace(segment, speaker=runs[0][0].speaker) if runs else segment
        return
    for words in runs:
        yield replace(
            segment,
            start=segment.start if words is runs[0] else words[0].start,
            end=segment.end if words is runs[-1] else words[-1].end,
            text="".join(word.word for word in words),
            tokens=segment.tokens if words is runs[0] else (),
            words=words,
            speaker=words[0].speaker,
        )


def with_names(
    segments: Sequence[Segment], turns: Sequence[Turn], names: Sequence[str], warn: Callable[[str], None]
) -> tuple[tuple[Segment, ...], tuple[Turn, ...]]:
    """Give `names` to the speakers or, if there are none, to the channels. An empty name leaves a label as it is."""
    voices = list(dict.fromkeys([*map(voice_of, segments), *map(voice_of, turns)]))
    indices = _indices(voices)
    if voices and not indices:
        raise OptionError("There are no speakers to name. Transcribe with --diarize, or with --channels split.")
    if unused := [name for index, name in enumerate(names) if name and index not in indices.values()]:
        warn(f"There is no speaker to be named {', '.join(unused)}. Check that the others have the right names.")
    given = {voice: names[index] for voice, index in indices.items() if index < len(names) and names[index]}
    return (
        tuple(with_speaker(segment, given.get(voice_of(segment), segment.speaker)) for segment in segments),
        tuple(replace(turn, speaker=given.get(voice_of(turn), turn.speaker)) for turn in turns),
    )


def _indices(voices: Sequence[Voice]) -> dict[Voice, int]:
    """Which name each voice gets. "Speaker 2" gets the second, and those who have names get the rest, as heard."""
    speakers = list(dict.fromkeys(voice.speaker for voice in voices if voice.speaker))
    if not speakers:
        return {voice: voice.channel for voice in voices if voice.channel is not None}
    indices = {speaker: int(match[1]) - 1 for speaker in speakers if (match := _NUMBERED.fullmatch(speaker))}
    taken = set(indices.values())
    free = (index for index in itertools.count() if index not in taken)
    indices |= {speaker: next(free) for speaker in speakers if speaker not in indices}
    return {voice: indices[voice.speaker] for voice in voices if voice.speaker}
