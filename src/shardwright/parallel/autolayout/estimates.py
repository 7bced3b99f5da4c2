"""The peak memory and the time of a step, with the model's own loss, the `1f1b` schedule and fused AdamW."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from shardwright.parallel.autolayout.hardware import Hardware
from shardwright.parallel.autolayout.stages import StageSums
from shardwright.parallel.autolayout.usage import ModelUsage, Usage
from shardwright.parallel.comm.axes import Axes, axes_of
from shardwright.parallel.layers.vocabulary import LOGITS_AT_ONCE
from shardwright.parallel.layout import Layout, Options, microbatch_count
from shardwright.parallel.rewrite.memory import FLOAT, has_room_for
from shardwright.parallel.step.overlap import BUCKET


@dataclass(frozen=True)
class Workload:
    """What is to be trained, and on what."""

    trace: ModelUsage
    batch_size: int
    hardware: Hardware
    per_host: int
    memory: int


@dataclass(frozen=True)
class Estimate:
    """The peak bytes of the fullest rank, and a step's seconds, of which a share is spent `waiting` for other ranks."""

    layout: Layout
    options: Options
    memory: int
    seconds: float
    waiting: float


def estimate(work: Workload, stages: Sequence[StageSums], layout: Layout, options: Options) -> Estimate:
    axes = axes_of(layout)
    each = [_StageCosts(work, sums, layout, options, axes) for sums in stages]
    seconds, busy = max(stage.seconds() for stage in each)
    return Estimate(layout, options, int(max(stage.memory() for stage in each)), seconds, 1 - busy / seconds)


