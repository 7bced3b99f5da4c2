"""A model's loss, computed from its policy's description as sums and counts, which add up over parts of a batch."""

from __future__ import annotations

import contextlib
import inspect
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.common.cuda import upload
from shardwright.errors import DataError, PolicyError
from shardwright.parallel.layers.balance import setting
from shardwright.parallel.layers.calls import Forward
from shardwright.parallel.layers.user_code import has_users_hooks
from shardwright.parallel.layers.vocabulary import VocabularyHead
from shardwright.parallel.policy import Loss, Term
from shardwright.parallel.trees import Batch

if TYPE_CHECKING:
    from transformers import PreTrainedModel

IGNORED = -100


class Criterion:
    """The loss of one model. `head` is the path of its projection onto the vocabulary."""

    def __init__(self, model: PreTrainedModel, loss: Loss, head: str | None) -> None:
        self.model = model
        self.loss = loss
        self.head = head
        names = inspect.signature(model.forward).parameters
        self._label_arguments = {name for name in names if name.endswith(("label", "labels")) and "input" not in name}

    def targets(self, batch: Batch) -> dict[Term, Tensor]:
        """The labels of each term that `batch` has labels for: one per prediction, and checked."""
        terms = [term for term in self.loss.terms if batch.get(term.labels) is not None]
        if not terms:
            names = " or ".join(repr(term.labels) for term in self.loss.terms)
            raise DataError(f"The batch has no {names}. Add them, or pass loss_fn for a loss of your own.")
        described = {term.labels for term in self.loss.terms} | {"shift_labels"}
        for name in self._label_arguments - described:
            if batch.get(name) is not None:
                raise PolicyError(
                    f"The policy does not describe the loss that {type(self.model).__name__} computes from {name!r}. "
                    "Pass loss_fn(outputs, microbatch), which returns a sum and a count."
                )
        return {term: self._target(term, batch) for term in terms}

    def count(self, term: Term, target: Tensor) -> int:
        """What the term's mean divides by. It is 0 for a sum."""
        if term.kind == "own" and term.per in ("row", "nothing"):
            return len(target) if term.per == "row" else 0
        if self._problem(term) == "single_label_classification":
            return int((target != IGNORED).sum())
        return target.numel()

    def is_mean_over_labels(self, term: Term) -> bool:
        """Whether a count of labels can stand in for the term's own."""
        return term.kind != "own" or term.per in ("label", "attended label")

    def run(self, forward: Forward, batch: Batch, targets: dict[Term, Tensor]) -> tuple[Any, dict[Term, Tensor]]:
        """The model's outputs and each term's sum. Logits over the vocabulary are None if they were never formed."""
        head = self._plain_head() if any(term.kind == "tokens" for term in targets) else None
        with contextlib.ExitStack() as stack:
            held = stack.enter_context(head.holding()) if head else []
            outputs = forward(**self._inputs(batch))
        if outputs.get("aux_loss") is not None and self.loss.router is None:
            raise PolicyError(
                f"{type(self.model).__name__} adds an auxiliary loss that its policy does not describe. Give its Loss "
                "a RouterLoss, or turn output_router_logits off."
            )
        sums = {}
        for term, target in targets.items():
            if term.kind == "own":
                sums[term] = self._own_sum(term, outputs[term.output], target)
            elif term.kind != "tokens" or head is None:
                sums[term] = self._sum(term, outputs[term.logits], target)
            elif len(held) != 1 or not held[0].is_unchanged(outputs[term.logits]):
                raise PolicyError(
                    f"{type(self.model).__name__} changes the output of {self.head} before its loss, so its policy "
                    "must give that term the kind 'classes', not 'tokens'."
                )
            else:
                hidden = held[0].hidden
                flat = self._flat(term, target, held[0].hidden)
                kept = (flat != IGNORED).nonzero()[:, 0]
                rows, labels = upload(torch.stack([kept, flat[kept]]), hidden.device)
                sums[term] = head.cross_entropy(hidden.flatten(0, -2).index_select(0, rows), labels)
                outputs = type(outputs)(**{name: value for name, value in outputs.items() if name != term.logits})
        return outputs, sums

    def _own_sum(self, term: Term, loss: Tensor, target: Tensor) -> Tensor:
        if term.per == "nothing":
            return loss.reshape(())
        count = self.count(term, target)
        return (loss if count else loss.nan_to_num()).reshape(()) * count  # A mean over no labels is NaN.

    def sliced_forward(
        self, signature: inspect.Signature, forward: Forward, /, *args: object, **kwargs: object
    ) -> object:
        """Wrap the model: in training, with labels, fill in its losses without forming the logits."""
        batch = {**dict(zip(signature.parameters, args, strict=False)), **kwargs}
        wanted = [batch.get(term.labels) is not None for term in self.loss.terms if term.output == "loss"]
        if not (self.model.training and all(wanted)) or self._plain_head() is None or has_own_loss(self.model):
            return forward(*args, **kwargs)
        targets = self.targets(batch)
        outputs, sums = self.run(forward, batch, targets)
        total = batch.get("num_items_in_batch") if self.loss.loss_kwargs else None
        losses: dict[str, Any] = {}
        for term, target in targets.items():
            count = torch.as_tensor(self.count(term, target) if total is None else total, device=target.device)
            # With no labels the stock gradients are zero, and dividing by the count would make them NaN.
            losses[term.output] = losses.get(term.output, 0) + term.weight * sums[term] / count.where(count > 0, 1)
        if self.loss.router and outputs.get("aux_loss") is not None:
            losses["loss"] = losses["loss"] + setting(self.model, self.loss.router.weight) * outputs["aux_loss"]
        outputs = type(outputs)(**{**outputs, **losses})
        as_dict = batch.get("return_dict")
        return outputs if (self.model.config.return_dict if as_dict is None else as_dict) else outputs.to_tuple()

    def _plain_head(self) -> VocabularyHead | None:
        """The head, unless it has been replaced, or an adapter or a hook needs its logits."""
        head = self.model.get_submodule(self.head) if self.head else None
        if not isinstance(head, VocabularyHead) or head.state.head_hooked or has_users_hooks(head):
            return None
        return head

    def _vocabulary(self) -> int | None:
        """The number of tokens, unless the head is of the user's own build. Then only its logits show that."""
        head = self.model.get_submodule(self.head)
        head = getattr(head, "original_module", head)  # PEFT's copy of a tied head has its sizes the wrong way round.
        return sum(head.widths) if isinstance(head, VocabularyHead) else getattr(head, "out_features", None)

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        own = {term.labels for term in self.loss.terms if term.kind == "own"}
        labels = {term.labels for term in self.loss.terms} - own | {"num_items_in_batch"}
        if not own:
            labels.add("shift_labels")
        inputs = {name: value for name, value in batch.items() if name not in labels} | {"return_dict": True}
        given = (inputs.get(name) for name in ("decoder_input_ids", "decoder_inputs_embeds"))
        if self.loss.decoder_inputs and all(value is None for value in given):
            config = self.model.config
            ids = F.pad(batch[self.loss.terms[0].labels][..., :-1], (1, 0), value=config.decoder_start_token_id)
            inputs["decoder_input_ids"] = ids.masked_fill(ids == IGNORED, config.pad_token_id)
        return inputs

    def _problem(self, term: Term) -> str:
        return self.model.config.problem_type if term.kind == "problem_type" else "single_label_classification"

    def _target(self, term: Term, batch: Batch) -> Tensor:
        labels = batch[term.labels]
        config = self.model.config
        if not isinstance(labels, Tensor):
            raise DataError(f"The batch's {term.labels!r} must be a tensor, not a {type(labels).__name__}.")
        if term.kind == "problem_type" and config.problem_type is None:
            # The stock classes record this too, and pipelines read it from the saved model.
            kind = "multi_label" if labels.is_floating_point() else "single_label"
            config.problem_type = "regression" if config.num_labels == 1 else f"{kind}_classification"
        if self._problem(term) != "single_label_classification":
            return labels
        if labels.is_floating_point() and term.kind != "own":
            raise DataError(f"The batch's {term.labels!r} must be whole numbers, not {labels.dtype}.")
        if self.loss.longest and labels.shape[-1] > (longest := getattr(config, self.loss.longest)):
            raise DataError(f"The labels have {labels.shape[-1]} tokens; this model takes at most {longest}.")
        if term.kind == "position":
            names = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")
            length = next(batch[name] for name in names if batch.get(name) is not None).shape[1]
            return labels.clamp(min=0).masked_fill(labels >= length, IGNORED)
        if term.kind == "own" and term.per == "attended label" and batch.get("attention_mask") is not None:
            labels = labels.masked_fill(batch["attention_mask"].to(labels.device) == 0, IGNORED)
        if self.loss.loss_kwargs and batch.get("shift_labels") is not None:
            labels = batch["shift_labels"]
        elif term.shift:
            labels = F.pad(labels[..., 1:], (0, 1), value=IGNORED)
        if term.kind == "tokens" and (tokens := self._vocabulary()):
            _check_range(term, labels, tokens)
        return labels

    def _flat(self, term: Term, target: Tensor, logits: Tensor) -> Tensor:
        if target.numel() != logits.shape[:-1].numel():
            raise DataError(
                f"The batch's {term.labels!r} have shape {list(target.shape)}, but the model makes "
                f"{list(logits.shape[:-1])} predictions."
            )
        return target.flatten().long()

    def _sum(self, term: Term, logits: Tensor, target: Tensor) -> Tensor:
        logits = logits.float()
        problem = self._problem(term)
        if problem == "single_label_classification":
            _check_range(term, target, logits.shape[-1])
            labels = upload(self._flat(term, target, logits), logits.device)
            return F.cross_entropy(logits.flatten(0, -2), labels, reduction="sum")
        loss = F.mse_loss if problem == "regression" else F.binary_cross_entropy_with_logits
        return loss(logits, upload(target, logits.device).float().reshape(logits.shape), reduction="sum")


def has_own_loss(model: PreTrainedModel) -> bool:
    """Whether the user has set `model.loss_function`, which no policy can know."""
    return "_loss_function" in vars(model)


def _check_range(term: Term, labels: Tensor, classes: int) -> None:
    wrong = labels[(labels != IGNORED) & ((labels < 0) | (labels >= classes))]
    if len(wrong):
        raise DataError(
            f"The batch's {term.labels!r} include {int(wrong[0])}; they must be from 0 to {classes - 1}, or {IGNORED}."
        )
