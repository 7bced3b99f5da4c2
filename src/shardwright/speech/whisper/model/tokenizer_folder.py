"""Finding a saved model's tokenizer. One from elsewhere is used only if it has just the model's tokens."""

from __future__ import annotations

import functools
import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shardwright.errors import ModelError
from shardwright.speech.whisper.model.conversion import ConvertedFiles, rebuilt_tokenizer
from shardwright.speech.whisper.model.vocabulary import TIMESTAMPS
from shardwright.store import hub
from shardwright.store.model_folder import TOKENIZER, ModelFiles, first_with, is_conversion, read_json

logger = logging.getLogger(__name__)

_ADD_IT = "Add it with the save_pretrained of the processor that the model was trained with."


class _TokenIds(NamedTuple):
    """The ids that tell one of Whisper's vocabularies from another, even from one that was extended to its size."""

    size: int
    start: int
    no_timestamps: int


_LARGE_V3 = _TokenIds(51_866, 50_258, 50_364)
_LARGE_V3_MEL_BINS = 128
_STOCK = {
    _TokenIds(51_864, 50_257, 50_362): "openai/whisper-tiny.en",
    _TokenIds(51_865, 50_258, 50_363): "openai/whisper-tiny",
    _LARGE_V3: "openai/whisper-large-v3-turbo",
}


def find_tokenizer(files: ModelFiles, config: Mapping[str, Any], generation: Mapping[str, Any]) -> Path:
    """The folder of the model's own tokenizer, else of the folder above, else of the stock model with its tokens."""
    if isinstance(files, ConvertedFiles):
        return files.folder
    own = files.folders if files.vocab_size is None else [files.folder]
    if (folder := first_with(own, [TOKENIZER, "vocab.json"])) is not None:
        return folder
    for parent in (folder.resolve().parent for folder in files.folders):
        ids = _token_ids_in(parent)
        if ids is not None and _fits(ids, config, generation):
            logger.warning("%s has no tokenizer: using the one in %s.", files.folder, parent)
            return parent
    for ids, name in _STOCK.items():
        if _fits(ids, config, generation):
            return _stock_tokenizer(name, files.folder)
    raise ModelError(
        f"{files.folder} has no {TOKENIZER}, and its {config['vocab_size']} tokens are neither those of a stock "
        f"Whisper nor those of a tokenizer in the folder above. {_ADD_IT}"
    )


def tokenizer_reader(folder: Path) -> Callable[[], dict[str, Any]]:
    """A function that reads a tokenizer.json. Only a folder from before that file needs `transformers`."""
    if (folder / TOKENIZER).exists():
        return functools.partial(read_json, folder.resolve() / TOKENIZER)
    if is_conversion(folder):
        return functools.partial(rebuilt_tokenizer, folder.resolve())
    if not (folder / "merges.txt").exists():
        raise ModelError(f"{folder} has no {TOKENIZER}, and no merges.txt beside its vocab.json. {_ADD_IT}")
    from transformers import WhisperTokenizer

    try:
        tokenizer = WhisperTokenizer.from_pretrained(folder)
    except Exception as error:  # The `tokenizers` library raises the bare class.
        raise ModelError(f"Cannot read the tokenizer in {folder}: {error}") from error
    return functools.partial(json.loads, tokenizer.backend_tokenizer.to_str())


def _stock_tokenizer(name: str, folder: Path) -> Path:
    try:
        found = hub.find_tokenizer(name)
    except ModelError as error:
        raise ModelError(f"{folder} has no {TOKENIZER}, and that of {name} cannot be fetched. {_ADD_IT}") from error
    logger.warning("%s has no tokenizer: using that of %s, which has the same vocabulary.", folder, name)
    return found


def _token_ids_in(folder: Path) -> _TokenIds | None:
    """The ids of the tokenizer in `folder`, if it has one of Whisper's. A damaged one is an error."""
    if not first_with([folder], [TOKENIZER, "merges.txt"]):
        return None
    ids = {token["content"]: token["id"] for token in tokenizer_reader(folder)().get("added_tokens", ())}
    if not {"<|startoftranscript|>", "<|notimestamps|>"} <= ids.keys():
        return None
    no_timestamps = ids["<|notimestamps|>"]
    last = max(ids.values())
    if last == no_timestamps:  # Older tokenizers leave the timestamps out.
        last += TIMESTAMPS
    return _TokenIds(last + 1, ids["<|startoftranscript|>"], no_timestamps)


def _fits(ids: _TokenIds, config: Mapping[str, Any], generation: Mapping[str, Any]) -> bool:
    no_timestamps = generation.get("no_timestamps_token_id")
    if no_timestamps is None:  # Then only its mel bins tell large-v3 from an older model with a token added.
        same = (ids.no_timestamps == _LARGE_V3.no_timestamps) == (config["num_mel_bins"] == _LARGE_V3_MEL_BINS)
    else:
        same = no_timestamps == ids.no_timestamps
    # The start token tells a multilingual model from an English one with a token added. A config that was written
    # from nothing has the English one's by default, so the generation config is asked first.
    start = generation.get("decoder_start_token_id", config.get("decoder_start_token_id"))
    return same and ids.size == config["vocab_size"] and start in (None, ids.start)
