import json
import shutil

import pytest

from shardwright import ModelError, WhisperEngine
from shardwright.speech.whisper.model.assets import Assets
from shardwright.speech.whisper.model.tokenizer_folder import find_tokenizer
from shardwright.store.model_folder import ModelFiles
from tests.speech.whisper.model.mock_hub import MockHub

STOCK = {"vocab_size": 51865, "num_mel_bins": 80, "decoder_start_token_id": 50258}


@pytest.fixture
def checkpoint(tiny, tmp_path):
    """What a Trainer saves when it is given no processor."""
    (folder := tmp_path / "run" / "checkpoint-500").mkdir(parents=True)
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        (folder / name).symlink_to(tiny.model.runtime.folder / name)
    return folder


def test_a_checkpoint_transcribes_with_the_stock_tokenizer_and_says_so(tiny, checkpoint, spoken, caplog):
    engine = WhisperEngine.from_pretrained(checkpoint, "cpu", "fp32")
    assert "using that of openai/whisper-tiny" in caplog.text
    assert engine.transcribe(spoken[0][0]) == tiny.transcribe(spoken[0][0])


def test_the_tokenizer_in_the_folder_above_comes_first_and_is_exported(tiny, checkpoint, tmp_path, caplog):
    text = (tiny.model.runtime.folder / "tokenizer.json").read_text(encoding="utf-8").replace('"Ġlate"', '"Ġlatte!"')
    (checkpoint.parent / "tokenizer.json").write_text(text, encoding="utf-8")
    assets = Assets.from_files(ModelFiles(checkpoint))
    assert assets.vocabulary.decode(tiny.model.assets.vocabulary.encode(" late")) == " latte!"
    assert f"using the one in {checkpoint.parent}" in caplog.text
    assets.save(tmp_path)
    assert (tmp_path / "tokenizer.json").read_text(encoding="utf-8") == text


def test_another_models_tokenizer_in_the_folder_above_is_passed_over(tiny, checkpoint):
    tokenizer = json.loads((tiny.model.runtime.folder / "tokenizer.json").read_bytes())
    tokenizer["added_tokens"].append({"id": 51865, "content": "ŋ", "special": False})
    (checkpoint.parent / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert find_tokenizer(ModelFiles(checkpoint), STOCK, {}) == tiny.model.runtime.folder
    assert find_tokenizer(ModelFiles(checkpoint), STOCK | {"vocab_size": 51866}, {}) == checkpoint.parent


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"vocab_size": 51864, "decoder_start_token_id": 50257}, "openai/whisper-tiny.en"),
        ({}, "openai/whisper-tiny"),
        ({"vocab_size": 51866, "num_mel_bins": 128}, "openai/whisper-large-v3-turbo"),
    ],
)
def test_each_stock_vocabulary_has_its_own_tokenizer_and_no_weights_are_fetched(tmp_path, monkeypatch, changes, name):
    hub = MockHub(tmp_path, monkeypatch)
    files = ModelFiles(tmp_path / "checkpoint")
    with pytest.raises(ModelError, match=f"that of {name} cannot be fetched"):
        find_tokenizer(files, STOCK | changes, {})
    hub.repository(name).mkdir(parents=True)
    for file in ("tokenizer.json", "model.safetensors"):
        (hub.repository(name) / file).write_text(name)
    assert (find_tokenizer(files, STOCK | changes, {}) / "tokenizer.json").read_text() == name
    assert hub.fetched == ["tokenizer.json"]


@pytest.mark.parametrize(
    ("changes", "generation"),
    [
        pytest.param({"vocab_size": 51870}, {}, id="several"),
        pytest.param({"vocab_size": 51866}, {}, id="one, to the size of large-v3"),
        pytest.param({"vocab_size": 51866, "num_mel_bins": 128}, {"no_timestamps_token_id": 50363}, id="and its bins"),
        pytest.param({"decoder_start_token_id": 50257}, {}, id="one, to an English model"),
    ],
)
def test_a_model_with_added_tokens_never_gets_a_stock_tokenizer(tmp_path, changes, generation):
    with pytest.raises(ModelError, match=r"no tokenizer\.json, and its 518\d\d tokens are neither"):
        find_tokenizer(ModelFiles(tmp_path / "checkpoint"), STOCK | changes, generation)


def test_half_of_an_older_tokenizer_is_refused_with_what_it_lacks(tiny, checkpoint):
    shutil.copy(tiny.model.runtime.folder / "vocab.json", checkpoint)
    with pytest.raises(ModelError, match=r"no merges\.txt"):
        Assets.from_files(ModelFiles(checkpoint))
