"""Writing an export folder, and checking it before it appears."""

from __future__ import annotations

import dataclasses
import json
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.export.passes import move_to_device_pass

import shardwright
from shardwright.common.cpu import processor_name
from shardwright.common.files import expand_home
from shardwright.common.validation import require_count
from shardwright.errors import OptionError, StorageError
from shardwright.speech.kernels.weight import DTYPES
from shardwright.speech.whisper.model.export_reader import FORMAT, QUANTIZATION, VERSION, checksums
from shardwright.speech.whisper.model.programs import EncoderProgram, StepProgram, trace
from shardwright.speech.whisper.model.runtime import Runtime
from shardwright.speech.whisper.model.shape import Shape, parts
from shardwright.speech.whisper.model.staging import staging
from shardwright.store.model_folder import CONFIG, MANIFEST, WEIGHTS, read_json

logger = logging.getLogger(__name__)

MAX_BATCH = 256
MIN_LENGTH = 16
_CHECKED_STEPS = 4
# Rounding alone stays well under these shares of the logits' spread, and a wrong weight or kernel is well over them.
_EXACT_LIMIT = 1e-3
_ROUNDED_LIMIT = 0.25


def write_export(
    runtime: Runtime,
    folder: Path,
    batch_size: int = 1,
    max_length: int | None = None,
    save_files: Callable[[Path], None] | None = None,
) -> None:
    """Write a self-contained folder, and check it against the eager model.

    Args:
        runtime: The model.
        folder: A new or empty folder.
        batch_size: The windows that it decodes together.
        max_length: Its longest sequence, prompt included. None is the model's.
        save_files: Writes the configs and the tokenizer into a folder. None copies them from `runtime.files`.
    """
    shape = _exported_shape(runtime, batch_size, max_length)
    if runtime.unquantized is not None:  # A default that suits this machine is no reason to store less of the model.
        runtime = runtime.unquantized()
    options = runtime.options
    on_gpu = runtime.device.type == "cuda"
    with staging(expand_home(folder)) as stage:
        if save_files is not None:
            save_files(stage)
        elif runtime.files is not None:
            runtime.files.save(stage)
        logger.info("Writing the weights.")
        tensors = stored_tensors(runtime, shape)
        save_file(tensors, stage / WEIGHTS)
        logger.info("Tracing the encoder and the decode step.")
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "shape": dataclasses.asdict(shape),
            "batch_size": batch_size,
            **{name: getattr(options, name) for name in ("dtype", *QUANTIZATION)},
            "versions": {"shardwright": shardwright.__version__, "torch": str(torch.__version__)},
            "hardware": torch.cuda.get_device_name(runtime.device) if on_gpu else processor_name(),
            "programs": _write_programs(stage, shape, DTYPES[str(options.dtype)], tensors, batch_size),
        }
        manifest["checksums"] = checksums(stage, manifest)
        (stage / MANIFEST).write_text(json.dumps(manifest))
        logger.info("Checking the export against the eager model.")
        manifest["check"] = _check(runtime, stage, shape, tensors, batch_size)
        (stage / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        shutil.copymode(stage / MANIFEST, stage / WEIGHTS)  # safetensors writes files that only their owner can read.


def _exported_shape(runtime: Runtime, batch_size: int, max_length: int | None) -> Shape:
    if runtime.ranks.size > 1:
        raise OptionError(f"export conflicts with tp={runtime.ranks.size}: it needs the whole model. Use tp=1.")
    require_count("batch_size", batch_size)
    if batch_size > MAX_BATCH:
        raise OptionError(f"An export's batch_size must be at most {MAX_BATCH}, not {batch_size}.")
    if max_length is None:
        return runtime.shape
    require_count("max_length", max_length, MIN_LENGTH)
    if max_length > runtime.shape.text_positions:
        raise OptionError(f"max_length must be at most the model's {runtime.shape.text_positions}, not {max_length}.")
    return dataclasses.replace(runtime.shape, text_positions=max_length)


def stored_tensors(runtime: Runtime, shape: Shape) -> dict[str, Tensor]:
    """The contents of the weights file, whatever layout the kernels hold them in."""
    tensors = {}
    for part in parts(shape):
        side = runtime.encoder if part.in_encoder else runtime.decoder
        held = side.weights[part.name.partition(".")[2]]
        weight = side.kernels.restore(held) if part.is_matrix else held.rows(slice(part.size[0]))
        for field, tensor in weight.tensors().items():
            small = field == "bias" or not part.is_matrix
            tensors[f"{part.name}.{field}"] = tensor.to("cpu", torch.float32 if small else None).contiguous()
    return dict(sorted(tensors.items()))


def _write_programs(
    stage: Path, shape: Shape, dtype: torch.dtype, tensors: dict[str, Tensor], windows: int
) -> dict[str, Any]:
    encoder = EncoderProgram(shape, dtype)
    step = StepProgram(shape, dtype)
    step_inputs = {name: torch.zeros(windows, dtype=torch.int64) for name in ("tokens", "positions")}
    for name, slots in (("cache", shape.text_positions), ("cross", shape.audio_positions)):
        step_inputs[name] = torch.empty(step.cache_size(windows, slots), dtype=dtype)
    described = {}
    for file, program, inputs in (
        ("encoder.pt2", encoder, {"features": torch.empty(windows, shape.mel_bins, 2 * shape.audio_positions)}),
        ("step.pt2", step, step_inputs),
    ):
        exported, described[file] = trace(program, tensors, **inputs)
        with (stage / file).open("wb") as stream:
            torch.export.save(exported, stream)
    return described


@torch.no_grad()
def _check(runtime: Runtime, stage: Path, shape: Shape, tensors: dict[str, Tensor], windows: int) -> dict[str, float]:
    """Decode a few tokens with what was written, and give each way's largest error against the eager model."""
    device = runtime.device
    dtype = DTYPES[str(runtime.options.dtype)]
    frames = torch.arange(2 * shape.audio_positions)
    bins = torch.arange(shape.mel_bins)[:, None]
    features = (0.5 * torch.sin(frames / 9 + bins / 5) * torch.cos(frames / 70))[None].to(device)
    tokens = (torch.arange(1, _CHECKED_STEPS + 1, device=device) * 263 % shape.vocab_size)[:, None]
    if (stage / CONFIG).exists():  # Without its start token, a trained decoder magnifies rounding tenfold.
        tokens[0] = (read_json(stage / CONFIG).get("decoder_start_token_id") or 0) % shape.vocab_size
    weights = {name: tensor.to(device) for name, tensor in tensors.items()}

    def run_programs(encoder: Callable[..., Any], step: Callable[..., Tensor], rows: int) -> Tensor:
        _, cross = encoder(weights, features.repeat(rows, 1, 1))
        cache = cross.new_zeros(*cross.shape[:4], shape.text_positions, cross.shape[5])
        batch = tokens.repeat(1, rows)
        return torch.stack([step(weights, row, torch.full_like(row, i), cache, cross) for i, row in enumerate(batch)])

    def run_engine(engine: Runtime) -> Tensor:
        slots = engine.slots()
        steps = []
        slots.add(engine.encode(features))
        with torch.inference_mode():
            for token in tokens:
                slots.tokens[0] = token
                steps.append(slots.step()[0].clone())
        return torch.stack(steps)

    def load_program(file: str) -> Callable[..., Any]:
        with (stage / file).open("rb") as stream:
            program = torch.export.load(stream)
        return (program if device.type == "cpu" else move_to_device_pass(program, device)).module()

    eager = run_programs(EncoderProgram(shape, dtype), StepProgram(shape, dtype), 1)
    results = {
        "source": run_engine(runtime),
        "loaded": run_engine(Runtime.load(stage, dataclasses.replace(runtime.options, revision=None, subfolder=None))),
        "programs": run_programs(load_program("encoder.pt2"), load_program("step.pt2"), windows),
    }
    exact = dtype == torch.float32 and runtime.options.quantize is None
    errors = {}
    for name, logits in results.items():
        errors[name] = float(((logits - eager).std(2) / eager.std(2)).max())
        if not errors[name] <= (limit := _EXACT_LIMIT if exact else _ROUNDED_LIMIT):
            raise StorageError(
                f"The export failed its check, and was not kept: the {name!r} logits differ from the eager model's "
                f"by {errors[name]:.2g} of their spread, and the limit is {limit}. Try dtype='fp32'."
            )
    return errors
