"""Checkpoints: weights and optimiser state under the whole model's names and shapes, so any layout can read them."""

from __future__ import annotations

import io
import json
import os
import pickle
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.tensor import DTensor

from shardwright.common.files import file_checksum
from shardwright.errors import StorageError
from shardwright.parallel.checkpoint.shards import Shards, local
from shardwright.parallel.checkpoint.trial import trial_step
from shardwright.parallel.rewrite.placement import Placement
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
_BY_BLOCK = "by block"  # And one that is not. It has a shape and a type for each rank's blocks of the parameter.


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
    held = zip(shards.held, shards.parameters(), strict=True)
    uneven = {placement.name for placement, each in held if not _is_elementwise(optimizer.state.get(each, {}), each)}
    by_block = uneven.union(*world.all_gather_object(uneven))  # A rank's part may be too small to be quantised.
    with shards.together(action):
        groups = _settings(optimizer)
        for placement in filter(shards.is_owner, shards.held):
            parameter = shards.model.get_parameter(placement.name)
            boxes = shards.owned_boxes(placement)
            parts[f"model/{placement.name}"] = LocalShard(local(parameter), placement.shape, boxes)
            state = optimizer.state.get(parameter, {})
            described = _describe(state, parameter, placement.name in by_block, _blocks(shards, placement))
            for key, value in state.items():
                name = f"optimizer/{placement.name}/{key}"
                if described[key] == _SHARDED:
                    parts[name] = LocalShard(local(value), placement.shape, boxes)
                elif _is_by_block(described[key]):
                    parts[f"{name}/{_blocks(shards, placement)}"] = LocalShard.whole(value)
            if described:
                states[placement.name] = described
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
                    "state": _joined([own for own, _ in reports]),
                    "files": {name: checksum for _, own in reports for name, checksum in own.items()},
                    **progress,
                }
                (staging / MANIFEST).write_text(json.dumps({**manifest, "checksum": manifest_checksum(manifest)}))
                sync(staging / MANIFEST, staging)
                staging.replace(folder)
                sync(folder.parent)
    finally:
        if world.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)


def _is_elementwise(state: Mapping[str, Any], parameter: Tensor) -> bool:
    """Whether the state can be cut like its parameter. Codes cannot, as they mean nothing without their scales."""
    tensors = (value for value in state.values() if isinstance(value, Tensor) and value.ndim > 0)
    return all(value.shape == parameter.shape and value.is_floating_point() for value in tensors)


def _describe(state: Mapping[str, Any], parameter: Tensor, by_block: bool, blocks: str) -> dict[str, Any]:
    """What the manifest says of each value of a parameter's state."""
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor) and value.ndim > 0}
    if odd := [key for key, value in tensors.items() if type(local(value)) is not Tensor]:
        raise StorageError(f"The optimiser's {odd[0]!r} is a {type(tensors[odd[0]]).__name__}, which cannot be saved.")
    described = {key: _as_json(value, f"The optimiser's {key!r}") for key, value in state.items() if key not in tensors}
    if not by_block:
        return described | dict.fromkeys(tensors, _SHARDED)
    if isinstance(parameter, DTensor):
        raise StorageError("The optimiser's state is not one number a weight, so it cannot be saved under FSDP.")
    kinds = {key: [list(value.shape), str(value.dtype).removeprefix("torch.")] for key, value in tensors.items()}
    return described | {key: {_BY_BLOCK: {blocks: kind}} for key, kind in kinds.items()}


def _blocks(shards: Shards, placement: Placement) -> str:
    """A name for what this rank holds of a parameter."""
    return ",".join(f"{list(box.start)}+{list(box.size)}".replace(" ", "") for box in shards.boxes(placement))


def _is_by_block(value: object) -> bool:
    return isinstance(value, dict) and _BY_BLOCK in value


