"""Greedy, sampling and beam decoders.

A decoder turns each step's logits into tokens on the device, and notes them in a `SearchState`. It reads nothing on
the host, so a CUDA graph can replay it. The host reads a slot's notes once, when its search is over.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.speech.whisper.decoding.filters import Filters
from shardwright.speech.whisper.decoding.state import SearchState


@dataclass(frozen=True)
class Hypothesis:
    """A sequence without its end token, its summed log-probability with it, and that of each of its tokens."""

    tokens: list[int]
    logprob: float
    logprobs: Sequence[float] = ()


class TokenDecoder:
    """Chooses tokens for the slots of `state`, and clears a slot's flag in `active` when its search is over."""

    def __init__(self, state: SearchState, filters: Filters, active: Tensor, end: int) -> None:
        self._state = state
        self._filters = filters
        self._active = active
        self._end = end
        self._column = state.step[:, None, None].expand(*state.phase.shape, 1)

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """From logits `[slots, width, size]` to tokens `[slots, width]` and, for beams, the one that each continues."""
        tokens, parents, unfinished = self._choose(logits)
        self._note(self._state.tokens, tokens)
        self._filters.record(tokens, parents)
        self._state.step.add_(self._active)
        self._active.logical_and_(unfinished).logical_and_(self._state.step < self._state.max_tokens)
        return tokens, parents

    def _choose(self, logits: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        raise NotImplementedError

    def _note(self, notes: Tensor, values: Tensor) -> None:
        notes.scatter_(2, self._column, values[..., None])

    @staticmethod
    def hypotheses(state: SearchState, end: int) -> list[Hypothesis]:
        """The sequences of one slot's `state`."""
        raise NotImplementedError


class GreedyDecoder(TokenDecoder):
    """Each row takes its likeliest token."""

    def _choose(self, logits: Tensor) -> tuple[Tensor, None, Tensor]:
        logprobs, column = self._pick(logits)
        self._state.logprobs.scatter_(2, self._column, logprobs)
        tokens = column[..., 0]
        return tokens, None, self._state.running.logical_and_(tokens != self._end).any(1)

    def _pick(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return self._filters.best(logits, 1)[:2]

    @staticmethod
    def hypotheses(state: SearchState, end: int) -> list[Hypothesis]:
        steps = int(state.step)
        found = []
        for tokens, logprobs in zip(state.tokens[:, :steps].tolist(), state.logprobs[:, :steps].tolist(), strict=True):
            length = [*tokens, end].index(end)
            found.append(Hypothesis(tokens[:length], sum(logprobs[: length + 1]), logprobs[:length]))
        return found


class SamplingDecoder(GreedyDecoder):
    """Each row samples at its slot's temperature, by its own draws. At temperature 0 it is greedy."""

    def _pick(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = self._filters.apply(logits).log_softmax(2)
        warm = self._state.temperature > 0
        mass = (logprobs / torch.where(warm, self._state.temperature, 1.0)).softmax(2).cumsum(2, dtype=torch.float64)
        target = self._state.draws.gather(2, self._column) * mass[..., -1:]
        sampled = torch.searchsorted(mass, target, right=True).clamp_(max=logits.shape[2] - 1)
        tokens = torch.where(warm, sampled, logprobs.argmax(2, keepdim=True))
        return logprobs.gather(2, tokens), tokens


class BeamSearchDecoder(TokenDecoder):
    """Each slot keeps its `width` likeliest open sequences, until `max_finished` sequences have ended.

    A sequence ends when it scores higher with the end token than the last of the open ones does.
    """

    def _choose(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        state = self._state
        width = self._state.phase.shape[1]
        best = self._filters.best(logits, width, end_apart=True)
        assert best.ending is not None
        ending = state.sum_logprobs + best.ending
        sums, picked = (best.logprobs + state.sum_logprobs[..., None]).flatten(1).topk(width)
        tokens = best.tokens.flatten(1).gather(1, picked)
        parents = picked // width

        ends = ending > sums[:, -1:]
        self._note(state.parents, parents)
        self._note(state.logprobs, sums)
        self._note(state.ended_logprobs, torch.where(ends, ending, -math.inf))
        state.sum_logprobs.copy_(sums)
        return tokens, parents, state.finished.add_(ends.sum(1)) < state.max_finished

    @staticmethod
    def hypotheses(state: SearchState, end: int) -> list[Hypothesis]:
        steps = int(state.step)
        wanted = int(state.max_finished)
        width = len(state.tokens)
        notes = (state.tokens, state.parents, state.logprobs, state.ended_logprobs)
        tokens, parents, sums, endings = (column[:, :steps].T.tolist() for column in notes)

        def sequence(length: int, beam: int, logprob: float) -> Hypothesis:
            own = [0] * length
            logprobs = [0.0] * length
            for step in reversed(range(length)):
                parent = parents[step][beam]
                own[step] = tokens[step][beam]
                logprobs[step] = sums[step][beam] - (sums[step - 1][parent] if step else 0.0)
                beam = parent
            return Hypothesis(own, logprob, logprobs)

        found: list[Hypothesis] = []
        for step, ending in enumerate(endings):
            beams = sorted((beam for beam in range(width) if ending[beam] > -math.inf), key=lambda beam: -ending[beam])
            found += [sequence(step, beam, ending[beam]) for beam in beams[: wanted - len(found)]]
        return found + [sequence(steps, beam, sums[-1][beam]) for beam in range(width - len(found))]
