import numpy as np
import pytest

from shardwright.faster_whisper import WhisperModel, decode_audio
from shardwright.speech.whisper.decoding.batch import SearchBatch


@pytest.fixture(scope="session")
def model():
    return WhisperModel("tiny", device="cpu", compute_type="int8")


@pytest.fixture(scope="session")
def clip(example_speech):
    """The morning train was late again, so we walked to the office."""
    return decode_audio(example_speech / "clip-1.flac")


@pytest.fixture(scope="session")
def gapped(example_speech, clip):
    """16 s, with that clip from 3 s on, and "Can you call me back after lunch?" from 12 s on."""
    audio = np.zeros(16 * 16000, np.float32)
    for seconds, samples in ((3, clip), (12, decode_audio(example_speech / "clip-5.flac"))):
        audio[seconds * 16000 :][: len(samples)] = samples
    return audio


@pytest.fixture
def searches(monkeypatch):
    """Each search that gets a slot."""
    seen = []
    admit = SearchBatch.admit
    monkeypatch.setattr(SearchBatch, "admit", lambda batch, new: (seen.extend(new), admit(batch, new)))
    return seen


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """whisper-tiny as an int8 conversion with no tokenizer, which is how Home Assistant's models come."""
    from ctranslate2.converters import TransformersConverter

    folder = tmp_path_factory.mktemp("converted") / "tiny-int8"
    TransformersConverter("openai/whisper-tiny").convert(str(folder), quantization="int8")
    return folder
