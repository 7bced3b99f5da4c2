"""Batch norm over the rows of all data-parallel ranks, and on pipeline stages.

torch's own `SyncBatchNorm` runs only on accelerators.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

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
    """Wrap a batch norm."""
    if not couples_rows(norm) or x.is_meta:
        return forward(x)
    group = state.mesh.dp
    share = float(not state.filler)
    wide = x.double() if x.is_cpu else x.float()  # As torch's own kernels sum.
    values = wide.transpose(0, 1).flatten(1)
    count = group.all_reduce(values.new_tensor(share * values.shape[1]))
    mean = collectives.all_reduce(values.sum(1) * share, group) / count
    variance = collectives.all_reduce((values - mean[:, None]).square().sum(1) * share, group) / count
    if norm.training and norm.track_running_stats:
        with torch.no_grad():
            norm.num_batches_tracked += 1
            rate = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
            norm.running_mean.lerp_(mean.to(norm.running_mean), rate)
            norm.running_var.lerp_((variance * count / (count - 1).clamp(min=1)).to(norm.running_var), rate)
    shape = (-1, *[1] * (x.ndim - 2))
    normed = (wide - mean.view(shape)) * (variance + norm.eps).rsqrt().view(shape)
    return (normed * norm.weight.view(shape) + norm.bias.view(shape) if norm.affine else normed).to(x.dtype)
