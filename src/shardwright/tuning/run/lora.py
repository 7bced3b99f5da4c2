"""A run's LoRA: new adapters as its settings ask, or the adapter that it starts from."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from shardwright.common.options import flag
from shardwright.errors import ModelError, OptionError
from shardwright.parallel.autolayout.adapters import adaptable, targeted
from shardwright.parallel.rewrite.skeleton import build_skeleton
from shardwright.store.model_folder import LORA_SCALE
from shardwright.tuning.settings import Settings
from shardwright.tuning.tasks.adapters import Start, require_peft
from shardwright.tuning.tasks.task import Dataset

if TYPE_CHECKING:
    from peft import LoraConfig

_MERGED = "Give the model with the adapter merged into it."
# These only draw the factors. Others, such as PiSSA, change the base model too.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")


def with_lora_of(start: Start, settings: Settings) -> Settings:
    """The settings, with the rank and the alpha of an adapter that the run goes on training."""
    if not start.is_adapter:
        if not settings.lora:
            reason = "is for adapters. Add --lora with their rank, such as --lora 8."
            settings.refuse("lora_alpha lora_dropout lora_targets", reason)
        return settings
    saved = _saved(start)
    own = {"lora": saved.r, "lora_alpha": saved.lora_alpha, "lora_targets": ()}
    for name, value in own.items():
        if getattr(settings, name) and getattr(settings, name) != value:
            raise OptionError(
                f"{settings.model} is an adapter of rank {saved.r} and alpha {saved.lora_alpha:g}, which goes on "
                f"training as it is. Leave out {flag(name)} or, for a new adapter, give the merged model."
            )
    return dataclasses.replace(settings, **own)


def _saved(start: Start) -> LoraConfig:
    require_peft(start.source)
    import peft

    try:
        saved = peft.PeftConfig.from_pretrained(start.source)
    except (ValueError, TypeError, KeyError) as error:
        raise ModelError(f"Cannot read the config of the adapter {start.source}: {error!r}") from None
    if type(saved) is not peft.LoraConfig or saved.use_dora or saved.init_lora_weights not in _PLAIN_INITS:
        raise ModelError(f"{start.source} is not plain LoRA, so it cannot be trained further here. {_MERGED}")
    return saved


def lora_config(settings: Settings, start: Start, dataset: Dataset) -> LoraConfig | None:
    """PEFT's config for the run, if it trains adapters."""
    if not settings.lora:
        return None
    from peft import LoraConfig

    head = dataset.task.head
    model = build_skeleton(dataset.config, getattr(transformers, dataset.task.model_class))
    if start.is_adapter:
        config = _saved(start)
        if new := set(head) - set(config.modules_to_save or ()):
            raise ModelError(f"The data needs a {min(new)}, which the adapter {settings.model} lacks. {_MERGED}")
        config.inference_mode = False
        config.init_lora_weights = True
        config.base_model_name_or_path = None  # PEFT would warn that it finds the model under another name.
    else:
        named = settings.lora_targets not in ((), ("all-linear",))
        alpha = settings.lora_alpha or LORA_SCALE * settings.lora
        config = LoraConfig(
            r=settings.lora,
            lora_alpha=int(alpha) if alpha == int(alpha) else alpha,  # Some readers take only a whole number.
            target_modules=_targets(settings.lora_targets, model, dataset) if named else dataset.trainable.adapted,
            modules_to_save=[*head, "pooler"] if head else None,  # A masked language model is saved without its pooler.
        )
    config.fan_in_fan_out = any(isinstance(module, Conv1D) for module in model.modules())
    if settings.lora_dropout is not None:
        config.lora_dropout = settings.lora_dropout
    return config


def _targets(names: Sequence[str], model: nn.Module, dataset: Dataset) -> list[str]:
    """The paths of the linear layers that `names` stand for, among those that are not frozen or trained whole."""
    whole = {*dataset.task.head, "pooler"}
    frozen = dataset.trainable.frozen or ""
    usable = [path for path in adaptable(model) if whole.isdisjoint(path.split("."))]
    return targeted(names, [path for path in usable if not fnmatchcase(f"{path}.weight", frozen)])
