import csv
import dataclasses
import html
import io
import json
import re
import unicodedata

import av
import pytest
from hypothesis import example, given, settings, strategies as st

from shardwright import OptionError, Segment, Transcript, Word
from shardwright.speech.transcript.render_options import RenderOptions
from shardwright.speech.transcript.writers import render

MEASURES = {"temperature": 0.0, "avg_logprob": -0.25, "compression_ratio": 1.5, "no_speech_prob": 0.125}
CLOCKS = {"srt": r"(\d\d+):(\d\d):(\d\d),(\d{3})", "vtt": r"(?:(\d\d+):)?(\d\d):(\d\d)\.(\d{3})"}
AWKWARD = [
    "\n",
    "\r\n",
    "\n\n",
    "\t",
    " ",
    "-->",
    "-",
    ">",
    "<i>",
    "<",
    "&amp;",
    '"',
    "{\\an8}",
    "\0",
    "\u2028",
    "日本",
]
TEXTS = st.lists(
    st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8", exclude_characters="\u2060"), max_size=5),
    max_size=4,
).map("".join)
COUNTS = st.none() | st.integers(1, 4)
LIMITS = st.builds(
    RenderOptions, max_line_width=st.none() | st.integers(1, 30), max_line_count=COUNTS, max_words_per_line=COUNTS
)


def transcript_of(*rows, timed=True):
    """Each row is a segment, as a list of (text, start, end)."""
    segments = []
    for row in rows:
        words = tuple(Word(word=text, start=start, end=end, probability=0.5) for text, start, end in row)
        place = {"id": len(segments), "seek": 0, "start": words[0].start, "end": words[-1].end}
        text = "".join(word.word for word in words)
        segments.append(Segment(**place, text=text, tokens=(1, 2), words=words if timed else None, **MEASURES))
    text = "".join(segment.text for segment in segments).strip()
    return Transcript(text=text, segments=tuple(segments), language="en", duration=3.0)


@st.composite
def transcripts(draw):
    rows, now = [], draw(st.sampled_from([0, 59.9996, 3599.5, 400_000]))
    for texts in draw(st.lists(st.lists(TEXTS, min_size=1, max_size=5), max_size=4)):
        rows.append([])
        for text in texts:
            start = now + draw(st.sampled_from([0, 0.2, 5]))
            now = start + draw(st.sampled_from([0, 0.0004, 0.7]))
            rows[-1].append((text, start, now))
    return transcript_of(*rows, timed=draw(st.booleans()))


def parse(content, format):
    """Cues as (start, end, lines), read as strictly as a player might."""
    *blocks, rest = content.split("\n\n")
    assert rest == ""
    assert content.splitlines() == content.split("\n")[:-1]
    assert format == "srt" or blocks.pop(0) == "WEBVTT"
    cues = []
    for number, block in enumerate(blocks, 1):
        lines = block.split("\n")
        assert format == "vtt" or lines.pop(0) == str(number)
        fields = [int(field or 0) for field in re.fullmatch(" --> ".join([CLOCKS[format]] * 2), lines.pop(0)).groups()]
        assert lines
        assert all(line.strip() and "-->" not in line for line in lines)
        assert all(part[1] < 60 and part[2] < 60 for part in (fields[:4], fields[4:]))
        cues.append((*(h * 3600 + m * 60 + s + ms / 1000 for h, m, s, ms in (fields[:4], fields[4:])), lines))
    return cues


def visible(text):
    return "".join(char for char in text if not char.isspace() and unicodedata.category(char) != "Cc")


@pytest.mark.parametrize(
    ("format", "content"),
    [
        ("txt", "Good day.\n"),
        ("srt", "1\n00:00:00,000 --> 00:00:02,500\nGood day.\n\n"),
        ("vtt", "WEBVTT\n\n00:00.000 --> 00:02.500\nGood day.\n\n"),
        ("tsv", "start\tend\ttext\n0\t2500\tGood day.\n"),
    ],
)
@pytest.mark.parametrize("timed", [False, True])
def test_each_format_is_written_as_openai_whisper_writes_it(format, content, timed):
    assert render(transcript_of([(" Good", 0, 1), (" day.", 1, 2.5)], timed=timed), format) == content


def test_json_has_openai_whispers_fields_and_words_only_when_asked_for():
    segment = {"id": 0, "seek": 0, "start": 0, "end": 1, "text": " Grüß", "tokens": [1, 2], **MEASURES}
    plain, timed = (render(transcript_of([(" Grüß", 0, 1)], timed=timed), "json") for timed in (False, True))
    assert "Grüß" in plain
    whole = {"text": "Grüß", "language": "en", "language_probability": None, "duration": 3.0, "notices": []}
    assert json.loads(plain) == {**whole, "segments": [segment], "checksum": "0856641c"}
    assert json.loads(timed)["segments"][0]["words"] == [{"word": " Grüß", "start": 0, "end": 1, "probability": 0.5}]


