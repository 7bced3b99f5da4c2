"""The model and decoding flags, shared by the commands that transcribe.

Only flags that were given are passed on, so the defaults are Python's. Each flag also has openai-whisper's spelling,
hidden from the help: underscores, and True or False after a switch.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardwright.cli.terminal import memory_advice
from shardwright.engine.options import DEFAULT_MODEL, TranscribeOptions
from shardwright.errors import OptionError
from shardwright.speech.languages import language_code

if TYPE_CHECKING:
    from shardwright.engine.engine import WhisperEngine

Command = Callable[..., None]


@dataclass(frozen=True)
class Kind:
    """What a flag takes: its placeholder in the help, its description in errors, and its parser."""

    metavar: str
    expected: str
    parse: Callable[[str], Any]


def _or_none(parse: Callable[[str], Any], none: Any = None) -> Callable[[str], Any]:
    return lambda text: none if text.strip().lower() == "none" else parse(text)


def _list_of(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: [parse(item) for item in text.strip("[]() ").replace(",", " ").split()]


TEXT = Kind("TEXT", "text", str)
NAME = Kind("NAME", "a name", str.lower)
COUNT = Kind("N", "a whole number", _or_none(int))
SWITCH = Kind("", "True or False", lambda text: {"true": True, "false": False}[text.lower()])
_WIDTH = Kind("N", "a whole number", _or_none(int, 1))
_NUMBER = Kind("X", "a number, such as 0.5", float)
_LIMIT = Kind("X|none", "a number, such as 0.5, or none", _or_none(float))
_LANGUAGE = Kind("NAME", "a language", lambda text: "auto" if text.lower() in ("none", "auto") else language_code(text))

# A flag without help is left out of it.
Flags = Mapping[str, tuple[Kind, str]]

MODEL_FLAGS: Flags = {
    "model": (
        TEXT,
        f"A hub name, a short name such as small, a model's folder or an export. Default: {DEFAULT_MODEL}.",
    ),
    "device": (NAME, "cpu, cuda or cuda:N. Default: the GPU if there is one."),
    "dtype": (NAME, "fp32, bf16 or fp16. Default: fp16 on a GPU, bf16 on a processor that has it, else fp32."),
    "quantize": (NAME, "int8 or int4 weights: smaller and faster, and lossy."),
    "compile": (SWITCH, "Build kernels for this machine once, and use that build from then on."),
    "batch_size": (COUNT, "Windows decoded together. Default: an export's own, else 8 on a CPU and 16 on a GPU."),
    "threads": (COUNT, "CPU threads. Default: one a core."),
    "quantize_scope": (NAME, "What is quantised: decoder or all. Default: all for int8, decoder for int4."),
    "group_size": (COUNT, "int4 weights that share a scale: 16, 32, 64 or 128. Default: 32."),
    "encoder_device": (NAME, "Run the encoder on another device than --device."),
    "tp": (COUNT, "Under torchrun, ranks that split each layer. Default: all of them."),
    "cuda_graphs": (SWITCH, "Replay each step as a CUDA graph. Default: on."),
    "attention_slice": (COUNT, "Bound memory: attend from this many of the encoder's positions at a time."),
    "vocabulary_slice": (COUNT, "Bound memory: project onto this many tokens at a time."),
    "trust_compiled": (SWITCH, "Run the compiled code of an export that came from a hub."),
    "fp16": (SWITCH, ""),
}

_DECODING_FLAGS: Flags = {
    "language": (_LANGUAGE, "The spoken language, such as de or German, or auto. Default: a tuned model's, else auto."),
    "task": (NAME, "transcribe, or translate into English. Default: transcribe, unless tuned to translate."),
    "initial_prompt": (TEXT, "Text that the model reads first, for names, spelling and style."),
    "carry_initial_prompt": (SWITCH, "Give the initial prompt to every window."),
    "beam_size": (_WIDTH, "Beams. 1 is greedy search."),
    "patience": (Kind("X", "a number", _or_none(float, 1.0)), "End beam search at beams x patience finished texts."),
    "length_penalty": (_LIMIT, "Rank by log-probability / ((5 + length) / 6)^X. Default: by its mean."),
    "temperature": (_NUMBER, "Temperature of the first attempt. Default: 0."),
    "temperature_increment_on_fallback": (_LIMIT, "Added for each retry, up to 1; none is no retry. Default: 0.2."),
    "best_of": (_WIDTH, "Samples drawn at a temperature above 0."),
    "seed": (COUNT, "Seed for sampling."),
    "compression_ratio_threshold": (_LIMIT, "Retry a window whose text compresses more than this."),
    "logprob_threshold": (_LIMIT, "Retry a window whose mean log-probability is below this."),
    "no_speech_threshold": (_LIMIT, "Skip such a window instead, if no speech is likelier than this."),
    "energy_gate": (SWITCH, "Keep silence from the model."),
    "mode": (NAME, "sequential, or chunked: cut at pauses and batch the pieces. Default: what the model needs."),
    "condition_on_previous_text": (SWITCH, "In sequential mode, let each window read the text before it."),
    "timestamps": (SWITCH, "Have the model time its segments. Default: on, unless it was tuned without."),
    "word_timestamps": (SWITCH, "Time each word."),
    "max_initial_timestamp": (_LIMIT, "The latest second at which a window's first segment starts."),
    "clip_timestamps": (Kind("S,S,...", "seconds, such as 30,90", _list_of(float)), "Only these parts: start,end,..."),
    "suppress_tokens": (
        Kind("ID,ID,...", "token ids, such as -1,13", _list_of(int)),
        "Tokens never to write. Default: -1, which is the model's list of non-speech symbols.",
    ),
    "suppress_blank": (SWITCH, "Forbid a window's text to start with a space alone, or to be empty."),
    "repetition_penalty": (_NUMBER, "Above 1, make tokens that the window already has less likely."),
    "no_repeat_ngram_size": (COUNT, "Never repeat a run of this many tokens in a window. 0 is off."),
    "max_new_tokens": (COUNT, "The most tokens for a window. Default: 224."),
    "check_every": (COUNT, "Steps between checks for the end of a search. Default: 1 on a CPU, 8 on a GPU."),
}


def _help(name: str, text: str) -> str:
    default = getattr(TranscribeOptions, name, None)
    if "Default:" in text or not isinstance(default, str | int | float):
        return text
    return f"{text} Default: {('on' if default else 'off') if isinstance(default, bool) else default}."


def _parameter(name: str, kind: type, option: Any) -> inspect.Parameter:
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_flags(keyword: str, flags: Flags, short: Mapping[str, str] | None = None) -> Callable[[Command], Command]:
    """Turn a command's parameter `keyword` into `flags`. It receives those that were given, parsed, as a dict."""

    def decorate(command: Command) -> Command:
        parameters = [p for p in _parameters(command).values() if p.name != keyword]
        for name, (kind, text) in flags.items():
            dashed = "--" + name.replace("_", "-")
            if text and kind is SWITCH:
                option = typer.Option(f"{dashed}/--no-{dashed[2:]}", help=_help(name, text), show_default=False)
                parameters.append(_parameter(name, bool, option))
            elif text:
                names = [dashed, *([short[name]] if short and name in short else [])]
                option = typer.Option(*names, help=_help(name, text), metavar=kind.metavar, show_default=False)
                parameters.append(_parameter(name, str, option))
            if "_" in name or not text:
                parameters.append(_parameter(f"{name}_", str, typer.Option(f"--{name}", hidden=True)))

        def run(**values: Any) -> None:
            given = {}
            for name, (kind, _) in flags.items():
                for value in (values.pop(name, None), values.pop(f"{name}_", None)):
                    if value is not None:
                        given[name] = value if isinstance(value, bool) else _parse(name, kind, value)
            command(**values, **{keyword: given})

        return _with_parameters(run, command, parameters)

    return decorate


