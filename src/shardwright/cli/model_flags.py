"""The flags that choose a speech model and how it runs, and the engine that they give."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, cast

from shardwright.cli.flags import NAME, TEXT, TRUTH, WHOLE_OR_NONE, Flag, FlagGroup, Given, Kind, flags_of, or_none
from shardwright.cli.terminal import memory_advice, say
from shardwright.speech.options import RuntimeOptions
from shardwright.store.names import DEFAULT_MODEL

if TYPE_CHECKING:
    from shardwright.speech.engine.engine import SpeechEngine
    from shardwright.speech.engine.whisper import WhisperEngine

LIVE_CPU_MODEL = "openai/whisper-base"
_WEIGHT_FORMAT = Kind("auto|int8|int4|none", "auto, int8, int4 or none", or_none(str.lower))

RUNTIME = flags_of(RuntimeOptions, takes_none=True, device=NAME, encoder_device=NAME, quantize=_WEIGHT_FORMAT)
MODEL = FlagGroup(
    "Model and device",
    Flag("model", TEXT, f"A hub name, short name (small, parakeet), folder or export. Default: {DEFAULT_MODEL}."),
    *RUNTIME.values(),
    Flag("batch_size", WHOLE_OR_NONE, "Windows decoded together. Default: an export's, else 8 on a CPU, 16 on a GPU."),
    Flag("threads", WHOLE_OR_NONE, "CPU threads. Default: one for each core that the process may use."),
    Flag("fp16", TRUTH),
    common=["model"],
)


def model_name(given: Given) -> str:
    """The model that the flags of `MODEL` name."""
    return given.get("model", DEFAULT_MODEL)


def live_model_name(given: Given) -> str:
    """The model that the flags name. On a CPU, the default is one that keeps up with live speech."""
    if "model" in given or not _is_on_cpu(given):
        return model_name(given)
    say(f"Using {LIVE_CPU_MODEL}, which keeps up with live speech on a CPU. --model chooses another.")
    return LIVE_CPU_MODEL


def load_engine(given: Given) -> SpeechEngine:
    """The engine that the flags of `MODEL` ask for."""
    from shardwright.common.cpu import use_threads
    from shardwright.speech.engine.engine import SpeechEngine

    use_threads(given.get("threads"))
    keywords = {name: value for name, value in given.items() if name not in ("model", "threads", "fp16")}
    if "fp16" in given:  # openai-whisper's flag asks for the model's own weights.
        keywords = {"quantize": None, "dtype": None if given["fp16"] else "fp32"} | keywords
    engine = SpeechEngine.from_pretrained(model_name(given), **keywords)
    runtime, is_export = _in_force(engine)
    if not is_export and runtime.quantize and keywords.get("quantize", "auto") == "auto":
        say("Using int8 weights, for speed on a CPU. --quantize none keeps the model's own.")
    elif is_export and given.get("quantize", "auto") is None:
        say("Warning: --quantize none has no effect on an export, which keeps the weights that it was written with.")
    return engine


def _in_force(engine: SpeechEngine) -> tuple[RuntimeOptions, bool]:
    """The options that the engine runs with, and whether its model is an export."""
    from shardwright.speech.recognizer.family import Recognizer

    if isinstance(engine.model, Recognizer):
        return engine.model.network.options, False
    runtime = cast("WhisperEngine", engine).model.runtime
    return runtime.options, runtime.batch_size is not None  # Only an export has a batch size.


def _is_on_cpu(given: Given) -> bool:
    from shardwright.speech.devices import settle

    placed = settle(RuntimeOptions(**{name: given[name] for name in given.keys() & {"device", "encoder_device", "tp"}}))
    return str(placed.device) == str(placed.encoder_device) == "cpu"


def engine_memory_advice() -> contextlib.AbstractContextManager[None]:
    """Say which of these flags help, if a GPU runs out of memory during an engine's work."""
    return memory_advice("Lower --batch-size, or use a smaller --model.")
