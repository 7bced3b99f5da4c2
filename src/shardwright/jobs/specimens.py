"""What `verify` runs on: a config without randomness, a shrunken copy of it, and a made-up batch for any model."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from shardwright.config import Layout, stage_count
from shardwright.errors import ModelError
from shardwright.layers.criterion import IGNORED
from shardwright.policy import Loss

_LENGTH, _HEAD, _CHOICES = 13, 8, 2
_DEPTHS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "num_decoder_layers",
    "encoder_layers",
    "decoder_layers",
)
_INNER_WIDTHS = ("intermediate_size", "n_inner", "d_ff", "hidden_dim", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim")


def without_randomness(config: Any) -> Any:
    """`config` with dropout, LayerDrop and SpecAugment off: no two layouts draw the same masks."""
    chances = {name: 0.0 for name, value in config.to_dict().items() if "drop" in name and isinstance(value, float)}
    config.update(chances | ({"apply_spec_augment": False} if hasattr(config, "apply_spec_augment") else {}))
    return config


def shrunken(config: Any, layout: Layout) -> Any:
    """A narrow, shallow `config` that keeps what a layout has to cut: the heads, the vocabulary and enough layers."""
    fields = config.to_dict()
    if not (heads := getattr(config, "num_attention_heads", None)):
        raise ModelError(f"Cannot shrink a {type(config).__name__}, which has no num_attention_heads. Drop --shrink.")
    width = heads * _HEAD
    sizes = dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "word_embed_proj_dim"), width)
    sizes |= dict.fromkeys(_INNER_WIDTHS, 2 * width) | {"head_dim": _HEAD, "d_kv": _HEAD, "max_source_positions": 25}
    if layout.layers_per_stage is None:
        sizes |= dict.fromkeys(_DEPTHS, max(stage_count(layout), 2))
    changes: dict[str, Any] = {name: min(size, fields[name]) for name, size in sizes.items() if fields.get(name)}
    if fields.get("layer_types") and "num_hidden_layers" in changes:
        changes["layer_types"] = fields["layer_types"][: changes["num_hidden_layers"]]
    config.update(changes)
    return config


@torch.no_grad()
def made_up_batch(model: Any, loss: Loss | None, rows: int) -> dict[str, Tensor]:
    """Random inputs with padding for the stock `model`, and ragged labels for each term of its `loss`."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    if model.main_input_name == "input_features":
        batch = {"input_features": torch.randn(rows, config.num_mel_bins, 2 * config.max_source_positions) / 2}
    elif model.main_input_name == "input_ids":
        choices = (_CHOICES,) if "MultipleChoice" in type(model).__name__ or "mc_labels" in accepted else ()
        ends = torch.randint(_LENGTH // 2, _LENGTH + 1, (rows, *choices, 1))
        ids, end = _tokens(config, rows, *choices, _LENGTH), getattr(config, "eos_token_id", None)
        if isinstance(end, int):  # Some classifiers read the end token's position.
            ids.scatter_(-1, ends - 1, end)
        batch = {"input_ids": ids, "attention_mask": (torch.arange(_LENGTH) < ends).long()}
    else:
        raise ModelError(f"verify makes up token ids or mel features, but this model takes {model.main_input_name}.")
    if "decoder_input_ids" in accepted:
        batch["decoder_input_ids"] = _tokens(config, rows, _LENGTH)
    outputs = model(**{name: value[:1] for name, value in batch.items()}) if loss else {}
    for term in loss.terms if loss else ():
        *shape, classes = outputs[term.logits].shape[1:]
        if term.kind == "problem_type" and (
            classes == 1 or config.problem_type not in (None, "single_label_classification")
        ):
            batch[term.labels] = torch.rand(rows, classes)
            continue
        batch[term.labels] = labels = torch.randint(classes, (rows, *shape))
        if shape:
            labels[torch.arange(shape[-1]) >= torch.randint(3, shape[-1], (rows, *shape[:-1], 1))] = IGNORED
    if loss and loss.decoder_inputs:
        del batch["decoder_input_ids"]
    return batch


def made_up_loss(outputs: Any, batch: Any) -> tuple[Tensor, int]:
    """A sum and a count, for a model whose policy describes no loss."""
    first = outputs[0].float()
    return (first * torch.linspace(-1, 2, first.shape[-1], device=first.device)).cos().sum(), first.numel()


def _tokens(config: Any, *shape: int) -> Tensor:
    # Special tokens are at either end of a vocabulary.
    return torch.randint(config.vocab_size // 4, config.vocab_size // 2, shape)
