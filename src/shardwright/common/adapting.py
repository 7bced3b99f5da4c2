"""What PEFT takes for granted of a model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn


@contextlib.contextmanager
def ready_for_peft(model: Any) -> Iterator[None]:
    """Enclose adding adapters. PEFT asks a model with tied weights for token embeddings, which Granite CTC lacks."""
    with contextlib.ExitStack() as stack:
        try:
            model.get_input_embeddings()
        except NotImplementedError:
            model.get_input_embeddings = nn.Identity
            stack.callback(delattr, model, "get_input_embeddings")
        yield
