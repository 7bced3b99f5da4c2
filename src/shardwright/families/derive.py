"""A policy worked out from the tensor-parallel plan that a transformers config carries."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from shardwright.errors import PolicyError
from shardwright.families.registry import supported
from shardwright.families.terms import CLASSES, SEQUENCE, SPAN
from shardwright.policy import Attention, Loss, Mlp, Policy, RmsNorm, Stack, Term, Vocabulary
from shardwright.trees import map_tensors

_STYLES = {
    "colwise": "column",
    "rowwise": "row",
    "replicate": "replicated",
    "replicated": "replicated",
    "replicated_with_grad_allreduce": "replicated",
}
_GENERIC_HEADS = {
    "GenericForSequenceClassification": SEQUENCE,
    "GenericForTokenClassification": CLASSES,
    "GenericForQuestionAnswering": SPAN,
}


class _Unsafe(Exception):
    """Why no policy can be derived."""


def derive_policy(model: Any) -> Policy:
    """The policy for `model`, which is on the meta device and is thrown away afterwards."""
    try:
        return _derive(model)
    except _Unsafe as reason:
        raise PolicyError(
            f"{type(model).__name__} (model type {model.config.model_type!r}) has no policy, and none can be derived: "
            f"{reason}. Supported: {supported()}, and models whose tensor-parallel plan has only column, row and "
            "replicated entries. Pass your own with policy= or register_policy."
        ) from None


def _derive(model: Any) -> Policy:
    plan = getattr(model.config, "base_model_tp_plan", None)
    if not plan:
        raise _Unsafe("its config has no tensor-parallel plan")
    base, embedding = model.base_model, model.get_input_embeddings()
    names = {module: name for name, module in base.named_modules()}
    blocks: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for path, style in plan.items():
        if path == names.get(embedding):  # Split by the vocabulary role, whatever the plan says.
            continue
        if style not in _STYLES:
            raise _Unsafe(f"its plan gives {path} the style {style!r}")
        parent, _, child = path.rpartition(".")
        blocks[parent][_STYLES[style]].append(child)
    lists = {path.partition(".*")[0] for path in blocks}
    if len(lists) != 1 or not all(".*." in path for path in blocks):
        raise _Unsafe("its plan does not describe the blocks of one list of layers")
    stack = lists.pop()
    roles = [_block_role(base, path, entries) for path, entries in blocks.items()]
    head = model.get_output_embeddings()
    stem, losses = _trace(model, base, base.get_submodule(stack)[0], head)
    return Policy(
        model_type=model.config.model_type,
        attention=[role for role in roles if isinstance(role, Attention)],
        mlp=[role for role in roles if isinstance(role, Mlp)],
        norms=[norm for kind in dict.fromkeys(map(type, names)) if (norm := _as_rms_norm(kind))],
        vocabulary=Vocabulary(
            embedding=names[embedding], head=next((name for name, m in model.named_modules() if m is head), None)
        ),
        stacks=[Stack(stack, stem=stem, positions=2048)],
        losses=losses,
    )


def _block_role(base: nn.Module, path: str, entries: dict[str, list[str]]) -> Attention | Mlp:
    try:
        block = base.get_submodule(path.replace("*", "0"))
        columns = [block.get_submodule(name) for name in entries["column"]]
        rows = [block.get_submodule(name) for name in entries["row"]]
    except AttributeError as error:
        raise _Unsafe(f"its plan names a module in {path} that the first layer lacks ({error})") from None
    if len(rows) != 1 or not columns or any(type(module) is not nn.Linear for module in columns + rows):
        raise _Unsafe(f"{path} is not column linears followed by one row linear")
    listed = entries["column"] + entries["row"]
    others = {name: p for name, p in block.named_parameters() if name.partition(".")[0] not in listed}
    head_size = getattr(block, "head_dim", None)
    for name, parameter in others.items():
        if parameter.shape != (head_size,) or "." not in name:
            raise _Unsafe(f"its plan does not say how to split {path}.{name}")
    if head_size is None and all(column.out_features == rows[0].in_features for column in columns):
        return Mlp(path, up=entries["column"], down=entries["row"][0])
    if head_size is None or len(columns) != 3 or columns[0].out_features != rows[0].in_features:
        raise _Unsafe(f"{path} packs several projections into one")
    return Attention(
        path,
        qkv=entries["column"],
        out=entries["row"][0],
        per_head=["num_heads", "num_attention_heads"],
        shared=sorted({name.partition(".")[0] for name in others}),
        fusable=getattr(block, "attn_logit_softcapping", None) is None,
    )


def _as_rms_norm(kind: type) -> RmsNorm | None:
    """The role of a norm class, if a small one of it gives the numbers that the role would."""
    if not kind.__name__.endswith("RMSNorm"):
        return None
    x = torch.linspace(-2, 3, 16).view(2, 8)
    try:
        norm = kind(8, eps=0.25)
        norm.weight.data = torch.linspace(0.5, 2, 8)
        result = norm(x)
    except (TypeError, AttributeError):
        return None
    for eps in (name for name in ("variance_epsilon", "eps") if getattr(norm, name, None) == 0.25):
        for offset in (0.0, 1.0):
            if torch.allclose(result, torch.rms_norm(x, [8], norm.weight + offset, 0.25), atol=1e-6):
                return RmsNorm(kind, eps=eps, offset=offset)
    return None


def _trace(model: Any, base: nn.Module, first: nn.Module, head: nn.Module | None) -> tuple[list[str], list[Loss]]:
    """Run the model without weights, to see what runs before the first layer and what its loss is made of."""
    ran: dict[nn.Module, Any] = {}
    for module in base.children():
        if list(module.buffers()) and not list(module.parameters()):
            _run_on_cpu(module)
    for module in (*base.children(), first, *([head] if head is not None else [])):
        module.register_forward_hook(lambda module, _, output: ran.__setitem__(module, output))
    ids = torch.zeros(1, 2, dtype=torch.long, device="meta")
    inputs = {"input_ids": ids, "attention_mask": torch.zeros(1, 1, 2, 2, device="meta"), "use_cache": False}
    marker = torch.zeros((), device="meta")
    causal = type(model).__name__.endswith("ForCausalLM") and type(model).__module__.startswith("transformers.")
    if causal:
        model.loss_function = lambda *args, **kwargs: marker
        inputs["labels"] = ids
    try:
        outputs = model.float().eval()(**inputs)
        order = list(ran)
        stem = [name for name, child in base.named_children() if child in order[: order.index(first)]]
    except Exception as error:
        raise _Unsafe(f"it does not run on token ids without weights ({error})") from None
    if causal and outputs.loss is marker:
        kind: Any = "tokens" if head is not None and outputs.logits is ran.get(head) else "classes"
        return stem, [Loss(type(model), [Term(kind, shift=True)], loss_kwargs=True)]
    return stem, [Loss(name, terms) for name, terms in _GENERIC_HEADS.items()]


def _run_on_cpu(module: nn.Module) -> None:
    """A rotary embedding may read its positions or enter autocast, and the meta device allows neither."""
    module.to_empty(device="cpu").register_forward_pre_hook(
        lambda _, *inputs: map_tensors(lambda tensor: torch.zeros_like(tensor, device="cpu"), inputs), with_kwargs=True
    )
    module.register_forward_hook(lambda _, __, output: map_tensors(lambda tensor: tensor.to("meta"), output))
