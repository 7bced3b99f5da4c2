import dataclasses
import html
import json
import re

import pytest
from hypothesis import given, strategies as st
from markdown_it import MarkdownIt

from shardwright import OptionError
from tests.speech.transcript.test_cues import cues_of, on_channels, spoken
from tests.speech.transcript.test_reader import said_by
from tests.speech.transcript.test_writers import read_by_ffmpeg, transcript_of, visible

TALK = said_by(transcript_of([(" Hi.", 0, 1)], [(" Yes?", 1, 2.5)]), "Speaker 1", "Speaker 2")


@pytest.mark.parametrize(
    ("format", "content"),
    [
        ("txt", "[Speaker 1] Hi.\n[Speaker 2] Yes?\n"),
        ("tsv", "start\tend\ttext\tspeaker\n0\t1000\tHi.\tSpeaker 1\n1000\t2500\tYes?\tSpeaker 2\n"),
        (
            "vtt",
            "WEBVTT\n\n00:00.000 --> 00:01.000\n<v Speaker 1>Hi.\n\n00:01.000 --> 00:02.500\n<v Speaker 2>Yes?\n\n",
        ),
        ("md", "**Speaker 1** (0:00:00): Hi.\n\n**Speaker 2** (0:00:01): Yes?\n"),
        (
            "rttm",
            "SPEAKER audio 1 0.000 1.000 <NA> <NA> Speaker_1 <NA> <NA>\n"
            "SPEAKER audio 1 1.000 1.500 <NA> <NA> Speaker_2 <NA> <NA>\n",
        ),
    ],
)
def test_each_format_labels_the_speaker(format, content):
    assert TALK.render(format) == content


@pytest.mark.parametrize("options", [{}, {"broadcast": True}, {"max_line_width": 42, "max_line_count": 2}])
def test_no_cue_holds_two_speakers(options):
    assert [lines for *_, lines in cues_of(TALK, **options)] == [["[Speaker 1] Hi."], ["[Speaker 2] Yes?"]]


@pytest.mark.parametrize(
    ("speakers", "names", "shown"),
    [
        (["Speaker 2", "Speaker 1"], ["Ann", "Bob"], ["Bob", "Ann"]),
        (["Speaker 1", "Speaker 2"], ["", "Bob"], ["Speaker 1", "Bob"]),
        (["Speaker 1", "Speaker 2"], ["Ann"], ["Ann", "Speaker 2"]),
        (["Zoe", "Speaker 1"], ["Ann", "Bob"], ["Bob", "Ann"]),
    ],
)
def test_names_go_to_segments_words_and_turns(speakers, names, shown):
    content = json.loads(said_by(TALK, *speakers).render("json", speaker_names=names))
    assert [segment["speaker"] for segment in content["segments"]] == shown
    assert [segment["words"][0]["speaker"] for segment in content["segments"]] == shown
    assert [turn["speaker"] for turn in content["turns"]] == shown


def test_channels_are_named_by_their_numbers_and_a_name_too_many_is_reported(caplog):
    call = on_channels(transcript_of([(" Hi.", 1, 2)]), transcript_of([(" Hello?", 0, 1)]))
    assert call.render("txt", speaker_names=["Ann", "Bob", "Cy"]) == "[Bob] Hello?\n[Ann] Hi.\n"
    assert "no speaker to be named Cy" in caplog.text
    assert call.render("rttm").startswith("SPEAKER audio 2 0.000 1.000 <NA> <NA> ch1 ")


@pytest.mark.parametrize(("format", "options"), [("rttm", {}), ("txt", {"speaker_names": ["Ann"]})])
def test_what_needs_speakers_is_refused_without_them(format, options):
    with pytest.raises(OptionError, match="--diarize"):
        transcript_of([(" Hi.", 0, 1)]).render(format, **options)


def test_a_name_stays_text():
    name = "=<i>A\n--> &amp; {\\an8}"
    named = {format: TALK.render(format, speaker_names=[name]) for format in ("srt", "vtt", "tsv", "rttm")}
    assert read_by_ffmpeg(named["srt"], "srt")[0] == "[=<i>A --> &amp; {\\an8}] Hi."
    assert html.unescape(re.search("<v ([^<>\n]*)>Hi", named["vtt"])[1]) == name.replace("\n", " ")
    assert named["tsv"].splitlines()[1].endswith("\t\u2060=<i>A --> &amp; {\\an8}")
    assert len(named["rttm"].splitlines()[0].split()) == 10


def test_paragraphs_end_at_pauses_and_when_they_are_long():
    rows = [("One.", 0), ("Two", 1), ("three.", 4), ("Four", 7), ("five.", 3700), ("word " * 130, 3701), ("end.", 3740)]
    transcript = transcript_of(*(spoken(text, start) for text, start in rows), spoken("Next.", 3741))
    paragraphs = transcript.render("md").split("\n\n")
    assert paragraphs[:2] == ["(0:00:00) One. Two three.", "(0:00:07) Four"]
    assert paragraphs[2:] == [f"(1:01:40) five. {'word ' * 130}end.", "(1:02:21) Next.\n"]


def doubting(transcript, doubts):
    (segment,) = transcript.segments
    pairs = zip(segment.words, doubts, strict=True)
    words = tuple(dataclasses.replace(word, probability=0.1 if doubt else 0.9) for word, doubt in pairs)
    return dataclasses.replace(transcript, segments=(dataclasses.replace(segment, words=words),))


def test_doubted_words_are_in_italics_if_that_is_asked_for():
    transcript = doubting(transcript_of(spoken('We saw "Mr Hail," then.')), [0, 0, 1, 1, 0])
    assert transcript.render("md", mark_doubts=True) == '(0:00:00) We saw "*Mr Hail*," then.\n'
    assert "*" not in transcript.render("md")
    with pytest.raises(OptionError, match="--word-timestamps"):
        transcript_of(spoken("We"), timed=False).render("md", mark_doubts=True)


MARKUP = [*"*_`\\<>[]()!#&~$|:-日a1 \n", "**", "<b>", "&amp;", "&#42;", "[x](y)", "<http://a.b>", "\n\n# ", "\u3000"]
TEXTS = st.lists(st.sampled_from(MARKUP), min_size=1, max_size=4).map("".join)


@given(st.lists(st.tuples(TEXTS, st.booleans()), min_size=1, max_size=6), TEXTS)
def test_a_markdown_reader_shows_the_text_that_was_written(words, name):
    transcript = transcript_of([(text, at, at + 1) for at, (text, _) in enumerate([("a", 0), *words])])
    transcript = said_by(doubting(transcript, [0, *(doubt for _, doubt in words)]), f"{name}x{name}")
    page = MarkdownIt().enable(["strikethrough", "table"]).render(transcript.render("md", mark_doubts=True))
    label, text = re.fullmatch(r"<p><strong>([^<]*)</strong> \(0:00:00\): (.*)</p>\n", page).groups()
    assert visible(html.unescape(label)) == visible(f"{name}x{name}")
    assert "<" not in (text := re.sub("</?em>", "", text))
    assert visible(html.unescape(text)) == visible(transcript.text)
