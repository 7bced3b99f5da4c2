import pytest
from hypothesis import given, strategies as st

from shardwright import OptionError
from shardwright.speech.whisper.model.assets import Assets
from shardwright.speech.whisper.model.vocabulary import WhisperVocabulary
from shardwright.store.model_folder import ModelFiles

pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def vocabulary(tiny):
    return tiny.model.assets.vocabulary


@given(st.lists(st.integers(0, 50256), max_size=20))
def test_decoding_equals_the_tokenizers_and_words_join_into_it(vocabulary, processor, tokens):
    text = vocabulary.decode([vocabulary.start, *tokens, vocabulary.first_timestamp])
    assert text == processor.tokenizer.backend_tokenizer.decode(tokens)
    words = vocabulary.split_words(tokens, "en")
    assert "".join(word for word, _ in words) == text
    assert sum(count for _, count in words) == len(tokens)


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
    assert words("เด็กดื่มน้ำ", "th") == ["เด็", "ก", "ดื่", "ม", "น้ำ"]


def test_a_folder_from_before_tokenizer_json_gives_the_same_tokens(tiny, vocabulary, tmp_path):
    for path in tiny.model.runtime.folder.iterdir():
        if path.name not in ("tokenizer.json", "generation_config.json"):
            (tmp_path / path.name).symlink_to(path)
    old = Assets.from_files(ModelFiles(tmp_path)).vocabulary
    assert old.prompt("de", "translate", False, old.encode(" Hallo")) == vocabulary.prompt(
        "de", "translate", False, vocabulary.encode(" Hallo")
    )


def extended(vocabulary, added, generation=None, timestamps=True):
    """With tokens added after the last, each as (content, special). Older tokenizers do not list the timestamps."""
    tokenizer = vocabulary._read()
    listed = [token for token in tokenizer["added_tokens"] if timestamps or not vocabulary.is_timestamp(token["id"])]
    for content, special in added:
        listed.append(listed[-1] | {"id": listed[-1]["id"] + 1, "content": content, "special": special})
    return WhisperVocabulary(lambda: tokenizer | {"added_tokens": listed}, generation or {}, listed[-1]["id"] + 1)


def test_added_tokens_are_text_or_control_and_never_timestamps(vocabulary):
    size = vocabulary.size
    added = [("<|kab|>", False), ("ŋ", False), ("[PAD]", True), ("café", False)]
    ours = extended(vocabulary, added, {"lang_to_id": {"<|kab|>": size}})
    assert ours.added_text == [size + 1, size + 3]
    assert vocabulary.added_text == []
    assert [ours.is_timestamp(token) for token in range(size - 1, size + 4)] == [True, False, False, False, False]
    assert [ours.is_text(token) for token in range(size - 1, size + 4)] == [False, False, True, False, True]
    tokens = ours.encode(" siŋ café [PAD] <|kab|>")
    assert [token for token in tokens if token >= ours.end] == ours.added_text
    assert ours.decode([size, *tokens, size + 2]) == " siŋ café [PAD] <|kab|>"
    assert [word for word, _ in ours.split_words(ours.encode(" siŋer café."), "en")] == [" siŋer", " café", "."]


def test_tokens_added_to_an_older_tokenizer_take_the_place_of_the_timestamps(vocabulary):
    ours = extended(vocabulary, [("ŋ", False)], timestamps=False)
    assert ours.encode("ŋ") == ours.added_text == [ours.first_timestamp]
    assert not ours.is_timestamp(ours.first_timestamp)
    padded = extended(vocabulary, [("[PAD]", True)], timestamps=False)
    assert not padded.is_timestamp(padded.first_timestamp)
    never_resized = WhisperVocabulary(padded._read, {}, vocabulary.size)
    assert never_resized.last_timestamp == vocabulary.last_timestamp


def test_added_languages_can_be_named_and_those_of_lang_to_id_detected(vocabulary):
    size = vocabulary.size
    listed = {"<|nb|>": size, "<|zh-TW|>": size + 1, "<|yue|>": vocabulary.tasks["translate"], "<|zu|>": size + 9}
    ours = extended(vocabulary, [("<|nb|>", True), ("<|zh-TW|>", True), ("<|kab|>", True)], {"lang_to_id": listed})
    assert ours.languages == vocabulary.languages | {"nb": size, "zh-tw": size + 1}
    names = ["nb", "zh-TW", "zh-CN", "<|kab|>", "kab_DZ", "Norwegian"]
    assert [ours.language(name) for name in names] == ["nb", "zh-tw", "zh", "kab", "kab", "no"]
    assert ours.prompt("kab", "transcribe", True) == [ours.start, size + 2, ours.tasks["transcribe"]]
    for lacking in ("yue", "zu"):
        with pytest.raises(OptionError, match=lacking):
            ours.language(lacking)
