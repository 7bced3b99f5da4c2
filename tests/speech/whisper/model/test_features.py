import pytest
import torch
from transformers import WhisperFeatureExtractor

from shardwright import AudioError
from shardwright.speech.whisper.model.features import log_mel


@pytest.mark.parametrize("mel_bins", [80, 128])
@pytest.mark.parametrize("samples", [1, 50_001, 479_700, 480_000])
def test_features_equal_those_of_transformers(mel_bins, samples):
    waveforms = torch.randn(2, samples, generator=torch.Generator().manual_seed(0)) * torch.tensor([[0.3], [1e-4]])
    extractor = WhisperFeatureExtractor(feature_size=mel_bins)
    expected = extractor(list(waveforms.numpy()), sampling_rate=16000, return_tensors="pt").input_features
    torch.testing.assert_close(log_mel(waveforms, mel_bins), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(log_mel(waveforms[1], mel_bins), expected[1], atol=1e-5, rtol=0)


def test_audio_longer_than_the_window_is_refused_and_not_cut():
    with pytest.raises(AudioError, match=r"1\.50 s of audio does not fit a window of 1 s"):
        log_mel(torch.zeros(24_000), 80, frames=100)
