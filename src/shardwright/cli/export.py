"""`shardwright export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from shardwright.cli.flags import COMMON, WHOLE_OR_NONE, Flag, FlagGroup, Given, with_flags
from shardwright.cli.model_flags import RUNTIME
from shardwright.cli.terminal import emit
from shardwright.common.files import expand_home

_WEIGHTS = FlagGroup(
    COMMON,
    *(
        RUNTIME[name]
        for name in ("quantize", "quantize_scope", "group_size", "dtype", "device", "revision", "subfolder")
    ),
)
_SIZES = FlagGroup(
    COMMON,
    Flag("batch_size", WHOLE_OR_NONE, "Windows that the export decodes together. Default: 1."),
    Flag("max_length", WHOLE_OR_NONE, "Its longest sequence of tokens, prompt included. Default: the model's, 448."),
)


@with_flags(weights=_WEIGHTS, sizes=_SIZES)
def export(
    model: Annotated[str, typer.Argument(help="A hub name, a short name such as small, or a model's folder.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    *,
    weights: Given,
    sizes: Given,
) -> None:
    """Write a Whisper model as one folder that starts fast, offline and with no compiler."""
    from shardwright.speech.engine.whisper import WhisperEngine
    from shardwright.speech.whisper.model.staging import require_free

    folder = expand_home(folder)
    require_free(folder)
    sizes = {name: value for name, value in sizes.items() if value is not None}
    weights.setdefault("quantize", None)
    WhisperEngine.from_pretrained(model, **weights).export(folder, **sizes)
    emit(f"{folder}\n")
