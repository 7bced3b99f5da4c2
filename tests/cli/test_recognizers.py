"""The commands with a model that is no Whisper."""

import json

import pytest

from shardwright import ModelError
from shardwright.faster_whisper import WhisperModel
from shardwright.speech.engine.engine import SpeechEngine
from tests.cli.conftest import write_wav
from tests.speech.engine.beeps import beeps
from tests.speech.recognizer.pitches import pitch_engine

PLAIN = ("--model", "parakeet", "--no-vad-filter")


@pytest.fixture
def network(monkeypatch, command):
    """Puts the network that hears beeps in place of any other."""
    engine = pitch_engine()
    monkeypatch.setattr(SpeechEngine, "from_pretrained", lambda name, **keywords: engine)
    write_wav("tune.wav", beeps("low", "high"))
    return engine.model.network


def test_every_format_is_written_and_a_second_run_skips_them(run, network, tmp_path):
    arguments = ("tune.wav", *PLAIN, "-f", "all", "-o", "out", "--temperature", "0", "--skip-existing")
    assert run(*arguments)[0] == 0
    assert (tmp_path / "out/tune.srt").read_text().startswith("1\n00:00:00,000 --> 00:00:01,500\nlow high\n")
    assert json.loads((tmp_path / "out/tune.json").read_text())["language"] is None
    assert run(*arguments)[0] == 0
    assert len(network.calls) == 1


def test_live_word_times_are_refused_for_a_model_that_has_none(run, network):
    assert run("tune.wav", "--live", *PLAIN, "--word-timestamps")[:2] == (0, "low high\n")
    network.timed = False
    status, _, messages = run("tune.wav", "--live", *PLAIN, "--word-timestamps")
    assert status == 1
    assert "word_timestamps=True cannot be honoured" in messages


@pytest.mark.parametrize(("reference", "language"), [("the low high", "en"), ("der low high", None)])
def test_evaluate_scores_english_as_english_though_the_model_names_no_language(
    command, network, tmp_path, reference, language
):
    (tmp_path / "index.csv").write_text(f"file_name,text\ntune.wav,{reference}\n")
    status, output, _ = command("evaluate", "index.csv", *PLAIN, "--json", "-o", "rows.jsonl")
    assert (status, json.loads(output)["wer"]) == (0, 1 / 3)
    assert json.loads((tmp_path / "rows.jsonl").read_text())["language"] == language


def test_evaluate_claims_no_detection_for_a_language_that_it_gave(command, network, tmp_path):
    (tmp_path / "index.csv").write_text("file_name,text,language\ntune.wav,low high,de\n")
    report = json.loads(command("evaluate", "index.csv", *PLAIN, "--json")[1])
    assert list(report["languages"]) == ["de"]
    assert "language_accuracy" not in report


def test_export_and_the_drop_in_take_only_whisper(command, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text('{"model_type": "wav2vec2"}')
    (tmp_path / "model/model.safetensors").touch()
    status, _, messages = command("export", "model", "exported")
    assert status == 1
    assert "export are for Whisper alone" in messages
    with pytest.raises(ModelError, match="faster-whisper's interface need a Whisper"):
        WhisperModel("model")
