"""The best model, early stopping, and the summary."""

import dataclasses
import os
import signal
from xml.etree import ElementTree

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file

from shardwright import DataError
from shardwright.speech.whisper.model.checkpoints import open_checkpoint
from shardwright.tuning.run import held_out
from tests.tuning.run.test_resume import _stopped_after, checkpoints, same_result
from tests.tuning.small import finetune, metrics, prepared


@pytest.fixture
def watched(flags, tmp_path):
    (tmp_path / "test.csv").write_text(f"file_name,text\n{flags['data']}/clip-5.flac,yes\n")
    flags["allow_eval_overlap"] = True
    return flags | {"eval_data": tmp_path / "test.csv", "eval_every": 1, "steps": 9, "resume": True}


@pytest.fixture
def ranked(monkeypatch):
    """Give each step's real score a chosen rank."""
    real = held_out.score

    def use(*ranks):
        def score(*arguments):
            found = real(*arguments)
            return found and dataclasses.replace(found, rank=(ranks[found.step], 0))

        monkeypatch.setattr(held_out, "score", score)

    return use


@pytest.mark.slow
def test_the_best_model_and_the_early_end_survive_a_resume(watched, ranked, tmp_path):
    ranked(9, 7, 5, 6, 5, 8, 1, 1, 1, 1)
    watched |= {"keep_best": True, "early_stopping": 3, "keep_checkpoints": 1}
    finetune(watched | {"output": tmp_path / "unbroken"})
    assert _stopped_after(4, watched).step == 4
    for _ in range(2):
        outcome = finetune(watched)
        assert (outcome.step, outcome.signal) == (5, 0)
        assert "Ended early, at step 5 of 9: 3 scores did not improve." in outcome.summary
        assert same_result(watched["output"], tmp_path / "unbroken")
    assert checkpoints(watched["output"]) == ["step-000002", "step-000005"]
    best, _ = open_checkpoint(watched["output"] / "checkpoints" / "step-000002", "it")
    torch.testing.assert_close(load_file(watched["output"] / "model.safetensors"), best, rtol=0, atol=0)
    assert finetune(watched | {"early_stopping": 0}).summary[-2].startswith("The best score was that of step 6,")
    with pytest.raises(DataError, match="chose its best step"):
        prepared(watched | {"eval_data": watched["data"]})


def test_a_run_that_only_hurt_leaves_the_starting_weights_and_says_so(watched, ranked):
    ranked(1, 2, 3)
    summary = finetune(watched | {"keep_best": True, "steps": 2}).summary
    assert "no step scored better than the starting model" in summary[-2]
    before, after = (load_file(f"{watched[name]}/model.safetensors") for name in ("model", "output"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_signal_during_the_first_score_trains_nothing(watched, monkeypatch):
    real = held_out.score
    monkeypatch.setattr(held_out, "score", lambda *given: os.kill(os.getpid(), signal.SIGTERM) or real(*given))
    assert finetune(watched).summary == ["Stopped before step 1. Add --resume to go on."]


def test_each_set_and_language_is_scored_and_the_run_leaves_a_card_and_a_plot(flags, tmp_path):
    (tmp_path / "<b>de.csv").write_text(f"file_name,text,language\n{flags['data']}/clip-5.flac,ja,de\n")
    sets = [flags["data"], tmp_path / "<b>de.csv"]
    summary = finetune(flags | {"eval_data": sets, "allow_eval_overlap": True, "steps": 2}).summary
    last = metrics(flags["output"])[-1]
    assert last["eval_words"] == 90
    assert last["eval_word_errors"] == sum(
        last[f"eval_{kind}"] for kind in ("substitutions", "deletions", "insertions")
    )
    assert last["eval_wer"] == pytest.approx((89 * last["eval_set/speech/wer"] + last["eval_set/<b>de.csv/wer"]) / 90)
    assert last["eval_language/de/wer"] == last["eval_set/<b>de.csv/wer"]
    right = 8 * last["eval_language/en/language_accuracy"] + last["eval_language/de/language_accuracy"]
    assert last["eval_language_accuracy"] == pytest.approx(right / 9)
    assert summary[0].split() == ["Held", "out:", "9", "clips", "Step", "0", "Step", "2"]
    assert any(line.startswith("WER changed by") and "95% interval" in line for line in summary)

    card = ModelCard.load(flags["output"] / "README.md")
    assert card.data.pipeline_tag == "automatic-speech-recognition"
    assert "\n    Held out: <b>de.csv, 1 clips\n" in card.text
    assert str(tmp_path.parent) not in card.text
    plot = ElementTree.parse(flags["output"] / "curves.svg")
    curves = [group for group in plot.iterfind(".//{*}g") if group.get("id", "").startswith("curve-")]
    assert [len(curve.findall(".//{*}use")) for curve in curves] == [2, 2, 2]
    assert {"Loss", "WER, %", "training", "held out"} <= {text.text for text in plot.iterfind(".//{*}text")}


@pytest.mark.parametrize(("rate", "warned"), [(1e-3, False), (1, True)])
def test_a_loss_that_runs_away_is_warned_of(flags, caplog, rate, warned):
    summary = finetune(flags | {"learning_rate": rate}).summary
    assert ("the loss rose" in caplog.text, "Warning: the loss rose" in "".join(summary)) == (warned, warned)
