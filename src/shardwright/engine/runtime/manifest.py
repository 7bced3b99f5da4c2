"""Reading an export folder. Nothing here imports `transformers` or unpickles anything."""

from __future__ import annotations

import dataclasses
import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardwright.config import require_choice, require_count
from shardwright.engine.runtime import weights
from shardwright.engine.runtime.options import DTYPES, RuntimeOptions
from shardwright.engine.runtime.placement import settle
from shardwright.engine.runtime.shape import Part, Shape
from shardwright.errors import ModelError, OptionError, StorageError
from shardwright.kernels.native import build
from shardwright.kernels.processor import can_run, has_bf16, instruction_set
from shardwright.kernels.weight import Weight

logger = logging.getLogger(__name__)

FORMAT, VERSION = "shardwright-export", 1
MANIFEST, WEIGHTS, LIBRARY = "shardwright.json", "weights.safetensors", "kernels.so"
QUANTIZATION = ("quantize", "quantize_scope", "group_size")


@dataclass(frozen=True)
class Compiled:
    """What an export's library was built from, and for."""

    system: str
    instruction_set: str
    source: str
    sha256: str

    @classmethod
    def of(cls, library: Path, level: str) -> Compiled:
        """Describe a library that was built here."""
        return cls(build.system(), level, build.source_digest(), hashlib.sha256(library.read_bytes()).hexdigest())


class Export:
    """An export folder, checked as far as its manifest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            content: dict[str, Any] = weights.read_json(folder / MANIFEST)
            if (content["format"], content["version"]) != (FORMAT, VERSION):
                raise StorageError(
                    f"{folder} has format {content['format']!r} version {content['version']!r}, and this release "
                    f"reads {FORMAT!r} version {VERSION}. Upgrade Shardwright, or export the model again."
                )
            self.shape, self.batch_size = Shape(**content["shape"]), content["batch_size"]
            require_count("batch_size", self.batch_size)
            require_choice("dtype", content["dtype"], tuple(DTYPES))
            self.stored = RuntimeOptions(**{name: content[name] for name in ("dtype", *QUANTIZATION)})
            self.compiled = content["compiled"] and Compiled(**content["compiled"])
            self._read = weights.file_reader([folder / WEIGHTS])
        except (KeyError, TypeError, OptionError) as error:
            raise StorageError(f"{folder / MANIFEST} is damaged ({error!r}). Export the model again.") from error
        except ModelError as error:
            raise StorageError(f"The export in {folder} is damaged. {error}") from error

    def settle(self, options: RuntimeOptions) -> RuntimeOptions:
        """`options` with the export's quantisation and, where the device is good at it, the export's type."""
        for name in QUANTIZATION:
            if getattr(options, name) not in (None, getattr(self.stored, name)):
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

    def library(self, options: RuntimeOptions, from_hub: bool) -> Path | None:
        """The export's compiled kernels, if they may and can run here. If not, it says why."""
        if not self.compiled or torch.device("cpu") not in (options.device, options.encoder_device):
            return None
        try:
            if from_hub and not options.trust_compiled:
                raise build.Unavailable("it came from a hub, and runs only with trust_compiled (--trust-compiled)")
            self._check_library(self.compiled, options)
        except build.Unavailable as reason:
            then = "" if options.compile else " compile (--compile) builds kernels for this machine."
            logger.warning("Running %s from its weights, without its compiled code: %s.%s", self.folder, reason, then)
            return None
        return self.folder / LIBRARY

    def _check_library(self, built: Compiled, options: RuntimeOptions) -> None:
        path = self.folder / LIBRARY
        if built.system != build.system() or not can_run(built.instruction_set):
            raise build.Unavailable(
                f"it needs {built.system} with {built.instruction_set}, "
                f"and this is {build.system()} with {instruction_set() or 'no AVX2'}"
            )
        if built.source != build.source_digest():
            raise build.Unavailable("it was built by another release of Shardwright")
        if options.dtype == "fp16":
            raise build.Unavailable("it does not compute in fp16")
        if not path.is_file() or Compiled.of(path, built.instruction_set) != built:
            raise build.Unavailable(f"{LIBRARY} is missing or damaged")
        build.load(path)

    def weight(self, part: Part) -> Weight:
        """One weight. Kernels read by address, so each tensor must be exactly what the manifest implies."""
        tensors = {}
        for field, (dtype, size) in self._fields(part).items():
            tensor = self._read(f"{part.name}.{field}")
            if tensor is None or tensor.dtype != dtype or tensor.shape != size:
                raise StorageError(
                    f"{self.folder / WEIGHTS} does not match its manifest: {part.name}.{field} must be "
                    f"{dtype} {list(size)}. Export the model again."
                )
            if tensor.is_floating_point() and not all(bound.isfinite() for bound in tensor.aminmax()):
                raise StorageError(f"{part.name}.{field} in {self.folder / WEIGHTS} is not finite. Export it again.")
            tensors[field] = tensor.clone()
        return Weight(**tensors)

    def _fields(self, part: Part) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        if not part.is_matrix:
            data = {"data": (torch.float32, part.size)}
            return data | {"bias": (torch.float32, part.size)} if part.has_bias else data
        rows, columns = len(part.sources) * part.size[0], torch.Size(part.size[1:]).numel()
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
