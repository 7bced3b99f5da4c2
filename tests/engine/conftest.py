import csv

import pytest

from shardwright import WhisperEngine
from shardwright.speech.audio import load_audio

TINY = "openai/whisper-tiny"


@pytest.fixture(scope="session")
def tiny():
    return WhisperEngine.from_pretrained(TINY, device="cpu", dtype="fp32")


@pytest.fixture(scope="session")
def processor():
    from transformers import WhisperProcessor

    return WhisperProcessor.from_pretrained(TINY)


@pytest.fixture(scope="session")
def stock():
    from transformers import WhisperForConditionalGeneration

    return WhisperForConditionalGeneration.from_pretrained(TINY).eval().requires_grad_(False)


@pytest.fixture(scope="session")
def spoken(example_speech):
    """The project's own clips, as (samples, text)."""
    with open(example_speech / "metadata.csv", encoding="utf-8") as file:
        return [(load_audio(example_speech / row["file_name"]), row["text"]) for row in csv.DictReader(file)]
