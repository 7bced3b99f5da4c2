"""One contender in a process of its own. It reads requests and writes answers, as JSON lines.

The time runs from a file's name to its text, so reading the audio and computing the log-mel count for everyone.
"""

from __future__ import annotations

import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

Transcribe = Callable[[str, int, str], str]
"""From a path, a number of beams and a mode ("clip", "sequential" or "batched") to text."""


def temperatures(mode: str) -> tuple[float, ...]:
    """Sequential decoding keeps everyone's default retries: without them, one loop spreads to every later window."""
    return (0.0, 0.2, 0.4, 0.6, 0.8, 1.0) if mode == "sequential" else (0.0,)


def shardwright(model: str, threads: int, eager: bool = False) -> Transcribe:
    import torch

    import shardwright as sw

    torch.set_num_threads(threads)
    engine = sw.WhisperEngine.from_pretrained(model, "cpu", quantize="int8", compile=not eager, batch_size=8)

    def transcribe(path: str, beams: int, mode: str) -> str:
        options = {"timestamps": mode != "clip", "mode": "chunked" if mode == "batched" else None}
        return engine.transcribe(path, "en", beam_size=beams, temperature=temperatures(mode), **options).text

    return transcribe


def without_torch() -> None:
    """The converters brought torch and transformers. The peers would import them, at a cost that users need not pay."""
    sys.modules.update(torch=None, transformers=None)


def faster_whisper(model: str, threads: int) -> Transcribe:
    without_torch()
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    whisper = WhisperModel(model, device="cpu", compute_type="int8", cpu_threads=threads)

    def transcribe(path: str, beams: int, mode: str) -> str:
        runner = BatchedInferencePipeline(whisper) if mode == "batched" else whisper
        options = {"temperature": temperatures(mode), "best_of": 1, "without_timestamps": mode == "clip"}
        segments, _ = runner.transcribe(path, "en", beam_size=beams, **options)
        return "".join(segment.text for segment in segments)

    return transcribe


def openvino(model: str, threads: int) -> Transcribe:
    without_torch()
    import openvino_genai
    from faster_whisper.audio import decode_audio  # OpenVINO reads no audio files.

    pipeline = openvino_genai.WhisperPipeline(model, "CPU", INFERENCE_NUM_THREADS=threads)
    return lambda path, beams, mode: pipeline.generate(decode_audio(path), language="<|en|>", task="transcribe").texts[
        0
    ]


def transformers(model: str, threads: int) -> Transcribe:
    import torch
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    from shardwright.speech.audio import load_audio

    torch.set_num_threads(threads)
    processor = WhisperProcessor.from_pretrained(model)
    whisper = WhisperForConditionalGeneration.from_pretrained(model, dtype=torch.float32)

    def transcribe(path: str, beams: int, mode: str) -> str:
        features = processor(load_audio(path), sampling_rate=16000, return_tensors="pt").input_features
        tokens = whisper.generate(features, language="en", task="transcribe", num_beams=beams)
        return processor.batch_decode(tokens, skip_special_tokens=True)[0]

    return transcribe


CONTENDERS: dict[str, Callable[[str, int], Transcribe]] = {
    "Shardwright": shardwright,
    "Shardwright, eager": lambda model, threads: shardwright(model, threads, eager=True),
    "faster-whisper": faster_whisper,
    "OpenVINO GenAI": openvino,
    "transformers fp32": transformers,
}


def main() -> None:
    name, model, threads = sys.argv[1:]
    transcribe = CONTENDERS[name](model, int(threads))
    for line in sys.stdin:
        began = time.perf_counter()
        text = transcribe(*json.loads(line))
        seconds = time.perf_counter() - began
        peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
        print(json.dumps({"text": text, "seconds": seconds, "peak": peak}), flush=True)


if __name__ == "__main__":
    main()
