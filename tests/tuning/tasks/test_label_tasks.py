"""Pairs, several labels and scores: the loss is the stock model's, and the figures are scikit-learn's and SciPy's."""

import json

import pytest
import torch
import transformers

import shardwright as sw
from tests import zoo
from tests.cli.conftest import command  # noqa: F401
from tests.ranks import run_ranks
from tests.tuning.run.test_recipe import bare, edit_record
from tests.tuning.run.test_text import TEXTS, _finetune_all, figures, flags_for
from tests.tuning.small import finetune, metrics, prepared

SCORES = [0.5, 1.25, -1.0, 3.0, 0.5, 2.0, 0.0]
SETS = ["a|b", "b", "", "c|a", "a", "c", "a|b|c"]
MARKS = [[float(name in each) for name in "abc"] for each in SETS]


def pair_flags(folder, labels, column="label", **flags):
    rows = [{"sentence1": text, "sentence2": TEXTS[-at], column: labels[at]} for at, text in enumerate(TEXTS)]
    flags = flags_for("labels", folder, rows, **{"steps": 2, "save_every": 0} | flags)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(5, zoo.VOCABULARY))]
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(flags["model"])
    return flags


def stock_outputs(folder, labels):
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        TEXTS, [TEXTS[-at] for at in range(len(TEXTS))], padding=True, return_tensors="pt"
    )
    assert inputs["token_type_ids"].any()
    with torch.no_grad():
        return transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**inputs, labels=labels)


def report_of(run, flags, model):
    status, output, messages = run("evaluate", flags["data"], "--model", model, "--json")
    assert status in (0, None), messages
    return json.loads(output)


def test_scores_of_pairs(tmp_path, command):  # noqa: F811
    stats = pytest.importorskip("scipy.stats")
    flags = pair_flags(tmp_path, SCORES, "score", lora=2)
    finetune(flags)
    outputs = stock_outputs(flags["output"], torch.tensor(SCORES))
    found = outputs.logits[:, 0].double()
    mse = float(outputs.loss)
    expected = {"loss": mse, "mse": mse, "r2": 1 - mse / float(torch.tensor(SCORES).var(correction=0))}
    expected |= {"pearson": stats.pearsonr(SCORES, found)[0], "spearman": stats.spearmanr(SCORES, found)[0]}
    assert figures(flags["output"], "eval_mse") == [pytest.approx(mse, rel=1e-4)]
    for model in (flags["output"], flags["output"] / "adapter"):
        report = report_of(command, flags, model)
        assert {name: report[name] for name in expected} == pytest.approx(expected, rel=1e-3)


def test_several_labels_of_pairs(tmp_path, command):  # noqa: F811
    f1_score = pytest.importorskip("sklearn.metrics").f1_score
    flags = pair_flags(tmp_path, SETS, lora=2)
    finetune(flags)
    outputs = stock_outputs(flags["output"], torch.tensor(MARKS))
    averages = {"f1": "samples", "micro_f1": "micro", "macro_f1": "macro"}
    expected = {name: f1_score(MARKS, outputs.logits > 0, average=of, zero_division=1) for name, of in averages.items()}
    expected["loss"] = float(outputs.loss)
    assert 0 < expected["micro_f1"] < 1
    for model in (flags["output"], flags["output"] / "adapter"):
        report = report_of(command, flags, model)
        assert {name: report[name] for name in expected} == pytest.approx(expected, rel=1e-3)


def test_columns_of_labels_or_of_scores_name_the_outputs(tmp_path):
    flags = flags_for("labels", tmp_path, [{"text": "w5", "Rude": 1, "spam": 0}, {"text": "w6", "Rude": 0, "spam": 0}])
    for flag, problem in (("label_column", "multi_label_classification"), ("score_column", "regression")):
        job = prepared(flags | {flag: "spam, rude"})
        assert job.config.problem_type == problem
        assert job.config.id2label == {0: "Rude", 1: "spam"}
        assert [job.task.example(row, None).labels for row in job.training[0].rows] == [[1, 0], [0, 0]]


def test_a_run_that_took_scores_for_classes_goes_on_so(tmp_path):
    flags = flags_for("labels", tmp_path, [{"text": "w5", "label": label} for label in (0.25, 0.5, 1)], steps=1)
    assert prepared(flags).config.problem_type == "regression"
    finetune(flags | {"labels_as_written": True})
    edit_record(flags["output"], lambda record: (record.update(version=2), record["settings"].pop("labels_as_written")))
    assert list(prepared(bare(flags, steps=2)).config.label2id) == ["0.25", "0.5", "1"]


@pytest.mark.parity
@pytest.mark.slow
@pytest.mark.parametrize("axis", ["dp", "tp", "pp"])
def test_a_layout_gives_the_figures_of_one_process(axis, tmp_path):
    each_flags = [pair_flags(tmp_path / "scores", SCORES), pair_flags(tmp_path / "several", SETS)]
    each_flags = [flags | {"steps": 3} for flags in each_flags]  # The third batch leaves one rank with no row.
    sharded = [flags | {"output": flags["output"] / "../sharded"} for flags in each_flags]
    run_ranks(2, _finetune_all, sharded, sw.Layout(**{axis: 2}))
    for flags in each_flags:
        finetune(flags)
        for found, expected in zip(metrics(flags["output"] / "../sharded"), metrics(flags["output"]), strict=True):
            assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)
