"""Made-up batches for any model: several forms are tried, and those that the model runs are kept.

Rows differ, have padding, and have ragged labels, as anything else would hide a wrong sum or count.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwright.parallel.layers.calls import no_cache
from shardwright.parallel.layers.criterion import IGNORED
from shardwright.parallel.miniature.shrink import configs_in
from shardwright.parallel.policy import Loss
from shardwright.parallel.trees import Batch, map_tensors, tensors_in

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.utils import ModelOutput

_LENGTHS = (13, 6)
_CHOICES = 2
_MEDIA = {"pixel_values": "image", "input_features": "audio", "input_values": "audio"}


class DoesNotRun(Exception):
    """The model runs on none of the inputs that can be made up."""


def dummy_inputs(model: PreTrainedModel, rows: int) -> list[Batch]:
    """Make batches without labels. A language model with towers gets one with text alone, and one for each tower."""
    accepted = _parameters(model)
    errors = []

    def first_that_runs(forms: Iterator[Batch]) -> list[Batch]:
        for form in forms:
            try:
                with torch.no_grad():
                    if first_output(run(model, form)).isfinite().all():
                        return [form]
                errors.append("its outputs are not finite")
            except Exception as error:
                errors.append(f"{type(error).__name__}: {error}")
        return []

    texts = [_text(model, accepted, rows, length) for length in _LENGTHS]
    found = first_that_runs(itertools.chain(texts, _with_codebooks(model, texts[0]))) if "input_ids" in accepted else []
    for name in (name for name in _MEDIA if name in accepted):
        forms = _images(model, accepted, rows) if name == "pixel_values" else _sounds(model, accepted, name, rows)
        found += first_that_runs(batch for form in forms for batch in _beside_text(model, form, name, texts[0]))
    if not found:
        raise DoesNotRun(errors[-1] if errors else f"it takes {model.main_input_name}")
    return found


def _parameters(model: PreTrainedModel) -> Mapping[str, inspect.Parameter]:
    """Those of the model's `forward` or, if that only passes its keywords on, of the first that names them."""
    forwards = [model.forward, *(vars(kind)["forward"] for kind in type(model).__mro__ if "forward" in vars(kind))]
    each = [inspect.signature(forward).parameters for forward in forwards]
    return next((names for names in each if names.keys() & {"input_ids", *_MEDIA}), each[0])


def run(model: PreTrainedModel, batch: Batch) -> ModelOutput:
    """The model's outputs. It may write to its inputs."""
    return model(**map_tensors(torch.clone, batch) | no_cache(model))


def take(batch: Batch, start: int, stop: int) -> Batch:
    return {name: value[start:stop] if isinstance(value, Tensor) else value for name, value in batch.items()}


def first_output(outputs: ModelOutput) -> Tensor:
    """The logits, or else the first floats that a model returns.

    A contrastive model's logits compare each row with the others, so its towers' embeddings stand in for them.
    """
    fields = outputs if isinstance(outputs, dict) else {}
    embeddings = [value for name, value in fields.items() if name.endswith("_embeds")]
    if embeddings and any(name.startswith("logits_per") for name in fields):
        return torch.cat([each.flatten(1) for each in embeddings], 1)
    logits = fields.get("logits")
    return next(tensor for tensor in tensors_in([logits, outputs]) if tensor.is_floating_point() and tensor.ndim)


def made_up_loss(outputs: ModelOutput, batch: Batch) -> tuple[Tensor, int]:
    """A sum and a count, for a model whose policy describes no loss."""
    first = first_output(outputs).float()
    return (first * torch.linspace(-1, 2, first.shape[-1], device=first.device)).cos().sum(), first.numel()


@torch.no_grad()
def with_labels(model: PreTrainedModel, inputs: Batch, loss: Loss | None = None) -> Batch | None:
    """`inputs` with labels for each term of `loss`, or else with any for which the model gives a loss, or None."""
    outputs = run(model, inputs)
    accepted = _parameters(model)
    bare = {name: value for name, value in inputs.items() if name != "decoder_input_ids"}
    if loss and all(term.kind != "own" for term in loss.terms):
        labels = {term.labels: _labels(model, outputs[term.logits], term.kind == "problem_type") for term in loss.terms}
        return {**(bare if loss.decoder_inputs else inputs), **_by_row(labels, inputs)}
    for labels in _label_forms(model, accepted, inputs, outputs):
        for batch in (bare | _by_row(labels, inputs), inputs | _by_row(labels, inputs)):
            with contextlib.suppress(Exception):
                if run(model, batch)["loss"].isfinite().item():
                    return batch
    return None


