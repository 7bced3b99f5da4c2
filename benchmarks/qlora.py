"""What a rank holds of a base in 4 bits, beside one in bf16: python -m benchmarks.qlora [MODEL]"""

from __future__ import annotations

import sys

import peft

import shardwright as sw
from benchmarks.training_tools import MEGABYTE, in_processes, memory_bytes, start_measuring_memory, verdict
from shardwright.parallel.checkpoint.shards import local
from shardwright.store.four_bit import bitsandbytes

LAYOUTS = {"dp=2": sw.Layout(dp=2), "tp=2": sw.Layout(tp=2), "pp=2": sw.Layout(pp=2)}


def _held(name: str, layout: sw.Layout, frozen_dtype: str) -> tuple[int, int, int]:
    """The bytes of this rank's frozen linears and of all its frozen weights, and the peak of loading them."""
    bitsandbytes()
    options = sw.Options(frozen_dtype=frozen_dtype)
    lora = peft.LoraConfig(target_modules="all-linear")
    before = start_measuring_memory()
    model = sw.ParallelModel.from_pretrained(name, layout, options, lora=lora).module
    peak = memory_bytes() - before
    frozen = ((path, local(each)) for path, each in model.named_parameters() if not each.requires_grad)
    sizes = {path: each.untyped_storage().nbytes() for path, each in frozen}
    return sum(size for path, size in sizes.items() if path.endswith(".base_layer.weight")), sum(sizes.values()), peak


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    for label, layout in LAYOUTS.items():
        wide, narrow = (in_processes(2, _held, name, layout, each) for each in ("bf16", "nf4"))
        for place, what in enumerate(("frozen linears", "all frozen weights", "the peak of loading")):
            sizes = (", ".join(f"{rank[place] / MEGABYTE:,.1f}" for rank in ranks) for ranks in (narrow, wide))
            print("{}, {}: {} MB in nf4, and {} MB in bf16".format(label, what, *sizes))
        share = max(ours[0] / theirs[0] for ours, theirs in zip(narrow, wide, strict=True))
        verdict("the linears' share of bf16's bytes", share, 0.3, at_least=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
