"""A head's product and its cross-entropy in slices of rows, so that the whole logits never exist."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_TOKENS_AT_ONCE = 512


@dataclass(frozen=True, kw_only=True)
class Slicing:
    """How the head's product is cut into slices.

    Attributes:
        rows: Rows in a slice, or None for all at once.
        multiple: Pad a weight that has to be cast anyway to a multiple of this many tokens.
        first_token: The token of the weight's first row, where ranks split the vocabulary.
        stack_ranks: Stacks a tensor from each of those ranks.
    """

    rows: int | None = None
    multiple: int = 1
    first_token: int = 0
    stack_ranks: Callable[[Tensor], Tensor] | None = None


def sliced_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, slicing: Slicing
) -> Tensor:
    """The summed loss of `[rows, width]` hidden states against their `[rows]` labels, none of them ignored."""
    device = hidden.device.type
    widest = torch.promote_types(hidden.dtype, weight.dtype)
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else widest
    with torch.autocast(device, enabled=False):
        return _SlicedCrossEntropy.apply(hidden, weight, bias, labels, slicing, dtype, torch.is_grad_enabled())


def _cast(tensor: Tensor, dtype: torch.dtype, rows: int) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    padded = tensor.new_empty(rows, *tensor.shape[1:], dtype=dtype)
    padded[: len(tensor)] = tensor
    padded[len(tensor) :] = 0
    return padded


def _sum_over_tokens(d_logits: Tensor, table: Tensor) -> Tensor:
    """`d_logits @ table`. Given few rows a thread, a CPU's BLAS adds all tokens in one run and loses two digits."""
    if not table.is_cpu or table.dtype != torch.float32:
        return d_logits @ table
    total = table.new_zeros(len(d_logits), table.shape[1])
    for left, right in zip(d_logits.split(_TOKENS_AT_ONCE, 1), table.split(_TOKENS_AT_ONCE), strict=True):
        total += left @ right
    return total


class _SlicedCrossEntropy(torch.autograd.Function):
    """Each slice's gradients are taken while its logits exist, so there are three products and no recomputation."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        slicing: Slicing,
        dtype: torch.dtype,
        training: bool,
    ) -> Tensor:
        tokens = len(weight)
        exact = torch.promote_types(dtype, torch.float32)
        table = _cast(weight, dtype, tokens + -tokens % slicing.multiple)
        offsets = None if bias is None else F.pad(bias.to(dtype), (0, len(table) - tokens))
        gradients = [
            torch.zeros_like(tensor, dtype=exact) if training and wanted and tensor is not None else None
            for tensor, wanted in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        d_hidden, d_weight, d_bias = gradients
        total = hidden.new_zeros((), dtype=exact)
        step = slicing.rows or max(len(hidden), 1)
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            x = hidden[rows].to(dtype)
            logits = F.linear(x, table, offsets).to(exact)
            logits[:, tokens:] = -torch.inf
            total += _loss_and_gradient(logits, labels[rows] - slicing.first_token, tokens, slicing)
            d_logits = logits.to(dtype)
            if d_hidden is not None:
                d_hidden[rows] = _sum_over_tokens(d_logits, table)
            if d_weight is not None and dtype == exact:
                d_weight.addmm_(d_logits.T[:tokens], x)
            elif d_weight is not None and dtype == torch.float16:
                # A token that many rows have adds their states up, which can pass the largest fp16 number.
                shrink = (x.abs().sum(0, dtype=exact).amax() / 2**15).clamp(min=1).log2().ceil().exp2()
                d_weight.addcmul_((d_logits.T @ (x / shrink).to(dtype))[:tokens], shrink)
            elif d_weight is not None:
                d_weight += (d_logits.T @ x)[:tokens]
            if d_bias is not None:
                d_bias += logits.sum(0)[:tokens]
            del logits, d_logits
        ctx.save_for_backward(*gradients)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return (*(None if saved is None else saved * scale for saved in ctx.saved_tensors), None, None, None, None)


def _loss_and_gradient(logits: Tensor, labels: Tensor, tokens: int, slicing: Slicing) -> Tensor:
    """The summed loss of a slice. Overwrites `logits` with its gradient."""
    here = ((labels >= 0) & (labels < tokens))[:, None]
    columns = labels.clamp(0, tokens - 1)[:, None]
    picked = logits.gather(1, columns).where(here, 0)
    peak = logits.amax(1, keepdim=True)
    normaliser = peak + logits.sub_(peak).exp_().sum(1, keepdim=True).log_()
    if slicing.stack_ranks is not None:
        normalisers, picks = slicing.stack_ranks(torch.stack([normaliser, picked])).unbind(1)
        normaliser = normalisers.logsumexp(0)
        picked = picks.sum(0)
    logits.mul_((peak - normaliser).exp_()).scatter_add_(1, columns, -here.to(logits.dtype))
    return (normaliser - picked).sum()
