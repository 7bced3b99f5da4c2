"""Parakeet TDT on ONNX Runtime and on OpenVINO, from the folder that export_parakeet.py writes."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

Graph = Callable[[dict[str, np.ndarray]], Sequence[np.ndarray]]

WINDOW = 30 * 16000


def on_onnxruntime(path: Path, threads: int) -> Graph:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or one graph's threads slow the other's.
    session = onnxruntime.InferenceSession(path.with_suffix(".onnx"), options)
    return lambda inputs: session.run(None, inputs)


def on_openvino(path: Path, threads: int) -> Graph:
    import openvino

    config = {"INFERENCE_NUM_THREADS": threads}
    compiled = openvino.compile_model(path.with_suffix(".xml"), "CPU", config)
    return lambda inputs: compiled(inputs).to_tuple()


class Parakeet:
    """Greedy search, on windows that end at the quietest place in their last five seconds."""

    def __init__(self, folder: Path, load: Callable[[Path], Graph]) -> None:
        self.encoder = load(folder / "encoder")
        self.step = load(folder / "step")
        self.config = json.loads((folder / "config.json").read_text())
        self.filters = np.load(folder / "filters.npy")
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def __call__(self, samples: np.ndarray) -> str:
        return self.tokenizer.decode([token for window in windows(samples) for token in self.search(window)])

    def features(self, samples: np.ndarray) -> np.ndarray:
        emphasised = np.pad(np.append(samples[:1], samples[1:] - 0.97 * samples[:-1]), 200)
        frames = np.lib.stride_tricks.sliding_window_view(emphasised, 400)[::160][: len(samples) // 160]
        power = np.abs(np.fft.rfft(frames * np.hanning(400).astype(np.float32), 512)) ** 2
        levels = np.log(power @ self.filters + 2**-24)
        return ((levels - levels.mean(0)) / (levels.std(0, ddof=1) + 1e-5)).astype(np.float32)

    def search(self, samples: np.ndarray) -> Iterator[int]:
        config = self.config
        (frames,) = self.encoder({"features": self.features(samples)[None]})
        blank = token = config["blank_token_id"]
        hidden = cell = np.zeros((config["num_decoder_layers"], 1, config["decoder_hidden_size"]), np.float32)
        at = symbols = 0
        while at < frames.shape[1]:
            inputs = {"frame": frames[:, at : at + 1], "token": np.array([[token]]), "hidden": hidden, "cell": cell}
            logits, *state = self.step(inputs)
            best, duration = (int(part.argmax()) for part in np.split(logits[0, 0], [config["vocab_size"]]))
            if best != blank:
                yield (token := best)
                hidden, cell = state
            symbols = 0 if duration or best == blank else (symbols + 1) % config["max_symbols_per_step"]
            at += 0 if symbols else max(duration, 1)


def windows(samples: np.ndarray) -> Iterator[np.ndarray]:
    while len(samples) > WINDOW:
        tenths = np.square(samples[:WINDOW]).reshape(-1, 1600).sum(1)
        end = (len(tenths) - 50 + int(tenths[-50:].argmin())) * 1600 + 800
        yield samples[:end]
        samples = samples[end:]
    yield samples
