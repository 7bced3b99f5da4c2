"""Greedy search, sampling and beam search.

A chooser turns each step's logits into tokens on the device and notes what it chose. Its state is in tensors that
change in place, so a CUDA graph can replay it. The host reads the notes once, when the search is over.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.engine.filters import BLOCK, Filters


@dataclass(frozen=True)
class Hypothesis:
    """A sequence without its end token, and its summed log-probability with it."""

    tokens: list[int]
    logprob: float


class Independent:
    """Each row takes its likeliest token or, given `draws`, samples one.

    Args:
        filters: The rules, for `len(active) * width` rows.
        active: A flag for each window, cleared when all its rows have ended.
        width: Rows for each window.
        steps: The most tokens that will be chosen.
        end: The end token.
        temperature: Above 0, what the logits are divided by for sampling.
        draws: For sampling, `[steps, rows]` uniform numbers from 0 to 1, in float64.
    """

    def __init__(
        self,
        filters: Filters,
        active: Tensor,
        width: int,
        steps: int,
        end: int,
        temperature: float = 0.0,
        draws: Tensor | None = None,
    ) -> None:
        self._filters, self._active, self._width, self._end = filters, active, width, end
        self._temperature, self._draws = temperature, draws
        rows, device = len(active) * width, active.device
        self._running = active if width == 1 else active.repeat_interleave(width)
        self._step = torch.zeros(1, dtype=torch.int64, device=device)
        self._tokens = torch.zeros(rows, steps, dtype=torch.int64, device=device)
        self._logprobs = torch.zeros(rows, steps, device=device)
        self._rows = torch.arange(rows, device=device)

    def __call__(self, logits: Tensor) -> tuple[Tensor, None]:
        logprobs = self._filters.apply(logits).log_softmax(1)
        if self._draws is None:
            # On a CPU `amax` is vectorised and `argmax` is not, so the best block is found first.
            blocks = logprobs.unflatten(1, (-1, BLOCK))
            block = blocks.amax(2).argmax(1)
            chosen, within = blocks[self._rows, block].max(1, keepdim=True)
            column = within.add_(block[:, None], alpha=BLOCK)
        else:
            mass = (logprobs / self._temperature).softmax(1).cumsum(1, dtype=torch.float64)
            target = self._draws.index_select(0, self._step).T * mass[:, -1:]
            column = torch.searchsorted(mass, target, right=True).clamp_(max=logits.shape[1] - 1)
            chosen = logprobs.gather(1, column)
        self._tokens.index_copy_(1, self._step, column)
        self._logprobs.index_copy_(1, self._step, chosen)
        self._step.add_(1)
        tokens = column[:, 0]
        self._filters.record(tokens)
        self._running.logical_and_(tokens != self._end)
        if self._width > 1:
            torch.any(self._running.view(-1, self._width), 1, out=self._active)
        return tokens, None

    def hypotheses(self, limits: list[int]) -> list[list[Hypothesis]]:
        """Each window's sequences, of at most `limits[window]` tokens."""
        steps = int(self._step)
        found: list[list[Hypothesis]] = [[] for _ in limits]
        notes = zip(self._tokens[:, :steps].tolist(), self._logprobs[:, :steps].tolist(), strict=True)
        for row, (tokens, logprobs) in enumerate(notes):
            limit = limits[row // self._width]
            length = [*tokens[:limit], self._end].index(self._end)
            found[row // self._width].append(Hypothesis(tokens[:length], sum(logprobs[: min(length + 1, limit)])))
        return found


class Beams:
    """Each window keeps its `width` likeliest open sequences, until `wanted` sequences have ended.

    A sequence ends when it scores higher with the end token than the last of the open ones does.
    """

    def __init__(self, filters: Filters, active: Tensor, width: int, steps: int, end: int, wanted: int) -> None:
        self._filters, self._active, self._width, self._end, self._wanted = filters, active, width, end, wanted
        windows, device = len(active), active.device
        self._step = torch.zeros(1, dtype=torch.int64, device=device)
        self._ended = torch.zeros(windows, dtype=torch.int64, device=device)
        self._windows = torch.arange(windows, device=device)[:, None]
        self._first_rows = self._windows * width
        self._scores = torch.full((windows, width), -math.inf, device=device)
        self._scores[:, 0] = 0  # All beams start alike, so one stands for them.
        # For each step and beam: its token and its parent; its score, and its score if it ended instead.
        self._links = torch.zeros(steps, 2, windows, width, dtype=torch.int64, device=device)
        self._totals = torch.zeros(steps, 2, windows, width, device=device)

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        windows, width = self._scores.shape
        logprobs = self._filters.apply(logits).log_softmax(1).view(windows, width, -1)
        ending = self._scores + logprobs[..., self._end]
        logprobs[..., self._end].fill_(-math.inf)

        # The best `width` continuations lie in the best `width` blocks, and `topk` over all tokens is slow.
        blocks = logprobs.unflatten(2, (-1, BLOCK))
        best = blocks.amax(3).add_(self._scores[..., None]).flatten(1).topk(width).indices
        beam, block = best // blocks.shape[2], best % blocks.shape[2]
        candidates = blocks[self._windows, beam, block].add_(self._scores.gather(1, beam)[..., None])
        scores, picked = candidates.flatten(1).topk(width)
        slot = picked // BLOCK
        parents = beam.gather(1, slot)
        # With fewer allowed tokens than beams, the spare beams score -inf and may land on padding.
        tokens = (picked % BLOCK).add_(block.gather(1, slot), alpha=BLOCK).clamp_(max=logits.shape[1] - 1)

        ends = ending > scores[:, -1:]
        self._links.index_copy_(0, self._step, torch.stack([tokens, parents])[None])
        self._totals.index_copy_(0, self._step, torch.stack([scores, torch.where(ends, ending, -math.inf)])[None])
        self._step.add_(1)
        self._scores.copy_(scores)
        torch.lt(self._ended.add_(ends.sum(1)), self._wanted, out=self._active)
        tokens, rows = tokens.flatten(), (parents + self._first_rows).flatten()
        self._filters.record(tokens, rows)
        return tokens, rows

    def hypotheses(self, limits: list[int]) -> list[list[Hypothesis]]:
        """Each window's sequences, of at most `limits[window]` tokens."""
        links, totals = (notes[: int(self._step)].permute(2, 1, 0, 3).tolist() for notes in (self._links, self._totals))
        return [
            self._trace(*(column[:limit] for column in (*links[window], *totals[window])))
            for window, limit in enumerate(limits)
        ]

    def _trace(
        self, tokens: list[list[int]], parents: list[list[int]], scores: list[list[float]], endings: list[list[float]]
    ) -> list[Hypothesis]:
        def sequence(length: int, beam: int) -> list[int]:
            backwards = []
            for step in reversed(range(length)):
                backwards.append(tokens[step][beam])
                beam = parents[step][beam]
            return backwards[::-1]

        found: list[Hypothesis] = []
        for step, ending in enumerate(endings):
            beams = sorted((b for b in range(self._width) if ending[b] > -math.inf), key=lambda b: -ending[b])
            found += [Hypothesis(sequence(step, beam), ending[beam]) for beam in beams[: self._wanted - len(found)]]
            if len(found) == self._wanted:
                break
        still_open = range(self._width - len(found))
        return found + [Hypothesis(sequence(step + 1, beam), scores[step][beam]) for beam in still_open]
