"""The estimates of `choose_layout` beside measurements, one thread a rank: python -m benchmarks.choosing [PART...]"""

from __future__ import annotations

import argparse
import dataclasses
import os
import statistics
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import peft
import torch
import transformers

import shardwright as sw
from benchmarks.training_tools import MEGABYTE, in_processes, memory_bytes, seconds, start_measuring_memory, verdict
from shardwright.parallel.autolayout.report import flags_of
from shardwright.parallel.autolayout.search import ANY_COUNT, Budget, LayoutSearch
from shardwright.parallel.layout import world_size
from shardwright.parallel.rewrite.skeleton import build_skeleton, core_of

_TEXT = dict(hidden_size=384, num_hidden_layers=4, num_attention_heads=6, vocab_size=16384, eos_token_id=0)
_SIZES = {"layers": 2, "attention_heads": 6, "ffn_dim": 1536}
# Random weights. The widths are whisper-tiny's.
MODELS = {
    "Llama": ("LlamaForCausalLM", _TEXT | dict(intermediate_size=1024, num_key_value_heads=2)),
    "wide Llama": ("LlamaForCausalLM", _TEXT | dict(hidden_size=1152, intermediate_size=3072, num_key_value_heads=2)),
    "OLMoE": ("OlmoeForCausalLM", _TEXT | dict(intermediate_size=192, num_experts=32, num_experts_per_tok=4)),
    "Whisper": (
        "WhisperForConditionalGeneration",
        {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in _SIZES.items()},
    ),
    "GPT-2": ("GPT2LMHeadModel", dict(n_embd=384, n_layer=4, n_head=6, attn_pdrop=0.0)),
    "BERT": ("BertForMaskedLM", _TEXT | dict(intermediate_size=1536)),
}
L = sw.Layout
# The model, the rows, their tokens, the layout and the options. A frozen_dtype brings LoRA.
RUNS = [
    ("Llama", 4, 512, L(), {}),
    ("Llama", 2, 2048, L(tp=2, sequence_parallel=True), {}),
    ("Llama", 2, 1024, L(tp=2), {}),
    ("Llama", 1, 4096, L(cp=2), {}),
    ("Llama", 4, 1024, L(dp=2), {"recompute": 1}),
    ("Llama", 8, 256, L(pp=2, microbatches=4), {}),
    ("OLMoE", 4, 512, L(dp=2, ep=2), {}),
    ("OLMoE", 4, 256, L(dp=2, zero=2), {}),
    ("Whisper", 2, 96, L(tp=2), {}),
    ("Whisper", 4, 96, L(pp=2), {}),
    ("Whisper", 2, 96, L(dp=2, zero=0), {}),
    ("GPT-2", 4, 256, L(dp=2), {}),
    ("BERT", 4, 512, L(tp=2), {"recompute": 0.5}),
    ("Llama", 8, 256, L(dp=2, microbatches=4), {}),
    ("wide Llama", 2, 128, L(), {"frozen_dtype": "nf4"}),
    ("wide Llama", 4, 256, L(dp=2, microbatches=2), {"frozen_dtype": "nf4", "precision": "bf16"}),
    ("wide Llama", 2, 256, L(pp=2), {"frozen_dtype": "nf4", "recompute": 1}),
    ("wide Llama", 1, 256, L(tp=2), {"frozen_dtype": "bf16"}),
    ("wide Llama", 2, 256, L(dp=2), {"frozen_dtype": "bf16", "precision": "bf16"}),
    ("OLMoE", 1, 256, L(), {"frozen_dtype": "nf4"}),
]
PAIRS = [L(dp=2, zero=0), L(dp=2), L(tp=2), L(tp=2, sequence_parallel=True), L(pp=2)]
RACES = [
    ("Whisper", 4, 96, PAIRS),
    ("Llama", 4, 512, [*PAIRS, L(cp=2, zero=0)]),
    ("OLMoE", 4, 512, [*PAIRS, L(dp=2, ep=2, zero=0)]),
]
# Llama 3.1's width, MLP, layers and heads; and the devices and rows of torchtitan's published runs.
LARGE = {"8B": (4096, 14336, 32, 32, 8, 16), "70B": (8192, 28672, 80, 64, 256, 512)}
LARGE["405B"] = (16384, 53248, 126, 128, 512, 128)


def config_of(name: str, **changes: Any) -> tuple[Any, Any]:
    kind = getattr(transformers, MODELS[name][0])
    return kind.config_class(**MODELS[name][1] | changes), kind


def large_config(name: str) -> Any:
    sizes = zip(
        ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"), LARGE[name], strict=False
    )
    return transformers.LlamaConfig(
        **dict(sizes), num_key_value_heads=8, vocab_size=128256, architectures=["LlamaForCausalLM"]
    )


def _adapted(model: Any, options: sw.Options) -> Any:
    if not options.frozen_dtype:
        return model
    names = ["q_proj", "k_proj", "v_proj", "o_proj"]
    names += ["gate_proj", "up_proj", "down_proj"] if model.config.model_type == "llama" else []
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=names))


def _search(name: str, processes: int, rows: int, length: int, options: sw.Options) -> LayoutSearch:
    budget = Budget(processes=processes, memory="8GB", batch_size=rows, sequence_length=length, device="cpu")
    with torch.device("meta"):
        model = core_of(_adapted(build_skeleton(*config_of(name)), options))
    return LayoutSearch(model, budget, options)


