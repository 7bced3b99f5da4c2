"""A model's loss and vocabulary. A description is right if parts of a batch add up, by it, to the stock loss."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import nn

from shardwright.parallel.comm.mesh import offline_mesh
from shardwright.parallel.derive.trace import Trace
from shardwright.parallel.families.terms import SEQUENCE, SPAN
from shardwright.parallel.layers.balance import RouterBalance, setting
from shardwright.parallel.layers.criterion import Criterion
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.layout import Layout
from shardwright.parallel.miniature.comparison import is_close, stock_loss
from shardwright.parallel.miniature.dummy_inputs import first_output, run, take
from shardwright.parallel.policy import Loss, RouterLoss, Term, Vocabulary
from shardwright.parallel.rewrite.editor import Editor, parameter_paths
from shardwright.parallel.rewrite.splits import is_plain_linear
from shardwright.parallel.rewrite.structure import ancestors, without_numbers
from shardwright.parallel.trees import Batch, tensors_in

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PARTS = ((0, 2), (2, 5))
_TIGHT = 1e-5  # The routers' term may be a thousandth of the loss.


def takes_labels(model: PreTrainedModel) -> bool:
    """Whether the model is meant to compute a loss."""
    return bool({"labels", "start_positions"} & set(inspect.signature(model.forward).parameters))


def find_vocabulary(model: PreTrainedModel, trace: Trace | None) -> Vocabulary | None:
    """The token embeddings and the head, if nothing else reads their weights. The head alone may still be fused."""
    modules = dict(model.named_modules(remove_duplicate=False))
    try:
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings()
    except (NotImplementedError, AttributeError):
        return None
    if not isinstance(embedding, nn.Embedding):
        return None
    head_path = next((path for path, m in modules.items() if m is head and isinstance(head, nn.Linear)), None)
    aliases = parameter_paths(model)
    weights = {embedding.weight, *([head.weight] if head_path else [])}
    embeddings = [ancestors(path)[0] for weight in weights for path in aliases[weight] if path != f"{head_path}.weight"]
    if not all(_only_looks_up(modules[path]) for path in embeddings) or (head_path and not is_plain_linear(head)):
        return None
    if trace is not None:
        users = {modules[path]: trace.calls[path] for path in (*embeddings, *filter(None, [head_path]))}
        calls = [call for each in users.values() for call in each]
        if sum(trace.uses[aliases[w][0]] for w in weights) > len(calls) or any(len(c.given) != 1 for c in calls):
            return None
    return Vocabulary(embedding=[f"^{path}" for path in sorted(embeddings)], head=head_path and f"^{head_path}")


def _only_looks_up(module: nn.Module) -> bool:
    plain = type(module).forward is nn.Embedding.forward or "Scaled" in type(module).__name__
    return isinstance(module, nn.Embedding) and plain and len(list(module.parameters())) == 1 and not module.max_norm


@torch.no_grad()
def couples_rows(model: PreTrainedModel, inputs: Batch) -> bool:
    """Whether a row's results depend on the other rows of its batch."""
    whole = first_output(run(model, inputs))
    parts = [first_output(run(model, take(inputs, *part))) for part in _PARTS]
    return all(part.shape[1:] == whole.shape[1:] for part in parts) and not is_close(torch.cat(parts), whole)


@torch.no_grad()
def derive_loss(model: PreTrainedModel, batches: list[Batch], vocabulary: Vocabulary | None) -> Loss | None:
    """The first description that gives the stock loss on all `batches`, which have labels."""
    head = vocabulary.head[1:] if vocabulary and vocabulary.head else None
    switch = {RouterLoss.switch: False} if setting(model, RouterLoss.switch) is not None else {}
    batches = [batch | switch for batch in batches]
    problem = getattr(model.config, "problem_type", None)
    trace = Trace(model, batches[0])
    expected = [stock_loss(run(model, batch)) for batch in batches]
    by_problem = getattr(model.config, "problem_type", None) is not None and first_output(trace.outputs).ndim == 2
    for terms in _guesses(trace, head, by_problem):
        may_shift_labels = model.config.is_encoder_decoder and terms[0].kind != "own"
        for decoder_inputs in (False, True) if may_shift_labels else (False,):
            loss = Loss(type(model), terms, decoder_inputs=decoder_inputs)
            if all(_adds_up(Criterion(model, loss, head), *pair) for pair in zip(batches, expected, strict=True)):
                model.config.problem_type = problem
                router = _derive_router(model, batches[0], expected[0]) if switch else None
                return dataclasses.replace(loss, loss_kwargs=takes_a_count(model, batches[0]), router=router)
    return None


def _guesses(trace: Trace, head: str | None, by_problem: bool) -> Iterator[list[Term]]:
    if "start_positions" in trace.batch:
        yield SPAN
        return
    if by_problem:
        yield SEQUENCE
    calls = trace.calls[head] if head else []
    logits = trace.outputs.get("logits")
    unchanged = len(calls) == 1 and calls[0].returned is logits and logits._version == calls[0].version
    for shift in (True, False):
        yield [Term("tokens" if unchanged else "classes", shift=shift)]
    for shift in (True, False):
        yield [Term("own", shift=shift)]
    yield [Term("own", shift=True, per="attended label")]
    yield [Term("own", per="row")]
    yield [Term("own", per="nothing")]


def _adds_up(criterion: Criterion, batch: Batch, expected: torch.Tensor) -> bool:
    try:
        counts = {term: max(criterion.count(term, target), 1) for term, target in criterion.targets(batch).items()}
        total = torch.zeros(())
        for part in (take(batch, *rows) for rows in _PARTS):
            _, sums = criterion.run(lambda **inputs: run(criterion.model, inputs), part, criterion.targets(part))
            total += sum(term.weight * sums[term] / counts[term] for term in sums)
    except Exception:
        return False
    return is_close(total, expected, _TIGHT)


def takes_a_count(model: PreTrainedModel, batch: Batch) -> bool:
    """Whether the model's loss heeds `num_items_in_batch`."""
    try:
        one, two = (run(model, {**batch, "num_items_in_batch": torch.tensor(count)})["loss"] for count in (1, 2))
    except TypeError:
        return False
    return not is_close(one, two)


def _derive_router(model: PreTrainedModel, batch: Batch, without: torch.Tensor) -> RouterLoss | None:
    """The routers' loss, or None if switching it on adds something else to the loss, or nothing."""
    editor = Editor()
    try:
        trace = Trace(model, batch | {RouterLoss.switch: True})
        logits = trace.outputs["router_logits"]
        # The innermost module that returns them ends first.
        _, path, place = min(
            (call.end, path, place)
            for path, calls in trace.calls.items()
            for call in calls
            for place, tensor in enumerate(tensors_in(call.returned))
            if tensor is logits[-1]
        )
        names = ("num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts")
        top_k = next(name for name in names if setting(model, name))
        role = RouterLoss(f"^{without_numbers(path)}", output=place, top_k=top_k)
        balance = RouterBalance(model, role, RunState(offline_mesh(Layout(), device="cpu")))
        for index, (other, module) in enumerate(list(model.named_modules())):
            if without_numbers(other) == without_numbers(path):
                editor.wrap(module, balance.watch, index)
        with balance.step(), balance.microbatch(batch):
            run(model, batch)
        found = balance.settle()
        added = is_close(without + balance.weight * found, trace.outputs["loss"], _TIGHT)
        return role if added and is_close(found, trace.outputs["aux_loss"], _TIGHT) else None
    except Exception:
        return None
    finally:
        editor.undo()
