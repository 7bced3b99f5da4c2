"""Whisper below the search: weights, the encoder, the decoder's KV caches and step, and export folders."""

from shardwright.speech.options import RuntimeOptions
from shardwright.speech.whisper.model.padding import Encoded
from shardwright.speech.whisper.model.runtime import Runtime
from shardwright.speech.whisper.model.shape import Shape
from shardwright.speech.whisper.model.slots import Slots

__all__ = ["Encoded", "Runtime", "RuntimeOptions", "Shape", "Slots"]