@given(transcripts(), LIMITS, st.sampled_from(["srt", "vtt"]))
def test_no_text_breaks_a_cue_and_none_is_lost(transcript, limits, format):
    cues = parse(render(transcript, format, limits), format)
    times = [time for start, end, _ in cues for time in (start, end)]
    assert times == sorted(times)
    assert all(len(lines) <= (limits.max_line_count or len(lines)) for *_, lines in cues)
    lines = [line for *_, lines in cues for line in lines]
    assert not any(re.search(r"<[/a-z]|\{\\" if format == "srt" else "<", line) for line in lines)
    if format == "vtt":
        assert visible("".join(map(html.unescape, lines))) == visible(transcript.text)
    else:  # It has no escapes, so markup gains an invisible character.
        assert visible("".join(lines)).replace("\u2060", "") == visible(transcript.text)


MARKUP = ["<", ">", "<3", " y ", "< b >", "</", "<br>", "<font color=red>", "{", "}", "{y:i}", "{C:$0}", "{\\an8}"]
MARKUP += ["\\", "N", "n", "h", "&", "lt;", "&#60;", "--", "-->", "7", " ", "NOTE", "00:00:01,000 --> 00:00:02,000"]


def read_by_ffmpeg(content, format):
    """The text that each cue shows. FFmpeg gives SubStation events, whose own codes are undone here."""
    with av.open(io.BytesIO(content.encode()), format={"vtt": "webvtt"}.get(format, format)) as file:
        events = [event.ass.decode() for packet in file.demux() if packet.size for event in packet.decode()]
    texts = (event.split(",", 8)[8].replace("\\{{}", "{\u2060") for event in events)
    return [re.sub(r"\{\\[^}]*\}|\\[Nnh]", " ", text).replace("\u2060", "") for text in texts]


@settings(max_examples=200)
@given(
    st.lists(st.lists(st.sampled_from(MARKUP), min_size=1, max_size=7), min_size=1, max_size=3),
    st.sampled_from([{}, {"max_line_width": 3}, {"highlight_words": True}]),
    st.sampled_from(["srt", "vtt"]),
)
@example([["I ", "<3", " y ", ">", " x"], ["{y:i}", "so"], ["C:", "\\", "New"], ["7"]], {}, "srt")
def test_ffmpeg_reads_back_the_text_that_was_written(rows, options, format):
    transcript = transcript_of(
        *([(text, at, at + 1) for at, text in enumerate(row, 9 * n)] for n, row in enumerate(rows))
    )
    if expected := [visible(segment.text) for segment in transcript.segments if segment.text.strip()]:
        shown = list(map(visible, read_by_ffmpeg(transcript.render(format, **options), format)))
        if "highlight_words" in options:  # A cue comes again for each of its words.
            assert set(shown) == set(expected)
        else:
            assert shown == expected


def test_no_format_holds_a_control_character():
    transcript = transcript_of([(" a\x1b[2J\x9b2J\x7f\x07", 0, 1)])
    for format in ("txt", "srt", "vtt", "tsv", "json", "md"):
        assert not re.search("[\x1b\x9b\x7f\x07]", transcript.render(format))
    assert json.loads(transcript.render("json"))["text"] == transcript.text


@given(transcripts(), st.sampled_from(["srt", "vtt"]))
def test_highlighting_underlines_at_most_one_word_and_breaks_no_cue(transcript, format):
    cues = parse(render(transcript, format, RenderOptions(highlight_words=True, max_line_width=8)), format)
    assert all("".join(lines).count("<u>") == "".join(lines).count("</u>") <= 1 for *_, lines in cues)


@given(st.lists(st.text("ab", min_size=1, max_size=12), min_size=1, max_size=30), LIMITS, st.booleans())
def test_lines_keep_their_limits_unless_one_word_is_wider(words, limits, timed):
    transcript = transcript_of([(f" {word}", index, index + 1) for index, word in enumerate(words)], timed=timed)
    lines = [line for *_, lines in parse(render(transcript, "srt", limits), "srt") for line in lines]
    assert " ".join(lines).split(" ") == words
    for line in lines:
        assert len(line) <= (limits.max_line_width or len(line)) or " " not in line
        assert line.count(" ") < (limits.max_words_per_line or len(words))


