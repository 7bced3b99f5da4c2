"""Writing an ordinary transformers model, or PEFT adapter, that loads with Shardwright absent."""

from __future__ import annotations

import copy
import itertools
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils import cached_file

from shardwright.errors import OptionError, StorageError
from shardwright.parallel.checkpoint.conversions import as_saved
from shardwright.parallel.checkpoint.loading import stock_name
from shardwright.parallel.checkpoint.shards import Shards
from shardwright.parallel.rewrite.placement import Placement
from shardwright.store import model_folder
from shardwright.store.tensors import INDEX_SUFFIX

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import GenerationConfig, PreTrainedModel

logger = logging.getLogger(__name__)

# An earlier model's files, which transformers could pick in place of the new ones.
_STALE_FILES = [model_folder.SAFETENSORS + INDEX_SUFFIX, "model-*-of-*.safetensors"]
_ADAPTER_FILES = [model_folder.ADAPTER_CONFIG, "adapter_model.*"]
# Within an adapted module: the module's own parameters, and LoRA's two factors.
_MERGEABLE = re.compile(r"\.(base_layer\.\w+|lora_[AB]\.[^.]+\.weight|lora_embedding_[AB]\.[^.]+)$")
_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.float64: "F64"}
_TYPES |= {torch.int64: "I64", torch.int32: "I32", torch.int8: "I8", torch.uint8: "U8", torch.bool: "BOOL"}


def save_pretrained(
    module: PreTrainedModel | PeftModel, shards: Shards, folder: Path, merge_lora: bool, dtype: torch.dtype
) -> None:
    """Write `module` from rank 0. Files that are there stay as they are until all the new ones are whole."""
    shards.require_unchanged()
    adapted = module is not shards.model
    if merge_lora and not adapted:
        raise OptionError("merge_lora needs a PEFT model, and this one has no adapter.")
    if adapted and not merge_lora:
        kept = [p for p in shards.placements if _is_adapter(p) or shards.model.get_parameter(p.name).requires_grad]
        tensors = (shards.gather(placement) for placement in kept)
    else:
        kept = _stock_placements(shards)
        tensors = (_merged(shards, placement) for placement in kept)
    with shards.together(f"write the model to {folder}"):
        try:
            if shards.mesh.world.rank == 0:
                folder.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
                    write = _write_adapter if adapted and not merge_lora else _write_model
                    write(module, shards, kept, map(partial(_rounded, dtype), kept, tensors), Path(staging), dtype)
                    _copy_processor(shards.model.name_or_path, Path(staging))
                    _move_in(Path(staging), folder)
        finally:
            for _ in tensors:  # The other ranks send here, and rank 0 must take what they send even after an error.
                pass


def _rounded(dtype: torch.dtype, placement: Placement, tensor: Any) -> Tensor:
    rounded = tensor.to(dtype)
    if rounded is not tensor and (rounded.isinf() & tensor.isfinite()).any():
        raise StorageError(f"{placement.name} has values beyond the range of {dtype}. Save in bf16 or fp32.")
    return rounded


def _is_adapter(placement: Placement) -> bool:
    return ".lora_" in placement.name or ".modules_to_save." in placement.name


def _stock_placements(shards: Shards) -> list[Placement]:
    """The parameters that the stock model has. A module's trained copy takes the place of its original."""
    adapters = [p.name for p in shards.placements if ".lora_" in p.name]
    for placement in shards.placements:
        around = tuple(path.partition(".base_layer.")[0] + ".lora_" for path in placement.paths)
        copied = any(".original_module." in path for path in placement.paths)
        if len(placement.paths) > 1 and (copied or any(name.startswith(around) for name in adapters)):
            raise OptionError(
                f"The adapter of {placement.name} cannot be merged, as that weight is tied. Save it apart."
            )
    wrapped = tuple(
        path.removesuffix("base_layer") for path, _ in shards.model.named_modules() if path.endswith(".base_layer")
    )
    if other := [p.name for p in shards.placements if p.name.startswith(wrapped) and not _MERGEABLE.search(p.name)]:
        raise OptionError(
            f"{other[0]} is not plain LoRA, so it cannot be merged here. Save the adapter and merge it in PEFT."
        )
    return [p for p in shards.placements if ".lora_" not in p.name and ".original_module." not in p.name]


