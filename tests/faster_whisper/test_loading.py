import pytest
import torch
from faster_whisper.utils import _MODELS as THEIR_MODELS

from shardwright.errors import ModelError, OptionError
from shardwright.faster_whisper import WhisperModel, download_model
from shardwright.faster_whisper.devices import runtime_options
from shardwright.speech.devices import settle
from tests.speech.whisper.model.mock_hub import MockHub


@pytest.fixture
def fetches(monkeypatch, tmp_path):
    """The name and keywords of each download, which gives an empty checkpoint."""
    calls = []
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **k: calls.append((name, k)) or tmp_path)
    return calls


def test_each_short_name_and_its_conversion_fetch_one_original(fetches):
    originals = {}
    for short, conversion in THEIR_MODELS.items():
        download_model(short)
        download_model(conversion)
        (originals[short], _), (other, _) = fetches[-2:]
        assert other == originals[short]
    assert originals["small.en"] == "openai/whisper-small.en"
    assert (originals["large-v1"], originals["large"]) == ("openai/whisper-large", "openai/whisper-large-v3")
    assert originals["turbo"] == "openai/whisper-large-v3-turbo"
    assert originals["distil-large-v3"] == "distil-whisper/distil-large-v3"


def test_the_cache_token_and_revision_reach_the_hub(fetches):
    with pytest.raises(ModelError, match="need a Whisper"):
        WhisperModel("me/tuned", download_root="here", local_files_only=True, revision="v2", use_auth_token="t")
    expected = {"cache_dir": "here", "local_files_only": True, "revision": "v2", "token": "t"}
    assert fetches[0][0] == "me/tuned"
    assert expected.items() <= fetches[0][1].items()


@pytest.mark.usefixtures("model")
def test_local_files_only_looks_in_download_root_alone(tmp_path):
    with pytest.raises(ModelError, match="openai/whisper-tiny"):
        WhisperModel("tiny", download_root=str(tmp_path), local_files_only=True)
    assert WhisperModel(download_model("tiny", local_files_only=True)).model.is_multilingual


def test_a_ctranslate2_folder_is_told_which_model_to_name(tmp_path):
    for name in ("model.bin", "config.json"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(ModelError, match=r"CTranslate2.*the one that yours was converted from"):
        WhisperModel(tmp_path)


def test_a_ctranslate2_repository_is_refused_before_its_weights_are_fetched(tmp_path, monkeypatch):
    hub = MockHub(tmp_path, monkeypatch)
    (folder := hub.repository("them/whisper-small-ct2")).mkdir(parents=True)
    for name in ("model.bin", "config.json", "vocabulary.json"):
        (folder / name).write_text("{}")
    with pytest.raises(ModelError, match=r"them/whisper-small-ct2 has no model\.safetensors.*CTranslate2"):
        WhisperModel("them/whisper-small-ct2")
    assert "model.bin" not in hub.fetched


@pytest.mark.parametrize(
    "keywords",
    [
        {"device": "mps"},
        {"compute_type": "int4"},
        {"compute_type": "float16", "device": "cpu"},
        {"device_index": [0, 1], "device": "cuda"},
        {"files": {"model.bin": b""}},
        {"tensor_parallel": True},
        {"revision": "0a1b"},
        {"num_workers": 0},
        {"inter_threads": 2},
    ],
)
def test_what_cannot_be_honoured_is_named_before_any_download(keywords, fetches):
    with pytest.raises(OptionError, match=next(iter(keywords))):
        WhisperModel("tiny", **keywords)
    assert not fetches


@pytest.mark.parametrize(
    ("compute_type", "expected"),
    [("default", (None, None)), ("auto", (None, "int8")), ("int8_float32", ("fp32", "int8"))],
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
