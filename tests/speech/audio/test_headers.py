import io

import numpy as np
import pytest

from shardwright import AudioError
from shardwright.speech.audio import audio_seconds, load_audio

from .media import RATE, record, seconds, sources


def recount(content, kind, samples):
    """`content` with a header that counts `samples` of 16-bit mono."""
    content = bytearray(content)

    def put(at, size, value, order):
        content[at : at + size] = value.to_bytes(size, order)

    if kind == "wav":
        put(content.index(b"data") + 4, 4, 2 * samples, "little")
        put(4, 4, content.index(b"data") + 2 * samples, "little")
    elif kind == "rf64":
        for at, value in ((20, content.index(b"data") + 2 * samples), (28, 2 * samples), (36, samples)):
            put(at, 8, value, "little")
    elif kind == "aiff":
        put(content.index(b"COMM") + 10, 4, samples, "big")
        put(content.index(b"SSND") + 4, 4, 2 * samples + 8 if samples else 0, "big")
        put(4, 4, content.index(b"SSND") + 2 * samples + 8, "big")
    else:
        put(22, 4, samples, "big")
    return content


@pytest.mark.parametrize("counted", [0, 2 * RATE])
@pytest.mark.parametrize("kind", ["wav", "rf64", "aiff", "flac"])
def test_a_header_that_counts_too_few_samples_cuts_nothing(tmp_path, speech, kind, counted):
    name, options = ("a.wav", {"rf64": "always"}) if kind == "rf64" else (f"a.{kind}", None)
    samples = np.concatenate([seconds(speech, 0, 2), np.zeros(5 * RATE, np.float32), seconds(speech, 2, 6)])
    path = record(tmp_path / name, samples, options=options)
    path.write_bytes(recount(path.read_bytes(), kind, counted))
    for source in sources(path):
        assert np.array_equal(load_audio(source), samples)
    assert audio_seconds(path) == pytest.approx(11)
    assert np.array_equal(load_audio(path, offset=8, duration=1), seconds(samples, 8, 9))


@pytest.mark.parametrize(
    "tail",
    [b"LIST\xe8\x03\0\0" + b"i" * 1000, b"ID3\x03\0" + b"t" * 900, b"TAG" + b"t" * 125, bytes(5000), b"\r\n"],
    ids=["chunk", "id3v2", "id3v1", "padding", "stray"],
)
def test_what_follows_a_whole_wav_is_not_taken_for_sound(tmp_path, speech, tail):
    path = record(tmp_path / "a.wav", speech[:RATE])
    path.write_bytes(path.read_bytes() + tail)
    for source in sources(path):
        assert np.array_equal(load_audio(source), speech[:RATE])


def test_an_unknown_chunk_after_an_odd_number_of_bytes_is_not_taken_for_sound(tmp_path, speech):
    path = record(tmp_path / "a.wav", speech[:9001], codec="pcm_u8")
    expected = load_audio(path)
    content = path.read_bytes() + b"abcd\xe8\x03\0\0" + b"i" * 1000
    path.write_bytes(content[:4] + (len(content) - 8).to_bytes(4, "little") + content[8:])
    for source in sources(path):
        assert np.array_equal(load_audio(source), expected)


def test_joined_files_of_different_encodings_are_not_cut_in_silence(tmp_path, speech, log):
    parts = [record(tmp_path / "a.wav", speech, codec=codec).read_bytes() for codec in ("pcm_s16le", "pcm_u8")]
    with pytest.raises(AudioError, match=r"joined byte by byte.*allow_damage"):
        load_audio(io.BytesIO(b"".join(parts)))
    assert np.array_equal(load_audio(io.BytesIO(b"".join(parts)), allow_damage=True), speech)
    assert "what follows 12.0 s cannot be read" in log.text


@pytest.mark.parametrize(("name", "codec"), [("a.wav", "pcm_f32le"), ("a.wav", "pcm_f64le"), ("a.caf", "pcm_f32be")])
def test_floats_at_the_scale_of_integers_are_refused_and_a_hot_mix_is_not(tmp_path, speech, name, codec):
    with pytest.raises(AudioError, match=r"scale of integers.*32768"):
        load_audio(record(tmp_path / name, speech * 32768, codec=codec))
    assert np.array_equal(load_audio(record(tmp_path / name, speech * 16, codec=codec)), speech * 16)


def test_samples_that_are_not_numbers_are_damage(tmp_path, speech, log):
    samples = speech.copy()
    samples[RATE : RATE + 8000] = np.nan
    path = record(tmp_path / "a.wav", samples, codec="pcm_f32le")
    with pytest.raises(AudioError, match=r"NaN.*allow_damage"):
        load_audio(path)
    assert np.array_equal(load_audio(path, allow_damage=True), np.nan_to_num(samples))
    assert "0.50 s of it cannot be decoded, starting at 1.0 s" in log.text
