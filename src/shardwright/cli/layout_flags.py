"""The flags for the fields of `Layout` and `Options`, shared by the commands that train or plan."""

from __future__ import annotations

from typing import Annotated

import typer

from shardwright.cli.flags import NAME, NUMBER, SWITCH, TEXT, WHOLE, Flag, FlagGroup, Kind, list_of
from shardwright.parallel.layout import Layout, Options

ModelName = Annotated[str, typer.Argument(help="A hub name or a folder.")]
DEVICE = Flag("device", NAME, "cpu, cuda, or cuda:N for the GPUs from N on. Default: the GPUs if there are any.")
MODEL_CLASS = Flag(
    "model_class", TEXT, "A class in transformers, such as BertForTokenClassification. Default: the saved one."
)

_COUNTS = Kind("N,N,...", "whole numbers, such as 3,-1", list_of(int))

LAYOUT = FlagGroup(
    "Layout",
    Flag("tp", WHOLE, "Tensor-parallel ranks: each layer is split between them."),
    Flag("pp", WHOLE, "Pipeline ranks: each holds some of the layers."),
    Flag("dp", WHOLE, "Data-parallel ranks: each takes a share of the batch."),
    Flag("cp", WHOLE, "Context-parallel ranks: each takes some of every row's positions."),
    Flag("replicas", WHOLE, "Groups of the --dp ranks that each shard a whole copy, such as one for each host."),
    Flag("ep", WHOLE, "Expert-parallel ranks, among the --dp ranks: each holds some of the experts."),
    Flag("sequence_parallel", SWITCH, "Also split activations by position over the --tp ranks."),
    Flag("zero", WHOLE, "What --dp and --cp ranks shard: 0 nothing, 2 state between steps, 3 also within a step."),
    Flag("fp8_communication", SWITCH, "Send activations and their gradients in 8 bits. Lossy."),
    Flag("schedule", NAME, "Pipeline schedule: gpipe, 1f1b, interleaved or zbv."),
    Flag("microbatches", WHOLE, "Parts that a rank's batch is run in. Default: one per pipeline stage."),
    Flag("stages_per_rank", WHOLE, "Pipeline stages on each rank. Default: what the schedule needs."),
    Flag("layers_per_stage", _COUNTS, "Layers in each stage, such as 3,-1; each -1 shares the rest."),
    defaults=Layout,
)

OPTIONS = FlagGroup(
    "Computation",
    Flag("precision", NAME, "Type of the products: fp32, bf16 or fp16. Weights stay in fp32."),
    Flag("fuse", SWITCH, "Fused attention and norms, and the loss in slices."),
    Flag("compile", SWITCH, "Compile each layer."),
    Flag("recompute", NUMBER, "Fraction of layers that recompute their activations, from 0 to 1."),
    Flag("vocab_multiple", WHOLE, "Pad each rank's vocabulary to a multiple of this in products."),
    Flag("merge_padding", SWITCH, "Train on short clips about twice as fast, by merging their padding. Lossy."),
    Flag(
        "self_check", SWITCH, "First compare a shrunken copy with the stock model, if the policy is not a tested one."
    ),
    Flag("frozen_dtype", NAME, "bf16 keeps frozen weights, as under LoRA, in half the bytes."),
    defaults=Options,
)
