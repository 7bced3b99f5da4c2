import csv
import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer that a test makes.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """All but the GPU tests are for the CPU, and many start more ranks than a machine has GPUs."""
    if "gpu" not in config.option.markexpr.replace("not gpu", ""):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    import torch

    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device, and -m gpu"))


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk all that was imported.
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def no_fallback_on_a_gpu(request):
    """Torch's operators would pass in place of a graph or a kernel that could not be made."""
    yield
    if request.node.get_closest_marker("gpu"):
        from shardwright.speech.whisper.model.graphs import CudaGraphs

        assert not CudaGraphs._warned, "a CUDA graph could not be captured"


@pytest.fixture(scope="module", autouse=True)
def threads(request):
    """The kernels split their work among threads, so their tests get at least two."""
    import torch

    before, tests = torch.get_num_threads(), Path(__file__).parent
    if any(
        request.path.is_relative_to(tests / folder)
        for folder in ("speech/kernels", "speech/whisper/model", "parallel/layers")
    ):
        torch.set_num_threads(max(before, 2))
    yield
    if torch.get_num_threads() != before:
        torch.set_num_threads(before)


@pytest.fixture(scope="session")
def example_speech():
    """The project's own synthetic clips: an audiofolder with `metadata.csv` (file_name, text)."""
    return Path(__file__).parent.parent / "examples" / "speech"


@pytest.fixture(scope="session")
def small_whisper(tmp_path_factory):
    from tests.tuning.small import save_small_whisper

    return save_small_whisper(tmp_path_factory.mktemp("small_whisper"))


@pytest.fixture(scope="session")
def spoken(example_speech):
    """The project's own clips, as (samples, text)."""
    from shardwright.speech.audio import load_audio

    with open(example_speech / "metadata.csv", encoding="utf-8") as file:
        return [(load_audio(example_speech / row["file_name"]), row["text"]) for row in csv.DictReader(file)]


@pytest.fixture(scope="session")
def english_speech(example_speech):
    """An audiofolder of short English clips: LibriSpeech under SHARDWRIGHT_SPEECH, else the project's own."""
    root = os.environ.get("SHARDWRIGHT_SPEECH")
    return Path(root) / "librispeech" if root else example_speech


@pytest.fixture(scope="session")
def real_speech():
    """The folder of real recordings, for the tests that nothing else can serve."""
    if not os.environ.get("SHARDWRIGHT_SPEECH"):
        pytest.skip("needs the real recordings that SHARDWRIGHT_SPEECH names")
    return Path(os.environ["SHARDWRIGHT_SPEECH"])


@pytest.fixture
def working_pipeline(monkeypatch):
    """In transformers 5.0.0 the speech pipeline fails on any short clip, as it wants a key that nothing gives it."""
    import transformers

    if transformers.__version__ == "5.0.0":
        extract = transformers.WhisperFeatureExtractor.__call__

        def with_frames(self, *args, return_token_timestamps=False, **keywords):
            features = extract(self, *args, **keywords)
            if return_token_timestamps:
                features["num_frames"] = features["attention_mask"].sum(1)
            return features

        monkeypatch.setattr(transformers.WhisperFeatureExtractor, "__call__", with_frames)
