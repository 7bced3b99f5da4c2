import pytest

from shardwright.speech.vad.windows import Window
from shardwright.speech.whisper.longform.evidence import holds_speech, leaves_speech_out
from tests.speech.sounds import SECOND, hush
from tests.speech.whisper.heard import result, stretch, window

LYRICS = " Let us go down to the river and sing all night with our friends."
SILENT = {"no_speech_prob": 0.9, "avg_logprob": -1.3}
NOISE = window()
SUSPECT = window(stretch(1, 1.3, 0.6, sure=False))
LONE_WORD = window(stretch(1, 1.4, 0.8, word=True))


@pytest.mark.parametrize(
    ("heard", "text", "measures", "kept"),
    [
        pytest.param(NOISE, " Thanks for watching!", {}, False, id="a stock phrase"),
        pytest.param(NOISE, " La, la, LA! la" * 9, {}, False, id="one syllable"),
        pytest.param(NOISE, LYRICS, {}, True, id="a song"),
        pytest.param(NOISE, LYRICS, {"avg_logprob": -1.5}, False, id="unlikely words"),
        pytest.param(SUSPECT, " Seven.", {}, True, id="both hear a word"),
        pytest.param(SUSPECT, " Seven.", {"no_speech_prob": 0.7}, False, id="Whisper expects none"),
        pytest.param(SUSPECT, " Seven.", {"avg_logprob": -1.2}, False, id="Whisper is unsure"),
        pytest.param(SUSPECT, " Ha ha", {"ended": False}, False, id="a loop"),
        pytest.param(LONE_WORD, " Seven.", SILENT, True, id="a lone word"),
        pytest.param(LONE_WORD, " Ha ha", SILENT | {"compression_ratio": 9}, False, id="a loop on a lone word"),
        pytest.param(window(stretch(0, 0.3, 0.7)), " you", SILENT, False, id="the fringe of earlier speech"),
        pytest.param(window(stretch(0, 9)), " Replied he...", SILENT, True, id="plain speech"),
        pytest.param(window(stretch(0, 9, 0.7)), " you", SILENT, False, id="music like speech"),
        pytest.param(window(stretch(0, 9, 0.7)), " Yes.", {}, True, id="speech under music"),
        pytest.param(Window(0, hush(1)), " you", SILENT, False, id="no detector, silence"),
        pytest.param(Window(0, hush(1)), " you", {}, True, id="no detector"),
    ],
)
def test_the_less_the_detector_heard_the_more_whisper_must_show(tiny, heard, text, measures, kept):
    rules = tiny.model.context({})
    assert holds_speech(rules, heard, result(rules.vocabulary.encode(text), **measures), "en") == kept


def test_recited_hotwords_are_no_evidence(tiny):
    rules = tiny.model.context({"hotwords": LYRICS})
    assert not holds_speech(rules, NOISE, result(rules.vocabulary.encode(LYRICS)), "en")


def test_an_unspaced_script_needs_more_than_its_stock_phrase(tiny):
    rules = tiny.model.context({})
    texts = [
        "ご視聴ありがとうございました",
        "春の川に花が流れて遠い山の向こうから風が吹き君と歩いた道を今も一人で思い出す夜空の星",
    ]
    assert [holds_speech(rules, NOISE, result(rules.vocabulary.encode(text)), "ja") for text in texts] == [False, True]


def test_only_plain_speech_that_begins_after_the_last_timestamp_was_left_out():
    heard = window(stretch(0, 4), stretch(5, 8), stretch(9, 12, 0.7), stretch(13, 13.5))
    assert [leaves_speech_out(heard, second * SECOND) for second in (4, 6, 8)] == [True, False, False]
