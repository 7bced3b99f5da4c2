"""Nested tuples, dicts and model outputs of tensors.

`torch.utils._pytree` is private, but it is the registry that transformers enters its output classes in.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any

from torch import Tensor
from torch.utils import _pytree

# The keyword arguments of a model.
Batch = dict[str, Any]


def map_tensors(function: Callable[[Tensor], object], tree: object) -> Any:
    """`tree` with each tensor replaced by `function(tensor)`."""
    return _pytree.tree_map_only(Tensor, function, tree)


def map_leaves(function: Callable[[Any], object], tree: object) -> Any:
    """`tree` with each leaf, of whatever type, replaced by `function(leaf)`."""
    return _pytree.tree_map(function, tree)


def leaves_in(tree: object, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """The leaves of `tree`, of whatever type, in order."""
    return _pytree.tree_leaves(tree, is_leaf)


def tensors_in(tree: object) -> list[Tensor]:
    """The tensors of `tree`, in order."""
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def with_tensors(tree: object, tensors: Iterable[Tensor]) -> Any:
    """`tree` with its tensors replaced, in order."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), tree)


def leaves_behind(results: object, known: Set[object]) -> list[Tensor]:
    """The leaves of the graph behind `results`, in an order that follows from it, short of `known` nodes and leaves."""
    tensors = [tensor for tensor in tensors_in(results) if tensor.requires_grad]
    leaves = [tensor for tensor in tensors if tensor.is_leaf]
    leaves += [node.variable for node in nodes_behind(tensors, known) if hasattr(node, "variable")]
    return [leaf for leaf in dict.fromkeys(leaves) if leaf not in known]


def nodes_behind(results: object, known: Set[object]) -> Iterator[Any]:
    """The nodes of the graph behind `results`, short of `known` ones."""
    seen: set[Any] = {None}
    pending: list[Any] = [tensor.grad_fn for tensor in tensors_in(results)]
    while pending:
        if (node := pending.pop()) not in seen and node not in known:
            seen.add(node)
            yield node
            pending += [earlier for earlier, _ in node.next_functions]
