"""Reading a `transformers` checkpoint or a live model into the runtime's weights, one at a time."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardwright.engine.runtime.options import DTYPES, GROUP_SIZES, RuntimeOptions
from shardwright.engine.runtime.shape import Part
from shardwright.errors import ModelError, OptionError
from shardwright.kernels.weight import Weight, quantize_int4, quantize_int8

_PICKLED = "pytorch_model.bin"
_FETCHED_FILES = [
    "*.json",
    "merges.txt",
    "model.safetensors",
    "model-*.safetensors",
    "weights.safetensors",
    "kernels.so",
]
_NEEDED_FILES = [
    ["model.safetensors"],
    ["tokenizer.json"],
    ["generation_config.json"],
    ["preprocessor_config.json", "processor_config.json"],
]

Reader = Callable[[str], Tensor | None]
"""Gives the tensor of a name, or None. The tensor may be shared with its source."""


def find_folder(source: str | Path) -> tuple[Path, bool]:
    """The local folder of a model, downloaded if `source` is a hub name, and whether it came from a hub."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        in_hub_cache = any(parent.name.startswith("models--") for parent in folder.resolve().parents)
        return folder, in_hub_cache or (folder / ".cache" / "huggingface" / "download").exists()
    if folder.exists() or isinstance(source, Path) or source.startswith((".", "/", "~")):
        raise ModelError(f"{source} is not a folder. Give a model's folder, or a hub name like openai/whisper-base.")
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        # A model that was fetched before, and not just in part, starts without a word to the hub.
        if isinstance(config := try_to_load_from_cache(source, "config.json"), str):
            folder = Path(config).parent
            if all(any((folder / name).exists() for name in names) for names in _NEEDED_FILES):
                return folder, True
        folder = Path(snapshot_download(source, allow_patterns=_FETCHED_FILES))
        if not any(folder.glob("*.safetensors")):
            snapshot_download(source, allow_patterns=[_PICKLED])
        return folder, True
    except Exception as error:  # The hub's errors, and those of its HTTP client, share no base.
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"{source} is neither a folder nor a model that can be fetched ({reason}). "
            "Give a model's folder, or a hub name like openai/whisper-base."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    """The object in one of a model's JSON files."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {path}: {error}. A model's folder is what save_pretrained writes.") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return content


def read_config(folder: Path) -> dict[str, Any]:
    """The contents of a checkpoint's `config.json`."""
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise ModelError(f"{folder} holds only an adapter. Merge it with PEFT's merge_and_unload, and save the result.")
    return read_json(folder / "config.json")


def file_reader(paths: list[Path]) -> Reader:
    """Read from safetensors files."""
    homes: dict[str, Path] = {}
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                homes.update(dict.fromkeys(file.keys(), path))
        except (OSError, SafetensorError) as error:
            raise ModelError(f"Cannot read the weights in {path}: {error}. Copy or download it again.") from error

    def read(name: str) -> Tensor | None:
        if name not in homes:
            return None
        # A mapping of its own for each tensor: its pages leave our memory as soon as the tensor is converted.
        with safe_open(homes[name], "pt") as file:
            return file.get_tensor(name)

    return read


def checkpoint_reader(folder: Path) -> Reader:
    """Read from the files that `save_pretrained` writes."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists():
        return file_reader([folder / "model.safetensors"])
    if index.exists():
        return file_reader([folder / Path(name).name for name in set(read_json(index).get("weight_map", {}).values())])
    if not (folder / _PICKLED).exists():
        raise ModelError(
            f"{folder} has no model.safetensors. Load it with transformers, and save it with save_pretrained."
        )
    try:  # Many fine-tuned models are older than safetensors.
        return dict(torch.load(folder / _PICKLED, "cpu", weights_only=True)).get
    except Exception as error:  # The unpickler's errors share no base.
        raise ModelError(f"{folder / _PICKLED} is damaged, or holds more than tensors. Download it again.") from error


def model_reader(model: torch.nn.Module) -> Reader:
    """Read from a live model."""
    state: Mapping[str, Tensor] = model.state_dict()
    if any(".lora_" in name for name in state):
        raise ModelError("The model has a LoRA adapter. Pass model.merge_and_unload() instead.")
    if any(type(tensor).__name__ == "DTensor" for tensor in state.values()):
        raise ModelError("The model is split over ranks. Pass shardwright.restore(model) instead.")
    return state.get


def is_tied(read: Reader) -> bool:
    """Whether the head is the embedding. The weights decide, as the config's flag is not always true to them."""
    head, table = read("proj_out.weight"), read("model.decoder.embed_tokens.weight")
    return head is None or table is None or torch.equal(head, table)


def convert(part: Part, read: Reader, options: RuntimeOptions, source: str) -> Weight:
    """Make one weight from a checkpoint's tensors. `options` has no open choices."""

    def take(name: str, size: tuple[int, ...]) -> Tensor:
        tensor = read(f"model.{name}")
        tensor = read(name) if tensor is None else tensor
        if tensor is None:
            raise ModelError(f"{source} has no weight {name!r}. The engine needs a WhisperForConditionalGeneration.")
        if tensor.shape != size or not tensor.is_floating_point():
            raise ModelError(
                f"{name} in {source} is {tensor.dtype} {list(tensor.shape)}, "
                f"but its config asks for floating point {list(size)}."
            )
        if not all(bound.isfinite() and bound.to(dtype).isfinite() for bound in tensor.aminmax()):
            raise ModelError(f"{name} in {source} holds values that are not finite in {options.dtype}.")
        return tensor

    dtype = DTYPES[str(options.dtype)]
    matrices = [take(f"{name}.weight", part.size) for name in part.sources]
    matrix = matrices[0] if len(matrices) == 1 else torch.cat(matrices)
    if part.kind == "convolution":  # A product with three neighbouring frames, laid end to end.
        matrix = matrix.transpose(1, 2).flatten(1)
    bias = None
    if part.has_bias:
        unbiased = matrix.new_zeros(part.size[0])
        biases = [unbiased if name.endswith("k_proj") else take(f"{name}.bias", part.size[:1]) for name in part.sources]
        bias = torch.cat(biases).float()
    if not is_quantized(part, options):
        stored = dtype if part.is_matrix else torch.float32
        return Weight(matrix.to(stored, memory_format=torch.contiguous_format, copy=True), bias)
    if (group_size := group_size_of(part, options)) is None:
        return dataclasses.replace(quantize_int8(matrix), bias=bias)
    require_whole_groups(part, group_size)
    return dataclasses.replace(quantize_int4(matrix, group_size), bias=bias)


def require_whole_groups(part: Part, group_size: int) -> None:
    """Refuse a group size that does not divide the inputs of `part`."""
    if part.size[1] % group_size:
        fitting = [size for size in GROUP_SIZES if part.size[1] % size == 0]
        raise OptionError(
            f"group_size={group_size} does not divide the {part.size[1]} inputs of {part.sources[0]}. "
            + (f"Use group_size={fitting[-1]}." if fitting else "Use quantize='int8'.")
        )


def is_quantized(part: Part, options: RuntimeOptions) -> bool:
    """Whether `options` pack `part`."""
    in_scope = options.quantize_scope == "all" or not part.in_encoder
    return options.quantize is not None and part.kind in ("linear", "vocabulary") and in_scope


def group_size_of(part: Part, options: RuntimeOptions) -> int | None:
    """The group size of `part` if it is int4. The vocabulary stays int8: in int4 it alone changes 1 token in 20."""
    return options.group_size if is_quantized(part, options) and part.kind == "linear" else None
