import shutil
from pathlib import Path

import pytest
import torch

from shardwright import WhisperEngine
from shardwright.cli.model_flags import MODEL, load_engine

EXPORT = Path(__file__).parents[1] / "stored/v2/export-int4"


@pytest.fixture
def load(monkeypatch, capfd, tmp_path):
    """Gives the keywords that flags' values reach `from_pretrained` as, and the lines that the user is told."""
    monkeypatch.setattr(WhisperEngine, "from_pretrained", lambda _, **keywords: keywords)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def load(model=tmp_path, **texts):
        given = {name: MODEL.flags[name].kind.parse(text) for name, text in texts.items()}
        return load_engine({"model": str(model), **given}), capfd.readouterr().err.splitlines()

    return load


@pytest.mark.parametrize("flags", [{}, {"device": "cpu"}, {"compile": "False"}, {"quantize_scope": "decoder"}])
def test_a_cpu_gets_int8_and_one_line_says_so(load, flags):
    keywords, (line,) = load(**flags)
    assert keywords.keys() == {"quantize", *flags}
    assert keywords["quantize"] == "int8"
    assert "int8" in line
    assert "--quantize none" in line


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ({"dtype": "bf16"}, {"dtype": "bf16"}),
        ({"fp16": "False"}, {"dtype": "fp32"}),
        ({"fp16": "True"}, {}),
        ({"quantize": "None"}, {"quantize": None}),
        ({"quantize": "int4"}, {"quantize": "int4"}),
        ({"quantize": "int8"}, {"quantize": "int8"}),
    ],
)
def test_a_flag_about_precision_is_taken_as_it_is(load, flags, keywords):
    assert load(**flags) == (keywords, [])


def test_a_gpu_keeps_the_models_weights_unless_the_cpu_is_asked_for(load, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert load() == ({}, [])
    assert load(device="cpu")[0] == {"device": "cpu", "quantize": "int8"}


def test_an_export_keeps_its_weights(load, tmp_path):
    shutil.copytree(EXPORT, tmp_path / "small")
    assert load(EXPORT) == ({}, [])
    assert load(subfolder="small") == ({"subfolder": "small"}, [])
    assert "no effect on an export" in load(EXPORT, quantize="none")[1][0]
