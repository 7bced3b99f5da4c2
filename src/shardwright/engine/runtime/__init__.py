"""Whisper below the search: weights, the encoder, the decoder's caches and step, and export folders."""

from shardwright.engine.runtime.decoding import Chooser, Decoding
from shardwright.engine.runtime.options import RuntimeOptions
from shardwright.engine.runtime.runtime import Runtime
from shardwright.engine.runtime.shape import Shape

__all__ = ["Chooser", "Decoding", "Runtime", "RuntimeOptions", "Shape"]
