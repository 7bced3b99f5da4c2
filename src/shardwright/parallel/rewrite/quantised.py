"""Making a model that bitsandbytes has loaded in 4 bits look as its class builds it, so that it can be laid out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from shardwright.errors import ModelError
from shardwright.parallel.rewrite.editor import Editor
from shardwright.parallel.rewrite.packing import LOADED
from shardwright.store.four_bit import Packing

CODES = "codes"  # The attribute of a weight's stand-in that holds its `Params4bit`.
_MARKS = ("is_quantized", "is_loaded_in_4bit", "quantization_method", "hf_quantizer")
_CONFIG_MARKS = ("quantization_config", "_is_quantized")


@contextlib.contextmanager
def with_plain_linears(model: nn.Module) -> Iterator[Editor]:
    """Give each `Linear4bit` its former class, and a stand-in for its matrix. An error inside undoes that."""
    editor = Editor()
    try:
        linears = {path: module for path, module in model.named_modules() if _is_in_four_bits(module)}
        for path, module in linears.items():
            _make_plain(path, module, editor)
        if linears:
            _remove_marks(model, editor)
        yield editor
    except BaseException:
        editor.undo()
        raise


def refuse_quantised(model: nn.Module) -> None:
    """Refuse a model that its config says is quantised."""
    if getattr(getattr(model, "config", None), "quantization_config", None):
        raise ModelError(
            f"This {type(model).__name__} is quantised in a way that cannot be sharded. Use its unquantised release, "
            "with frozen_dtype='nf4' for QLoRA. Or load it in 4 bits with bitsandbytes, and use parallelize."
        )


def _is_in_four_bits(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and type(module._parameters.get("weight")).__name__ == "Params4bit"


def _make_plain(path: str, module: Any, editor: Editor) -> None:
    module.state_dict()  # bitsandbytes rearranges the codes for inference on some CPUs, and puts them back for this.
    codes = module.weight
    state = codes.quant_state
    if state is None or codes.is_meta:
        raise ModelError(f"{path} is a 4-bit linear that has no weights yet. Load the model on every rank.")
    transposed = issubclass(vars(module).get("source_cls", nn.Linear), Conv1D)
    shape = tuple(state.shape)[:: -1 if transposed else 1]
    stand_in = nn.Parameter(torch.zeros((), dtype=state.dtype, device=codes.device).expand(shape), False)
    setattr(stand_in, CODES, codes)
    editor.on_undo(partial(_put_back, module))
    module.weight = stand_in
    module.quant_state = None
    editor.set(module, LOADED, Packing(shape, transposed, state.quant_type, state.blocksize))
    if transposed:
        editor.become(module, Conv1D, nx=shape[0], nf=shape[1])
    else:
        editor.become(module, nn.Linear)


def _put_back(module: Any) -> None:
    module.weight = vars(module.weight).get(CODES, module.weight)
    module.quant_state = module.weight.quant_state


def _remove_marks(model: nn.Module, editor: Editor) -> None:
    for module in model.modules():
        config = vars(module).get("config")
        for name in vars(module).keys() & _MARKS:
            editor.unset(module, name)
        if isinstance(config, PreTrainedConfig):
            for name in vars(config).keys() & _CONFIG_MARKS:
                editor.unset(config, name)
