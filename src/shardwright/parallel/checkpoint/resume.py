"""Checkpoints: weights and optimiser state under the whole model's names and shapes, so any layout can read them."""

from __future__ import annotations

import io
import json
import pickle
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.optim import Optimizer

from shardwright.common.files import file_checksum, sync
from shardwright.errors import StorageError
from shardwright.parallel.checkpoint.shards import Shards, local
from shardwright.parallel.optim.stewards import stewards_of
from shardwright.parallel.optim.trial import SIDE, is_elementwise, is_plain_data, is_plain_tensor, sample_state
from shardwright.parallel.optim.twins import inner_optimizers, parameters_of
from shardwright.parallel.rewrite.placement import Placement
from shardwright.store.checkpoint_format import (
    FORMAT_VERSION,
    MANIFEST,
    Box,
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

_PICKLED = "pickled"  # Such a type, for a value that is no plain tensor, and is stored as the bytes of torch.save.
Optimizers = Optimizer | Sequence[Optimizer]


class _Stepped(NamedTuple):
    """What this rank's optimiser keeps state for, of one parameter: the rank's part, or as its steward the whole."""

    optimizer: Optimizer
    placement: Placement
    parameter: Tensor
    is_whole: bool
    boxes: list[Box]

    @property
    def state(self) -> dict[str, Any]:
        return self.optimizer.state.get(self.parameter, {})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.placement.shape if self.is_whole else tuple(self.parameter.shape)


def _listed(optimizers: Optimizers) -> list[Optimizer]:
    return list(optimizers) if isinstance(optimizers, Sequence) else [optimizers]


def _inner(optimizers: Optimizers) -> list[Optimizer]:
    return [inner for each in _listed(optimizers) for inner in inner_optimizers(each)]


def _kind(optimizers: Optimizers) -> str:
    return " and ".join(type(each).__name__ for each in _listed(optimizers))


def _stepped(optimizers: Optimizers, shards: Shards) -> list[_Stepped]:
    found = []
    seen: set[Tensor] = set()
    for optimizer in _inner(optimizers):
        ranks = stewards_of(optimizer, shards).ranks
        parameters = set(parameters_of(optimizer))
        if parameters & seen:
            raise StorageError(f"{_kind(optimizers)} share a parameter. A checkpoint has one state for each.")
        seen |= parameters
        for placement, parameter in zip(shards.held, shards.parameters(), strict=True):
            if parameter in parameters and ranks.get(placement.name, shards.mesh.rank) == shards.mesh.rank:
                is_whole = placement.name in ranks
                boxes = [_whole_box(placement)] if is_whole else shards.boxes(placement)
                found.append(_Stepped(optimizer, placement, parameter, is_whole, boxes))
    return found


def _whole_box(placement: Placement) -> Box:
    origin = (0,) * len(placement.shape)
    return Box(origin, origin, placement.shape)


def save(folder: Path, shards: Shards, optimizer: Optimizers, progress: dict[str, Any], extra: object) -> None:
    """Write under another name and then rename, so that `folder` appears whole or not at all. Collective."""
    world = shards.mesh.world
    action = f"write the checkpoint {folder}"
    shards.require_unchanged()
    staging = folder.with_name(f".{folder.name}.partial")
    parts: dict[str, LocalShard] = {}
    states: dict[str, Any] = {}
    with shards.together(action):
        groups = _settings(optimizer)
        stepped = _stepped(optimizer, shards)
        _require_no_outer_state(optimizer)
    uneven = {each.placement.name for each in stepped if not is_elementwise(each.state, each.shape)}
    by_block = uneven.union(*world.all_gather_object(uneven))  # A rank's part may be too small to be quantised.
    with shards.together(action):
        for placement in filter(shards.is_owner, shards.held):
            values = local(shards.model.get_parameter(placement.name))
            parts[f"model/{placement.name}"] = LocalShard(values, placement.shape, shards.owned_boxes(placement))
        for each in stepped:
            placement = each.placement
            writes = placement.pp_ranks[0] == shards.mesh.pp.rank if each.is_whole else shards.is_owner(placement)
            if not writes or not each.state:
                continue
            if placement.name in by_block and placement.shard and not each.is_whole:
                raise StorageError("The optimiser's state is not elementwise, so it cannot be saved under FSDP.")
            states[placement.name] = described = {}
            for key, value in each.state.items():
                name = f"optimizer/{placement.name}/{key}"
                if is_plain_data(value):
                    described[key] = _as_json(value, f"The optimiser's {key!r}")
                elif placement.name in by_block:
                    tensor, kind = _as_tensor(key, value)
                    described[key] = {_BY_BLOCK: {_blocks(each.boxes): [list(tensor.shape), kind]}}
                    parts[f"{name}/{_blocks(each.boxes)}"] = LocalShard.whole(tensor)
                else:
                    described[key] = _SHARDED
                    boxes = each.boxes if each.is_whole else shards.owned_boxes(placement)
                    parts[name] = LocalShard(local(value), placement.shape, boxes)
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
                    "optimizer": _kind(optimizer),
                    "groups": _as_json(groups, "The optimiser's settings"),
                    "state": _joined([own for own, _ in reports]),
                    "files": {name: checksum for _, own in reports for name, checksum in own.items()},
                    **progress,
                }
                (staging / MANIFEST).write_text(json.dumps({**manifest, "checksum": manifest_checksum(manifest)}))
                sync(staging / MANIFEST, staging)
                if folder.exists():
                    folder.rmdir()  # It is empty. Windows would not replace it.
                staging.rename(folder)
                sync(folder.parent)
    finally:
        if world.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)


