"""What a plan says about the parts that a layout leaves whole."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from shardwright.parallel.rewrite.any_module import is_any_module
from shardwright.parallel.rewrite.design import Design
from shardwright.parallel.rewrite.structure import ancestors, is_within, without_numbers

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_WORTH_A_NOTE = 0.01  # Of all parameters.


def about(model: PreTrainedModel, design: Design) -> list[str]:
    structure = design.structure
    layout = design.layout
    notes = []
    if layout.tp > 1 and (structure.embeddings or structure.head) and not design.splits.tokens:
        notes.append("The embedding and the output head are not split: they have adapters, or differ in size.")
    if layout.tp > 1 and (whole := _not_split(model, design)):
        notes.append(f"Not split by tp, and so replicated: {', '.join(whole)}.")
    if design.stages.replicated:
        paths = dict.fromkeys(without_numbers(path) for path in design.stages.replicated)
        notes.append(f"Replicated, and run on every pipeline stage: {', '.join(paths)}.")
    if layout.dp > 1 and layout.zero == 3 and structure.towers:
        paths = dict.fromkeys(without_numbers(tower.path) for tower in structure.towers)
        notes.append(f"FSDP gathers these for the whole step, and not layer by layer: {', '.join(paths)}.")
    if is_any_module(model) and layout.dp > 1 and layout.zero == 3:
        paths = dict.fromkeys(stack.path or type(model).__name__ for stack in structure.stacks)
        notes.append(f"FSDP gathers {', '.join(paths) or 'nothing'} layer by layer, and the rest for the whole step.")
    if design.options.frozen_dtype == "nf4" and not any(placement.packing for placement in design.placements):
        notes.append("Nothing is stored in 4 bits, as no linear layer is frozen. nf4 needs LoRA.")
    if not structure.loss and not is_any_module(model):
        whole_logits = ", which gets the full logits" if structure.head else ""
        notes.append(f"The loss of {type(model).__name__} is not known, so training needs a loss_fn{whole_logits}.")
    return notes


def _not_split(model: PreTrainedModel, design: Design) -> list[str]:
    """The largest modules of which nothing is split."""
    structure = design.structure
    sizes = Counter[str]()
    touched = {above for p in design.placements if p.split for path in p.paths for above in ancestors(path)}
    vocabulary = [*structure.embeddings, *filter(None, [structure.head])]
    for placement in design.placements:
        if not placement.split and not any(is_within(placement.name, path) for path in vocabulary):
            whole = next(path for path in (*ancestors(placement.name)[::-1], placement.name) if path not in touched)
            sizes[without_numbers(whole)] += model.get_parameter(placement.name).numel()
    total = sum(parameter.numel() for parameter in model.parameters())
    return [path for path, size in sizes.most_common() if size >= _WORTH_A_NOTE * total]
