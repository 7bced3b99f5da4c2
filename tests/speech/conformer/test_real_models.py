"""The published weights, on the project's own recordings."""

from pathlib import Path

import pytest
import torch
import transformers

import shardwright as sw
from shardwright.speech.audio import load_audio
from shardwright.store.names import full_model_name
from tests.speech.conformer.models import recognize, stock_tokens

pytestmark = pytest.mark.slow

TALK = Path(__file__).parents[3] / "examples" / "talk"


@pytest.mark.parametrize("name", ["parakeet", "granite", "nvidia/parakeet-ctc-0.6b"])
def test_fp32_gives_the_stock_tokens(name, example_speech):
    sounds = [load_audio(example_speech / f"clip-{number}.flac") for number in (1, 5, 8)]
    found = recognize(sw.SpeechEngine.from_pretrained(name, "cpu", dtype="fp32").model.network, sounds)
    (architecture,) = transformers.AutoConfig.from_pretrained(full_model_name(name)).architectures
    stock = getattr(transformers, architecture).from_pretrained(full_model_name(name), dtype=torch.float32)
    ours = [[(token.id, round(token.start / 0.08)) for token in tokens] for tokens in found]
    assert ours == [stock_tokens(stock, samples) for samples in sounds]


@pytest.mark.parametrize("name", ["parakeet", "granite"])
def test_a_talk_is_transcribed_and_hotwords_that_are_not_said_change_nothing(name):
    engine = sw.SpeechEngine.from_pretrained(name, "cpu")
    plain = engine.transcribe(TALK / "talk.ogg").text
    assert "late again" in plain
    assert "lost in the hills" in plain
    assert engine.transcribe(TALK / "talk.ogg", hotwords="Kubernetes, Siobhan").text == plain