def _merged(shards: Shards, placement: Placement) -> Tensor | None:
    """A whole parameter on rank 0, with its LoRA added."""
    whole = shards.gather(placement)
    path, found, _ = placement.name.partition(".base_layer.weight")
    if not found:
        return whole
    layer = shards.model.get_submodule(path)
    for adapter in (name for name in layer.active_adapters if name not in layer.merged_adapters):
        factors = [p for p in shards.placements if p.name.startswith(f"{path}.lora_") and adapter in p.name.split(".")]
        down, up = [shards.gather(p) for p in sorted(factors, key=lambda p: p.name)] or (None, None)
        if whole is not None and down is not None and up is not None:
            delta = up.flatten(1) @ down.flatten(1) * layer.scaling[adapter]
            transposed = getattr(layer, "fan_in_fan_out", False) or "lora_embedding" in factors[0].name
            whole = whole + (delta.T if transposed else delta).reshape(whole.shape)
    return whole


def _write_model(
    module: PreTrainedModel | PeftModel,
    shards: Shards,
    kept: list[Placement],
    tensors: Iterator[Any],
    folder: Path,
    dtype: torch.dtype,
) -> None:
    model = shards.model
    buffers = shards.buffers()
    blanks = {stock_name(p.name): torch.empty(p.shape, dtype=dtype, device="meta") for p in kept}
    blanks |= {name: torch.empty_like(buffer, device="meta") for name, buffer in buffers.items()}
    values = itertools.chain(tensors, buffers.values())
    _stream_safetensors(folder / model_folder.SAFETENSORS, *as_saved(model, blanks, values))
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for each in (config, *(value for value in vars(config).values() if isinstance(value, PreTrainedConfig))):
        each.dtype = dtype
    config.save_pretrained(folder)
    if model.can_generate():
        _write_generation_config(model.generation_config, folder)


def _write_generation_config(config: GenerationConfig, folder: Path) -> None:
    try:
        config.save_pretrained(folder)
    except ValueError:
        # transformers loads settings that have no effect, such as a temperature without sampling, but saves none.
        config.validate()
        config.to_json_file(folder / model_folder.GENERATION)


def _write_adapter(
    module: PreTrainedModel | PeftModel,
    shards: Shards,
    kept: list[Placement],
    tensors: Iterator[Any],
    folder: Path,
    _: torch.dtype,
) -> None:
    prefix = next(path for path, child in module.named_modules() if child is shards.model)
    state = {f"{prefix}.{p.name}": tensor.cpu() for p, tensor in zip(kept, tensors, strict=True)}
    # The instance's own method refuses, as it would save one rank's share.
    type(module).save_pretrained(module, str(folder), state_dict=state, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)
    for weights in folder.rglob("*.safetensors"):  # That library makes a file that only its owner may read.
        shutil.copymode(weights.with_name(model_folder.ADAPTER_CONFIG), weights)


def _stream_safetensors(path: Path, blanks: Mapping[str, Tensor], tensors: Iterator[Tensor]) -> None:
    """Write the tensors as they come. The library's writer wants them all in memory at once."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, blank in blanks.items():
        start = end
        end += blank.numel() * blank.itemsize
        header[name] = {"dtype": _TYPES[blank.dtype], "shape": blank.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors:
            file.write(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        file.flush()
        os.fsync(file.fileno())


def _copy_processor(source: str, folder: Path) -> None:
    if not source:
        return
    try:  # By name, as transformers fetched the rest: not every mirror of the hub lists a model's files.
        found = [
            cached_file(source, name, _raise_exceptions_for_missing_entries=False)
            for name in model_folder.ALL_PROCESSOR_FILES
        ]
    except (OSError, ValueError) as error:
        logger.warning("The model is saved without a tokenizer: %s cannot be read (%s).", source, error)
        return
    for file in map(Path, filter(None, found)):
        shutil.copyfile(file, folder / file.name)


def _move_in(staging: Path, folder: Path) -> None:
    written = {file.name for file in staging.iterdir()}
    for name in written:
        (staging / name).replace(folder / name)
    if model_folder.SAFETENSORS in written:
        for file in (file for pattern in _STALE_FILES for file in folder.glob(pattern)):
            file.unlink()
        # transformers would put an adapter that lies beside a model on top of it.
        for file in [file for pattern in _ADAPTER_FILES for file in folder.glob(pattern)]:
            (folder / "adapter").mkdir(exist_ok=True)
            file.replace(folder / "adapter" / file.name)
