import pytest

from shardwright import Segment, Word
from shardwright.speech.coverage import edges_of, is_sparse, keep_out_of_pauses, unwritten, written_spans
from tests.speech.sounds import SECOND
from tests.speech.whisper.heard import stretch, window

THREE = window(stretch(0, 3), stretch(4, 7), stretch(8, 11), seconds=11)


def word(start, end, text=" word"):
    return Word(word=text, start=start, end=end, probability=1.0)


def missed(heard, *spans):
    found = unwritten(heard, [(round(start * SECOND), round(end * SECOND)) for start, end in spans])
    return [(phrase.start / SECOND, phrase.end / SECOND) for phrase in found]


@pytest.mark.parametrize(
    ("spans", "phrases"),
    [
        ([(0, 11)], []),
        ([(0.3, 2.7), (4.2, 10.5)], []),
        ([(4, 11)], [(0, 3.4)]),
        ([(0, 3), (8, 11)], [(3.4, 7.4)]),
        ([(0, 3)], [(3.4, 11)]),
        ([(0, 2.4), (4.5, 11)], [(0, 3.4)]),
    ],
)
def test_a_phrase_is_unwritten_if_more_of_it_is_missed_than_rough_times_explain(spans, phrases):
    assert missed(THREE, *spans) == phrases


def test_a_lone_word_must_be_written_but_singing_and_a_breath_need_not():
    assert missed(window(stretch(0, 2), stretch(3, 3.5), seconds=4), (0, 2)) == [(2.4, 4)]
    assert missed(window(stretch(0, 2), stretch(3, 3.2), seconds=4), (0, 2)) == []
    assert missed(window(stretch(0, 2), stretch(3, 9, 0.7), seconds=9), (0, 2)) == []


def test_in_speech_with_no_pause_the_phrase_is_cut_at_the_words_around_it():
    assert missed(window(stretch(0, 20), seconds=20), (0, 8), (10, 20)) == [(8, 10)]


@pytest.mark.parametrize(("times", "edges"), [((3.5, 7.5), (3.5, 7.5)), ((0, 11), (4, 7))], ids=["near", "far"])
def test_words_mend_a_segments_rough_times_unless_they_are_far_from_them(times, edges):
    words = (word(times[0], times[0] + 0.3), word(times[1] - 0.3, times[1]))
    assert edges_of(Segment(start=4, end=7, text=" word word", words=words)) == tuple(edge * SECOND for edge in edges)


def test_a_word_accounts_for_no_more_sound_than_it_could_take():
    ((start, end),) = written_spans([word(0, 5)])
    assert end == 5 * SECOND
    assert 4 * SECOND < start < 4.5 * SECOND


@pytest.mark.parametrize(
    "text", ["He forgot his keys, but the back door was open.", "彼は鍵を忘れたが、裏口は開いていた。"]
)
def test_one_sentence_is_too_little_text_for_the_speech_of_three(text):
    assert not is_sparse(THREE, Segment(start=0, end=3, text=text))
    assert is_sparse(THREE, Segment(start=0, end=11, text=text))


def test_two_long_words_are_too_few_for_three_that_stand_alone():
    heard = window(*(stretch(second, second + 0.4, word=True) for second in range(3)), seconds=3)
    assert is_sparse(heard, Segment(start=0, end=3, text="Seventeen, seventeen."))
    assert not is_sparse(heard, Segment(start=0, end=3, text="Seven, seven, seven."))


@pytest.mark.parametrize(
    ("given", "kept"),
    [((2.95, 4.3), (3.92, 4.3)), ((2.5, 4.02), (2.5, 3.08)), ((1, 2), (1, 2)), ((3.2, 3.8), (3.2, 3.8))],
)
def test_a_word_keeps_to_one_side_of_a_pause(given, kept):
    assert keep_out_of_pauses(THREE, [word(*given)]) == (word(*kept),)
