"""Finding the held-out clips whose sound is trained on too."""

from __future__ import annotations

import collections
import os
from collections.abc import Sequence

from shardwright.tuning.data.clips import Clip
from shardwright.tuning.data.digests import file_mark

_TOUCHING = 0.5  # Neighbouring slices may share this many seconds.


def shared_sound(held_out: Sequence[Clip], training: Sequence[Clip]) -> list[bool]:
    """Whether each held-out clip overlaps a training clip, in the same recording or in a copy of it."""
    hints = [_hint(clip) for clip in held_out]
    wanted = set(hints)
    alike = [(clip, hint) for clip in training if (hint := _hint(clip)) in wanted]
    trained = collections.defaultdict(list)
    for clip, hint in alike:
        trained[hint, _content(clip)].append(clip)
    found = {hint for _, hint in alike}
    return [
        hint in found and any(_overlap(clip, other) for other in trained[hint, _content(clip)])
        for clip, hint in zip(held_out, hints, strict=True)
    ]


def _hint(clip: Clip) -> object:
    """What copies of a recording share, and is quick to find."""
    if os.path.isfile(clip.path) or not clip.embedded:
        return os.path.getsize(clip.path)
    return clip.embedded.name, clip.text, clip.label


def _content(clip: Clip) -> object:
    content = clip.embedded.read() if clip.embedded else None
    return file_mark(clip.path) if content is None else hash(content)


def _overlap(one: Clip, other: Clip) -> bool:
    if one.offset == other.offset:
        return True
    first, second = sorted((one, other), key=lambda clip: clip.offset)
    return first.duration is None or first.offset + first.duration - second.offset > _TOUCHING
