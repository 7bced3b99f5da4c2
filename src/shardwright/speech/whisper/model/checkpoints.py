"""A checkpoint of `finetune` as a model."""

from __future__ import annotations

from pathlib import Path

from torch import Tensor

from shardwright.errors import ModelError
from shardwright.store import hub, model_folder
from shardwright.store.checkpoint_tensors import CheckpointTensors
from shardwright.store.model_folder import ModelFiles


def open_checkpoint(folder: Path, name: str) -> tuple[dict[str, Tensor], ModelFiles]:
    """A checkpoint's weights, under the stock names and with any adapter merged in, and the files that describe it."""
    described = ModelFiles(folder) if (folder / model_folder.CONFIG).exists() else _from_run(folder, name)
    return dict(CheckpointTensors(folder)), described


def _from_run(folder: Path, name: str) -> ModelFiles:
    """0.1.0 kept only numbers in a checkpoint, so the rest comes from its run."""
    run = folder.resolve().parent.parent
    run_info = model_folder.read_json(run / "run.json") if (run / "run.json").exists() else {}
    settings = run_info.get("settings")
    if not isinstance(settings, dict) or "model" not in settings:
        raise ModelError(
            f"{name} is a checkpoint with no {model_folder.CONFIG}, and lies in no folder of `shardwright finetune`. "
            "Load it into its ParallelModel, and call save_pretrained."
        )
    if run_info.get("classifier"):
        if not (run / model_folder.CONFIG).exists():
            raise ModelError(f"{name} does not name its labels. Finish its run with --resume, and use that model.")
        return ModelFiles(folder, run)
    base = hub.find_folder(settings["model"])
    tuned: dict[str, object] = {"trained_without_timestamps": True}
    if ModelFiles(base).generation().get("is_multilingual", True):
        tuned |= {"language": settings.get("language"), "task": settings.get("task"), "forced_decoder_ids": None}
    return ModelFiles(folder, base, tuned=tuned)
