"""Segments as subtitle cues: which text is shown together, and when. No two cues overlap, and each lasts some time."""

from __future__ import annotations

import bisect
import heapq
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from shardwright.speech.transcript import broadcast
from shardwright.speech.transcript.cue_limits import CueLimits
from shardwright.speech.transcript.labels import Voice, voice_of
from shardwright.speech.transcript.pieces import Piece, smallest_pieces, word_pieces
from shardwright.speech.transcript.segment import Segment

# A cue that spans segments ends at a pause of this length, so that text is not on screen long before it is spoken.
_PAUSE_SECONDS = 3.0
# A voice that another talks over is cut there, unless that leaves it less than this on one side.
_TURN_SECONDS = 1.0
# In milliseconds: a frame of video, the time to take in a word, and broadcasters' limits.
_FRAME = 40
_GLANCE = 400
_SHORTEST = math.ceil(1000 * broadcast.SHORTEST_SECONDS)
_LONGEST = round(1000 * broadcast.LONGEST_SECONDS)
_GAP = math.ceil(1000 * broadcast.GAP_SECONDS)


@dataclass
class ShownCue:
    """Lines of one voice, and when they are shown, in milliseconds.

    Attributes:
        wanted: The time that it should have, if the silence after it allows.
        needed: The time that it may also take from the silence before it, and from neighbours that can spare it.
    """

    lines: list[list[Piece]]
    voice: Voice
    start: int
    end: int
    wanted: int = 0
    needed: int = 0

    @property
    def size(self) -> int:
        """The number of columns of text that the cue shows."""
        return sum(broadcast.columns("".join(piece.text for piece in line).strip()) for line in self.lines)

    @property
    def speed(self) -> float:
        """The columns that are to be read in a second."""
        return 1000 * self.size / (self.end - self.start)


def milliseconds(seconds: float) -> int:
    """A time as the formats hold it."""
    return round(seconds * 1000)


def make_cues(
    segments: Sequence[Segment], limits: CueLimits, duration: float, indents: Mapping[Voice, int]
) -> list[ShownCue]:
    """The cues for `segments`, each of which has text.

    Args:
        segments: In the order of their starts.
        limits: Their layout.
        duration: The recording's length, past which no cue is lengthened.
        indents: For each voice of `segments`, the characters that its label takes on a cue's first line.
    """
    voices = [list(_voice_cues(segments, voice, limits, indent)) for voice, indent in indents.items()]
    cues = list(heapq.merge(*voices, key=lambda cue: cue.start))
    if limits.broadcast:
        for cue in cues:
            cue.end = min(cue.end, cue.start + _LONGEST)
            cue.needed = _SHORTEST
            cue.wanted = min(math.ceil(1000 * cue.size / broadcast.CHARACTERS_PER_SECOND), _LONGEST)
    gap = _GAP if limits.broadcast else 0
    _separate(cues, gap)
    _lengthen(cues, gap, milliseconds(duration))
    return cues


def _voice_cues(segments: Sequence[Segment], voice: Voice, limits: CueLimits, indent: int) -> Iterator[ShownCue]:
    width = limits.max_line_width or (broadcast.LINE_WIDTH if limits.broadcast else math.inf)
    split = smallest_pieces if limits.broadcast else word_pieces
    own = [split(segment, width - indent) for segment in segments if voice_of(segment) == voice]
    others = sorted(segment.start for segment in segments if voice_of(segment) != voice)
    lay_out = broadcast.broadcast_cues if limits.broadcast else _filled_cues
    for turn in _turns(own, others):
        for lines in lay_out(turn, limits, indent):
            yield ShownCue(lines, voice, milliseconds(lines[0][0].start), milliseconds(lines[-1][-1].end))


