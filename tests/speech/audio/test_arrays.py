import numpy as np
import pytest
import torch

from shardwright import AudioError, OptionError
from shardwright.speech.audio import Resampler, load_audio

from .media import RATE, record, seconds


def resampled(pieces, rate):
    resampler = Resampler(rate)
    return np.concatenate([*map(resampler.feed, pieces), resampler.finish()])


@pytest.mark.parametrize("rate", [4000, 8000, 22050, 44100.0, np.int64(48000), 44101, 768000])
def test_an_array_at_any_rate_keeps_its_pitch_and_length(rate):
    samples = load_audio(np.sin(2 * np.pi * 440 * np.arange(3 * rate) / rate), sample_rate=rate)
    assert len(samples) == 3 * RATE
    assert np.abs(samples[200:-200] - np.sin(2 * np.pi * 440 * np.arange(3 * RATE) / RATE)[200:-200]).max() <= 2e-3


def test_a_slice_of_a_resampled_array_is_that_part_of_the_whole(speech):
    whole = load_audio(speech, sample_rate=44100)
    assert np.array_equal(load_audio(speech, sample_rate=44100, offset=2.5, duration=1), seconds(whole, 2.5, 3.5))


def test_a_file_keeps_its_own_rate(tmp_path, speech):
    assert np.array_equal(load_audio(record(tmp_path / "a.wav", speech), sample_rate=8000), speech)


@pytest.mark.parametrize("rate", [0, 16, 44100.5, 10**7, float("nan"), "8000", None])
def test_a_rate_that_no_recording_has_is_refused(speech, rate):
    with pytest.raises(OptionError, match="4,000 to 768,000"):
        load_audio(speech, sample_rate=rate)
    with pytest.raises(OptionError, match="4,000 to 768,000"):
        Resampler(rate)


@pytest.mark.parametrize("rate", [8000, 16000, 44100, 48000])
@pytest.mark.parametrize("channels", [(), (2,), (12,)])
def test_the_resamplers_output_does_not_depend_on_the_cuts(speech, rate, channels):
    samples = speech[RATE : RATE + 9000 * (channels or (1,))[0]].reshape(*channels, -1)
    cuts = [0, 20, 21, 21, 22, *np.sort(np.random.default_rng(0).integers(22, 9000, 300))]
    whole = resampled([samples], rate)
    assert np.array_equal(resampled(np.split(samples, cuts, axis=-1), rate), whole)
    assert np.array_equal(resampled(np.split(samples.T, cuts), rate), whole)
    assert np.abs(whole - load_audio(samples, sample_rate=rate)).max() <= 1e-6


@pytest.mark.parametrize("rate", [8000, 44100])
def test_the_resampler_holds_back_only_milliseconds(speech, rate):
    resampler = Resampler(rate)
    outputs = []
    for count, sample in enumerate(torch.tensor(speech[RATE : RATE + 500])[:, None], 1):
        outputs.append(resampler.feed(sample))
        assert count / rate - sum(map(len, outputs)) / RATE < 0.005
    assert np.array_equal(np.concatenate([*outputs, resampler.finish()]), resampled([speech[RATE : RATE + 500]], rate))
    with pytest.raises(AudioError, match="finished"):
        resampler.feed(speech)


@pytest.mark.parametrize(
    ("piece", "cause"),
    [
        (np.array([np.nan]), "NaN"),
        (np.array([-9000.0]), "32768"),
        (np.zeros(9, np.int64), "int16"),
        (np.zeros((80, 3000)), "shape"),
        (np.zeros((3, 100)), "2 channels"),
        (b"\0\0", "not a bytes"),
    ],
    ids=range(6),
)
def test_the_resampler_refuses_what_is_not_audio_and_goes_on(piece, cause):
    resampler = Resampler(8000)
    first = resampler.feed(np.zeros((2, 100)))
    with pytest.raises(AudioError, match=cause):
        resampler.feed(piece)
    assert len(first) + len(resampler.finish()) == 200


def test_narrow_samples_in_an_int32_array_are_not_read_as_silence(speech, log):
    pcm = (speech * 32768).astype(np.int32)
    for read in (load_audio, Resampler(RATE).feed, lambda pcm: resampled([pcm[:2000]], RATE)):
        with pytest.raises(AudioError, match=r"16-bit.*int16"):
            read(pcm)
    assert not load_audio(0 * pcm).any()
    full = (pcm << 16) + 1
    assert np.array_equal(resampled([np.ones(5, np.int32), full], RATE)[5:], load_audio(full))
    assert not log.text


@pytest.mark.parametrize("rate", [RATE, 44100])
def test_24_bit_samples_in_an_int32_array_have_their_true_level(speech, rate):
    pcm = (speech * 0.999 * 2**23).astype(np.int32)
    expected = load_audio(speech * 0.999, sample_rate=rate)
    assert np.abs(load_audio(pcm, sample_rate=rate) - expected).max() <= 1e-6
    assert np.abs(resampled(np.split(pcm, 100), rate) - expected).max() <= 1e-6
