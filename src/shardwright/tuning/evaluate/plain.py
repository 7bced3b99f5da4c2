"""An adapter or a checkpoint of a speech model, written out as the plain model that the engine and classifiers read."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import transformers

from shardwright.errors import StorageError
from shardwright.parallel.api import planning
from shardwright.parallel.api.functions import parallelize
from shardwright.parallel.layout import Options
from shardwright.store import hub
from shardwright.store.model_folder import ALL_PROCESSOR_FILES, CARD, GENERATION, is_training_checkpoint
from shardwright.tuning.tasks.adapters import adapted_config, described_in, find_start, load_whole, silenced


@contextlib.contextmanager
def plain_folder(name: str) -> Iterator[str]:
    """A temporary folder with the model that `name` stands for, or `name` if Whisper's loader reads it as it is."""
    config = adapted_config(name)
    kind = (config.architectures or [""])[0]
    start = find_start(name)
    is_usual = not start.is_on_4_bits and not is_training_checkpoint(Path(start.weights))
    if not hasattr(transformers, kind) or (kind == "WhisperForConditionalGeneration" and is_usual):
        yield name
        return
    with tempfile.TemporaryDirectory(prefix="shardwright-") as folder:
        _write(name, getattr(transformers, kind), config, Path(folder))
        yield folder


def _write(name: str, kind: type, config: transformers.PreTrainedConfig, folder: Path) -> None:
    with silenced(planning.logger):
        parallelize(load_whole(name, kind, config), None, Options(self_check=False)).save_pretrained(folder)
    described = hub.find_folder(described_in(name))
    try:
        for file in (*ALL_PROCESSOR_FILES, GENERATION, CARD):
            (folder / file).unlink(missing_ok=True)  # The base model's must not mix with the tuned one's.
            if (described / file).exists():
                shutil.copyfile(described / file, folder / file)
    except OSError as error:
        raise StorageError(f"Cannot write {name} out in {folder}: {error.strerror}. TMPDIR names the place.") from None