def _turns(segments: Sequence[list[Piece]], interruptions: Sequence[float]) -> Iterator[list[Piece]]:
    """One voice's pieces, cut where another starts to speak, so that cues come in the order of speech."""
    turn: list[Piece] = []
    for pieces in segments:
        for piece in pieces:
            if turn and bisect.bisect_left(interruptions, turn[0].start) < bisect.bisect_left(
                interruptions, piece.start
            ):
                shorter_side = min(piece.start - turn[0].start, pieces[-1].end - piece.start)
                if piece.starts_segment or (piece.starts_word and shorter_side >= _TURN_SECONDS):
                    yield turn
                    turn = []
            turn.append(piece)
    yield turn


def _filled_cues(pieces: Sequence[Piece], limits: CueLimits, indent: int) -> Iterator[list[list[Piece]]]:
    """Cues whose lines each take as many pieces as fit. With no limits, a segment keeps its own lines."""
    count = limits.max_line_count or (1 if limits.max_words_per_line else math.inf)
    across_segments = limits.max_line_width and limits.max_line_count
    is_limited = limits.max_line_width or limits.max_line_count or limits.max_words_per_line
    lines = [[pieces[0]]]
    for before, piece in itertools.pairwise(pieces):
        apart = piece.start - before.end > _PAUSE_SECONDS if across_segments else piece.starts_segment
        breaks = apart or (piece.starts_line and not is_limited)
        if not breaks and _fits([*lines[-1], piece], limits, indent if len(lines) == 1 else 0):
            lines[-1].append(piece)
            continue
        if apart or len(lines) >= count:
            yield lines
            lines = []
        lines.append([piece])
    yield lines


def _fits(line: Sequence[Piece], limits: CueLimits, indent: int) -> bool:
    if limits.max_words_per_line and 1 + sum(piece.starts_word for piece in line[1:]) > limits.max_words_per_line:
        return False
    if limits.max_line_width is None:
        return True
    return indent + len("".join(piece.text for piece in line).strip(" ")) <= limits.max_line_width


def _separate(cues: Sequence[ShownCue], gap: int) -> None:
    """Have each cue last some time, and start no earlier than `gap` after the one before it ends."""
    for before, cue in itertools.pairwise([None, *cues]):
        assert cue is not None
        cue.start = max(cue.start, 0)
        if before is not None and cue.start < before.end:
            _share(before, cue)
        if before is not None and cue.start < before.end + gap:
            before.end = min(max(cue.start - gap, before.start + _FRAME), before.end)
            cue.start = before.end + gap
        if cue.end <= cue.start:
            cue.end = cue.start + _FRAME
            cue.wanted = max(cue.wanted, _SHORTEST)
            cue.needed = max(cue.needed, _GLANCE)


def _share(before: ShownCue, cue: ShownCue) -> None:
    """Divide the time of two cues that overlap by how much each has to read, moving only the edges that overlap."""
    cue.end = max(cue.end, before.end)
    fair = before.start + (cue.end - before.start) * before.size // (before.size + cue.size)
    before.end = min(max(fair, cue.start, before.start + _FRAME), before.end)
    cue.start = before.end
    if before.voice != cue.voice:
        before.needed = _SHORTEST
        cue.needed = _SHORTEST


def _lengthen(cues: Sequence[ShownCue], gap: int, duration: int) -> None:
    """Give each cue the time that it wants and needs, as far as there is any."""
    for index, cue in enumerate(cues):
        before = cues[index - 1] if index else None
        after = cues[index + 1] if index + 1 < len(cues) else None
        cue.end = max(cue.end, min(cue.start + max(cue.wanted, cue.needed), after.start - gap if after else duration))
        cue.start = min(cue.start, max(cue.end - cue.needed, before.end + gap if before else 0))
        if after is not None and (taken := min(-_spare(cue, cue.needed), _spare(after, _SHORTEST))) > 0:
            after.start += taken
            cue.end = after.start - gap
        if before is not None and (taken := min(-_spare(cue, cue.needed), _spare(before, _SHORTEST))) > 0:
            before.end -= taken
            cue.start = before.end + gap


def _spare(cue: ShownCue, least: int) -> int:
    return cue.end - cue.start - least
