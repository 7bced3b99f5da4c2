import pytest

from shardwright import ModelError
from shardwright.speech.whisper.model.tuning import forces_no_timestamps, tuned_for
from tests.speech.whisper.toy import DE, EN, FR, NO_TIMESTAMPS, TRANSCRIBE, TRANSLATE, toy_audio, toy_engine, toy_model

pytestmark = pytest.mark.quick


def forced(language, task=TRANSCRIBE, /, **others):
    return {"forced_decoder_ids": [[1, language], [2, task], [3, NO_TIMESTAMPS]], **others}


@pytest.fixture(scope="module")
def vocabulary():
    return toy_engine().model.assets.vocabulary


@pytest.mark.parametrize(
    ("config", "generation", "expected"),
    [
        pytest.param(forced(EN), forced(None), (None, "transcribe"), id="stock"),
        pytest.param(forced(EN), forced(EN, model_type="whisper"), (None, "transcribe"), id="no generation config"),
        pytest.param(forced(EN), forced(EN, _from_model_config=True), (None, "transcribe"), id="a copied one"),
        pytest.param(forced(EN), forced(EN), ("en", "transcribe"), id="tuned for English"),
        pytest.param(forced(FR), forced(DE), ("de", "transcribe"), id="the generation config wins"),
        pytest.param(forced(DE), forced(None), ("de", "transcribe"), id="tuned in the config alone"),
        pytest.param(forced(DE, TRANSLATE), {}, ("de", "translate"), id="tuned to translate"),
        pytest.param({}, forced(None, TRANSLATE), (None, "translate"), id="from any language"),
        pytest.param({}, forced(DE, language="french"), ("french", None), id="a named language wins"),
        pytest.param(forced(DE), {"task": "transcribe"}, (None, "transcribe"), id="tuned again, for any language"),
    ],
)
def test_the_language_and_the_task_are_read_from_forced_ids(vocabulary, config, generation, expected):
    assert tuned_for(config, generation, vocabulary) == expected


def test_forced_ids_that_are_no_pairs_are_refused(vocabulary):
    with pytest.raises(ModelError, match=r"\[position, token\] pairs"):
        tuned_for({}, {"forced_decoder_ids": [DE, TRANSCRIBE]}, vocabulary)


def test_a_tuned_model_decodes_as_if_given_its_language_its_task_and_no_timestamps():
    audio = toy_audio(2)
    tuned = toy_engine(toy_model(**forced(FR, TRANSLATE))).transcribe(audio, temperature=0)
    told = toy_engine().transcribe(audio, "fr", task="translate", timestamps=False, temperature=0)
    assert tuned == told != toy_engine().transcribe(audio, "fr", temperature=0)


def test_a_stock_model_detects_the_language_and_writes_timestamps(tiny, spoken):
    assets = tiny.model.assets
    assert assets.config["forced_decoder_ids"][0] == [1, assets.vocabulary.languages["en"]]
    transcript = tiny.transcribe(spoken[0][0])
    assert 0 < transcript.language_probability < 1
    assert assets.vocabulary.is_timestamp(transcript.segments[0].tokens[0])


@pytest.mark.parametrize(
    ("config", "generation", "expected"),
    [
        pytest.param(forced(EN), {"forced_decoder_ids": [[1, None], [2, TRANSCRIBE]]}, False, id="stock"),
        pytest.param(forced(EN), forced(EN, _from_model_config=True), False, id="stock, with a copy"),
        pytest.param(forced(EN), forced(EN), True, id="tuned for English"),
        pytest.param({}, forced(None), True, id="tuned for any language"),
        pytest.param(forced(DE), {"forced_decoder_ids": [[1, None], [2, TRANSCRIBE]]}, True, id="in the config alone"),
        pytest.param(forced(DE), {"forced_decoder_ids": [[1, DE], [2, TRANSCRIBE]]}, False, id="tuned with them"),
        pytest.param({}, forced(DE, language="de"), False, id="a named language hides the ids"),
    ],
)
def test_only_a_models_own_forced_ids_switch_timestamps_off(vocabulary, config, generation, expected):
    assert forces_no_timestamps(config, generation, vocabulary) == expected
