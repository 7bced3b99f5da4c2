"""`Layout` and `Options`: where a model's parts go, and how they compute."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from shardwright.common.validation import require_choice, require_count
from shardwright.errors import OptionError

Schedule = Literal["gpipe", "1f1b", "interleaved", "zbv"]
Precision = Literal["fp32", "bf16", "fp16"]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a model and its batches are spread over `tp * pp * dp * cp` processes.

    Attributes:
        tp: Ranks that split each layer's heads, hidden units and the vocabulary.
        pp: Ranks that each hold some of the layers.
        dp: Ranks that each take a share of the batch.
        cp: Ranks that each take some of every row's positions.
        replicas: Groups of the `dp` ranks that each shard a whole copy, so that FSDP gathers only within a host.
        ep: Of the `dp` ranks, the number that share out a mixture's experts and send each other tokens.
        sequence_parallel: Also split the activations between blocks, by position, over the `tp` ranks.
        zero: What `dp` and `cp` ranks shard: 0 nothing, 2 parameters, gradients and optimiser state between steps,
            3 the same and also between a layer's forward and backward.
        fp8_communication: Send activations and their gradients in 8 bits. Lossy.
        schedule: The order in which a pipeline runs its microbatches.
        microbatches: Parts that a rank's batch is run in. None is one part per pipeline stage.
        stages_per_rank: Pipeline stages on each rank. None is 2 for "interleaved" and "zbv", else 1.
        layers_per_stage: Layers in each stage, over encoder then decoder; each -1 takes an equal share of the
            rest. None balances the estimated cost.
    """

    tp: int = 1
    pp: int = 1
    dp: int = 1
    cp: int = 1
    ep: int = 1
    replicas: int = 1
    sequence_parallel: bool = False
    zero: int = 3
    fp8_communication: bool = False
    schedule: Schedule = "1f1b"
    microbatches: int | None = None
    stages_per_rank: int | None = None
    layers_per_stage: Sequence[int] | None = None

    def __post_init__(self) -> None:
        for name in ("tp", "pp", "dp", "cp", "ep", "replicas"):
            require_count(name, getattr(self, name))
        for name in ("microbatches", "stages_per_rank"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if self.dp % self.ep:
            raise OptionError(
                f"ep={self.ep} spreads the experts over some of the dp ranks, so it must divide dp={self.dp}. "
                f"Use dp={self.ep}, or a multiple of it."
            )
        if self.dp % self.replicas:
            raise OptionError(f"replicas={self.replicas} are groups of the dp ranks, so it must divide dp={self.dp}.")
        require_choice("zero", self.zero, (0, 2, 3))
        require_choice("schedule", self.schedule, get_args(Schedule))
        if self.layers_per_stage is not None:
            if not isinstance(self.layers_per_stage, Iterable):
                raise OptionError(f"layers_per_stage is a list, such as [3, -1], not {self.layers_per_stage!r}.")
            object.__setattr__(self, "layers_per_stage", tuple(self.layers_per_stage))
        if self.sequence_parallel and self.tp == 1:
            raise OptionError("sequence_parallel splits positions over the tp ranks, but tp is 1. Use tp=2 or more.")
        if self.fp8_communication and self.tp == self.pp == 1:
            raise OptionError("fp8_communication compresses what tp and pp ranks send, but tp and pp are both 1.")
        self._check_pipeline()

    def _check_pipeline(self) -> None:
        if self.pp == 1:
            for name, default in (("schedule", "1f1b"), ("stages_per_rank", None), ("layers_per_stage", None)):
                if getattr(self, name) != default:
                    raise OptionError(f"{name}={getattr(self, name)!r} needs a pipeline, but pp is 1. Use pp=2.")
            return
        per_rank = stage_count(self) // self.pp
        needed = {"gpipe": 1, "1f1b": 1, "zbv": 2, "interleaved": max(per_rank, 2)}[self.schedule]
        if per_rank != needed:
            raise OptionError(
                f"schedule={self.schedule!r} cannot run stages_per_rank={per_rank}. Use stages_per_rank={needed}, "
                "or a schedule that fits: 'gpipe' and '1f1b' take 1, 'zbv' 2 and 'interleaved' 2 or more."
            )


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a rewritten model computes.

    Attributes:
        precision: The type of the products in training. The weights stay in fp32.
        fuse: Use fused attention and norms, and compute the head and its loss in slices.
        compile: Compile each layer with `torch.compile`.
        recompute: The fraction of layers that recompute their activations in the backward pass.
        vocab_multiple: Each rank's share of the vocabulary enters products padded to a multiple of this.
        merge_padding: In training, let one position stand for several of the input's padding. Lossy.
        frozen_dtype: "bf16" stores the frozen matrices in half the bytes. Lossy, unless they were saved so.
        self_check: Before a derived or user-written policy trains, compare a shrunken copy with the stock model.
    """

    precision: Precision = "fp32"
    fuse: bool = True
    compile: bool = False
    recompute: float = 0.0
    vocab_multiple: int = 64
    merge_padding: bool = False
    self_check: bool = True
    frozen_dtype: Literal["bf16"] | None = None

    def __post_init__(self) -> None:
        require_choice("precision", self.precision, get_args(Precision))
        require_choice("frozen_dtype", self.frozen_dtype, (None, "bf16"))
        require_count("vocab_multiple", self.vocab_multiple)
        if not isinstance(self.recompute, int | float) or not 0 <= self.recompute <= 1:
            raise OptionError(f"recompute is a fraction of the layers, from 0 to 1, not {self.recompute!r}.")


def world_size(layout: Layout) -> int:
    """The number of processes that `layout` needs."""
    return layout.tp * layout.pp * layout.dp * layout.cp


def axis_sizes(layout: Layout) -> str:
    """The factors of that number, as text."""
    return f"tp={layout.tp} x pp={layout.pp} x dp={layout.dp}" + (f" x cp={layout.cp}" if layout.cp > 1 else "")


def stage_count(layout: Layout) -> int:
    """The number of pipeline stages over all ranks."""
    return layout.pp * (layout.stages_per_rank or (2 if layout.schedule in ("interleaved", "zbv") else 1))


def microbatch_count(layout: Layout) -> int:
    """The number of parts that a rank's batch is run in."""
    return layout.microbatches or stage_count(layout)
