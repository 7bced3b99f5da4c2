"""One call of a model on the global batch: each data-parallel rank runs a part, and all get the whole outputs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.common.processes import Group
from shardwright.common.ranges import even_ranges
from shardwright.errors import DataError
from shardwright.parallel.comm.mesh import Mesh
from shardwright.parallel.hf_trainer.sharing import Sharing
from shardwright.parallel.layers.calls import cache_in
from shardwright.parallel.layers.criterion import IGNORED
from shardwright.parallel.layers.user_code import FORWARD_HOOKS, is_users_hook, name_of
from shardwright.parallel.step import batches
from shardwright.parallel.step.gathered import Parts, whole
from shardwright.parallel.trees import Batch, map_tensors, tensors_in, with_tensors

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

_ENDS = ("cu_seq_lens_q", "cu_seq_lens_k")  # Where each document ends, counted through all the rows.


@dataclass(frozen=True)
class Cut:
    """Each rank's run of rows, for `dim` 0, or of positions in a packed row, for 1. With None, the first has all."""

    group: Group
    dim: int | None
    runs: list[range]

    @property
    def is_filler(self) -> bool:
        """Whether this rank has no part. It then runs the first rank's, to keep in step."""
        return not self.runs[self.group.rank]

    @property
    def run(self) -> range:
        """What this rank runs."""
        return self.runs[self.group.rank] or self.runs[0]

    def take(self, inputs: Batch) -> Batch:
        """This rank's part of `inputs`."""
        if self.dim is None:
            return inputs
        run = self.run
        total = self.runs[-1].stop
        part = {name: value for name, value in inputs.items() if name not in _ENDS}
        if self.dim == 0:
            part = batches.take_rows(part, total, run)
        else:
            part = map_tensors(lambda t: t[:, run.start : run.stop] if t.shape[:2] == (1, total) else t, part)
        for name in inputs.keys() & _ENDS:
            width = int(inputs[name][-1]) // total
            first = run.start * width
            part[name] = (inputs[name].clamp(first, run.stop * width) - first).unique_consecutive()
        return part


