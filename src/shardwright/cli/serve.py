"""`shardwright serve`."""

from __future__ import annotations

import importlib.util
import os
from dataclasses import replace

from shardwright.cli.decoding_flags import RECORDING, SEARCH, SPEAKERS, decoding_options
from shardwright.cli.flags import COMMON, ON, TEXT, WHOLE, Flag, FlagGroup, Given, Kind, flags_of, with_flags
from shardwright.cli.model_flags import LIVE_CPU_MODEL, MODEL, engine_memory_advice, live_model_name, load_engine
from shardwright.cli.terminal import say
from shardwright.errors import OptionError
from shardwright.speech.options import TranscribeOptions
from shardwright.speech.server.access import KEY_VARIABLE, Access
from shardwright.speech.server.limits import Limits
from shardwright.speech.transcript.cue_limits import CueLimits
from shardwright.store.names import DEFAULT_MODEL, full_model_name

_HOST = "127.0.0.1"
_PORT = 8000
_LIBRARIES = ("fastapi", "uvicorn", "python-multipart", "websockets")
_ORIGINS = Kind("URL", "an origin", lambda text: text.split(","), repeatable=True)

_ADDRESS = FlagGroup(
    COMMON,
    Flag("host", TEXT, f"The address to listen on. Any but loopback needs a key in {KEY_VARIABLE}. Default: {_HOST}."),
    Flag("port", WHOLE, f"The port to listen on, or 0 for any free one. Default: {_PORT}."),
    Flag("allow_no_key", ON, "Serve whoever can reach --host, with no key."),
    Flag("allow_origin", _ORIGINS, "Let web pages from this origin call, such as http://localhost:3000. Repeatable."),
)
_RECORDING = FlagGroup(
    "Defaults for requests: recordings and their text",
    *(flag for name, flag in RECORDING.flags.items() if name != "sample_rate"),
)
_SEARCH = FlagGroup("Defaults for requests: search", *SEARCH.flags.values())
_CUES = FlagGroup("Defaults for requests: subtitles", *flags_of(CueLimits, takes_none=True).values())
_LIMITS = FlagGroup("Limits", *flags_of(Limits).values())
_MODEL_HELP = f"A hub name, short name, folder or export. Default: {LIVE_CPU_MODEL} on a CPU, else {DEFAULT_MODEL}."
_MODEL = FlagGroup(
    MODEL.title,
    *MODEL.flags.values(),
    Flag("model", TEXT, _MODEL_HELP),
    SPEAKERS.flags["speaker_model"],
    replace(MODEL.flags["tp"], help=""),
    common=MODEL.common,
)


@with_flags(address=_ADDRESS, model=_MODEL, limits=_LIMITS, recording=_RECORDING, search=_SEARCH, cues=_CUES)
def serve(*, address: Given, model: Given, limits: Given, recording: Given, search: Given, cues: Given) -> None:
    """Serve one speech model over OpenAI's audio and realtime APIs."""
    if missing := [name for name in _LIBRARIES if not importlib.util.find_spec(name.replace("-", "_"))]:
        raise OptionError(f"serve needs libraries that are not installed: pip install {' '.join(missing)}")
    if (model.get("tp") or 1) > 1 or os.environ.get("WORLD_SIZE", "1") != "1":
        raise OptionError("serve runs in one process. Start it without torchrun and --tp, once for each device.")
    checked = Limits(**limits)
    origins = [origin for given in address.get("allow_origin", ()) for origin in given]
    access = Access.from_environment(address.get("allow_no_key", False), origins)
    options = decoding_options(recording | search)
    CueLimits(**cues)

    from shardwright.speech.engine.diarizing import new_diarizer
    from shardwright.speech.server import process
    from shardwright.speech.server.decoding import Defaults

    defaults = Defaults(language=options.pop("language"), options=options, cues=cues)
    # Before the model loads, so that a port in use is reported at once.
    with process.listen(address.get("host", _HOST), address.get("port", _PORT), access) as listener:
        if speaker_model := model.pop("speaker_model", None):  # A mistake in it is not left for a client to find.
            new_diarizer(TranscribeOptions(diarize=True, speaker_model=speaker_model))
        name = live_model_name(model)
        with engine_memory_advice():
            engine = load_engine(model | {"model": name})
            process.serve(engine, str(full_model_name(name)), listener, access, checked, say, speaker_model, defaults)
