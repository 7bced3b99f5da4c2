"""The least time in which this machine could transcribe with int8 weights, from its measured ceilings."""

from __future__ import annotations

import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from shardwright.speech.kernels import native
from shardwright.speech.whisper.model import Shape


class Ceilings(NamedTuple):
    """Operations a second in three types, and bytes read a second."""

    int8: float
    bf16: float
    fp32: float
    bandwidth: float

    @classmethod
    def measure(cls, step_bytes: int, threads: int) -> Ceilings:
        """The bandwidth is that of reading `step_bytes` again and again."""
        with tempfile.TemporaryDirectory() as folder:
            source, program = Path(__file__).with_name("ceilings.cpp"), f"{folder}/ceilings"
            flags = ["-O2", "-std=c++17", "-march=native", "-fopenmp", f"-I{Path(native.__file__).parent}"]
            subprocess.run([os.environ.get("CXX", "g++"), *flags, source, "-o", program], check=True)
            environment = {**os.environ, "OMP_NUM_THREADS": str(threads)}
            return cls(*map(float, subprocess.check_output([program, str(step_bytes)], env=environment).split()))

    @property
    def floating(self) -> float:
        return max(self.bf16, self.fp32)

    def __str__(self) -> str:
        int8, bf16, fp32, bandwidth = (f"{each / 1e9:.0f}" for each in self)
        return f"Ceilings: {int8} GOP/s in int8, {bf16} in bf16, {fp32} in fp32; {bandwidth} GB/s read."


class Floor:
    """Projections and attention at the peak int8 rate, convolutions at the best float one, tokens at memory speed."""

    def __init__(self, shape: Shape, threads: int) -> None:
        width, positions = shape.width, shape.audio_positions
        self._weight_bytes = shape.decoder_layers * (6 * width + 2 * shape.decoder_hidden) * width
        self._weight_bytes += shape.vocab_size * width
        self._cache_bytes = shape.decoder_layers * 2 * positions * width
        self.ceilings = ceilings = Ceilings.measure(self._weight_bytes + self._cache_bytes, threads)
        per_position = shape.encoder_layers * (4 * width + 2 * shape.encoder_hidden) + shape.decoder_layers * 2 * width
        per_position += shape.encoder_layers * 2 * positions
        floating = 6 * shape.mel_bins + 3 * width
        self.window = 2 * positions * width * (per_position / ceilings.int8 + floating / ceilings.floating)

    def seconds(self, windows: float, tokens: int, batch: int = 1) -> float:
        """For `tokens` in all, with `batch` windows sharing each pass over the weights."""
        return (
            windows * self.window
            + (tokens + windows) * (self._weight_bytes / batch + self._cache_bytes) / self.ceilings.bandwidth
        )

    def __str__(self) -> str:
        return (
            f"{self.ceilings} Floor: {self.window * 1e3:.0f} ms a window and {self.seconds(0, 1) * 1e3:.2f} ms a token."
        )


class ParakeetFloor:
    """The same rules, for a TDT. A blank costs nothing."""

    def __init__(self, config: dict, threads: int) -> None:
        encoder = config["encoder_config"]
        width, channels, bins = (encoder[key] for key in ("hidden_size", "subsampling_conv_channels", "num_mel_bins"))
        hidden = config["decoder_hidden_size"]
        self._token_bytes = hidden * ((8 * config["num_decoder_layers"] + 1) * hidden + config["vocab_size"])
        self._products = encoder["num_hidden_layers"] * width * (4 * encoder["intermediate_size"] + 7 * width)
        self._products += width * (channels * bins // 8 + hidden) + channels**2 * (bins // 2 + bins // 8)
        self._for_each_key = encoder["num_hidden_layers"] * 3 * width
        self._convolutions = 9 * channels * (2 * bins + bins // 2 + bins // 8)
        self._convolutions += encoder["num_hidden_layers"] * width * encoder["conv_kernel_size"]
        self.ceilings = Ceilings.measure(self._token_bytes, threads)

    def seconds(self, audio: float, tokens: int) -> float:
        """For so many seconds of `audio`, in windows of up to 30."""
        products = self._products + self._for_each_key * 12.5 * min(audio, 30)
        frame = 2 * (products / self.ceilings.int8 + self._convolutions / self.ceilings.floating)
        return 12.5 * audio * frame + tokens * self._token_bytes / self.ceilings.bandwidth
