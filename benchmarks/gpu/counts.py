"""Counts of what wastes a GPU's time, taken on a CPU: python -m benchmarks.gpu.counts

The first three are on fake tensors of large-v3's shape. Shapes do not depend on depth, so they are counted on two
layers in training, and on whisper-tiny's real search through a recording.
"""

from __future__ import annotations

import argparse
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import shardwright as sw
from benchmarks.gpu.common import END, whisper_config
from benchmarks.gpu.pretend import GPU, pretend_gpu
from benchmarks.rehearsal import FakeFloats
from shardwright.parallel.api.planning import plan_and_rewrite
from shardwright.parallel.rewrite.skeleton import build_skeleton
from shardwright.parallel.trees import tensors_in
from shardwright.speech.audio import SAMPLE_RATE, load_audio
from shardwright.speech.vad.voice_filter import VoiceFilter
from shardwright.speech.vad.windows import WindowCutter
from shardwright.speech.whisper.model import Runtime, RuntimeOptions

ROWS, WINDOWS, BEAMS = 8, 16, 5
TALK = Path(__file__).parents[2] / "examples" / "talk" / "talk.ogg"
Whisper = transformers.WhisperForConditionalGeneration


class Operators(TorchDispatchMode):
    """Counts operators, views among them, and the bytes of the new tensors that they make out of `watched`."""

    def __init__(self, watched: torch.Tensor | None = None) -> None:
        super().__init__()
        self.counts, self.copied = Counter[str](), 0
        self._storage = None if watched is None else watched.untyped_storage()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        self.counts[str(function)] += function.namespace == "aten"
        if "attention" not in str(function) and any(t.untyped_storage() is self._storage for t in tensors_in(args)):
            self.copied += sum(t.nbytes for t in tensors_in(result) if t.untyped_storage() is not self._storage)
        return result


def batch_of(config: Any, length: int) -> dict[str, torch.Tensor]:
    """On the host, as a loader gives it."""
    features = torch.empty(ROWS, config.num_mel_bins, 2 * config.max_source_positions)
    return {"input_features": features, "labels": torch.randint(END, (ROWS, length))}


def trained(config: Any, layout: sw.Layout, work: Callable[[sw.ParallelModel, Any], Any]) -> Any:
    model = build_skeleton(config, Whisper)
    with pretend_gpu() as gpu:
        rewritten = plan_and_rewrite(model, None, layout, sw.Options(), alone=False)
        with FakeFloats():
            return work(sw.ParallelModel(model, rewritten, allocate=True).train(), gpu)


def training_step(config: Any) -> tuple[int, int, dict[int, tuple[int, int]]]:
    """Our operators and stock's, in a step with clipping, and by microbatches our host waits and all."""

    def ours(parallel: sw.ParallelModel, gpu: Any) -> tuple[int, tuple[int, int]]:
        batch = batch_of(config, 96)
        gpu.waits.clear()
        with Operators() as operators:
            parallel.forward_backward(batch)
            parallel.clip_grad_norm_(1.0)
        return operators.counts.total(), (gpu.own_waits().total(), gpu.waits.total())

    found = {count: trained(config, sw.Layout(microbatches=count), ours) for count in (1, 4)}
    with FakeTensorMode():
        stock = Whisper(config).train()
        batch = batch_of(config, 96)
        with Operators() as operators:
            stock(**batch, use_cache=False).loss.backward()
            gradients = [parameter.grad for parameter in stock.parameters() if parameter.grad is not None]
            # What clip_grad_norm_ runs on a GPU. It takes a slower path for fake tensors.
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            torch._foreach_mul_(gradients, (1.0 / (norm + 1e-6)).clamp(max=1.0))
    return found[1][0], operators.counts.total(), {count: waits for count, (_, waits) in found.items()}


def training_shapes(config: Any, steps: int) -> tuple[int, int]:
    """The attention shapes that cuDNN may plan for, and all of them, over batches of ragged labels."""

    def run(parallel: sw.ParallelModel, gpu: Any) -> tuple[int, int]:
        for length in np.random.default_rng(0).integers(20, 60, steps).tolist():
            parallel.forward_backward(batch_of(config, length))
        return len(gpu.planned), len(gpu.attention)

    return trained(config, sw.Layout(), run)


def cache_copied(config: Any) -> int:
    """The bytes of the self-attention cache that one token's step copies."""
    with FakeTensorMode(allow_non_fake_inputs=True), pretend_gpu(), torch.no_grad():
        runtime = Runtime.from_model(Whisper(config), RuntimeOptions(device=GPU, cuda_graphs=False))
        slots = runtime.slots(BEAMS)
        slots.add(runtime.encode(torch.empty(1, config.num_mel_bins, 2 * config.max_source_positions)) * WINDOWS)
        with Operators(slots._buffers.self_kv) as operators:
            slots.step()
    return operators.copied


def file_shapes(audio: np.ndarray) -> tuple[int, int]:
    """As `training_shapes`, over a recording in both modes, with word times, and in its language unknown."""
    with pretend_gpu() as gpu:
        engine = sw.WhisperEngine.from_pretrained("openai/whisper-tiny", dtype="fp32", cuda_graphs=False)
        for mode in ("sequential", "chunked"):
            engine.transcribe(audio, mode=mode, word_timestamps=True)
    return len(gpu.planned), len(gpu.attention)


def cutting_speed(audio: np.ndarray) -> float:
    """The times real time at which one thread finds the speech in a recording, and cuts it into windows."""
    cutter = WindowCutter(30 * SAMPLE_RATE, gate=True, at_pauses=True, voice=VoiceFilter(careful=True))
    began = time.perf_counter()
    for start in range(0, len(audio), SAMPLE_RATE):
        cutter.append(audio[start : start + SAMPLE_RATE])
        while not cutter.needs_audio:
            cutter.cut()
    return cutter.seek / SAMPLE_RATE / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", nargs="?", default=TALK, help="It is repeated to 67 s, and to ten minutes.")
    audio, config = load_audio(parser.parse_args().recording), whisper_config("large-v3")
    ours, stock, waits = training_step(config)
    print(f"Operators in a training step with clipping: {ours:,}, {ours / stock:.2f} times stock's {stock:,}")
    for count, (own, every) in waits.items():
        print(f"Host waits in a step of {count} microbatch(es): {own}, and {every - own} in transformers' forward")
    print(f"Cache copied for a token, {WINDOWS} windows of {BEAMS} beams: {cache_copied(config):,} bytes")
    config.update({"encoder_layers": 2, "decoder_layers": 2})
    shapes = {"100 training steps": training_shapes(config, 100)}
    shapes["a long file"] = file_shapes(np.resize(audio, 67 * SAMPLE_RATE))
    for name, (planned, met) in shapes.items():
        print(f"Attention shapes in {name}: {planned} that cuDNN may plan for, of {met}")
    print(f"Voice detection and cutting: {cutting_speed(np.resize(audio, 600 * SAMPLE_RATE)):,.0f} times real time")


if __name__ == "__main__":
    main()
