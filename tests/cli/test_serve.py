"""How the command starts. tests/server has what it then does."""

import socket
import sys

import pytest

from shardwright.speech.server import process
from shardwright.speech.server.decoding import Defaults


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("SHARDWRIGHT_API_KEY", raising=False)


def test_by_default_a_cpu_serves_base_on_loopback(command, calls, monkeypatch):
    addresses = []
    monkeypatch.setattr(process, "serve", lambda engine, name, listener, *_: addresses.append(listener.getsockname()))
    assert command("serve", "--port=0")[0] == 0
    assert (calls["model"], calls["placement"]) == ("openai/whisper-base", {})
    assert addresses[0][0] == "127.0.0.1"


def test_the_flags_of_transcribe_become_the_defaults(command, calls, monkeypatch):
    served = []
    monkeypatch.setattr(process, "serve", lambda *arguments: served.extend(arguments))
    origins = ["--allow-origin=http://a.example,http://b.example", "--allow-origin=http://c.example"]
    assert command("serve", "--port=0", "--language=German", "--beam-size=3", "--broadcast", *origins)[0] == 0
    assert served[-1] == Defaults(language="de", options={"beam_size": 3}, cues={"broadcast": True})
    assert served[3].origins == ("http://a.example", "http://b.example", "http://c.example")


@pytest.mark.parametrize(
    ("flags", "environment", "cause"),
    [
        (["--host=0.0.0.0"], {}, "--allow-no-key"),
        (["--host="], {}, "--allow-no-key"),
        ([], {"SHARDWRIGHT_API_KEY": ""}, "SHARDWRIGHT_API_KEY must be"),
        (["--tp=2"], {}, "one process"),
        ([], {"WORLD_SIZE": "2"}, "torchrun"),
        (["--port=70000"], {}, "65535"),
        (["--max-requests=0"], {}, "at least 1"),
        (["--allow-origin=*"], {}, "no wildcard"),
        (["--patience=2"], {}, "beam search"),
        (["--max-line-width=0"], {}, "at least 1"),
    ],
)
def test_it_refuses_before_it_listens_or_loads(command, calls, monkeypatch, flags, environment, cause):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("It listened."))
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    status, _, errors = command("serve", *flags)
    assert (status, calls) == (1, {})
    assert cause in errors


def test_a_port_in_use_is_reported_before_a_model_is_loaded(command, calls):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, errors = command("serve", "--port", taken.getsockname()[1])
    assert (status, calls) == (1, {})
    assert "already in use" in errors


def test_missing_libraries_are_named(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_multipart", None)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert command("serve")[2].endswith("pip install uvicorn python-multipart\n")
