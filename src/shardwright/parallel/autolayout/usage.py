"""What each layer keeps for its backward pass, and the work that it does, from one row's run on the meta device.

Each kind of layer runs once. Sizes are sorted by how a layout divides them, so that one run serves all layouts.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from shardwright.errors import ModelError, OptionError
from shardwright.parallel.comm.mesh import offline_mesh
from shardwright.parallel.layers.calls import Forward, hidden_input, map_hidden_output, no_cache
from shardwright.parallel.layers.remaking import can_be_remade, runs_known_code
from shardwright.parallel.layers.vocabulary import VocabularyHead
from shardwright.parallel.layout import Layout, Options
from shardwright.parallel.miniature.miniature import undisturbed
from shardwright.parallel.policy import Policy
from shardwright.parallel.rewrite.editor import Editor
from shardwright.parallel.rewrite.skeleton import skeleton_of
from shardwright.parallel.step.passes import Rewritten, rewrite
from shardwright.parallel.trees import map_tensors, tensors_in

if TYPE_CHECKING:
    from transformers import PreTrainedModel

aten = torch.ops.aten
_AUTOCAST = (F.linear, torch.addmm, torch.matmul, Tensor.matmul, torch.bmm, torch.baddbmm, F.conv1d, F.conv2d)
_LEFT_FACTOR = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.baddbmm: 1}


@dataclass
class Usage:
    """One row's bytes and forward operations, in a layer or in the modules that run before one.

    Attributes:
        split: What is kept between column and row linears, or by experts. `tp` divides it.
        entering: The column linears' input, which every `tp` rank keeps.
        gathered: Such input that is made again, except under sequence parallelism, where it comes from other ranks.
        between: What is kept between blocks. Sequence parallelism divides it.
        masks: What attention keeps for all pairs of positions. Nothing divides it.
        copies: The weights that autocast has rounded, however many rows there are.
        hidden: The layer's input.
        largest: The largest tensor that `split` has.
        attended: Attention's result, and `exchanged` that with its inputs.
        routed: The states that go to experts.
        regions: How often `tp` ranks sum their results.
        products: Operations in products, and `unsplit_products` those of them that `tp` does not divide.
        attention: Operations in fused attention.
        written: The bytes that other operators write, and `unsplit_written` likewise.
    """

    split: float = 0
    entering: float = 0
    gathered: float = 0
    between: float = 0
    masks: float = 0
    copies: float = 0
    hidden: float = 0
    largest: float = 0
    attended: float = 0
    exchanged: float = 0
    routed: float = 0
    regions: float = 0
    products: float = 0
    unsplit_products: float = 0
    attention: float = 0
    written: float = 0
    unsplit_written: float = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(*(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(frozen=True)
class ModelUsage:
    """The usage of each layer, of what runs `before` each, and of what runs `after` the last.

    `predictions` are the positions whose logits the sliced loss forms, and `logits` the bytes of any whole ones.
    """

    layers: list[Usage]
    before: list[Usage]
    after: Usage
    predictions: int
    logits: int
    length: int


def trace(
    model: PreTrainedModel, policy: Policy, options: Options, length: int | None, device: str, padded: bool
) -> ModelUsage:
    """Measure the usage on rows of `length` tokens, which may be `padded`, with the kernels of a `device`."""
    is_narrow = bool(options.frozen_dtype)
    options = dataclasses.replace(options, recompute=0.0, compile=False, merge_padding=False, frozen_dtype=None)
    with undisturbed():
        done = rewrite(skeleton_of(model).float(), policy, Layout(), options, offline_mesh(Layout()), None, alone=False)
        structure = done.design.structure
        length = length or (structure.stacks[-1].positions if structure.stacks else 512)
        inputs = _one_row(done.model, length)
        recorder = _Recorder(done)
        head = done.model.get_submodule(structure.head) if structure.head else None
        sliced = options.fuse and structure.loss and any(term.kind == "tokens" for term in structure.loss.terms)
        with contextlib.ExitStack() as stack:
            held = stack.enter_context(head.holding()) if sliced and isinstance(head, VocabularyHead) else []
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(recorder.save, lambda tensor: tensor))
            stack.enter_context(_Kernels(recorder, device, options.precision != "fp32", padded, is_narrow))
            stack.enter_context(_Operators(recorder))
            stack.enter_context(_no_autocast_on_meta())
            try:
                logits = done.model.train()(**inputs, **no_cache(done.model), return_dict=True).get("logits")
            except Exception as error:
                raise ModelError(
                    f"The memory of {type(model).__name__} cannot be estimated, as it does not run without values "
                    f"({str(error).splitlines()[0].rstrip('.')}). Choose a layout with `plan`."
                ) from error
    predictions = sum(each.hidden.shape[:-1].numel() for each in held)
    whole = 0 if held or logits is None else 4 * logits.numel()
    return ModelUsage(recorder.layers, recorder.before, recorder.usage, predictions, whole, length)


@contextlib.contextmanager
def _no_autocast_on_meta() -> Iterator[None]:
    """Early releases of transformers 5 ask torch whether the meta device autocasts, which torch takes for an error."""
    from transformers.utils.generic import maybe_autocast

    editor = Editor()
    is_enabled = torch.is_autocast_enabled
    try:
        maybe_autocast("meta", enabled=False)
    except RuntimeError:
        editor.set(torch, "is_autocast_enabled", lambda *device: device != ("meta",) and is_enabled(*device))
    try:
        yield
    finally:
        editor.undo()


def _one_row(model: PreTrainedModel, length: int) -> dict[str, Tensor]:
    config = model.config
    name = model.main_input_name
    ids = torch.zeros(1, length, dtype=torch.long, device="meta")
    if name == "input_ids":
        inputs = {name: ids}
    elif name == "input_features" and hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        inputs = {name: torch.empty(1, config.num_mel_bins, 2 * config.max_source_positions, device="meta")}
    elif name == "pixel_values" and isinstance(size := getattr(config, "image_size", None), int):
        inputs = {name: torch.empty(1, getattr(config, "num_channels", 3), size, size, device="meta")}
    else:
        raise OptionError(f"The size of {type(model).__name__}'s {name} is not known. Choose a layout with `plan`.")
    if config.is_encoder_decoder and "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = ids
    return inputs


class _Recorder:
    """The recorder knows where in the model the run is, and adds to the usage there."""

    def __init__(self, done: Rewritten) -> None:
        model = done.model
        structure = done.design.structure
        editor = done.editor
        self.layers: list[Usage] = []
        self.before: list[Usage] = []
        self.usage = Usage()
        self.place = "between"
        self._remakes = False
        self._kinds: dict[Hashable, tuple[Usage, object]] = {}
        # By storage, whose Python object lasts as long as it is held.
        self._seen = {id(storage): storage for storage in (p.untyped_storage() for p in model.parameters())}
        self.weights = set(self._seen)
        for stack in structure.stacks:
            if stack.role.layerdrop and hasattr(model.get_submodule(stack.home), stack.role.layerdrop):
                setattr(model.get_submodule(stack.home), stack.role.layerdrop, 0.0)
            for index, kind in zip(stack.indices, stack.kinds, strict=True):
                trained = tuple(parameter.requires_grad for parameter in done.layer(index).parameters())
                remakes = done.design.options.fuse and runs_known_code(done.layer(index))
                editor.wrap(done.layer(index), self._layer, (kind, trained), remakes)
        for block in structure.blocks:
            for column in block.columns:
                editor.wrap(model.get_submodule(column.path), self._moves, "entering", "split")
            editor.wrap(model.get_submodule(block.row.path), self._moves, "split", "between")
        for mixture in structure.mixtures:
            editor.wrap(model.get_submodule(mixture.path), self._experts)

    def save(self, tensor: Tensor) -> Tensor:
        """Count a tensor that autograd saves, unless the backward pass will make it again."""
        if not (self._remakes and can_be_remade(tensor)):
            return self.keep(tensor)
        self.work("written", tensor.nbytes / 3)  # It is written once, and a step counts as three forward passes.
        return self.keep(tensor, "gathered") if self.place == "entering" else tensor

    def overlook(self, tensor: Tensor) -> Tensor:
        """Never count `tensor`."""
        self._seen[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    def keep(self, tensor: Tensor, place: str | None = None) -> Tensor:
        """Count a tensor, unless it shares its memory with one that has been counted."""
        if id(storage := tensor.untyped_storage()) not in self._seen:
            self._seen[id(storage)] = storage
            vars(self.usage)[place or self.place] += storage.nbytes()
            if (place or self.place) == "split":
                self.usage.largest = max(self.usage.largest, storage.nbytes())
        return tensor

    def work(self, name: str, amount: float) -> None:
        """Count `products` or `written` bytes."""
        vars(self.usage)[name] += amount
        vars(self.usage)[f"unsplit_{name}"] += amount * (self.place == "between")

    def _layer(self, kind: Hashable, remakes: bool, forward: Forward, /, *args: object, **kwargs: object) -> object:
        hidden = hidden_input(args, kwargs)
        for shared in (each for each in tensors_in((args, kwargs)) if each is not hidden):
            self.keep(shared, "entering")  # Such as an encoder's result, which all layers keep one copy of.
        self.before.append(self.usage)
        if (key := (kind, hidden.requires_grad)) not in self._kinds:
            self.usage = Usage(hidden=hidden.nbytes)
            self._remakes = remakes
            self._kinds[key] = self.usage, forward(*args, **kwargs)
            self._remakes = False
        usage, output = self._kinds[key]
        self.layers.append(usage)
        self.usage = Usage()
        self.place = "between"
        return map_hidden_output(lambda x: torch.empty_like(x, requires_grad=x.requires_grad), output)

    def _moves(self, during: str, after: str, forward: Forward, /, *args: object, **kwargs: object) -> object:
        self.place = during
        output = forward(*args, **kwargs)
        self.place = after
        self.usage.regions += after == "between"
        return output

    def _experts(self, forward: Forward, hidden: Tensor, chosen: Tensor, /, *args: object, **kwargs: object) -> object:
        self.usage.routed += hidden.nbytes * chosen.shape[-1]
        return self._moves("split", "between", forward, hidden, chosen, *args, **kwargs)


class _Kernels(TorchFunctionMode):
    """The meta device has no autocast and no fused kernels. This stands in for those of the real device."""

    def __init__(self, recorder: _Recorder, device: str, half: bool, padded: bool, narrow: bool) -> None:
        super().__init__()
        self._recorder = recorder
        self._on_gpu = device == "cuda"
        self._half = half
        self._padded = padded
        self._narrow = narrow

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if self._half and function in (*_AUTOCAST, F.scaled_dot_product_attention):
            args = map_tensors(self._rounded, args)
        if function is F.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        if self._on_gpu and function is F.rms_norm:
            return F.layer_norm(*args[:3])
        return function(*args, **kwargs)

    def _rounded(self, tensor: Tensor) -> Tensor:
        if tensor.dtype != torch.float32:
            return tensor
        if id(tensor.untyped_storage()) not in self._recorder.weights:
            return tensor.bfloat16()
        if self._narrow and not tensor.requires_grad:  # It is widened for each pass, and no copy is kept.
            return self._recorder.overlook(tensor.bfloat16())
        return self._recorder.keep(tensor.bfloat16(), "copies")

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **settings: Any
    ) -> Tensor:
        recorder = self._recorder
        pairs = (query.shape[-2], key.shape[-2])
        widths = query.shape[-1] + value.shape[-1]
        skipped = 0.5 if settings.get("is_causal") and not self._padded else 0
        if not self._on_gpu and (settings.get("dropout_p") or query.shape[-1] != value.shape[-1]):
            return F.scaled_dot_product_attention(query, key, value, attn_mask, **settings)  # A CPU does not fuse it.
        recorder.usage.attention += 2 * query.shape[:-1].numel() * pairs[1] * widths * (1 - skipped)
        attended = _Fused.apply(query, key, value)
        recorder.usage.attended += attended.nbytes
        recorder.usage.exchanged += sum(each.nbytes for each in (query, key, value, attended))
        if attended.requires_grad and (attn_mask is not None or self._padded):
            recorder.usage.masks += math.prod(pairs) * query.element_size()
        return attended


class _Fused(torch.autograd.Function):
    """This function keeps what a fused attention kernel keeps, and lays out its result as one does."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        alike = query.shape[-1] == value.shape[-1]
        attended = torch.empty_like(query) if alike else query.new_empty(*query.shape[:-1], value.shape[-1])
        ctx.save_for_backward(query, key, value, attended)
        return attended


class _Operators(TorchDispatchMode):
    """This mode counts work. A value that the model asks for is that of one whole document with no padding."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        operator = function.overloadpacket
        work = self._recorder.work
        if operator is aten._local_scalar_dense and args[0].is_meta:
            return True if args[0].dtype == torch.bool else 1
        if operator is aten.histc:
            return args[0].new_empty(args[1] if len(args) > 1 else 100)
        if operator is aten._grouped_mm:  # Its meta kernel takes only bf16.
            work("products", 2 * args[0].numel() * args[1].shape[-1])
            return args[0].new_empty(len(args[0]), args[1].shape[-1])
        result = function(*args, **kwargs or {})
        if operator in _LEFT_FACTOR:
            work("products", 2 * result.numel() * args[_LEFT_FACTOR[operator]].shape[-1])
        elif operator is aten.convolution:
            work("products", 2 * result.numel() * args[1][0].numel())
        elif operator is aten._to_copy and id(args[0].untyped_storage()) in self._recorder.weights:
            pass  # A weight is rounded once, however many rows there are.
        elif not function.is_view and "empty" not in operator.__name__ and operator is not aten._unsafe_view:
            work("written", sum(tensor.nbytes for tensor in tensors_in(result)))
        return result
