"""What `--model` may name beside a plain model: an adapter, a checkpoint, or a revision on the hub."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
from transformers.utils import cached_file

from shardwright.common.adapting import ready_for_peft
from shardwright.errors import ModelError
from shardwright.parallel.api import planning
from shardwright.parallel.api.functions import restore
from shardwright.parallel.api.model import ParallelModel
from shardwright.parallel.checkpoint import loading
from shardwright.parallel.layout import Options
from shardwright.parallel.rewrite.skeleton import read_config
from shardwright.store import hub
from shardwright.store.model_folder import ADAPTER_CONFIG, CONFIG, GENERATION, is_training_checkpoint, read_json

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# The config of the tuned model, in its adapter's folder. Under its own name, it would hide the base model.
TUNED_CONFIG = "tuned_config.json"
# An adapter's folder has this file if it trained on a base in 4 bits, whose values are not the published ones.
FOUR_BIT_NOTE = "base_in_nf4.txt"


class Start(NamedTuple):
    """A model to start from.

    Attributes:
        source: Its folder, or a hub name that needs no revision.
        weights: Where the whole model is: `source`, or the model that `source` adapts.
        base: The name of the whole model, as an adapter should give it.
        revision: The revision of `base`.
    """

    source: str
    weights: str
    base: str
    revision: str | None

    @property
    def is_adapter(self) -> bool:
        return self.source != self.weights

    @property
    def is_on_4_bits(self) -> bool:
        return self.is_adapter and Path(self.source, FOUR_BIT_NOTE).exists()


def find_start(name: str, revision: str | None = None) -> Start:
    """Find a model, an adapter or a checkpoint, and fetch it if it cannot be loaded by its name alone."""
    source = _located(name, revision)
    if is_training_checkpoint(Path(source)) and not Path(source, CONFIG).exists():
        raise ModelError(f"{name} is a checkpoint with no {CONFIG}. Finish its run with --resume, and use that model.")
    if not Path(source, ADAPTER_CONFIG).exists() or Path(source, CONFIG).exists():
        return Start(source, source, name, revision)
    adapter = read_json(Path(source, ADAPTER_CONFIG))
    if not (base := adapter.get("base_model_name_or_path")):
        raise ModelError(f"{name} is an adapter, and its {ADAPTER_CONFIG} names no base_model_name_or_path.")
    if hub.is_local(base) and not os.path.isdir(base):
        raise ModelError(f"{name} adapts {base}, which is gone. Set base_model_name_or_path in its {ADAPTER_CONFIG}.")
    return Start(source, _located(base, adapter.get("revision")), base, adapter.get("revision"))


def _located(name: str, revision: str | None) -> str:
    """`name` if it can be loaded as it is, or else its folder. One that leads nowhere is refused."""
    if hub.is_local(name) or name.count("/") > 1:  # No hub name has two, but the path of a pruned checkpoint has.
        hub.find_folder(Path(name), revision)
        return name
    with contextlib.suppress(OSError, ValueError):
        if revision is None and (isinstance(try_to_load_from_cache(name, CONFIG), str) or cached_file(name, CONFIG)):
            return name
    return str(hub.find_folder(name, revision))


def require_peft(adapter: str) -> None:
    """Refuse an adapter if the package that reads it is missing."""
    if importlib.util.find_spec("peft") is None:
        raise ModelError(f"{adapter} is an adapter, which needs the peft package: pip install peft")


def base_of(name: str) -> str | None:
    """The model that `name` adapts, if it is an adapter."""
    start = find_start(name)
    return start.weights if start.is_adapter else None


def described_in(name: str) -> str:
    """Where a model's processor and generation config are. Other programs' adapters leave them to their base."""
    has_own = any(Path(name, file).exists() for file in (TUNED_CONFIG, GENERATION))
    return name if has_own else base_of(name) or name


def adapted_config(name: str) -> PreTrainedConfig:
    """The config of a model or, for an adapter, that of the model that merging it gives."""
    start = find_start(name)
    folder = Path(start.source)
    if not start.is_adapter:
        return read_config(start.source)
    run = folder.resolve().parent  # Up to 0.2.0, only the merged model beside an adapter had its labels.
    in_run = folder.resolve().name == "adapter" and all((run / file).exists() for file in ("run.json", CONFIG))
    older = run if in_run else start.weights
    config = read_config(folder / TUNED_CONFIG if (folder / TUNED_CONFIG).exists() else older)
    config.name_or_path = start.weights
    return config


@contextlib.contextmanager
def silenced(logger: logging.Logger) -> Iterator[None]:
    """Let `logger` pass on only errors."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def replacing_head(start: Start, is_new: bool) -> contextlib.AbstractContextManager[None]:
    """Around loading: no word of the weights that a new head leaves spare, or of those that our adapter will fill."""
    if Path(start.source, TUNED_CONFIG).exists():
        return silenced(loading.logger)
    return silenced(loading.spare_weights) if is_new else contextlib.nullcontext()


def _on_4_bits(start: Start, kind: Any, config: PreTrainedConfig) -> ParallelModel:
    require_peft(start.source)
    import peft

    lora = peft.LoraConfig.from_pretrained(start.source)
    lora.inference_mode = False
    lora.base_model_name_or_path = None
    options = Options(self_check=False, frozen_dtype="nf4")
    with replacing_head(start, False), silenced(planning.logger):
        parallel = ParallelModel.from_pretrained(start.weights, None, options, kind, config=config, lora=lora)
    loading.read_into(parallel._executor.shards, parallel.module, start.source)
    return parallel


def load_whole(name: str, kind: Any, config: PreTrainedConfig) -> PreTrainedModel:
    """A plain model in fp32, from a checkpoint or with an adapter merged in. Its base is read as training read it."""
    start = find_start(name)
    if start.is_on_4_bits:
        with tempfile.TemporaryDirectory(prefix="shardwright-") as folder:
            _on_4_bits(start, kind, config).save_pretrained(folder, merge_lora=True)
            return load_whole(folder, kind, config)
    with replacing_head(start, False), silenced(planning.logger):
        parallel = ParallelModel.from_pretrained(start.weights, None, Options(self_check=False), kind, config=config)
    model = restore(parallel)
    if not start.is_adapter:
        return model.float()
    require_peft(name)
    import peft

    try:
        with ready_for_peft(model):
            return peft.PeftModel.from_pretrained(model.float(), start.source).merge_and_unload()
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise ModelError(f"Cannot apply the adapter {name} to {start.base}: {str(error).splitlines()[0]}") from None
