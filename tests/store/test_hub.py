import pytest

from shardwright.store.hub import find_folder
from tests.speech.whisper.model.mock_hub import MockHub


@pytest.mark.parametrize(
    "tokenizer",
    [["spm_char.model"], ["vocab.json", "sentencepiece.bpe.model"], ["vocab.json", "source.spm", "target.spm"]],
    ids=["SpeechT5", "Speech2Text", "Marian"],
)
def test_a_tokenizer_is_fetched_whole_and_once(tokenizer, tmp_path, monkeypatch):
    hub = MockHub(tmp_path, monkeypatch)
    hub.repository("some/model").mkdir(parents=True)
    files = {"config.json", "model.safetensors", "preprocessor_config.json", "README.md", *tokenizer}
    for name in files:
        (hub.repository("some/model") / name).write_text('{"model_type": "other"}')
    assert {path.name for path in find_folder("some/model").iterdir()} == files
    calls = hub.calls
    find_folder("some/model")
    assert hub.calls == calls
