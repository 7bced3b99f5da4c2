import json

import pytest
from typer.testing import CliRunner

from shardwright import DataError, ModelError, OptionError
from shardwright.cli import main
from shardwright.speech.audio import audio_seconds
from tests.tuning.small import finetune


@pytest.fixture
def evaluate(monkeypatch):
    monkeypatch.setattr(main, "show_log", lambda: None)  # It would take the log from the tests that follow.
    return lambda *words: CliRunner().invoke(main.app, ["evaluate", *map(str, words)], catch_exceptions=False).stdout


def test_errors_are_pooled_and_the_worst_clip_is_first(evaluate, example_speech, tmp_path):
    clips = [example_speech / f"clip-{number}.flac" for number in (2, 7)]
    texts = ["PLEASE PUT THE GREEN BOX ON THE TABLE NEAR THE WINDOW", "She forgot her keys but the back door was open"]
    rows = [f"{clip};{text}" for clip, text in zip([*clips, "gone.wav"], [*texts, "x"], strict=True)]
    (tmp_path / "test.csv").write_text("\n".join(["Take;Said", *rows]))
    words = [tmp_path / "test.csv", "--model", "openai/whisper-tiny", "--audio-column", "take", "--text-column", "said"]
    with pytest.raises(DataError, match=r"row 4: .*gone\.wav"):
        evaluate(*words)
    report = json.loads(evaluate(*words, "--language", "en", "--dtype", "fp32", "--skip-bad-rows", "--json"))
    assert (report["wer"], report["cer"]) == pytest.approx((2 / 21, 3 / 99))
    assert report["audio_seconds"] == pytest.approx(sum(map(audio_seconds, clips)), abs=0.01)
    assert (report["clips"], report["skipped_rows"], report["seconds"] > 0) == (2, 1, True)
    assert [(clip["file"], clip["row"], clip["word_errors"]) for clip in report["worst"]] == [(str(clips[1]), 3, 2)]


def test_a_classifier_gets_its_accuracy(evaluate, flags, tones, tmp_path):
    with pytest.raises(ModelError, match="not a classifier"):
        evaluate(tones, "--model", flags["model"])
    finetune(flags | {"data": tones, "window": 1, "steps": 40, "learning_rate": 1e-2})
    rows = [f"{tones}/{hertz}.wav,low" for hertz in (200, 220, 240, 3000)]
    (tmp_path / "test.csv").write_text("\n".join(["file_name,label", *rows]))
    words = [tmp_path / "test.csv", "--model", flags["output"]]
    assert json.loads(evaluate(*words, "--json"))["accuracy"] == 0.75
    text = evaluate(*words, "-o", tmp_path / "clips.jsonl")
    clips = map(json.loads, (tmp_path / "clips.jsonl").read_text().splitlines())
    assert [(clip["hypothesis"], clip["errors"]) for clip in clips] == [("low", 0)] * 3 + [("high", 1)]
    assert text.startswith("Accuracy 75.00%")
    assert text.endswith("3000.wav (row 5)\n  expected  low\n  got       high\n")
    with pytest.raises(OptionError, match="--quantize is for transcription"):
        evaluate(*words, "--quantize", "int8")


@pytest.mark.slow
def test_several_sets_a_baseline_and_languages(evaluate, example_speech, tmp_path):
    (tmp_path / "claimed.csv").write_text(f"file_name,text,language\n{example_speech}/clip-2.flac,Bitte,de\n")
    words = [example_speech, tmp_path / "claimed.csv", "--model", "tiny", "--language", "en", "--baseline", "tiny"]
    report = json.loads(evaluate(*words, "--json"))
    assert {name: each["clips"] for name, each in report["sets"].items()} == {"speech": 8, "claimed.csv": 1}
    assert {name: each["language_accuracy"] for name, each in report["languages"].items()} == {"en": 1, "de": 0}
    assert report["word_errors"] == report["substitutions"] + report["deletions"] + report["insertions"] > 0
    assert report["baseline"] == {"before": report["wer"], "after": report["wer"], "low": 0, "high": 0, "rows": 9}
    text = evaluate(*words)
    assert "Language detected rightly in 88.89%" in text
    assert "+0.00 to +0.00): within noise" in text


def test_a_classifiers_checkpoint_scores_as_its_model(evaluate, flags, tones):
    finetune(flags | {"data": tones, "window": 1, "steps": 3, "lora": 2})
    models = (flags["output"], flags["output"] / "checkpoints" / "step-000003")
    for number, model in enumerate(models):
        evaluate(tones, "--model", model, "-o", flags["output"] / f"{number}.jsonl")
    lines = ((flags["output"] / f"{number}.jsonl").read_text().splitlines() for number in range(2))
    expected, found = ([json.loads(line)["probability"] for line in each] for each in lines)
    assert found == pytest.approx(expected, rel=1e-5)
