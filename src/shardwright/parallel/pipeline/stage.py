"""The routes for training: one stage's part of the forward pass, and a dry pass that finds what crosses each cut."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from shardwright.errors import PolicyError
from shardwright.parallel.comm.collectives import own_positions
from shardwright.parallel.layers.calls import CallArgs, Forward, hidden_input, map_hidden_output
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.pipeline.stubs import MetaStubs
from shardwright.parallel.rewrite.design import Design
from shardwright.parallel.rewrite.structure import Layers

# ("layer", i) is a layer's output; ("input", i) and ("result", i) are those of the stack that starts at layer i.
Key = tuple[str, int]
Activations = dict[Key, Any]


class _Finished(Exception):
    """This exception leaves the model's `forward` once a stage has done its part."""


def crossing(design: Design, cut: int, every_layer: bool) -> list[Key]:
    """What the stages from layer `cut` on need from those before it."""
    keys: list[Key] = []
    for stack in design.structure.stacks:
        first = stack.indices.start
        stop = stack.indices.stop
        if every_layer and first < cut:
            keys += [("input", first), *(("layer", index) for index in range(first, min(stop, cut)))]
        elif first < cut < stop:
            keys.append(("layer", cut - 1))
        if stop <= cut:
            keys.append(("result", first))
    return keys


class StageRoute:
    """One stage on one microbatch. Earlier layers return what was received, so the model's own loop passes it on."""

    def __init__(self, design: Design, state: RunState, stubs: MetaStubs, stage: int, received: Activations) -> None:
        self._design = design
        self._every_layer = state.every_layer
        self._stubs = stubs
        self._stage = stage
        self._layers = design.stages.layers[stage]
        self._live = stage == 0  # Whether real values are flowing, rather than stand-ins' blanks.
        self._ran = 0
        self.activations = received

    def run(self, forward: Callable[[], Tensor]) -> Tensor | None:
        """Run `forward`. Returns its result on the last stage; on the others `activations` has what they pass on."""
        last = self._stage == len(self._design.stages.layers) - 1
        try:
            result = forward()
        except _Finished:
            result = None
        if self._ran != len(self._layers) or (result is not None) != last:
            raise PolicyError(
                f"Stage {self._stage} ran {self._ran} of its {len(self._layers)} layers. A pipeline needs the model "
                "to run each layer of its stacks once, in order."
            )
        return result

    def unit(self, path: str, stages: frozenset[int], forward: Forward, call: CallArgs) -> object:
        if not self._live:
            return self._stubs.unit(path, *call[0], **call[1])
        if self._stage not in stages:
            raise PolicyError(
                f"{path} is placed on stage {min(stages)} but is needed on stage {self._stage}. Name it in the stem "
                "or the tail of the stack that it runs with."
            )
        return forward(*call[0], **call[1])

    def layer(self, index: int, forward: Forward, call: CallArgs) -> object:
        start = self._layers.start
        stack = self._design.structure.stack_of(index)
        if index >= self._layers.stop:
            raise _Finished
        if index < start:
            self._live = index == start - 1 and start in stack.indices
            return self.activations["layer", index if self._every_layer else start - 1]
        if not self._live or index != start + self._ran:
            raise PolicyError(f"{stack.layer_path(index)} ran before the layers that the policy lists ahead of it.")
        if index == stack.indices.start:
            self.activations["input", index] = hidden_input(*call)
        self._ran += 1
        output = forward(*call[0], **call[1])
        if self._every_layer or index == self._layers[-1]:
            self.activations["layer", index] = output
        return output

    def stack(self, stack: Layers, forward: Forward, call: CallArgs) -> object:
        first = stack.indices.start
        stop = stack.indices.stop
        if stop <= self._layers.start and not self._every_layer:
            outputs = BaseModelOutput(last_hidden_state=self.activations["result", first])
        else:
            outputs = forward(*call[0], **call[1])
        if self._every_layer and first < self._layers.start:
            self._put_back_ends(stack, outputs)
        if stop == self._layers.start:
            self._live = True
        if self._layers.start < stop < len(self._design.structure.layers):
            self.activations["result", first] = outputs[0]
        if stop == self._layers.stop < len(self._design.structure.layers):
            raise _Finished
        return outputs

    def _put_back_ends(self, stack: Layers, outputs: Any) -> None:
        """Replace the blanks that the stand-ins for an earlier stage's stem and tail gave."""
        first = stack.indices.start
        done = stack.indices.stop <= self._layers.start
        if done:
            outputs["last_hidden_state"] = self.activations["result", first]
        if states := outputs.get("hidden_states"):
            last = outputs["last_hidden_state"] if done else states[-1]
            outputs["hidden_states"] = (self.activations["input", first], *states[1:-1], last)


class ShapeRoute:
    """A route that runs only stand-ins, and fills `activations` with blanks for all that a stage could pass on."""

    def __init__(self, design: Design, state: RunState, stubs: MetaStubs) -> None:
        self._design = design
        self._state = state
        self._stubs = stubs
        # For each kind of layer and shape of input: what it returns, and this rank's positions of that.
        self._outputs: dict[tuple[int, tuple[int, ...]], tuple[object, object]] = {}
        self.activations: Activations = {}

    def run(self, forward: Callable[[], Tensor]) -> Activations:
        """Run `forward` as far as its last stack."""
        try:
            forward()
        except _Finished:
            return self.activations
        raise PolicyError(f"The model did not run {self._design.structure.stacks[-1].path}, which a pipeline needs.")

    def unit(self, path: str, stages: frozenset[int], forward: Forward, call: CallArgs) -> object:
        return self._stubs.unit(path, *call[0], **call[1])

    def layer(self, index: int, forward: Forward, call: CallArgs) -> object:
        stack = self._design.structure.stack_of(index)
        state = self._state
        hidden = hidden_input(*call)
        key = stack.kinds[index - stack.indices.start], tuple(hidden.shape)
        if index == stack.indices.start:
            self.activations["input", index] = hidden
        if key not in self._outputs:
            whole = passed = self._stubs.layer(stack.layer_path(index), *call[0], **call[1])
            if state.by_context and not state.every_layer:
                passed = map_hidden_output(partial(own_positions, group=state.mesh.cp), passed)
            if state.by_position and not state.every_layer:
                passed = map_hidden_output(partial(own_positions, group=state.mesh.tp), passed)
            self._outputs[key] = whole, passed
        whole, self.activations["layer", index] = self._outputs[key]
        if index == len(self._design.structure.layers) - 1:
            raise _Finished
        return whole

    def stack(self, stack: Layers, forward: Forward, call: CallArgs) -> object:
        outputs = forward(*call[0], **call[1])
        self.activations["result", stack.indices.start] = outputs[0]
        return outputs
