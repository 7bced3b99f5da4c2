"""What an output is made from: a source, and settings. Paths, prompts and contents appear only as digests."""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from shardwright.cli.flags import Given
from shardwright.cli.model_flags import model_name
from shardwright.common.files import expand_home, file_digest
from shardwright.common.options import declared
from shardwright.speech.options import RuntimeOptions, TranscribeOptions
from shardwright.speech.transcript.render_options import RenderOptions
from shardwright.store.names import full_model_name

# These say where and how fast the work is done. Any other option counts as changing its result.
_PLACEMENT = {"device", "encoder_device", "tp", "threads", "batch_size", "compile", "cuda_graphs", "check_every"}
_PLACEMENT |= {"attention_slice", "vocabulary_slice"}
_PRIVATE = {"initial_prompt", "prefix", "hotwords", "subfolder", "speaker_model", "speaker_names"}
_MODEL_FILES = ("*.safetensors", "*.bin", "*.distcp", "*config.json", "tokenizer.json")


def digest(value: object) -> str:
    """The SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class Source:
    """Inputs that are known by where they are, as data sets are. With none, as for a pipe, it is like no other source.

    Attributes:
        stamp: For a `FileSource`, a digest of what the file system says of it, which changes whenever it is written.
        parent: For one of our own outputs, the `content` of what it was made from.
    """

    stamp: str | None = None
    parent: str | None = None

    def __init__(self, paths: Sequence[str | Path] = ()) -> None:
        self.paths = [os.path.realpath(path) for path in paths]

    def place(self, folder: Path) -> str | None:
        """A digest of its path from `folder`, which stays the same if both are moved."""
        start = os.path.realpath(folder)
        drive = os.path.splitdrive(start)[0]  # On Windows, no relative path leads to another drive.
        ways = [os.path.relpath(path, start) if os.path.splitdrive(path)[0] == drive else path for path in self.paths]
        return digest(ways) if ways else None

    @functools.cached_property
    def content(self) -> str | None:
        """A digest of its bytes, if those are known."""
        return None


class FileSource(Source):
    """A recording in a file, as it is now. It is also known by its content, which is read only when that is needed."""

    def __init__(self, path: str) -> None:
        super().__init__([path])
        self.stamp = self._stamp()

    @functools.cached_property
    def content(self) -> str | None:
        """A digest of its bytes, unless they have changed since it was first seen."""
        try:
            content = file_digest(self.paths[0])
        except OSError:
            return None
        return content if self.stamp == self._stamp() else None

    def _stamp(self) -> str | None:
        try:
            status = os.stat(self.paths[0])
        except OSError:
            return None
        return digest([status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns])


def settings_of(model: Given, options: Given) -> Given:
    """The model that the flags of `MODEL` name, with what matters of those flags and of `options`."""
    return options_that_matter(model | options) | {"model": _model(model)}


def options_that_matter(options: Given) -> Given:
    """Those that may change a result, and are not at their defaults."""
    declarations = {**declared(RuntimeOptions), **declared(TranscribeOptions), **declared(RenderOptions)}
    defaults = {name: option.default for name, option in declarations.items()} | {"quantize": "auto", "language": None}
    del defaults["max_initial_timestamp"]  # A model may have its own.
    defaults, given = json.loads(json.dumps([defaults, options]))  # As they come back from a record.
    return {
        name: digest(value) if name in _PRIVATE else value
        for name, value in given.items()
        if name not in _PLACEMENT and (name not in defaults or value != defaults[name])
    }


def _model(flags: Given) -> str:
    """A hub model's name. A folder may be trained into again, so it gives a digest of its files' sizes and times."""
    name = str(full_model_name(model_name(flags)))
    folder = expand_home(name) / (flags.get("subfolder") or "")
    if not os.path.isdir(folder):
        return name
    files = sorted({path for pattern in _MODEL_FILES for path in folder.glob(pattern) if path.is_file()})
    return digest([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files])
