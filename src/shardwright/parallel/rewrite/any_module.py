"""The policy of a module that is no transformers model. It has no roles, and names only the lists of layers.

FSDP gathers those layers one at a time, and all else for the whole step. So a list counts only if all ranks can be
expected to call each of its layers, and nothing else to read their weights.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Iterator

import torch
from torch import nn
from transformers import PreTrainedModel

from shardwright.errors import ModelError, OptionError, PolicyError
from shardwright.parallel.layout import Layout, Options
from shardwright.parallel.policy import Policy, Stack
from shardwright.parallel.rewrite.structure import join

MODULE_TYPE = "torch.nn.Module"
_WORTH_GATHERING = 0.1  # The least share of the parameters in a list of the user's own.
_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.Try, ast.Match, ast.While)
_EXITS = (ast.Break, ast.Continue, ast.Return)
_Code = ast.AST | None
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def is_any_module(model: nn.Module) -> bool:
    """Whether `model` is a module of which no family or config tells anything."""
    return not isinstance(model, PreTrainedModel)


def module_policy(model: nn.Module, policy: Policy | None, layout: Layout, options: Options) -> Policy:
    """The policy, or a refusal of what only a transformers model can have."""
    name = type(model).__name__
    if axes := [f"{axis}={size}" for axis in ("tp", "pp", "cp", "ep") if (size := getattr(layout, axis)) > 1]:
        raise PolicyError(
            f"{name} is not a transformers model, so it cannot be split by {' or '.join(axes)}. Use dp alone, "
            "which shards any module."
        )
    if options.merge_padding or (policy is not None and getattr(policy, "model_type", None) != MODULE_TYPE):
        raise OptionError(f"{name} is not a transformers model, so it takes neither a policy nor merge_padding.")
    for path, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ModelError(f"{path} has no shape yet. Call {name} once before it is sharded.")
        if parameter.dtype not in _FLOATS:
            raise ModelError(
                f"{path} is of type {parameter.dtype}, but weights are held in fp32. Cast it, or use a buffer."
            )
    total = _size(model)
    if not total:
        raise ModelError(f"{name} has no parameters.")
    stacks = [Stack(f"^{path}", memory=None) for path in _layer_lists(model, "", frozenset(), ast.Pass(), total)]
    if not stacks and (options.compile or options.recompute):
        raise OptionError(
            f"compile and recompute work on layers, and none were found in {name}. Put them in an nn.ModuleList, and "
            "name their class in the module's _no_split_modules."
        )
    return Policy(model_type=MODULE_TYPE, stacks=stacks)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _layer_lists(module: nn.Module, path: str, declared: frozenset[str], code: _Code, total: int) -> Iterator[str]:
    """The outermost lists of layers.

    Args:
        declared: The classes that the modules above name as layers, as those of transformers and diffusers do.
        code: The `forward` that runs this module, unless some ranks may pass it by.
    """
    if getattr(module, "layerdrop", 0) or getattr(getattr(module, "config", None), "layerdrop", 0):
        return  # Each rank would skip other layers.
    for kind in ("_no_split_modules", "_repeated_blocks"):
        declared = declared.union(getattr(module, kind, None) or ())
    is_chain = type(module).forward is nn.Sequential.forward
    if is_chain and not path and _is_list_of_layers(module):
        yield path
        return
    if code is not None and type(module).forward is not nn.Module.forward:
        code = _code_of(module)
    for name, child in module.named_children():
        uses = [each for each in ast.walk(code) if getattr(each, "attr", None) == name] if code else []
        if _is_list_of_layers(child) and (
            all(type(each).__name__ in declared or hasattr(each, "gradient_checkpointing") for each in child.children())
            or (code and len(uses) == 1 and _size(child) >= _WORTH_GATHERING * total and _only_runs(code, uses[0]))
        ):
            yield join(path, name)
        else:
            is_sure = code and not isinstance(child, nn.ModuleList) and all(_is_plain_use(code, use) for use in uses)
            yield from _layer_lists(child, join(path, name), declared, code if is_sure else None, total)


def _is_list_of_layers(module: nn.Module) -> bool:
    layers = dict(module.named_children())
    is_numbered = list(layers) == list(map(str, range(len(module._modules))))
    if not (isinstance(module, nn.ModuleList | nn.Sequential) and len(layers) > 1 and is_numbered):
        return False
    is_called = all(type(each).forward is not nn.Module.forward for each in layers.values())
    return is_called and not any(isinstance(inner, PreTrainedModel) for inner in module.modules())


def _code_of(module: nn.Module) -> _Code:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(type(module).forward))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None


def _is_plain_use(code: ast.AST, use: ast.AST) -> bool:
    """Whether `use` is in no branch, and is not indexed."""
    is_indexed = any(isinstance(node, ast.Subscript) and node.value is use for node in ast.walk(code))
    return not is_indexed and not any(isinstance(node, _BRANCHES) and use in ast.walk(node) for node in ast.walk(code))


def _only_runs(code: ast.AST, use: ast.AST) -> bool:
    """Whether `use` calls a list, or is a loop that calls each of its layers and has no other use for them."""
    nodes = list(ast.walk(code))
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    loop = next((node for node in nodes if isinstance(node, ast.For) and use in ast.walk(node.iter)), None)
    if loop is None or not _is_plain_use(code, use):
        return use in called and _is_plain_use(code, use)
    layer = loop.target
    if ast.unparse(loop.iter) == f"enumerate({ast.unparse(use)})" and isinstance(layer, ast.Tuple):
        layer = layer.elts[-1]
    elif loop.iter is not use:
        return False
    reads = [
        node for node in nodes if isinstance(node, ast.Name) and node.id == ast.unparse(layer) and node is not layer
    ]
    is_straight = not any(isinstance(node, _BRANCHES + _EXITS) for node in ast.walk(loop))
    return is_straight and bool(reads) and all(node in called for node in reads)
