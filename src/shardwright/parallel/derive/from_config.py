"""A policy for a model that has no miniature: from its structure, and the tensor-parallel plan in its config.

Nothing here can be proved, so it takes only what cannot be read in two ways.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

from shardwright.parallel.derive import losses, stacks
from shardwright.parallel.derive.blocks import holds_experts
from shardwright.parallel.derive.norms import derive_norms
from shardwright.parallel.families.terms import CLASSES, SEQUENCE, SPAN
from shardwright.parallel.policy import Attention, Experts, Loss, Mlp, Policy, Term
from shardwright.parallel.rewrite.structure import is_within, join, outside, without_numbers

_GENERIC_HEADS = {
    "GenericForSequenceClassification": SEQUENCE,
    "GenericForTokenClassification": CLASSES,
    "GenericForQuestionAnswering": SPAN,
}


def policy_from_config(model: PreTrainedModel) -> Policy:
    """The language model's layers are the stack. All else but the vocabulary is replicated."""
    vocabulary = losses.find_vocabulary(model, None)
    tokens = [path[1:] for path in (*vocabulary.embedding, *filter(None, [vocabulary.head]))] if vocabulary else []
    lists = [
        path for path in stacks.layer_lists(model) if any(is_within(t, stacks.home_of(model, path)) for t in tokens)
    ]
    if not lists:
        return Policy(model_type=model.config.model_type, losses=list(_losses(model)))
    path = max(lists, key=lambda path: stacks.size_of(model.get_submodule(path)))
    assert vocabulary is not None
    units = list(outside(model, [path]))
    stem = [unit for unit in units if f"^{unit}" in vocabulary.embedding and not model.config.is_encoder_decoder]
    roles = [role for role in planned_roles(model) if is_within(role.path[1:], path)]
    layers = dict(model.get_submodule(path).named_modules(prefix=path))
    return Policy(
        model_type=model.config.model_type,
        attention=[role for role in roles if isinstance(role, Attention)],
        mlp=[role for role in roles if isinstance(role, Mlp)],
        # Those that transformers can run by its own grouped products all take the same arguments.
        experts=[Experts(f"^{at}") for at, m in layers.items() if holds_experts(m) and hasattr(m, "has_gate")],
        norms=derive_norms(model, []),
        vocabulary=vocabulary,
        stacks=[dataclasses.replace(stacks.describe_stack(model, path), stem=[f"^{u}" for u in stem], positions=2048)],
        replicated=[f"^{unit}" for unit in units if unit not in stem and f"^{unit}" != vocabulary.head],
        losses=list(_losses(model)),
    )


def _losses(model: PreTrainedModel) -> Iterator[Loss]:
    yield from (Loss(name, terms) for name, terms in _GENERIC_HEADS.items())
    stock = next(kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers."))
    name = stock.__name__
    reduction = getattr(model.config, "ctc_loss_reduction", None)
    if not losses.takes_labels(model):
        return
    if name.endswith("ForCTC") and reduction:
        yield Loss(stock, [Term("own", per="row" if reduction == "mean" else "nothing")])
    elif name.endswith(("ForCausalLM", "ForMaskedLM", "ForConditionalGeneration")):
        shift = not name.endswith("ForMaskedLM") and not model.config.is_encoder_decoder
        yield Loss(stock, [Term("own", shift=shift)], loss_kwargs=shift)


def planned_roles(model: nn.Module) -> Iterator[Attention | Mlp]:
    """The blocks of every layer that a config's plan gives column linears and one row linear, of whatever style."""
    planned: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for home, module in model.named_modules():
        if isinstance(module, PreTrainedModel):
            for path, style in (getattr(module.config, "base_model_tp_plan", None) or {}).items():
                parent, _, child = path.rpartition(".")
                side = next((side for side in ("colwise", "rowwise") if side in style), "other")
                planned[without_numbers(join(home, parent))][side].append(child)
    for path, block in model.named_modules():
        entries = planned.get(without_numbers(path))
        if entries and (role := _role(block, f"^{path}", entries["colwise"], entries["rowwise"])):
            yield role


def _role(block: nn.Module, path: str, column_names: list[str], row_names: list[str]) -> Attention | Mlp | None:
    children = dict(block.named_children())
    columns, rows = ({n: children[n] for n in names if n in children} for names in (column_names, row_names))
    if len(rows) != 1 or not columns or any(type(m) is not nn.Linear for m in (*columns.values(), *rows.values())):
        return None
    ((out, row),) = rows.items()
    widths = [column.out_features for column in columns.values()]
    others = {name: p for name, p in block.named_parameters() if name.partition(".")[0] not in (*columns, out)}
    head_size = getattr(block, "head_dim", None)
    if any(parameter.shape != (head_size,) or "." not in name for name, parameter in others.items()):
        return None
    if head_size is None:
        return Mlp(path, up=list(columns), down=out) if set(widths) == {row.in_features} else None
    if len(widths) != 3 or widths[0] != row.in_features or widths[1] != widths[2]:
        return None
    return Attention(
        path,
        qkv=list(columns),
        out=out,
        per_head=["num_heads", "num_attention_heads"],
        shared=sorted({name.partition(".")[0] for name in others}),
        fusable=getattr(block, "attn_logit_softcapping", None) is None,
    )
