"""A whole track's frames, whether it has timestamps, has none, or is a chain of Ogg streams."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from shardwright.speech.audio.container import Track, open_next_link
from shardwright.speech.audio.packets import DecodedFrame, NextLinkError, decode, decode_elementary, demux
from shardwright.speech.audio.probe import seconds_per_lost_byte


def decode_track(track: Track) -> Iterator[DecodedFrame]:
    """The frames of a track of any kind, from where its container stands."""
    if track.is_elementary:
        return decode_elementary(track, demux(track), functools.cache(lambda: seconds_per_lost_byte(track)))
    return _decode_links(track) if "ogg" in track.formats else decode(track, demux(track))


def _decode_links(track: Track) -> Iterator[DecodedFrame]:
    link: Track | None = track
    while link:
        current = link
        link = None
        try:
            yield from decode(current, demux(current))
        except NextLinkError as error:
            link = open_next_link(current, error.position)
        finally:
            if current is not track:
                track.links[:] = [current]
                current.container.close()
