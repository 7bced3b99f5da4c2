"""What we need of FSDP2's private state. The first of the `holders` is the root."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch.distributed.fsdp import fully_shard

from shardwright.parallel.layers.holder import Holder


def forget_step(holders: Sequence[Holder]) -> None:
    """After an error. The next step would else take in this one's gradients, and never sum some of its own."""
    if not holders or not (root := _state(holders[0]))._is_root:
        return
    for group in _groups(holders):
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
    for each in (*map(_state, holders), *_groups(holders)):
        each._training_state = type(each._training_state).IDLE
    for group in _groups(holders):
        group._post_forward_indices.clear()
        group._all_gather_result = group._partial_reduce_output = None


def find_gradient_types(holders: Sequence[Holder]) -> None:
    """FSDP finds them once, from the parameters that train at its first pass."""
    for group in _groups(holders):
        group._init_mp_dtypes()


def _state(holder: Holder) -> Any:
    return fully_shard.state(holder)  # type: ignore[attr-defined]


def _groups(holders: Sequence[Holder]) -> Iterator[Any]:
    for state in map(_state, holders):
        yield from (
            state._fsdp_param_groups
            if hasattr(state, "_fsdp_param_groups")
            else filter(None, [state._fsdp_param_group])
        )
