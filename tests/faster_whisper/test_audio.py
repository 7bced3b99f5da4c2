import io
import wave

import faster_whisper as theirs
import numpy as np
import pytest

from shardwright.errors import AudioError
from shardwright.faster_whisper import decode_audio
from shardwright.faster_whisper.audio import pad_or_trim


def write(path, channels):
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, 44100, 0, "NONE", ""))
        tones = np.sin(np.arange(44100)[:, None] * (np.arange(channels) + 1) / 20)
        file.writeframes((8000 * tones).astype("<i2").tobytes())
    return str(path)


@pytest.mark.parametrize(("channels", "split"), [(1, False), (2, False), (2, True), (1, True)])
def test_samples_are_theirs(tmp_path, channels, split):
    path = write(tmp_path / "tones.wav", channels)
    with open(path, "rb") as file:
        found = np.array(decode_audio(file, split_stereo=split))
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, theirs.decode_audio(path, split_stereo=split), atol=1e-4)


@pytest.mark.parametrize("rate", [8000, 44100])
def test_another_rate_gives_their_samples(tmp_path, rate):
    path = write(tmp_path / "tones.wav", 1)
    np.testing.assert_allclose(decode_audio(path, rate)[200:-200], theirs.decode_audio(path, rate)[200:-200], atol=1e-3)


@pytest.mark.parametrize(("length", "axis"), [(2, 0), (5, 0), (2, -1), (5, -1)])
def test_arrays_are_padded_and_trimmed_as_theirs(length, axis):
    array = np.arange(12.0).reshape(3, 4)
    assert pad_or_trim(array, length, axis=axis).tolist() == theirs.audio.pad_or_trim(array, length, axis=axis).tolist()


def test_a_split_of_surround_sound_is_refused(tmp_path):
    path = write(tmp_path / "tones.wav", 6)
    with pytest.raises(AudioError, match=r"split_stereo .* has 6"):
        decode_audio(path, split_stereo=True)


def test_a_recording_that_lost_most_of_its_sound_is_refused(example_speech):
    content = (example_speech / "clip-1.flac").read_bytes()
    half = content[: len(content) // 2]
    with pytest.raises(AudioError, match="cut short"):
        decode_audio(io.BytesIO(half))
