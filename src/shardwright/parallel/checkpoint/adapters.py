"""PEFT's adapters: which tensors their files hold, and merging LoRA into the weights."""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from shardwright.errors import ModelError, OptionError
from shardwright.parallel.checkpoint.conversions import StoredTensor
from shardwright.parallel.checkpoint.shards import Shards
from shardwright.parallel.checkpoint.weights import PretrainedWeights
from shardwright.parallel.rewrite.placement import Placement
from shardwright.store.model_folder import ADAPTER_CONFIG, ADAPTER_SAFETENSORS

_PREFIX = "base_model.model."  # Of every key in an adapter's file.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_COPY = re.compile(r"(.*)\.(?:original_module|modules_to_save\.([^.]+))\.")
# Within an adapted module: the module's own parameters, and LoRA's two factors.
_MERGEABLE = re.compile(r"\.(base_layer\.(weight|bias)|lora_[AB]\.[^.]+\.weight|lora_embedding_[AB]\.[^.]+)$")


def stock_name(path: str) -> str:
    """The path that a parameter has without the adapters around its module."""
    return _WRAPPERS.sub("", path)


def has_adapters(module: nn.Module) -> bool:
    """Whether `module` is a PEFT model, or a transformers model that has been given adapters."""
    # The config alone says nothing: PEFT 0.18 leaves it on a model whose adapters it has merged.
    layers = (each for each in module.modules() if hasattr(each, "adapter_layer_names"))
    return bool(getattr(module, "peft_config", None)) and next(layers, None) is not None


class Adapters:
    """The adapters of `module`, which is the sharded model or the PEFT model around it."""

    def __init__(self, module: Any, shards: Shards) -> None:
        self._module = module
        self._shards = shards
        self._is_wrapped = module is not shards.model
        self._root = "default" if self._is_wrapped else _active(module)
        blanks = {path: torch.empty(p.shape, device="meta") for p in shards.placements for path in p.paths}
        blanks |= {name: torch.empty_like(buffer, device="meta") for name, buffer in shards.buffers().items()}
        paths = {id(blank): path for path, blank in blanks.items()}
        # For each adapter, the model's path for each key of its file.
        self._paths = {
            name: {key: paths[id(blank)] for key, blank in self._pick(name, blanks).items() if id(blank) in paths}
            for name in module.peft_config
        }
        self._picked = {path for each in self._paths.values() for path in each.values()}

    def _pick(self, adapter: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What PEFT saves of `tensors` for one adapter, under the keys of its file."""
        from peft import get_peft_model_state_dict

        with self._shards.unguarded():
            picked = get_peft_model_state_dict(self._module, self._state(tensors), adapter, save_embedding_layers=False)
        return {key if self._is_wrapped else _PREFIX + key: tensor for key, tensor in picked.items()}

    def _state(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {_PREFIX + path if self._is_wrapped else path: tensor for path, tensor in tensors.items()}

    def _home(self, folder: Path, adapter: str) -> Path:
        return folder if adapter == self._root else folder / adapter

    def needed(self, others: Collection[str]) -> list[Placement]:
        """The parameters that `write` needs: the adapters', and those at the paths `others`."""
        return [p for p in self._shards.placements if any(path in self._picked or path in others for path in p.paths)]

    def write(self, folder: Path, tensors: Mapping[str, Tensor], changed: Collection[str]) -> None:
        """Write each adapter as PEFT does. Its file also gets the base model's tensors at the paths `changed`."""
        module = self._module
        picked = {id(tensors[path]) for path in self._picked}
        if self._is_wrapped:
            with self._shards.unguarded():  # The instance's own method refuses, as it would save one rank's share.
                type(module).save_pretrained(
                    module, str(folder), state_dict=self._state(tensors), save_embedding_layers=False
                )
            (folder / "README.md").unlink(missing_ok=True)
        for adapter, paths in self._paths.items():
            home = self._home(folder, adapter)
            if self._is_wrapped:
                saved = load_file(home / ADAPTER_SAFETENSORS)
            else:
                module.peft_config[adapter].save_pretrained(str(home))
                saved = self._pick(adapter, tensors)
            replaced = set(map(stock_name, paths.values()))
            # PEFT loads any key that is the name of a tensor of its model.
            for path in changed:
                if id(tensors[path]) not in picked and stock_name(path) not in replaced:
                    saved[_PREFIX + path] = tensors[path]
            saved = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in saved.items()}
            save_file(saved, home / ADAPTER_SAFETENSORS, {"format": "pt"})
            shutil.copymode(home / ADAPTER_CONFIG, home / ADAPTER_SAFETENSORS)  # It was for its owner's eyes alone.

    def sources(self, folder: Path) -> dict[str, StoredTensor]:
        """What the adapters' files in `folder` hold, by the model's paths."""
        found = {}
        for adapter, paths in self._paths.items():
            home = self._home(folder, adapter)
            if len(self._paths) == 1 and not home.is_dir():
                home = folder
            if (home / ADAPTER_CONFIG).exists():
                files = PretrainedWeights(str(home), ADAPTER_SAFETENSORS)
                for key, shape in files.shapes.items():
                    found[paths.get(key, key.removeprefix(_PREFIX))] = StoredTensor(files, [key], shape)
        if not found:
            raise ModelError(f"{folder} has none of the model's adapters: {', '.join(self._paths)}.")
        return found


