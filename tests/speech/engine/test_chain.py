import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch

from shardwright import OptionError, WhisperEngine
from shardwright.speech.whisper.model.features import log_mel
from tests.speech.audio.test_reading import write
from tests.speech.scoring import count_errors


def shardwright(*arguments):
    done = subprocess.run([sys.executable, "-m", "shardwright", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    from huggingface_hub.constants import HF_HOME

    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.slow
def test_fine_tune_export_and_transcribe_a_long_file(english_speech, example_speech, spoken, tmp_path):
    if english_speech == example_speech:
        data, text = example_speech, " ".join(text for _, text in spoken)
        recording = write(tmp_path / "long.wav", np.concatenate([np.pad(samples, 8000) for samples, _ in spoken]))
    else:
        data, (recording,) = english_speech / "train.csv", (english_speech.parent / "longform").glob("*.flac")
        text = recording.with_name("metadata.csv").read_text().splitlines()[1].split(",")[1]
    tuned, exported = tmp_path / "tuned", tmp_path / "exported"
    shardwright("finetune", data, "--model", "openai/whisper-tiny", "--steps", 2, "--batch-size", 2, "--output", tuned)
    shardwright("export", tuned, exported, "--quantize", "int8")
    transcript = json.loads(shardwright("transcribe", recording, "--model", exported, "--output-format", "json"))
    assert count_errors(text, transcript["text"], "en").wer < 0.2
    # It was tuned without timestamps, so each segment is one piece between pauses.
    seeks = [segment["seek"] / 100 for segment in transcript["segments"]]
    for seek, following, segment in zip(seeks, [*seeks[1:], math.inf], transcript["segments"], strict=True):
        assert seek <= segment["start"] < segment["end"] <= following
    assert transcript["segments"][-1]["end"] == pytest.approx(transcript["duration"], abs=0.01)
    assert transcript["duration"] > 30


@pytest.mark.slow
def test_a_live_models_export_with_short_sequences_still_gives_all_the_text(stock, processor, spoken, tmp_path):
    WhisperEngine(stock, processor, device="cpu", dtype="fp32").export(tmp_path / "short", batch_size=2, max_length=40)
    engine = WhisperEngine.from_pretrained(tmp_path / "short", device="cpu")
    audio, text = (
        np.concatenate([np.pad(samples, 4000) for samples, _ in spoken[:5]]),
        " ".join(t for _, t in spoken[:5]),
    )
    for timestamps in (True, False):
        assert count_errors(text, engine.transcribe(audio, "en", timestamps=timestamps).text, "en").wer < 0.15
    with pytest.raises(OptionError, match="there is room for 19"):
        engine.transcribe(audio, initial_prompt="word " * 20)
    features = torch.stack([log_mel(torch.from_numpy(samples), 80) for samples, _ in spoken[:3]])
    assert (
        engine.as_transformers().generate(features, language="en").tolist()
        == stock.generate(features, language="en").tolist()
    )
