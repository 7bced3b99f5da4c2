"""A Whisper that was converted for CTranslate2 (faster-whisper), as the model that it was made from."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from shardwright.errors import ModelError
from shardwright.speech.whisper.model.weights import HEAD
from shardwright.store.ctranslate2 import Variables
from shardwright.store.model_folder import (
    CONFIG,
    CONVERTED,
    CONVERTED_VOCABULARIES,
    GENERATION,
    TOKENIZER,
    ModelFiles,
    read_json,
)

_REVISION = 3
_AGAIN = "Copy or download the model again."
_ENGLISH_ONLY_START = 50_257
_CONTROL = re.compile(r"<\|.+\|>")
_VARIABLE = re.compile(r"(?P<side>encoder|decoder)/(?:layer_(?P<layer>\d{1,4})/)?(?P<module>.+)/(?P<field>\w+)")
_FIELDS = {"weight": "weight", "gamma": "weight", "encodings": "weight", "bias": "bias", "beta": "bias"}
# The modules of transformers that each of CTranslate2's stacks, outside the layers and within one.
_OUTER = {
    "conv1": ["conv1"],
    "conv2": ["conv2"],
    "embeddings": ["embed_tokens"],
    "position_encodings": ["embed_positions"],
    "layer_norm": ["layer_norm"],
}
_INNER = {
    "self_attention/layer_norm": ["self_attn_layer_norm"],
    "self_attention/linear_0": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attention/linear_1": ["self_attn.out_proj"],
    "attention/layer_norm": ["encoder_attn_layer_norm"],
    "attention/linear_0": ["encoder_attn.q_proj"],
    "attention/linear_1": ["encoder_attn.k_proj", "encoder_attn.v_proj"],
    "attention/linear_2": ["encoder_attn.out_proj"],
    "ffn/layer_norm": ["final_layer_norm"],
    "ffn/linear_0": ["fc1"],
    "ffn/linear_1": ["fc2"],
}
_TABLE = "decoder/embeddings/weight"
_HEAD = "decoder/projection/weight"


class ConvertedWeights(Mapping[str, Tensor]):
    """The weights of a conversion, under the names that they had in `transformers`."""

    def __init__(self, folder: Path) -> None:
        self._variables = variables = Variables(folder / CONVERTED)
        if variables.kind != "WhisperSpec" or variables.revision > _REVISION:
            raise ModelError(
                f"{variables.path} holds CTranslate2's {variables.kind!r} of revision {variables.revision}, "
                f"and only its Whisper, up to revision {_REVISION}, is read."
            )
        self._parts: dict[str, tuple[str, range]] = {}
        for name, shape in variables.shapes.items():
            if not shape or (name == _HEAD and variables.aliases.get(name) == _TABLE):  # A setting, or a tied head.
                continue
            stacked = self._stock_names(name)
            if not stacked or shape[0] % len(stacked):
                raise ModelError(f"{variables.path} has {name!r} {list(shape)}, which no Whisper has. {_AGAIN}")
            rows = shape[0] // len(stacked)
            for index, stock in enumerate(stacked):
                self._parts[stock] = (name, range(index * rows, (index + 1) * rows))
        self._size(_HEAD, 0, 2)

    @staticmethod
    def _stock_names(name: str) -> list[str]:
        if name == _HEAD:
            return [HEAD]
        found = _VARIABLE.fullmatch(name)
        if found is None or found["field"] not in _FIELDS:
            return []
        scope = found["side"] if found["layer"] is None else f"{found['side']}.layers.{found['layer']}"
        modules = (_OUTER if found["layer"] is None else _INNER).get(found["module"], ())
        return [f"{scope}.{module}.{_FIELDS[found['field']]}" for module in modules]

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __contains__(self, name: object) -> bool:
        return name in self._parts

    def __getitem__(self, name: str) -> Tensor:
        return self._variables.read(*self._parts[name])

    def config(self) -> dict[str, Any]:
        """The model's sizes, as `config.json` had them. A conversion has them only in its weights."""
        config = {
            "model_type": "whisper",
            "vocab_size": self._size(_TABLE, 0, 2),
            "d_model": self._size(_TABLE, 1, 2),
            "num_mel_bins": self._size("encoder/conv1/weight", 1, 3),
            "max_source_positions": self._size("encoder/position_encodings/encodings", 0, 2),
            "max_target_positions": self._size("decoder/position_encodings/encodings", 0, 2),
        }
        for side in ("encoder", "decoder"):
            if self._variables.shapes.get(f"{side}/num_heads") != ():
                raise ModelError(f"{self._variables.path} has no {side}/num_heads. {_AGAIN}")
            config[f"{side}_attention_heads"] = self._variables.read(f"{side}/num_heads").item()
            config[f"{side}_ffn_dim"] = self._size(f"{side}/layer_0/ffn/linear_0/weight", 0, 2)
            config[f"{side}_layers"] = len({name.split(".")[2] for name in self if name.startswith(f"{side}.layers.")})
        return config

    def _size(self, name: str, dimension: int, dimensions: int) -> int:
        shape = self._variables.shapes.get(name, ())
        if len(shape) != dimensions:
            raise ModelError(f"{self._variables.path} has no {name} of {dimensions} dimensions. {_AGAIN}")
        return shape[dimension]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvertedFiles(ModelFiles):
    """A conversion's files, with the configs that `transformers` would have saved."""

    stock_config: dict[str, Any]

    @classmethod
    def of(cls, folder: Path, weights: ConvertedWeights) -> ConvertedFiles:
        """Read the conversion in `folder`. A generation config that was copied into it still counts."""
        config = weights.config()
        tokens = _read_tokens(folder)
        if len(tokens) != config["vocab_size"]:
            raise ModelError(
                f"The vocabulary in {folder} has {len(tokens)} tokens, and the model {config['vocab_size']}. {_AGAIN}"
            )
        generation = _generation(folder, tokens)
        config |= {name: generation[name] for name in ("decoder_start_token_id", "eos_token_id", "pad_token_id")}
        generation["max_length"] = config["max_target_positions"]
        if (folder / GENERATION).exists():
            generation |= read_json(folder / GENERATION)
        return cls(folder, tuned=generation, stock_config=config)

    def config(self) -> dict[str, Any]:
        return dict(self.stock_config)

    def generation(self) -> dict[str, Any]:
        return dict(self.tuned or {})

    def save(self, target: Path, tokenizer_folder: Path | None = None) -> None:
        super().save(target, tokenizer_folder)
        if not (target / TOKENIZER).exists():
            (target / TOKENIZER).write_text(json.dumps(rebuilt_tokenizer(self.folder)))


