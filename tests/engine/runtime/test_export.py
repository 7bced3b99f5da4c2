import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardwright.engine.runtime import Runtime, RuntimeOptions, export, manifest
from shardwright.engine.runtime.export import write_export
from shardwright.errors import DataError, OptionError, StorageError
from shardwright.kernels.processor import instruction_set
from tests.engine.runtime.models import PROMPTS, random_features, relative_error, runtime_of, search_error

needs_avx2 = pytest.mark.skipif(instruction_set() is None, reason="the compiled kernels need AVX2")


@pytest.fixture(scope="module")
def original(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "a new" / "folder"
    write_export(runtime_of(model), folder, batch_size=2, max_length=16)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def load(folder, **options):
    return Runtime.load(folder, RuntimeOptions(device="cpu", **options))


def is_compiled(runtime):
    return runtime.decoder.kernels.tiled


def change_manifest(folder, change):
    content = json.loads((folder / manifest.MANIFEST).read_text())
    change(content)
    (folder / manifest.MANIFEST).write_text(json.dumps(content))


@needs_avx2
def test_an_export_runs_its_own_compiled_code_at_any_batch_size(model, folder, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    runtime = load(folder)
    assert is_compiled(runtime) and runtime.batch_size == 2
    assert search_error(runtime, model, 2) < 1e-5
    with pytest.raises(DataError, match=r"17 tokens is too long.*at most 16"):
        runtime.start(runtime.encode(random_features(model, 1))).prefill([[1] * 17])


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"quantize": "int4", "quantize_scope": "all"}], ids=str)
def test_quantised_weights_stay_packed_and_load_unchanged(model, original, tmp_path, options):
    source = runtime_of(model, compile=True, **options)
    write_export(source, tmp_path)
    share = (tmp_path / manifest.WEIGHTS).stat().st_size / (original / manifest.WEIGHTS).stat().st_size
    assert share < {"int8": 0.36, "int4": 0.29}[options["quantize"]]
    logits = [r.start(r.encode(random_features(model))).prefill(PROMPTS)[0] for r in (source, load(tmp_path))]
    assert torch.equal(*logits)


PORTABLE = """
import sys
sys.modules.update(shardwright=None, transformers=None)
import torch
from safetensors.torch import load_file

weights, features = load_file("weights.safetensors"), load_file("features.safetensors")["features"]
encoder, step = (torch.export.load(name).module() for name in ("encoder.pt2", "step.pt2"))
_, cross = encoder(weights, features)
cache = cross.new_zeros(*cross.shape[:4], 16, cross.shape[5])
for position, token in enumerate([5, 9, 200]):
    logits = step(weights, torch.tensor([token] * 2), torch.tensor([position] * 2), cache, cross)
print(logits.tolist())
"""


def test_the_portable_programs_need_only_torch(model, folder):
    features = random_features(model, 2)
    save_file({"features": features}, folder / "features.safetensors")
    logits = json.loads(subprocess.check_output([sys.executable, "-c", PORTABLE], cwd=folder))
    expected = model(input_features=features, decoder_input_ids=torch.tensor([[5, 9, 200]] * 2)).logits[:, -1]
    assert relative_error(torch.tensor(logits), expected) < 1e-5
    assert os.fsencode(os.path.dirname(export.__file__)) not in (folder / "step.pt2").read_bytes()


@needs_avx2
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"instruction_set": "avx1024"}, "it needs .* with avx1024"),
        ({"system": "other-arm64"}, "it needs other-arm64"),
        ({"source": "0"}, "another release"),
        ({"sha256": "0"}, "missing or damaged"),
    ],
)
def test_compiled_code_that_does_not_suit_is_named_and_the_weights_run(model, folder, caplog, change, reason):
    change_manifest(folder, lambda content: content["compiled"].update(change))
    runtime = load(folder)
    assert not is_compiled(runtime) and search_error(runtime, model, steps=2) < 1e-5
    assert re.search(f"from its weights.*{reason}", caplog.text)
    assert is_compiled(load(folder, compile=True))


@needs_avx2
@pytest.mark.parametrize("given", ["name", "cached folder", "downloaded folder"])
def test_compiled_code_from_a_hub_runs_only_when_trusted(folder, tmp_path, monkeypatch, caplog, given):
    if given == "name":
        monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: str(folder))
        source = "someone/export"
    elif given == "cached folder":
        source = shutil.copytree(folder, tmp_path / "models--someone--export" / "snapshots" / "0")
    else:
        source = folder
        (folder / ".cache" / "huggingface" / "download").mkdir(parents=True)
    assert not is_compiled(load(source))
    assert "trust_compiled" in caplog.text
    assert load(source, compile=True).decoder.kernels.path.name != manifest.LIBRARY
    assert load(source, trust_compiled=True).decoder.kernels.path.name == manifest.LIBRARY


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content.update(version=2), "version 2.*Upgrade"),
        (lambda content: content.pop("shape"), "damaged.*shape"),
        (lambda content: content.update(batch_size=0), "damaged.*batch_size"),
        (lambda content: content.update(dtype=None), "damaged.*dtype"),
        (lambda content: content.update(quantize="int8"), "decoder.tokens.data must be torch.int8"),
        (lambda content: content["shape"].update(vocab_size=5000), r"must be torch.float32 \[5000, 96\]"),
    ],
)
def test_a_manifest_that_is_newer_damaged_or_untrue_is_refused(folder, change, message):
    change_manifest(folder, change)
    with pytest.raises(StorageError, match=message):
        load(folder)


def test_damaged_weights_are_refused(folder):
    path = folder / manifest.WEIGHTS
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["decoder.norm.bias"][3] = torch.nan
    save_file(tensors, path)
    with pytest.raises(StorageError, match=r"decoder.norm.bias .* not finite"):
        load(folder)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(StorageError, match="Cannot read the weights"):
        load(folder)


def test_conflicts_and_a_taken_folder_are_refused(model, folder, tmp_path):
    with pytest.raises(OptionError, match=r"quantize='int8' conflicts with the export.*quantize=None"):
        load(folder, quantize="int8")
    runtime = runtime_of(model)
    with pytest.raises(StorageError, match="not an empty folder"):
        write_export(runtime, folder)
    with pytest.raises(OptionError, match="at most the model's 24"):
        write_export(runtime, tmp_path / "new", max_length=25)


def test_an_export_that_fails_its_check_leaves_nothing(model, tmp_path, monkeypatch):
    def save_wrongly(tensors, path):
        save_file({**tensors, "decoder.1.cross_out.data": tensors["decoder.0.cross_out.data"].clone()}, path)

    monkeypatch.setattr(export, "save_file", save_wrongly)
    with pytest.raises(StorageError, match="failed its check"):
        write_export(runtime_of(model, quantize="int8"), tmp_path / "new")
    assert not list(tmp_path.iterdir())
