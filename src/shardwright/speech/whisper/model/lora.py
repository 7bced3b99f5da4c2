"""A PEFT LoRA adapter, merged into each weight of its base model as that weight is read."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from shardwright.errors import ModelError
from shardwright.speech.whisper.model.weights import HEAD, TABLE, Tensors
from shardwright.store import model_folder
from shardwright.store.tensors import WeightFiles

_MERGE_IT = "Merge it with PEFT's merge_and_unload, and save the result."
# Other initialisations, such as PiSSA's, change the base model's weights too. The adapter lacks that change.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
_OTHER_METHODS = ("layer_replication", "trainable_token_indices", "target_parameters", "alora_invocation_tokens")
# PEFT names each variant of LoRA `use_...` or `..._config`, so one that it adds later is refused too.
_KNOWN_VARIANTS = ("use_rslora", "use_dora", "eva_config", "runtime_config")
_FACTOR = re.compile(r"(.+)\.lora_(A|B|B\.bias|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
_WRAPPED = re.compile(r"\.(base_layer|original_module)(?=\.)")
_COPIED = re.compile(r"\.modules_to_save(\.default)?(?=\.)")


class Adapter:
    """An adapter's folder, checked as far as its config.

    Attributes:
        base: The hub name or folder of the model that it adapts. Unless it is given, the config names it.
        revision: That model's revision.
    """

    def __init__(self, folder: Path, source: str, base: str | None = None) -> None:
        self.source = source
        self.config = model_folder.read_json(folder / model_folder.ADAPTER_CONFIG)
        if (setting := _unsupported(self.config)) is not None:
            raise ModelError(
                f"The adapter {source} has {setting}={self.config.get(setting)!r}, which the engine cannot merge. "
                + _MERGE_IT
            )
        base = base or self.config.get("base_model_name_or_path")
        if not base or not isinstance(base, str):
            raise ModelError(
                f"The adapter {source} names no base model. "
                f"Set base_model_name_or_path in its {model_folder.ADAPTER_CONFIG}."
            )
        self.base = base
        self.revision: str | None = self.config.get("revision")
        names = (model_folder.ADAPTER_SAFETENSORS, model_folder.ADAPTER_PICKLED)
        path = next((folder / name for name in names if (folder / name).exists()), None)
        if path is None:
            raise ModelError(f"The adapter {source} has no {names[0]} (nor {names[1]}).")
        self.tensors = WeightFiles([path])
        if not self.tensors:
            raise ModelError(f"{path} holds no weights, so the adapter would change nothing. Save it again.")

    def scale(self, module: str, rank: int) -> float:
        """What the product of `module`'s factors is multiplied by. `rank` is that of the factors."""
        try:
            stated = self._for_module(module, "rank_pattern", "r")
            alpha = float(self._for_module(module, "alpha_pattern", "lora_alpha"))
        except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
            raise ModelError(f"The {model_folder.ADAPTER_CONFIG} of {self.source} is damaged ({error!r}).") from error
        if stated != rank:
            raise ModelError(f"{module} has rank {rank} in the adapter {self.source}, but {stated!r} by its config.")
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def _for_module(self, module: str, patterns: str, default: str) -> float:
        for pattern, value in (self.config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return self.config[default]


def _unsupported(config: Mapping[str, Any]) -> str | None:
    """The setting that makes an adapter more than a sum with its base model's weights."""
    if config.get("peft_type") != "LORA":
        return "peft_type"
    if config.get("init_lora_weights", True) not in _PLAIN_INITS:
        return "init_lora_weights"
    for name, value in config.items():
        variant = (name.startswith("use_") or name.endswith("_config")) and name not in _KNOWN_VARIANTS
        if value and (variant or name in _OTHER_METHODS):
            return name
    return None


class MergedWeights(Mapping[str, Tensor]):
    """The weights of `base` under an adapter.

    A tied head and token table are adapted each on its own, as they were in training. PEFT's merge adds the change of
    either to both, and warns that it does.
    """

    def __init__(self, base: Tensors, adapter: Adapter) -> None:
        self._base = base
        self._adapter = adapter
        # Each maps to keys of the adapter's file.
        self._factors: dict[str, dict[str, str]] = {}
        self._base_layers: dict[str, str] = {}  # The base model's own tensors, as training left them.
        self._copies: dict[str, str] = {}  # Tensors that take their place, from `modules_to_save`.
        self._paths: dict[str, str] = {}  # Each module as the config's patterns know it.
        self._names = {_short(name): name for name in base}
        if _short(TABLE) in self._names:
            self._names.setdefault(HEAD, self._names[_short(TABLE)])
        for key in adapter.tensors:
            self._index(key)

    def _index(self, key: str) -> None:
        path = key.removeprefix("base_model.model.")
        if factor := _FACTOR.fullmatch(_WRAPPED.sub("", path)):
            module = _short(factor[1])
            self._factors.setdefault(module, {})[factor[2]] = key
            self._paths[module] = factor[1]
            name = f"{module}.weight"
        else:
            name = _short(_COPIED.sub("", _WRAPPED.sub("", path)))
            keys = self._base_layers if _WRAPPED.search(path) else self._copies
            keys[name] = key
        if name not in self._names:
            raise ModelError(
                f"The adapter {self._adapter.source} has {path}, for which {self._adapter.base} has no place. "
                f"If that is its base model: {_MERGE_IT}"
            )

    def vocab_size(self) -> int | None:
        """The rows of the adapter's own token table, which it has if tokens were added."""
        key = self._copies.get(_short(TABLE)) or self._base_layers.get(_short(TABLE))
        return None if key is None else len(self._adapter.tensors[key])

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._unmerged(name)
        module, _, kind = name.rpartition(".")
        keys = self._factors.get(module, {})
        if not keys or (kind == "bias" and "B.bias" not in keys):
            return tensor
        factors = {part: self._adapter.tensors[key].float() for part, key in keys.items()}
        try:
            return self._merge(module, kind, tensor.float(), factors)
        except KeyError as missing:
            raise ModelError(f"The adapter {self._adapter.source} lacks {module}.lora_{missing.args[0]}.") from None
        except RuntimeError as error:
            raise ModelError(
                f"The adapter {self._adapter.source} does not fit {name} of {self._adapter.base}, which is "
                f"{list(tensor.shape)}. Is that the model that it was trained on?"
            ) from error

    def _unmerged(self, name: str) -> Tensor:
        key = self._copies.get(name) or self._base_layers.get(name)
        if key is None and name == HEAD and self._names[HEAD] != HEAD:
            shared = self._adapter.config.get("ensure_weight_tying") and self._copies.get(_short(TABLE))
            key = shared or self._base_layers.get(_short(TABLE))
        return self._base[self._names[name]] if key is None else self._adapter.tensors[key]

    def _merge(self, module: str, kind: str, tensor: Tensor, factors: dict[str, Tensor]) -> Tensor:
        table = "embedding_A" in factors or "embedding_B" in factors
        down = factors["embedding_A" if table else "A"]
        up = factors["embedding_B" if table else "B"]
        scale = self._adapter.scale(self._paths[module], len(down))
        if kind == "bias":
            return tensor + scale * factors["B.bias"]
        if "B.bias" in factors and f"{module}.bias" not in self._names:
            raise ModelError(f"The adapter {self._adapter.source} has lora_bias on {module}, which has no bias.")
        # One row for each output. A table has them as columns, and a convolution has a third dimension.
        rows = tensor.T if table else tensor.flatten(1)
        change = up.flatten(1) @ down.flatten(1)
        if change.shape != rows.shape:
            raise RuntimeError(f"The factors give {list(change.shape)}.")
        merged = change.mul_(scale).add_(rows)
        if self._adapter.config.get("use_dora") or "magnitude_vector" in factors:
            merged *= factors["magnitude_vector"].reshape(len(merged), 1) / merged.norm(dim=1, keepdim=True)
        return merged.T.contiguous() if table else merged.view(tensor.shape)


def _short(name: str) -> str:
    """A name that is the same whether or not the model was saved with its head."""
    return name.removeprefix("model.")
