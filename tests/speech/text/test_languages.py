import pytest
from transformers.models.whisper import tokenization_whisper

from shardwright import OptionError
from shardwright.speech.text.languages import LANGUAGES, language_code, possible_language


def test_every_language_and_name_of_transformers_is_known():
    assert LANGUAGES == tokenization_whisper.LANGUAGES
    assert all(language_code(name.title()) == code for name, code in tokenization_whisper.TO_LANGUAGE_CODE.items())


@pytest.mark.parametrize(
    ("spelled", "code"), [(" DE ", "de"), ("de-DE", "de"), ("zh_CN", "zh"), ("nb-NO", "no"), ("<|fr|>", "fr")]
)
def test_codes_and_locales_are_understood(spelled, code):
    assert language_code(spelled) == code


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(OptionError, match="Did you mean 'german'"):
        language_code("Germna")


def test_before_a_model_is_loaded_only_a_misspelt_name_is_refused():
    typed = ["kab", "nb", "zh-TW", "<|kabyle|>", "German"]
    assert [possible_language(text) for text in typed] == [*typed[:4], "de"]
    with pytest.raises(OptionError, match="Did you mean 'german'"):
        possible_language("Germna")
