import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardwright import WhisperEngine
from shardwright.errors import OptionError, StorageError
from shardwright.speech.whisper.model import Runtime, RuntimeOptions, export, export_reader
from shardwright.speech.whisper.model.export import write_export
from tests.marks import slow
from tests.speech.whisper.model.models import random_features, relative_error, runtime_of, search_error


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


def change_manifest(folder, change):
    content = json.loads((folder / export_reader.MANIFEST).read_text())
    change(content)
    (folder / export_reader.MANIFEST).write_text(json.dumps(content))


def without_checksums(folder):
    """As version 1 was, where only the checks of each tensor stand between damage and the kernels."""
    change_manifest(folder, lambda content: content.update(version=1, checksums=None))


def test_an_export_holds_no_code_and_runs_at_any_batch_size(model, folder):
    runtime = load(folder)
    assert runtime.batch_size == 2
    assert runtime.shape.text_positions == 16
    assert search_error(runtime, model, 2) < 1e-5
    assert sorted(os.listdir(folder)) == ["encoder.pt2", "shardwright.json", "step.pt2", "weights.safetensors"]


@pytest.mark.parametrize(
    "options", [{"quantize": "int8"}, slow({"quantize": "int4", "quantize_scope": "all"})], ids=str
)
def test_quantised_weights_stay_packed_and_load_unchanged(model, original, tmp_path, options):
    source = runtime_of(model, compile=True, **options)
    write_export(source, tmp_path)
    share = (tmp_path / export_reader.WEIGHTS).stat().st_size / (original / export_reader.WEIGHTS).stat().st_size
    assert share < {"int8": 0.36, "int4": 0.29}[options["quantize"]]
    loaded = load(tmp_path, compile=True)
    torch.testing.assert_close(*(export.stored_tensors(r, r.shape) for r in (source, loaded)), rtol=0, atol=0)
    assert search_error(loaded, model) == search_error(source, model)


@pytest.fixture(scope="module")
def tiny_int8(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-int8")
    WhisperEngine.from_pretrained("tiny", "cpu", quantize="int8").export(folder)
    return folder


@pytest.mark.parametrize(("merge_padding", "merged"), [(None, True), slow(True, True), (False, False)])
def test_an_int8_export_gives_the_tokens_of_its_engine(tiny_int8, spoken, merge_padding, merged):
    source = WhisperEngine.from_pretrained("tiny", "cpu", quantize="int8", merge_padding=merged)
    loaded = WhisperEngine.from_pretrained(tiny_int8, "cpu", merge_padding=merge_padding, batch_size=8)
    assert (loaded.model.runtime.grouping is not None) == merged
    clips = [samples for samples, _ in spoken[:2]]
    ours, expected = (list(engine.transcribe_many(clips, word_timestamps=True)) for engine in (loaded, source))
    assert ours == expected
    assert all(transcript.text for transcript in ours)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("tokenizer.json", lambda text: text.replace("late", "lame"), "does not match its checksum"),
        ("generation_config.json", None, "is missing"),
    ],
)
def test_a_changed_or_missing_file_beside_the_weights_is_refused(tiny_int8, tmp_path, name, damage, message):
    for path in tiny_int8.iterdir():
        if path.name != name:
            (tmp_path / path.name).symlink_to(path)
        elif damage:
            (tmp_path / name).write_text(damage(path.read_text(encoding="utf-8")), encoding="utf-8")
    with pytest.raises(StorageError, match=f"{name} {message}"):
        load(tmp_path)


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


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content.update(version=3), "version 3.*Upgrade"),
        (lambda content: content.pop("shape"), "damaged.*shape"),
        (lambda content: content.update(batch_size=0), "damaged.*batch_size"),
        (lambda content: content.update(dtype=None), "damaged.*dtype"),
        (lambda content: content.update(quantize="int8"), "decoder.tokens.data must be torch.int8"),
        (lambda content: content["shape"].update(vocab_size=5000), r"must be torch.float32 \[5000, 96\]"),
    ],
)
def test_a_manifest_that_is_newer_damaged_or_untrue_is_refused(folder, change, message):
    without_checksums(folder)
    change_manifest(folder, change)
    with pytest.raises(StorageError, match=message):
        load(folder)


def test_a_zeroed_stretch_of_the_weights_is_refused(folder):
    with (folder / export_reader.WEIGHTS).open("r+b") as file:
        file.seek(-300_000, os.SEEK_END)
        file.write(bytes(64))
    with pytest.raises(StorageError, match=r"weights\.safetensors does not match its checksum"):
        load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content["shape"].update(decoder_heads=2), r"shardwright\.json does not match"),
        (lambda content: content.pop("checksums"), "damaged.*checksums"),
        (lambda content: content.update(checksums=None), "damaged"),
    ],
)
def test_a_changed_manifest_is_refused(folder, change, message):
    change_manifest(folder, change)
    with pytest.raises(StorageError, match=message):
        load(folder)


def test_damaged_weights_are_refused_without_checksums_too(folder):
    without_checksums(folder)
    path = folder / export_reader.WEIGHTS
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


def test_int8_is_the_default_but_an_export_is_lossy_only_if_that_was_asked_for(model, tmp_path, monkeypatch):
    model.save_pretrained(tmp_path / "model")
    monkeypatch.setattr("shardwright.speech.whisper.family.Assets.from_files", lambda _: None)
    assert WhisperEngine.from_pretrained(tmp_path / "model", "cpu", "fp32").model.runtime.options.quantize is None
    runtime = WhisperEngine.from_pretrained(tmp_path / "model", "cpu").model.runtime
    assert runtime.options.quantize == "int8"
    write_export(runtime, tmp_path / "export")
    assert WhisperEngine.from_pretrained(tmp_path / "export", "cpu").model.runtime.options.quantize is None
