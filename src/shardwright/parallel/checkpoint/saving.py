"""Writing an ordinary transformers model, or PEFT adapter, that loads with Shardwright absent."""

from __future__ import annotations

import contextlib
import copy
import itertools
import json
import math
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from shardwright.common.processes import Group
from shardwright.errors import OptionError, StorageError
from shardwright.parallel.checkpoint import adapters, any_module, processor
from shardwright.parallel.checkpoint.conversions import as_saved
from shardwright.parallel.checkpoint.lending import Lender
from shardwright.parallel.checkpoint.rounding import DROPPED_BITS, round_stochastically
from shardwright.parallel.checkpoint.shards import Fetch, Shards, together
from shardwright.parallel.rewrite.any_module import is_any_module
from shardwright.parallel.rewrite.editor import Editor
from shardwright.parallel.rewrite.placement import Placement
from shardwright.store import model_folder
from shardwright.store.tensors import INDEX_SUFFIX

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedModel

# An earlier model's files, which transformers could pick in place of the new ones.
_STALE_FILES = [model_folder.SAFETENSORS + INDEX_SUFFIX, "model-*-of-*.safetensors"]
_ADAPTER_FILES = [model_folder.ADAPTER_CONFIG, "adapter_model.*"]
_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.float64: "F64"}
_TYPES |= {torch.int64: "I64", torch.int32: "I32", torch.int8: "I8", torch.uint8: "U8", torch.bool: "BOOL"}


class Saver:
    """A saver writes `module`, which is the sharded model or the PEFT model around it.

    Args:
        types: The type that each parameter came in, which it is saved in.
        new: The paths of the parameters that the model's source lacks.
    """

    def __init__(
        self,
        module: nn.Module,
        shards: Shards,
        editor: Editor,
        types: Mapping[str, torch.dtype],
        new: Collection[str] = (),
    ) -> None:
        self._editor = editor
        self._module = module
        self._shards = shards
        self._types = {name: dtype if dtype in DROPPED_BITS else torch.float32 for name, dtype in types.items()}
        self._changed = {*new, *self._training()}
        self.lender = Lender(shards) if shards.mesh.connected else None

    def _training(self) -> set[str]:
        model = self._shards.model
        return {path for path, parameter in model.named_parameters(remove_duplicate=False) if parameter.requires_grad}

    @contextlib.contextmanager
    def saving(
        self,
        folder: Path,
        merge_lora: bool = False,
        dtype: torch.dtype | None = None,
        write: any_module.Write | None = None,
    ) -> Iterator[None]:
        """Write the model from rank 0, and then run the enclosed block, which may write a tokenizer beside it.

        All ranks call it, or rank 0 alone. Files that are there stay as they are until all the new ones are whole.
        `write` saves a module that is no transformers model, in place of its own way.
        """
        self._shards.require_unchanged()
        if merge_lora and is_any_module(self._shards.model):
            raise OptionError("merge_lora needs a transformers model. Restore this module, and merge it in PEFT.")
        if merge_lora and not adapters.has_adapters(self._module):
            raise OptionError("merge_lora needs a PEFT model, and this one has no adapter.")
        action = f"write the model to {folder}"
        is_first = self._shards.mesh.world.rank == 0
        what = "merged" if merge_lora else "as it is"
        with self.lender.turn(what) if self.lender else contextlib.nullcontext((True, None)) as (all_came, fetch):
            group = self._shards.mesh.world if all_came else Group()
            if all_came or is_first:
                with together(group, action):
                    self._write(folder, merge_lora, dtype, partial(self._values, fetch), all_came, write)
        yield
        with together(group, action):
            if is_first and not is_any_module(self._shards.model):
                processor.copy_processor(self._shards.model, folder)

    def _values(self, fetch: Fetch | None, placement: Placement) -> Tensor | None:
        """A whole parameter on rank 0, with the values that the model computes with."""
        whole = self._shards.gather(placement, fetch=fetch)
        return placement.packing.unpack(whole) if placement.packing and whole is not None else whole

    def rehearse(self, folder: Path) -> int:
        """Write the model's settings, which can fail as its tensors cannot. Returns the bytes that those will take."""
        shards = self._shards
        shards.require_unchanged()
        kept = list(shards.placements)
        if is_any_module(shards.model):
            return sum(math.prod(each.unpacked.shape) * self._types[each.name].itemsize for each in kept)
        if adapters.has_adapters(self._module):
            kept = adapters.Adapters(self._module, shards).needed(self._changed)
            for config in self._module.peft_config.values():  # type: ignore[operator]
                config.save_pretrained(str(folder))
        else:
            _write_configs(shards.model, folder, torch.float32)
        return sum(math.prod(placement.unpacked.shape) * self._types[placement.name].itemsize for placement in kept)

    def _write(
        self,
        folder: Path,
        merge_lora: bool,
        dtype: torch.dtype | None,
        gather: Callable[..., Any],
        all_came: bool,
        own_way: any_module.Write | None,
    ) -> None:
        shards = self._shards
        types = {name: dtype or own for name, own in self._types.items()}
        tensors: Iterator[Any]
        if is_any_module(shards.model):
            kept = list(shards.placements)
            tensors = map(gather, kept)
            write = partial(self._write_module, own_way or partial(any_module.save_own_way, self._module))
        elif adapters.has_adapters(self._module) and not merge_lora:
            found = adapters.Adapters(self._module, shards)
            self._changed |= self._training()
            kept = found.needed({*self._changed, *_token_tables(shards)})
            tensors = map(gather, kept)
            write = partial(self._write_adapters, found)
        else:
            kept = adapters.stock_placements(shards)
            tensors = (adapters.merged(shards, placement, gather) for placement in kept)
            write = partial(_write_model, shards, types)
        try:
            if shards.mesh.world.rank == 0:
                folder.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
                    write(kept, map(partial(self._rounded, dtype), kept, tensors), Path(staging))
                    _move_in(Path(staging), folder)
        finally:
            if all_came:  # The other ranks send here, and rank 0 must take what they send even after an error.
                for _ in tensors:
                    pass

    def _rounded(self, asked: torch.dtype | None, placement: Placement, tensor: Tensor) -> Tensor:
        own = self._types[placement.name]
        dtype = asked or own
        if tensor.dtype == dtype:
            return tensor
        goes_back = dtype == own and own in DROPPED_BITS
        rounded = round_stochastically(tensor, dtype, placement.name) if goes_back else tensor.to(dtype)
        if (rounded.isinf() & tensor.isfinite()).any():
            raise StorageError(f"{placement.name} has values beyond the range of {dtype}. Save in bf16 or fp32.")
        return rounded

    def _write_module(
        self, write: any_module.Write, kept: list[Placement], tensors: Iterator[Tensor], folder: Path
    ) -> None:
        knows_ties = hasattr(self._module, "save_pretrained")
        with any_module.as_stock(self._shards.model, self._editor, kept, tensors, knows_ties):
            write(folder)

    def _write_adapters(
        self, found: adapters.Adapters, kept: list[Placement], tensors: Iterator[Tensor], folder: Path
    ) -> None:
        """An adapter's file also holds whatever differs from the base model that it will be loaded onto."""
        model = self._shards.model
        state = {name: buffer.cpu() for name, buffer in self._shards.buffers().items()}
        changed = {name for name in state if name.endswith((".running_mean", ".running_var"))} | self._changed
        if processor.is_resized(model) is not False:
            changed |= _token_tables(self._shards)
        for placement, tensor in zip(kept, tensors, strict=True):
            state |= dict.fromkeys(placement.paths, tensor.cpu())
        found.write(folder, state, changed)