def _stepper(name: str, layout: sw.Layout, options: sw.Options, **changes: Any) -> Any:
    config, kind = config_of(name, **changes)
    model = _adapted(kind(config), options)
    parallel = sw.parallelize(model, layout, dataclasses.replace(options, self_check=False)).train()
    optimizer = torch.optim.AdamW(parallel.parameter_groups(), lr=1e-5, fused=True)

    def step(rows: int, length: int) -> None:
        generator = torch.Generator().manual_seed(parallel.dp_rank)
        ids = torch.randint(2, config.vocab_size, (rows // layout.dp, length), generator=generator)
        sound = {"input_features": torch.randn(len(ids), 80, 3000, generator=generator)} if name == "Whisper" else None
        parallel.forward_backward((sound or {"input_ids": ids}) | {"labels": ids})
        optimizer.step()
        optimizer.zero_grad()

    return step


def _warm_up(layout: sw.Layout, options: sw.Options) -> None:
    """Make the code, the collectives' buffers and the BLAS's resident before the clock starts."""
    name = "OLMoE" if layout.ep > 1 else "Llama"
    _stepper(name, layout, options, num_hidden_layers=2, vocab_size=256, num_experts=4)(4, 64)


def _peak(name: str, rows: int, length: int, layout: sw.Layout, options: sw.Options) -> int:
    _warm_up(layout, options)
    before = start_measuring_memory()
    step = _stepper(name, layout, options)
    step(layout.dp, 8)  # AdamW makes its state.
    start_measuring_memory()
    step(rows, length)
    return memory_bytes() - before


def memory() -> None:
    """The peak of the fullest rank in a step, above what it held before it had a model."""
    worst = 0.0
    for name, rows, length, layout, changes in RUNS:
        options = sw.Options(**changes)
        found = _search(name, world_size(layout), rows, length, options).estimate(layout, options)
        peak = max(in_processes(world_size(layout), _peak, name, rows, length, layout, options))
        worst = max(worst, abs(found.memory / peak - 1))
        sizes = f"{found.memory / MEGABYTE:,.0f} MB estimated, {peak / MEGABYTE:,.0f} measured"
        run = ", ".join(filter(None, [name, options.frozen_dtype, options.precision, f"{rows} x {length}"]))
        print(f"{run}, {flags_of(found)}: {sizes} ({found.memory / peak - 1:+.0%})", flush=True)
    verdict("worst error", worst, 0.15, at_least=False)


def _times(name: str, rows: int, length: int, layouts: Sequence[sw.Layout]) -> list[float]:
    steps = [partial(_stepper(name, layout, sw.Options()), rows, length) for layout in layouts]
    return [statistics.median(each) for each in zip(*[list(map(seconds, steps)) for _ in range(10)][1:], strict=True)]


def speed() -> None:
    """The choice for two processes, beside the others in turns."""
    for name, rows, length, layouts in RACES:
        search = _search(name, 2, rows, length, sw.Options())
        layouts = list(dict.fromkeys([search.best(1)[0].layout, *layouts]))
        times = in_processes(2, _times, name, rows, length, layouts)[0]
        for layout, taken in zip(layouts, times, strict=True):
            found = search.estimate(layout, sw.Options())
            print(f"{name}, {flags_of(found)}: {found.seconds:.2f} s estimated, {taken:.2f} measured", flush=True)
        verdict(f"{name}, the choice's time over the best", times[0] / min(times), 1.1, at_least=False)


def _activations(layout: sw.Layout) -> int:
    _warm_up(layout, sw.Options())
    step = _stepper("Llama", layout, sw.Options(), num_hidden_layers=8, vocab_size=2048)
    step(1, 8)
    before = start_measuring_memory()
    step(1, 8192)
    return memory_bytes() - before


def context() -> None:
    """What a step on one row of 8,192 tokens adds to a rank's memory."""
    alone, split = (max(in_processes(cp, _activations, sw.Layout(cp=cp, zero=0))) for cp in (1, 2))
    print(f"One process: {alone / MEGABYTE:,.0f} MB; cp=2: {split / MEGABYTE:,.0f} MB a rank")
    verdict("activation memory at cp=2", split / alone, 0.6, at_least=False)


def large() -> None:
    """Calculated choices for Llama 3.1 on H100s, in bf16, with rows of 8,192 tokens."""
    for name, processes, rows in [*((name, *sizes[4:]) for name, sizes in LARGE.items()), ("405B", 1024, 256)]:
        start = time.perf_counter()
        budget = Budget(
            processes=processes,
            memory="80GiB",
            batch_size=rows,
            sequence_length=8192,
            device="cuda",
            microbatches=ANY_COUNT,
        )
        best = LayoutSearch(build_skeleton(large_config(name)), budget, sw.Options(precision="bf16")).best(1)[0]
        taken = time.perf_counter() - start
        print(f"{name} on {processes}, {rows} rows: {flags_of(best)}; {best.memory / 1e9:.0f} GB, {best.seconds:.1f} s")
    verdict("seconds to choose for 405B on 1,024", taken, 10, at_least=False)


def main() -> None:
    parts = {part.__name__: part for part in (memory, context, speed, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; default: all but speed")
    names = parser.parse_args().parts or ["memory", "context", "large"]
    if "speed" not in names:  # The ranks then return each freed tensor to the system, so that it is not counted.
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    elif {"memory", "context"} & set(names):
        parser.error("speed needs the usual allocator, so run it alone")
    for name in names:
        parts[name]()


if __name__ == "__main__":
    main()
