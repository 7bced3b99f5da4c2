"""`shardwright export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from shardwright.cli.engine_flags import COUNT, MODEL_FLAGS, with_flags

_FLAGS = {
    **{name: MODEL_FLAGS[name] for name in ("device", "dtype", "quantize", "quantize_scope", "group_size")},
    "batch_size": (COUNT, "Windows that the export decodes together. Default: 1."),
    "max_length": (COUNT, "Its longest sequence of tokens, prompt included. Default: the model's, 448."),
}


@with_flags("flags", _FLAGS)
def export(
    model: Annotated[str, typer.Argument(help="A hub name, a short name such as small, or a model's folder.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    *,
    flags: dict[str, Any],
) -> None:
    """Write a Whisper model as one folder that starts fast, offline and with no compiler."""
    from shardwright.engine.engine import WhisperEngine
    from shardwright.engine.runtime.export import require_free

    folder = folder.expanduser()
    require_free(folder)
    sizes = {name: value for name in ("batch_size", "max_length") if (value := flags.pop(name, None)) is not None}
    WhisperEngine.from_pretrained(model, **flags).export(folder, **sizes)
    print(folder)
