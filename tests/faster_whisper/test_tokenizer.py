"""Against the installed faster-whisper."""

import random

import pytest
from faster_whisper import tokenizer as theirs

from shardwright.faster_whisper import tokenizer as ours

IDS = "task language language_code transcribe translate sot sot_lm sot_prev eot no_timestamps no_speech timestamp_begin"


def test_the_codes_are_theirs():
    assert sorted(ours._LANGUAGE_CODES) == sorted(theirs._LANGUAGE_CODES)
    assert ours._TASKS == theirs._TASKS


@pytest.mark.parametrize("arguments", [(False,), (True, "translate", "de"), (True, "transcribe", "ja")])
def test_ids_texts_and_words_are_theirs(model, arguments):
    mine, other = (module.Tokenizer(model.hf_tokenizer, *arguments) for module in (ours, theirs))
    for name in [*IDS.split(), "sot_sequence", "non_speech_tokens"]:
        assert getattr(mine, name) == getattr(other, name), name
    text = " Grüße, 世界の皆さん! It's \ufffd 🙂 <|de|>"
    assert mine.encode(text) == other.encode(text)
    draws = random.Random(0)
    pieces = [other.encode(piece) for piece in (" Grüße", ",", "鬱蒼", " 🙂", "ing", " \ufffd")] + [[50364], [50999]]
    for _ in range(50):
        tokens = [token for piece in draws.choices(pieces, k=8) for token in piece] + [other.eot]
        for name in ("decode", "decode_with_timestamps", "split_to_word_tokens"):
            assert getattr(mine, name)(tokens) == getattr(other, name)(tokens), name


@pytest.mark.parametrize("arguments", [("summarise", "en"), ("transcribe", "english")])
def test_an_unknown_task_or_code_is_a_value_error(model, arguments):
    with pytest.raises(ValueError, match="must be one of"):
        ours.Tokenizer(model.hf_tokenizer, True, *arguments)
