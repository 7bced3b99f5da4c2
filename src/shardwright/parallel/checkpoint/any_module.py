"""Saving a module that is no transformers model: rank 0 has it whole for a moment, and it saves itself."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from shardwright.parallel.rewrite.editor import Editor
from shardwright.parallel.rewrite.placement import Placement
from shardwright.store.model_folder import SAFETENSORS

Write = Callable[[Path], None]
_OURS = ("forward", "state_dict", "save_pretrained", "unpack")  # What makes a rewritten module depend on other ranks.


def save_own_way(module: Any, folder: Path) -> None:
    """Call the module's `save_pretrained`, as diffusers and sentence-transformers have, or write its state dict."""
    if hasattr(module, "save_pretrained"):
        module.save_pretrained(str(folder))
    else:
        save_file(module.state_dict(), folder / SAFETENSORS, {"format": "pt"})


@contextlib.contextmanager
def as_stock(
    model: nn.Module, editor: Editor, placements: Sequence[Placement], values: Iterable[Tensor], tied: bool
) -> Iterator[None]:
    """Give `model` whole parameters on the host. Unless `tied`, each path has a copy, as safetensors wants."""
    shares = []
    try:
        for placement, whole in zip(placements, values, strict=True):
            parameter = None
            for path in placement.paths:
                owner, _, name = path.rpartition(".")
                table: Any = model.get_submodule(owner)._parameters
                shares.append((table, name, table[name]))
                if parameter is None or not tied:
                    parameter = nn.Parameter(whole.to("cpu", copy=parameter is not None).contiguous(), False)
                table[name] = parameter
        with editor.lifted(_OURS):
            yield
    finally:
        for table, name, share in reversed(shares):
            table[name] = share
