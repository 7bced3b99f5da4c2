"""Metrics reach each tracker, offline and in local folders, and a resume goes on with the same curves."""

import json
import os
import struct

import pytest
from accelerate import PartialState, tracking
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import shardwright as sw
from tests.tuning.run.test_recipe import bare
from tests.tuning.run.test_resume import _stopped_after
from tests.tuning.small import finetune, metrics


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    """Neither service may send anything: not metrics, not usage figures, and not errors."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    settings = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CONSOLE": "off",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_META": "true",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        **{f"WANDB_{kind}_DIR": str(tmp_path / "wandb") for kind in ("CONFIG", "CACHE", "DATA")},
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def stop_and_resume(flags, tracker):
    """Run three steps in two parts. Returns each step's loss, and the held-out losses before and after."""
    told = {"steps": 3, "report_to": [tracker], "eval_data": flags["data"], "allow_eval_overlap": True}
    _stopped_after(2, flags | told)
    summary = finetune(bare(flags)).result
    losses = {line["step"]: line["loss"] for line in summary.metrics}
    return pytest.approx(losses), pytest.approx({0: summary.before["loss"], 3: summary.after["loss"]})


def test_tensorboard_has_both_parts_of_a_run(flags):
    PartialState._reset_state()
    losses, held_out = stop_and_resume(flags, "tensorboard")
    events = EventAccumulator(str(flags["output"] / "tensorboard")).Reload()
    assert {event.step: event.value for event in events.Scalars("loss")} == losses
    assert {event.step: event.value for event in events.Scalars("eval_loss")} == held_out
    assert not PartialState._shared_state


@pytest.mark.slow
def test_mlflow_has_one_run_with_its_settings(flags):
    mlflow = pytest.importorskip("mlflow")
    losses, held_out = stop_and_resume(flags, "mlflow")
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("shardwright").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.params["batch_size"]) == ("run", "FINISHED", "3")
    assert {each.step: each.value for each in client.get_metric_history(run.info.run_id, "loss")} == losses
    assert {each.step: each.value for each in client.get_metric_history(run.info.run_id, "eval_loss")} == held_out


@pytest.mark.slow
def test_a_resume_starts_a_new_run_in_a_store_that_lacks_its_own(flags, tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    finetune(flags | {"steps": 1, "report_to": ["mlflow"]})
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "other").as_uri())
    finetune(bare(flags, steps=2))
    (run,) = mlflow.search_runs(experiment_names=["shardwright"], output_format="list")
    assert run.data.metrics["loss"] == pytest.approx(metrics(flags["output"])[1]["loss"])


def wandb_records(path):
    """The records of an offline run's file: after 7 bytes, blocks of 32 KiB that hold pieces with 7-byte headers."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = path.read_bytes()
    at = 7
    pending = b""
    while at + 7 <= len(content):
        if -at % 2**15 in range(1, 7):
            at += -at % 2**15
        _, size, kind = struct.unpack_from("<IHB", content, at)
        pending += content[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):  # A whole record, or its last piece.
            yield Record.FromString(pending)
            pending = b""


@pytest.mark.slow
def test_wandb_has_one_run_with_its_settings(flags):
    wandb = pytest.importorskip("wandb")
    try:
        losses, held_out = stop_and_resume(flags, "wandb")
    finally:
        wandb.teardown()
    records = [record for path in flags["output"].glob("wandb/offline-run-*/*.wandb") for record in wandb_records(path)]
    runs = [record.run for record in records if record.HasField("run")]
    assert len({run.run_id for run in runs}) == 1
    assert {(run.project, run.display_name) for run in runs} == {("shardwright", "run")}
    assert ("batch_size", "3") in [(each.key, each.value_json) for record in records for each in record.config.update]
    items = (record.history.item for record in records)
    lines = [{each.key or each.nested_key[0]: json.loads(each.value_json) for each in line} for line in items]
    assert {line["_step"]: line["loss"] for line in lines if "loss" in line} == losses
    assert {line["_step"]: line["eval_loss"] for line in lines if "eval_loss" in line} == held_out


def _fail(*_):
    raise ConnectionError("the service is down")


def test_a_tracker_that_fails_is_named_once_and_the_run_goes_on(flags, monkeypatch, caplog):
    monkeypatch.setattr(tracking.TensorBoardTracker, "log", _fail)
    sw.finetune(**flags | {"steps": 2}, report_to=["tensorboard"])
    assert caplog.text.count("tensorboard is missing metrics") == 1
    assert len(metrics(flags["output"])) == 2


def test_a_tracker_that_cannot_start_ends_the_run_before_step_1(flags, monkeypatch):
    monkeypatch.setattr(tracking.TensorBoardTracker, "start", _fail)
    with pytest.raises(sw.JobError, match="Cannot report to tensorboard: the service is down"):
        sw.finetune(**flags, report_to=["tensorboard"])
    assert metrics(flags["output"]) == []