def _active(model: Any) -> str:
    """transformers saves its active adapter at the top of the folder, whatever its name."""
    return model.active_adapters()[0] if getattr(model, "_hf_peft_config_loaded", False) else "default"


def stock_placements(shards: Shards) -> list[Placement]:
    """The parameters that the stock model has. The copy of a module that is in use takes its original's place."""
    model = shards.model
    adapters = [p.name for p in shards.placements if ".lora_" in p.name]
    for placement in shards.placements:
        around = tuple(path.partition(".base_layer.")[0] + ".lora_" for path in placement.paths)
        copied = any(".original_module." in path for path in placement.paths)
        if len(placement.paths) > 1 and (copied or any(name.startswith(around) for name in adapters)):
            raise OptionError(
                f"The adapter of {placement.name} cannot be merged, as that weight is tied. Save it apart."
            )
    wrapped = {path: layer for path, layer in model.named_modules() if "base_layer" in layer._modules}
    within = tuple(f"{path}." for path in wrapped)
    other = [p.name for p in shards.placements if p.name.startswith(within) and not _MERGEABLE.search(p.name)]
    other += [path for path, layer in wrapped.items() if getattr(layer, "lora_variant", None)]
    if other:
        raise OptionError(
            f"{other[0]} is not plain LoRA, so it cannot be merged here. Save the adapter and merge it in PEFT."
        )
    return [p for p in shards.placements if ".lora_" not in p.name and is_in_use(model, p.name)]


def is_in_use(model: nn.Module, path: str) -> bool:
    """Whether the tensor at `path` is in no copy of a module, or in the one that the model calls."""
    if not (copy := _COPY.match(path)):
        return True
    wrapper: Any = model.get_submodule(copy[1])
    active = [name for name in wrapper.active_adapters if name in wrapper.modules_to_save]
    return copy[2] == (active[0] if active and not wrapper.disable_adapters else None)


def merged(shards: Shards, placement: Placement, gather: Callable[[Placement], Any]) -> Tensor | None:
    """A whole parameter on rank 0, with its active LoRA added."""
    whole = gather(placement)
    path, found, _ = placement.name.partition(".base_layer.weight")
    layer: Any = shards.model.get_submodule(path) if found else None
    if layer is None or layer.disable_adapters:
        return whole
    for adapter in (name for name in layer.active_adapters if name not in layer.merged_adapters):
        own = re.compile(rf"{re.escape(path)}\.lora_\w+\.{re.escape(adapter)}(\.weight)?")
        factors = sorted((p for p in shards.placements if own.fullmatch(p.name)), key=lambda p: p.name)
        down, up = [gather(factor) for factor in factors] or (None, None)
        if whole is not None and down is not None and up is not None:
            delta = up.flatten(1).float() @ down.flatten(1).float() * layer.scaling[adapter]
            transposed = getattr(layer, "fan_in_fan_out", False) or "lora_embedding" in factors[0].name
            transposed |= bool(placement.packing and placement.packing.transposed)  # PEFT saw a Linear4bit there.
            whole = whole + (delta.T if transposed else delta).reshape(whole.shape)
    return whole
