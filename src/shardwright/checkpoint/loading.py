"""Building a saved model without its weights, and then reading only this rank's share of them."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.utils import cached_file

from shardwright.checkpoint.shards import Shards, local
from shardwright.comm import random
from shardwright.errors import ModelError, OptionError
from shardwright.policy import ReplaceParameter
from shardwright.rewrite.editor import parameter_paths, set_by_path
from shardwright.rewrite.placement import Box, even_ranges
from shardwright.rewrite.rules import converted_parameter
from shardwright.rewrite.skeleton import build_skeleton, read_config

logger = logging.getLogger(__name__)

_PIECE = 2**22  # Elements read at once. The file is mapped anew for each, so its pages do not add up in memory.
_INDEX = re.compile(r"\.(\d+)(?=\.)")
_ADAPTER_PARTS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def stock_name(path: str) -> str:
    """The path that a parameter has without the adapters around its module."""
    return _ADAPTER_PARTS.sub("", path)


class _Files:
    """The tensors in a model's safetensors files."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, str] = {}
        with self._errors():
            paths = [cached_file(name, "model.safetensors", _raise_exceptions_for_missing_entries=False)]
            if paths[0] is None:
                index = json.loads(Path(cached_file(name, "model.safetensors.index.json")).read_bytes())
                paths = [cached_file(name, file) for file in sorted(set(index["weight_map"].values()))]
            for path in paths:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (it is not a mapping)
                        self.shapes[key], self._paths[key] = tuple(file.get_slice(key).get_shape()), path

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise ModelError(f"Cannot read safetensors weights from {self.name!r}: {error}") from error

    def read(self, key: str, box: Box, into: Tensor) -> None:
        """Copy a block of a tensor to its place in `into`."""
        if not box.size:
            with self._errors(), safe_open(self._paths[key], "pt") as file:
                into.copy_(file.get_tensor(key))
            return
        for rows in even_ranges(box.size[0], min(box.size[0], into[box.local].numel() // _PIECE + 1)):
            index = (slice(box.start[0] + rows.start, box.start[0] + rows.stop), *box.whole[1:])
            with self._errors(), safe_open(self._paths[key], "pt") as file:
                into[box.local][rows.start : rows.stop] = file.get_slice(key)[index]

    def whole(self, key: str, shape: Sequence[int]) -> Tensor:
        """The leading `shape` of a tensor, in fp32."""
        tensor, origin = torch.empty(shape), (0,) * len(shape)
        self.read(key, Box(origin, origin, tuple(shape)), tensor)
        return tensor

    def equal(self, one: str, other: str) -> bool:
        """Whether two tensors have the same values."""
        if self.shapes[one] != self.shapes[other]:
            return False
        with self._errors(), safe_open(self._paths[one], "pt") as a, safe_open(self._paths[other], "pt") as b:
            return torch.equal(a.get_tensor(one), b.get_tensor(other))


class Pretrained:
    """A saved model. `model` has its buffers, and its parameters on the meta device until `fill`."""

    def __init__(self, name: str | os.PathLike[str], config: Any, model_class: Any, lora: Any) -> None:
        self._name, self._config = os.fspath(name), read_config(name) if config is None else config
        self._model_class, self._lora = model_class, lora
        model = build_skeleton(self._config, model_class)
        model.name_or_path = model.config.name_or_path = self._name
        self._files = _Files(self._name)
        self._keys = self._match(model)
        self._initialise(model, [])
        for path, buffer in model.named_buffers():
            if path in self._keys and path in model.state_dict():
                buffer.copy_(self._files.whole(self._keys[path], buffer.shape))
        if model.can_generate():
            model.generation_config = self._generation_config() or model.generation_config
        self.model = self._adapt(model).eval()

    def _generation_config(self) -> Any:
        """The saved settings, or None. Older models keep them in config.json, which a model's config passes over."""
        read = transformers.GenerationConfig.from_pretrained
        if cached_file(self._name, "generation_config.json", _raise_exceptions_for_missing_entries=False):
            try:
                return read(self._name)
            except (OSError, TypeError) as error:
                raise ModelError(f"The generation_config.json of {self._name!r} is damaged: {error}") from error
        with contextlib.suppress(OSError):
            return read(self._name, config_file_name="config.json", _from_model_config=True)
        return None

    def _current_names(self, model: Any) -> dict[str, str]:
        """What this release of transformers calls each key in the files, such as an old `LayerNorm.gamma`."""
        names = {key: key for key in sorted(self._files.shapes)}
        for change in get_model_conversion_mapping(model):
            for key, name in names.items():
                names[key], matched = change.rename_source_key(name)
                if matched and not isinstance(change, WeightRenaming):
                    raise ModelError(
                        f"transformers rearranges {key} when it loads {self._name!r}, so it cannot be read in parts. "
                        "Load the model with transformers, and use parallelize."
                    )
        return names

    def _match(self, model: Any) -> dict[str, str]:
        """The key in the files of each path that has one. Unties what the files hold different values for."""
        prefix, keys = f"{model.base_model_prefix}.", {}
        paths = model.state_dict().keys()
        unused: list[str] = []
        for key, name in self._current_names(model).items():
            # The last is for a base model that goes under another prefix than the head it was saved with.
            spellings = (name, prefix + name, name.removeprefix(prefix), prefix + name.removeprefix("model."))
            for path in spellings:
                if path in paths:
                    keys[path] = key
                    break
            else:
                unused += spellings
        self._warn_of_unused_layers(model, unused)
        for parameter, tied in parameter_paths(model).items():
            found = [path for path in tied if path in keys]
            for path in found[1:]:
                if not self._files.equal(keys[found[0]], keys[path]):
                    set_by_path(model, path, nn.Parameter(torch.empty_like(parameter)))
            keys.update({path: keys[found[0]] for path in tied if found and path not in keys})
        for path, parameter in model.named_parameters():
            saved = self._files.shapes[keys[path]] if path in keys else parameter.shape
            module = model.get_submodule(path.rpartition(".")[0])
            table = isinstance(module, nn.Embedding) and len(parameter) != getattr(model.config, "vocab_size", None)
            # A config may ask for fewer positions than were saved.
            shortened = table and saved[1:] == parameter.shape[1:] and saved[0] > len(parameter)
            if saved != parameter.shape and not shortened:
                raise ModelError(
                    f"{path} has shape {list(saved)} in {self._name!r}, but {list(parameter.shape)} by the config."
                )
        missing = [path for path, _ in model.named_parameters() if path not in keys]
        if 2 * len(missing) > len(list(model.parameters())):
            raise ModelError(f"{self._name!r} is no {type(model).__name__}: it lacks most weights, {missing[0]} first.")
        if missing:
            logger.warning("%s lacks these weights, which start at random: %s", self._name, ", ".join(missing))
        return keys

    def _warn_of_unused_layers(self, model: nn.Module, unused: Sequence[str]) -> None:
        """Name the saved layers past the end of a stack. Other weights, such as an unused head, may be spare."""
        stacks = {path: len(module) for path, module in model.named_modules() if isinstance(module, nn.ModuleList)}
        numbered = {(path[: found.start()], int(found[1])) for path in unused for found in _INDEX.finditer(path)}
        past = sorted((stack, index) for stack, index in numbered if stack in stacks and index >= stacks[stack])
        if past:
            logger.warning(
                "%s has more layers than its config counts. These weights are not used: %s.",
                self._name,
                ", ".join(f"{stack}.{index}.*" for stack, index in past),
            )

    def _initialise(self, model: Any, paths: Sequence[str]) -> None:
        """Give values to the buffers and to the parameters at `paths`. The rest stays on the meta device."""
        for path, buffer in model.named_buffers(remove_duplicate=False):
            set_by_path(model, path, torch.zeros_like(buffer, device="cpu"))
        for path in paths:
            set_by_path(model, path, nn.Parameter(torch.zeros_like(model.get_parameter(path), device="cpu")))
        for module in model.modules():
            vars(module).pop("_is_hf_initialized", None)
        model.initialize_weights()

    def _adapt(self, model: Any) -> Any:
        if self._lora is None:
            return model
        try:
            import peft
        except ImportError as error:
            raise OptionError("lora needs the peft package: pip install peft") from error

        if not isinstance(self._lora, peft.LoraConfig):
            raise OptionError(f"lora must be a peft.LoraConfig, not {self._lora!r}.")
        copies = self._lora.use_dora or self._lora.trainable_token_indices or self._lora.layer_replication
        if copies or self._lora.init_lora_weights not in (True, "gaussian"):
            raise OptionError("This LoRA starts from the whole weights. Load the model, add it, and use parallelize.")
        try:
            with torch.random.fork_rng(devices=[]):
                return peft.get_peft_model(model, self._lora)
        except ValueError as error:
            raise OptionError(f"lora does not fit {type(model).__name__}: {error}") from error

    def _new_values(self, shards: Shards) -> dict[str, Tensor]:
        """Starting values for what the files lack, the same under every layout."""
        missing = [p.name for p in shards.placements if stock_name(p.name) not in self._keys]
        if not missing:
            return {}
        seed = random.mix(shards.mesh.world.share_object(torch.initial_seed()), "new weights")
        stock = build_skeleton(self._config, self._model_class)
        known = stock.state_dict().keys()
        with random.seeded(seed, torch.device("cpu")):
            self._initialise(stock, list(dict.fromkeys(stock_name(n) for n in missing if stock_name(n) in known)))
            values = {name: stock.get_parameter(stock_name(name)) for name in missing if stock_name(name) in known}
            self._adapt(stock)
            for path, module in stock.named_modules():
                if hasattr(module, "reset_lora_parameters"):
                    for name, parameter in list(module.named_parameters()):
                        if name.startswith("lora_"):
                            values[f"{path}.{name}"] = nn.Parameter(torch.zeros_like(parameter, device="cpu"))
                            set_by_path(module, name, values[f"{path}.{name}"])
                    module.reset_lora_parameters("default", self._lora.init_lora_weights)
        return values

    @torch.no_grad()
    def fill(self, shards: Shards, rules: Mapping[str, Sequence[ReplaceParameter]]) -> None:
        """Read this rank's parameters. Collective."""
        new = self._new_values(shards)
        for placement in shards.held:
            name, own = placement.name, local(shards.model.get_parameter(placement.name))
            whole = new.get(name)
            if name in rules:
                whole = self._files.whole(self._keys[stock_name(name)], placement.shape) if whole is None else whole
                whole = converted_parameter(nn.Parameter(whole), name, rules[name])
            for box in shards.boxes(placement):
                if whole is None:
                    self._files.read(self._keys[stock_name(name)], box, own)
                else:
                    own[box.local] = whole[box.whole]
