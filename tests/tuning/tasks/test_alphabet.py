"""Which tokens a transcript becomes, and when it is a bad row."""

import pytest
import transformers

from shardwright.errors import DataError
from shardwright.tuning.tasks.alphabet import Alphabet, new_tokenizer
from tests.speech.conformer import models


def letters(*texts, drops=False):
    """Upper-case English, which then learns `texts`."""
    english = Alphabet(new_tokenizer(), 5, False, may_grow=True)
    english.learn(["THE QUICK BROWN FOX JUMPS OVER A LAZY DOG'S"])
    alphabet = Alphabet(english.tokenizer, english.size, drops, may_grow=True)
    alphabet.learn(texts)
    return alphabet


def pieces(drops=False):
    inner = models.tokenizer()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="<unk>", pad_token="<blank>")
    return Alphabet(tokenizer, len(models.PIECES), drops, may_grow=True)


@pytest.mark.parametrize(
    ("text", "drops", "added", "written"),
    [
        ("Hello, you.", False, ",.", "HELLO, YOU."),
        ("Hello, well-known you.", True, "", "HELLO WELL KNOWN YOU"),
        ("it\u2019s", True, "", "IT'S"),
        ("Gru\u0308ße 7", False, "7Üß", "GRÜßE 7"),
    ],
)
def test_letters_are_added_in_the_case_that_the_model_writes(text, drops, added, written):
    alphabet = letters(text, drops=drops)
    assert "".join(alphabet.added) == added
    assert alphabet.size == 32 + len(added)
    assert alphabet.decode(alphabet.encode(text)) == written


def test_a_tuned_vocabulary_keeps_its_case():
    tuned = letters("Grüße 1º")
    again = Alphabet(tuned.tokenizer, tuned.size, False, may_grow=True)
    again.learn(["Grüße 1º"])
    assert not again.added


def test_a_letter_that_training_lacks_is_a_bad_row():
    with pytest.raises(DataError, match="lacks 'É'"):
        letters("naïve").encode("café")


@pytest.mark.parametrize("text", ["a <unk> b", "a|b", "<pad>"])
def test_a_special_token_is_neither_learned_nor_spelled(text):
    alphabet = letters(text)
    assert not alphabet.added
    with pytest.raises(DataError, match="special tokens"):
        alphabet.encode(text)


@pytest.mark.parametrize("has_unknown", [True, False])
def test_word_pieces_do_not_grow(has_unknown):
    alphabet = pieces()
    if not has_unknown:  # The tokenizer then leaves the character out.
        alphabet.tokenizer.backend_tokenizer.model.unk_token = None
    alphabet.learn(["an öl"])
    assert alphabet.decode(alphabet.encode("an ol")) == "an ol"
    with pytest.raises(DataError, match=r"lacks 'ö'\. Write"):
        alphabet.encode("an öl")


def test_punctuation_is_a_bad_row_unless_it_is_dropped():
    with pytest.raises(DataError, match=r"lacks ',', '\.'\. Add --drop-punctuation"):
        pieces().encode("an, ol.")
    assert pieces(drops=True).encode("an, ol.") == pieces().encode("an ol")
