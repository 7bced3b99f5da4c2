"""The least time in which this machine could transcribe with int8 weights, from its measured ceilings."""

from __future__ import annotations

import os
import subprocess
import tempfile
from pathlib import Path

from shardwright.speech.kernels import native
from shardwright.speech.whisper.model import Shape


class Floor:
    """Projections and attention at the peak int8 rate, convolutions at the best float one, tokens at memory speed."""

    def __init__(self, shape: Shape, threads: int) -> None:
        width, positions = shape.width, shape.audio_positions
        self._weight_bytes = shape.decoder_layers * (6 * width + 2 * shape.decoder_hidden) * width
        self._weight_bytes += shape.vocab_size * width
        self._cache_bytes = shape.decoder_layers * 2 * positions * width
        with tempfile.TemporaryDirectory() as folder:
            source, program = Path(__file__).with_name("ceilings.cpp"), f"{folder}/ceilings"
            flags = ["-O2", "-std=c++17", "-march=native", "-fopenmp", f"-I{Path(native.__file__).parent}"]
            subprocess.run([os.environ.get("CXX", "g++"), *flags, source, "-o", program], check=True)
            command = [program, str(self._weight_bytes + self._cache_bytes)]
            answer = subprocess.check_output(command, env={**os.environ, "OMP_NUM_THREADS": str(threads)})
        self.int8, self.bf16, self.fp32, self.bandwidth = map(float, answer.split())
        per_position = shape.encoder_layers * (4 * width + 2 * shape.encoder_hidden) + shape.decoder_layers * 2 * width
        per_position += shape.encoder_layers * 2 * positions
        floating = 6 * shape.mel_bins + 3 * width
        self.window = 2 * positions * width * (per_position / self.int8 + floating / max(self.bf16, self.fp32))

    def seconds(self, windows: float, tokens: int, batch: int = 1) -> float:
        """For `tokens` in all, with `batch` windows sharing each pass over the weights."""
        return (
            windows * self.window
            + (tokens + windows) * (self._weight_bytes / batch + self._cache_bytes) / self.bandwidth
        )

    def __str__(self) -> str:
        return (
            f"Ceilings: {self.int8 / 1e9:.0f} GOP/s in int8, {self.bf16 / 1e9:.0f} in bf16, {self.fp32 / 1e9:.0f} in "
            f"fp32; {self.bandwidth / 1e9:.0f} GB/s read. Floor: {self.window * 1e3:.0f} ms a window and "
            f"{(self.seconds(0, 1)) * 1e3:.2f} ms a token."
        )
