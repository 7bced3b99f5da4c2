"""The options that place a model, and torch's types for their names."""

import torch

from shardwright.speech.options import GROUP_SIZES, RuntimeOptions

__all__ = ["DTYPES", "GROUP_SIZES", "RuntimeOptions"]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
