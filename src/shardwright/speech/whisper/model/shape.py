"""A model's sizes, and the table of its weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from shardwright.errors import ModelError

_CONFIG_KEYS = {
    "mel_bins": "num_mel_bins",
    "vocab_size": "vocab_size",
    "width": "d_model",
    "audio_positions": "max_source_positions",
    "text_positions": "max_target_positions",
    "encoder_layers": "encoder_layers",
    "encoder_heads": "encoder_attention_heads",
    "encoder_hidden": "encoder_ffn_dim",
    "decoder_layers": "decoder_layers",
    "decoder_heads": "decoder_attention_heads",
    "decoder_hidden": "decoder_ffn_dim",
}


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The sizes of a Whisper model. A window has `2 * audio_positions` frames of `mel_bins`."""

    mel_bins: int
    vocab_size: int
    width: int
    audio_positions: int
    text_positions: int
    encoder_layers: int
    encoder_heads: int
    encoder_hidden: int
    decoder_layers: int
    decoder_heads: int
    decoder_hidden: int
    tied: bool = True

    def __post_init__(self) -> None:
        for name, key in _CONFIG_KEYS.items():
            if not isinstance(size := getattr(self, name), int) or size < 1:
                raise ModelError(f"The model's {key} must be a positive whole number, not {size!r}.")
        for heads in (self.encoder_heads, self.decoder_heads):
            if self.width % heads:
                raise ModelError(f"The model's d_model, {self.width}, must divide into its {heads} attention heads.")

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> Shape:
        """Read the contents of a `config.json`."""
        if config.get("model_type") != "whisper":
            raise ModelError(
                f"{source} is a {config.get('model_type')!r} model. Adapters, checkpoints and faster-whisper's "
                "interface need a Whisper, such as openai/whisper-base. Any other model must be whole, as in the "
                "output folder of finetune, which has the adapter merged in."
            )
        if config.get("activation_function", "gelu") != "gelu":
            raise ModelError(f"{source} has activation_function={config['activation_function']!r}; it must be 'gelu'.")
        sizes = {name: config.get(key) for name, key in _CONFIG_KEYS.items()}
        return cls(**sizes)  # type: ignore[arg-type]


@dataclass(frozen=True)
class WeightSpec:
    """One of the runtime's weights.

    Attributes:
        name: Its name here and in an export.
        sources: The `transformers` modules whose weights it stacks.
        size: The size of each of those.
        kind: The kind of layer that it belongs to.
        split: The dimension that tensor parallelism cuts, if any.
        units: The number of heads, hidden units or tokens along that dimension.
    """

    name: str
    sources: tuple[str, ...]
    size: tuple[int, ...]
    kind: Literal["linear", "vocabulary", "convolution", "norm", "positions"]
    split: Literal[0, 1] | None = None
    units: int = 0

    @property
    def in_encoder(self) -> bool:
        """Whether the weight lives on the encoder's device."""
        return self.name.startswith("encoder.")

    @property
    def is_matrix(self) -> bool:
        """Whether kernels multiply by the weight."""
        return self.kind in ("linear", "vocabulary", "convolution")

    @property
    def has_bias(self) -> bool:
        """Whether the weight comes with a bias."""
        return self.kind not in ("positions", "vocabulary")

    @property
    def per_token(self) -> bool:
        """Whether the weight is read for every token, rather than once a window."""
        return not self.in_encoder and not self.name.endswith("cross_kv")


def parts(shape: Shape) -> Iterator[WeightSpec]:
    """Every weight of a model."""
    width = shape.width
    vocabulary = (shape.vocab_size, shape.width)
    yield WeightSpec("decoder.tokens", ("decoder.embed_tokens",), vocabulary, "vocabulary", 0, shape.vocab_size)
    if not shape.tied:
        yield WeightSpec("decoder.head", ("proj_out",), vocabulary, "vocabulary", 0, shape.vocab_size)
    yield WeightSpec("encoder.conv1", ("encoder.conv1",), (width, shape.mel_bins, 3), "convolution")
    yield WeightSpec("encoder.conv2", ("encoder.conv2",), (width, width, 3), "convolution")
    for side, positions, layers, heads, hidden in (
        ("encoder", shape.audio_positions, shape.encoder_layers, shape.encoder_heads, shape.encoder_hidden),
        ("decoder", shape.text_positions, shape.decoder_layers, shape.decoder_heads, shape.decoder_hidden),
    ):
        yield WeightSpec(f"{side}.positions", (f"{side}.embed_positions",), (positions, width), "positions")
        yield WeightSpec(f"{side}.norm", (f"{side}.layer_norm",), (width,), "norm")
        square = (width, width)
        layer: list[tuple[Any, ...]] = [
            ("self_norm", ["self_attn_layer_norm"], (width,), "norm"),
            ("self_qkv", ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], square, "linear", 0, heads),
            ("self_out", ["self_attn.out_proj"], square, "linear", 1, heads),
            ("mlp_norm", ["final_layer_norm"], (width,), "norm"),
            ("mlp_up", ["fc1"], (hidden, width), "linear", 0, hidden),
            ("mlp_down", ["fc2"], (width, hidden), "linear", 1, hidden),
        ]
        if side == "decoder":
            layer += [
                ("cross_norm", ["encoder_attn_layer_norm"], (width,), "norm"),
                ("cross_q", ["encoder_attn.q_proj"], square, "linear", 0, heads),
                ("cross_kv", ["encoder_attn.k_proj", "encoder_attn.v_proj"], square, "linear", 0, heads),
                ("cross_out", ["encoder_attn.out_proj"], square, "linear", 1, heads),
            ]
        for index in range(layers):
            for name, sources, *rest in layer:
                yield WeightSpec(f"{side}.{index}.{name}", tuple(f"{side}.layers.{index}.{s}" for s in sources), *rest)
