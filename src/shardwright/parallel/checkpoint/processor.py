"""The tokenizer and the processor that a saved model takes over from the model that it started as."""

from __future__ import annotations

import json
import logging
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers.utils import cached_file

from shardwright.store import model_folder

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

_PROCESSOR = (*model_folder.PROCESSOR_FILES, "video_preprocessor_config.json")
_TOKENIZER = tuple(name for name in model_folder.ALL_PROCESSOR_FILES if name not in _PROCESSOR)
_SETTINGS = "tokenizer_config.json"
_SPECIAL = "special_tokens_map.json"


def is_resized(model: PreTrainedModel) -> bool | None:
    """Whether the vocabulary has another size than the one in the model's source. None if that cannot be read."""
    if not model.name_or_path:
        return False
    try:
        source = type(model.config).from_pretrained(str(cached_file(model.name_or_path, model_folder.CONFIG)))
    except (OSError, ValueError):
        return None
    then, now = (getattr(config.get_text_config(), "vocab_size", None) for config in (source, model.config))
    return then != now


def copy_processor(model: PreTrainedModel, folder: Path) -> None:
    """Give `folder` the source's tokenizer if it has none, and likewise its processor. Their files are never mixed."""
    if not model.name_or_path:
        return
    groups = [_PROCESSOR] if is_resized(model) else [_PROCESSOR, _TOKENIZER]
    names = [name for group in groups if not model_folder.first_with([folder], group) for name in group]
    try:  # By name, as transformers fetched the rest: not every mirror of the hub lists a model's files.
        found = [cached_file(model.name_or_path, name, _raise_exceptions_for_missing_entries=False) for name in names]
    except (OSError, ValueError) as error:
        logger.warning("The model is saved without a tokenizer: %s cannot be read (%s).", model.name_or_path, error)
        return
    for file in map(Path, filter(None, found)):
        shutil.copyfile(file, folder / file.name)
    if _SPECIAL in names and (folder / _SPECIAL).exists():
        _fold_special_tokens(folder)


def _fold_special_tokens(folder: Path) -> None:
    """transformers no longer writes their file, but would prefer it to a tokenizer that is saved here later."""
    settings = model_folder.read_json(folder / _SETTINGS) if (folder / _SETTINGS).exists() else {}
    if "added_tokens_decoder" not in settings:  # With that, the file is not read.
        settings |= {name: _marked(value) for name, value in model_folder.read_json(folder / _SPECIAL).items()}
        (folder / _SETTINGS).write_text(json.dumps(settings, indent=2) + "\n")
    (folder / _SPECIAL).unlink()


def _marked(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_marked, value))
    is_token = isinstance(value, dict) and "content" in value
    return {**value, "__type": "AddedToken", "special": True} if is_token else value
