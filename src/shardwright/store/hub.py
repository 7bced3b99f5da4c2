"""From a model's name to a folder on this machine. Only the files that are read are fetched."""

from __future__ import annotations

import contextlib
import glob
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import TypedDict

from shardwright.common.files import expand_home
from shardwright.errors import ModelError, OptionError
from shardwright.store import model_folder
from shardwright.store.tensors import INDEX_SUFFIX, shard_names

_TOP = PurePosixPath()
_PROCESSOR = list(model_folder.ALL_PROCESSOR_FILES)
_MODEL = [
    *_PROCESSOR,
    model_folder.CONFIG,
    model_folder.GENERATION,
    model_folder.SAFETENSORS,
    model_folder.SAFETENSORS + INDEX_SUFFIX,
    "model-*.safetensors",
    model_folder.ADAPTER_CONFIG,
    model_folder.ADAPTER_SAFETENSORS,
    model_folder.MANIFEST,
    model_folder.WEIGHTS,
    *model_folder.CONVERTED_VOCABULARIES,
]
_PICKLED = [model_folder.PICKLED, model_folder.PICKLED + INDEX_SUFFIX, "pytorch_model-*.bin"]
# A model is whole with one file of each list.
_WHOLE_WHISPER = [[model_folder.TOKENIZER, "merges.txt"], [model_folder.GENERATION], model_folder.PROCESSOR_FILES]
_WHOLE_OTHER = [
    [model_folder.TOKENIZER, "vocab.json", "tekken.json", *model_folder.SENTENCEPIECE_FILES],
    model_folder.PROCESSOR_FILES,
]


class HubKeywords(TypedDict, total=False):
    """Keywords of `snapshot_download` that replace the hub's own settings."""

    cache_dir: str | None
    local_dir: str | None
    local_files_only: bool
    token: str | bool | None


def find_folder(
    source: str | Path, revision: str | None = None, subfolder: str | None = None, access: HubKeywords | None = None
) -> Path:
    """The local folder of a model, downloaded if `source` is a hub name."""
    inner = _inner(subfolder)
    if is_local(source):
        return _local_folder(source, revision, inner)
    folder = _fetched(str(source), revision, inner, access or {})
    if access is None and model_folder.model_type(folder) not in (None, "whisper"):
        _fetch_card(str(source), revision, inner)
    return folder


