"""Telling whether a resume has the rows and the recordings that its run began with, wherever they now lie."""

from __future__ import annotations

import base64
import hashlib
import os
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from shardwright.tuning.data.clips import Clip

_BLOCK_BYTES = 4096
_BLOCKS = 4


def rows_digest(sets: Sequence[Sequence[Clip]], version: int) -> str:
    """A digest of the rows and their order, as a run.json of that `version` has it."""
    digest = hashlib.sha256()
    for clips in sets:
        for clip in clips:
            cues = clip.timing and [cue[:3] for cue in clip.timing.cues]
            fields = (os.path.basename(clip.path), clip.text, clip.label, clip.language, clip.offset, clip.duration)
            digest.update(ascii(fields if version == 1 else (*fields, clip.task, cues)).encode())
        if version > 1:
            digest.update(b"\n")
    return digest.hexdigest()


def recordings(clips: Sequence[Clip]) -> dict[str, Clip]:
    """Each file that may hold sound, with the first of its rows."""
    found: dict[str, Clip] = {}
    for clip in clips:
        for path in [clip.path, *([clip.embedded.file] if clip.embedded else [])]:
            found.setdefault(path, clip)
    return found


def audio_marks(clips: Sequence[Clip]) -> str:
    """Four bytes for each of the `recordings`, from its size and a few blocks. Reading all would hold up a resume."""
    with ThreadPoolExecutor(8) as pool:
        paths = list(recordings(clips))
        chunks = pool.map(lambda start: b"".join(map(file_mark, paths[start : start + 256])), range(0, len(paths), 256))
        return base64.b64encode(b"".join(chunks)).decode()


def changed_recordings(clips: Sequence[Clip], then: str, now: str) -> list[Clip]:
    """A row of each recording whose mark differs."""
    old = base64.b64decode(then)
    new = base64.b64decode(now)
    rows = enumerate(recordings(clips).values())
    return [clip for at, clip in rows if old[4 * at : 4 * at + 4] != new[4 * at : 4 * at + 4]]


def file_mark(path: str) -> bytes:
    """Four bytes that follow from a file's size and a few of its blocks."""
    try:
        size = os.path.getsize(path)
        mark = size
        with open(path, "rb", buffering=0) as file:
            for place in range(_BLOCKS):
                file.seek(max(size - _BLOCK_BYTES, 0) * place // (_BLOCKS - 1))
                mark = zlib.crc32(file.read(_BLOCK_BYTES), mark & 0xFFFFFFFF)
    except (OSError, ValueError):
        mark = 0
    return mark.to_bytes(4, "big")
