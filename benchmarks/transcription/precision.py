"""What each type and quantisation costs in accuracy, and what it saves in size and time, on full windows.

    python benchmarks/transcription/precision.py accuracy CLIPS --sizes tiny base
    python benchmarks/transcription/precision.py speed CLIPS --clips 4

CLIPS is an audiofolder of English clips under 30 s. Agreement and KL divergence compare the next-token
distributions with those of the first variant, while every variant is fed that variant's greedy tokens.
"""

from __future__ import annotations

import argparse
import functools
import time
from pathlib import Path

import torch
from clips import Clip, print_header, print_row, read_clips, word_error_rate

import shardwright as sw
from shardwright.speech.audio import load_audio
from shardwright.speech.whisper.model.export import stored_tensors
from shardwright.speech.whisper.model.features import log_mel

VARIANTS = {
    "fp32": {"dtype": "fp32"},
    "bf16": {"dtype": "bf16"},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
    "int4-all": {"quantize": "int4", "quantize_scope": "all"},
}


def load(size: str, variant: str) -> sw.WhisperEngine:
    return sw.WhisperEngine.from_pretrained(size, "cpu", merge_padding=False, **VARIANTS[variant])


@torch.inference_mode()
def accuracy(size: str, variants: list[str], clips: list[Clip]) -> None:
    oracle: list[tuple[list[int], torch.Tensor]] = []
    for variant in variants:
        engine = load(size, variant)
        runtime, vocabulary = engine.model.runtime, engine.model.assets.vocabulary
        prompt, encode = vocabulary.prompt("en", "transcribe", False, []), runtime.encode
        texts, agreed, divergences = [], [], []
        for index, clip in enumerate(clips):
            features = log_mel(torch.from_numpy(load_audio(clip.path)), runtime.shape.mel_bins)[None]
            encoded = encode(features)
            runtime.encode = functools.partial(lambda result, _: result, encoded)  # The search reuses it.
            (tokens,) = engine.generate(features, "en")
            texts.append(vocabulary.decode(tokens))
            fed = torch.tensor([prompt + (tokens if variant == variants[0] else oracle[index][0])])
            slots = runtime.slots()
            ours = slots.feed(slots.add(encoded), fed)[0][0, len(prompt) - 1 :].log_softmax(1)
            if variant == variants[0]:
                oracle.append((tokens, ours))
            theirs = oracle[index][1]
            agreed.append(ours.argmax(1) == theirs.argmax(1))
            divergences.append((theirs.exp() * (theirs - ours)).sum(1))
        megabytes = sum(tensor.nbytes for tensor in stored_tensors(runtime, runtime.shape).values()) / 1e6
        matches = torch.cat(agreed)
        agreement = f"{100 * matches.float().mean():.1f} of {len(matches)}"
        cells = (f"{megabytes:.0f}", word_error_rate(clips, texts), agreement, f"{torch.cat(divergences).mean():.4f}")
        print_row(size, variant, len(clips), *cells)


def speed(size: str, variants: list[str], clips: list[Clip]) -> None:
    engines, seconds = [load(size, variant) for variant in variants], [0.0] * len(variants)
    for counted, clip in [(False, clips[0]), *((True, clip) for clip in clips)]:
        for index, engine in enumerate(engines):
            began = time.perf_counter()
            engine.transcribe(clip.path, "en", timestamps=False, temperature=0.0)
            seconds[index] += counted * (time.perf_counter() - began)
    print_row(size, *(f"{1e3 * total / len(clips):.0f}" for total in seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["accuracy", "speed"])
    parser.add_argument("speech", type=Path)
    parser.add_argument("--sizes", nargs="+", default=["tiny", "base", "small"])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--clips", type=int)
    arguments = parser.parse_args()
    if arguments.measure == "accuracy":
        print_header("Model", "Variant", "Clips", "MB", "WER % (95% interval)", "Top-1 agreement, % of tokens", "KL")
    else:
        print_header("ms a clip", *arguments.variants)
    for size in arguments.sizes:
        measure = accuracy if arguments.measure == "accuracy" else speed
        measure(size, arguments.variants, read_clips(arguments.speech, arguments.clips))


if __name__ == "__main__":
    main()
