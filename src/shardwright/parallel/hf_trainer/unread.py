"""Models whose weights are read only when something uses them, so that no process holds a whole one.

A trainer may add adapters or tokens to such a model, or copy it, as to any other. Sharding then takes one weight after
the other, keeps this rank's share, and lets the rest go.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from shardwright.common.processes import process_rank
from shardwright.errors import ModelError, OptionError
from shardwright.parallel.api.model import ParallelModel
from shardwright.parallel.checkpoint.adapters import stock_name
from shardwright.parallel.checkpoint.loading import Pretrained
from shardwright.parallel.checkpoint.shards import Shards
from shardwright.parallel.families.registry import is_shipped
from shardwright.parallel.hf_trainer.arguments import trl_classes
from shardwright.parallel.rewrite.editor import Editor, parameter_paths, set_by_path
from shardwright.parallel.rewrite.packing import LOADED
from shardwright.parallel.rewrite.placement import Placement
from shardwright.parallel.trees import tensors_in

logger = logging.getLogger(__name__)

_WITHOUT_VALUES = {
    *("shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "dtype", "device", "layout", "element_size"),
    *("is_floating_point", "is_complex", "is_cuda", "is_cpu", "is_meta", "empty_like", "__hash__"),
    *("requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf", "_backward_hooks"),
    "_post_accumulate_grad_hooks",
}
_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForSequenceClassification")
_FROM_PATH = "create_model_from_path"
_NOT_OF_CONFIG = ("dtype", "torch_dtype", "device_map", "trust_remote_code")


class UnreadParameter(nn.Parameter):
    """A parameter that takes no memory, until the first use of its values makes it an ordinary one."""

    read: Callable[[], Tensor]

    @classmethod
    def like(
        cls, shape: tuple[int, ...], dtype: torch.dtype, trains: bool, read: Callable[[], Tensor]
    ) -> UnreadParameter:
        """`read` is to return the values."""
        parameter = cls(torch.empty((), dtype=dtype, device="cpu").expand(shape), trains)
        parameter.read = read
        return parameter

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        return self.like(self.shape, self.dtype, self.requires_grad, self.read)

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        with torch._C.DisableTorchFunctionSubclass():
            if name not in _WITHOUT_VALUES:
                for each in tensors_in((args, kwargs)):
                    if isinstance(each, UnreadParameter):
                        each.data = vars(each).pop("read")().to(each.device, each.dtype)
                        each.__class__ = nn.Parameter  # type: ignore[assignment]
            return func(*args, **kwargs or {})


class _Unread(Pretrained):
    """A saved model with unread parameters, in `dtype` or else as they were saved."""

    def __init__(self, name: str, config: Any, model_class: Any, dtype: torch.dtype | None) -> None:
        super().__init__(name, config, model_class, None)
        model = self.model
        buffers = dict(model.named_buffers(remove_duplicate=False))
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype or parameter.dtype)
        tied = list(parameter_paths(model).values())
        self._initialise(model, self.new)  # A new head draws from the caller's stream, as in transformers.
        for path, buffer in buffers.items():
            set_by_path(model, path, buffer)
        for paths in tied:
            first = paths[0]
            parameter = model.get_parameter(first)
            if first not in self.new:
                read = partial(self._sources[first].whole, parameter.shape, parameter.dtype)
                parameter = UnreadParameter.like(parameter.shape, parameter.dtype, True, read)
            for path in paths:
                set_by_path(model, path, parameter)
        model.config.dtype = model.dtype


def open_model(name: str | os.PathLike[str]) -> Any:
    """A saved model of the class that saved it, with unread parameters."""
    return _Unread(os.path.expanduser(name), None, None, None).model


def _open_or_load(load: Callable[[], object], model_class: type | None, name: str, /, **kwargs: Any) -> object:
    """What `model_class.from_pretrained(name, **kwargs)` gives, unread. `load` does what only transformers can."""
    dtype = kwargs.get("dtype", kwargs.get("torch_dtype"))
    dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    settings = {key: value for key, value in kwargs.items() if key not in _NOT_OF_CONFIG}
    try:
        config, unused = transformers.AutoConfig.from_pretrained(
            name, return_unused_kwargs=True, trust_remote_code=False, **settings
        )
        others = [key for key in settings if key in unused or not hasattr(config, key)]
        others = [key for key in others if key != "attn_implementation" and settings[key] is not None]
        others += [key for key in ("quantization_config", "auto_map") if getattr(config, key, None)]
        if not others:
            if attention := settings.get("attn_implementation"):
                config._attn_implementation = attention
            return _Unread(name, config, model_class, dtype).model
        reason = f"only transformers can honour its {others[0]}."
    except (ModelError, OSError, ValueError) as error:
        reason = str(error)
    model = load()
    if process_rank() == 0:
        logger.warning("Every rank loads the whole of %s, as %s", name, reason)
    return model


@contextlib.contextmanager
def opening_names(trainer_class: type) -> Iterator[None]:
    """Enclose the making of a trainer. TRL loads models, references and teachers by name, and has no hook for it."""
    editor = Editor()
    for module in {sys.modules[each.__module__] for each in trl_classes(trainer_class)}:
        for name in vars(module).keys() & _AUTO_CLASSES:
            editor.set(module, name, SimpleNamespace(from_pretrained=partial(_from_auto_class, vars(module)[name])))
        if _FROM_PATH in vars(module):
            editor.set(module, _FROM_PATH, partial(_from_path, vars(module)[_FROM_PATH]))
    try:
        yield
    finally:
        editor.undo()


def _from_auto_class(auto: Any, name: str, **kwargs: object) -> object:
    return _open_or_load(partial(auto.from_pretrained, name, **kwargs), auto, name, **kwargs)


def _from_path(create: Callable[..., object], name: str, architecture: object = None, **kwargs: object) -> object:
    """TRL's function settles the keywords, and passes them to the class that it is given."""
    if architecture is None:
        architecture = SimpleNamespace(from_pretrained=partial(_open_or_load, partial(create, name, **kwargs), None))
    return create(name, architecture, **kwargs)


