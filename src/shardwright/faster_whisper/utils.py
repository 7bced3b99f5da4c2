"""faster-whisper's model names, as the models that they were converted from, and its small helpers."""

from __future__ import annotations

import logging
import os

from shardwright.errors import OptionError
from shardwright.store import hub, model_folder
from shardwright.store.model_folder import ADAPTER_CONFIG, MANIFEST, TRAINING_CHECKPOINT

_SIZES = [size + suffix for size in ("tiny", "base", "small", "medium") for suffix in (".en", "")]
_SIZES += ["large-v1", "large-v2", "large-v3"]
_DISTILLED = ["large-v2", "medium.en", "small.en", "large-v3", "large-v3.5"]
_TURBO = "openai/whisper-large-v3-turbo"

_MODELS = {
    **{size: f"openai/whisper-{size.removesuffix('-v1')}" for size in _SIZES},
    "large": "openai/whisper-large-v3",
    **{f"distil-{size}": f"distil-whisper/distil-{size}" for size in _DISTILLED},
    "large-v3-turbo": _TURBO,
    "turbo": _TURBO,
}
# These names are in lower case, as the hub does not tell cases apart.
_CONVERSIONS = {
    **{f"{owner}/faster-whisper-{size}": _MODELS[size] for owner in ("systran", "guillaumekln") for size in _SIZES},
    **{f"systran/faster-distil-whisper-{size}": _MODELS[f"distil-{size}"] for size in _DISTILLED},
    "distil-whisper/distil-large-v3.5-ct2": _MODELS["distil-large-v3.5"],
    "mobiuslabsgmbh/faster-whisper-large-v3-turbo": _TURBO,
    "deepdml/faster-whisper-large-v3-turbo-ct2": _TURBO,
}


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
    """Fetch a model, and give a folder that `WhisperModel` loads. A conversion's name fetches its original.

    Args:
        size_or_id: One of `available_models`, or a hub name.
        output_dir: Put the files here, and not in the cache.
        local_files_only: Use what was fetched before, and never ask the hub.
        cache_dir: A folder to use in place of the hub's own cache.
        revision: A branch, tag or commit.
        use_auth_token: The hub's token, or True for the stored one.
    """
    original = _MODELS.get(size_or_id) or _CONVERSIONS.get(size_or_id.lower())
    if original is None and "/" not in size_or_id:
        raise OptionError(f"{size_or_id!r} is not a folder, a hub name, or one of {', '.join(_MODELS)}.")
    if original and revision not in (None, "main"):
        raise OptionError(
            f"revision={revision!r} belongs to a CTranslate2 conversion, and {size_or_id} loads {original}. "
            f"Leave revision out, or name {original} and one of its revisions."
        )
    access = hub.HubKeywords(
        cache_dir=cache_dir, local_dir=output_dir, local_files_only=local_files_only, token=use_auth_token
    )
    folder = hub.find_folder(original or size_or_id, revision, access=access)
    if not model_folder.first_with([folder], [MANIFEST, ADAPTER_CONFIG, TRAINING_CHECKPOINT]):
        model_folder.require_checkpoint(folder, size_or_id)
    return os.fspath(folder)
