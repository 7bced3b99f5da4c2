"""Building a saved model without its weights, and then reading only this rank's share of them."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor, nn
from transformers.utils import cached_file

from shardwright.common.adapting import ready_for_peft
from shardwright.errors import ModelError, OptionError
from shardwright.parallel.checkpoint.adapters import Adapters, has_adapters, stock_name
from shardwright.parallel.checkpoint.conversions import StoredTensor, sources_of
from shardwright.parallel.checkpoint.shards import Shards, local
from shardwright.parallel.checkpoint.weights import PretrainedWeights
from shardwright.parallel.comm import random
from shardwright.parallel.policy import ReplaceParameter
from shardwright.parallel.rewrite.editor import parameter_paths, set_by_path
from shardwright.parallel.rewrite.quantised import refuse_quantised
from shardwright.parallel.rewrite.rules import converted_parameter
from shardwright.parallel.rewrite.skeleton import build_skeleton, read_config
from shardwright.store.checkpoint_format import Box
from shardwright.store.model_folder import ADAPTER_CONFIG, CONFIG, GENERATION, read_json

if TYPE_CHECKING:
    from peft import LoraConfig, PeftModel
    from transformers import PreTrainedConfig, PreTrainedModel

logger = logging.getLogger(__name__)
spare_weights = logger.getChild("spare")  # For a caller that swaps the head on purpose to silence.

_SPARE = "_keys_to_ignore_on_load_unexpected"
_OPTIONAL = "_keys_to_ignore_on_load_missing"
_INDEX = re.compile(r"\.(\d+)(?=\.)")


class Pretrained:
    """A saved model. `model` has its buffers, and its parameters on the meta device until `fill`.

    Those have the types that they were saved in. `new` has the paths of the ones that the files lack.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        config: PreTrainedConfig | None,
        model_class: type[PreTrainedModel] | None,
        lora: LoraConfig | None,
    ) -> None:
        self._name = os.fspath(name)
        if Path(self._name, ADAPTER_CONFIG).exists():  # transformers would apply it.
            raise ModelError(
                f"{self._name!r} holds an adapter, which would be left out. Load it with PEFT and use parallelize, or "
                "give the model with the adapter merged into it."
            )
        self._config = read_config(name) if config is None else config
        self._model_class = model_class
        self._lora = lora
        saved = (self._config.architectures or ["AutoModel"])[0]
        if model_class is None and not hasattr(transformers, saved):
            raise ModelError(
                f"{self._name!r} was saved by {saved}, which transformers does not have. Give model_class: the class "
                "itself, or one such as transformers.AutoModelForCausalLM."
            )
        model = build_skeleton(self._config, model_class)
        refuse_quantised(model)
        model.name_or_path = model.config.name_or_path = self._name
        self._sources = self._match(model)
        self._initialise(model, [])
        for path, buffer in model.named_buffers():
            if path in self._sources:
                buffer.copy_(self._sources[path].whole(buffer.shape, buffer.dtype))
        if model.can_generate():
            model.generation_config = self._generation_config() or model.generation_config
        self.model = self._adapt(model).eval()
        self.new = [path for path, _ in model.named_parameters() if stock_name(path) not in self._sources]
        self._give_types(model)

    def _give_types(self, model: PreTrainedModel) -> None:
        """A new head gets the type of most saved weights. LoRA's factors stay in fp32, as in PEFT."""
        paths = parameter_paths(model)
        sources = {p: self._sources[name] for p, own in paths.items() if (name := stock_name(own[0])) in self._sources}
        types = {parameter: source.dtype for parameter, source in sources.items()}
        sizes = Counter[torch.dtype]()
        for parameter, dtype in types.items():
            sizes[dtype] += parameter.numel()
        for parameter, own in paths.items():
            dtype = types.get(parameter, torch.float32 if ".lora_" in own[0] else sizes.most_common(1)[0][0])
            if dtype in (torch.bfloat16, torch.float16):
                parameter.data = parameter.data.to(dtype)

    def _generation_config(self) -> transformers.GenerationConfig | None:
        """The saved settings, or None. Older models keep them in config.json, which a model's config passes over."""
        read = transformers.GenerationConfig.from_pretrained
        if cached_file(self._name, GENERATION, _raise_exceptions_for_missing_entries=False):
            try:
                return read(self._name)
            except (OSError, TypeError) as error:
                raise ModelError(f"The generation_config.json of {self._name!r} is damaged: {error}") from error
        with contextlib.suppress(OSError):
            return read(self._name, config_file_name=CONFIG, _from_model_config=True)
        return None

    def _match(self, model: PreTrainedModel) -> dict[str, StoredTensor]:
        """What the files have for each path. Unties what they hold different values for."""
        prefix = f"{model.base_model_prefix}."
        found = dict[str, StoredTensor]()
        paths = model.state_dict().keys()
        unused: dict[str, Sequence[str]] = {}
        for name, source in sources_of(model, PretrainedWeights(self._name)).items():
            # The last is for a base model that goes under another prefix than the head it was saved with.
            spellings = (name, prefix + name, name.removeprefix(prefix), prefix + name.removeprefix("model."))
            if (path := next((path for path in spellings if path in paths), None)) is None:
                unused[name] = spellings
            else:
                found[path] = source
        self._warn_of_unused(model, unused)
        for parameter, tied in parameter_paths(model).items():
            saved = [path for path in tied if path in found]
            for path in saved[1:]:
                if not torch.equal(*(found[each].whole(found[each].shape) for each in (saved[0], path))):
                    set_by_path(model, path, nn.Parameter(torch.empty_like(parameter)))
            found.update({path: found[saved[0]] for path in tied if saved and path not in found})
        for path, parameter in model.named_parameters():
            shape = found[path].shape if path in found else parameter.shape
            module = model.get_submodule(path.rpartition(".")[0])
            table = isinstance(module, nn.Embedding) and len(parameter) != getattr(model.config, "vocab_size", None)
            # A config may ask for fewer positions than were saved.
            shortened = table and shape[1:] == parameter.shape[1:] and shape[0] > len(parameter)
            if shape != parameter.shape and not shortened and not self._gains_tokens(shape, parameter.shape):
                raise ModelError(
                    f"{path} has shape {list(shape)} in {self._name!r}, but {list(parameter.shape)} by the config."
                )
        missing = [path for path, _ in model.named_parameters() if path not in found]
        if 2 * len(missing) > len(list(model.parameters())):
            raise ModelError(f"{self._name!r} is no {type(model).__name__}: it lacks most weights, {missing[0]} first.")
        if lost := [path for path in missing if not self._may_be_new(model, path)]:
            more = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
            raise ModelError(
                f"{self._name!r} lacks weights of {type(model).__name__}: {lost[0]}{more}. Copy or download it again. "
                "To start them at random, load the model with transformers, and use parallelize."
            )
        if missing:
            logger.warning("%s lacks these weights, which start at random: %s", self._name, ", ".join(missing))
        return found

    @cached_property
    def _saved_config(self) -> dict[str, Any]:
        """The files' own config. One that the caller gave may name a new class, or more tokens."""
        file = cached_file(self._name, CONFIG, _raise_exceptions_for_missing_entries=False)
        return read_json(Path(file)) if file else {}

    def _gains_tokens(self, saved: Sequence[int], wanted: Sequence[int]) -> bool:
        """Whether a tensor has a row for each token, and the caller's config has more of those."""
        if not wanted or len(saved) != len(wanted) or saved[1:] != wanted[1:] or saved[0] >= wanted[0]:
            return False
        return (saved[0], wanted[0]) == (self._saved_config.get("vocab_size"), getattr(self._config, "vocab_size", 0))

    def _may_be_new(self, model: PreTrainedModel, path: str) -> bool:
        """Whether a parameter is one that its class does not save, or is in a head that was not the saved one."""
        if any(re.search(pattern, path) for pattern in getattr(model, _OPTIONAL, None) or ()):
            return True
        if path.endswith("masked_spec_embed"):  # Only SpecAugment reads it, and wav2vec2's releases leave it out.
            return True
        if type(model).__name__ in (self._saved_config.get("architectures") or ()):
            return False
        bodies = {name for name, child in model.named_children() if isinstance(child, transformers.PreTrainedModel)}
        if model.base_model is not model:
            bodies.add(model.base_model_prefix)
        # A base model's pooler is a head too: the classes that do not use it save none.
        return "pooler" in path.split(".") or (bool(bodies) and path.partition(".")[0] not in bodies)

    def _warn_of_unused(self, model: PreTrainedModel, unused: Mapping[str, Sequence[str]]) -> None:
        """Name the saved layers past the end of a stack, and then any other weights that are left over."""
        stacks = {path: len(module) for path, module in model.named_modules() if isinstance(module, nn.ModuleList)}
        buffers = {path.rpartition(".")[2] for path, _ in model.named_buffers()}
        spare = [each for module in model.modules() for each in getattr(module, _SPARE, None) or ()]
        past = set()
        others = []
        for name, spellings in unused.items():
            if name.rpartition(".")[2] in buffers or any(re.search(pattern, name) for pattern in spare):
                continue
            numbered = {(path[: at.start()], int(at[1])) for path in spellings for at in _INDEX.finditer(path)}
            beyond = {(stack, index) for stack, index in numbered if stack in stacks and index >= stacks[stack]}
            past |= beyond
            if not beyond:
                others.append(_INDEX.sub(".*", name))
        if past:
            logger.warning(
                "%s has more layers than its config counts. These weights are not used: %s.",
                self._name,
                ", ".join(f"{stack}.{index}.*" for stack, index in sorted(past)),
            )
        if others:
            names = ", ".join(dict.fromkeys(others))
            spare_weights.warning("%s has weights that %s does not use: %s.", self._name, type(model).__name__, names)

    def _initialise(self, model: PreTrainedModel, paths: Sequence[str]) -> None:
        """Give values to the buffers and to the parameters at `paths`. The rest stays on the meta device."""
        for path, buffer in model.named_buffers(remove_duplicate=False):
            set_by_path(model, path, torch.zeros_like(buffer, device="cpu"))
        for path in paths:
            set_by_path(model, path, nn.Parameter(torch.zeros_like(model.get_parameter(path), device="cpu")))
        for module in model.modules():
            vars(module).pop("_is_hf_initialized", None)
        model.initialize_weights()

    def _adapt(self, model: PreTrainedModel) -> PreTrainedModel | PeftModel:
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
            with torch.random.fork_rng(devices=[]), ready_for_peft(model):
                return peft.get_peft_model(model, self._lora)
        except ValueError as error:
            raise OptionError(f"lora does not fit {type(model).__name__}: {error}") from error

    def _new_values(self, shards: Shards) -> dict[str, Tensor]:
        """Starting values for what the files lack, the same under every layout."""
        missing = [p.name for p in shards.placements if stock_name(p.name) not in self._sources]
        if not missing:
            return {}
        seed = random.mix(shards.mesh.world.broadcast_object(torch.initial_seed()), "new weights")
        stock = build_skeleton(self._config, self._model_class)
        known = stock.state_dict().keys()
        with random.seeded(seed, torch.device("cpu")):
            self._initialise(stock, list(dict.fromkeys(stock_name(n) for n in missing if stock_name(n) in known)))
            values = {name: stock.get_parameter(stock_name(name)) for name in missing if stock_name(name) in known}
            self._adapt(stock)
            for path, module in stock.named_modules():
                if self._lora is not None and hasattr(module, "reset_lora_parameters"):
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
            name = placement.name
            own = local(shards.model.get_parameter(placement.name))
            whole = new.get(name)
            source = self._sources.get(stock_name(name))
            shape = placement.unpacked.shape
            if source and self._gains_tokens(source.shape, shape):
                # A new token starts as the mean of the others, so it is never the likeliest.
                rows = source.whole(source.shape)
                whole = torch.cat([rows, rows.mean(0).expand(shape[0] - len(rows), *rows.shape[1:])])
            if name in rules:
                whole = self._sources[stock_name(name)].whole(shape) if whole is None else whole
                whole = converted_parameter(nn.Parameter(whole), name, rules[name])
            for box in shards.boxes(placement):
                if placement.packing:
                    placement.packing.pack(partial(_read_block, source if whole is None else whole), box, own)
                elif whole is None:
                    self._sources[stock_name(name)].read(box, own)
                else:
                    own[box.local] = whole[box.whole]


