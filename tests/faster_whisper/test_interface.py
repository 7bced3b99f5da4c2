"""Names, signatures and fields, against the installed faster-whisper."""

import dataclasses
import importlib
import inspect
import operator
import re
from pathlib import Path

import faster_whisper as theirs
import pytest

import shardwright.faster_whisper as ours

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/speech/faster-whisper.md").read_text(encoding="utf-8")


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, list(p.default) if isinstance(p.default, tuple) else p.default) for p in found]


@pytest.mark.parametrize(
    "name",
    [
        *("WhisperModel", "WhisperModel.transcribe", "WhisperModel.detect_language"),
        *("BatchedInferencePipeline", "BatchedInferencePipeline.transcribe"),
        *("decode_audio", "available_models", "download_model", "format_timestamp", "utils.get_logger"),
        *("tokenizer.Tokenizer", "feature_extractor.FeatureExtractor", "audio.pad_or_trim"),
        *("vad.VadOptions", "vad.get_speech_timestamps", "vad.collect_chunks"),
        *("transcribe.Segment", "transcribe.Word", "transcribe.TranscriptionInfo", "transcribe.TranscriptionOptions"),
    ],
)
def test_arguments_and_fields_have_their_names_order_and_defaults(name):
    get = operator.attrgetter(name)
    assert parameters(get(ours)) == parameters(get(theirs))
    assert dataclasses.is_dataclass(get(ours)) == dataclasses.is_dataclass(get(theirs))


def test_the_package_exports_their_names_and_models():
    assert sorted(ours.__all__) == sorted(theirs.__all__)
    assert ours.available_models() == theirs.available_models()


def test_every_name_on_the_page_is_in_both():
    rows = re.findall(r"^\| `(faster_whisper[.\w]*)` \| (.*) \|$", PAGE, re.MULTILINE)
    assert len(rows) == 8
    for module, names in rows:
        for package in (module, f"shardwright.{module}"):
            assert set(re.findall(r"`(\w+)`", names)) <= set(dir(importlib.import_module(package)))


@pytest.mark.parametrize("seconds", [0, 0.0004, 59.9996, 61.25, 3599.9999, 3600, 400000.5])
def test_times_are_formatted_as_theirs(seconds):
    for arguments in ((), (True, ",")):
        assert ours.format_timestamp(seconds, *arguments) == theirs.format_timestamp(seconds, *arguments)


@pytest.mark.parametrize(
    ("example", "output"), re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", PAGE, re.DOTALL), ids=lambda _: ""
)
def test_the_pages_examples_print_what_it_shows(example, output, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(example, {})
    assert capsys.readouterr().out == output
