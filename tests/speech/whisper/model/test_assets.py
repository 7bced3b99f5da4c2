"""Models with added tokens, and an adapter's own files, from the folder to the text."""

import copy
import json

import pytest
import torch
from tokenizers import AddedToken

from shardwright import OptionError, WhisperEngine
from shardwright.speech.whisper.decoding import letters
from shardwright.speech.whisper.model.assets import Assets
from shardwright.store.model_folder import ModelFiles
from tests.marks import slow
from tests.speech.whisper.toy import toy_audio, toy_model, toy_processor

WORD, ADDED = " late", " ŋate"


@pytest.fixture(scope="module")
def extended(stock, processor):
    """whisper-tiny in which an added language has taken over from English, and an added token from one word."""
    model, processor = copy.deepcopy((stock, processor))
    tokenizer = processor.tokenizer
    replaced = [tokenizer.convert_tokens_to_ids("<|en|>"), *tokenizer.encode(WORD, add_special_tokens=False)]
    tokenizer.add_tokens([AddedToken("<|kab|>", special=True), AddedToken(ADDED)])
    table = model.resize_token_embeddings(len(tokenizer), mean_resizing=False).weight
    table[-2:] = table[replaced]
    table[replaced] = 0
    model.generation_config.lang_to_id["<|kab|>"] = len(tokenizer) - 2
    model.generation_config.language = "<|kab|>"
    return model, processor


@pytest.fixture(scope="module")
def engine(extended, tmp_path_factory):
    folder = tmp_path_factory.mktemp("extended")
    for part in extended:
        part.save_pretrained(folder)
    return WhisperEngine.from_pretrained(folder, "cpu", "fp32")


@pytest.fixture(scope="module")
def audio(spoken):
    return next(samples for samples, text in spoken if WORD in text)


def test_added_tokens_are_generated_as_in_transformers(extended, engine, audio):
    model, processor = extended
    features = processor(audio, sampling_rate=16000, return_tensors="pt").input_features
    expected = model.generate(features).tolist()
    assert engine.generate(features) == expected
    assert len(processor.tokenizer) - 1 in expected[0]


@pytest.mark.parametrize(
    ("language", "options"), [slow(None, {}), ("auto", {"beam_size": 2}), ("kab", {"timestamps": False})]
)
def test_added_tokens_give_the_words_and_times_of_those_that_they_replaced(
    tiny, engine, audio, language, options, monkeypatch
):
    spelling = letters._spelling  # Words are timed by their letters, and the added token's are not what is said.
    monkeypatch.setattr(letters, "_spelling", lambda text, context: spelling(text.replace(ADDED, WORD), context))
    ours = engine.transcribe(audio, language, word_timestamps=True, **options)
    expected = tiny.transcribe(audio, "en", word_timestamps=True, **options)
    assert ours.language == "kab"
    assert ADDED in ours.text
    words, stock = ([word for segment in each.segments for word in segment.words] for each in (ours, expected))
    assert [(w.word, w.start, w.end) for w in words] == [(w.word.replace(WORD, ADDED), w.start, w.end) for w in stock]
    assert [word.probability for word in words] == pytest.approx([word.probability for word in stock], abs=1e-3)


def test_a_model_whose_added_tokens_took_the_timestamps_ids_runs_without_timestamps():
    processor, model = toy_processor(), toy_model()
    processor.backend_tokenizer.add_tokens(["ŋ"])
    model.resize_token_embeddings(processor.backend_tokenizer.get_vocab_size())
    with torch.no_grad():
        model.proj_out.weight[-1, 0] = 100
    engine = WhisperEngine(model, processor, device="cpu", dtype="fp32")
    assert engine.transcribe(toy_audio(1), temperature=0, max_new_tokens=3, vad_filter=False).text == "ŋŋŋ"
    with pytest.raises(OptionError, match="took the timestamps' ids"):
        engine.transcribe(toy_audio(1), timestamps=True)


def test_an_adapter_has_its_base_models_files_where_it_has_none_of_its_own(tiny, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    files = ModelFiles(adapter, base=tiny.model.runtime.folder)
    assert Assets.from_files(files).generation == tiny.model.assets.generation
    (adapter / "generation_config.json").write_text(json.dumps({"language": "german"}))
    Assets.from_files(files).save(tmp_path)
    gathered = Assets.from_files(ModelFiles(tmp_path))
    assert gathered.language(None) == "de"
    assert gathered.config == tiny.model.assets.config
    assert (tmp_path / "tokenizer.json").exists()
    assert (tmp_path / "preprocessor_config.json").exists()
