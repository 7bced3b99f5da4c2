"""The engine's door to `speakers`, whose libraries are optional and are imported only when speakers are asked for."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

import torch

from shardwright.errors import OptionError
from shardwright.speech.options import TranscribeOptions

if TYPE_CHECKING:
    from shardwright.speech.speakers.diarizer import Diarizer

_LIBRARIES = ("onnxruntime", "scipy")


def new_diarizer(options: TranscribeOptions) -> Diarizer:
    """A diarizer for one recording. The first fetches and loads the models."""
    if missing := [name for name in _LIBRARIES if not importlib.util.find_spec(name)]:
        raise OptionError(f"Labelling speakers needs libraries that are not installed: pip install {' '.join(missing)}")
    from shardwright.speech.speakers.diarizer import Diarizer

    # It works within a step, while the model's threads are idle, so it may use as many.
    return Diarizer(options, torch.get_num_threads)