def _by_row(labels: Batch, inputs: Batch) -> Batch:
    """Logits may have a row for each of a row's codebooks."""
    rows = len(tensors_in(inputs)[0])
    several = {name: each for name, each in labels.items() if len(each) > rows and len(each) % rows == 0}
    return labels | {name: each.unflatten(0, (rows, -1)) for name, each in several.items()}


def _label_forms(
    model: PreTrainedModel, accepted: Collection[str], inputs: Batch, outputs: ModelOutput
) -> Iterator[Batch]:
    fields = outputs if isinstance(outputs, dict) else {}
    if "start_positions" in accepted and "start_logits" in fields:
        yield {f"{end}_positions": _labels(model, fields[f"{end}_logits"]) for end in ("start", "end")}
    if "labels" not in accepted or fields.get("logits") is None:
        return
    logits = fields["logits"]
    if "CTC" in type(model).__name__:  # A transcript is shorter than its sound.
        yield {"labels": _labels(model, logits[:, :4], prompt=False)}
        return
    if logits.ndim == 4 and hasattr(model.config, "durations"):
        # A TDT scores each frame after each number of tokens, and is told the rows' lengths by a token.
        labels = _labels(model, logits[:, 0, 1:, : model.config.vocab_size], prompt=False)
        yield {"labels": labels.masked_fill(labels == IGNORED, model.config.pad_token_id)}
        return
    yield {"labels": _labels(model, logits, real=True, prompt="decoder_input_ids" not in inputs)}
    if "input_ids" in inputs and logits.ndim == 3:
        yield {"labels": _labels(model, logits[:, :1].expand(-1, inputs["input_ids"].shape[1], -1))}