def _token_tables(shards: Shards) -> set[str]:
    """The paths of the parameters that have a row for each token."""
    size = getattr(shards.model.config.get_text_config(), "vocab_size", None)
    modules = set()
    for getter in (shards.model.get_input_embeddings, shards.model.get_output_embeddings):
        with contextlib.suppress(NotImplementedError):
            modules.add(getter())
    homes = tuple(
        f"{path}." for path, module in shards.model.named_modules(remove_duplicate=False) if module in modules
    )
    tables = (p for p in shards.placements if p.shape[:1] == (size,) and any(at.startswith(homes) for at in p.paths))
    return {path for placement in tables for path in placement.paths}


def _write_model(
    shards: Shards, types: Mapping[str, torch.dtype], kept: list[Placement], tensors: Iterator[Tensor], folder: Path
) -> None:
    model = shards.model
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    # A weight that only the user has tied is saved under each of its names, as loading would not tie it again.
    names = [[p.name, *(at for at in p.paths[1:] if at not in ties and at not in ties.values())] for p in kept]
    blanks = {
        adapters.stock_name(name): torch.empty(placement.unpacked.shape, dtype=types[placement.name], device="meta")
        for placement, own in zip(kept, names, strict=True)
        for name in own
    }
    sizes = Counter[torch.dtype]()
    for blank in blanks.values():
        sizes[blank.dtype] += blank.numel()
    buffers = {adapters.stock_name(at): each for at, each in shards.buffers().items() if adapters.is_in_use(model, at)}
    blanks |= {name: torch.empty_like(buffer, device="meta") for name, buffer in buffers.items()}
    weights = (tensor for own, tensor in zip(names, tensors, strict=True) for _ in own)
    values = itertools.chain(weights, buffers.values())
    _stream_safetensors(folder / model_folder.SAFETENSORS, *as_saved(model, blanks, values))
    _write_configs(model, folder, sizes.most_common(1)[0][0])


def _write_configs(model: PreTrainedModel, folder: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for each in (config, *(value for value in vars(config).values() if isinstance(value, PreTrainedConfig))):
        each.dtype = dtype
    config.save_pretrained(folder)
    if model.can_generate():
        _write_generation_config(model.generation_config, folder)


def _write_generation_config(config: GenerationConfig, folder: Path) -> None:
    try:
        config.save_pretrained(folder)
    except ValueError:
        # transformers loads settings that have no effect, such as a temperature without sampling, but saves none.
        config.validate()
        config.to_json_file(folder / model_folder.GENERATION)


def _stream_safetensors(path: Path, blanks: Mapping[str, Tensor], tensors: Iterator[Tensor]) -> None:
    """Write the tensors as they come. The library's writer wants them all in memory at once."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, blank in blanks.items():
        start = end
        end += blank.numel() * blank.itemsize
        header[name] = {"dtype": _TYPES[blank.dtype], "shape": blank.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors:
            file.write(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        file.flush()
        os.fsync(file.fileno())


def _move_in(staging: Path, folder: Path) -> None:
    written = [file.relative_to(staging) for file in staging.rglob("*") if file.is_file()]
    for name in written:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(folder / name)
    if Path(model_folder.SAFETENSORS) in written:
        for file in (file for pattern in _STALE_FILES for file in folder.glob(pattern)):
            file.unlink()
        # transformers would put an adapter that lies beside a model on top of it.
        for file in [file for pattern in _ADAPTER_FILES for file in folder.glob(pattern)]:
            (folder / "adapter").mkdir(exist_ok=True)
            file.replace(folder / "adapter" / file.name)
