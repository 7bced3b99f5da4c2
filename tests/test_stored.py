"""Files written by a released format open, whole. Never write them again: a new version gets a folder beside them.

In `stored/v1`, a small Whisper took one AdamW step at tp=2 on the batch in `values.safetensors` and left `checkpoint`.
It took another and left `model`. The exports are of `model`, without their compiled code and portable programs, and
`values.safetensors` has the stock model's logits with the weights of each.

`stored/v2` has the same three exports in version 2, which added checksums, again without their portable programs.

Each `run` is a folder of `finetune` with that version of run.json, stopped after step 2 of 5, and `run-unbroken` has
the metrics of the same run to its end. tests/jobs/finetune/test_recipe.py resumes them.
"""

import dataclasses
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
        assert isinstance(runtimes[0].decoder.kernels, NativeKernels) and not caplog.text
