"""Whisper below the search: weights, the encoder, the decoder's KV caches and step, and export folders."""

from shardwright.engine.runtime.options import RuntimeOptions
from shardwright.engine.runtime.padding import Encoded
from shardwright.engine.runtime.runtime import Runtime
from shardwright.engine.runtime.shape import Shape
from shardwright.engine.runtime.slots import Slots

__all__ = ["Encoded", "Runtime", "RuntimeOptions", "Shape", "Slots"]
