"""The flags that choose a Whisper model and how it runs, and the engine that they give."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from shardwright.cli.flags import NAME, SWITCH, TEXT, TRUTH, WHOLE_OR_NONE, Flag, Given, Group
from shardwright.cli.terminal import memory_advice
from shardwright.engine.options import DEFAULT_MODEL

if TYPE_CHECKING:
    from shardwright.engine.engine import WhisperEngine

MODEL = Group(
    "Model and device",
    Flag("model", TEXT, f"A hub name, short name (small), folder or export. Default: {DEFAULT_MODEL}.", common=True),
    Flag("device", NAME, "cpu, cuda or cuda:N. Default: the GPU if there is one."),
    Flag("dtype", NAME, "fp32, bf16 or fp16. Default: fp16 on a GPU, bf16 on a processor that has it, else fp32."),
    Flag("quantize", NAME, "int8 or int4 weights: smaller and faster, and lossy."),
    Flag("quantize_scope", NAME, "What is quantised: decoder or all. Default: all for int8, decoder for int4."),
    Flag("group_size", WHOLE_OR_NONE, "int4 weights that share a scale: 16, 32, 64 or 128. Default: 32."),
    Flag("compile", SWITCH, "Build kernels for this machine once, and use that build from then on."),
    Flag("batch_size", WHOLE_OR_NONE, "Windows decoded together. Default: an export's, else 8 on a CPU, 16 on a GPU."),
    Flag("threads", WHOLE_OR_NONE, "CPU threads. Default: one a core."),
    Flag("encoder_device", NAME, "Run the encoder on another device than --device."),
    Flag("tp", WHOLE_OR_NONE, "Under torchrun, ranks that split each layer. Default: all of them."),
    Flag("cuda_graphs", SWITCH, "Replay each step as a CUDA graph. Default: on."),
    Flag("attention_slice", WHOLE_OR_NONE, "Bound memory: attend from this many of the encoder's positions at a time."),
    Flag("vocabulary_slice", WHOLE_OR_NONE, "Bound memory: project onto this many tokens at a time."),
    Flag("trust_compiled", SWITCH, "Run the compiled code of an export that came from a hub."),
    Flag("fp16", TRUTH),
)


def model_name(given: Given) -> str:
    """The model that the flags of `MODEL` name."""
    return given.get("model", DEFAULT_MODEL)


def load_engine(given: Given) -> WhisperEngine:
    """The engine that the flags of `MODEL` ask for."""
    from shardwright.engine.engine import WhisperEngine
    from shardwright.kernels.processor import use_threads

    use_threads(given.get("threads"))
    keywords = {name: value for name, value in given.items() if name not in ("model", "threads", "fp16")}
    if given.get("fp16") is False:
        keywords.setdefault("dtype", "fp32")
    return WhisperEngine.from_pretrained(model_name(given), **keywords)


def engine_memory_advice() -> contextlib.AbstractContextManager[None]:
    """Around an engine's work: say which of these flags help when a GPU runs out of memory."""
    return memory_advice("Lower --batch-size, or use a smaller --model.")
