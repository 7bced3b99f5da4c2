"""What the replaced parts of one model share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from shardwright.parallel.comm.mesh import Mesh


@dataclass
class RunState:
    """The mesh, and how the current pass runs. Between training steps all is off, and results are whole and exact.

    Attributes:
        running: A `ParallelModel` is running the model.
        by_position: The layers' hidden states are split by position.
        by_context: They are split over the `cp` ranks, before that.
        lossy: Activations and their gradients are sent in 8 bits.
        every_layer: The caller reads each layer's output, so each must be whole and reach the last stage.
        dropped: The layers that LayerDrop skips, counted over all stacks.
        deferred: Where linears queue their weight gradients, if they do.
        layer_seed: What the running layer seeds its dropout from.
        replica_seeds: What seeds the modules that all pipeline stages run, and how often each has run.
        lengths: The positions of the running microbatch that each list of layers, and the `cp` ranks, share out.
        chain: If plain calls through a pipeline are to be differentiated, what ties their broadcasts in order.
        filler: The running microbatch only keeps this rank in step with the others, and must not count.
        global_batch: Every dp rank calls a module that is no transformers model with all the rows.
        hooked: A user's hooks are on the modules.
        head_hooked: One is on the head on some `tp` rank, so all of them must form the logits.
        unpadded: The running microbatch's positions that its MLPs compute, if not all.
    """

    mesh: Mesh
    running: bool = False
    by_position: bool = False
    by_context: bool = False
    lossy: bool = False
    every_layer: bool = False
    dropped: frozenset[int] = frozenset()
    deferred: list[Callable[[], None]] | None = None
    layer_seed: int = 0
    replica_seeds: tuple[int, Counter[str]] = field(default_factory=lambda: (0, Counter()))
    lengths: dict[object, int] = field(default_factory=dict)
    chain: Tensor | None = None
    filler: bool = False
    global_batch: bool = False
    hooked: bool = False
    head_hooked: bool = False
    unpadded: Tensor | None = None