def _require_no_outer_state(optimizers: Optimizers) -> None:
    saved = {id(state) for inner in _inner(optimizers) for state in inner.state.values()}
    for outer in _listed(optimizers):
        if any(state and id(state) not in saved for state in getattr(outer, "state", {}).values()):
            raise StorageError(
                f"{_kind(outer)} keeps state of its own around another optimiser, which cannot be saved."
            )


def _as_tensor(key: str, value: Any) -> tuple[Tensor, str]:
    """A value of the state as a tensor to store, and the name of its type."""
    if is_plain_tensor(value):
        return value, str(value.dtype).removeprefix("torch.")
    data = _pickled(value, f"The optimiser's {key!r}")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8), _PICKLED


def _blocks(boxes: Sequence[Box]) -> str:
    """A name for a part of a parameter."""
    return ",".join(f"{list(box.start)}+{list(box.size)}".replace(" ", "") for box in boxes)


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


def rehearse(folder: Path, shards: Shards, optimizer: Optimizers, extra: object) -> int:
    """Meet now what `save` would refuse, but for a full disk. Returns the least bytes that it will write.

    `folder` has been made by rank 0. The optimiser's state is that of a step on a stand-in for a parameter.
    """
    _require_shared(folder)
    if shards.mesh.world.rank == 0:
        _write_extra(folder / _EXTRA, extra)
    _as_json(_settings(optimizer), "The optimiser's settings")
    ratios: dict[Tensor, float] = {}
    for inner in _inner(optimizer):
        state = sample_state(inner)
        stored = [_as_tensor(key, value)[0] for key, value in state.items() if not is_plain_data(value)]
        ratio = sum(tensor.nbytes for tensor in stored) / (4 * SIDE**2)
        ratios |= {parameter: ratio for parameter in parameters_of(inner) if parameter.requires_grad}
    owned = [shards.model.get_parameter(placement.name) for placement in filter(shards.is_owner, shards.held)]
    return int(sum(local(each).nbytes * (1 + ratios.get(each, 0)) for each in owned))


def _settings(optimizers: Optimizers) -> list[dict[str, Any]]:
    groups = [group for inner in _inner(optimizers) for group in inner.param_groups]
    return [{key: value for key, value in group.items() if key not in ("params", "param_names")} for group in groups]


def load_weights(folder: Path, shards: Shards) -> None:
    """Read a checkpoint's weights, and leave the optimiser as it is. Collective."""
    _check(folder, shards, None)
    _read(folder, shards, {})


def _check(folder: Path, shards: Shards, optimizer: Optimizers | None) -> dict[str, Any]:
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


def load(folder: Path, shards: Shards, optimizer: Optimizers) -> tuple[dict[str, Any], Any]:
    """Check the whole checkpoint, and only then read it. Returns its manifest and `extra`. Collective."""
    manifest = _check(folder, shards, optimizer)
    parts = {}
    pickled = []
    states: dict[Tensor, dict[str, Any]] = {}
    for inner in _inner(optimizer):
        stewards = stewards_of(inner, shards)
        for placement in shards.held:
            if _was_stepped_in_parts(manifest, placement):
                stewards.ranks.pop(placement.name, None)
        inner.state.clear()
    for each in _stepped(optimizer, shards):
        blocks = _blocks(each.boxes)
        for key, value in manifest["state"].get(each.placement.name, {}).items():
            name = f"optimizer/{each.placement.name}/{key}"
            if value == _SHARDED:
                value = (
                    local(each.parameter).new_zeros(each.shape) if each.is_whole else torch.zeros_like(each.parameter)
                )
                parts[name] = LocalShard(local(value), each.placement.shape, each.boxes)
            elif _is_by_block(value):
                if blocks not in value[_BY_BLOCK]:
                    continue
                shape, dtype = value[_BY_BLOCK][blocks]
                if dtype == _PICKLED:
                    pickled.append((each.parameter, key))
                    dtype = "uint8"
                value = torch.zeros(shape, dtype=getattr(torch, dtype), device=each.parameter.device)
                parts[f"{name}/{blocks}"] = LocalShard.whole(value)
            states.setdefault(each.parameter, {})[key] = torch.tensor(value) if isinstance(value, float) else value
    _read(folder, shards, parts)
    for parameter, key in pickled:
        data = io.BytesIO(states[parameter][key].cpu().numpy().tobytes())
        states[parameter][key] = torch.load(data, map_location=parameter.device, weights_only=True)
    settings = iter(manifest["groups"])
    for inner in _inner(optimizer):
        _fill(inner, states, [next(settings) for _ in inner.param_groups])
    return manifest, torch.load(folder / _EXTRA, map_location="cpu", weights_only=True)


