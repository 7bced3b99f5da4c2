"""Checkpoints: weights and optimiser state under the whole model's names and shapes, so any layout can read them."""

from __future__ import annotations

import io
import json
import os
import pickle
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp

from shardwright.common.files import file_checksum
from shardwright.errors import StorageError
from shardwright.parallel.checkpoint.shards import Shards, local
from shardwright.store.checkpoint_format import (
    FORMAT_VERSION,
    MANIFEST,
    LocalShard,
    PartLoader,
    PartSaver,
    SafeReader,
    check_files,
    manifest_checksum,
    plain_errors,
    read_manifest,
)

_EXTRA = "extra.pt"
_SHARDED = "sharded"  # In the manifest: a value of the optimiser's state that is cut like its parameter.


def save(
    folder: Path, shards: Shards, optimizer: torch.optim.Optimizer, progress: dict[str, Any], extra: object
) -> None:
    """Write under another name and then rename, so that `folder` appears whole or not at all. Collective."""
    world = shards.mesh.world
    action = f"write the checkpoint {folder}"
    shards.require_unchanged()
    staging = folder.with_name(f".{folder.name}.partial")
    parts: dict[str, LocalShard] = {}
    states: dict[str, Any] = {}
    with shards.together(action):
        groups = [
            {k: v for k, v in group.items() if k not in ("params", "param_names")} for group in optimizer.param_groups
        ]
        for placement in filter(shards.is_owner, shards.held):
            parameter = shards.model.get_parameter(placement.name)
            boxes = shards.owned_boxes(placement)
            parts[f"model/{placement.name}"] = LocalShard(local(parameter), placement.shape, boxes)
            for key, value in optimizer.state.get(parameter, {}).items():
                sharded = isinstance(value, Tensor) and value.ndim > 0
                if sharded and value.shape != parameter.shape:
                    raise StorageError(
                        f"{type(optimizer).__name__}'s {key!r} is not one number a weight, so it cannot be saved."
                    )
                if sharded:
                    parts[f"optimizer/{placement.name}/{key}"] = LocalShard(local(value), placement.shape, boxes)
                states.setdefault(placement.name, {})[key] = _SHARDED if sharded else _as_json(value, key)
        if world.rank == 0:
            parts |= {f"model/{name}": LocalShard.whole(buffer) for name, buffer in shards.buffers().items()}
            if folder.exists() and any(folder.iterdir()):
                raise StorageError(f"{folder} already exists. Give each checkpoint a new folder.")
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
    try:
        with shards.together(action):
            _require_shared(staging)
            if world.rank == 0:
                _write_extra(staging / _EXTRA, extra)
        with shards.together(action), plain_errors(action, staging):
            dcp.save(
                {}, storage_writer=dcp.FileSystemWriter(staging), planner=PartSaver(parts), no_dist=world.size == 1
            )
        with shards.together(action):
            sums = {file.name: file_checksum(file) for file in sorted(staging.iterdir())[world.rank :: world.size]}
        reports = world.all_gather_object((states, sums))
        with shards.together(action):
            if world.rank == 0:
                manifest = {
                    "format_version": FORMAT_VERSION,
                    "shapes": {placement.name: placement.shape for placement in shards.placements},
                    "optimizer": type(optimizer).__name__,
                    "groups": _as_json(groups, "The optimiser's settings"),
                    "state": {name: state for own, _ in reports for name, state in own.items()},
                    "files": {name: checksum for _, own in reports for name, checksum in own.items()},
                    **progress,
                }
                (staging / MANIFEST).write_text(json.dumps({**manifest, "checksum": manifest_checksum(manifest)}))
                _sync(staging / MANIFEST, staging)
                staging.replace(folder)
                _sync(folder.parent)
    finally:
        if world.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)


def load(folder: Path, shards: Shards, optimizer: torch.optim.Optimizer) -> tuple[dict[str, Any], Any]:
    """Check the whole checkpoint, and only then read it. Returns its manifest and `extra`. Collective."""
    world = shards.mesh.world
    action = f"read the checkpoint {folder}"
    with shards.together(action):
        manifest = read_manifest(folder)
        _check_fit(folder, manifest, shards, optimizer)
        check_files(folder, sorted(manifest["files"].items())[world.rank :: world.size])
    parts = {f"model/{name}": LocalShard.whole(buffer) for name, buffer in shards.buffers().items()}
    indices = {p: index for index, p in enumerate(p for group in optimizer.param_groups for p in group["params"])}
    states: dict[int, dict[str, Any]] = {}
    optimizer.state.clear()
    for placement in shards.held:
        parameter = shards.model.get_parameter(placement.name)
        boxes = shards.boxes(placement)
        parts[f"model/{placement.name}"] = LocalShard(local(parameter), placement.shape, boxes)
        if parameter not in indices:
            continue
        for key, value in manifest["state"].get(placement.name, {}).items():
            if value == _SHARDED:
                value = torch.zeros_like(parameter)
                parts[f"optimizer/{placement.name}/{key}"] = LocalShard(local(value), placement.shape, boxes)
            states.setdefault(indices[parameter], {})[key] = torch.tensor(value) if isinstance(value, float) else value
    with shards.together(action), plain_errors(action, folder):
        dcp.load({}, storage_reader=SafeReader(folder), planner=PartLoader(parts), no_dist=True)
    groups = optimizer.state_dict()["param_groups"]
    for group, saved in zip(groups, manifest["groups"], strict=True):
        # How the optimiser runs suits this machine, and may not be how it ran before.
        kept = {key: value for key, value in saved.items() if key not in ("fused", "foreach", "capturable")}
        group.update({key: tuple(value) if isinstance(value, list) else value for key, value in kept.items()})
    optimizer.load_state_dict({"state": states, "param_groups": groups})
    return manifest, torch.load(folder / _EXTRA, map_location="cpu", weights_only=True)


def _write_extra(path: Path, extra: object) -> None:
    data = io.BytesIO()
    try:
        torch.save(extra, data)
        torch.load(io.BytesIO(data.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise StorageError(
            "extra may hold only numbers, text, tensors, and lists, tuples and dicts of them."
        ) from error
    path.write_bytes(data.getvalue())
    _sync(path)


def _check_fit(folder: Path, manifest: dict[str, Any], shards: Shards, optimizer: torch.optim.Optimizer) -> None:
    ours = {placement.name: list(placement.shape) for placement in shards.placements}
    saved = manifest["shapes"]
    for name in {**ours, **saved}:
        if ours.get(name) != saved.get(name):
            raise StorageError(
                f"The checkpoint {folder} is of another model: {name} is {saved.get(name, 'absent')} there and "
                f"{ours.get(name, 'absent')} here."
            )
    kinds = (manifest["optimizer"], len(manifest["groups"])), (type(optimizer).__name__, len(optimizer.param_groups))
    if kinds[0] != kinds[1]:
        there, here = (f"{name} with {groups} parameter group(s)" for name, groups in kinds)
        raise StorageError(f"The checkpoint {folder} was written by {there}, and cannot be read into {here}.")


def _as_json(value: object, what: str) -> Any:
    def plain(other: Any) -> object:
        if getattr(other, "ndim", None) == 0:
            return other.item()
        raise TypeError(f"it holds a {type(other).__name__}")

    try:
        return json.loads(json.dumps(value, default=plain))
    except (TypeError, ValueError) as error:
        raise StorageError(f"{what} must be JSON data, but {error}.") from error


def _require_shared(staging: Path) -> None:
    if not staging.is_dir():
        raise StorageError(
            f"Not every rank sees {staging.parent}. Checkpoints need a file system that all hosts share."
        )


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
