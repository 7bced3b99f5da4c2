"""Selective recomputation: a layer keeps no result that one cheap operator can make again from what is kept anyway.

An activation function keeps its input, and a product keeps both factors. So a gated MLP need not also keep its
activation and its product, nor a norm its result. The backward pass makes the same bits again.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.parallel.layers.calls import Forward
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.layers.user_code import LIBRARIES, is_users, package_of

# By the name of the result's node in autograd's graph.
_OPERATORS: dict[str, Callable[[Any], Tensor]] = {
    "SiluBackward0": lambda node: F.silu(node._saved_self),
    "GeluBackward0": lambda node: F.gelu(node._saved_self, approximate=node._saved_approximate),
    "MulBackward0": lambda node: node._saved_self * node._saved_other,
}


def runs_known_code(layer: nn.Module) -> bool:
    """A user's code may write to a result's `data`, which leaves no trace and would not be done again."""
    return all(
        package_of(type(module)) in (*LIBRARIES, "peft") and not is_users(vars(module).get("forward"))
        for module in layer.modules()
    )


def keep_less(state: RunState, forward: Forward, /, *args: object, **kwargs: object) -> object:
    """Wrap a layer. It leaves the choice to whoever already decides what is kept, as checkpointing does."""
    if state.hooked or torch.compiler.is_compiling() or torch._C._autograd._top_saved_tensors_default_hooks(False):
        return forward(*args, **kwargs)
    with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
        return forward(*args, **kwargs)


def can_be_remade(tensor: Tensor) -> bool:
    """Whether `tensor`, or what it is a view of, is such a result. A product keeps both factors if both train."""
    base = tensor if tensor._base is None else tensor._base
    node = base.grad_fn
    return (
        node is not None
        and node.name() in _OPERATORS
        and all(source is not None for source, _ in node.next_functions)
        and tensor.requires_grad
        and tensor.dtype == base.dtype
        and base._version == 0
        and base.is_contiguous()
    )


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    if not can_be_remade(tensor):
        return partial(_unchanged, tensor.detach(), tensor._version)
    node: Any = (tensor if tensor._base is None else tensor._base).grad_fn
    return _Remade(node, tensor)


def _unpack(packed: Callable[[], Tensor]) -> Tensor:
    return packed()


class _Remade:
    """A tensor that is made when it is first asked for. It then lasts as long as the operator that kept it."""

    def __init__(self, node: Any, tensor: Tensor) -> None:
        self._node = node
        self._view = (tensor.shape, tensor.stride(), tensor.storage_offset())
        self._tensor: Tensor | None = None

    def __call__(self) -> Tensor:
        if self._tensor is None:
            with torch.no_grad():
                self._tensor = _OPERATORS[self._node.name()](self._node).contiguous().as_strided(*self._view)
        return self._tensor


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """autograd leaves this check to the hooks."""
    if tensor._version != version:
        raise RuntimeError(
            "One of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a tensor of shape {list(tensor.shape)}."
        )
    return tensor
