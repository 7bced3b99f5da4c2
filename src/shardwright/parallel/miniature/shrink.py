"""Configs for a narrow, shallow model of the same build. It keeps the heads, which are what a layout has to cut.

No rule holds for every config, so these are candidates, the smallest first, for the caller to build and try. All
widths are divided by one number, which keeps whatever sums and ratios a model needs between them.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import PreTrainedConfig

from shardwright.parallel.rewrite.structure import build_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_VOCABULARY = 397
_EXPERTS = 16
_INNER = 48
_DEPTH = re.compile(
    r"(num|n)_(hidden_|encoder_|decoder_)?(layers?|blocks)|(\w+_)?(encoder|decoder)_layers|depth|"
    r"num_self_attends_per_block"
)
_WIDTH = re.compile(
    r"(^|_)(dims?|headdim|width|channels|rank|feats|embd|sizes?)($|_)|^d_|_d_|^dff$|^n_inner$|^mrope_section$"
)
_INNER_WIDTH = re.compile(r"intermediate|ffn_(dim|hidden)|^(d_ff|dff|dim_ff|n_inner|d_inner|mlp_dim)$")
_HEAD_WIDTH = re.compile(r"head|^d_kv$|^kv_channels$|^rotary_dim$")
_NO_WIDTH = re.compile(
    r"vocab|image_size|patch|kernel|window|chunk|block_size|pool_size|crop|frame|mel|codebook_size|cache|context|"
    r"stride|merge|ngram_size|position|group|batch|train_size|^num_(?!pos_feats)|^feature_size|image_embedding_size|^input_size|"
    r"left_|right_|conv_pos|grid|tile"
)
_TOKEN = re.compile(r"token_(ids?|index)$|^(pad|bos|eos|unk|mask|blank)_(index|idx|id)$|_(start|end)_id$")
_EXPERT_COUNT = re.compile(r"(moe_)?(num|n)_(local_|routed_)?experts")
_CHOSEN = re.compile(r"num_experts_per_tok(en)?|moe_(topk|k)|top_k_experts")
_IN_LAYERS = re.compile(r"state|chunk|window|block_size|radius|global_tokens|expert|moe")
_SHORT = {"sliding_window": 6, "max_source_positions": 24, "num_latents": 8, "num_filters": 4}
_SHORT |= dict.fromkeys(("chunk_size", "mamba_chunk_size", "state_size", "mamba_d_state"), 8)
_SHORT |= dict.fromkeys(("attention_window", "block_size", "local_radius", "num_global_tokens"), 8)


@dataclass(frozen=True)
class Needs:
    """What a layout needs of a shrunken copy: layers in each stack, experts in each mixture, and hidden units."""

    layers: int = 3
    experts: int = _EXPERTS
    units: int = _INNER


@dataclass(frozen=True)
class _Reduction:
    divisor: int
    depths: dict[int, int]  # What each number of layers becomes.
    needs: Needs
    narrow_inner: bool
    small_inputs: bool


def shrunken_configs(model: PreTrainedModel, needs: Needs) -> Iterator[PreTrainedConfig]:
    """The candidate configs for `model`, which may be on the meta device."""
    shallow = _depths(model, needs.layers) or {0: 0}
    for narrow_inner, small_inputs, depths in ((True, True, shallow), (False, False, shallow), (True, True, {})):
        for divisor in [divisor for divisor in (16, 8, 4, 2, 1) if _keeps_heads_whole(model.config, divisor)][:3]:
            config = copy.deepcopy(model.config)
            _shrink(config, _Reduction(divisor, depths, needs, narrow_inner, small_inputs))
            yield config
    yield copy.deepcopy(model.config)


def shorten(config: PreTrainedConfig) -> None:
    """Give `config` few tokens and short inputs, and leave the layers' widths and their number."""
    kept = [(each, {n: v for n, v in vars(each).items() if _IN_LAYERS.search(n)}) for each in configs_in(config)]
    _shrink(config, _Reduction(1, {}, Needs(), narrow_inner=False, small_inputs=True))
    for each, fields in kept:
        vars(each).update(fields)


