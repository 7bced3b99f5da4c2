"""Texts against transcripts that are written out. A heard word takes half a second, and "|" is a pause of one."""

import itertools
import random

import pytest
from hypothesis import given, strategies as st

from shardwright import Segment, Transcript, Word
from shardwright.errors import DataError
from shardwright.speech.script.reading import read_script
from shardwright.speech.script.timing import time_script

FIRST = "The river runs past the old mill at dawn."
SECOND = "The miller wakes and counts his sacks of grain."
THIRD = "The baker waits outside with an empty cart."
OTHER = "The government announced several changes to the tax on imported machinery."


def heard(text):
    words = []
    now = 0.0
    for word in text.split():
        if word != "|":
            words.append(Word(word=f" {word}", start=now, end=now + 0.5, probability=0.9))
        now += 1 if word == "|" else 0.5
    segment = Segment(start=0, end=now, text="".join(word.word for word in words), words=tuple(words))
    return Transcript(text=text, segments=(segment,) if words else (), language="en", duration=now)


def aligned(text, spoken):
    return time_script(read_script(text), heard(spoken))


def spans(transcript):
    return [(segment.start, segment.end) for segment in transcript.segments]


def test_the_text_keeps_its_spelling_marks_and_lines():
    text = "“THE RIVER” — runs <past>\n  the olde mill…\n\nat dawn!"
    found = aligned(text, FIRST)
    assert found.text == text
    assert spans(found) == [(0, 2), (2, 3.5), (3.5, 4.5)]
    assert found.render("txt") == text.replace("  ", "") + "\n"
    assert not found.notices


@pytest.mark.parametrize("pause", ["|", ""])
@pytest.mark.parametrize("place", range(4))
def test_text_that_is_not_spoken_is_reported_and_shifts_nothing(place, pause):
    lines = [FIRST, SECOND, THIRD]
    spoken = f"| {f' {pause} '.join(lines)} |"
    found = aligned("\n".join([*lines[:place], OTHER, *lines[place:]]), spoken)
    plain = aligned("\n".join(lines), spoken)
    others = spans(found)[:place] + spans(found)[place + 1 :]
    assert list(itertools.chain(*others)) == pytest.approx(list(itertools.chain(*spans(plain))), abs=0.03)
    assert [(notice.kind, OTHER in notice.message) for notice in found.notices] == [("doubted", True)]
    starts = [line[:12] for line in found.render("srt").splitlines() if "-->" in line]
    assert {line[:12] for line in plain.render("srt").splitlines() if "-->" in line} < set(starts)


@pytest.mark.parametrize("left_out", range(3))
def test_speech_that_is_not_in_the_text_is_reported_and_shifts_nothing(left_out):
    lines = [FIRST, SECOND, THIRD]
    spoken = " | ".join(lines)
    expected = spans(aligned("\n".join(lines), spoken))
    del lines[left_out]
    found = aligned("\n".join(lines), spoken)
    assert [(notice.kind, (notice.start, notice.end)) for notice in found.notices] == [
        ("dropped", expected.pop(left_out))
    ]
    assert spans(found) == expected


def test_words_that_were_heard_otherwise_take_the_time_of_what_was_heard():
    found = aligned(
        "In 1995 we were gonna see Worcester again", "in nineteen ninety five we were going to see wooster again"
    )
    times = {word.word.strip(): (word.start, word.end) for word in found.segments[0].words}
    assert [times["1995"], times["gonna"], times["Worcester"]] == [(0.5, 2), (3, 4), (4.5, 5)]
    assert not found.notices


def test_a_passage_that_was_said_in_other_words_is_doubted():
    found = aligned(f"{FIRST}\n{OTHER}\n{THIRD}", f"{FIRST} | {SECOND} | {THIRD}")
    assert spans(found)[1] == (5.5, 10)
    assert [notice.kind for notice in found.notices] == ["doubted"]


def test_a_misheard_word_beside_unscripted_speech_stays_with_its_line():
    found = aligned(f"{FIRST}\n{THIRD}", f"{FIRST.replace('dawn', 'noon')} | {OTHER} | {THIRD.replace('The', 'Our')}")
    assert spans(found) == [(0, 4.5), (12, 16)]


