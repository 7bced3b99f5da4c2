"""Starting from models that differ from the stock ones."""

import json
import pickle
import shutil
import zlib

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from shardwright import ModelError, StorageError, WhisperEngine
from shardwright.speech.whisper.model.checkpoints import open_checkpoint
from tests.tuning.small import TOKENS, finetune, prepared


@pytest.fixture
def model(small_whisper, tmp_path):
    return shutil.copytree(small_whisper, tmp_path / "model")


def change(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_layers_that_the_config_does_not_count_are_named(flags, model, caplog):
    change(model / "config.json", decoder_layers=1)
    finetune(flags | {"model": str(model), "steps": 1})
    assert "These weights are not used: model.decoder.layers.1.*." in caplog.text


def test_a_classifier_leaves_the_decoder_unused_without_a_word(flags, tones, caplog):
    finetune(flags | {"data": tones, "steps": 1, "language": None})
    assert "not used" not in caplog.text


def test_a_model_is_tuned_in_the_added_language_that_it_names(flags, model, example_speech):
    tokenizer = transformers.WhisperTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<|kab|>"], special_tokens=True)
    tokenizer.save_pretrained(model)
    change(model / "generation_config.json", language="<|kab|>", lang_to_id={"<|kab|>": len(tokenizer) - 1})
    finetune(
        flags
        | {"model": str(model), "steps": 1, "language": None, "eval_data": flags["data"], "allow_eval_overlap": True}
    )
    tuned = WhisperEngine.from_pretrained(flags["output"], "cpu")
    assert tuned.transcribe(next(example_speech.glob("*.flac")), temperature=0).language == "kab"


def test_a_model_that_cannot_spell_is_refused(flags, model):
    for name in ("tokenizer.json", "vocab.json", "merges.txt"):
        (model / name).unlink(missing_ok=True)
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        prepared(flags | {"model": str(model)})


@pytest.mark.parametrize("name", ["generation_config.json", "preprocessor_config.json", "tokenizer.json"])
def test_a_cut_file_is_refused(flags, model, name):
    (model / name).write_bytes((model / name).read_bytes()[:40])
    with pytest.raises(ModelError, match=f"Cannot read .*{name}"):
        prepared(flags | {"model": str(model)})


def test_missing_files_are_written_whole(flags, model):
    for name in ("generation_config.json", "preprocessor_config.json"):
        (model / name).unlink()
    finetune(
        flags
        | {"model": str(model), "steps": 1, "language": "de", "eval_data": flags["data"], "allow_eval_overlap": True}
    )
    processor = transformers.WhisperProcessor.from_pretrained(flags["output"])
    tuned = transformers.WhisperForConditionalGeneration.from_pretrained(flags["output"])
    features = processor.feature_extractor([0.0] * 16000, sampling_rate=16000, return_tensors="pt").input_features
    tokens = tuned.generate(features, max_new_tokens=2, return_dict_in_generate=True).sequences[0].tolist()
    assert tokens[:4] == [TOKENS[name] for name in ("startoftranscript", "de", "transcribe", "notimestamps")]


def test_an_empty_generation_config_counts_as_none(flags, model):
    (model / "generation_config.json").write_text("{}")
    generation = prepared(flags | {"model": str(model)}).task.generation
    (model / "generation_config.json").unlink()
    assert generation == prepared(flags | {"model": str(model)}).task.generation
    assert "lang_to_id" in generation
    assert "d_model" not in generation


def test_an_export_is_called_one(flags, model):
    (model / "shardwright.json").write_text("{}")
    with pytest.raises(ModelError, match="is an export"):
        prepared(flags | {"model": str(model)})


def test_more_dropout_than_the_model_knew_gets_a_warning(flags, caplog):
    prepared(flags | {"dropout": 0.1, "freeze_encoder": True})
    assert "The frozen encoder gets it too" in caplog.text


@pytest.mark.parametrize("lora", [None, 2])
def test_a_checkpoint_is_the_model_of_its_step(flags, tmp_path, lora):
    finetune(flags | {"steps": 2, "lora": lora, "lora_alpha": lora and 9, "language": "de", "learning_rate": 1e-2})
    checkpoint = shutil.copytree(flags["output"] / "checkpoints" / "step-000002", tmp_path / "elsewhere")
    if lora:
        base = transformers.WhisperForConditionalGeneration.from_pretrained(flags["model"])
        weights = dict(peft.PeftModel.from_pretrained(base, checkpoint).merge_and_unload().named_parameters())
    else:
        weights, _ = open_checkpoint(checkpoint, "it")
    torch.testing.assert_close(weights, load_file(flags["output"] / "model.safetensors"))
    clip, options = flags["data"] / "clip-1.flac", {"temperature": 0, "max_new_tokens": 8}
    engines = [WhisperEngine.from_pretrained(folder, "cpu", "fp32") for folder in (flags["output"], checkpoint)]
    expected, found = (engine.transcribe(clip, **options) for engine in engines)
    assert (found.text, found.language) == (expected.text, "de")


class _Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_checkpoint_runs_no_code(flags, tmp_path):
    finetune(flags | {"steps": 1})
    checkpoint = flags["output"] / "checkpoints" / "step-000001"
    (checkpoint / ".metadata").write_bytes(pickle.dumps(_Touches(tmp_path / "touched")))
    manifest = json.loads((checkpoint / "checkpoint.json").read_text())
    del manifest["files"][".metadata"], manifest["checksum"]
    change(checkpoint / "checkpoint.json", **manifest, checksum=zlib.crc32(json.dumps(manifest).encode()))
    with pytest.raises(StorageError, match="which no checkpoint holds"):
        WhisperEngine.from_pretrained(checkpoint)
    assert not (tmp_path / "touched").exists()
