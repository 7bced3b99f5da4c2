"""The adapter of a text model, as a model to score."""

from __future__ import annotations

import importlib.util
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from shardwright.errors import ModelError
from shardwright.parallel.rewrite.skeleton import read_config
from shardwright.store.model_folder import ADAPTER_CONFIG, CONFIG, read_json
from shardwright.tuning.tasks.pretrained import load_part

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# What a classifier's config has beyond its base model's. Under its own name, a config would hide the base model.
_CLASSIFIER = "classifier.json"


def base_of(name: str) -> str | None:
    """The model that the folder `name` adapts, if it holds only an adapter."""
    if not Path(name, ADAPTER_CONFIG).exists() or Path(name, CONFIG).exists():
        return None
    if not (base := read_json(Path(name, ADAPTER_CONFIG)).get("base_model_name_or_path")):
        raise ModelError(f"{name} is an adapter, and its {ADAPTER_CONFIG} names no base_model_name_or_path.")
    return str(base)


def adapted_config(name: str) -> PreTrainedConfig:
    """The config of a model, or of an adapter's base with the adapter's labels."""
    base = base_of(name)
    config = read_config(base or name)
    if base and read_json(Path(name, ADAPTER_CONFIG)).get("modules_to_save"):
        run = Path(name).resolve().parent
        sources = [Path(name, _CLASSIFIER), *([run / CONFIG] if (run / "run.json").exists() else [])]
        described = next((read_json(path) for path in sources if path.exists()), {})
        if "id2label" in described:
            config.architectures = described["architectures"]
            config.id2label = {int(number): label for number, label in described["id2label"].items()}
            config.label2id = {label: number for number, label in config.id2label.items()}
    return config


def save_labels(folder: Path, model_class: str, classes: dict[str, int]) -> None:
    """Write a classifier's labels beside its adapter, if `folder` holds one."""
    if (folder / ADAPTER_CONFIG).exists():
        described = {"architectures": [model_class], "id2label": {number: name for name, number in classes.items()}}
        (folder / _CLASSIFIER).write_text(json.dumps(described, indent=2) + "\n")


def load_merged(name: str, base: str, kind: Any, config: PreTrainedConfig) -> PreTrainedModel:
    """The model `base`, with the adapter in the folder `name` merged into it."""
    if importlib.util.find_spec("peft") is None:
        raise ModelError(f"{name} is an adapter, which needs the peft package: pip install peft")
    import peft

    model = load_part(kind, base, config=config, dtype="float32")
    try:
        return peft.PeftModel.from_pretrained(model, name).merge_and_unload()
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise ModelError(f"Cannot apply the adapter {name} to {base}: {str(error).splitlines()[0]}") from None
