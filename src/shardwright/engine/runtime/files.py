"""Where a saved model's configs and tokenizer are."""

from __future__ import annotations

import dataclasses
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """The files of a saved model, other than its weights."""

    folder: Path
