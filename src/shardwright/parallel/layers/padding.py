"""Merged padding in training. Each row is merged by its own length, so neither its batch nor the layout matters."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwright.common.merged_padding import Grouping, Groups, sound_positions
from shardwright.parallel.layers.calls import CallArgs, Forward, hidden_input, map_hidden_output, with_hidden_input
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.policy import Padding

_ALIKE = 0.9  # Rows run together if the shortest has this share of the longest one's positions.

# An argument's name, and its place among the positional ones.
Argument = tuple[str, int]


def grouping_of(padding: Padding) -> Grouping:
    return Grouping(dict(padding.groups))


@dataclass(frozen=True)
class Merge:
    """How the padding of one microbatch is merged.

    Attributes:
        rows: Each row's groups.
        sizes: `[rows, positions]`. 0 past a row's end: a step's microbatches share one length, as pipelines need.
    """

    rows: Sequence[Groups]
    sizes: Tensor

    @property
    def bias(self) -> Tensor:
        """The bias for attention scores: `[rows, 1, 1, positions]`."""
        return self.sizes.float().log()[:, None, None]

    def runs(self) -> Iterator[tuple[list[int], int]]:
        """Rows of about one length, with that length."""
        left = sorted(range(len(self.rows)), key=lambda row: self.rows[row].length)
        while left:
            length = self.rows[left[-1]].length
            yield [row for row in left if self.rows[row].length >= _ALIKE * length], length
            left = [row for row in left if self.rows[row].length < _ALIKE * length]


class Merger:
    """Wrappers for a padded stack's layers and those that read it. Outside `merging` they change nothing."""

    def __init__(self, padding: Padding, state: RunState) -> None:
        self._padding = padding
        self._state = state
        self._merge: Merge | None = None

    def plan(self, microbatches: Sequence[Mapping[str, Any]]) -> list[Merge | None]:
        """The merge for each of a step's microbatches, or None if there is nothing to merge."""
        padding = self._padding
        grouping = grouping_of(self._padding)
        features = [microbatch.get(padding.features) for microbatch in microbatches]
        if any(each is None for each in features) or microbatches[0].get("encoder_outputs") is not None:
            return [None] * len(microbatches)
        planned = []
        for each in features:
            assert each is not None
            positions = each.shape[2] // padding.stride
            sounds = sound_positions(each, padding.stride)
            planned.append([grouping.groups(sound, positions) or Groups(positions, (), 0) for sound in sounds])
        if not any(groups.merged for rows in planned for groups in rows):
            return [None] * len(microbatches)
        device = self._state.mesh.device
        sizes = nn.utils.rnn.pad_sequence([groups.sizes(device) for rows in planned for groups in rows], True)
        return list(map(Merge, planned, sizes.split(list(map(len, planned)))))

    @contextlib.contextmanager
    def merging(self, merge: Merge | None) -> Iterator[None]:
        """Enclose the model's forward pass. A caller that reads every layer's output gets the whole window."""
        self._merge = None if self._state.every_layer else merge
        try:
            yield
        finally:
            self._merge = None

    def enter(self, forward: Forward, /, *args: object, **kwargs: object) -> object:
        """Wrap the first layer, on every stage: each group's mean takes its place."""
        if merge := self._merge:
            length = merge.sizes.shape[1]
            rows = [
                _means(row, groups, length) for row, groups in zip(hidden_input(args, kwargs), merge.rows, strict=True)
            ]
            args, kwargs = with_hidden_input(torch.stack(rows), args, kwargs)
        return forward(*args, **kwargs)

    def leave(self, forward: Forward, /, *args: object, **kwargs: object) -> object:
        """Wrap the last layer, if no stack reads it: a task head gets each position again."""
        output = forward(*args, **kwargs)
        merge = self._merge
        if merge is None:
            return output

        def expand(hidden: Tensor) -> Tensor:
            return torch.stack([row.repeat_interleave(n, 0) for row, n in zip(hidden, merge.sizes, strict=True)])

        return map_hidden_output(expand, output)

    def attend(self, mask: Argument, forward: Forward, /, *args: object, **kwargs: object) -> object:
        """Wrap each layer of the stack. Short rows run apart from long ones, unless positions are split."""
        merge = self._merge
        if merge is None or self._state.by_position:
            return self.read(mask, forward, *args, **kwargs)
        hidden = hidden_input(args, kwargs)
        bias = merge.bias
        inputs = hidden.unbind()
        done: dict[int, Tensor] = {}
        for rows, length in merge.runs():
            run = torch.stack([inputs[row][:length] for row in rows])
            call = _with(mask, bias[rows, ..., :length], *with_hidden_input(run, args, kwargs))
            output = forward(*call[0], **call[1])
            states = output[0] if isinstance(output, tuple) else output
            done.update(zip(rows, functional.pad(states, (0, 0, 0, hidden.shape[1] - length)), strict=True))
        return map_hidden_output(lambda _: torch.stack([done[row] for row in range(len(hidden))]), output)

    def read(self, mask: Argument, forward: Forward, /, *args: object, **kwargs: object) -> object:
        """Wrap a layer that attends to the stack's positions. As an argument, the bias outlasts recomputation."""
        if self._merge is not None:
            args, kwargs = _with(mask, self._merge.bias, args, kwargs)
        return forward(*args, **kwargs)


def _means(row: Tensor, groups: Groups, length: int) -> Tensor:
    """`row`, which is `[positions, width]`, in `groups`, and then zeros up to `length`."""
    merged = [(size, len(list(run))) for size, run in itertools.groupby(groups.merged)]
    runs = [(1, groups.head), *merged, (1, groups.tail)]
    parts = row.split([size * count for size, count in runs])
    means = [part.unflatten(0, (count, size)).mean(1) for part, (size, count) in zip(parts, runs, strict=True)]
    return torch.cat([*means, row.new_zeros(length - groups.length, row.shape[1])])


def _with(argument: Argument, value: Tensor, args: tuple[object, ...], kwargs: dict[str, object]) -> CallArgs:
    name, place = argument
    if place < len(args):
        return (*args[:place], value, *args[place + 1 :]), kwargs
    return args, {**kwargs, name: value}
