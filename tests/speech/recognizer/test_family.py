import dataclasses

import pytest

from shardwright import OptionError
from shardwright.speech.options import RuntimeOptions
from shardwright.speech.recognizer.languages import known_languages
from shardwright.speech.recognizer.refusals import check_runtime_options
from tests.speech.engine.beeps import beeps
from tests.speech.recognizer.pitches import pitch_engine
from tests.speech.sounds import hush, joined

TUNE = ["low", "high", "middle", "middle", "high", "low", "low"]
PLAIN = {"vad_filter": False}


def test_a_long_recording_is_cut_at_pauses_and_its_words_keep_their_times():
    engine = pitch_engine()
    transcript = engine.transcribe(beeps(*TUNE * 5), word_timestamps=True, **PLAIN)
    words = [word for segment in transcript.segments for word in segment.words]
    assert transcript.text.split() == TUNE * 5
    assert [word.start for word in words] == pytest.approx(range(35), abs=0.06)
    assert max(max(call) for call in engine.model.network.calls) <= 10


def test_a_pause_ends_a_segment_and_words_are_given_only_if_asked_for():
    transcript = pitch_engine().transcribe(joined(beeps("low", "high"), hush(1), beeps("middle")), **PLAIN)
    assert [(s.text, s.start, s.end, s.tokens, s.words) for s in transcript.segments] == [
        (" low high", 0, 1.5, (0, 1, 4, 5), None),
        (" middle", 3, 3.5, (2, 3), None),
    ]


def test_an_untimed_network_gives_a_segment_for_each_window_and_no_word_times():
    engine = pitch_engine(timed=False)
    transcript = engine.transcribe(beeps(*TUNE * 2), **PLAIN)
    assert transcript.text.split() == TUNE * 2
    assert len(transcript.segments) == 2
    assert transcript.segments[0].end == transcript.segments[1].start
    with pytest.raises(OptionError, match="word_timestamps=True cannot be honoured by pitches"):
        engine.transcribe(beeps("low"), word_timestamps=True)


def test_recordings_share_calls_of_up_to_a_minute(instant_audio):
    engine = pitch_engine(batch_size=16)
    found = engine.transcribe_many([beeps(*TUNE)] * 12, **PLAIN)
    assert [transcript.text.split() for transcript in found] == [TUNE] * 12
    assert [len(call) for call in engine.model.network.calls] == [8, 4]


@pytest.mark.parametrize(
    "option",
    [
        {"beam_size": 2},
        {"task": "translate"},
        {"initial_prompt": "Dear all"},
        {"temperature": 0.4},
        {"mode": "sequential"},
        {"multilingual": True},
        {"max_new_tokens": 5},
        {"no_speech_threshold": 0.3},
    ],
)
def test_an_option_that_the_network_lacks_is_refused_by_name(option):
    with pytest.raises(OptionError, match=f"{next(iter(option))}=.* cannot be honoured by pitches.* takes .*hotwords"):
        pitch_engine().transcribe(beeps("low"), **option)


def test_options_that_ask_for_what_it_does_anyway_pass():
    options = {"temperature": [0], "task": "transcribe", "condition_on_previous_text": False, "initial_prompt": ""}
    assert pitch_engine().transcribe(beeps("low"), beam_size=1, hotwords="low", **options, **PLAIN).text == "low"


@pytest.mark.parametrize("option", [{"merge_padding": True}, {"quantize": "int4"}, {"tp": 2}, {"attention_slice": 9}])
def test_whispers_runtime_options_are_refused_by_name(option):
    plain = RuntimeOptions(device="cpu", quantize="auto", cuda_graphs=False)
    check_runtime_options(plain, "other")
    with pytest.raises(OptionError, match=f"{next(iter(option))}=.* only by a Whisper"):
        check_runtime_options(dataclasses.replace(plain, **option), "other")


@pytest.mark.parametrize(
    ("languages", "given", "expected"),
    [
        ({"en", "de"}, None, None),
        ({"en", "de"}, "auto", None),
        ({"en", "de"}, "German", "de"),
        ({"en"}, None, "en"),
        ({"en"}, "auto", "en"),
        ({"kab", "fr"}, "kab", "kab"),
        (None, "ja-JP", "ja"),
    ],
)
def test_the_language_is_the_given_one_or_the_only_one(languages, given, expected):
    assert pitch_engine(languages=languages).transcribe(beeps("low"), given, **PLAIN).language == expected


def test_a_language_that_is_lacking_misspelt_or_needed_is_refused():
    with pytest.raises(OptionError, match=r"does not have the language 'Japanese'. It has de, en"):
        pitch_engine().transcribe(beeps("low"), "Japanese")
    with pytest.raises(OptionError, match="Did you mean 'german'"):
        pitch_engine().transcribe(beeps("low"), "Germn")
    with pytest.raises(OptionError, match=r"cannot detect a language. Name one with language: de, en"):
        pitch_engine(needs_language=True).transcribe(beeps("low"))


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ("---\nlanguage: en\n---\n", {"en"}),
        ("---\r\nlanguage:\r\n- multilingual\r\n- no\r\n- sv-SE\r\n- kab\r\n---\r\n", {"no", "sv", "kab"}),
        ("---\nlanguage: [multilingual, en]\n---\n", None),
        ("---\nlicense: mit\n---\n", None),
        ("---\nlanguage: [\n---\n", None),
        ("# No front matter\n", None),
        (None, None),
    ],
)
def test_a_models_card_names_its_languages(tmp_path, card, expected):
    if card is not None:
        (tmp_path / "README.md").write_bytes(card.encode())
    assert known_languages(tmp_path) == expected


@pytest.mark.parametrize(("logprob", "kinds"), [(-0.1, []), (-0.5, ["doubted"])])
def test_a_sentence_that_the_network_only_guessed_at_is_doubted(logprob, kinds):
    engine = pitch_engine()
    tokens = engine.model.network.tokens
    engine.model.network.tokens = lambda samples: [token._replace(logprob=logprob) for token in tokens(samples)]
    transcript = engine.transcribe(beeps(*TUNE), **PLAIN)
    assert transcript.text.split() == TUNE
    assert [notice.kind for notice in transcript.notices] == kinds