def _joined(reports: list[dict[str, dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """All ranks' descriptions as one."""
    joined: dict[str, dict[str, Any]] = {}
    for report in reports:
        for name, state in report.items():
            for key, value in state.items():
                known = joined.setdefault(name, {}).setdefault(key, value)
                if _is_by_block(known) and _is_by_block(value):
                    known[_BY_BLOCK] |= value[_BY_BLOCK]
    return joined


def rehearse(folder: Path, shards: Shards, optimizer: torch.optim.Optimizer, extra: object) -> int:
    """Meet now what `save` would refuse, but for a full disk. Returns the least bytes that it will write.

    `folder` has been made by rank 0. The optimiser's state is that of a step on a stand-in for a parameter.
    """
    _require_shared(folder)
    if shards.mesh.world.rank == 0:
        _write_extra(folder / _EXTRA, extra)
    _as_json(_settings(optimizer), "The optimiser's settings")
    ratio = 0.0
    if trial := trial_step(optimizer):
        _describe(trial.state, trial.parameter, not _is_elementwise(trial.state, trial.parameter), "")
        ratio = sum(v.nbytes for v in trial.state.values() if isinstance(v, Tensor)) / trial.parameter.nbytes
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    owned = [shards.model.get_parameter(placement.name) for placement in filter(shards.is_owner, shards.held)]
    return int(sum(local(each).nbytes * (1 + ratio * (each in held and each.requires_grad)) for each in owned))


def _settings(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    return [{k: v for k, v in group.items() if k not in ("params", "param_names")} for group in optimizer.param_groups]


def load_weights(folder: Path, shards: Shards) -> None:
    """Read a checkpoint's weights, and leave the optimiser as it is. Collective."""
    _check(folder, shards, None)
    _read(folder, shards, {})


def _check(folder: Path, shards: Shards, optimizer: torch.optim.Optimizer | None) -> dict[str, Any]:
    """Refuse a checkpoint that is damaged or does not fit. Returns its manifest."""
    world = shards.mesh.world
    with shards.together(f"read the checkpoint {folder}"):
        manifest = read_manifest(folder)
        _check_model(folder, manifest, shards)
        if optimizer is not None:
            _check_optimizer(folder, manifest, shards, optimizer)
        check_files(folder, sorted(manifest["files"].items())[world.rank :: world.size])
    return manifest


def _read(folder: Path, shards: Shards, others: Mapping[str, LocalShard]) -> None:
    """Fill the model, and `others`."""
    action = f"read the checkpoint {folder}"
    parts = {f"model/{name}": LocalShard.whole(buffer) for name, buffer in shards.buffers().items()}
    for placement, parameter in zip(shards.held, shards.parameters(), strict=True):
        parts[f"model/{placement.name}"] = LocalShard(local(parameter), placement.shape, shards.boxes(placement))
    with shards.together(action), plain_errors(action, folder):
        dcp.load({}, storage_reader=SafeReader(folder), planner=PartLoader({**parts, **others}), no_dist=True)


def load(folder: Path, shards: Shards, optimizer: torch.optim.Optimizer) -> tuple[dict[str, Any], Any]:
    """Check the whole checkpoint, and only then read it. Returns its manifest and `extra`. Collective."""
    manifest = _check(folder, shards, optimizer)
    parts = {}
    indices = {p: index for index, p in enumerate(p for group in optimizer.param_groups for p in group["params"])}
    states: dict[int, dict[str, Any]] = {}
    optimizer.state.clear()
    for placement in shards.held:
        parameter = shards.model.get_parameter(placement.name)
        boxes = shards.boxes(placement)
        if parameter not in indices:
            continue
        for key, value in manifest["state"].get(placement.name, {}).items():
            name = f"optimizer/{placement.name}/{key}"
            if value == _SHARDED:
                value = torch.zeros_like(parameter)
                parts[name] = LocalShard(local(value), placement.shape, boxes)
            elif _is_by_block(value):
                if _blocks(shards, placement) not in value[_BY_BLOCK]:
                    continue
                shape, dtype = value[_BY_BLOCK][_blocks(shards, placement)]
                value = torch.zeros(shape, dtype=getattr(torch, dtype), device=parameter.device)
                parts[f"{name}/{_blocks(shards, placement)}"] = LocalShard.whole(value)
            states.setdefault(indices[parameter], {})[key] = torch.tensor(value) if isinstance(value, float) else value
    _read(folder, shards, parts)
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
    sync(path)


def _check_model(folder: Path, manifest: dict[str, Any], shards: Shards) -> None:
    ours = {placement.name: list(placement.shape) for placement in shards.placements}
    saved = manifest["shapes"]
    for name in {**ours, **saved}:
        if ours.get(name) != saved.get(name):
            raise StorageError(
                f"The checkpoint {folder} is of another model: {name} is {saved.get(name, 'absent')} there and "
                f"{ours.get(name, 'absent')} here."
            )


def _check_optimizer(folder: Path, manifest: dict[str, Any], shards: Shards, optimizer: torch.optim.Optimizer) -> None:
    kinds = (manifest["optimizer"], len(manifest["groups"])), (type(optimizer).__name__, len(optimizer.param_groups))
    if kinds[0] != kinds[1]:
        there, here = (f"{name} with {groups} parameter group(s)" for name, groups in kinds)
        raise StorageError(f"The checkpoint {folder} was written by {there}, and cannot be read into {here}.")
    for placement in shards.held:
        values = filter(_is_by_block, manifest["state"].get(placement.name, {}).values())
        known = {blocks for value in values for blocks in value[_BY_BLOCK]}
        if known and (placement.shard or _blocks(shards, placement) not in known):
            raise StorageError(
                f"{manifest['optimizer']}'s state in {folder} is not one number a weight, so it cannot be cut anew, "
                f"and this layout cuts {placement.name} otherwise. Resume under the layout that wrote it."
            )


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


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