class _StageCosts:
    def __init__(self, work: Workload, sums: StageSums, layout: Layout, options: Options, axes: Axes) -> None:
        self.work = work
        self.sums = sums
        self.layout = layout
        self.options = options
        self.axes = axes
        rows = math.ceil(work.batch_size / layout.dp)
        self.microbatches = min(microbatch_count(layout), rows)
        self.rows = math.ceil(rows / self.microbatches)
        self.by_position = layout.tp if layout.sequence_parallel else 1
        self.shards = axes["shard"].size
        self.expert_shards = axes["expert_shard"].size
        self.is_last = sums.number == layout.pp - 1
        self.half = options.precision != "fp32"
        # FSDP then gathers the linears in bf16, and autocast makes no copy.
        self.gathers_half = options.precision == "bf16" and self.shards > 1
        self.whole_gradients = (sums.dense + sums.experts + sums.root).gradients
        self.sums_once = layout.pp > 1 or (self.microbatches > 1 and has_room_for(self.whole_gradients, work.memory))

    def kept(self, usage: Usage) -> float:
        """The bytes that a microbatch keeps in some layers for the backward pass."""
        share = self.sums.share
        cp = self.layout.cp
        own = (usage.split + usage.attended * (cp > 1)) * share + usage.entering + usage.between / self.by_position
        own += usage.gathered * self.layout.sequence_parallel
        return self.rows * (own / cp + usage.masks) + (0 if self.gathers_half else usage.copies * share)

    def memory(self) -> float:
        """The peak is in the loss, at either end of a backward pass, or where the gradients are summed."""
        sums = self.sums
        layout = self.layout
        trace = self.work.trace
        sharded = self.shards > 1
        layers = sums.dense + sums.experts
        count = max(sums.layers, 1)
        weights = (sums.dense + sums.root).weights / self.shards + sums.experts.weights / self.expert_shards
        gradients = (sums.dense + sums.root).gradients / self.shards + sums.experts.gradients / self.expert_shards
        state = weights + 2 * gradients + sums.root.weights * sharded
        gathered = (layers.halved if self.gathers_half else layers.weights) * sharded
        layer_weights = gathered / count
        layer_gradients = layers.gradients / count
        late = self.whole_gradients if self.sums_once and sharded else gradients
        earlier = late if self.microbatches > 1 else 0

        ends = sums.ends
        one = self.kept(sums.kept) + self.rows * sums.again.hidden / layout.cp / self.by_position
        one += self.rows * (ends.split + ends.entering + ends.between + ends.masks) + ends.copies
        in_flight = min(self.microbatches, layout.pp - sums.number)
        full = state + earlier + in_flight * one + (gathered if layout.zero == 2 else 2 * layer_weights)

        predictions = math.ceil(self.rows * trace.predictions / layout.cp) * self.is_last
        logits = min(predictions * sums.tokens, LOGITS_AT_ONCE[self.work.hardware.device]) * FLOAT
        logits += 3 * self.rows * trace.logits * self.is_last
        rounded = logits / 2 + sums.head / 2 if self.half else 0
        in_loss = full + sums.head + max(logits + rounded + sums.table, sums.head)
        recomputed = self.kept(sums.widest) if sums.again.hidden else 0
        in_layer = recomputed + 2 * self.rows * sums.widest.largest * sums.share / layout.cp
        in_layer += layer_gradients * (3 if sharded else 1) + layer_weights + layers.largest
        first = full + sums.head * (not earlier) + in_layer
        done = state + late + (in_flight - 1) * one
        last = done + in_layer + (sums.head if sharded else 0)
        summing = sums.embedding * (bool(earlier) + (sums.head > 0))
        if sharded:  # The whole gradients, their copy to send, and on a CPU gloo's copy of that.
            summing = max(
                summing + sums.root.gradients, sums.root.gradients * (2 if self.work.hardware.overlaps else 3)
            )
        elif self.axes["loss"].size > 1:
            summing = max(summing, min(FLOAT * BUCKET, gradients))
        # With no pipeline, the last backward pass has summed the layers' gradients by then.
        return max(in_loss, first, last, (state + gradients if layout.pp == 1 else done) + summing)

    def sending(self, axis: str, size: float, calls: float) -> float:
        """The seconds for `calls` gathers, scatters or all-to-alls along `axis`, of `size` bytes in all."""
        along = self.axes[axis]
        hardware = self.work.hardware
        if along.size == 1 or not size:
            return 0.0
        span = max(stride * base for stride, base in along.digits)
        within_host = self.work.per_host % span == 0 or span < self.work.per_host >= self.axes["world"].size
        speed = hardware.near if within_host else hardware.far
        return size * (along.size - 1) / along.size / speed + calls * (along.size - 1) * hardware.latency

    def gathering(self, axis: str, size: float, calls: float) -> float:
        """The seconds that FSDP's gathers and scatters take, with their copies."""
        hardware = self.work.hardware
        return self.sending(axis, size, calls) + (self.axes[axis].size > 1) * hardware.copies * size / hardware.memory

    def computing(self, usage: Usage, share: float, by_position: int) -> float:
        """The seconds that a microbatch's forward pass computes for."""
        hardware = self.work.hardware
        products = (usage.products - usage.unsplit_products) * share + usage.unsplit_products / by_position
        written = (usage.written - usage.unsplit_written) * share + usage.unsplit_written / by_position
        rate = hardware.half_products if self.half else hardware.products
        attention = usage.attention * share / (hardware.attention if self.half else hardware.products)
        return self.rows * (products / rate + attention + written / hardware.memory)

    def exchanging(self, usage: Usage) -> float:
        """The seconds that a forward pass sends for. Tokens for split experts are also copied, in both directions."""
        sums = self.sums
        cp = self.layout.cp
        hidden = sums.widest.hidden / (2 if self.half else 1)
        routed = 2 * self.rows * usage.routed * sums.share / cp
        return (
            self.sending("tp", 2 * usage.regions * self.rows * hidden / cp, 2 * usage.regions)
            + self.sending("cp", self.rows * usage.exchanged * sums.share / cp, usage.regions)
            + self.sending("ep", routed, usage.regions * 1.5)
            + (self.layout.tp * self.layout.ep > 1) * routed / self.work.hardware.memory
        )

    def seconds(self) -> tuple[float, float]:
        """The seconds of a step if this stage is the slowest, and how many of them it spends computing."""
        sums = self.sums
        layout = self.layout
        hardware = self.work.hardware
        trace = self.work.trace
        layers = sums.kept + sums.again
        held = sums.dense + sums.root
        busy = sums.passes * self.computing(layers, sums.share, self.by_position) / layout.cp
        busy += self.computing(sums.again, sums.share, self.by_position) / layout.cp
        logits = trace.predictions * sums.tokens * self.is_last / layout.cp
        width = sums.widest.hidden / FLOAT / trace.length if trace.predictions else 0
        head = Usage(
            products=2 * logits * (sums.head / FLOAT / sums.tokens if sums.head else width), written=FLOAT * logits
        )
        busy += 3 * self.computing(sums.ends, 1, 1) + (3 if sums.head else 2) * self.computing(head, 1, 1)
        # However few its rows, a microbatch converts the weights, and adds to all the gradients.
        rewritten = 2 * (held + sums.experts).widened + self.whole_gradients * (self.microbatches > 1)
        rewritten += 0 if self.gathers_half else sums.passes * layers.copies * sums.share
        busy = max(busy + rewritten / hardware.memory, sums.layers * hardware.launch)
        each = busy + 2 * self.exchanging(layers) + self.exchanging(sums.again)
        each += 2 * self.sending("pp", self.rows * sums.widest.hidden / layout.cp / self.by_position, 1 / layout.pp)

        calls = sums.layers + 1
        dense = sums.dense.halved if self.gathers_half else sums.dense.weights
        gathers = 2 if layout.zero == 3 else 1 / self.microbatches if self.sums_once else 1
        fsdp = gathers * self.gathering("shard", dense + sums.root.weights / gathers, calls)
        fsdp += gathers * self.gathering("expert_shard", sums.experts.weights, calls)
        summing = self.gathering("shard", held.gradients, calls)
        summing += self.gathering("expert_shard", sums.experts.gradients, calls)
        own = held.gradients / self.shards
        own_experts = sums.experts.gradients / self.expert_shards
        parts = calls if self.shards > 1 else own / (FLOAT * BUCKET) + 1
        summing += 2 * (self.sending("replicas", own, parts) + self.sending("expert_replicas", own_experts, parts))
        if layout.pp == 1:  # They go beside a backward pass: each microbatch's, or the last one's.
            fsdp = fsdp + summing / (self.microbatches if self.sums_once or self.shards == 1 else 1)
            summing = 0
        # Even where they overlap, the first gather and the last sum do not.
        each = max(each, fsdp) + min(each, fsdp) / 10 if hardware.overlaps else each + fsdp
        stepping = (own + own_experts) / hardware.stepping
        turns = self.microbatches + layout.pp - 1
        return turns * each + summing + stepping, self.microbatches * busy + stepping
