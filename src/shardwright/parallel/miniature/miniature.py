"""A small model of the same build as a user's, with random weights, and inputs that it runs on."""

from __future__ import annotations

import contextlib
import copy
import itertools
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import nn

from shardwright.errors import ModelError
from shardwright.parallel.comm import random
from shardwright.parallel.layers.batch_norm import BATCH_NORMS
from shardwright.parallel.layers.user_code import package_of
from shardwright.parallel.layout import Layout, stage_count
from shardwright.parallel.miniature.dummy_inputs import DoesNotRun, dummy_inputs, first_output, run, take
from shardwright.parallel.miniature.edits import is_users_attention
from shardwright.parallel.miniature.shrink import Needs, configs_in, shrunken_configs
from shardwright.parallel.rewrite.editor import parameter_paths, set_by_path
from shardwright.parallel.rewrite.skeleton import copy_of, skeleton_of
from shardwright.parallel.rewrite.structure import ancestors, moved, without_numbers
from shardwright.parallel.trees import Batch, leaves_behind, tensors_in

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

ROWS = 5
_SMALL = 3_000_000  # A model with no more parameters is copied as it is.
_LARGEST = 80_000_000  # The most parameters in a copy.
_MOST_ACTIVATIONS = 100_000_000
_CHANCE = re.compile(r"drop|jitter|noise|vae_std")


@dataclass(frozen=True)
class Miniature:
    """The model, which draws nothing at random, and batches of `ROWS` rows without labels.

    Attributes:
        former: The path that each layer has in the user's model, if the copy has only some of them.
    """

    model: PreTrainedModel
    inputs: list[Batch]
    former: Mapping[str, str] = field(default_factory=dict)

    def copy(self, seed: int = 0) -> PreTrainedModel:
        """The model again, for a use that changes it. Each `seed` gives other weights."""
        model = copy_of(self.model)
        return _randomise(model, seed) if seed else model


