"""Parakeet and Granite as the recogniser's `Network`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from shardwright.common.cpu import use_threads
from shardwright.common.cuda import upload, varying_attention
from shardwright.common.malloc import release_freed_memory
from shardwright.errors import ModelError
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.conformer import features
from shardwright.speech.conformer.granite import GraniteEncoder
from shardwright.speech.conformer.heads import CtcHead, Head, Transducer
from shardwright.speech.conformer.hotwords import Hotwords, Spellings
from shardwright.speech.conformer.parakeet import ParakeetEncoder
from shardwright.speech.conformer.search import Emission, search
from shardwright.speech.conformer.weights import Reader
from shardwright.speech.devices import choose_kernels, require_room_for, settle
from shardwright.speech.options import RuntimeOptions, TranscribeOptions
from shardwright.speech.recognizer.languages import known_languages
from shardwright.speech.recognizer.protocol import Network, Token, Untuned, Utterance
from shardwright.store import model_folder

_KEPT_HOTWORDS = 16
_RELEASE_EVERY = 180 * SAMPLE_RATE


class Conformer(Network):
    """An encoder, a head and a tokenizer."""

    window_seconds = 30.0
    timed = True
    honours = frozenset({"hotwords"})

    def __init__(self, folder: Path, name: str, options: RuntimeOptions) -> None:
        self.name = name
        self.options = options = settle(options)
        assert isinstance(options.device, torch.device)
        self.device = options.device
        self.languages = known_languages(folder)
        _require_usual_features(folder)
        self._tokenizer = _read_tokenizer(folder)
        tensors = model_folder.checkpoint_tensors(folder)
        require_room_for(tensors.shapes.values(), options)
        use_threads()
        reader = Reader(tensors, name, choose_kernels(options, self.device), self.device, bool(options.quantize))
        self.encoder, self.head = _read_model(reader, model_folder.read_json(folder / model_folder.CONFIG))
        reader.refuse_unused()
        release_freed_memory()
        self._since_release = 0
        self._hotwords = functools.lru_cache(_KEPT_HOTWORDS)(lambda text: Hotwords(text, self._spellings))

    @functools.cached_property
    def _spellings(self) -> Spellings:
        return Spellings(self._tokenizer, self._tokenizer.get_vocab_size())

    def check(self, options: TranscribeOptions) -> None:
        if options.hotwords:
            self._hotwords(options.hotwords)

    @torch.inference_mode()
    def recognize(self, utterances: Sequence[Utterance]) -> list[list[Token]]:
        self._since_release += sum(len(each.samples) for each in utterances)
        if self._since_release > _RELEASE_EVERY:  # Windows of ever new lengths leave gaps in the heap.
            self._since_release = 0
            release_freed_memory()
        with varying_attention(self.device):
            states, packing = self.encoder([upload(torch.tensor(each.samples), self.device) for each in utterances])
        hotwords = [self._hotwords(text) if (text := each.options.hotwords) else None for each in utterances]
        return [self._tokens(emissions) for emissions in search(self.head, states, packing.lengths, hotwords)]

    def _tokens(self, emissions: Sequence[Emission]) -> list[Token]:
        stream = DecodeStream(skip_special_tokens=True)
        seconds = self.encoder.stride / SAMPLE_RATE
        return [
            Token(token, stream.step(self._tokenizer, token) or "", start * seconds, end * seconds, logprob)
            for token, start, end, logprob in emissions
        ]


def _read_model(reader: Reader, config: dict[str, Any]) -> tuple[ParakeetEncoder | GraniteEncoder, Head]:
    kind = config["model_type"]
    saved = config.get("encoder_config") or {}
    if kind == "granite_speech5_ctc":
        granite = GraniteEncoder(reader, _settled(saved, GraniteEncoder.DEFAULTS, GraniteEncoder.FIXED))
        projection = granite.head
        if "ctc_head.weight" in reader or not config.get("tie_word_embeddings", True):
            projection = reader.matrix(reader.layer("ctc_head", config.get("vocab_size", 16384), granite.width))
        return granite, CtcHead(reader.kernels, projection, config.get("pad_token_id", 0))
    encoder = ParakeetEncoder(reader, _settled(saved, ParakeetEncoder.DEFAULTS, ParakeetEncoder.FIXED))
    if kind == "parakeet_ctc":
        projection = reader.matrix(reader.layer("ctc_head", config.get("vocab_size", 1025), encoder.width), exact=True)
        return encoder, CtcHead(reader.kernels, projection, config.get("pad_token_id", 1024))
    durations = config.get("durations", range(5)) if kind == "parakeet_tdt" else ()
    return encoder, Transducer(
        reader, _settled(config, Transducer.DEFAULTS, Transducer.FIXED), encoder.width, durations
    )


def _settled(saved: Mapping[str, Any], defaults: Mapping[str, Any], fixed: Mapping[str, Any]) -> dict[str, Any]:
    """A config with the `defaults` of transformers. Each setting in `fixed` has the one value that this path runs."""
    for key, value in fixed.items():
        if saved.get(key, value) != value:
            raise Untuned(f"it has {key}={saved[key]!r}, and the tuned path needs {value!r}.")
    return {**saved, **defaults, **{key: value for key, value in saved.items() if value is not None}}


def _require_usual_features(folder: Path) -> None:
    for name in model_folder.PROCESSOR_FILES:
        if (folder / name).exists():
            saved = model_folder.read_json(folder / name)
            _settled(saved.get("feature_extractor", saved), {}, features.SETTINGS)


def _read_tokenizer(folder: Path) -> Tokenizer:
    path = folder / model_folder.TOKENIZER
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises no narrower class.
        raise ModelError(f"Cannot read {path}: {error}. Save the model's processor beside it.") from error
