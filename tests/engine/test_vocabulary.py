import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardwright import ModelError
from shardwright.engine.assets import Assets
from shardwright.engine.filters import banned_by_phase
from shardwright.engine.options import TranscribeOptions
from shardwright.engine.runtime.files import ModelFiles
from shardwright.engine.vocabulary import Vocabulary

pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def vocabulary(tiny):
    return tiny._vocabulary


@given(st.lists(st.integers(0, 50256), max_size=20))
def test_decoding_equals_the_tokenizers_and_words_join_into_it(vocabulary, processor, tokens):
    text = vocabulary.decode([vocabulary.start, *tokens, vocabulary.first_timestamp])
    assert text == processor.tokenizer.backend_tokenizer.decode(tokens)
    words = vocabulary.split_words(tokens, "en")
    assert "".join(word for word, _ in words) == text and sum(count for _, count in words) == len(tokens)


@pytest.mark.parametrize("text", [" Grüße, 世界 🌍", " <|endoftext|> <|0.00|> stays text"])
def test_a_prompt_is_only_ever_text(vocabulary, text):
    assert vocabulary.decode(vocabulary.encode(text)) == text


def test_prompts_equal_those_of_transformers(vocabulary, processor):
    forced = processor.tokenizer.get_decoder_prompt_ids(task="translate", language="de", no_timestamps=True)
    processor.tokenizer.language = processor.tokenizer.task = None
    expected = [*processor.get_prompt_ids("Hallo Welt"), vocabulary.start, *(token for _, token in forced)]
    assert vocabulary.prompt("de", "translate", False, vocabulary.encode(" Hallo Welt")) == expected


def test_words_split_at_spaces_or_where_there_are_none_at_whole_characters(vocabulary):
    def words(text, language):
        return [word for word, _ in vocabulary.split_words(vocabulary.encode(text), language)]

    assert words(" Unbelievably, it's so.", "en") == [" Unbelievably", ",", " it's", " so", "."]
    assert words("鬱蒼", "ja") == ["鬱", "蒼"]


def test_a_folder_from_before_tokenizer_json_gives_the_same_tokens(tiny, vocabulary, tmp_path):
    for path in tiny._runtime.folder.iterdir():
        if path.name not in ("tokenizer.json", "generation_config.json"):
            (tmp_path / path.name).symlink_to(path)
    old = Assets.from_files(ModelFiles(tmp_path)).vocabulary
    assert old.prompt("de", "translate", False, old.encode(" Hallo")) == vocabulary.prompt(
        "de", "translate", False, vocabulary.encode(" Hallo")
    )


def test_tokens_added_after_the_timestamps_are_never_taken_for_one(vocabulary):
    def with_token(content, special):
        tokenizer = vocabulary._read()
        added = [*tokenizer["added_tokens"], {"id": vocabulary.size, "content": content, "special": special}]
        return Vocabulary(lambda: tokenizer | {"added_tokens": added}, {}, vocabulary.size + 1)

    with pytest.raises(ModelError, match="text token 'ŋ' was added"):
        with_token("ŋ", special=False)
    banned = banned_by_phase(with_token("<|kab|>", True), TranscribeOptions(timestamps=True), torch.device("cpu"))
    assert banned[:, vocabulary.size].isinf().all() and banned[:, vocabulary.size - 1].isfinite().any()
