import itertools

import pytest

from shardwright.speech.recognizer.protocol import Token
from shardwright.speech.recognizer.words import segment_of, sentences, words_of
from shardwright.speech.vad.windows import Window
from tests.speech.sounds import hush

WINDOW = Window(16000, hush(30))


def spelled(texts):
    """The words of tokens that take a fifth of a second each."""
    return words_of([Token(0, text, index / 5, (index + 1) / 5) for index, text in enumerate(texts)], WINDOW)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["He", "llo", ",", " ", "4", "2", " "], [" Hello,", " 42"]),
        ([" «", " Oui", " ?", " »", " Non"], [" « Oui ? »", " Non"]),
        ([" 今日", "は", "", "", "晴", "。", "Wi", "Fi", "を"], ["今日", "は", "晴。", "WiFi", "を"]),
        ([" ", "."], []),
        ([], []),
    ],
)
def test_tokens_join_into_words_with_their_marks(texts, expected):
    assert [each.word.word for each in spelled(texts)] == expected


def test_marks_and_spaces_do_not_stretch_a_word():
    assert [(each.word.start, each.word.end) for each in spelled(["A", ".", " ", "B"])] == [(1, 1.2), (1.6, 1.8)]


def test_words_stay_in_order_and_within_their_window():
    first, second = words_of([Token(0, " a", 0.1, 0.6), Token(0, " b", 0.5, 1.4)], Window(0, hush(1)))
    assert (first.word.end, second.word.start, second.word.end) == (0.6, 0.6, 1)


def test_segments_end_with_sentences():
    found = sentences(spelled([" Ask", " Dr.", " Who", ".", " Why", "?", " 好", "。", "是"]))
    assert [segment_of(run).text for run in found] == [" Ask Dr. Who.", " Why?", " 好。", "是"]


def test_a_long_sentence_is_split_at_its_comma_or_else_in_the_middle():
    assert [len(run) for run in sentences(spelled([" a"] * 29 + [" b,"] + [" c"] * 50))] == [30, 50]
    runs = sentences(words := spelled([" a"] * 140))
    assert list(itertools.chain(*runs)) == words
    assert [len(run) for run in runs] == [35] * 4
