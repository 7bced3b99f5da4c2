"""The pass for `frozen_dtype`: modules compute in the step's precision from weights that are in bf16, or in 4 bits."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial
from types import FunctionType

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from shardwright.errors import ModelError, OptionError
from shardwright.parallel.layers.calls import Forward
from shardwright.parallel.layers.linear import DeferringLinear
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.layers.user_code import layers_of, package_of
from shardwright.parallel.layers.vocabulary import VocabularyHead
from shardwright.parallel.layers.widening import Widen, showing_values, widen_output, with_wide_parameters
from shardwright.parallel.layout import Options
from shardwright.parallel.rewrite.design import Design
from shardwright.parallel.rewrite.editor import Editor, set_by_path
from shardwright.parallel.rewrite.packing import LOADED, window_of
from shardwright.parallel.rewrite.placement import Placement
from shardwright.parallel.rewrite.quantised import CODES
from shardwright.parallel.rewrite.skeleton import body_of
from shardwright.parallel.rewrite.structure import ancestors
from shardwright.store.checkpoint_format import Box
from shardwright.store.four_bit import Packing, bitsandbytes


def keeping_frozen_type(model: nn.Module, options: Options) -> Options:
    """`options` with `frozen_dtype` if the model's frozen matrices are all in bf16, so that they stay as they are."""
    frozen = (each for name, each in model.named_parameters() if not each.requires_grad and ".lora_" not in name)
    types = {parameter.dtype for parameter in frozen if parameter.ndim > 1}
    is_narrow = types == {torch.bfloat16} and not options.frozen_dtype
    return dataclasses.replace(options, frozen_dtype="bf16") if is_narrow else options


def require_packable(design: Design) -> None:
    """Refuse nf4 if it has nothing to quantise, or no library to do it with."""
    if design.options.frozen_dtype != "nf4":
        return
    if not any(placement.packing for placement in design.placements):
        raise OptionError("frozen_dtype='nf4' quantises frozen linear layers, and this model has none. Give it LoRA.")
    bitsandbytes()


def widen_modules(model: PreTrainedModel, design: Design, state: RunState, editor: Editor) -> None:
    """Ready every module whose weight may be narrow, also one that trains now, as it may be frozen later."""
    placements = [placement for placement in design.placements if placement.may_be_narrow or placement.packing]
    packed: dict[str, dict[str, Widen]] = {ancestors(path)[0]: {} for each in placements for path in each.paths}
    for placement in placements:
        if packing := placement.packing:
            window = window_of(packing, placement.cut, state.mesh.tp.rank)
            path, _, name = placement.name.rpartition(".")
            packed[path][name] = partial(packing.unpack, window=window)
            editor.note("frozen weight", f"stored in 4 bits ({packing.kind})")
        elif placement.dtype == torch.bfloat16:
            editor.note("frozen weight", "stored in bf16")
    for module, own in {model.get_submodule(path): own for path, own in packed.items()}.items():
        _widen(module, own, state, editor)
    # transformers names the modules whose parent casts their input to their weight's type, as T5's does.
    heeded = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for path, own in packed.items():
        module = model.get_submodule(path)
        if named := [above for above in (path, *ancestors(path)) if above.rpartition(".")[2] in heeded]:
            editor.wrap(model.get_submodule(ancestors(named[0])[0]), with_wide_parameters, module, own)
        elif isinstance(module, DeferringLinear) and (reader := _reader_of(model, path, bool(own))):
            editor.wrap(reader, showing_values, module, own)
    if placements:
        editor.wrap(body_of(model), _widen_thawed, model, placements)


def _widen(module: nn.Module, packed: dict[str, Widen], state: RunState, editor: Editor) -> None:
    if isinstance(module, VocabularyHead):
        return
    if isinstance(module, nn.Linear | Conv1D):
        if not isinstance(module, DeferringLinear):
            transposed = isinstance(module, Conv1D)
            outputs, inputs = module.weight.shape[:: -1 if transposed else 1]
            sizes = {"in_features": inputs, "out_features": outputs}
            editor.become(module, DeferringLinear, state=state, transposed=transposed, defers=False, **sizes)
        editor.set(module, "unpack", packed.get("weight"))
    elif type(module).forward is nn.Embedding.forward:
        editor.wrap(module, widen_output)
    else:
        editor.wrap(module, with_wide_parameters, module, packed)


def _reader_of(model: nn.Module, path: str, is_packed: bool) -> nn.Module | None:
    """The module that may read a linear's weight without calling it, as Mamba's mixer, or DoRA, does."""
    outer = path.partition(".base_layer")[0]
    if not outer:
        return None
    parent = model.get_submodule(ancestors(outer)[0])
    methods = (method for kind in type(parent).__mro__ for name, method in vars(kind).items() if "forward" in name)
    functions = (each for method in methods for each in layers_of(method) if isinstance(each, FunctionType))
    reads = any({"weight", outer.rpartition(".")[2]} <= set(each.__code__.co_names) for each in functions)
    if reads and (is_packed or package_of(type(parent)) != "transformers"):
        return parent
    adapter = model.get_submodule(outer)
    return adapter if is_packed and getattr(adapter, "lora_variant", None) else None


def _widen_thawed(
    model: nn.Module, placements: Sequence[Placement], forward: Forward, /, *args: object, **kwargs: object
) -> object:
    """A weight that begins to train needs fp32, as bf16 would round its steps away."""
    if torch.is_grad_enabled():
        for placement in placements:
            parameter = model.get_parameter(placement.name)
            if parameter.requires_grad and placement.packing:
                raise ModelError(f"{placement.name} is stored in 4 bits, so it cannot train. Leave it frozen.")
            if parameter.requires_grad and parameter.dtype == torch.bfloat16 and not placement.shard:
                parameter.data = parameter.data.float()
    return forward(*args, **kwargs)


@torch.no_grad()
def as_stored(model: nn.Module, placement: Placement, device: torch.device, editor: Editor) -> nn.Parameter:
    """A whole parameter. One that is stored in 4 bits is first quantised on `device`, and replaced in the model."""
    matrix = model.get_parameter(placement.name)
    if placement.packing:
        set_by_path(model, placement.name, nn.Parameter(_packed(matrix, placement.packing, device), False))
        editor.on_undo(partial(_unpack_parameter, model, placement.name, placement.packing, matrix.dtype))
    return model.get_parameter(placement.name)


def _packed(matrix: Tensor, packing: Packing, device: torch.device) -> Tensor:
    if CODES in vars(matrix):
        return packing.from_bitsandbytes(vars(matrix)[CODES])
    packed = torch.empty(packing.packed_shape, dtype=torch.float32, device="meta" if matrix.is_meta else device)
    if not matrix.is_meta:
        origin = (0,) * packed.ndim
        packing.pack(lambda box: matrix[box.whole], Box(origin, origin, packing.packed_shape), packed)
    return packed.to(matrix.device)


def _unpack_parameter(model: nn.Module, name: str, packing: Packing, dtype: torch.dtype) -> None:
    """A linear that came from bitsandbytes goes back to it. Any other matrix gets the values of its codes."""
    if model.get_parameter(name).shape == packing.shape:  # The caller has seen to it.
        return
    packed = model.get_parameter(name).detach()
    if LOADED in vars(model.get_submodule(ancestors(name)[0])):
        set_by_path(model, name, packing.to_bitsandbytes(packed, dtype))
    else:
        set_by_path(model, name, nn.Parameter(packing.unpack(packed).contiguous(), False))
