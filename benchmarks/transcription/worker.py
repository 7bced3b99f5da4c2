"""One contender in a process of its own. It reads requests and writes answers, as JSON lines.

The time runs from a file's name to its text, so reading the audio and computing the log-mel count for everyone.
Everyone is told the language, and writes timestamps.
"""

from __future__ import annotations

import json
import os
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

Transcribe = Callable[[str, int, str], str]
"""From a path, a number of beams and a mode ("clip", "detect", or one of `MODES` or `DETECTORS`) to text."""

MODES = {"default": None, "sequential": "sequential", "chunked": "chunked"}
"""For long audio, with our name for each. The peers' default is sequential."""

DETECTORS = {"filtered": {"vad_filter": True}, "unfiltered": {"vad_filter": False}}
"""The default mode, with these options in place of a contender's default."""

SAMPLES_A_POSITION = 320
POSITIONS = 1500
MARGIN = 64
"""The positions of silence that whisper.cpp keeps after a clip when it cuts the window."""


def temperatures(mode: str) -> tuple[float, ...]:
    """Everyone in a table retries alike.

    OpenVINO cannot retry, nor can faster-whisper in batches, so on clips and in chunks nobody does. Sequential decoding
    keeps the default retries: without them, one loop spreads to every later window.
    """
    return (0.0, 0.2, 0.4, 0.6, 0.8, 1.0) if mode in ("default", "sequential", *DETECTORS) else (0.0,)


def shardwright(model: str, threads: int, **options: object) -> Transcribe:
    import torch

    import shardwright as sw

    torch.set_num_threads(threads)
    engine = sw.WhisperEngine.from_pretrained(model, "cpu", quantize="int8", **options)

    def transcribe(path: str, beams: int, mode: str) -> str:
        options = {"timestamps": True, "mode": MODES.get(mode), **DETECTORS.get(mode, {})}
        language = None if mode == "detect" else "en"
        return engine.transcribe(path, language, beam_size=beams, temperature=temperatures(mode), **options).text

    return transcribe


def released(model: str, threads: int) -> Transcribe:
    """An earlier release, from the source that PYTHONPATH names."""
    import shardwright as sw

    source = Path(os.environ["PYTHONPATH"])
    if not Path(sw.__file__).is_relative_to(source):
        sys.exit(f"Wanted the release in {source}, and imported {sw.__file__}.")
    if not any(source.rglob("native/lib/*.so")):  # It would go on without its kernels, and flatter us.
        sys.exit(f"Run `make kernels` in {source.parent} first.")
    return shardwright(model, threads)


def without_torch() -> None:
    """The converters brought torch and transformers. The peers would import them, at a cost that users need not pay."""
    sys.modules.update(torch=None, transformers=None)


def faster_whisper(model: str, threads: int) -> Transcribe:
    without_torch()
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    whisper = WhisperModel(model, device="cpu", compute_type="int8", cpu_threads=threads)

    def transcribe(path: str, beams: int, mode: str) -> str:
        runner = BatchedInferencePipeline(whisper) if mode == "chunked" else whisper
        options = {"temperature": temperatures(mode), "best_of": 1, "without_timestamps": False}
        segments, _ = runner.transcribe(path, "en", beam_size=beams, **options, **DETECTORS.get(mode, {}))
        return "".join(segment.text for segment in segments)

    return transcribe


def openvino(model: str, threads: int) -> Transcribe:
    without_torch()
    import openvino_genai
    from faster_whisper.audio import decode_audio  # OpenVINO reads no audio files.

    pipeline = openvino_genai.WhisperPipeline(model, "CPU", INFERENCE_NUM_THREADS=threads)

    def transcribe(path: str, beams: int, mode: str) -> str:
        result = pipeline.generate(decode_audio(path), language="<|en|>", task="transcribe", return_timestamps=True)
        return result.texts[0]

    return transcribe


