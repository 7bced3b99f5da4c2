"""Stopping, failing and going on."""

import math
import os
import resource
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardwright import JobError, Layout, ModelError, StorageError
from shardwright.tuning.run import folder
from shardwright.tuning.tasks import frontend
from tests.ranks import run_ranks
from tests.tuning.small import finetune, metrics


def checkpoints(output):
    return sorted(path.name for path in (output / "checkpoints").iterdir())


def same_result(ours, theirs):
    models = [(output / "model.safetensors").read_bytes() for output in (ours, theirs)]
    return models[0] == models[1] and metrics(ours) == metrics(theirs)


def _stopped_after(step, flags, layout=None, options=None):
    def interrupt(line, _total):  # Only rank 0 is called, so the others must learn of it.
        if line["step"] == step - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    return finetune(flags, layout, options, on_step=interrupt)


def test_a_signal_saves_and_the_resumed_run_is_bit_identical(flags, tmp_path):
    flags |= {"dropout": 0.1, "spec_augment": True, "language": None, "resume": True}
    finetune(flags | {"output": tmp_path / "unbroken"})
    outcome = _stopped_after(2, flags)
    assert (outcome.step, outcome.signal) == (2, signal.SIGTERM)
    assert checkpoints(flags["output"]) == ["step-000002"]
    for _ in range(2):  # Resuming a finished run changes nothing.
        assert finetune(flags).step == 5
        assert same_result(flags["output"], tmp_path / "unbroken")
    finetune(flags | {"output": tmp_path / "still", "dropout": 0.0})
    assert metrics(tmp_path / "still")[0]["loss"] != metrics(flags["output"])[0]["loss"]


@pytest.mark.parity
def test_a_run_follows_its_curve_from_pp_to_tp_to_one_process(flags, tmp_path):
    flags |= {"steps": 7, "resume": True}
    finetune(flags | {"output": tmp_path / "unbroken"})
    for step, layout in ((2, Layout(pp=2)), (4, Layout(tp=2))):
        assert [outcome.step for outcome in run_ranks(2, _stopped_after, step, flags, layout)] == [step, step]
    finetune(flags, Layout())
    for moved, unbroken in zip(metrics(flags["output"]), metrics(tmp_path / "unbroken"), strict=True):
        assert moved == pytest.approx(unbroken, rel=1e-4)


def damage(checkpoint):
    largest = max(checkpoint.iterdir(), key=lambda path: path.stat().st_size)
    os.truncate(largest, largest.stat().st_size // 2)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(flags, tmp_path):
    flags |= {"save_every": 1, "resume": True}
    finetune(flags)
    output = flags["output"]
    assert checkpoints(output) == ["step-000004", "step-000005"]
    shutil.copytree(output, tmp_path / "unbroken")
    damage(output / "checkpoints" / "step-000005")
    (output / "checkpoints" / ".step-000006.partial").mkdir()
    with open(output / "metrics.jsonl", "a") as file:
        file.write('{"step": 6, "lo')
    finetune(flags)
    assert same_result(output, tmp_path / "unbroken")
    assert checkpoints(output) == ["step-000004", "step-000005", "step-000005.damaged"]

    for name in ("step-000004", "step-000005"):
        damage(output / "checkpoints" / name)
    with pytest.raises(StorageError, match=r"damaged.*No checkpoint of this run loads"):
        finetune(flags)
    assert same_result(output, tmp_path / "unbroken")


def test_a_failed_write_leaves_the_last_good_checkpoint(flags, tmp_path):
    flags |= {"save_every": 2, "keep_checkpoints": 1, "resume": True}
    finetune(flags | {"output": tmp_path / "unbroken"})
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(line, _total):
        if line["step"] == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limit[1]))

    try:
        with pytest.raises(StorageError, match=r"Cannot write the checkpoint .*step-000004.*too large"):
            finetune(flags, on_step=fill_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert checkpoints(flags["output"]) == ["step-000002"]
    finetune(flags)
    assert same_result(flags["output"], tmp_path / "unbroken")


def test_a_step_with_a_non_finite_loss_is_skipped(flags, monkeypatch):
    real = frontend.load_clip
    monkeypatch.setattr(frontend, "load_clip", lambda clip: real(clip) * (math.nan if clip.row == 2 else 1))
    assert "Warning: 1 of the steps changed nothing" in "".join(finetune(flags | {"steps": 3}).summary)
    lines = metrics(flags["output"])
    assert sorted((line["skipped"], line["loss"] is None) for line in lines) == [(False, False)] * 2 + [(True, True)]
    assert all(weight.isfinite().all() for weight in load_file(flags["output"] / "model.safetensors").values())


def test_a_weight_that_is_not_finite_is_named_at_load(flags, tmp_path):
    broken = shutil.copytree(flags["model"], tmp_path / "broken")
    weights = {name: weight.clone() for name, weight in load_file(broken / "model.safetensors").items()}
    weights["model.encoder.conv1.bias"][0] = torch.inf
    save_file(weights, broken / "model.safetensors", {"format": "pt"})
    with pytest.raises(ModelError, match=r"not finite: model\.encoder\.conv1\.bias\."):
        finetune(flags | {"model": str(broken)})
    assert not flags["output"].exists()


def test_a_run_in_which_no_step_counted_fails_resumed_or_not(flags, monkeypatch):
    real = frontend.load_clip
    monkeypatch.setattr(frontend, "load_clip", lambda clip: real(clip) * math.nan)
    flags |= {"steps": 3, "resume": True}
    assert _stopped_after(2, flags).signal
    for _ in range(2):
        with pytest.raises(JobError, match="None of the 3 steps counted"):
            finetune(flags)
    assert not (flags["output"] / "model.safetensors").exists()


def test_two_runs_cannot_share_a_folder(flags, monkeypatch):
    monkeypatch.setattr(folder, "_LOCK_SECONDS", 0)
    with folder.RunFolder(flags["output"]).held(), pytest.raises(StorageError, match="Another run is using"):
        finetune(flags | {"overwrite": True})


def test_a_resume_follows_a_new_weight_decay(flags, tmp_path):
    finetune(flags | {"steps": 1})
    other = shutil.copytree(flags["output"], tmp_path / "decayed")
    finetune(flags | {"steps": 2, "resume": True})
    finetune(flags | {"steps": 2, "resume": True, "output": other, "weight_decay": 1.0})
    plain, decayed = (load_file(output / "model.safetensors") for output in (flags["output"], other))
    assert decayed["model.encoder.conv1.weight"].norm() < plain["model.encoder.conv1.weight"].norm()
    assert torch.equal(decayed["model.encoder.conv1.bias"], plain["model.encoder.conv1.bias"])
