"""Packing a step's rows end to end, and the proof that a model keeps them apart.

transformers lets no token attend across a place where the positions start again. Not every model goes by that: some
build their own mask, count their own positions, or carry a state along the row.
"""

from __future__ import annotations

import copy
import heapq
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

import torch
import transformers

from shardwright.errors import ModelError, OptionError
from shardwright.parallel.miniature.comparison import is_close
from shardwright.parallel.miniature.dummy_inputs import run
from shardwright.parallel.miniature.miniature import make_miniature, undisturbed
from shardwright.parallel.miniature.shrink import Needs, configs_in
from shardwright.parallel.rewrite.skeleton import build_skeleton
from shardwright.tuning.tasks.task import IGNORED
from shardwright.tuning.tasks.tokens import TextExample, padded

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

    from shardwright.parallel.step.batches import Batch

# Attention is computed for the masked pairs too. At about this length it costs as much as the rest of a layer.
_ATTENTION_EQUALS_REST = 4096
# These say after how many positions a model behaves otherwise. The proof's rows must get that far.
_SPANS = re.compile(r"sliding_window|window_size|chunk_size|floor_scale")
_SHORT_SPAN = 8
_TRIED = ((0, 13), (1, 6), (3, 11), (2, 3), (4, 9))  # Rows of a miniature's inputs, and their lengths.


def packed_batch(examples: Sequence[TextExample], padding: int, longest: int, microbatches: int) -> Batch:
    """The examples in as many rows as cost least. Each microbatch gets a row, and none is over `longest` tokens."""
    counts = [*range(microbatches, len(examples), microbatches), len(examples)]
    options = []
    for count in counts:
        rows = _dealt(examples, count)
        length = max(sum(len(example.ids) for example in row) for row in rows)
        if length <= longest or count == len(examples):
            options.append((count * length * (_ATTENTION_EQUALS_REST + length), count, rows))
        if length == max(len(example.ids) for example in examples):  # More rows would be no shorter.
            break
    return _joined(min(options)[2], padding)


def _dealt(examples: Sequence[TextExample], count: int) -> list[list[TextExample]]:
    """Deal the examples, the longest first, each to the shortest of `count` rows."""
    rows: list[list[TextExample]] = [[] for _ in range(count)]
    lengths = [(0, place) for place in range(count)]
    for example in sorted(examples, key=lambda example: -len(example.ids)):
        length, place = lengths[0]
        rows[place].append(example)
        heapq.heapreplace(lengths, (length + len(example.ids), place))
    return rows


def _joined(rows: Sequence[Sequence[TextExample]], padding: int) -> Batch:
    """No example has a label on its first token, so none is predicted from the example before it."""
    return {
        "input_ids": padded([[token for each in row for token in each.ids] for row in rows], padding),
        "position_ids": padded([[place for each in row for place in range(len(each.ids))] for row in rows], 0),
        "labels": padded([[label for each in row for label in each.labels] for row in rows], IGNORED),
    }


def require_packable(config: PreTrainedConfig, model_class: str, name: str) -> None:
    """Refuse a model unless a shrunken copy gives packed rows the logits that it gives each alone."""

    def refuse(reason: str) -> NoReturn:
        raise OptionError(f"--pack would change the loss of {name}: {reason}. Leave it out.") from None

    if config._attn_implementation not in (None, "eager", "sdpa"):
        refuse(f"its attention is {config._attn_implementation}, which is given no mask")
    config = copy.deepcopy(config)
    for each in configs_in(config):
        fields = vars(each)
        spans = {key: value for key, value in fields.items() if type(value) is int and _SPANS.search(key)}
        fields.update({key: min(value, _SHORT_SPAN) for key, value in spans.items()})
    try:
        miniature = make_miniature(build_skeleton(config, getattr(transformers, model_class)), Needs())
    except ModelError as error:
        raise OptionError(f"--pack cannot be proved right for {name}. {error} Leave it out.") from None
    with undisturbed(), torch.no_grad():
        if reason := _difference(miniature.model, miniature.inputs[0]["input_ids"]):
            refuse(reason)


def _difference(model: PreTrainedModel, tokens: torch.Tensor) -> str | None:
    texts = [tokens[row, :length].tolist() for row, length in _TRIED]
    rows = [[TextExample(ids, ids) for ids in row] for row in (texts[:3], texts[3:])]
    try:
        alone = [torch.cat([run(model, {"input_ids": torch.tensor([e.ids])}).logits[0] for e in row]) for row in rows]
        outputs = run(model, _joined(rows, 0))
    except Exception as error:  # A model raises what it likes.
        return f"it fails on packed rows ({type(error).__name__})"
    if torch.is_tensor(outputs.get("aux_loss")):
        return "its routers' loss would count the padding, as output_router_logits is on"
    if not all(is_close(found[: len(wanted)], wanted) for found, wanted in zip(outputs.logits, alone, strict=True)):
        return f"its type, {model.config.model_type}, does not keep packed rows apart"
    return None