@contextlib.contextmanager
def undisturbed(device: torch.device | None = None) -> Iterator[None]:
    """Enclose work on a miniature: it is the same on every rank, quiet, and leaves the caller's random state alone."""
    verbosity = transformers.logging.get_verbosity()
    with contextlib.ExitStack() as stack:
        stack.callback(transformers.logging.set_verbosity, verbosity)
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        for context in (warnings.catch_warnings(), torch.inference_mode(False), torch.enable_grad()):
            stack.enter_context(context)
        stack.enter_context(random.seeded(0, device or torch.device("cpu")))
        stack.enter_context(torch.autocast(device.type if device else "cpu", enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        warnings.simplefilter("ignore")
        transformers.logging.set_verbosity_error()
        torch.set_default_dtype(torch.float32)
        yield


def needs_of(layout: Layout) -> Needs:
    """What a miniature must keep for `layout` to fit it."""
    least = Needs()
    experts = max(least.experts, 1 << (layout.ep * layout.tp - 1).bit_length())
    return Needs(max(least.layers, stage_count(layout)), experts, max(least.units, 4 * layout.tp))


def without_adapters(model: PreTrainedModel) -> PreTrainedModel:
    """A skeleton of `model`, with each module that PEFT has wrapped back in its place."""
    skeleton = skeleton_of(model)
    for path, module in reversed(list(skeleton.named_modules(remove_duplicate=False))):
        inner = [child for name, child in module.named_children() if name in ("base_layer", "original_module")]
        if inner and "forward" not in vars(module) and package_of(type(module).forward) == "peft":
            set_by_path(skeleton, path, inner[0])
    return skeleton


def make_miniature(model: PreTrainedModel, needs: Needs, stock: PreTrainedModel | None = None) -> Miniature:
    """The first candidate that is built like `model` and trains. Raises `ModelError` if there is none.

    A model that is not small is built anew, like `stock` if that is given, and so without its user's edits.
    """
    skeleton = without_adapters(model)
    stock = skeleton if stock is None else stock
    reasons = []
    with undisturbed():
        small = sum(parameter.numel() for parameter in skeleton.parameters()) <= _SMALL
        for config in itertools.chain([None] if small else [], shrunken_configs(stock, needs)):
            try:
                if config is None and not any(buffer.is_meta for buffer in model.buffers()):
                    return _tried(_copied(model, skeleton, {}), model)
                return _tried(_built(stock, config or copy.deepcopy(stock.config)), model)
            except Exception as error:
                reasons.append(_reason(error))
    raise ModelError(f"No shrunken copy of {type(model).__name__} could be built and run ({reasons[0]}).")


def filled_in(model: PreTrainedModel, skeleton: PreTrainedModel, former: Mapping[str, str]) -> Miniature:
    """`skeleton`, which is cut from `model`'s, with values. `former` has the paths that its layers had there."""
    with undisturbed():
        try:
            return replace(_tried(_copied(model, skeleton, former), model), former=former)
        except Exception as error:
            raise ModelError(f"A copy of its own modules could not be run ({_reason(error)}).") from None


def _reason(error: Exception) -> str:
    text = f"{error}" if isinstance(error, DoesNotRun) else f"{type(error).__name__}: {error}"
    return text.strip().partition("\n")[0].rstrip(".")


def remove_randomness(model: PreTrainedModel) -> PreTrainedModel:
    """Turn dropout, LayerDrop, SpecAugment and jitter off: no two layouts draw the same numbers."""
    for module in model.modules():
        if "Dropout" in type(module).__name__ and hasattr(module, "p"):
            module.p = 0.0
        _zero_chances(vars(module))
        if isinstance(config := vars(module).get("config"), transformers.PreTrainedConfig):
            without_randomness(config)
    return model


def without_randomness(config: PreTrainedConfig) -> PreTrainedConfig:
    """Turn dropout, LayerDrop, SpecAugment and jitter off in a config."""
    for each in configs_in(config):
        _zero_chances(vars(each))
        if "apply_spec_augment" in vars(each):
            each.apply_spec_augment = False
    return config


def _zero_chances(fields: dict[str, Any]) -> None:
    fields.update({name: 0.0 for name, value in fields.items() if type(value) is float and _CHANCE.search(name)})


def _copied(model: PreTrainedModel, skeleton: PreTrainedModel, former: Mapping[str, str]) -> PreTrainedModel:
    """A copy with whatever its user has changed in the model. Its parameters have no values yet."""
    buffers = {name.replace(".base_layer", ""): each for name, each in model.named_buffers(remove_duplicate=False)}
    small = copy_of(skeleton)
    for parameter, paths in parameter_paths(small).items():
        real = nn.Parameter(torch.empty(parameter.shape))
        for path in paths:
            set_by_path(small, path, real)
    unknown = set()
    for path, blank in list(small.named_buffers(remove_duplicate=False)):
        buffer = buffers.get(moved(path, former), blank)
        if buffer.is_meta or buffer.shape != blank.shape:
            buffer = torch.ones_like(blank, device="cpu")
            unknown.add(ancestors(path)[0])
        set_by_path(small, path, buffer.detach().to("cpu", copy=True))
    for path in unknown:
        above = (small.get_submodule(each) for each in (path, *ancestors(path)))
        home = next(each for each in above if isinstance(each, transformers.PreTrainedModel))
        with torch.no_grad():
            home._init_weights(small.get_submodule(path))
    for module in small.modules():
        kept = vars(module).items()
        vars(module).update({name: each.cpu() for name, each in kept if torch.is_tensor(each) and not each.is_meta})
    for config in configs_in(small.config):
        _use_plain_attention(config)
    return small.float()


def _use_plain_attention(config: PreTrainedConfig) -> None:
    name = config._attn_implementation
    if name not in (None, "eager", "sdpa") and not is_users_attention(name):  # The others need a GPU, or 16 bits.
        config._attn_implementation = "eager"


def _built(skeleton: PreTrainedModel, config: PreTrainedConfig) -> PreTrainedModel:
    for each in configs_in(config):
        each.dtype = torch.float32
        _use_plain_attention(each)
    with torch.device("meta"):
        trial = type(skeleton)(copy.deepcopy(config))
    if (count := sum(parameter.numel() for parameter in trial.parameters())) > _LARGEST:
        raise DoesNotRun(f"it still has {count:,} parameters")
    theirs = _layer_parts(skeleton)
    ours = _layer_parts(trial)
    kinds = [{(without_numbers(path), kind) for path, kind in parts} for parts in (theirs, ours)]
    if other := (ours - theirs) | (kinds[0] - kinds[1]):
        raise DoesNotRun(f"{min(other)[0]} has been changed since it was built")
    return type(skeleton)(config).float()


def _layer_parts(model: nn.Module) -> set[tuple[str, str]]:
    """The path and class of each module with parameters of its own that is in a list."""
    modules = dict(model.named_modules(remove_duplicate=False))
    return {
        (path, type(module).__name__)
        for path, module in modules.items()
        if next(module.parameters(recurse=False), None) is not None
        and any(isinstance(modules[above], nn.ModuleList) for above in ancestors(path))
    }


@torch.no_grad()
def _randomise(model: PreTrainedModel, seed: int) -> PreTrainedModel:
    """Weights so small that rounding errors do not grow. None is zero: a zero bias hides one that is added twice."""
    generator = torch.Generator().manual_seed(seed)
    for path, parameter in model.requires_grad_(True).named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        owner = model.get_submodule(ancestors(path)[0])
        if sum(size > 1 for size in parameter.shape) < 2:
            parameter.copy_(0.1 * noise + (0 if "bias" in path else 0.8))
        else:
            inputs = parameter[0].numel() if parameter.ndim != 3 or "Conv" in type(owner).__name__ else len(noise[0, 0])
            parameter.copy_(noise * (2 * inputs) ** -0.5)
    # Each batch norm that centres a ReLU's input multiplies the errors, until even the stock gradients are 10% off.
    for norm in (module for module in model.modules() if isinstance(module, BATCH_NORMS)):
        norm.eps = 0.1
        if norm.bias is not None:
            norm.bias.add_(1)
    # A linear attention's first outputs are near zero, and the norm after them would magnify their rounding.
    for norm in (module for module in model.modules() if "NormGated" in type(module).__name__):
        vars(norm).update({name: 1e-3 for name in ("variance_epsilon", "eps") if name in vars(norm)})
    return model


def _limit_activations(model: nn.Module) -> None:
    """Some models pad any input to a great length."""
    made = [0]

    def count(module: nn.Module, args: object, output: object) -> None:
        made[0] += sum(tensor.numel() for tensor in tensors_in(output))
        if made[0] > _MOST_ACTIVATIONS:
            raise DoesNotRun("it needs too much memory")

    model.register_forward_pre_hook(lambda *_: made.__setitem__(0, 0))
    for module in (module for module in model.modules() if next(module.children(), None) is None):
        module.register_forward_hook(count)


def _refuse_the_original(originals: set[nn.Module], module: nn.Module, args: object) -> None:
    if module in originals:
        raise DoesNotRun(f"a function on it holds a {type(module).__name__} in a way that cannot be copied")


def _tried(model: PreTrainedModel, original: nn.Module) -> Miniature:
    model = remove_randomness(_randomise(model, 0)).train()
    for module in model.modules():
        if vars(module).get("gradient_checkpointing"):
            module.gradient_checkpointing = False
        # So that dropping tokens, which may couple rows, shows in a small batch.
        if vars(module).get("expert_capacity"):
            module.expert_capacity = 1
    for config in configs_in(model.config):
        if vars(config).get("pad_token_id", 0) is None:  # Sequence classifiers refuse a batch without one.
            config.pad_token_id = 0
        if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
            config.decoder_start_token_id = 0
        for name in ("image_token_id", "image_token_index"):
            if vars(config).get(name, 0) is None:
                vars(config)[name] = 3
        vars(config).update(return_dict=True)
    used = copy_of(model)  # Running leaves traces in some models.
    _limit_activations(used)
    with nn.modules.module.register_module_forward_pre_hook(partial(_refuse_the_original, set(original.modules()))):
        inputs = dummy_inputs(used, ROWS)
        once, again = (first_output(run(used, take(inputs[-1], 0, 2))) for _ in range(2))
    # Some models ask for the gradient of an input, which is another tensor in each run.
    if set(leaves_behind(once, set(used.parameters()))) & set(leaves_behind(again, set())):
        raise DoesNotRun("it holds a tensor that trains, and does not read it from the model")
    once.sum().backward()
    return Miniature(model.train(torch.equal(once, again)), inputs)