def whisper_cpp(model: str, threads: int, cut: bool = False) -> Transcribe:
    without_torch()
    from faster_whisper.audio import decode_audio  # pywhispercpp would start ffmpeg for each file.
    from pywhispercpp.model import Model

    # Its flash attention reads on to a multiple of 256 positions with no mask. Past a cut lie an earlier clip's keys.
    context = {"flash_attn": False} if cut else None
    options = {"language": "en", "n_threads": threads, "temperature_inc": 0.0, "print_progress": False}
    whisper = Model(f"{model}/q8_0.bin", redirect_whispercpp_logs_to=None, context_params=context, **options)

    def transcribe(path: str, beams: int, mode: str) -> str:
        audio = decode_audio(path)
        positions = min(len(audio) // SAMPLES_A_POSITION + MARGIN, POSITIONS) if cut else 0
        return " ".join(segment.text for segment in whisper.transcribe(audio, audio_ctx=positions))

    return transcribe


def transformers(model: str, threads: int) -> Transcribe:
    import torch
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    from shardwright.speech.audio import load_audio

    torch.set_num_threads(threads)
    processor = WhisperProcessor.from_pretrained(model)
    whisper = WhisperForConditionalGeneration.from_pretrained(model, dtype=torch.float32)

    def transcribe(path: str, beams: int, mode: str) -> str:
        features = processor(load_audio(path), sampling_rate=16000, return_tensors="pt").input_features
        tokens = whisper.generate(features, language="en", task="transcribe", num_beams=beams, return_timestamps=True)
        return processor.batch_decode(tokens, skip_special_tokens=True)[0]

    return transcribe


def defaults(model: str, threads: int) -> Transcribe:
    """Any of our models, with no options. For it and the next two, the mode is the language."""
    import shardwright as sw

    engine = sw.SpeechEngine.from_pretrained(model, "cpu")
    return lambda path, beams, language: engine.transcribe(path, language).text


def stock(model: str, threads: int) -> Transcribe:
    """Parakeet or Granite in transformers, in fp32. Granite's own features would need torchaudio."""
    import torch
    import transformers

    from shardwright.speech.audio import load_audio
    from shardwright.speech.conformer.features import GraniteFeatures

    (architecture,) = transformers.AutoConfig.from_pretrained(model).architectures
    network = getattr(transformers, architecture).from_pretrained(model, dtype=torch.float32)
    is_granite = architecture.startswith("Granite")
    processor = (transformers.AutoTokenizer if is_granite else transformers.AutoProcessor).from_pretrained(model)

    def transcribe(path: str, beams: int, language: str) -> str:
        samples = torch.from_numpy(load_audio(path))
        if is_granite:
            found = network.generate(GraniteFeatures(80, samples.device)(samples)[None])
        else:
            found = network.generate(**processor(samples, sampling_rate=16000))
        return processor.batch_decode(getattr(found, "sequences", found), skip_special_tokens=True)[0]

    return transcribe


def exported_parakeet(model: str, threads: int, runtime: str) -> Transcribe:
    without_torch()
    import parakeet_peers
    from faster_whisper.audio import decode_audio

    load = partial(getattr(parakeet_peers, f"on_{runtime}"), threads=threads)
    parakeet = parakeet_peers.Parakeet(Path(model), load)
    return lambda path, beams, language: parakeet(decode_audio(path))


CONTENDERS: dict[str, Callable[[str, int], Transcribe]] = {
    "ours": shardwright,
    "full-windows": partial(shardwright, merge_padding=False),
    "torch": partial(shardwright, compile=False),
    "export": shardwright,
    "released": released,
    "faster-whisper": faster_whisper,
    "openvino": openvino,
    "whisper.cpp": whisper_cpp,
    "whisper.cpp-cut": partial(whisper_cpp, cut=True),
    "transformers": transformers,
    "defaults": defaults,
    "stock": stock,
    "onnxruntime-parakeet": partial(exported_parakeet, runtime="onnxruntime"),
    "openvino-parakeet": partial(exported_parakeet, runtime="openvino"),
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