class Reopened:
    """A `ParallelModel` that is a stock model again for a while, with parameters that are gathered when they are used.

    So a trainer can add adapters to it, and choose its precision. All ranks must use the same parameters, in one order.

    Attributes:
        module: The stock model.
    """

    def __init__(self, parallel: ParallelModel, optimizer: torch.optim.Optimizer | None) -> None:
        if optimizer and any(optimizer.state.get(each) for each in parallel.module.parameters()):
            raise OptionError(
                "The optimiser has state for this ParallelModel, which a trainer cannot take over. Give a new one, or "
                "resume a trainer's checkpoint with resume_from_checkpoint."
            )
        executor = parallel._executor
        rewritten = executor.rewritten
        shards = executor.shards
        self.module = parallel.module
        self.layout = rewritten.design.layout
        self.options = rewritten.design.options
        self.policy = None if is_shipped(rewritten.policy) else rewritten.policy
        self._parallel = parallel
        self._types = {stock_name(name): dtype for name, dtype in parallel._saver._types.items()}
        self._changed = parallel._saver._changed
        executor.gradients.whole.forget()
        with following(optimizer, shards.model):
            for placement in shards.placements:
                unread = _unread_whole(shards, placement)
                for path in placement.paths:
                    set_by_path(shards.model, path, unread)
        rewritten.hooks.gradients.hand_over()
        rewritten.editor.undo()
        parallel._running = None
        parallel._saving = None

    def become(self, parallel: ParallelModel) -> None:
        """Make the user's object the newly sharded one, which saves its weights in the types that they came in."""
        saver = parallel._saver
        saver._types = {name: self._types.get(stock_name(name), dtype) for name, dtype in saver._types.items()}
        if parallel.module is self.module:
            saver._changed |= self._changed
        self._parallel.__dict__ = vars(parallel)


@contextlib.contextmanager
def following(optimizer: torch.optim.Optimizer | None, model: nn.Module) -> Iterator[None]:
    """Enclose code that replaces the model's parameters. The optimiser lets the old ones go, and gets the new."""
    groups = optimizer.param_groups if optimizer else []
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    for group in groups:
        group["params"] = [names.get(id(each), each) for each in group["params"]]
    try:
        yield
    finally:
        for group in groups:
            group["params"] = [model.get_parameter(each) if isinstance(each, str) else each for each in group["params"]]


def _unread_whole(shards: Shards, placement: Placement) -> UnreadParameter:
    """A matrix in 4 bits gives its values, which quantise to the same codes. One from bitsandbytes gives the codes."""
    own = shards.model.get_parameter(placement.name)
    is_loaded = LOADED in vars(shards.model.get_submodule(placement.name.rpartition(".")[0]))
    packing = None if is_loaded else placement.packing

    def gather() -> Tensor:
        whole = shards.gather(placement, own)
        whole = torch.empty(placement.shape, device=shards.mesh.device) if whole is None else whole.float()
        whole = shards.mesh.world.broadcast(whole)
        return packing.unpack(whole).contiguous() if packing else whole

    return UnreadParameter.like(packing.shape if packing else placement.shape, own.dtype, own.requires_grad, gather)
