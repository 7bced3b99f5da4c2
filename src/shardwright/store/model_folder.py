"""The files of a saved model: their names, where they are, and what to say of a folder that lacks them."""

from __future__ import annotations

import dataclasses
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shardwright.errors import ModelError
from shardwright.store.tensors import INDEX_SUFFIX, WeightFiles, shard_names

CONFIG = "config.json"
GENERATION = "generation_config.json"
CARD = "README.md"

# The files of Whisper's processor.
TOKENIZER = "tokenizer.json"
TOKENIZER_FILES = (
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
)
NORMALIZER = "normalizer.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")

SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm_char.model", "spm.model")
_OF_OTHER_MODELS = ("source.spm", "target.spm", "vocab.txt", "tekken.json", "video_preprocessor_config.json")
ALL_PROCESSOR_FILES = (
    *TOKENIZER_FILES,
    NORMALIZER,
    *PROCESSOR_FILES,
    *SENTENCEPIECE_FILES,
    *_OF_OTHER_MODELS,
    "chat_template.jinja",
    "chat_template.json",
)

SAFETENSORS = "model.safetensors"
PICKLED = "pytorch_model.bin"
CHECKPOINT_FILES = (SAFETENSORS, SAFETENSORS + INDEX_SUFFIX, PICKLED, PICKLED + INDEX_SUFFIX)

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_SAFETENSORS = "adapter_model.safetensors"
ADAPTER_PICKLED = "adapter_model.bin"

MANIFEST = "shardwright.json"
WEIGHTS = "weights.safetensors"

# A conversion for CTranslate2, as faster-whisper uses. Older ones have their vocabulary as lines of text.
CONVERTED = "model.bin"
CONVERTED_VOCABULARIES = ("vocabulary.json", "vocabulary.txt")

TRAINING_CHECKPOINT = "checkpoint.json"
LORA_SCALE = 2  # Alpha over the rank: the default, and that of all checkpoints up to 0.2.0, which do not state it.

OTHER_FORMATS = (
    "Models for whisper.cpp, openai-whisper and MLX are not read: give the model in transformers' format or "
    "CTranslate2's, such as openai/whisper-small or the one that yours was converted from."
)


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """The files of a saved model, other than its weights.

    Attributes:
        folder: The folder that was named or fetched.
        base: For an adapter, the folder of the model that it adapts.
        vocab_size: For an adapter whose token table has another size than its base model's, that size.
        tuned: For a checkpoint with no generation config of its own, what its run changes in the base model's.
    """

    folder: Path
    base: Path | None = None
    vocab_size: int | None = None
    tuned: dict[str, Any] | None = None

    @property
    def folders(self) -> list[Path]:
        """The folders to search for a file, in order."""
        return [self.folder] if self.base is None else [self.folder, self.base]

    def config(self) -> dict[str, Any]:
        """The contents of `config.json`, true to the weights."""
        config = read_json((self.base or self.folder) / CONFIG)
        return config if self.vocab_size is None else config | {"vocab_size": self.vocab_size}

    @property
    def has_generation_config(self) -> bool:
        """Whether the settings of `generation` have a file of their own."""
        return bool(self._saved_generation())

    def generation(self) -> dict[str, Any]:
        """The contents of `generation_config.json`. Older models have none, and keep those settings in the config."""
        return (self._saved_generation() or self.config()) | (self.tuned or {})

    def _saved_generation(self) -> dict[str, Any]:
        home = first_with(self.folders, [GENERATION])
        return read_json(home / GENERATION) if home else {}

    def save(self, target: Path, tokenizer_folder: Path | None = None) -> None:
        """Copy the files to `target`, with the tokenizer of `tokenizer_folder` if the model has none of its own."""
        tokenizer_folder = tokenizer_folder or self.folder
        if first_with([self.base or self.folder], [CONFIG]):
            (target / CONFIG).write_text(json.dumps(self.config(), indent=2) + "\n")
        # The files of a group describe one thing, so they come from one folder.
        for folders, names in (
            (self.folders, [GENERATION]),
            ([*self.folders, tokenizer_folder], PROCESSOR_FILES),
            ([tokenizer_folder], [*TOKENIZER_FILES, NORMALIZER]),
        ):
            home = first_with(folders, names)
            for name in names:
                if home is not None and (home / name).exists():
                    shutil.copyfile(home / name, target / name)
        if self.tuned is not None:
            (target / GENERATION).write_text(json.dumps(self.generation(), indent=2) + "\n")


