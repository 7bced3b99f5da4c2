"""Models without weights, to plan on and to learn shapes from."""

from __future__ import annotations

import copy
import logging
import os
from collections import OrderedDict
from functools import partial
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import nn

from shardwright.errors import ModelError
from shardwright.parallel.layers.user_code import BACKWARD_HOOKS, FORWARD_HOOKS, is_users, is_users_hook, rebound
from shardwright.parallel.rewrite.editor import Editor

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedConfig, PreTrainedModel

logger = logging.getLogger(__name__)


def skeleton_of(model: nn.Module) -> PreTrainedModel:
    """A copy of `model` on the meta device, with its ties and its own config, and without the user's hooks."""
    memo: dict[int, object] = {id(buffer): torch.empty_like(buffer, device="meta") for buffer in model.buffers()}
    for parameter in model.parameters():
        memo[id(parameter)] = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
    kept = (value for module in model.modules() for value in vars(module).values())  # Such as a recurrent state.
    memo |= {id(each): torch.empty_like(each, device="meta") for each in kept if torch.is_tensor(each) and each.grad_fn}
    for module in model.modules():
        for hooks in filter(None, (vars(module)[kind] for kind in FORWARD_HOOKS + BACKWARD_HOOKS)):
            known = OrderedDict((key, hook) for key, hook in hooks.items() if not is_users_hook(hook))
            memo[id(hooks)] = copy.deepcopy(known)
    skeleton = copy_of(model, memo)
    without_hub_kernels(skeleton, Editor())
    return skeleton


def copy_of(model: nn.Module, memo: dict[int, Any] | None = None) -> PreTrainedModel:
    """A deep copy, in which the functions that a user has put on modules act on the copy."""
    memo = {} if memo is None else memo
    new = copy.deepcopy(model, memo)
    for module in model.modules():
        for name, value in vars(module).items():
            members = vars(memo[id(module)])
            if is_compiled_method(module, name, value):
                members[name] = MethodType(getattr(type(module), name), memo[id(module)])
                if isinstance(module, transformers.PreTrainedModel):  # No pass changes its class, so this is no edit.
                    del members[name]
            elif isinstance(value, FunctionType | MethodType | partial) and is_users(value):
                members[name] = rebound(value, memo)
    return new


def is_compiled_method(module: nn.Module, name: str, value: object) -> bool:
    """Whether `value` is `torch.compile` of the module's own method of that name."""
    if not (isinstance(value, FunctionType) and value.__globals__.get("__name__", "").startswith("torch._dynamo.")):
        return False
    method = getattr(type(module), name, None)
    return callable(method) and vars(value).get("__wrapped__") == MethodType(method, module)


def without_hub_kernels(model: nn.Module, editor: Editor) -> None:
    """Keep transformers from choosing kernels at each change of mode: that replaces `forward`, with our wrappers."""
    for module in model.modules():
        if vars(module).get("_use_kernels"):
            editor.set(module, "_use_kernels", False)
        for each in (module, *vars(module).get("_kernel_funcs", {}).values()):
            if "_kernel_repo" in vars(each):  # One that was chosen for inference has no backward pass.
                for name in {"forward", "_kernel_repo"} & vars(each).keys():
                    editor.unset(each, name)


def build_skeleton(config: PreTrainedConfig, model_class: type[PreTrainedModel] | None = None) -> PreTrainedModel:
    """The model that `config` describes, in fp32 on the meta device. By default it has the class that was saved.

    Every parameter trains, even a table that its class builds frozen, as when transformers loads a saved model.
    """
    config = copy.deepcopy(config)  # Some classes edit the config that they are given.
    config.dtype = torch.float32
    if model_class is None:
        saved = (config.architectures or ["AutoModel"])[0]
        model_class = getattr(transformers, saved, transformers.AutoModel)
        if not hasattr(transformers, saved):
            logger.warning("transformers has no %s, so this is the base model. Give model_class for a head.", saved)
    elif not _is_model_class(model_class):
        raise ModelError(f"model_class must be a class, such as transformers.AutoModel, not {model_class!r}.")
    try:
        with torch.device("meta"):
            # The Auto classes are factories.
            model = model_class(config) if issubclass(model_class, nn.Module) else model_class.from_config(config)
    except (ValueError, TypeError, AttributeError) as error:
        raise ModelError(f"{model_class.__name__} cannot be built from a {type(config).__name__}: {error}") from error
    core_of(model).tie_weights()  # transformers 5.0 ties nothing on the meta device.
    return model.requires_grad_(True)


def class_named(name: str | None) -> type[PreTrainedModel] | None:
    """The model class, or Auto class, that transformers has under `name`."""
    found = getattr(transformers, name, None) if name else None
    if name and not _is_model_class(found):
        raise ModelError(f"transformers has no model class {name!r}. Give one such as BertForTokenClassification.")
    return found


def _is_model_class(kind: object) -> bool:
    return isinstance(kind, type) and (issubclass(kind, nn.Module) or hasattr(kind, "from_config"))


def read_config(name: str | os.PathLike[str]) -> PreTrainedConfig:
    """The config of a model on the hub, or in a folder."""
    try:
        return transformers.AutoConfig.from_pretrained(os.fspath(name), trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ModelError(
            f"Cannot read the model {os.fspath(name)!r}: {str(error).splitlines()[0]} Give a folder with a "
            "config.json, or a hub name such as openai/whisper-tiny."
        ) from error


def core_of(model: PreTrainedModel | PeftModel) -> PreTrainedModel:
    """The module that is rewritten: `model`, or the one inside a PEFT model."""
    if isinstance(model, transformers.PreTrainedModel):
        return model
    if hasattr(model, "peft_config") and hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise ModelError(f"{type(model).__name__} learns prompts, which is not supported. LoRA is.")
        return model.get_base_model()
    if not isinstance(model, nn.Module):
        raise ModelError(f"{type(model).__name__} is not a transformers model, nor any other torch module.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or "_orig_mod" in model._modules:
        raise ModelError(f"{type(model).__name__} is one of torch's wrappers. Pass the model that is inside it.")
    return model


def body_of(model: nn.Module) -> nn.Module:
    """A transformers model's base model, or any other module itself."""
    return model.base_model if isinstance(model, transformers.PreTrainedModel) else model
