import base64

import numpy as np
import pytest

from shardwright.speech.server.limits import Refusal
from shardwright.speech.server.samples import SampleCheck
from tests.speech.server.running import encoded, pcm, wav

SPEECH = np.frombuffer(pcm(1, 2, 3), "<i2")
RANDOM = np.random.default_rng(0)
HISS = RANDOM.normal(0, 1, len(SPEECH))
TIME = np.arange(len(SPEECH)) / 16000

WRONG = {
    "floats": ("Float32", lambda: (SPEECH / 32768).astype("<f4").tobytes()),
    "unscaled floats": ("Float32", lambda: SPEECH.astype("<f4").tobytes()),
    "faint floats": ("Float32", lambda: (HISS * 1e-4).astype("<f4").tobytes()),
    "floats after silence": ("Float32", lambda: bytes(100_000) + (SPEECH / 4e4).astype("<f4").tobytes()),
    "doubles": ("Float64", lambda: (SPEECH / 32768).tobytes()),
    "widened": ("32-bit", lambda: (SPEECH.astype("<i4") << 16).tobytes()),
    "32 bits": ("32-bit", lambda: (SPEECH * 50000.0 + HISS * 9999).astype("<i4").tobytes()),
    "big-endian": ("big-endian", lambda: SPEECH.byteswap().tobytes()),
    "8 bits": ("8-bit", lambda: (SPEECH // 256 + 128).astype("u1").tobytes()),
    "mu-law": ("mu-law", lambda: encoded(SPEECH, "mulaw", "pcm_mulaw")),
    "base64": ("base64", lambda: base64.b64encode(SPEECH.tobytes())),
    "webm": ("WebM", lambda: encoded(SPEECH, "webm", "libopus")),
    "webm from its middle": ("Opus", lambda: encoded(SPEECH, "webm", "libopus")[5000:]),
    "ogg": ("Ogg", lambda: encoded(SPEECH, "ogg", "libopus")),
    "flac": ("FLAC", lambda: encoded(SPEECH, "flac", "flac")),
    "mp4": ("MP4", lambda: encoded(SPEECH, "mp4", "aac")),
    "mp3": ("MP3", lambda: encoded(SPEECH, "mp3", "libmp3lame")),
    "bare mp3": ("MP3", lambda: encoded(SPEECH, "mp3", "libmp3lame", id3v2_version="0", write_xing="0")),
    "adts": ("AAC", lambda: encoded(SPEECH, "adts", "aac")),
    "mpegts": ("MPEG-TS", lambda: encoded(SPEECH, "mpegts", "aac")),
    "avi": ("AVI", lambda: encoded(SPEECH, "avi", "pcm_s16le")),
    "w64": ("Wave64", lambda: encoded(SPEECH, "w64", "pcm_s16le")),
    "asf": ("WMA", lambda: encoded(SPEECH, "asf", "pcm_s16le")),
    "flv": ("FLV", lambda: encoded(SPEECH, "flv", "aac")),
    "au": ("AU", lambda: encoded(SPEECH, "au", "pcm_s16be")),
    "caf": ("CAF", lambda: encoded(SPEECH, "caf", "pcm_s16le")),
    "aiff": ("AIFF", lambda: encoded(SPEECH, "aiff", "pcm_s16be")),
    "float wav": ("WAV", lambda: encoded(SPEECH, "wav", "pcm_f32le")),
}
RIGHT = {
    "speech": SPEECH,
    "faint": SPEECH // 300,
    "clipped": SPEECH * 200.0,
    "offset": SPEECH // 20 + 15000,
    "from 8 bits": SPEECH // 256 * 256,
    "from 8 bits by repeating": SPEECH // 256 * 257.0,
    "repeated": SPEECH.repeat(2),
    "silence": 0 * SPEECH,
    "hiss": HISS * 3,
    "loud noise": HISS * 12000,
    "clipped noise": HISS * 60000,
    "even noise": RANDOM.integers(-32768, 32768, len(SPEECH)),
    "square": np.sign(np.sin(TIME * 2000)) * 16000,
    "sweep": np.sin(np.pi * 8000 * TIME**2 / TIME[-1]) * 30000,
    **{f"{hertz} Hz": np.sin(2 * np.pi * hertz * TIME) * 16000 for hertz in (50, 1000, 3999, 4000, 7900, 7999)},
}


def check(data, rate=16000):
    checking = SampleCheck(rate)
    checking.feed(data[:2])
    for start in range(2, len(data), 7778):
        checking.feed(data[start : start + 7778])
    checking.feed(b"", last=True)


def verdict(data, rate=16000):
    try:
        check(data, rate)
    except Refusal as refusal:
        return str(refusal)
    return None


@pytest.mark.parametrize("name", WRONG)
def test_another_format_is_named(name):
    cause, make = WRONG[name]
    assert cause in str(verdict(make()))


@pytest.mark.parametrize("name", RIGHT)
def test_real_samples_are_never_refused(name):
    data = RIGHT[name].clip(-32768, 32767).astype("<i2").tobytes()
    assert verdict(data) is None
    assert verdict(data[2:]) is None


def test_a_wav_header_passes_only_if_it_describes_the_samples_that_are_expected():
    assert verdict(wav(pcm(1))) is None
    assert "WAV" in verdict(wav(pcm(1)), rate=48000)
