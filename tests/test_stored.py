"""Files written by a released format open, whole. Never write them again: a new version gets a folder beside them.

In `stored/v1`, a small Whisper took one AdamW step at tp=2 on the batch in `values.safetensors` and left `checkpoint`.
It took another and left `model`. The exports are of `model`, without their compiled code and portable programs, and
`values.safetensors` has the stock model's logits with the weights of each. Release 0.1.0 wrote the transcript.

Release 0.2.0 (commit 6de8ef8) wrote all of `stored/v2`. It has the same three exports in version 2, which added
checksums, again without their portable programs. `trainer/checkpoint-2` is from `stored_trainer` at tp=2, and
`trainer-unbroken` has the log of the same run to its end. The two transcripts are whisper-tiny's, with their srt.

Each `run` is a folder of `finetune` with that version of run.json, stopped after step 2 of 5, and `run-unbroken` has
the metrics of the same run to its end. Their paths were made relative. tests/tuning/run/test_recipe.py resumes the
first two.

Release 0.3.0 wrote `stored/v3`. `checkpoint` is from `stored_qlora` at tp=2, after one step, and `qlora.safetensors`
has the trained weights after the next. `trainer` is from `stored_trainer` in one process. Its `run` trains on
examples/talk with `talk.en.srt`, which leaves some speech out. The transcript is whisper-tiny's, with speakers and a
notice added in Python. `job` is an output folder of `transcribe`, with its record.
"""

import dataclasses
import json
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import shardwright as sw
from shardwright.cli import main
from shardwright.common.cpu import instruction_set
from shardwright.common.merged_padding import Grouping, Groups
from shardwright.speech.kernels.native.backend import NativeKernels
from shardwright.speech.whisper.model import Runtime, RuntimeOptions
from tests.parity import assert_close, weights
from tests.speech.whisper.model.models import fed, relative_error, rounded_model
from tests.tuning.small import finetune, metrics

pytestmark = pytest.mark.quick
STORED = Path(__file__).parent / "stored"
V1 = STORED / "v1"
V3 = STORED / "v3"
IDS = torch.arange(24).view(2, 12)


def test_a_version_1_checkpoint_takes_the_step_that_its_run_took():
    values = load_file(V1 / "values.safetensors")
    final = transformers.WhisperForConditionalGeneration.from_pretrained(V1 / "model")
    parallel = sw.parallelize(type(final)(final.config).requires_grad_(True), sw.Layout()).train()
    optimizer = torch.optim.AdamW(parallel.parameter_groups(0.1))
    assert parallel.load_checkpoint(V1 / "checkpoint", optimizer) == {"step": 1}
    parallel.forward_backward({name: values[name] for name in ("input_features", "labels")})
    optimizer.step()
    assert_close(weights(sw.restore(parallel)), weights(final), "resumed")


class LastTwo(torch.optim.Optimizer):
    """It steps by the last two gradients. It keeps them in a list, which a checkpoint must pickle."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["gradients"] = [*state.get("gradients", [])[-1:], parameter.grad.clone()]
            parameter -= self.param_groups[0]["lr"] * sum(state["gradients"])


def stored_qlora(layout, seed):
    """A model and its optimisers, which need all that checkpoints gained in versions 2 and 3."""
    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.3))
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    parallel = sw.parallelize(model, layout, sw.Options(frozen_dtype="nf4", self_check=False)).train()
    first, second = (parameter for parameter in parallel.module.parameters() if parameter.requires_grad)
    return parallel, [torch.optim.Adafactor([first]), LastTwo([second])]


def test_a_version_3_checkpoint_takes_the_step_that_its_run_took():
    pytest.importorskip("bitsandbytes")
    parallel, optimizers = stored_qlora(sw.Layout(), seed=1)  # The stored run's was 0, so every weight must be read.
    assert parallel.load_checkpoint(V3 / "checkpoint", optimizers) == {"step": 1}
    parallel.forward_backward({"input_ids": IDS, "labels": IDS})
    for optimizer in optimizers:
        optimizer.step()
    trained = {name: value.detach() for name, value in sw.restore(parallel).named_parameters() if value.requires_grad}
    assert_close(trained, load_file(V3 / "qlora.safetensors"), "resumed")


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


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_a_trainers_checkpoint_resumes_to_the_losses_of_its_unbroken_run(version, tmp_path):
    trainer = stored_trainer(tmp_path, sw.Layout())
    trainer.train(resume_from_checkpoint=str(STORED / version / "trainer/checkpoint-2"))
    unbroken = json.loads((STORED / "v2/trainer-unbroken/trainer_state.json").read_text())["log_history"]
    resumed = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert len(resumed) == 5
    for ours, expected in zip(resumed, unbroken, strict=True):
        assert ours == pytest.approx(expected, rel=1e-4)


def test_a_version_3_run_goes_on_as_it_began(small_whisper, example_speech, tmp_path):
    (tmp_path / "talk").mkdir()
    shutil.copy(example_speech.parent / "talk/talk.ogg", tmp_path / "talk")
    shutil.copy(V3 / "talk.en.srt", tmp_path / "talk")
    run = shutil.copytree(V3 / "run", tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    record["settings"]["model"] = str(small_whisper)
    (run / "run.json").write_text(json.dumps(record))
    finetune({"output": run, "resume": True, "data": tmp_path / "talk"})
    for resumed, expected in zip(metrics(run), metrics(V3 / "run-unbroken"), strict=True):
        assert resumed == pytest.approx(expected, rel=1e-4)


def _holds(whole, part):
    """Whether a JSON value has all that another has. It may have gained keys."""
    if isinstance(part, dict):
        return all(key in whole and _holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(_holds, whole, part))
    return whole == part


@pytest.mark.parametrize("name", ["v1/transcript", "v2/transcript", "v2/transcript-words", "v3/transcript"])
def test_a_transcript_keeps_all_that_it_held(name, caplog):
    path = STORED / f"{name}.json"
    stored = json.loads(path.read_bytes())
    stored.pop("file", None)
    assert _holds(json.loads(sw.Transcript.load(path).render("json")), stored)
    assert not caplog.messages


def test_a_stored_transcripts_checksums_find_a_corrected_word(tmp_path):
    stored = json.loads((V3 / "transcript.json").read_bytes())
    stored["segments"][0]["words"][2]["word"] = " bus"
    (tmp_path / "corrected.json").write_text(json.dumps(stored))
    assert sw.Transcript.load(tmp_path / "corrected.json").text.startswith("The morning bus was late")


def test_a_stored_record_shows_that_its_output_is_done(example_speech, tmp_path, monkeypatch, capfd):
    job = shutil.copytree(V3 / "job", tmp_path / "job")
    flags = ["--model", "tiny", "-f", "txt", "-o", str(job), "--skip-existing"]
    monkeypatch.setattr(sys, "argv", ["shardwright", "transcribe", str(example_speech / "clip-1.flac"), *flags])
    monkeypatch.setattr(main, "show_log", lambda: None)
    with pytest.raises(SystemExit) as stop:
        main.main()
    assert stop.value.code == 0
    said = capfd.readouterr().err
    assert "Skipping 1 of 1" in said
    assert "no record" not in said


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
