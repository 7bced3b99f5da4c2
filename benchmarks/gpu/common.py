"""What the GPU benchmarks share: random models of real shapes, timing in turns, ceilings and table rows."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import transformers

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"

_LARGE = {"d_model": 1280, "encoder_layers": 32, "heads": 20}
WHISPERS = {
    "large-v3": {**_LARGE, "decoder_layers": 32},
    "large-v3-turbo": {**_LARGE, "decoder_layers": 4},
    "smoke": {"d_model": 32, "encoder_layers": 1, "heads": 2, "decoder_layers": 1, "max_source_positions": 20},
}
# large-v3's token ids.
END, START, ENGLISH, TRANSLATE, TRANSCRIBE, NO_TIMESTAMPS = 50257, 50258, 50259, 50359, 50360, 50364


def parser(text: str | None, sizes: Iterable[str]) -> argparse.ArgumentParser:
    """The arguments that every benchmark has."""
    transformers.logging.set_verbosity_error()
    result = argparse.ArgumentParser(description=text, formatter_class=argparse.RawDescriptionHelpFormatter)
    result.add_argument("size", choices=list(sizes), help="'smoke' is tiny, to try the script on a CPU")
    result.add_argument("--rounds", type=int, default=3)
    return result


def whisper_config(size: str) -> transformers.WhisperConfig:
    """The config of one of `WHISPERS`."""
    sizes = dict(WHISPERS[size])
    each = {"attention_heads": sizes.pop("heads"), "ffn_dim": 4 * sizes["d_model"]}
    return transformers.WhisperConfig(
        vocab_size=51866,
        num_mel_bins=128,
        decoder_start_token_id=START,
        begin_suppress_tokens=None,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), END),
        **{f"{stack}_{name}": value for stack in ("encoder", "decoder") for name, value in each.items()},
        **sizes,
    )


def random_model(kind: type, config: Any) -> Any:
    """The same fp32 weights at each call, made on the device."""
    torch.manual_seed(0)
    with DEVICE:
        return kind(config)


def random_features(config: Any, rows: int) -> torch.Tensor:
    """Full windows."""
    return torch.randn(rows, config.num_mel_bins, 2 * config.max_source_positions, device=DEVICE)


def seconds(work: Callable[[], object]) -> float:
    """The time of one call, with the device's queue drained before and after."""
    drain = torch.cuda.synchronize if ON_GPU else lambda: None
    drain()
    started = time.perf_counter()
    work()
    drain()
    return time.perf_counter() - started


def in_turns(works: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The median time of each of `works`, which take turns so that drift hits all alike."""
    times = [{name: seconds(work) for name, work in works.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in works}


def ceilings(dtype: torch.dtype) -> tuple[float, float]:
    """The measured operations a second of a large product, and bytes a second of a large read. Prints both."""
    side, count = (8192, 2**30) if ON_GPU else (128, 2**18)
    matrix, block = torch.randn(side, side, dtype=dtype, device=DEVICE), torch.ones(count, device=DEVICE)
    operations = 2 * side**3 / min(seconds(lambda: matrix @ matrix) for _ in range(10))
    bandwidth = block.nbytes / min(seconds(block.sum) for _ in range(10))
    name = torch.cuda.get_device_name() if ON_GPU else "CPU"
    report(f"{name}, ceilings", f"{operations / 1e12:.3g} TFLOP/s, {bandwidth / 1e12:.3g} TB/s read")
    return operations, bandwidth


def report(measure: str, found: str, target: str = "", met: bool | None = None) -> None:
    """Print a row of the table that gpu_check.py assembles. Off a GPU, no target counts as met or missed."""
    verdict = "" if met is None else "not on a GPU" if not ON_GPU else "met" if met else "MISSED"
    print(f"| {measure} | {found} | {target} | {verdict} |", flush=True)
