import io
import json
import shutil

import numpy as np
import pytest
import torch
from faster_whisper.tokenizer import Tokenizer as TheirTokenizer
from faster_whisper.utils import _MODELS as THEIR_MODELS

from shardwright.errors import ModelError, OptionError
from shardwright.faster_whisper import WhisperModel, download_model
from shardwright.faster_whisper.devices import runtime_options
from shardwright.speech.devices import settle
from tests.speech.whisper.model.mock_hub import MockHub

CONVERSION = ["config.json", "model.bin", "vocabulary.txt"]


def publish(folder, names):
    folder.mkdir(parents=True)
    for name in names:
        (folder / name).write_text('{"model_type": "whisper"}')


@pytest.fixture
def fetches(monkeypatch, tmp_path):
    """The name and keywords of each download, which gives an empty checkpoint."""
    calls = []
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **k: calls.append((name, k)) or tmp_path)
    return calls


def test_each_short_name_fetches_what_faster_whisper_does(fetches):
    for short, conversion in THEIR_MODELS.items():
        download_model(short)
        assert fetches[-1][0] == conversion


@pytest.mark.parametrize(
    ("name", "original"),
    [
        ("small.en", "openai/whisper-small.en"),
        ("large-v1", "openai/whisper-large"),
        ("large", "openai/whisper-large-v3"),
        ("turbo", "openai/whisper-large-v3-turbo"),
        ("distil-large-v3.5", "distil-whisper/distil-large-v3.5"),
        ("systran/faster-whisper-base", "openai/whisper-base"),
    ],
)
def test_the_original_serves_if_it_alone_can_be_fetched_or_is_here(name, original, tmp_path, monkeypatch):
    hub = MockHub(tmp_path, monkeypatch)
    files = ["config.json", "model.safetensors", "tokenizer.json", "generation_config.json", "processor_config.json"]
    publish(hub.repository(original), files)
    folder = download_model(name)
    assert folder.endswith(f"{original}/main")
    publish(hub.repository(THEIR_MODELS.get(name, name)), CONVERSION)
    hub.calls = 0
    assert download_model(name) == folder
    assert hub.calls == 0


def test_what_faster_whisper_has_cached_is_used_as_it_is(converted, clip, tmp_path, monkeypatch):
    repository = tmp_path / "models--Systran--faster-whisper-tiny"
    shutil.copytree(converted, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    model = WhisperModel("tiny", device="cpu", download_root=str(tmp_path))
    assert model.model.compute_type.startswith("int8")
    (segment,), info = model.transcribe(clip, initial_prompt="Hello.", beam_size=1)
    assert "late again" in segment.text
    assert info.language == "en"


def test_files_in_memory_make_a_model_and_signs_stay_banned_in_a_tuned_one(converted, model):
    files = {path.name: path.read_bytes() for path in converted.iterdir()}
    files["config.json"] = io.BytesIO(json.dumps(json.loads(files["config.json"]) | {"suppress_ids": []}).encode())
    tuned = WhisperModel("any name", device="cpu", files=files, cpu_threads=np.int64(0))
    assert tuned._non_speech == TheirTokenizer(model.hf_tokenizer, False).non_speech_tokens


def test_the_cache_token_and_revision_reach_the_hub(fetches):
    with pytest.raises(ModelError, match="need a Whisper"):
        WhisperModel("me/tuned", download_root="here", local_files_only=True, revision="v2", use_auth_token="t")
    expected = {"cache_dir": "here", "local_files_only": True, "revision": "v2", "token": "t"}
    assert fetches[0][0] == "me/tuned"
    assert expected.items() <= fetches[0][1].items()


@pytest.mark.usefixtures("model")
def test_local_files_only_looks_in_download_root_alone(tmp_path):
    with pytest.raises(OSError, match="faster-whisper-tiny"):  # Programs catch this, and then allow a download.
        WhisperModel("tiny", download_root=str(tmp_path), local_files_only=True)
    assert WhisperModel(download_model("tiny", local_files_only=True)).model.is_multilingual


@pytest.mark.parametrize(
    "keywords",
    [
        {"device": "mps"},
        {"compute_type": "int4"},
        {"compute_type": "float16", "device": "cpu"},
        {"tensor_parallel": True},
        {"num_workers": -1},
        {"inter_threads": 2},
    ],
)
def test_what_cannot_be_honoured_is_named_before_any_download(keywords, fetches):
    with pytest.raises(OptionError, match=next(iter(keywords))):
        WhisperModel("tiny", **keywords)
    assert not fetches


@pytest.mark.parametrize(
    ("compute_type", "expected"),
    [("default", (None, None)), ("auto", (None, "int8")), ({"cpu": "int8_float32"}, ("fp32", "int8"))],
)
def test_a_compute_type_sets_dtype_and_quantisation(compute_type, expected):
    options = runtime_options("cpu", 0, compute_type)
    assert (options.dtype, options.quantize) == expected


def test_cpu_threads_and_workers_are_set(monkeypatch):
    asked = []
    monkeypatch.setattr(torch, "set_num_threads", asked.append)
    model = WhisperModel("tiny", cpu_threads=3, num_workers=12, flash_attention=True)
    assert asked == [3]
    assert model._engine.batch_size == 12


@pytest.mark.parametrize("compute_type", ["int8", "int8_float16"])
def test_int8_on_a_gpu_is_fp16(monkeypatch, compute_type):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    options = settle(runtime_options("cuda", 0, compute_type))
    assert (options.dtype, options.quantize) == ("fp16", None)
