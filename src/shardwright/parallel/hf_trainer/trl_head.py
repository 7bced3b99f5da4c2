"""TRL's `model(..., fused_lm_head=True)`, which gives each label's log-probability and no logits.

TRL's own reads the head's weight, of which a rank may hold a part, or nothing. This computes the same where the parts
are, for labelled positions only. It takes its settings from the function that TRL has put on the model.
"""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwright.errors import OptionError, PolicyError
from shardwright.parallel.comm import collectives
from shardwright.parallel.layers import token_scores, widening
from shardwright.parallel.layers.criterion import IGNORED
from shardwright.parallel.layers.vocabulary import VocabularyHead
from shardwright.parallel.step.passes import Rewritten

if TYPE_CHECKING:
    from types import MethodType

    from transformers import PreTrainedModel

FLAG = "fused_lm_head"
_SETTINGS = ("outputs", "temperature", "logit_scale", "final_logit_softcapping")
_SLICE = {"cpu": 2**23, "cuda": 2**26}  # Logits at once. Autograd keeps a few arrays of this size.


class TrlHead:
    """A stand-in for the `forward` that TRL has given a model."""

    def __init__(self, forward: MethodType) -> None:
        found = inspect.getclosurevars(forward.__func__)
        if missing := [name for name in _SETTINGS if name not in found.nonlocals]:
            raise OptionError(f"This release of TRL fuses the head in a way that is not known: it has no {missing[0]}.")
        if found.nonlocals.get("vocab_size") is not None:
            raise OptionError("parallel_trainer cannot honour a config's unpadded_vocab_size in TRL's losses.")
        self._wanted, self._temperature, self._scale, self._cap = (found.nonlocals[name] for name in _SETTINGS)
        self._output = found.globals["FusedCausalLMOutput"]

    @classmethod
    def take_from(cls, model: PreTrainedModel) -> TrlHead | None:
        """Give the model its own `forward` back, if TRL has replaced it."""
        function = getattr(vars(model).get("forward"), "__func__", None)
        if function is None or FLAG not in getattr(getattr(function, "__code__", None), "co_varnames", ()):
            return None
        return cls(vars(model).pop("forward"))

    def forward(self, rewritten: Rewritten, /, labels: Any = None, shift_labels: Any = None, **inputs: Any) -> Any:
        """The outputs, with the summed loss over `num_items_in_batch`, or else its mean."""
        model = rewritten.model
        path = rewritten.design.structure.head
        if unknown := [name for name in ("support_ids", "score_ids") if inputs.pop(name, None) is not None]:
            raise OptionError(f"parallel_trainer cannot honour {unknown[0]}.")
        head = model.get_submodule(path) if path else model.get_output_embeddings()
        if hasattr(head, "modules_to_save"):  # PEFT trains a copy of it.
            copies = [head.modules_to_save[name] for name in head.active_adapters if name in head.modules_to_save]
            head = copies[0] if copies and not head.disable_adapters else head.original_module
        if not isinstance(head, torch.nn.Linear) or (path is None and rewritten.pipeline):
            raise PolicyError(f"TRL's loss needs a plain linear head that the policy of {type(model).__name__} names.")
        items = inputs.pop("num_items_in_batch", None)
        hidden = model.base_model(**{**inputs, "use_cache": False}).last_hidden_state
        hidden, labels = (hidden[:, :-1], labels[:, 1:]) if shift_labels is None else (hidden, shift_labels)
        mask = labels != IGNORED
        call = (head, hidden[mask], labels[mask])
        if rewritten.router and path:
            found = rewritten.router.on_stage_of(path, self._scores, *call)
        else:
            found = self._scores(*call)
        fields = {name: value.new_zeros(mask.shape).masked_scatter(mask, value) for name, value in found.items()}
        loss = -found["log_probs"].sum() / (mask.sum().clamp(min=1) if items is None else items)
        return self._output(loss=loss, label_mask=mask, **fields)

    def _scores(self, head: Any, hidden: Tensor, labels: Tensor) -> dict[str, Tensor]:
        widths = head.widths if isinstance(head, VocabularyHead) else (len(head.weight),)
        group = head.state.mesh.tp if len(widths) > 1 else None
        if group:
            hidden = collectives.copy_to_region(hidden, group)
            labels = labels - sum(widths[: group.rank])
        weight = head.weight
        bias = head.bias

        def logits_of(rows: Tensor) -> Tensor:
            logits = widening.linear(rows, weight, bias).float()
            logits = logits if self._scale == 1 else logits * self._scale
            logits = logits if self._cap is None else self._cap * (logits / self._cap).tanh()
            return logits if self._temperature == 1 else logits / self._temperature

        step = max(_SLICE.get(hidden.device.type, _SLICE["cpu"]) // max(widths), 1)
        sums = token_scores.own_sums(logits_of, hidden, labels, self._wanted, step)
        sums = collectives.gather_columns(sums, group, [sums.shape[1]] * group.size) if group else sums
        found = token_scores.scores(sums.unflatten(1, (len(widths), -1)), sum(widths))
        return {name: value for name, value in found.items() if name in {"log_probs", *self._wanted}}
