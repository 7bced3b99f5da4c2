"""What a loss may want to know of each row's distribution over the vocabulary, without the whole logits."""

from __future__ import annotations

from collections.abc import Callable, Collection

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def own_sums(
    logits_of: Callable[[Tensor], Tensor], hidden: Tensor, labels: Tensor, wanted: Collection[str], step: int
) -> Tensor:
    """`[rows, 7]` sums over this rank's tokens, which `labels` count from. Each `step` rows are recomputed in turn."""
    slices = zip(hidden.split(step), labels.split(step), strict=True)
    return torch.cat([checkpoint(_sums, logits_of, *each, wanted, use_reentrant=False) for each in slices])


def _sums(logits_of: Callable[[Tensor], Tensor], hidden: Tensor, labels: Tensor, wanted: Collection[str]) -> Tensor:
    logits = logits_of(hidden)
    here = (labels >= 0) & (labels < logits.shape[1])
    columns = labels.clamp(0, logits.shape[1] - 1)
    peak, best = logits.detach().max(1)
    weights = (logits - peak[:, None]).exp_()
    none = torch.zeros_like(peak)
    sums = [
        peak,
        weights.sum(1),
        logits.gather(1, columns[:, None])[:, 0].where(here, 0),
        (here & (best == columns)).to(peak.dtype),
        torch.linalg.vecdot(weights, logits) if "entropy" in wanted else none,
        torch.linalg.vecdot(weights, weights) if "log_sum_sq_probs" in wanted else none,
        logits.sum(1) if "mean_logits" in wanted else none,
    ]
    return torch.stack(sums, 1)


def scores(sums: Tensor, tokens: int) -> dict[str, Tensor]:
    """Each row's scores by name, from all ranks' `[rows, ranks, 7]` sums."""
    peaks, weights, picked, is_best, weighted, squares, totals = sums.unbind(2)
    peak, best = peaks.detach().max(1)
    factors = (peaks.detach() - peak[:, None]).exp()
    total = (weights * factors).sum(1)
    normaliser = peak + total.log()
    return {
        "log_probs": picked.sum(1) - normaliser,
        "entropy": normaliser - (weighted * factors).sum(1) / total,
        "log_sum_sq_probs": (squares * factors.square()).sum(1).log() - 2 * total.log(),
        "mean_logits": totals.sum(1) / tokens,
        "is_top1": is_best.gather(1, best[:, None])[:, 0] > 0,
    }
