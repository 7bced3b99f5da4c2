import logging

import numpy as np
import pytest

from shardwright.speech.audio import load_audio


@pytest.fixture(scope="session")
def speech(example_speech):
    """Twelve seconds of it."""
    return np.concatenate([load_audio(path) for path in sorted(example_speech.glob("*.flac"))])[: 12 * 16000]


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("shardwright"), "propagate", True)
    return caplog
