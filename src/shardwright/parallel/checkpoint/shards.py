"""The parts of a model that ranks hold, and putting them together again."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright.common.processes import Group
from shardwright.errors import ModelError, ShardwrightError, StorageError
from shardwright.parallel.comm.mesh import Mesh
from shardwright.parallel.layout import Layout
from shardwright.parallel.rewrite.editor import Editor, set_by_path
from shardwright.parallel.rewrite.placement import Placement
from shardwright.store.checkpoint_format import Box

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Fetch = Callable[[int, str, Tensor], None]  # It fills a tensor with what a rank holds of the parameter of that name.
NOT_WHOLE = (
    "This model holds only one rank's share of the weights. Save it with trainer.save_model(), or with the "
    "ParallelModel's save_pretrained. For the whole model in memory, call shardwright.restore on every rank."
)


def local(tensor: Tensor) -> Tensor:
    """This rank's values of a tensor that FSDP may have sharded. Writing to them writes to it."""
    with torch.no_grad():
        own = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return own.detach() if own.requires_grad else own


class Shards:
    """A model whose parameters are cut as `placements` say."""

    def __init__(self, model: PreTrainedModel, placements: Sequence[Placement], layout: Layout, mesh: Mesh) -> None:
        self.model = model
        self.placements = placements
        self.layout = layout
        self.mesh = mesh
        self.held = [placement for placement in placements if mesh.pp.rank in placement.pp_ranks]
        self._answered = {p.name for p in self.held if self._is_first_replica(p)}
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        self._saved_names = set(model.state_dict(keep_vars=True))
        self._guarded = True

    def guard_state_dicts(self, editor: Editor) -> None:
        """Refuse `state_dict` for every module that has a parameter of which some rank lacks a part."""
        partial = (p for p in self.placements if p.split or p.shard or len(p.pp_ranks) < self.layout.pp)
        for path in {path.rpartition(".")[0] for placement in partial for path in placement.paths}:
            module = self.model.get_submodule(path)
            editor.set(module, "state_dict", functools.partial(self._state_dict, module))

    def _state_dict(self, module: nn.Module, *args: Any, keep_vars: bool = False, **kwargs: Any) -> dict[str, Any]:
        if self._guarded and not keep_vars:  # With `keep_vars` the caller asks for the parameters themselves.
            raise ModelError(NOT_WHOLE)
        return type(module).state_dict(module, *args, keep_vars=keep_vars, **kwargs)

    @contextlib.contextmanager
    def unguarded(self) -> Iterator[None]:
        """Enclose calls of libraries that read the keys of a `state_dict`."""
        guarded = self._guarded
        self._guarded = False
        try:
            yield
        finally:
            self._guarded = guarded

    def require_unchanged(self) -> None:
        """Refuse a model that has been given other parameters, or has unfrozen one that FSDP holds in bf16."""
        parameters = dict(self.model.named_parameters())
        shapes = {name: parameter.shape for name, parameter in parameters.items()}
        if shapes != self._shapes:
            name = min(shapes.items() ^ self._shapes.items())[0]
            raise ModelError(f"{name} has been added, removed or resized since parallelize. Change the model first.")
        for placement in self.placements:
            if placement.shard and placement.dtype == torch.bfloat16 and parameters[placement.name].requires_grad:
                raise ModelError(
                    f"{placement.name} was frozen when FSDP sharded it in bf16, so it cannot train now. To unfreeze "
                    "weights later, give the model in fp32, without frozen_dtype."
                )

    def parameters(self) -> list[nn.Parameter]:
        """The parameters that this rank holds some of."""
        return [self.model.get_parameter(placement.name) for placement in self.held]

    def buffers(self) -> dict[str, Tensor]:
        """The buffers that belong in a saved model. Every rank has them whole."""
        return {name: buffer for name, buffer in self.model.named_buffers() if name in self._saved_names}

    def boxes(self, placement: Placement) -> list[Box]:
        """The blocks that this rank holds."""
        return placement.boxes(*placement.at(self.mesh.axes, self.mesh.rank))

    def owned_boxes(self, placement: Placement) -> list[Box]:
        """The blocks that this rank answers for. Over all ranks, they cover the parameter once."""
        at = placement.at(self.mesh.axes, self.mesh.rank)
        return placement.boxes(*at, owned=True) if self.is_owner(placement) else []

    def is_owner(self, placement: Placement) -> bool:
        """Whether this rank answers for its tensor, among all that hold the same."""
        return placement.name in self._answered

    def _is_first_replica(self, placement: Placement) -> bool:
        mesh = self.mesh
        part = self.mesh[placement.split_axis].rank
        first = placement.pp_ranks[0] == mesh.pp.rank and placement.first_replica(part) == part
        return first and mesh[placement.replicas].rank == 0

    def gather(self, placement: Placement, own: Tensor | None = None, fetch: Fetch | None = None) -> Tensor | None:
        """The whole parameter, or the whole of `own`, which is cut like it, on rank 0. Collective, if no `fetch`."""
        mesh = self.mesh
        own = local(self.model.get_parameter(placement.name) if own is None else own)
        if mesh.world.size == 1:
            return own
        if mesh.world.rank != 0:
            if self.is_owner(placement) and own.numel():
                _exchange(dist.isend, own.contiguous(), 0)
            return None
        whole = own.new_empty(placement.shape)
        for source in placement.owners(mesh.axes):
            at = placement.at(mesh.axes, source)
            part = own
            if source != 0 and (part := own.new_empty(placement.local_shape(*at))).numel():
                if fetch:
                    fetch(source, placement.name, part)
                else:
                    _exchange(dist.irecv, part, source)
            for box in placement.boxes(*at):
                whole[box.whole] = part[box.local]
        return whole

    def make_whole(self) -> None:
        """Put the whole parameters, and their gradients, in the model on every rank. Collective."""
        world = self.mesh.world
        device = self.mesh.device
        parameters = [self.model.get_parameter(placement.name) for placement in self.placements]
        graded = world.all_reduce(torch.tensor([p.grad is not None for p in parameters], device=device).int()).tolist()

        def everywhere(placement: Placement, own: Tensor) -> Tensor:
            whole = self.gather(placement, own)
            return world.broadcast(torch.empty(placement.shape, device=device) if whole is None else whole.float())

        for placement, has_gradient in zip(self.placements, graded, strict=True):
            own = parameters.pop(0)
            whole = nn.Parameter(everywhere(placement, own), own.requires_grad)
            if has_gradient:
                whole.grad = everywhere(placement, torch.zeros_like(own) if own.grad is None else own.grad)
            for path in placement.paths:
                set_by_path(self.model, path, whole)

    def together(self, action: str) -> contextlib.AbstractContextManager[None]:
        """If the enclosed work on files fails on one rank, raise the same error on all."""
        return together(self.mesh.world, action)


@contextlib.contextmanager
def together(group: Group, action: str) -> Iterator[None]:
    """If the enclosed work on files fails on one rank of `group`, raise the same error on all of them."""
    failure: ShardwrightError | None = None
    try:
        yield
    except ShardwrightError as error:
        failure = error
    except Exception as error:  # Whatever it is, the other ranks are waiting to hear of it.
        failure = StorageError(f"Cannot {action}: {str(error).rstrip('.') or type(error).__name__}.")
        failure.__cause__ = error
    for found in group.all_gather_object(failure):
        if found is not None:
            raise found


def _exchange(operation: Callable[..., Any], tensor: Tensor, peer: int) -> None:
    """As a batch, it uses the group's own NCCL communicator. A plain send would make one for each pair of ranks."""
    for work in dist.batch_isend_irecv([dist.P2POp(operation, tensor, peer)]):
        work.wait()
