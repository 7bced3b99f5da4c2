"""`Layout` and `Options`: where a model's parts go, and how they compute."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from shardwright.common.options import check_options, option
from shardwright.errors import OptionError

Schedule = Literal["gpipe", "1f1b", "interleaved", "zbv"]
Precision = Literal["fp32", "bf16", "fp16"]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a model and its batches are sharded over `tp * pp * dp * cp` processes.

    docs/training/layouts.md describes each field.
    """

    tp: int = option(1, "Tensor-parallel ranks: each layer is split between them.", low=1)
    pp: int = option(1, "Pipeline ranks: each holds some of the layers.", low=1)
    dp: int = option(1, "Data-parallel ranks: each takes a share of the batch.", low=1)
    cp: int = option(1, "Context-parallel ranks: each takes some of every row's positions.", low=1)
    ep: int = option(1, "Expert-parallel ranks, among the dp ranks: each holds some of the experts.", low=1)
    replicas: int = option(1, "Groups of the dp ranks that each shard a whole copy, such as one for each host.", low=1)
    sequence_parallel: bool = option(False, "Also split activations by position over the tp ranks.")
    zero: int = option(3, "The ZeRO stage: 0 replicates, 2 shards between steps, 3 also during one.", choices=(0, 2, 3))
    fp8_communication: bool = option(False, "Send activations and their gradients in 8 bits. Lossy.")
    schedule: Schedule = option("1f1b", "The order in which a pipeline runs its microbatches.")
    microbatches: int | None = option(None, "Parts that a rank's batch is run in. Default: one per stage.", low=1)
    stages_per_rank: int | None = option(None, "Pipeline stages on each rank. Default: what the schedule needs.", low=1)
    layers_per_stage: Sequence[int] | None = option(
        None, "Layers in each stage, such as 3,-1; each -1 shares the rest. Default: by cost.", low=-1, example=(3, -1)
    )

    def __post_init__(self) -> None:
        check_options(self)
        if self.dp % self.ep:
            raise OptionError(
                f"ep={self.ep} shards the experts over some of the dp ranks, so it must divide dp={self.dp}. "
                f"Use dp={self.ep}, or a multiple of it."
            )
        if self.dp % self.replicas:
            raise OptionError(f"replicas={self.replicas} are groups of the dp ranks, so it must divide dp={self.dp}.")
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
    """How a rewritten model computes. docs/training/layouts.md describes each field."""

    precision: Precision = option("fp32", "The type that training computes in. The weights stay in fp32.")
    fuse: bool = option(True, "Use fused attention and norms, and compute the loss in slices.")
    compile: bool = option(False, "Compile each layer with torch.compile.")
    recompute: float = option(0.0, "The fraction of layers that recompute their activations, from 0 to 1.", high=1)
    vocab_multiple: int = option(64, "Pad each rank's vocabulary to a multiple of this in the output head.", low=1)
    merge_padding: bool = option(False, "Train on short clips about twice as fast, by merging their padding. Lossy.")
    self_check: bool = option(True, "Before training an edited or untested model, check a small copy of it.")
    frozen_dtype: Literal["bf16", "nf4"] | None = option(None, "Keep frozen weights in 16 bits, or in 4 (QLoRA).")

    def __post_init__(self) -> None:
        check_options(self)


def world_size(layout: Layout) -> int:
    """The number of processes that `layout` needs."""
    return layout.tp * layout.pp * layout.dp * layout.cp


def axis_sizes(layout: Layout) -> str:
    """The factors of the layout's number of processes, as text."""
    return f"tp={layout.tp} x pp={layout.pp} x dp={layout.dp}" + (f" x cp={layout.cp}" if layout.cp > 1 else "")


def stage_count(layout: Layout) -> int:
    """The number of pipeline stages over all ranks."""
    return layout.pp * (layout.stages_per_rank or (2 if layout.schedule in ("interleaved", "zbv") else 1))


def microbatch_count(layout: Layout) -> int:
    """The number of parts that a rank's batch is run in."""
    return layout.microbatches or stage_count(layout)