def _generation(folder: Path, tokens: list[str]) -> dict[str, Any]:
    settings = read_json(folder / CONFIG)

    def is_ids(value: object) -> bool:
        return isinstance(value, list) and all(type(item) is int and 0 <= item < len(tokens) for item in value)

    def listed(name: str, pairs: bool = False) -> list[Any]:
        value = settings.get(name) or []
        are_pairs = isinstance(value, list) and all(is_ids(pair) and len(pair) == 2 for pair in value)
        if not (are_pairs if pairs else is_ids(value)):
            raise ModelError(f"{name} in {folder / CONFIG} does not fit the model: {value!r:.60}. {_AGAIN}")
        return value

    def token(name: str) -> int:
        if f"<|{name}|>" not in tokens:
            raise ModelError(f"The vocabulary in {folder} has no <|{name}|>, so it is not Whisper's. {_AGAIN}")
        return tokens.index(f"<|{name}|>")

    generation = {
        "decoder_start_token_id": token("startoftranscript"),
        "eos_token_id": token("endoftext"),
        "pad_token_id": token("endoftext"),
        "prev_sot_token_id": token("startofprev"),
        "no_timestamps_token_id": token("notimestamps"),
        "is_multilingual": token("startoftranscript") != _ENGLISH_ONLY_START,
        "suppress_tokens": listed("suppress_ids"),
        "begin_suppress_tokens": listed("suppress_ids_begin"),
        "alignment_heads": listed("alignment_heads", pairs=True),
    }
    if generation["is_multilingual"]:
        # Older converters list every special token that they do not know as a language.
        controls = range(min(token("translate"), token("transcribe")), token("notimestamps") + 1)
        generation["lang_to_id"] = {tokens[each]: each for each in listed("lang_ids") if each not in controls}
        generation["task_to_id"] = {task: token(task) for task in ("transcribe", "translate")}
    return generation


def _read_tokens(folder: Path) -> list[str]:
    path = next((folder / name for name in CONVERTED_VOCABULARIES if (folder / name).exists()), None)
    if path is None:
        raise ModelError(f"{folder} has {CONVERTED} but no {' or '.join(CONVERTED_VOCABULARIES)}. {_AGAIN}")
    try:
        text = path.read_text(encoding="utf-8-sig")
        tokens = json.loads(text) if path.suffix == ".json" else text.removesuffix("\n").split("\n")
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"Cannot read {path}: {error}. {_AGAIN}") from error
    if not (isinstance(tokens, list) and all(isinstance(token, str) for token in tokens)):
        raise ModelError(f"{path} must hold a list of tokens. {_AGAIN}")
    return tokens


def rebuilt_tokenizer(folder: Path) -> dict[str, Any]:
    """The content of the tokenizer.json that a conversion lacks.

    Whisper's tokens are numbered in the order in which they merge, so the merges follow from the vocabulary.
    """
    tokens = _read_tokens(folder)
    end = tokens.index("<|endoftext|>")
    ids = {token: index for index, token in enumerate(tokens[:end])}
    if len(ids) != end:
        raise ModelError(f"The vocabulary in {folder} has a token twice. {_AGAIN}")
    halves = ((token[:cut], token[cut:]) for token in ids for cut in range(1, len(token)))
    merges = [f"{left} {right}" for left, right in halves if left in ids and right in ids]
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": index, "content": token, "special": bool(_CONTROL.fullmatch(token)), **plain}
        for index, token in enumerate(tokens[end:], end)
    ]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": ids, "merges": merges}
    return {"added_tokens": added, "pre_tokenizer": byte_level, "decoder": byte_level, "model": model}
