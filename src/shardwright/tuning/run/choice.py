"""The layout of a run that is told only how many processes it has."""

from __future__ import annotations

import copy
import heapq
import logging
import os
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import torch
import transformers

from shardwright.common.adapting import ready_for_peft
from shardwright.errors import DataError
from shardwright.parallel.autolayout import hardware, report
from shardwright.parallel.autolayout.search import Budget, LayoutSearch
from shardwright.parallel.layout import world_size
from shardwright.parallel.rewrite.plan import size_text
from shardwright.parallel.rewrite.skeleton import build_skeleton, core_of
from shardwright.tuning.run.recipe import Recipe
from shardwright.tuning.tasks.task import Dataset
from shardwright.tuning.tasks.texts import TextDataset

if TYPE_CHECKING:
    from peft import LoraConfig

logger = logging.getLogger(__name__)

_LONGEST_ROWS = 200  # By their characters: those whose tokens are counted.


def with_chosen_layout(recipe: Recipe, dataset: Dataset, lora: LoraConfig | None) -> Recipe:
    """Choose the recipe's layout. A run uses the model's own loss, so its microbatches may be chosen too."""
    settings = recipe.settings
    processes = world_size(recipe.layout)
    is_text = isinstance(dataset, TextDataset)
    model = build_skeleton(copy.deepcopy(dataset.config), getattr(transformers, dataset.task.model_class))
    if lora:
        import peft

        with torch.device("meta"), ready_for_peft(model):
            model = core_of(peft.get_peft_model(model, copy.deepcopy(lora)))
    for name, parameter in model.named_parameters():
        if dataset.trainable.frozen and fnmatchcase(name, dataset.trainable.frozen):
            parameter.requires_grad_(False)
    here = int(os.environ.get("LOCAL_WORLD_SIZE", processes))
    budget = Budget(
        processes=processes,
        memory=recipe.memory or hardware.memory_of_each(here),
        batch_size=settings.batch_size,
        sequence_length=_longest_text(dataset) if is_text else None,
        device="cuda" if torch.cuda.device_count() else "cpu",
        processes_per_host=here,
        microbatches=[None, *(2**power for power in range(1, settings.batch_size.bit_length()))],
        padded=is_text,
    )
    best = LayoutSearch(model, budget, recipe.options).best(1)[0]
    logger.info("Chose %s, which should take %s on each process.", report.flags_of(best), size_text(best.memory))
    return Recipe(settings, best.layout, best.options)


def _longest_text(dataset: Dataset) -> int:
    rows = (row for listing in dataset.training for row in listing.rows)
    lengths = [1]
    for row in heapq.nlargest(_LONGEST_ROWS, rows, key=lambda row: len(row.content)):
        try:
            dataset.task.check(row)
        except DataError:  # It will be refused, or left out.
            continue
        lengths.append(len(dataset.task.example(dataset.task.blocks(row)[0], None).ids))
    return max(lengths) if len(lengths) > 1 else dataset.task.tokens.longest  # type: ignore[attr-defined]
