"""Builds recordings with chosen timestamps, and finds sound in what was read."""

import io
from fractions import Fraction

import av
import numpy as np

RATE = 16000
CODECS = {
    "aac": "aac",
    "ac3": "ac3",
    "aiff": "pcm_s16be",
    "au": "pcm_s16be",
    "avi": "libmp3lame",
    "caf": "pcm_s16le",
    "flac": "flac",
    "flv": "aac",
    "m4a": "aac",
    "mkv": "aac",
    "mp3": "libmp3lame",
    "mp4": "aac",
    "ogg": "libopus",
    "ts": "mp2",
    "w64": "pcm_s16le",
    "wav": "pcm_s16le",
    "webm": "libopus",
    "wma": "wmav2",
    "wv": "wavpack",
}


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def sources(path):
    return path, io.BytesIO(path.read_bytes()), Pipe(path.read_bytes())


def encode(stream, samples):
    planes = np.atleast_2d(samples)
    frame = av.AudioFrame.from_ndarray(planes.T.reshape(1, -1).copy(), format="flt", layout=stream.layout.name)
    frame.sample_rate = RATE
    frame.pts = 0
    return [*stream.encode(frame), *stream.encode(None)]


def record(path, samples, delay=lambda time: 0, *, picture=None, codec=None, layout="mono", options=None, coding=None):
    """Write `samples`, each packet `delay(its time)` seconds late, beside a picture that starts at `picture`."""
    with av.open(str(path), "w", options=options or {}) as container:
        codec = codec or CODECS[path.suffix[1:]]
        stream = container.add_stream(codec, rate=48000 if codec == "ac3" else RATE, layout=layout, options=coding)
        if codec == "wmav2":
            stream.bit_rate = 32000
        packets = []
        if picture is not None:
            video = container.add_stream("libvpx" if path.suffix == ".webm" else "mpeg2video", rate=25)
            video.width = video.height = 16
            for index in range(0, 400, 10):
                frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
                frame.pts = picture * 25 + index
                frame.time_base = Fraction(1, 25)
                packets += video.encode(frame)
            packets += video.encode(None)
        for packet in encode(stream, samples):
            packet.pts = packet.dts = packet.pts + round(delay(packet.pts * packet.time_base) / packet.time_base)
            packets.append(packet)
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def spoil(path, start, end, fill=bytes):
    """Overwrite the file between two fractions of its size."""
    content = bytearray(path.read_bytes())
    first = int(start * len(content))
    size = int(end * len(content)) - first
    content[first : first + size] = fill(size)
    path.write_bytes(content)
    return path


def time_of(part, samples):
    """Where `part` is in `samples`, in seconds."""
    size = 1 << (len(samples) + len(part)).bit_length()
    return np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(part, size).conj()).argmax() / RATE


def seconds(samples, start, end):
    return samples[round(start * RATE) : round(end * RATE)]
