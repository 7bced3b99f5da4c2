"""Starting from models that differ from the stock ones."""

import json
import shutil

import pytest
import transformers

from shardwright import WhisperEngine
from tests.jobs.small import finetune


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
    finetune(flags | {"model": str(model), "steps": 1, "language": None, "eval_data": flags["data"]})
    tuned = WhisperEngine.from_pretrained(flags["output"], "cpu")
    assert tuned.transcribe(next(example_speech.glob("*.flac")), temperature=0).language == "kab"