def _parameters(command: Command) -> Mapping[str, inspect.Parameter]:
    # Commands name the engine's class without importing it, which would import torch.
    return inspect.signature(command, eval_str=True, locals={"WhisperEngine": Any}).parameters


def _with_parameters(run: Command, command: Command, parameters: list[inspect.Parameter]) -> Command:
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parse(name: str, kind: Kind, text: str) -> Any:
    try:
        return kind.parse(text)
    except OptionError:
        raise
    except (ValueError, KeyError):
        dashed = name.replace("_", "-")
        if kind is SWITCH:
            hint = f" --{dashed} takes nothing." if dashed != name else ""
            raise OptionError(f"--{name} takes True or False, not {text!r}.{hint}") from None
        raise OptionError(f"--{dashed} takes {kind.expected}, not {text!r}.") from None


def with_engine_flags(command: Command) -> Command:
    """Turn a command's keyword-only `load_engine`, `decoding` and (if it has one) `model` parameters into flags.

    `load_engine()` gives the engine, `decoding` is the keywords for `transcribe_many`, and `model` is the model's name.
    """
    own = _parameters(command)

    def run(*, placement: dict[str, Any], decoding: dict[str, Any], **values: Any) -> None:
        model, language = placement.pop("model", DEFAULT_MODEL), decoding.pop("language", None)
        if "temperature" in decoding or "temperature_increment_on_fallback" in decoding:
            step = decoding.pop("temperature_increment_on_fallback", 0.2)
            decoding["temperature"] = _temperatures(decoding.get("temperature", 0.0), step)
        TranscribeOptions(**decoding)  # A mistake is refused before a model is fetched.
        values |= {"model": model} if "model" in own else {}
        load_engine = functools.partial(_load_engine, model, **placement)
        with memory_advice("Lower --batch-size, or use a smaller --model."):
            command(**values, load_engine=load_engine, decoding={"language": language, **decoding})

    parameters = [parameter for name, parameter in own.items() if name not in ("load_engine", "decoding", "model")]
    bare = _with_parameters(run, command, parameters)
    return with_flags("decoding", _DECODING_FLAGS)(with_flags("placement", MODEL_FLAGS)(bare))


def _temperatures(first: float, step: float | None) -> list[float]:
    if not step or not 0 <= first <= 1:
        return [first]
    if not step >= 0.01:
        raise OptionError(f"--temperature-increment-on-fallback must be 0.01 or more, or none, not {step}.")
    return [round(first + index * step, 6) for index in range(int((1 - first) / step + 1e-6) + 1)]


def _load_engine(model: str, threads: int | None = None, fp16: bool = True, **placement: Any) -> WhisperEngine:
    from shardwright.engine.engine import WhisperEngine
    from shardwright.kernels.processor import use_threads

    use_threads(threads)
    if not fp16:
        placement.setdefault("dtype", "fp32")
    return WhisperEngine.from_pretrained(model, **placement)
