import shutil
from pathlib import Path

import pytest
import torch

from shardwright.cli.model_flags import MODEL, load_engine
from shardwright.speech.devices import settle
from shardwright.speech.options import RuntimeOptions
from shardwright.speech.whisper.model.assets import Assets

EXPORT = Path(__file__).parents[1] / "stored/v2/export-int4"
MODEL_FOLDER = Path(__file__).parents[1] / "stored/v1/model"


@pytest.fixture
def load(monkeypatch, capfd):
    """Gives the weights' format and type that flags' values lead to, and the lines that the user is told."""
    monkeypatch.setattr(Assets, "from_files", lambda _: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def load(model=MODEL_FOLDER, **texts):
        given = {name: MODEL.flags[name].kind.parse(text) for name, text in texts.items()}
        return load_engine({"model": str(model), **given}).model.runtime.options, capfd.readouterr().err.splitlines()

    return load


@pytest.mark.parametrize("flags", [{}, {"device": "cpu"}, {"compile": "False"}, {"quantize_scope": "decoder"}])
def test_a_cpu_gets_int8_and_one_line_says_so(load, flags):
    options, (line,) = load(**flags)
    assert options.quantize == "int8"
    assert "int8" in line
    assert "--quantize none" in line


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"dtype": "bf16"}, {"dtype": "bf16", "quantize": None}),
        ({"fp16": "False"}, {"dtype": "fp32", "quantize": None}),
        ({"fp16": "True"}, {"quantize": None}),
        ({"quantize": "None"}, {"quantize": None}),
        ({"quantize": "int4", "group_size": "16"}, {"quantize": "int4"}),
        ({"quantize": "int8"}, {"quantize": "int8"}),
    ],
)
def test_a_flag_about_precision_is_taken_as_it_is(load, flags, expected):
    options, lines = load(**flags)
    assert {name: getattr(options, name) for name in expected} == expected
    assert lines == []


def test_a_gpu_keeps_the_models_weights_unless_the_cpu_is_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert settle(RuntimeOptions(quantize="auto")).quantize is None
    assert settle(RuntimeOptions(quantize="auto", device="cpu")).quantize == "int8"


def test_an_export_keeps_its_weights(load, tmp_path):
    shutil.copytree(EXPORT, tmp_path / "small")
    for options, lines in (load(EXPORT), load(tmp_path, subfolder="small")):
        assert options.quantize == "int4"
        assert lines == []
    assert "no effect on an export" in load(EXPORT, quantize="none")[1][0]
