"""Training on one GPU beside stock transformers, on random weights of a real shape. Needs no network.

    python benchmarks/gpu/training.py large-v3
    python benchmarks/gpu/training.py llama-1b --compile

Every side has fp32 weights, bf16 products, SDPA, fused AdamW, the same batch of 8 and no recomputation. Liger Kernel
joins for Llama where it is installed. With --compile, every side has its layers compiled. Only one side is on the card
at a time.
"""

from __future__ import annotations

import gc
import importlib.util
from collections.abc import Callable
from typing import Any

import common
import torch
import transformers
from common import DEVICE, ON_GPU, report

import shardwright as sw

ROWS = 8
LABELS = 96
LLAMAS = {
    "llama-1b": ({"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}, 512),
    "smoke-llama": ({"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 256}, 16),
}

Step = Callable[[], torch.Tensor]


def workload(size: str) -> tuple[Callable[[], Any], dict[str, torch.Tensor]]:
    """A maker of the model, and a batch."""
    if size in LLAMAS:
        sizes, length = LLAMAS[size]
        kind = transformers.LlamaForCausalLM
        config = transformers.LlamaConfig(**sizes, num_key_value_heads=8, tie_word_embeddings=True)
        batch = dict.fromkeys(("input_ids", "labels"), torch.randint(config.vocab_size, (ROWS, length), device=DEVICE))
    else:
        kind, config = transformers.WhisperForConditionalGeneration, common.whisper_config(size)
        labels = torch.randint(common.END, (ROWS, LABELS if ON_GPU else 4), device=DEVICE)
        batch = {"input_features": common.random_features(config, ROWS), "labels": labels}
    config.use_cache = False
    return lambda: common.random_model(kind, config).train(), batch


def stepper(parameters: Any, forward_backward: Step) -> Step:
    """A whole optimiser step."""
    optimizer = torch.optim.AdamW(parameters, lr=1e-5, fused=True)

    def step() -> torch.Tensor:
        loss = forward_backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def stock(model: Any, batch: dict[str, torch.Tensor], compile: bool) -> Step:
    for layer in model.modules() if compile else ():
        if isinstance(layer, transformers.modeling_layers.GradientCheckpointingLayer):
            layer.compile()

    def forward_backward() -> torch.Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        return loss.detach()

    return stepper(model.parameters(), forward_backward)


def liger(model: Any, batch: dict[str, torch.Tensor], compile: bool) -> Step:
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    # It patches transformers for the whole process, so it runs last.
    apply_liger_kernel_to_llama(model=model)
    return stock(model, batch, compile)


def ours(model: Any, batch: dict[str, torch.Tensor], compile: bool) -> Step:
    parallel = sw.parallelize(model, options=sw.Options(precision="bf16", compile=compile))
    return stepper(parallel.parameter_groups(), lambda: parallel.forward_backward(batch))


def main() -> None:
    parser = common.parser(__doc__, [*common.WHISPERS, *LLAMAS])
    parser.add_argument("--compile", action="store_true", help="compile the layers, on every side")
    arguments = parser.parse_args()
    build, batch = workload(arguments.size)
    common.ceilings(torch.bfloat16)
    title = f"{arguments.size} training" + ", all compiled" * arguments.compile
    sides = {"stock": stock, "ours": ours}
    if arguments.size in LLAMAS and ON_GPU and importlib.util.find_spec("liger_kernel"):
        sides["liger"] = liger
    elif arguments.size in LLAMAS:
        report(f"{title}, Liger Kernel", "not run: it needs a GPU and the liger-kernel package")

    # Two full-size models with their activations would not fit one card, so the sides run in turn, twice over.
    times, peaks, losses = {name: [] for name in sides}, {}, {}
    for name in [*["stock", "ours"] * 2, *sides.keys() - {"stock", "ours"}]:
        make = lambda side=sides[name]: side(build(), batch, arguments.compile)  # noqa: E731
        times[name], peaks[name], losses[name] = measure(make, arguments.rounds, times[name])
    assert abs(losses["ours"] / losses["stock"] - 1) < 1e-2, losses
    for name in sides.keys() - {"stock"}:
        ratio, judged = min(times["stock"]) / min(times[name]), name == "ours"
        found = f"{ratio:.2f}x ({ROWS / min(times[name]):.1f} samples/s)"
        report(f"{title}, {name} against stock", found, *(("1.4x", ratio >= 1.4) if judged else ()))
        if ON_GPU:
            saved = 1 - peaks[name] / peaks["stock"]
            found = f"{saved:.0%} less ({peaks[name] / 2**30:.1f} GiB)"
            report(f"{title}, {name}, peak memory", found, *(("25% less", saved >= 0.25) if judged else ()))


def measure(make: Callable[[], Step], rounds: int, times: list[float]) -> tuple[list[float], int, float]:
    """`times` with this side's step times added, its peak memory, and its third step's loss."""
    torch.compiler.reset()
    gc.collect()
    step = make()
    loss = [float(step()) for _ in range(3)][-1]
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    times = [*times, *(common.seconds(step) for _ in range(rounds))]
    return times, torch.cuda.max_memory_allocated() if ON_GPU else 0, loss


if __name__ == "__main__":
    main()
