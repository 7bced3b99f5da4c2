"""Batch norm over the rows of all data-parallel ranks, and on pipeline stages.

torch's own `SyncBatchNorm` runs only on accelerators.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwright.common.processes import Group
from shardwright.parallel.comm import collectives
from shardwright.parallel.layers.calls import Forward
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.layout import Layout

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def couples_rows(module: nn.Module) -> bool:
    """Whether `module` is a batch norm that now uses the batch's own statistics."""
    return isinstance(module, BATCH_NORMS) and (module.training or module.running_mean is None)


def keeping_rows_together(model: nn.Module, layout: Layout) -> Layout:
    """`layout`, with one microbatch if it leaves their number open and a batch norm needs all rows at once."""
    if layout.pp > 1 and layout.microbatches is None and any(map(couples_rows, model.modules())):
        return dataclasses.replace(layout, microbatches=1)
    return layout


def share_statistics(owners: Mapping[nn.Module, int], stages: Group) -> None:
    """Give every pipeline rank each norm's running statistics, from the rank that runs it. Collective."""
    for norm, rank in owners.items():
        for buffer in norm.buffers():
            stages.broadcast(buffer.data, rank)


@torch.compiler.disable
def synchronised(state: RunState, norm: Any, forward: Forward, x: Tensor, /) -> Tensor:
    """Wrap a batch norm. Its own `forward` runs, as a subclass may do more than normalise."""
    if not couples_rows(norm) or x.is_meta:
        return forward(x)
    with _OverRanks(state):
        return nn.BatchNorm2d.forward(norm, x) if type(norm).forward is nn.SyncBatchNorm.forward else forward(x)


class _OverRanks(TorchFunctionMode):
    """Within it, `F.batch_norm` takes its statistics over all data-parallel ranks."""

    def __init__(self, state: RunState) -> None:
        self._state = state

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = dict(kwargs or {})
        if function is F.batch_norm and given.pop("training"):
            return self._normalise(*args, **given)
        return function(*args, **(kwargs or {}))

    def _normalise(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        group = self._state.mesh.dp
        share = float(not self._state.filler)
        wide = x.double() if x.is_cpu else x.float()  # As torch's own kernels sum.
        values = wide.transpose(0, 1).flatten(1)
        count = group.all_reduce(values.new_tensor(share * values.shape[1]))
        mean = collectives.all_reduce(values.sum(1) * share, group) / count
        variance = collectives.all_reduce((values - mean[:, None]).square().sum(1) * share, group) / count
        if running_mean is not None and running_var is not None:
            with torch.no_grad():
                running_mean.lerp_(mean.to(running_mean), momentum)
                running_var.lerp_((variance * count / (count - 1).clamp(min=1)).to(running_var), momentum)
        shape = (-1, *[1] * (x.ndim - 2))
        normed = (wide - mean.view(shape)) * (variance + eps).rsqrt().view(shape)
        if weight is not None:
            normed = normed * weight.view(shape)
        return (normed if bias is None else normed + bias.view(shape)).to(x.dtype)
