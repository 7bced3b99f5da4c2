"""Telling when a live stream's bytes are not 16-bit samples.

Any bytes can be played as such, and the wrong ones are a loud noise with no words in it. Real audio may be loud noise
too, so each test looks for a structure that only the mistake has.
"""

from __future__ import annotations

import re
import struct

import numpy as np

from shardwright.speech.server.limits import Refusal

_BLOCK_BYTES = 1 << 14
_FEWEST = 256  # Values that a test needs, to say anything.
_HEAD_BYTES = 36
_LOUD = 4096

_CONTAINERS = {
    "WebM or Matroska, as a browser's MediaRecorder gives": rb"\x1a\x45\xdf\xa3",
    "Ogg": rb"OggS\x00",
    "FLAC": rb"fLaC",
    "MP3": rb"ID3[\x02-\x04]\x00",
    "MP4": rb"....(ftyp|moof|styp)",
    "WAV of another sample format, channel count or rate": rb"(RIFF|RF64)....WAVE",
    "AIFF": rb"FORM....AIF",
    "AVI": rb"RIFF....AVI ",
    "Wave64": rb"riff\x2e\x91\xcf\x11",
    "WMA": rb"\x30\x26\xb2\x75\x8e\x66",
    "FLV": rb"FLV\x01",
    "AU": rb"\.snd\x00\x00",
    "CAF": rb"caff\x00\x01",
    "AMR": rb"#!AMR",
}
# These have no header but that of each frame, which a sample may equal.
_FRAMED = {"MP3 or AAC": rb"\xff[\xe2-\xfb]", "MPEG-TS": rb"G[\x40\x41]", "AC-3": rb"\x0bw"}
_FEWEST_FRAMES = 6


class SampleCheck:
    """Takes a stream's bytes in their order, and refuses them once they are plainly something else."""

    def __init__(self, sample_rate: object) -> None:
        self._sample_rate = sample_rate
        self._held = b""
        self._opening: bytes | None = None

    def feed(self, data: bytes, last: bool = False) -> None:
        """Look at the next bytes. With `last`, no more will come."""
        held = self._held + data
        if self._opening is None and (len(held) >= _HEAD_BYTES or last):
            self._opening = held[:2]
            _refuse(self._container(held))
        end = len(held) // 8 * 8 if last else len(held) // _BLOCK_BYTES * _BLOCK_BYTES
        for start in range(0, end, _BLOCK_BYTES):
            block = held[start : min(start + _BLOCK_BYTES, end)]
            _refuse(_mistake(np.frombuffer(block, "<i2")) or _framed(block, self._opening or b""))
        self._held = held[end:]

    def _container(self, head: bytes) -> str | None:
        if head[8:16] == b"WAVEfmt " and len(head) >= _HEAD_BYTES:
            _, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", head, 20)
            if (channels, rate, bits) == (1, self._sample_rate, 16):  # The right samples, after a millisecond's click.
                return None
        return next((name for name, magic in _CONTAINERS.items() if re.match(magic, head, re.DOTALL)), None)


def _refuse(likely: str | None) -> None:
    if likely is not None:
        message = (
            f"The audio looks like {likely}. Send bare 16-bit little-endian mono samples, "
            "or upload a file to /v1/audio/transcriptions."
        )
        raise Refusal(400, message, code="invalid_audio")


def _mistake(samples: np.ndarray) -> str | None:
    """What these seem to be, if not audio."""
    if _are_floats(samples, 4):
        return "Float64 samples"
    if _are_floats(samples, 2):
        return "Float32 samples, as the Web Audio API gives"
    low = samples[::2]
    high = samples[1::2]
    if np.count_nonzero(high) >= _FEWEST and np.ptp(high.astype(int)) > _LOUD // 16 and not low.any():
        return "32-bit samples" if _is_smooth(high) else None
    if _is_loud_noise(low) and _is_smooth(high):
        return "32-bit samples"
    if _is_loud_noise(samples) and _is_smooth(samples.byteswap()):
        return "big-endian samples"
    if _is_bytewise(samples):
        return "compressed audio such as MP3, AAC or Opus, 8-bit samples such as mu-law, or text such as base64"
    return None


def _framed(block: bytes, opening: bytes) -> str | None:
    """The format whose frames start as the stream did, if that recurs amid noise."""
    name = next((name for name, sync in _FRAMED.items() if re.match(sync, opening)), None)
    if name is None or block.count(opening) < _FEWEST_FRAMES:
        return None
    samples = np.frombuffer(block, "<i2")
    values, counts = np.unique(samples, return_counts=True)
    is_noise = samples.std() > 3 * _LOUD and _roughness(samples) > 1 and len(values) > len(samples) // 3
    return name if is_noise and np.median(counts) == 1 else None


def _are_floats(samples: np.ndarray, width: int) -> bool:
    """Whether the last of every `width` samples, and no other, is the sign and exponent of a sound's level."""
    rows = samples.reshape(-1, width)
    rows = rows[(rows & 0x7FFF).any(1)] & 0x7FFF
    if len(rows) < _FEWEST:
        return False
    # From about 1e-10 to 65,536, as the upper 16 bits of either kind of float.
    shares = ((rows >= 0x2F00) & (rows <= 0x4780)).mean(0)
    return bool(shares[-1] > 0.95 and shares[:-1].max() < 0.6 and len(np.unique(rows[:, -1])) > 16)


def _roughness(samples: np.ndarray) -> float:
    """How far a sample is from the next, against how far from the mean: 1.4 for white noise, and less for voices."""
    values = samples.astype(np.float32)
    spread = np.abs(values - values.mean()).mean()
    return float(np.abs(np.diff(values)).mean() / spread) if spread else np.inf


def _is_smooth(samples: np.ndarray) -> bool:
    return _roughness(samples) < 0.6 and len(np.unique(samples)) > 32


def _is_loud_noise(samples: np.ndarray) -> bool:
    return bool(len(samples) >= _FEWEST and samples.std() > _LOUD and _roughness(samples) > 1)


def _is_bytewise(samples: np.ndarray) -> bool:
    """Whether the upper and lower bytes favour the same values. In loud samples the lower favour none."""
    pairs = samples[np.abs(samples.astype(np.int32)) >= _LOUD].view(np.uint8).reshape(-1, 2)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]  # 8-bit audio may be widened by repeating its byte.
    if len(pairs) < max(_FEWEST, len(samples) // 3):
        return False
    edge = _LOUD >> 8
    counts = [np.bincount(column, minlength=256)[edge:-edge] for column in pairs.T]
    if any(np.count_nonzero(each) < 32 or not each.std() for each in counts):
        return False
    return bool(np.asarray(np.corrcoef(counts))[0, 1] > 0.5)
