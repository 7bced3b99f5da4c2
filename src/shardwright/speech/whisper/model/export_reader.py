"""Reading an export folder. Nothing here imports `transformers` or unpickles anything."""

from __future__ import annotations

import dataclasses
import json
import logging
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shardwright.common.cpu import has_bf16
from shardwright.common.files import file_checksum
from shardwright.common.validation import require_choice, require_count
from shardwright.errors import ModelError, OptionError, StorageError
from shardwright.speech.devices import settle
from shardwright.speech.kernels.weight import DTYPES, Weight
from shardwright.speech.options import RuntimeOptions
from shardwright.speech.whisper.model import weights
from shardwright.speech.whisper.model.shape import Shape, WeightSpec
from shardwright.store.model_folder import CONFIG, GENERATION, MANIFEST, TOKENIZER_FILES, WEIGHTS, read_json
from shardwright.store.tensors import WeightFiles

logger = logging.getLogger(__name__)

FORMAT = "shardwright-export"
VERSION = 2
QUANTIZATION = ("quantize", "quantize_scope", "group_size")
_CHECKED_FILES = (WEIGHTS, CONFIG, GENERATION, *TOKENIZER_FILES)
_CHECKED_SETTINGS = ("shape", "batch_size", "dtype", *QUANTIZATION)


def checksums(folder: Path, manifest: Mapping[str, Any]) -> dict[str, int]:
    """The CRC-32 of each file in `folder` that decides the text, and of the manifest's settings that do."""
    settings = json.dumps({name: manifest[name] for name in _CHECKED_SETTINGS}, sort_keys=True)
    sums = {name: file_checksum(folder / name) for name in _CHECKED_FILES if (folder / name).exists()}
    return sums | {MANIFEST: zlib.crc32(settings.encode())}


class Export:
    """An export folder, checked as far as its manifest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            content: dict[str, Any] = read_json(folder / MANIFEST)
            if content["format"] != FORMAT or content["version"] not in range(1, VERSION + 1):
                raise StorageError(
                    f"{folder} has format {content['format']!r} version {content['version']!r}, and this release "
                    f"reads {FORMAT!r} up to version {VERSION}. Upgrade Shardwright, or export the model again."
                )
            self.shape = Shape(**content["shape"])
            self.batch_size = content["batch_size"]
            require_count("batch_size", self.batch_size)
            require_choice("dtype", content["dtype"], tuple(DTYPES))
            self.stored = RuntimeOptions(**{name: content[name] for name in ("dtype", *QUANTIZATION)})
            self._content = content
            self._checksums = None if content["version"] == 1 else {**content["checksums"]}
            self._tensors = WeightFiles([folder / WEIGHTS])
        except (KeyError, TypeError, OptionError) as error:
            raise StorageError(f"{folder / MANIFEST} is damaged ({error!r}). Export the model again.") from error
        except ModelError as error:
            raise StorageError(f"The export in {folder} is damaged. {error}") from error

    def settle(self, options: RuntimeOptions) -> RuntimeOptions:
        """`options` with the export's quantisation and, where the device is good at it, the export's type."""
        for name in QUANTIZATION:
            if getattr(options, name) not in (None, "auto", getattr(self.stored, name)):
                raise OptionError(
                    f"{name}={getattr(options, name)!r} conflicts with the export {self.folder}, which has "
                    f"{name}={getattr(self.stored, name)!r}. Leave {name} out, or export the model again."
                )
        settled = settle(dataclasses.replace(options, **{name: getattr(self.stored, name) for name in QUANTIZATION}))
        if options.dtype is not None:
            return settled
        on_cpu = torch.device("cpu") in (settled.device, settled.encoder_device)
        slow = on_cpu and (self.stored.dtype == "fp16" or (self.stored.dtype == "bf16" and not has_bf16()))
        if slow:
            logger.info("This processor has no fast %s, so the export computes in fp32.", self.stored.dtype)
        return dataclasses.replace(settled, dtype="fp32" if slow else self.stored.dtype)

    def verify(self) -> None:
        """Refuse an export that has changed since it was written. Version 1 has no checksums."""
        if self._checksums is None:
            return
        try:
            found = checksums(self.folder, self._content)
        except OSError as error:
            raise StorageError(f"Cannot read the export in {self.folder}: {error}.") from error
        for name in sorted(found.keys() | self._checksums.keys()):
            if found.get(name) != self._checksums.get(name):
                fault = "does not match its checksum" if name in self._checksums else "was not part of it"
                raise StorageError(
                    f"The export in {self.folder} is damaged or was edited: {name} "
                    f"{fault if name in found else 'is missing'}. Copy it again, or export the model again."
                )

    def weight(self, part: WeightSpec) -> Weight:
        """One weight. Kernels read by address, so each tensor must be exactly what the manifest implies."""
        tensors = {}
        for field, (dtype, size) in self._fields(part).items():
            tensor = self._tensors.get(f"{part.name}.{field}")
            if tensor is None or tensor.dtype != dtype or tensor.shape != size:
                raise StorageError(
                    f"{self.folder / WEIGHTS} does not match its manifest: {part.name}.{field} must be "
                    f"{dtype} {list(size)}. Export the model again."
                )
            if tensor.is_floating_point() and not all(bound.isfinite() for bound in tensor.aminmax()):
                raise StorageError(f"{part.name}.{field} in {self.folder / WEIGHTS} is not finite. Export it again.")
            tensors[field] = tensor.clone()
        return Weight(**tensors)

    def _fields(self, part: WeightSpec) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        if not part.is_matrix:
            data = {"data": (torch.float32, part.size)}
            return data | {"bias": (torch.float32, part.size)} if part.has_bias else data
        rows = len(part.sources) * part.size[0]
        columns = torch.Size(part.size[1:]).numel()
        fields: dict[str, tuple[torch.dtype, tuple[int, ...]]]
        if not weights.is_quantized(part, self.stored):
            fields = {"data": (DTYPES[str(self.stored.dtype)], (rows, columns))}
        elif (group_size := weights.group_size_of(part, self.stored)) is None:
            fields = {"data": (torch.int8, (rows, columns)), "scale": (torch.float32, (rows,))}
        else:
            weights.require_whole_groups(part, group_size)
            groups = (rows, columns // group_size)
            fields = {"data": (torch.uint8, (rows, columns // 2)), "scale": (torch.float32, groups)}
            fields["zero"] = (torch.uint8, groups)
        return fields | {"bias": (torch.float32, (rows,))} if part.has_bias else fields