def _labels(model: PreTrainedModel, logits: Tensor, real: bool = False, prompt: bool = True) -> Tensor:
    rows, *shape, classes = logits.shape
    problem = getattr(model.config, "problem_type", None)
    if real and not shape and (classes == 1 or problem not in (None, "single_label_classification")):
        return torch.rand(rows, classes)
    labels = torch.randint(classes // 4, classes // 2 if classes > 16 else classes, (rows, *shape))
    if shape and shape[-1] > 3:
        for row in range(rows):
            labels[row, ..., max(shape[-1] - 2 * (row % 3), 2 + row % 2) :] = IGNORED
            labels[row, ..., : row % 2 if prompt else 0] = IGNORED
    return labels


def _setting(model: PreTrainedModel, *names: str) -> Any:
    found = (vars(config).get(name) for name in names for config in configs_in(model.config))
    return next((value for value in found if value is not None), None)


def _tokens(model: PreTrainedModel, *shape: int) -> Tensor:
    names = ("vocab_size", "src_vocab_size", "tgt_vocab_size")
    sizes = [size for name in names if (size := getattr(model.config.get_text_config(), name, None))] or [8]
    return torch.randint(min(sizes) // 4, min(sizes) // 2, shape)  # Special tokens are at either end.


def _padding(rows: int, length: int) -> Tensor:
    return (torch.arange(length) < length - torch.arange(rows)[:, None] % 3 * (length // 4)).long()


def _text(model: PreTrainedModel, accepted: Collection[str], rows: int, length: int) -> Batch:
    choices = (_CHOICES,) if "MultipleChoice" in type(model).__name__ or "mc_labels" in accepted else ()
    ids = _tokens(model, rows, *choices, length)
    mask = _padding(rows, length)
    mask = mask[:, None].expand(ids.shape).contiguous() if choices else mask
    end = getattr(model.config, "eos_token_id", None)
    if isinstance(end, int) and end < getattr(model.config, "vocab_size", 0):  # Some classifiers read its position.
        ids.scatter_(-1, mask.sum(-1, keepdim=True) - 1, end)
    batch = {"input_ids": ids, "attention_mask": mask} if "input_ids" in accepted else {}
    if "decoder_input_ids" in accepted and not getattr(model.config, "use_decoder_only_language_model", False):
        batch["decoder_input_ids"] = _tokens(model, rows, length - 2 * model.can_generate())
    if "lang_ids" in accepted:
        batch["lang_ids"] = torch.zeros(rows, dtype=torch.long)
    return {name: value for name, value in batch.items() if name in accepted or "kwargs" in accepted}


def _with_codebooks(model: PreTrainedModel, text: Batch) -> Iterator[Batch]:
    """A model of coded audio takes a token of each codebook at every position, perhaps beside one of text."""
    name = "decoder_input_ids" if "decoder_input_ids" in text else "input_ids"
    if count := _setting(model, "num_codebooks", "num_channels"):
        for each in (count, count + 1):
            yield text | {name: _tokens(model, *text[name].shape, each)}


def _images(model: PreTrainedModel, accepted: Collection[str], rows: int) -> Iterator[Batch]:
    size = _setting(model, "image_size") or 64
    channels = _setting(model, "num_channels") or 3
    size = tuple(size[:2]) if isinstance(size, list | tuple) else (size, size)
    small = [(min(size[0], most), min(size[1], most)) for most in (64, 224)]
    for height, width in dict.fromkeys([size] if _setting(model, "patch_size") else small):
        batch = {"pixel_values": torch.randn(rows, channels, height, width)}
        yield batch | ({"input_points": torch.rand(rows, 1, 2, 2) * height} if "input_points" in accepted else {})


def _sounds(model: PreTrainedModel, accepted: Collection[str], name: str, rows: int) -> Iterator[Batch]:
    bins = _setting(model, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_dim")
    frames = 2 * (_setting(model, "max_source_positions") or 48)
    shapes: list[tuple[int, ...]] = [(bins, frames), (min(frames, 96), bins)] if bins else []
    if bins:  # Frames may go with the text's positions, or be stacked.
        shapes += [(bins, _LENGTHS[0] * (_setting(model, "audio_length_per_tok") or 1)), (48, 4 * bins)]
    if name == "input_values":
        samples = min(6400, 20 * math.prod(_setting(model, "conv_stride") or [320]))  # About 20 frames.
        shapes = [(samples,), (1, samples), *([(_setting(model, "max_length") or frames, bins)] if bins else [])]
    for shape in shapes:
        batch = {name: torch.randn(rows, *shape) / 2}
        masks = [each for each in ("feature_attention_mask", "input_features_mask") if each in accepted]
        if masks:
            yield batch | {masks[0]: torch.ones(rows, shape[shape[0] == bins], dtype=torch.long)}
        elif "attention_mask" in accepted and "input_ids" not in accepted and shape[0] not in (1, bins):
            yield batch | {"attention_mask": _padding(rows, shape[0])}
        elif "padding_mask" in accepted and "input_ids" not in accepted and name == "input_values":
            yield batch | {"padding_mask": _padding(rows, shape[-1])}
        yield batch


def _beside_text(model: PreTrainedModel, media: Batch, name: str, text: Batch) -> Iterator[Batch]:
    """`media` with the text that goes with it. In a language model, a run of special tokens stands for each item."""
    kind = _MEDIA[name]
    token = _setting(model, f"{kind}_token_id", f"{kind}_token_index")
    if token is None or "input_ids" not in text:
        yield {name: value for name, value in text.items() if name.startswith("decoder_")} | media
        yield text | media
        return

    def holding(count: int) -> Batch:
        fills = {"input_ids": token, "attention_mask": 1}
        longer = {n: torch.nn.functional.pad(text[n], (count, 0), value=fill) for n, fill in fills.items() if n in text}
        return text | longer | media

    try:
        with torch.no_grad():
            run(model, batch := holding(_setting(model, "num_query_tokens") or 2))
    except Exception as error:  # It says how many features there were for the tokens.
        width = getattr(model.config.get_text_config(), "hidden_size", 1)
        for count in (int(found) // len(media[name]) for found in re.findall(r"features:? \(?(\d+)", str(error))):
            yield from map(holding, [count // width, count] if count % width == 0 else [count])
    else:
        yield batch