@pytest.mark.parametrize(
    ("second", "spoken", "expected"),
    [
        (SECOND, f"{FIRST[:-5]} noon. | | | {SECOND[4:]}", [(0, 4.5), (7.15, 11.5)]),
        (SECOND, f"{FIRST[:-5]} | | | A {SECOND[4:]}", [(0, 4.43), (7, 11.5)]),
        (f"ANN: {SECOND}", f"{FIRST} okay | | | {SECOND}", [(0, 4.5), (7.65, 12.5)]),
    ],
)
def test_a_slip_at_the_end_of_a_line_stays_on_its_side_of_the_pause(second, spoken, expected):
    assert spans(aligned(f"{FIRST}\n{second}", spoken)) == [pytest.approx(span, abs=0.01) for span in expected]


def test_short_lines_are_found_amid_speech_and_text_that_differ():
    found = aligned(
        "Good morning.\nThank you.\nGoodbye everyone.", f"Good morning. {OTHER} Thank you. {OTHER} Goodbye everyone."
    )
    assert spans(found) == [(0, 1), (6.5, 7.5), (13, 14)]
    assert spans(aligned(f"{OTHER}\nAbsolutely not.\n{OTHER}\n{FIRST}", f"| Absolutely not. | | {FIRST}"))[1] == (1, 2)


def test_a_line_with_no_match_is_always_reported():
    found = aligned(f"{FIRST}\n[door slams]\n{SECOND}", f"{FIRST} | Thank you. | {SECOND}")
    assert [notice.message for notice in found.notices] == ['The text has "[door slams]", but "Thank you." was heard.']


def test_any_kind_of_space_parts_words():
    assert len(aligned(FIRST.replace(" ", "\u00a0"), FIRST).segments[0].words) == 9


def test_an_unspaced_script_is_timed_by_its_letters():
    found = aligned("真っ昼間なのに、\n電球がともっていた。", "真昼間 なのに | 電球が 灯って いた")
    assert found.text == "真っ昼間なのに、\n電球がともっていた。"
    assert spans(found) == [(0, 1), (2, 3.5)]


def test_drifted_subtitles_come_out_in_time_with_their_lines():
    cue = "The river runs\npast the old mill at dawn."
    drifted = f"1\r\n00:01:00,000 --> 00:01:04,000\r\n{cue}\r\n\r\n2\r\n00:01:05,000 --> 00:01:09,000\r\n{SECOND}\r\n"
    expected = f"1\n00:00:01,000 --> 00:00:05,500\n{cue}\n\n2\n00:00:06,500 --> 00:00:11,000\n{SECOND}\n\n"
    assert aligned(drifted, f"| {FIRST} | {SECOND}").render("srt") == expected


@pytest.mark.parametrize("spoken", [f"{FIRST} {SECOND}", "", f"{FIRST} {SECOND} {THIRD} " * 50])
def test_the_wrong_script_is_an_error(spoken):
    with pytest.raises(DataError, match="not the text of this recording"):
        aligned(OTHER, spoken)


def test_an_hour_with_refrains_and_mistakes_is_timed_to_its_end():
    draw = random.Random(0)
    vocabulary = ["".join(draw.choices("abcdefghijklmnop", k=draw.randint(2, 8))) for _ in range(800)]
    lines = [FIRST if index % 3 else " ".join(draw.choices(vocabulary, k=9)) for index in range(900)]
    spoken = " | ".join(" ".join("x" if draw.random() < 0.1 else word for word in line.split()) for line in lines)
    starts = [start for start, _ in spans(aligned("\n".join(lines), spoken))]
    assert starts == pytest.approx([5.5 * index for index in range(900)], abs=1)


WORDS = st.lists(
    st.sampled_from(["a", "the", "mill.", "runs", "extraordinarily", "42", "—", "♪", "\n", "\n\n", "電球"])
)


@given(WORDS, WORDS, WORDS, WORDS)
def test_any_text_is_kept_whole_in_order_and_within_the_recording(before, after, said_before, said_after):
    text = " ".join([*before, FIRST, SECOND, THIRD, *after])
    found = aligned(text, " ".join([*said_before, FIRST, SECOND, THIRD, *said_after]))
    words = [word for segment in found.segments for word in segment.words]
    times = [0, *(time for word in words for time in (word.start, word.end)), found.duration]
    assert times == sorted(times)
    assert "".join(word.word for word in words).split() == text.split()