def first_with(folders: Iterable[Path], names: Iterable[str]) -> Path | None:
    """The first of `folders` that holds one of `names`."""
    names = list(names)
    return next((folder for folder in folders if any((folder / name).exists() for name in names)), None)


def is_training_checkpoint(folder: Path) -> bool:
    """Whether `folder` is what `save_checkpoint` writes, and not a model with a file of that name."""
    return (folder / TRAINING_CHECKPOINT).exists() and not first_with([folder], [*CHECKPOINT_FILES, ADAPTER_CONFIG])


def is_conversion(folder: Path) -> bool:
    """Whether `folder` holds a model for CTranslate2. One in `transformers`' format beside it comes first."""
    if not (folder / CONVERTED).exists() or (folder / MANIFEST).exists():
        return False
    return not (first_with([folder], CHECKPOINT_FILES) and model_type(folder))  # The converter writes its own config.


def read_json(path: Path) -> dict[str, Any]:
    """The object in one of a model's JSON files."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"Cannot read {path}: {error}. A model's folder is what save_pretrained writes.") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return content


def model_type(folder: Path) -> str | None:
    """The `model_type` in the folder's config, if it has one."""
    found = read_json(folder / CONFIG).get("model_type") if (folder / CONFIG).exists() else None
    return found if isinstance(found, str) else None


def checkpoint_tensors(folder: Path) -> WeightFiles:
    """The tensors in the weight files that `save_pretrained` wrote to `folder`."""
    path = next(folder / name for name in CHECKPOINT_FILES if (folder / name).exists())
    if not path.name.endswith(INDEX_SUFFIX):
        return WeightFiles([path])
    shards = [Path(name).name for name in shard_names(path)]
    if missing := [name for name in shards if not (folder / name).exists()]:
        raise ModelError(f"{folder} has no {', '.join(missing)}, which {path.name} lists. Copy or download it again.")
    return WeightFiles([folder / name for name in shards])


def require_checkpoint(folder: Path, source: str) -> None:
    """Refuse a folder without a config and weights, and say what it lacks."""
    if is_conversion(folder):
        raise ModelError(
            f"{source} is a conversion for CTranslate2, which serves only to transcribe with a Whisper. "
            "Give the model that it was converted from."
        )
    lacks = [] if (folder / CONFIG).exists() else [CONFIG]
    if not first_with([folder], CHECKPOINT_FILES):
        lacks.append(f"{SAFETENSORS} (nor {PICKLED})")
        if first_with([folder], [ADAPTER_SAFETENSORS, ADAPTER_PICKLED]):
            raise ModelError(f"{source} has an adapter's weights but no {ADAPTER_CONFIG}, which names its base model.")
        if (folder / MANIFEST).exists():
            raise ModelError(f"{source} is an export. Give the model that it was made from.")
        if (folder / WEIGHTS).exists() and CONFIG not in lacks:
            raise ModelError(f"{source} has {WEIGHTS} but no {MANIFEST}: it is not a whole export. {OTHER_FORMATS}")
    if lacks:
        raise ModelError(f"{source} has no {' and no '.join(lacks)}. {_advice(folder)}")


def _advice(folder: Path) -> str:
    inner = sorted({path.parent.name for name in (CONFIG, ADAPTER_CONFIG) for path in folder.glob(f"*/{name}")})
    if inner:
        return f"Choose one of the models within it with subfolder: {', '.join(inner[:8])}."
    return f"A model's folder is what save_pretrained writes. For one within, give subfolder. {OTHER_FORMATS}"
