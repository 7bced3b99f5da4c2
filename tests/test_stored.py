"""Files written by a released format open, whole. Never write them again: a new version gets a folder beside them.

In `stored/v1`, a small Whisper took one AdamW step at tp=2 on the batch in `values.safetensors` and left `checkpoint`.
It took another and left `model`. The exports are of `model`, without their compiled code and portable programs, and
`values.safetensors` has the stock model's logits with the weights of each.

Release 0.2.0 (commit 6de8ef8) wrote all of `stored/v2`. It has the same three exports in version 2, which added
checksums, again without their portable programs. `trainer/checkpoint-2` is from `stored_trainer` at tp=2, and
`trainer-unbroken` has the log of the same run to its end. The two transcripts are whisper-tiny's, with their srt.

Each `run` is a folder of `finetune` with that version of run.json, stopped after step 2 of 5, and `run-unbroken` has
the metrics of the same run to its end. The paths in run.json were made relative. tests/tuning/run/test_recipe.py
resumes them.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import shardwright as sw
from shardwright.common.cpu import instruction_set
from shardwright.common.merged_padding import Grouping, Groups
from shardwright.speech.kernels.native.backend import NativeKernels
from shardwright.speech.whisper.model import Runtime, RuntimeOptions
from tests.parity import assert_close, weights
from tests.speech.whisper.model.models import fed, relative_error, rounded_model

pytestmark = pytest.mark.quick
STORED = Path(__file__).parent / "stored"
V1 = STORED / "v1"


def test_a_version_1_checkpoint_takes_the_step_that_its_run_took():
    values = load_file(V1 / "values.safetensors")
    final = transformers.WhisperForConditionalGeneration.from_pretrained(V1 / "model")
    parallel = sw.parallelize(type(final)(final.config).requires_grad_(True), sw.Layout()).train()
    optimizer = torch.optim.AdamW(parallel.parameter_groups(0.1))
    assert parallel.load_checkpoint(V1 / "checkpoint", optimizer) == {"step": 1}
    parallel.forward_backward({name: values[name] for name in ("input_features", "labels")})
    optimizer.step()
    assert_close(weights(sw.restore(parallel)), weights(final), "resumed")


def stored_trainer(output, layout):
    """A trainer that takes five AdamW steps, one row at a time, from the stored model."""
    values = load_file(V1 / "values.safetensors")
    pairs = zip(values["input_features"], values["labels"], strict=True)
    arguments = transformers.TrainingArguments(
        str(output),
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        max_steps=5,
        save_steps=2,
        logging_steps=1,
        per_device_train_batch_size=1,
        learning_rate=0.01,
        weight_decay=0.1,
        dataloader_pin_memory=False,
    )
    return sw.parallel_trainer(transformers.Trainer)(
        model=transformers.WhisperForConditionalGeneration.from_pretrained(V1 / "model"),
        args=arguments,
        train_dataset=[{"input_features": features, "labels": labels} for features, labels in pairs],
        layout=layout,
    )


def test_a_trainers_checkpoint_resumes_to_the_losses_of_its_unbroken_run(tmp_path):
    trainer = stored_trainer(tmp_path, sw.Layout())
    trainer.train(resume_from_checkpoint=str(STORED / "v2/trainer/checkpoint-2"))
    unbroken = json.loads((STORED / "v2/trainer-unbroken/trainer_state.json").read_text())["log_history"]
    resumed = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert len(resumed) == 5
    for ours, expected in zip(resumed, unbroken, strict=True):
        assert ours == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["export-fp32", "export-int8", "export-int4"])
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_an_export_holds_the_model_that_it_held(version, name):
    values = load_file(V1 / "values.safetensors")
    runtime = Runtime.load(STORED / version / name, RuntimeOptions(device="cpu"))
    inputs = {"input_features": values["input_features"], "decoder_input_ids": values["labels"]}
    model = transformers.WhisperForConditionalGeneration.from_pretrained(V1 / "model").requires_grad_(False)
    assert relative_error(rounded_model(model, runtime)(**inputs).logits, values[name]) < 1e-5
    if name == "export-fp32":  # Quantised products round their activations, each processor in its own way.
        logits, _ = fed(runtime, values["input_features"], values["labels"])
        assert relative_error(logits, values[name]) < 1e-5


@pytest.mark.parametrize("name", ["export-fp32", "export-int8", "export-int4"])
def test_a_version_1_export_merges_padding_as_its_model_does(name, monkeypatch):
    values = load_file(V1 / "values.safetensors")
    features = values["input_features"].clone()
    features[..., 4:] = -1
    export = Runtime.load(V1 / name, RuntimeOptions(device="cpu", merge_padding=name == "export-fp32" or None))
    source = Runtime.load(V1 / "model", dataclasses.replace(export.options, merge_padding=True))
    assert export.grouping == source.grouping is not None
    monkeypatch.setattr(Grouping, "groups", lambda *_: Groups(5, (3,), 2))  # Its 10 positions are too few for a margin.
    assert all(len(window.states) < export.shape.audio_positions for window in export.encode(features))
    ours, expected = (fed(runtime, features, values["labels"])[0] for runtime in (export, source))
    assert relative_error(ours, expected) < 1e-5


def test_a_version_1_export_runs_on_the_packages_kernels_and_not_its_own(tmp_path, caplog):
    folder = shutil.copytree(V1 / "export-int8", tmp_path / "export")
    (folder / "kernels.so").write_bytes(b"no library")
    values = load_file(V1 / "values.safetensors")
    options = RuntimeOptions(device="cpu")
    runtimes = [Runtime.load(each, options) for each in (folder, V1 / "export-int8")]
    assert torch.equal(*(fed(runtime, values["input_features"], values["labels"])[0] for runtime in runtimes))
    if instruction_set() is not None:
        assert isinstance(runtimes[0].decoder.kernels, NativeKernels)
        assert not caplog.text
