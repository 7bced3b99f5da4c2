"""Applying a policy's plain rules."""

from __future__ import annotations

from collections.abc import Sequence
from types import MethodType

import torch
from torch import Tensor, nn

from shardwright.errors import PolicyError
from shardwright.parallel.policy import ReplaceAttribute, ReplaceMethod, ReplaceModule, ReplaceParameter, Rule
from shardwright.parallel.rewrite.editor import Editor, parameter_paths


def owner_name(owner: type | str) -> str:
    """The name of a class that a policy gives as itself or by name."""
    return owner if isinstance(owner, str) else owner.__name__


def matching_class(module: nn.Module, owner: type | str) -> type | None:
    """The class, among those of `module`, that `owner` stands for."""
    return next((kind for kind in type(module).__mro__ if owner in (kind, kind.__name__)), None)


def apply_rules(model: nn.Module, rules: Sequence[Rule], editor: Editor) -> dict[str, list[ReplaceParameter]]:
    """Apply `rules`, but leave parameters as they are. Returns the rules for each parameter, by its first path."""
    pending: dict[str, list[ReplaceParameter]] = {}
    for rule in rules:
        owners = [(path, m) for path, m in model.named_modules() if matching_class(m, rule.owner)]
        found = [(path, module) for path, module in owners if _has(module, rule)]
        if not found and not rule.optional:
            what = f"{owners[0][0] or 'the model'} has no such {rule.name!r}" if owners else "there is no such module"
            raise PolicyError(
                f"The rule {type(rule).__name__}({owner_name(rule.owner)!r}, {rule.name!r}) matches nothing in "
                f"{type(model).__name__}: {what}. Correct it, or mark it optional=True."
            )
        paths = parameter_paths(model)
        for path, module in found:
            old = f"{type(module).__name__}.{rule.name}"
            if isinstance(rule, ReplaceModule):
                editor.replace(module, rule.name, _converted_module(rule, module, f"{path}.{rule.name}".lstrip(".")))
            elif isinstance(rule, ReplaceMethod):
                editor.set(module, rule.name, MethodType(rule.function, module))
                editor.note(old, getattr(rule.function, "__name__", "function"))
            elif isinstance(rule, ReplaceAttribute):
                editor.set(module, rule.name, rule.value)
                editor.note(old, repr(rule.value))
            elif rule not in (queued := pending.setdefault(paths[module.get_parameter(rule.name)][0], [])):
                queued.append(rule)
                editor.note(old, getattr(rule.convert, "__name__", "function"))
    return pending


def converted_parameter(parameter: nn.Parameter, name: str, rules: Sequence[ReplaceParameter]) -> nn.Parameter:
    """`parameter` after `rules`. It is not changed itself."""
    for rule in rules:
        try:
            with torch.no_grad():
                new = rule.convert(nn.Parameter(parameter.clone(), parameter.requires_grad))
        except Exception as error:
            raise PolicyError(f"Converting {name} failed: {type(error).__name__}: {error}") from error
        if not isinstance(new, Tensor) or new.shape != parameter.shape:
            raise PolicyError(f"Converting {name} must give a tensor of the same shape, {list(parameter.shape)}.")
        parameter = new if isinstance(new, nn.Parameter) else nn.Parameter(new, parameter.requires_grad)
    return parameter


def _has(module: nn.Module, rule: Rule) -> bool:
    if isinstance(rule, ReplaceModule):
        return rule.name in dict(module.named_modules(remove_duplicate=False))
    if isinstance(rule, ReplaceParameter):
        return rule.name in dict(module.named_parameters(remove_duplicate=False))
    value = getattr(module, rule.name, module)
    return not isinstance(value, nn.Module | Tensor) and (callable(value) or isinstance(rule, ReplaceAttribute))


def _converted_module(rule: ReplaceModule, owner: nn.Module, path: str) -> nn.Module:
    old = owner.get_submodule(rule.name)
    try:
        new = rule.convert(old)
    except Exception as error:
        raise PolicyError(f"Converting {path} failed: {type(error).__name__}: {error}") from error
    if not isinstance(new, nn.Module):
        raise PolicyError(f"Converting {path} gave a {type(new).__name__}, not a module.")
    before, after = ({name: list(t.shape) for name, t in module.state_dict().items()} for module in (old, new))
    if before != after:
        raise PolicyError(f"Converting {path} must keep its tensors' names and shapes, {before}, but gave {after}.")
    return new
