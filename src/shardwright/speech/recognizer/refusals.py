"""An option that a network cannot honour is refused by name, and never ignored."""

from __future__ import annotations

from collections.abc import Mapping

from shardwright.common.options import declared
from shardwright.errors import OptionError
from shardwright.speech.devices import settle
from shardwright.speech.options import RuntimeOptions, SearchFields, TranscribeOptions
from shardwright.speech.recognizer.protocol import Network

# The options that are a model's to honour, each with the values that ask for what a recogniser does anyway. Its default
# is always one. The engine honours all other options for every model.
_OF_THE_MODEL: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(declared(SearchFields), ()),
    "multilingual": (),
    "task": ("transcribe",),
    "initial_prompt": ("",),
    "carry_initial_prompt": (),
    "hotwords": ("",),
    "prefix": ("",),
    "diarize": (),
    "word_timestamps": (),
    "timestamps": (False,),
    "mode": ("chunked",),
    "condition_on_previous_text": (False,),
    "temperature": (0, (0,)),
    "compression_ratio_threshold": (None,),
    "logprob_threshold": (None,),
    "no_speech_threshold": (None,),
    "max_initial_timestamp": (None,),
    "suppress_tokens": ((),),
    "suppress_blank": (False,),
}
_OF_TIMED = frozenset({"diarize", "word_timestamps", "timestamps"})
_OF_WHISPER: Mapping[str, tuple[object, ...]] = {
    "encoder_device": (),
    "quantize": ("auto", "int8"),
    "quantize_scope": ("all",),
    "merge_padding": (False,),
    "cuda_graphs": (False,),
    "attention_slice": (),
    "vocabulary_slice": (),
}


def check_transcribe_options(options: TranscribeOptions, network: Network) -> None:
    """Refuse what `network` cannot do, and the values that it rejects itself."""
    honoured = network.honours | (_OF_TIMED if network.timed else frozenset())
    if asked := _asked(options, {name: values for name, values in _OF_THE_MODEL.items() if name not in honoured}):
        taken = ", ".join(sorted(honoured - {"diarize", "timestamps"})) or "none"
        raise OptionError(
            f"{asked} cannot be honoured by {network.name}. Of the options that depend on the model, it takes {taken}."
        )
    network.check(options)


def check_runtime_options(options: RuntimeOptions, name: str) -> None:
    """Refuse the ways to hold and run a model that only Whisper has."""
    if asked := _asked(options, _OF_WHISPER):
        raise OptionError(f"{asked} cannot be honoured by {name}, but only by a Whisper.")
    if (ranks := settle(options).tp) != 1:
        raise OptionError(f"tp={ranks} cannot be honoured by {name}, but only by a Whisper. Use tp=1.")


def _asked(options: TranscribeOptions | RuntimeOptions, harmless: Mapping[str, tuple[object, ...]]) -> str:
    """Those of the options in `harmless` that have neither their default nor one of those values."""
    kind: type = type(options)
    return " and ".join(
        f"{name}={getattr(options, name)!r:.40}"
        for name, declaration in declared(kind).items()
        if name in harmless and getattr(options, name) not in (declaration.default, *harmless[name])
    )
