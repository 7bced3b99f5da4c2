"""Where the model runs and in what form."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from shardwright.common.validation import require_choice, require_count
from shardwright.errors import OptionError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
GROUP_SIZES = (16, 32, 64, 128)


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """How the engine holds and runs a model. An export fixes the quantisation, and gives `dtype` its default.

    Attributes:
        device: Where the decoder runs. None is this rank's GPU if there is one, else the CPU.
        encoder_device: Where the encoder runs. None is `device`.
        dtype: "fp32", "bf16" or "fp16". None is fp16 on a GPU, bf16 on a processor that has it, else fp32.
        quantize: "int8" or "int4" weights. Lossy.
        quantize_scope: "decoder" or "all". None is "all" for int8 and "decoder" for int4.
        group_size: The int4 weights that share a scale: 16, 32, 64 or 128. None is 32.
        merge_padding: Merge the positions of a short window's padding. Lossy. None is on for quantised weights.
        compile: Run on our own kernels. None is wherever they can be used on a CPU, and not on a GPU.
        cuda_graphs: On a GPU, replay each step as a CUDA graph.
        tp: Ranks that split each layer. None is all of torchrun's ranks; 1 gives each rank a whole model.
        attention_slice: Bound memory by attending from this many of the encoder's positions at a time.
        vocabulary_slice: Bound memory by projecting onto this many tokens at a time.
        revision: The branch, tag or commit of a hub model. None is the main branch.
        subfolder: The folder that holds the model, within its repository or the folder that was named.
    """

    device: str | torch.device | None = None
    encoder_device: str | torch.device | None = None
    dtype: str | torch.dtype | None = None
    quantize: str | None = None
    quantize_scope: str | None = None
    group_size: int | None = None
    merge_padding: bool | None = None
    compile: bool | None = None
    cuda_graphs: bool = True
    tp: int | None = None
    attention_slice: int | None = None
    vocabulary_slice: int | None = None
    revision: str | None = None
    subfolder: str | None = None

    def __post_init__(self) -> None:
        for name, dtype in DTYPES.items():
            if self.dtype in (dtype, str(dtype).removeprefix("torch.")):
                object.__setattr__(self, "dtype", name)
        choices = {
            "dtype": tuple(DTYPES),
            "quantize": ("int8", "int4"),
            "quantize_scope": ("decoder", "all"),
            "group_size": GROUP_SIZES,
        }
        for name, values in choices.items():
            if getattr(self, name) is not None:
                require_choice(name, getattr(self, name), values)
        for name in ("merge_padding", "compile"):
            require_choice(name, getattr(self, name), (True, False, None))
        for name in ("cuda_graphs",):
            require_choice(name, getattr(self, name), (True, False))
        for name in ("tp", "group_size", "attention_slice", "vocabulary_slice"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if self.group_size is not None and self.quantize != "int4":
            raise OptionError(
                f"group_size={self.group_size} conflicts with quantize={self.quantize!r}: only int4 has groups. "
                "Use quantize='int4', or leave group_size out."
            )
        if self.quantize_scope is not None and self.quantize is None:
            raise OptionError(
                f"quantize_scope={self.quantize_scope!r} conflicts with quantize=None. "
                "Use quantize='int8' or 'int4', or leave quantize_scope out."
            )