def _read_block(source: Any, box: Box) -> Tensor:
    if isinstance(source, Tensor):
        return source[box.whole]
    block = torch.empty(box.size)
    source.read(box, block)
    return block


def not_finite(shards: Shards) -> list[str]:
    """The parameters in which this rank holds NaN or infinity. Weights in 4 bits have that in their scales."""
    held = zip(shards.held, map(local, shards.parameters()), strict=True)
    return [each.name for each, own in held if not (own[..., -1] if each.packing else own).isfinite().all()]


@torch.no_grad()
def read_into(shards: Shards, module: PreTrainedModel | PeftModel, folder: str) -> None:
    """Replace the values of a sharded model by those that `save_pretrained` wrote, or a PEFT model's adapter's."""
    model = shards.model
    with shards.together(f"read the model in {folder}"):
        if has_adapters(module):
            sources = Adapters(module, shards).sources(Path(folder))
        else:
            sources = sources_of(model, PretrainedWeights(folder))
        reads = []
        for placement in shards.held:
            parameter = model.get_parameter(placement.name)
            names = placement.paths
            source = next((sources[name] for name in names if name in sources), None)
            if placement.packing or (source is None and not parameter.requires_grad):
                continue
            if source is None or source.shape != placement.shape:
                raise ModelError(f"{folder} is of another model: it has no {names[0]} of {list(placement.shape)}.")
            reads += [(source, box, local(parameter)) for box in shards.boxes(placement)]
        for source, box, into in reads:
            source.read(box, into)
        for name, buffer in shards.buffers().items():
            if name in sources:
                buffer.copy_(sources[name].whole(buffer.shape, buffer.dtype))
