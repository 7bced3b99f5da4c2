import pytest
from transformers import WhisperTokenizer

from shardwright.speech.text.error_rates import Errors
from shardwright.speech.text.normalize import normalize
from tests.speech.scoring import count_errors, pooled


@pytest.mark.parametrize(
    ("text", "language", "expected"),
    [
        ("MISTER HALE DIDN’T PAY TWENTY ONE DOLLARS", "en", "mister hale did not pay $21"),
        ("Mr. Hale didn't pay $21.", "en", "mister hale did not pay $21"),
        ("Fu\u0308r die Straße, bitte!", "de", "für die straße bitte"),
        ("मुझे हिंदी पसंद है।", "hi", "मुझे हिंदी पसंद है"),
        ("ISPARTA İLİ", "tr", "ısparta ili"),
        ("«Bon\u00adjour»\u00a0!", None, "bonjour"),
    ],
)
def test_text_is_normalised_by_its_language(text, language, expected):
    assert normalize(text, language) == expected


def test_british_and_american_spellings_are_alike_in_english_alone():
    british = "The grey neighbour apologised at the centre for archaeology."
    american = "The gray neighbor apologized at the center for archeology."
    assert count_errors(british, american, "en").word_errors == count_errors(american, british, "en").word_errors == 0
    assert count_errors("centre", "center", "fr").word_errors == 1


def test_english_is_normalised_as_by_whispers_own_tokenizer():
    tokenizer = WhisperTokenizer.from_pretrained("openai/whisper-tiny")
    words = [word for word in tokenizer.english_spelling_normalizer if word != "archaeology"]
    assert len(words) > 1700
    assert normalize(", ".join(words), "en").split() == tokenizer.normalize(", ".join(words)).split()


def test_a_wrong_vowel_sign_is_an_error():
    assert count_errors("किला", "केला", "hi") == Errors(1, 1, 1, 4)


def test_errors_are_pooled_and_not_averaged_by_clip():
    clips = [count_errors("ja", "nein", "de"), count_errors("a b c d e f g h i", "a b c d e f g h i", "de")]
    assert pooled(clips).wer == pytest.approx(0.1)


def test_a_language_without_spaces_is_scored_by_letter():
    assert count_errors("今日は晴れ。", "今日は 雨れ", "ja") == Errors(1, 5, 1, 5)
    assert count_errors("ดีมาก", "ดีมาก", "th").words == 4


def test_empty_texts_count_their_insertions_and_deletions():
    assert count_errors("", "so so", "en") == Errors(2, 0, 5, 0)
    assert count_errors("so so", "", "en") == Errors(2, 2, 5, 5)
    assert count_errors("...", "", "en") == pooled([]) == Errors()


def test_a_wrongly_detected_language_does_not_change_the_references_length():
    assert count_errors("Fire fox", "火狐", "zh")[:2] == (2, 2)
    assert count_errors("今日は晴れ。", "Kyowa", "en").words == 5
    assert count_errors("用 iPhone", "用iPhone", "zh") == Errors(0, 7, 0, 7)
