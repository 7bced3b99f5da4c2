"""faster-whisper's model names, their download, and its small helpers."""

from __future__ import annotations

import logging
import os

from huggingface_hub.errors import LocalEntryNotFoundError

from shardwright.errors import ModelError, OptionError
from shardwright.store import hub, model_folder
from shardwright.store.model_folder import ADAPTER_CONFIG, CONVERTED, MANIFEST, TRAINING_CHECKPOINT

_SIZES = [size + suffix for size in ("tiny", "base", "small", "medium") for suffix in (".en", "")]
_SIZES += ["large-v1", "large-v2", "large-v3"]
_DISTILLED = ["large-v2", "medium.en", "small.en", "large-v3"]
_TURBO = "mobiuslabsgmbh/faster-whisper-large-v3-turbo"

# Programs read this table, by this name.
_MODELS = {
    **{size: f"Systran/faster-whisper-{size}" for size in _SIZES},
    "large": "Systran/faster-whisper-large-v3",
    **{f"distil-{size}": f"Systran/faster-distil-whisper-{size}" for size in _DISTILLED},
    "distil-large-v3.5": "distil-whisper/distil-large-v3.5-ct2",
    "large-v3-turbo": _TURBO,
    "turbo": _TURBO,
}


class NotFetchedError(ModelError, LocalEntryNotFoundError):
    """A model is not on this machine. Programs catch the hub's error, or `OSError`, and then allow a download."""


def available_models() -> list[str]:
    """The short names that `WhisperModel` takes."""
    return list(_MODELS)


def get_logger() -> logging.Logger:
    """The logger that programs for faster-whisper configure."""
    return logging.getLogger("faster_whisper")


def format_timestamp(seconds: float, always_include_hours: bool = False, decimal_marker: str = ".") -> str:
    """A time such as 01:05.250, with the hours in front if there are any."""
    if not seconds >= 0:
        raise OptionError(f"seconds must be 0 or more, not {seconds}.")
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    clock = f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_marker}{thousandths:03}"
    return clock if always_include_hours else clock.removeprefix("00:")


def download_model(
    size_or_id: str,
    output_dir: str | None = None,
    local_files_only: bool = False,
    cache_dir: str | None = None,
    revision: str | None = None,
    use_auth_token: str | bool | None = None,
) -> str:
    """Fetch a model, and give a folder that `WhisperModel` loads.

    For the models of `available_models`, the original serves if it is here and its conversion is not, or if only the
    original can be fetched.

    Args:
        size_or_id: One of `available_models`, or a hub name.
        output_dir: Put the files here, and not in the cache.
        local_files_only: Use what was fetched before, and never ask the hub.
        cache_dir: A folder to use in place of the hub's own cache.
        revision: A branch, tag or commit.
        use_auth_token: The hub's token, or True for the stored one.
    """
    name = _MODELS.get(size_or_id, size_or_id)
    if "/" not in name:
        raise OptionError(f"{size_or_id!r} is not a folder, a hub name, or one of {', '.join(_MODELS)}.")
    names = [name, *_original(name)] if revision in (None, "main") else [name]
    if len(names) > 1 and not output_dir:
        names.sort(key=lambda each: hub.cached_folder(each, revision, cache_dir=cache_dir) is None)
    access = hub.HubKeywords(
        cache_dir=cache_dir, local_dir=output_dir, local_files_only=local_files_only, token=use_auth_token
    )
    faults = []
    for each in names:
        try:
            folder = hub.find_folder(each, revision, access=access)
            if not model_folder.first_with([folder], [CONVERTED, MANIFEST, ADAPTER_CONFIG, TRAINING_CHECKPOINT]):
                model_folder.require_checkpoint(folder, each)
            return os.fspath(folder)
        except ModelError as error:
            faults.append(error)
    raise NotFetchedError(str(faults[0])) from faults[0]


def _original(conversion: str) -> list[str]:
    """The model that a conversion was made from, if it is one of those with a short name."""
    for short, name in _MODELS.items():
        if name.lower() == conversion.lower():
            is_distilled = short.startswith("distil")
            return [f"distil-whisper/{short}" if is_distilled else f"openai/whisper-{short.removesuffix('-v1')}"]
    return []
