"""What we need of FSDP2's private state. The first of the `units` is the root."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch.distributed.fsdp import fully_shard

from shardwright.parallel.layers.fsdp_unit import FsdpUnit


def forget_step(units: Sequence[FsdpUnit]) -> None:
    """Reset FSDP after an error, or the next step would take in this one's gradients and not sum all its own."""
    if not units or not (root := _state(units[0]))._is_root:
        return
    for group in _groups(units):
        for parameter in group.fsdp_params:
            parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None
    if hasattr(root, "_reset_iter_state"):
        root._reset_iter_state()
        return
    root._comm_ctx.post_forward_order.clear()
    root._state_ctx.iter_forward_root = None
    root._state_ctx.post_backward_final_callback_queued = False
    for each in (*map(_state, units), *_groups(units)):
        each._training_state = type(each._training_state).IDLE
    for group in _groups(units):
        group._post_forward_indices.clear()
        group._all_gather_result = None
        group._partial_reduce_output = None


def find_gradient_types(units: Sequence[FsdpUnit]) -> None:
    """FSDP finds the gradients' types only once, from the parameters that train at its first pass."""
    for group in _groups(units):
        group._init_mp_dtypes()


def _state(unit: FsdpUnit) -> Any:
    return fully_shard.state(unit)  # type: ignore[attr-defined]


def _groups(units: Sequence[FsdpUnit]) -> Iterator[Any]:
    for state in map(_state, units):
        if hasattr(state, "_fsdp_param_groups"):
            yield from state._fsdp_param_groups
        elif state._fsdp_param_group:
            yield state._fsdp_param_group