class Splitter:
    """A splitter shares out the calls of one model. Its methods are collective."""

    def __init__(self, model: PreTrainedModel, mesh: Mesh, sharing: Sharing) -> None:
        self._model = model
        self._sharing = sharing
        self._mesh = mesh
        self._group = mesh.dp
        self._uncut = Cut(mesh.dp, None, even_ranges(1, mesh.dp.size))
        self._coupled: set[frozenset[str]] = set()  # The arguments of calls whose outputs do not go by row.
        self._has_warned = False

    def cut(self, inputs: Batch) -> Cut:
        """How to share out a call that all ranks make."""
        if len(set(self._group.all_gather_object(batches.digest([inputs])))) > 1:
            raise DataError(
                "The dp ranks called the model with different inputs, but each must have the global batch. Pass a "
                "data loader of your own through self.accelerator.prepare, and give it no DistributedSampler. Or pass "
                "average_over_ranks=True, and each rank keeps its own examples, as under DDP."
            )
        by_row = {name: value for name, value in inputs.items() if name not in _ENDS}
        try:
            rows = batches.count_rows(by_row)
            can_cut = batches.can_cut(by_row, self._model.config) and cache_in((), inputs) is None
        except DataError:
            can_cut = False
        if not can_cut or frozenset(inputs) in self._coupled:
            return self._not_cut()
        if rows == 1 and (documents := self._documents(by_row)):
            return Cut(self._group, 1, documents)
        return Cut(self._group, 0, even_ranges(rows, self._group.size))

    def _documents(self, inputs: Batch) -> list[range] | None:
        """Runs of about equal length, between the documents of a packed row, which do not attend to each other."""
        positions = batches.with_document_positions(inputs).get("position_ids")
        if positions is None or "attention_mask" in inputs or not self._model.can_generate():
            return None
        length = positions.shape[-1]
        if any(tensor.ndim and tensor.shape[:2] != (1, length) for tensor in tensors_in(inputs)):
            return None
        is_start = positions[0] == 0
        if "labels" in inputs and "shift_labels" not in inputs:  # Or the document before would predict that label.
            is_start &= inputs["labels"][0] == IGNORED
        starts = [0, *is_start.nonzero()[:, 0].tolist(), length]
        size = self._group.size
        ends = sorted({min(starts, key=lambda start: abs(start * size - length * n)) for n in range(size + 1)})
        ends += [length] * (size + 1 - len(ends))
        return [range(ends[rank], ends[rank + 1]) for rank in range(size)]

    def _hook_that_loss_may_read(self) -> str | None:
        """A forward hook on any rank. What it keeps would have only that rank's rows, and the loss has all."""
        if not self._sharing.users_loss:
            return None
        tables = (vars(module)[kind] for module in self._model.modules() for kind in FORWARD_HOOKS)
        own = next((name_of(hook) for table in tables for hook in table.values() if is_users_hook(hook)), None)
        return next(filter(None, self._mesh.world.all_gather_object(own)), None)

    def _not_cut(self, reason: str = "") -> Cut:
        if self._mesh.rank == 0 and not self._has_warned:
            logger.warning(
                "This call of %s cannot be split by rows%s, so every dp rank runs the whole global batch. That is "
                "exact, but saves no time. With average_over_ranks=True each runs its own examples, as under DDP.",
                type(self._model).__name__,
                reason,
            )
        self._has_warned = True
        return self._uncut

    def call(self, run: Callable[[Batch, Cut], tuple[Any, Callable[[Tensor], Tensor] | None]], inputs: Batch) -> Any:
        """The outputs for all of `inputs`.

        `run(part, cut)` returns a part's outputs. If they have a loss that can be added up, it also returns the
        function that makes this rank's term of it.
        """
        inputs = map_tensors(whole, inputs)
        cut = self.cut(inputs)
        if hook := self._hook_that_loss_may_read():
            cut = self._not_cut(f", as your loss may read what the hook {hook} has seen")
        outputs, term = run(cut.take(inputs), cut)
        if cut.dim is not None:
            forms = self._group.all_gather_object(_forms(outputs, cut, term is not None))
            if forms[0] is not None and forms == forms[:1] * len(forms):
                return self._joined(outputs, cut, term)
            self._coupled.add(frozenset(inputs))
            outputs, _ = run(inputs, self._not_cut())
        return map_tensors(self._of_first_rank, outputs)

    def _of_first_rank(self, tensor: Tensor) -> Tensor:
        counts = list(map(len, self._uncut.runs))
        return Parts(self._mesh, tensor[None][: counts[self._group.rank]], 0, counts).gather()[0]

    def _joined(self, outputs: Any, cut: Cut, term: Callable[[Tensor], Tensor] | None) -> Any:
        assert cut.dim is not None
        joined = []
        for tensor in tensors_in(outputs):
            if tensor.ndim == 0 and term:
                joined.append(Parts(self._mesh, term(tensor)[None], 0, [1] * self._group.size).gather().sum())
                continue
            counts = list(map(len, cut.runs))
            if tensor.shape[cut.dim] < len(cut.run):  # A number for each next token: the row's last has none.
                tensor = F.pad(tensor, (0, 1))
                counts[max(rank for rank, count in enumerate(counts) if count)] -= 1
            own = tensor.narrow(cut.dim, 0, counts[self._group.rank])
            joined.append(Parts(self._mesh, own, cut.dim, counts).as_tensor())
        return with_tensors(outputs, joined)

    def generate(self, run: Callable[[Batch], Any], inputs: Batch) -> Any:
        """The tokens that `run` generates for all of `inputs`, padded as `generate` pads the rows that end early."""
        cut = self.cut(inputs)
        if cut.dim == 0 and any(_may_name_rows(value, cut.runs[-1].stop) for value in inputs.values()):
            cut = self._not_cut()
        if cut.dim == 0:
            found = _without_cache(run(cut.take(inputs)))
            tokens: Any = found["sequences"] if isinstance(found, Mapping) and list(found) == ["sequences"] else found
            is_tokens = isinstance(tokens, Tensor) and tokens.ndim == 2
            shapes: list[Any] = self._group.all_gather_object(tokens.shape if is_tokens else None)
            if None not in shapes:
                counts = [shape[0] if rows else 0 for shape, rows in zip(shapes, cut.runs, strict=True)]
                missing = max(shape[1] for shape in shapes) - tokens.shape[1]
                own = F.pad(tokens[: counts[self._group.rank]], (0, missing), value=self._padding(inputs))
                return with_tensors(found, [Parts(self._mesh, own, 0, counts).gather()])
            self._coupled.add(frozenset(inputs))
        found = self._group.broadcast_object(map_tensors(Tensor.cpu, _without_cache(run(inputs))))
        return map_tensors(lambda tensor: tensor.to(self._mesh.device), found)

    def _padding(self, inputs: Batch) -> int:
        configs = [inputs.get("generation_config"), self._model.generation_config]
        for name in ("pad_token_id", "eos_token_id"):
            for token in [inputs.get(name), *(getattr(config, name, None) for config in configs)]:
                if token is not None:
                    return int(torch.as_tensor(token).flatten()[0])
        return 0


def _may_name_rows(setting: object, rows: int) -> bool:
    """Whether a setting of `generate` may, or may not, be one for each row. A function is told each row's number."""
    is_list = isinstance(setting, list | tuple) or (isinstance(setting, Tensor) and setting.ndim == 1)
    return callable(setting) or (is_list and len(setting) == rows)  # type: ignore[arg-type]


def _without_cache(result: object) -> object:
    if not isinstance(result, Mapping):
        return result
    return type(result)(**{name: value for name, value in result.items() if cache_in((value,), {}) is None})


def _forms(outputs: object, cut: Cut, has_term: bool) -> list[object] | None:
    """What must be alike on all ranks for their outputs to be joined. None if one is not a result for each row."""
    assert cut.dim is not None
    names = list(outputs) if isinstance(outputs, Mapping) else []
    values = list(outputs.values()) if isinstance(outputs, Mapping) else [outputs]
    tensors = tensors_in(outputs)
    if has_term and tensors and tensors[0].ndim == 0:
        names = names[1:]
        tensors = tensors[1:]
    # A contrastive model's logits compare each row with all the others.
    if any("loss" in name or name.startswith("logits_per") for name in names):
        return None
    if cache_in(tuple(values), {}) is not None:
        return None
    lengths = {len(cut.run), len(cut.run) - cut.dim}
    if any(tensor.ndim <= cut.dim or tensor.shape[cut.dim] not in lengths for tensor in tensors):
        return None
    return [(each.shape[: cut.dim], each.shape[cut.dim + 1 :], each.dtype, each.requires_grad) for each in tensors]
