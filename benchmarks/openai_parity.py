"""Compare the engine's text with openai-whisper's, in fp32, on the same weights and features.

    pip install --no-deps --target /tmp/openai openai-whisper tiktoken numba llvmlite more-itertools
    PYTHONPATH=/tmp/openai python benchmarks/openai_parity.py CLIPS LONG

CLIPS and LONG are audiofolders of English speech: short clips, and long recordings.
"""

from __future__ import annotations

import argparse
import csv
import importlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import shardwright as sw
from shardwright.speech.audio import load_audio
from shardwright.speech.text.error_rates import Errors, compare
from shardwright.speech.whisper.model.features import HOP, log_mel

RENAMES = {
    "layers": "blocks",
    "self_attn": "attn",
    "self_attn_layer_norm": "attn_ln",
    "encoder_attn": "cross_attn",
    "encoder_attn_layer_norm": "cross_attn_ln",
    "final_layer_norm": "mlp_ln",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    "embed_tokens": "token_embedding",
}
# Sampled retries are left out: the two draw different random numbers.
COMMON = {"language": "en", "temperature": 0.0}
SEARCHES: dict[str, dict[str, Any]] = {"greedy": {}, "beam 5": {"beam_size": 5}}


def openai_model(name: str) -> Any:
    """openai-whisper's model, with the weights and alignment heads of a `transformers` checkpoint."""
    from transformers import WhisperForConditionalGeneration
    from whisper.model import ModelDimensions, Whisper

    stock = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    c = stock.config
    audio = (c.max_source_positions, c.d_model, c.encoder_attention_heads, c.encoder_layers)
    text = (c.max_target_positions, c.d_model, c.decoder_attention_heads, c.decoder_layers)
    model = Whisper(ModelDimensions(c.num_mel_bins, *audio, c.vocab_size, *text)).eval()
    weights = {}
    for key, tensor in stock.model.state_dict().items():
        key = key.replace("embed_positions.weight", "positional_embedding")
        key = key.replace("encoder.layer_norm", "encoder.ln_post").replace("decoder.layer_norm", "decoder.ln")
        weights[".".join(RENAMES.get(part, part) for part in key.split("."))] = tensor
    model.load_state_dict(weights)
    heads = torch.zeros(c.decoder_layers, c.decoder_attention_heads, dtype=torch.bool)
    heads[tuple(zip(*stock.generation_config.alignment_heads, strict=True))] = True
    model.alignment_heads = heads.to_sparse()
    return model


class SameFeatures:
    """Stands in for openai-whisper's log-mel of a whole file, and computes each window as `transformers` does."""

    def __init__(self, audio: np.ndarray, mel_bins: int, padding: int) -> None:
        self.audio, self.shape = torch.from_numpy(audio), (mel_bins, (len(audio) + padding) // HOP)

    def __getitem__(self, index: tuple[slice, slice]) -> torch.Tensor:
        start = index[1].start * HOP
        return log_mel(self.audio[start : start + 3000 * HOP], self.shape[0])


def reference(name: str, saved: Path | None) -> Callable[[Path, str], dict[str, Any]]:
    """A function from a file and a search to openai-whisper's result, which is kept in `saved`."""
    module, model = importlib.import_module("whisper.transcribe"), openai_model(name)
    known = json.loads(saved.read_text()) if saved and saved.exists() else {}

    def transcribe(path: Path, search: str) -> dict[str, Any]:
        if (key := f"{name} {path} {search}") not in known:
            with mock.patch.object(module, "log_mel_spectrogram", SameFeatures):
                known[key] = module.transcribe(model, load_audio(path), fp16=False, **COMMON, **SEARCHES[search])
            if saved:
                saved.write_text(json.dumps(known))
        return known[key]

    return transcribe


def rows(folder: Path) -> dict[Path, str]:
    with open(folder / "metadata.csv", encoding="utf-8") as file:
        return {folder / row["file_name"]: row["text"] for row in csv.DictReader(file)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clips", type=Path)
    parser.add_argument("long", type=Path)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--saved", type=Path, help="keep openai-whisper's results in this file, for the next run")
    arguments = parser.parse_args()
    engine = sw.WhisperEngine.from_pretrained(arguments.model, device="cpu", dtype="fp32")
    theirs = reference(arguments.model, arguments.saved)

    print(
        "| Recordings | Search | Equal text | WER % | openai-whisper's |",
        "| --- " * 5 + "|",
        sep="\n",
    )
    for folder in (arguments.clips, arguments.long):
        truth = rows(folder)
        for search, options in SEARCHES.items():
            equal, errors = 0, []
            for path, ours in zip(truth, engine.transcribe_many(truth, **COMMON, **options), strict=True):
                other = theirs(path, search)
                errors.append([compare(truth[path], text, "en")[0] for text in (ours.text, other["text"])])
                equal += ours.text == other["text"].strip()
            rates = " | ".join(
                f"{100 * Errors(*map(sum, zip(*side, strict=True))).wer:.2f}" for side in zip(*errors, strict=True)
            )
            print(f"| {folder.name} | {search} | {equal} of {len(truth)} | {rates} |", flush=True)


if __name__ == "__main__":
    main()
