"""`shardwright serve`."""

from __future__ import annotations

import dataclasses
import importlib.util
import os

from shardwright.cli.flags import COMMON, ON, TEXT, WHOLE, Flag, FlagGroup, Given, with_flags
from shardwright.cli.model_flags import LIVE_CPU_MODEL, MODEL, engine_memory_advice, live_model_name, load_engine
from shardwright.cli.terminal import say
from shardwright.errors import OptionError
from shardwright.speech.server.access import KEY_VARIABLE, Access
from shardwright.speech.server.limits import Limits
from shardwright.store.names import DEFAULT_MODEL, full_model_name

_HOST = "127.0.0.1"
_PORT = 8000
_LIBRARIES = ("fastapi", "uvicorn", "python-multipart", "websockets")

_ADDRESS = FlagGroup(
    COMMON,
    Flag("host", TEXT, f"The address to listen on. Any but loopback needs a key in {KEY_VARIABLE}. Default: {_HOST}."),
    Flag("port", WHOLE, f"The port to listen on, or 0 for any free one. Default: {_PORT}."),
    Flag("allow_no_key", ON, "Serve whoever can reach --host, with no key."),
)
_LIMITS = FlagGroup(
    "Limits",
    Flag("max_upload_mb", WHOLE, "The largest upload."),
    Flag("max_audio_seconds", WHOLE, "The longest uploaded recording."),
    Flag("max_requests", WHOLE, "Requests that are uploading, waiting or running."),
    Flag("max_streams", WHOLE, "Live streams at a time."),
    Flag("idle_seconds", WHOLE, "How long an upload or a live stream may send nothing."),
    defaults=Limits,
)
_HELP = {
    "model": f"A hub name, short name, folder or export. Default: {LIVE_CPU_MODEL} on a CPU, else {DEFAULT_MODEL}.",
    "tp": "",
}
_MODEL = FlagGroup(
    MODEL.title, *(dataclasses.replace(flag, help=_HELP.get(name, flag.help)) for name, flag in MODEL.flags.items())
)


@with_flags(address=_ADDRESS, model=_MODEL, limits=_LIMITS)
def serve(*, address: Given, model: Given, limits: Given) -> None:
    """Serve one Whisper model over OpenAI's audio API, and live audio over a WebSocket."""
    if missing := [name for name in _LIBRARIES if not importlib.util.find_spec(name.replace("-", "_"))]:
        raise OptionError(f"serve needs libraries that are not installed: pip install {' '.join(missing)}")
    if (model.get("tp") or 1) > 1 or os.environ.get("WORLD_SIZE", "1") != "1":
        raise OptionError("serve runs in one process. Start it without torchrun and --tp, once for each device.")
    checked = Limits(**limits)
    access = Access.from_environment(address.get("allow_no_key", False))

    from shardwright.speech.server import process

    # Before the model loads, so that a port in use is reported at once.
    with process.listen(address.get("host", _HOST), address.get("port", _PORT), access) as listener:
        name = live_model_name(model)
        with engine_memory_advice():
            engine = load_engine(model | {"model": name})
            process.serve(engine, str(full_model_name(name)), listener, access, checked, say)