def configs_in(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    """`config`, and those of the models that it is composed of."""
    yield config
    for value in list(vars(config).values()):
        if isinstance(value, PreTrainedConfig):
            yield from configs_in(value)


def _depths(model: PreTrainedModel, least: int) -> dict[int, int]:
    """For each length of a list of layers: as many as hold one of every kind, and one after it."""
    depths: dict[int, int] = {}
    lists = [value for config in configs_in(model.config) for value in vars(config).values() if isinstance(value, list)]
    for layers in (module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) > least):
        # A list with many values, such as each layer's rate of something, does not tell kinds apart.
        traits = [each for each in lists if len(each) == len(layers) and len(set(map(repr, each))) <= 4]
        kinds = [(build_of(layer), [each[index] for each in traits]) for index, layer in enumerate(layers)]
        firsts = [kinds.index(kind) for kind in kinds]
        if sum(len(list(layer.parameters())) for layer in layers) > len(list(layers.parameters())):
            # Layers that share weights need a second of their kind to share them with.
            firsts += [index for index, first in enumerate(firsts) if firsts[:index].count(first) == 1]
        needed = max(max(firsts) + 2, least, depths.get(len(layers), 0))
        depths[len(layers)] = min(needed, len(layers))
    return depths


def _is_width(name: str) -> bool:
    return bool(_WIDTH.search(name)) and not _NO_WIDTH.search(name)


def _keeps_heads_whole(config: PreTrainedConfig, divisor: int) -> bool:
    """Whether every head's width stays an even number, of at least 4."""
    widths = []
    for each in configs_in(config):
        fields = {name: value for name, value in vars(each).items() if type(value) is int and value > 0}
        widths += [value for name, value in fields.items() if _is_width(name) and _HEAD_WIDTH.search(name)]
        hidden, heads = (fields.get(each.attribute_map.get(n, n)) for n in ("hidden_size", "num_attention_heads"))
        if hidden and heads and "head_dim" not in fields and hidden % heads == 0:
            widths.append(hidden // heads)
    return divisor == 1 or all(width % (2 * divisor) == 0 and width >= 4 * divisor for width in widths)


def _shrink(config: PreTrainedConfig, cut: _Reduction) -> None:
    tokens: dict[int, int] = {}
    for each in configs_in(config):
        fields = vars(each)
        layers = {value for name, value in fields.items() if _DEPTH.fullmatch(name) and type(value) is int}
        depths = {count: cut.depths[count] for count in layers if count in cut.depths}
        overrides = each.to_dict().get("per_layer_config")
        if overrides:
            each.per_layer_config = None
        fields.update({name: _shrunk(name, value, cut, depths, tokens) for name, value in fields.items()})
        if cut.small_inputs and type(fields.get("image_size")) is type(fields.get("patch_size")) is int:
            stages = len(fields.get("depths") or [0])
            fields["image_size"] = min(fields["image_size"], fields["patch_size"] * max(4, 2**stages))
            if "image_embedding_size" in fields:
                fields["image_embedding_size"] = fields["image_size"] // fields["patch_size"]
        if overrides:
            each.per_layer_config = {
                int(index): {name: _shrunk(name, value, cut, {}, tokens) for name, value in changes.items()}
                for index, changes in overrides.items()
                if int(index) < each.num_hidden_layers
            }


def _shrunk(name: str, value: Any, cut: _Reduction, depths: dict[int, int], tokens: dict[int, int]) -> Any:
    if isinstance(value, dict):
        return {key: _shrunk(str(key), each, cut, {}, tokens) for key, each in value.items()}
    if type(value) in (list, tuple):
        if name in ("depths", "depth") and cut.depths and all(type(each) is int for each in value):
            return type(value)(min(each, 2) for each in value)
        kept = value[: depths[len(value)]] if len(value) in depths else value
        return type(value)(_shrunk(name, each, cut, {}, tokens) for each in kept)
    if value is None and name == "num_experts_per_tok":  # Some default configs leave it open.
        return 2
    if type(value) is not int or value <= 0:
        return value
    if _DEPTH.fullmatch(name):
        return depths.get(value, value)
    if _TOKEN.search(name):  # Special tokens stay apart, at either end of the vocabulary.
        return value if value < _VOCABULARY // 4 else tokens.setdefault(value, _VOCABULARY - 1 - len(tokens))
    if "vocab" in name and "divisible" not in name:
        return min(value, _VOCABULARY)
    if _EXPERT_COUNT.fullmatch(name):
        return min(value, cut.needs.experts) if cut.narrow_inner else value
    if _CHOSEN.fullmatch(name):
        return min(value, 4)
    if name in _SHORT:
        return min(value, _SHORT[name]) if cut.small_inputs else value
    if _INNER_WIDTH.search(name) and "indices" not in name and cut.narrow_inner:
        return min(value, cut.needs.units)
    if name == "upsample_groups":  # One for each channel.
        return value // cut.divisor
    if (_is_width(name) or _INNER_WIDTH.search(name)) and value % cut.divisor == 0:
        return value // cut.divisor if value >= 4 * cut.divisor or name == "mrope_section" else value
    return value