@given(transcripts())
def test_no_text_breaks_a_row_a_line_or_json(transcript):
    segments = [segment for segment in transcript.segments if visible(segment.text)]
    _, *rows = csv.reader(io.StringIO(render(transcript, "tsv"), newline=""), delimiter="\t")
    assert [(int(start), int(end), visible(re.sub("^\u2060(?=[-+=@])", "", text))) for start, end, text in rows] == [
        (round(segment.start * 1000), round(segment.end * 1000), visible(segment.text)) for segment in segments
    ]
    assert list(map(visible, render(transcript, "txt").splitlines())) == [visible(s.text) for s in segments]
    assert json.loads(render(transcript, "json"))["text"] == transcript.text


def test_cues_fill_across_segments_but_not_across_a_pause():
    transcript = transcript_of([(" one", 0, 1), (" two", 1, 2)], [(" three", 2, 3)], [(" four", 9, 10)])
    cues = parse(render(transcript, "vtt", RenderOptions(max_line_width=7, max_line_count=3)), "vtt")
    assert cues == [(0, 3, ["one two", "three"]), (9, 10, ["four"])]


def test_each_word_is_underlined_while_it_is_spoken():
    cues = parse(render(transcript_of([(" a", 0, 1), (" b", 2, 3)]), "srt", RenderOptions(highlight_words=True)), "srt")
    assert cues == [(0, 1, ["<u>a</u> b"]), (1, 2, ["a b"]), (2, 3, ["a <u>b</u>"])]


def test_japanese_is_wrapped_without_spaces():
    content = render(transcript_of([("今日は晴れです。", 0, 4)], timed=False), "srt", RenderOptions(max_line_width=4))
    assert parse(content, "srt") == [(0, 4, ["今日は晴", "れです。"])]


def test_a_limit_of_zero_is_refused():
    with pytest.raises(OptionError, match="max_line_width"):
        RenderOptions(max_line_width=0)


@pytest.mark.parametrize("text", ["- Yes.", "=1+1", "+44 20", "@home"])
def test_a_spreadsheet_finds_no_formula_in_a_tsv(text):
    assert render(transcript_of([(f" {text}", 0, 1)]), "tsv").endswith(f"\t\u2060{text}\n")


def test_json_has_a_segments_language_and_channel_where_they_are_known():
    transcript = transcript_of([(" Ja", 0, 1)])
    segment = dataclasses.replace(transcript.segments[0], language="de", channel=0)
    content = json.loads(dataclasses.replace(transcript, segments=(segment,), language=None).render("json"))
    assert (content["language"], content["segments"][0]["language"], content["segments"][0]["channel"]) == (
        None,
        "de",
        0,
    )


def test_the_spaces_around_a_word_are_not_underlined():
    assert "\n<u>a</u>\n" in transcript_of([(" a\n", 0, 1)]).render("vtt", highlight_words=True)


def test_an_edited_segment_is_shown_as_edited():
    transcript = transcript_of([(" Mr", 0, 1), (" Hail", 1, 2)])
    edited = dataclasses.replace(transcript.segments[0], text=" Mr Hale")
    assert parse(dataclasses.replace(transcript, segments=(edited,)).render("srt"), "srt") == [(0, 2, ["Mr Hale"])]


@pytest.mark.parametrize(
    ("texts", "line"), [(("To the", "market."), "To the market."), (("今日は", "晴れ"), "今日は晴れ")]
)
def test_edited_segments_that_share_a_line_keep_their_words_apart(texts, line):
    transcript = transcript_of([(" a", 0, 1)])
    edited = [dataclasses.replace(transcript.segments[0], text=t, start=n, end=n + 1) for n, t in enumerate(texts)]
    rendered = dataclasses.replace(transcript, segments=tuple(edited)).render("srt", broadcast=True)
    assert [lines for _, _, lines in parse(rendered, "srt")] == [[line]]


def test_save_takes_its_format_from_the_suffix_and_expands_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    transcript = transcript_of([(" Grüß", 0, 1), (" Gott", 1, 2)])
    transcript.save("~/talks/a.VTT", max_line_width=4)
    assert (tmp_path / "talks/a.VTT").read_bytes().decode() == "WEBVTT\n\n00:00.000 --> 00:02.000\nGrüß\nGott\n\n"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.docx", {}, r"\.txt, \.srt"),
        ("a.srt", {"width": 4}, "max_line_width"),
        ("a.srt", {"broadcast": "no"}, "True"),
    ],
)
def test_save_refuses_a_mistake_and_writes_nothing(tmp_path, name, options, message):
    with pytest.raises(OptionError, match=message):
        transcript_of([(" a", 0, 1)]).save(tmp_path / name, **options)
    assert not any(tmp_path.iterdir())
