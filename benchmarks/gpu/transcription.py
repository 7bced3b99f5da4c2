"""GPU transcription beside transformers, in fp16, on random weights of a real shape. Needs no network.

    python benchmarks/gpu/transcription.py large-v3 single

Each side takes the same log-mel windows and writes exactly 100 tokens for each: the end token's weights are zero,
so it never wins. Random weights give no WER; the GPU tests check the results. The engine's `compile` is set
only beside compiled transformers. `ready` is meant for a new process, once another part has filled Triton's cache.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import common
import torch
import transformers
from common import DEVICE, END, ON_GPU, report

from shardwright import WhisperEngine

DTYPE = torch.float16 if ON_GPU else torch.float32
PARTS = ["single", "static", "batch", "static_batch", "beams", "quantized", "ready"]
TOKENS = 100 if ON_GPU else 5
ENGINES = {"default": {}, "compile": {"compile": ON_GPU}}
QUANTIZED = {kind: {"compile": ON_GPU, "quantize": kind, "quantize_scope": "decoder"} for kind in ("int8", "int4")}


class Bench:
    """One model, and ways to run it."""

    def __init__(self, size: str, rounds: int) -> None:
        self.size, self.rounds, self.config = size, rounds, common.whisper_config(size)
        self.model = common.random_model(transformers.WhisperForConditionalGeneration, self.config).to(DTYPE).eval()
        self.model.generation_config.update(is_multilingual=True)
        names = {END: "endoftext", common.START: "startoftranscript", common.ENGLISH: "en"}
        names |= {common.TRANSLATE: "translate", common.TRANSCRIBE: "transcribe"}
        names |= {common.NO_TIMESTAMPS - 2: "startofprev", common.NO_TIMESTAMPS: "notimestamps"}
        special = [f"<|{names.get(token, token)}|>" for token in range(END, common.NO_TIMESTAMPS + 1)]
        vocabulary = {name: token for token, name in enumerate([*map(str, range(END)), *special])}
        self.tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[])
        self.tokenizer.add_tokens(special, special_tokens=True)

    def ours(self, features: torch.Tensor, placement: dict[str, Any], beams: int = 1) -> Callable[[], object]:
        """A warmed-up call of the engine."""
        engine = WhisperEngine(self.model, self.tokenizer, batch_size=len(features), dtype=DTYPE, **placement)
        search = {"beam_size": beams, "max_new_tokens": TOKENS}
        run = functools.partial(engine.generate, features, "en", **search)
        assert {len(row) for row in run()} == {TOKENS}
        return run

    def theirs(self, features: torch.Tensor, static: bool = False) -> Callable[[], object]:
        """A warmed-up call of transformers' search, without the long-form logic around it, which only adds time."""
        model = copy.deepcopy(self.model) if static else self.model
        prompt = [common.START, common.ENGLISH, common.TRANSCRIBE, common.NO_TIMESTAMPS]
        if static and ON_GPU:
            model.forward = torch.compile(model.forward, mode="reduce-overhead", fullgraph=True)
        run = functools.partial(
            transformers.GenerationMixin.generate,
            model,
            features.to(DTYPE),
            decoder_input_ids=torch.tensor([prompt] * len(features), device=DEVICE),
            max_new_tokens=TOKENS,
            **({"cache_implementation": "static", "disable_compile": True} if static else {}),
        )
        for _ in range(3 if static else 1):
            assert run().shape[1] == len(prompt) + TOKENS
        return run

    def floor(self, windows: int) -> float:
        """The encoder and cross projections at the peak rate, and each step's weights and caches at memory speed."""
        operations, bandwidth = common.ceilings(DTYPE)
        config, width, positions = self.config, self.config.d_model, self.config.max_source_positions
        per_position = config.encoder_layers * (12 * width + 2 * positions) + config.decoder_layers * 2 * width
        weights = (config.decoder_layers * 14 * width + config.vocab_size) * width
        cross = windows * config.decoder_layers * 2 * positions * width
        encoder = windows * 2 * positions * width * per_position / operations
        return encoder + TOKENS * (weights + cross) * DTYPE.itemsize / bandwidth

    def race(
        self, windows: int, engines: dict[str, Any], static: bool, factor: float | None, share: float | None
    ) -> None:
        """Each of `engines` must be `factor` times as fast as transformers, and reach `share` of the floor's speed."""
        features, floor = common.random_features(self.config, windows), self.floor(windows)
        works = {name: self.ours(features, placement) for name, placement in engines.items()}
        times = common.in_turns(works | {"peer": self.theirs(features, static)}, self.rounds)
        peer = "transformers" + ", static and compiled" * static
        for name in engines:
            title, took, ratio = f"{self.size}, batch {windows}, {name}", times[name], times["peer"] / times[name]
            target = (f"{factor}x", ratio >= factor) if factor else ()
            report(f"{title}, against {peer}", f"{ratio:.2f}x ({took * 1e3:.0f} ms)", *target)
            target = (f"{share:.0%}", floor / took >= share) if share else ()
            report(f"{title}, share of the floor's speed", f"{floor / took:.0%}", *target)

    def single(self) -> None:
        self.race(1, {"default": {}}, static=False, factor=8, share=None)

    def static(self) -> None:
        self.race(1, ENGINES, static=True, factor=2, share=None)

    def batch(self) -> None:
        self.race(32, {"default": {}}, static=False, factor=4, share=0.6)

    def static_batch(self) -> None:
        self.race(32, ENGINES, static=True, factor=None, share=0.6)

    def beams(self) -> None:
        features = common.random_features(self.config, 8)
        for name, placement in ENGINES.items():
            times = common.in_turns({str(n): self.ours(features, placement, n) for n in (1, 5)}, self.rounds)
            ratio = times["5"] / times["1"]
            report(f"{self.size}, batch 8, {name}, time of beam 5 over greedy", f"{ratio:.2f}", "at most 2", ratio <= 2)

    def quantized(self) -> None:
        features = common.random_features(self.config, 1)
        engines = {"fp16": ENGINES["compile"], **QUANTIZED}
        times = common.in_turns({name: self.ours(features, each) for name, each in engines.items()}, self.rounds)
        for name in QUANTIZED:
            ratio = times["fp16"] / times[name]
            report(f"{self.size}, batch 1, {name} decoder against fp16", f"{ratio:.2f}x", "over 1x", ratio > 1)

    def ready(self) -> None:
        took = common.seconds(lambda: self.ours(common.random_features(self.config, 1), ENGINES["compile"]))
        report(f"{self.size}, compile, from loaded weights to first text", f"{took:.1f} s", "under 15 s", took < 15)


if __name__ == "__main__":
    parser = common.parser(__doc__, common.WHISPERS)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    arguments = parser.parse_args()
    bench = Bench(arguments.size, arguments.rounds)
    for part in arguments.parts:
        getattr(bench, part)()