def _fetch_card(name: str, revision: str | None, inner: PurePosixPath) -> None:
    """Other models than Whisper name their languages only there. They run without it, as they must offline."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    card = str(inner / model_folder.CARD)
    if try_to_load_from_cache(name, card, revision=revision) is None:  # The cache also remembers that there is none.
        with contextlib.suppress(Exception):  # The hub's errors, and those of its HTTP client, share no base.
            hf_hub_download(name, card, revision=revision)


def _fetched(name: str, revision: str | None, inner: PurePosixPath, access: HubKeywords) -> Path:
    if not access.get("local_dir") and (folder := cached_folder(name, revision, inner, access.get("cache_dir"))):
        return folder
    # A Trainer leaves the tokenizer in the folder above its checkpoints.
    folder = _download(name, revision, [*_within(inner, _MODEL), *_within(inner.parent, _PROCESSOR)], access) / inner
    older = [model_folder.ADAPTER_PICKLED] if _lacks_adapter(folder) else []
    if not model_folder.first_with([folder], [*model_folder.CHECKPOINT_FILES[:2], model_folder.WEIGHTS]):
        older += _PICKLED
    if older:
        _download(name, revision, _within(inner, older), access)
    if _lacks_conversion(folder):
        _download(name, revision, _within(inner, [model_folder.CONVERTED]), access)
    if inner.parts and not folder.is_dir():
        raise ModelError(f"{name} has no model in a subfolder {str(inner)!r}.")
    return folder


def find_tokenizer(name: str) -> Path:
    """A folder with the tokenizer of a hub model."""
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(name, model_folder.TOKENIZER)
    return Path(cached).parent if isinstance(cached, str) else _download(name, None, _PROCESSOR, {})


def _inner(subfolder: str | None) -> PurePosixPath:
    inner = PurePosixPath(subfolder or "")
    if inner.is_absolute() or ".." in inner.parts:
        raise OptionError(f"subfolder must name a folder within the model's, like 'checkpoint-500', not {subfolder!r}.")
    return inner


def _within(inner: PurePosixPath, patterns: Iterable[str]) -> list[str]:
    return [str(PurePosixPath(glob.escape(str(inner)), pattern)) for pattern in patterns]


def is_local(source: str | Path) -> bool:
    """Whether `source` names a folder, and not a model on the hub."""
    return isinstance(source, Path) or source.startswith((".", "/", "~")) or Path(source).exists()


def _local_folder(source: str | Path, revision: str | None, inner: PurePosixPath) -> Path:
    folder = expand_home(source)
    if not folder.is_dir():
        raise ModelError(
            f"{folder} is not a folder. Give the folder that holds the model, or a hub name like openai/whisper-base. "
            + model_folder.OTHER_FORMATS
        )
    if revision not in (None, "main"):
        raise OptionError(f"revision={revision!r} is for a hub name, and {source} is a folder. Leave revision out.")
    if not (folder / inner).is_dir():
        raise ModelError(f"{source} has no subfolder {str(inner)!r}.")
    return (folder / inner).absolute()


def cached_folder(
    name: str, revision: str | None = None, inner: PurePosixPath = _TOP, cache_dir: str | None = None
) -> Path | None:
    """The folder of a model that is whole in the cache. Such a model starts without a request to the hub."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, str(inner / model_folder.CONFIG), cache_dir=cache_dir, revision=revision)
    except (OSError, ValueError, TypeError) as error:
        raise _not_fetched(name, revision, error) from error
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    if model_folder.is_conversion(folder):
        return folder if _has_vocabulary(folder) else None
    whole = _WHOLE_WHISPER if model_folder.model_type(folder) == "whisper" else _WHOLE_OTHER
    described = all(model_folder.first_with([folder], names) for names in whole)
    return folder if described and _has_weights(folder) and not _lacks_adapter(folder) else None


def _has_weights(folder: Path) -> bool:
    """Whether the weights that would be read are all there. A download that was stopped leaves only some shards."""
    for name in model_folder.CHECKPOINT_FILES:
        if (folder / name).exists():
            shards = shard_names(folder / name) if name.endswith(INDEX_SUFFIX) else []
            return all((folder / shard).exists() for shard in shards)
    return (folder / model_folder.MANIFEST).exists() and (folder / model_folder.WEIGHTS).exists()


def _has_vocabulary(folder: Path) -> bool:
    """Whether it has a conversion's vocabulary, which serves as its tokenizer if there is no other."""
    return model_folder.first_with([folder], model_folder.CONVERTED_VOCABULARIES) is not None


def _lacks_conversion(folder: Path) -> bool:
    """Whether the small files show a conversion for CTranslate2, and no model that would be read in its place."""
    return _has_vocabulary(folder) and not (_has_weights(folder) and model_folder.model_type(folder))


def _lacks_adapter(folder: Path) -> bool:
    weights = [model_folder.ADAPTER_SAFETENSORS, model_folder.ADAPTER_PICKLED]
    return (folder / model_folder.ADAPTER_CONFIG).exists() and not model_folder.first_with([folder], weights)


def _download(name: str, revision: str | None, patterns: list[str], access: HubKeywords) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, **access))
    except Exception as error:  # The hub's errors, and those of its HTTP client, share no base.
        raise _not_fetched(name, revision, error) from error


def _not_fetched(name: str, revision: str | None, error: Exception) -> ModelError:
    from huggingface_hub.errors import GatedRepoError

    gated = next((each for each in (error, error.__cause__) if isinstance(each, GatedRepoError)), None)
    if gated is not None:
        advice = str(gated.server_message or str(gated).strip().splitlines()[-1]).strip().rstrip(".")
        return ModelError(
            f"{name} is a gated model. {advice}. With access, log in with `hf auth login`, or set HF_TOKEN."
        )
    reason = str(error).strip().partition("\n")[0]
    at = "" if revision is None else f" at revision {revision!r}"
    return ModelError(
        f"{name} is neither a folder nor a model that can be fetched{at} ({reason}). "
        "Give a model's folder, or a hub name like openai/whisper-base."
    )
