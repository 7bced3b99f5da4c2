import numpy as np
import pytest

from shardwright.speech.audio import load_audio
from shardwright.speech.vad.energy import last_pause, silences, sounding


def steady(kind, seconds=30, level=1e-3):
    white = np.random.default_rng(0).standard_normal(seconds * 16000)
    spectrum = np.fft.rfft(white)
    samples = {
        "white": white,
        "brown": np.fft.irfft(spectrum / np.arange(1, len(spectrum) + 1)),
        "dither": np.round(white / 2),
        "hum": np.sin(np.arange(len(white)) * 2 * np.pi * 60 / 16000) + 0.01 * white,
    }[kind]
    return (samples / samples.std() * level).astype(np.float32)


@pytest.fixture(scope="module")
def speech(example_speech):
    return load_audio(example_speech / "clip-1.flac")


@pytest.mark.parametrize("kind", ["white", "brown", "dither", "hum"])
@pytest.mark.parametrize("level", [0, 2e-5, 3e-3])
def test_faint_steady_sound_is_silence_even_beside_zeros_or_off_centre(kind, level):
    samples = steady(kind, level=level)
    assert not sounding(samples).any()
    assert not sounding(samples + 0.05).any()
    assert not sounding(np.pad(samples, (32000, 0))).any()


@pytest.mark.parametrize("gain", [1, 1e-2, 1e-4])
def test_speech_sounds_at_any_volume_even_in_noise_as_strong(speech, gain):
    noisy = speech + steady("white", level=speech.std())[: len(speech)]
    for samples in (speech, noisy):
        assert max(end - start for start, end in [(0, 0), *silences(sounding(samples * gain))]) < 24000


def test_quiet_speech_sounds_beside_loud_noise(speech):
    loud = steady("white", 20, level=0.1)
    sound = sounding(np.append(loud, speech * 1e-3))
    assert sound[:1000].all()
    assert sound[1060:].mean() > 0.5


def test_a_cut_falls_in_the_pause():
    samples = steady("white", level=0.1)
    samples[100_000:140_000] = 0
    samples[400_000:408_000] *= 0.05
    assert 400_000 < last_pause(samples) < 408_000