def _fill(optimizer: Optimizer, states: Mapping[Tensor, dict[str, Any]], settings: list[dict[str, Any]]) -> None:
    groups = optimizer.state_dict()["param_groups"]
    for group, saved in zip(groups, settings, strict=True):
        # How the optimiser runs suits this machine, and may not be how it ran before.
        kept = {key: value for key, value in saved.items() if key not in ("fused", "foreach", "capturable")}
        for key, value in kept.items():
            if isinstance(group.get(key), Tensor):  # As torchao's learning rate must be.
                value = group[key].new_tensor(value)
            group[key] = tuple(value) if isinstance(value, list) else value
    numbered = {index: states[each] for index, each in enumerate(parameters_of(optimizer)) if each in states}
    before = list(optimizer.param_groups)
    optimizer.load_state_dict({"state": numbered, "param_groups": groups})
    # torch makes new dicts, but an optimiser that wraps this one, and so its schedule, still has the old ones.
    for old, new in zip(before, optimizer.param_groups, strict=True):
        old |= new
    optimizer.param_groups[:] = before


def _pickled(value: object, what: str) -> bytes:
    """The bytes of a value that can be read back without running any code."""
    data = io.BytesIO()
    try:
        torch.save(value, data)
        torch.load(io.BytesIO(data.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise StorageError(
            f"{what} may hold only numbers, text, tensors, and lists, tuples and dicts of them."
        ) from error
    return data.getvalue()


def _write_extra(path: Path, extra: object) -> None:
    path.write_bytes(_pickled(extra, "extra"))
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


def _check_optimizer(folder: Path, manifest: dict[str, Any], shards: Shards, optimizer: Optimizers) -> None:
    kinds = (manifest["optimizer"], len(manifest["groups"])), (_kind(optimizer), len(_settings(optimizer)))
    if kinds[0] != kinds[1]:
        there, here = (f"{name} with {groups} parameter group(s)" for name, groups in kinds)
        raise StorageError(f"The checkpoint {folder} was written by {there}, and cannot be read into {here}.")
    of_matrices = (state for name, state in manifest["state"].items() if len(manifest["shapes"][name]) == 2)
    saved = {key for state in of_matrices for key in state} - {"step"}
    ours = {key for inner in _inner(optimizer) for key in sample_state(inner)} - {"step"}
    if saved and ours and saved.isdisjoint(ours):  # Several libraries have an AdamW, and an Adafactor.
        raise StorageError(
            f"The checkpoint {folder} was written by another kind of {manifest['optimizer']}, whose state has "
            f"{min(saved)!r} where this one's has {min(ours)!r}. Resume with the optimiser that wrote it."
        )
    with_steward = {name for inner in _inner(optimizer) for name in stewards_of(inner, shards).ranks}
    for placement in shards.held:
        known = _saved_blocks(manifest, placement)
        if placement.name in with_steward and not _was_stepped_in_parts(manifest, placement):
            continue
        if known and (placement.shard or _blocks(shards.boxes(placement)) not in known):
            raise StorageError(
                f"{manifest['optimizer']}'s state in {folder} is not elementwise, so it cannot be resharded, and this "
                f"layout splits {placement.name} differently. Resume under the layout that wrote it."
            )


def _saved_blocks(manifest: dict[str, Any], placement: Placement) -> set[str]:
    values = filter(_is_by_block, manifest["state"].get(placement.name, {}).values())
    return {blocks for value in values for blocks in value[_BY_BLOCK]}


def _was_stepped_in_parts(manifest: dict[str, Any], placement: Placement) -> bool:
    """Whether each rank had a state of its own for its part, which it must then go on with."""
    return bool(_saved_blocks(manifest, placement) - {_blocks([_whole_box(placement)])})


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
