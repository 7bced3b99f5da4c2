import sys
import wave
from pathlib import Path

import numpy as np
import pytest
import torch

from shardwright import WhisperEngine
from shardwright.cli import main, transcribe
from shardwright.speech.engine.engine import SpeechEngine
from tests.speech.engine.beeps import BeepModel
from tests.speech.whisper.toy import toy_engine


@pytest.fixture
def command(monkeypatch, capfd, tmp_path):
    """Run a command on the CPU, in a fresh folder. Gives its exit status, its output and its messages."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(main, "show_log", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["shardwright", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main.main()
        return (stop.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def run(command):
    return lambda *arguments: command("transcribe", *arguments)


@pytest.fixture
def calls(monkeypatch):
    """Puts the toy model in place of any other, and notes what the command asks of the library."""
    noted, transcribe_many = {}, WhisperEngine.transcribe_many

    def load(name, **placement):
        noted.update(model=name, placement=placement)
        return toy_engine()

    def spy(self, sources, **options):
        noted["options"] = {name: value for name, value in options.items() if not name.startswith("on_")}
        return transcribe_many(self, sources, **options)

    monkeypatch.setattr(SpeechEngine, "from_pretrained", load)
    monkeypatch.setattr(WhisperEngine, "transcribe_many", spy)
    return noted


@pytest.fixture
def clip(example_speech):
    return example_speech / "clip-5.flac"


@pytest.fixture
def loads(monkeypatch):
    """Puts the model that hears beeps in place of any other, and lists the flags of each load."""
    loaded = []

    def load(flags):
        loaded.append(flags)
        return SpeechEngine(BeepModel(), batch_size=2)

    monkeypatch.setattr(transcribe, "load_engine", load)
    return loaded


def write_wav(path, *channels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((len(channels), 2, 16000, 0, "NONE", ""))
        file.writeframes((np.stack(channels, 1) * 32767).astype("<i2").tobytes())
