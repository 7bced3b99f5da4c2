import dataclasses
import html
import itertools
import re
import unicodedata

import pytest
from hypothesis import given, settings, strategies as st

from shardwright.speech.transcript.render_options import RenderOptions
from shardwright.speech.transcript.writers import render
from tests.speech.transcript.test_writers import COUNTS, parse, transcript_of, transcripts, visible

MODES = st.builds(
    RenderOptions,
    broadcast=st.booleans(),
    max_line_width=st.none() | st.integers(1, 30),
    max_line_count=COUNTS,
    max_words_per_line=COUNTS,
)
UNSPACED = {
    "th": "เด็กๆไปโรงเรียนแต่เช้าเพราะวันนี้มีการแข่งขันกีฬาสีที่สนามใหญ่",
    "lo": "ເຈົ້າສະບາຍດີບໍ່ມື້ນີ້ພວກເຮົາຈະໄປຕະຫຼາດເຊົ້າ",
    "km": "ខ្ញុំស្រឡាញ់ភាសាខ្មែរហើយចង់រៀនសរសេរអក្សរឲ្យបានល្អ",
    "my": "မင်္ဂလာပါကမ္ဘာကြီးရေကျေးဇူးအများကြီးတင်ပါတယ်",
}


def spoken(text, start=0.0, pace=0.3):
    """Words at an even pace. A ~ is a pause of half a second."""
    words = []
    for word in text.split():
        length = 0.5 if word == "~" else pace
        words += [] if word == "~" else [(f" {word}", round(start, 3), round(start + length, 3))]
        start += length
    return words


def on_channels(*parts):
    """The transcripts as the channels of one."""
    segments = [dataclasses.replace(s, channel=channel) for channel, part in enumerate(parts) for s in part.segments]
    return dataclasses.replace(parts[0], segments=tuple(sorted(segments, key=lambda segment: segment.start)))


def cues_of(transcript, duration=100.0, **options):
    return parse(dataclasses.replace(transcript, duration=duration).render("srt", **options), "srt")


def in_turn(cues):
    return all(start < end for start, end, _ in cues) and all(a[1] <= b[0] for a, b in itertools.pairwise(cues))


@settings(max_examples=150)
@given(st.lists(transcripts(), min_size=1, max_size=3), MODES)
def test_in_every_mode_cues_come_in_turn_last_some_time_and_lose_no_text(parts, limits):
    transcript = on_channels(*parts) if len(parts) > 1 else parts[0]
    cues = parse(render(transcript, "vtt", limits), "vtt")
    assert in_turn(cues)
    shown = [""] * len(parts)
    for *_, lines in cues:
        label, text = re.fullmatch(r"(?:<v ch(\d)>)?([^<]*)", "".join(lines)).groups()
        assert (label is None) == (len(parts) == 1)
        shown[int(label or 0)] += visible(html.unescape(text))
    assert shown == [visible(part.text) for part in parts]

    highlighted = parse(render(transcript, "vtt", dataclasses.replace(limits, highlight_words=True)), "vtt")
    assert in_turn(highlighted)
    assert {re.sub("</?u>", "", "".join(lines)) for *_, lines in highlighted} == {"".join(lines) for *_, lines in cues}


@given(st.lists(st.tuples(st.floats(-1, 5), st.floats(-1, 5)), max_size=8), MODES)
def test_times_that_are_out_of_order_still_give_cues_in_turn(times, limits):
    transcript = transcript_of(*([(f" w{index}", start, end)] for index, (start, end) in enumerate(times)))
    cues = parse(render(transcript, "srt", limits), "srt")
    assert in_turn(cues)
    assert " ".join(line for *_, lines in cues for line in lines) == transcript.text


def test_a_cue_of_no_length_takes_the_silence_after_it_or_before_it_or_else_a_neighbours_time():
    times = [(1, 1), (5, 5), (5, 8), (8, 8), (8, 11)]
    cues = cues_of(transcript_of(*([(" a", start, end)] for start, end in times)))
    assert [cue[:2] for cue in cues] == [(1, 1.834), (4.64, 5.04), (5.04, 8), (8, 8.4), (8.4, 11)]


@pytest.mark.parametrize("text", UNSPACED.values(), ids=UNSPACED)
@pytest.mark.parametrize("words", ["none", "letters", "one"])
@pytest.mark.parametrize("broadcast", [False, True])
def test_unspaced_lines_keep_their_width_and_their_clusters(text, words, broadcast):
    row = [(text, 0, 6)] if words == "one" else [(letter, at / 10, (at + 1) / 10) for at, letter in enumerate(text)]
    for width in range(8, 20):
        cues = cues_of(transcript_of(row, timed=words != "none"), max_line_width=width, broadcast=broadcast)
        lines = [line for *_, lines in cues for line in lines]
        assert "".join(lines) == text
        assert max(map(len, lines)) <= width
        assert not any(unicodedata.category(line[0])[0] == "M" or line[0] in "ะาำๆະາຳ" for line in lines)
        assert not any(line[-1] in "เแโใไເແໂໃໄ\u17d2\u1039" for line in lines)


IN_PARTS = [
    " Dans| l|'avant| des| États|-Unis| aujourd|’hui| a|-t|-il| 10|\u00a0000| 3|,5|%",
    " la| col|·|lecció| de| Vie|\u0323\u0302t| Nam| und|/oder| E|-Mail",
    " кто|-нибудь| м|'яч| из|-за| צה|\"ל| می|\u200cروم| 학교|에서| भारत|-चीन",
    "spaces |after |the |words |l|'un |de |l|'autre",
]


@pytest.mark.parametrize("marked", IN_PARTS)
@pytest.mark.parametrize("timed", [False, True])
def test_a_word_that_was_timed_in_parts_stays_whole_under_every_option(marked, timed):
    transcript = transcript_of([(part, at, at + 1) for at, part in enumerate(marked.split("|"))], timed=timed)
    words = transcript.text.split(" ")
    shapes = [{"max_line_width": width, "max_line_count": 2} for width in range(1, 20)]
    for shape, broadcast in itertools.product([*shapes, {"max_words_per_line": 1}], [False, True]):
        lines = [line for *_, lines in cues_of(transcript, **shape, broadcast=broadcast) for line in lines]
        assert " ".join(lines).split(" ") == words
    assert len(cues_of(transcript, max_words_per_line=2)) == (len(words) + 1) // 2
    assert re.findall("<u>(.*)</u>", transcript.render("srt", highlight_words=True)) == words


WORDS = st.tuples(
    st.text("abC", min_size=1, max_size=14),
    st.sampled_from(["", "", "", ",", "."]),
    st.sampled_from([0, 0, 0, 0.3, 2, 9]),
    st.sampled_from([0, 0.1, 0.3, 1, 12]),
)


@given(st.lists(WORDS, min_size=1, max_size=80), st.booleans())
def test_broadcast_cues_keep_the_limits_and_are_brief_or_fast_only_for_want_of_room(words, timed):
    row = []
    now = 0
    for letters, mark, pause, length in words:
        row.append((f" {letters}{mark}", now + pause, now + pause + length))
        now += pause + length
    cues = cues_of(transcript_of(row, timed=timed), duration=now + 10, broadcast=True)
    for (start, end, lines), following in itertools.zip_longest(cues, cues[1:]):
        assert len(lines) <= 2
        assert max(map(len, lines)) <= 42
        assert end - start < 7.0005
        gap = following[0] - end if following else 10
        assert gap > 2 / 24
        if gap > 0.0845:
            assert end - start > max(5 / 6, sum(map(len, lines)) / 20) - 0.0005


@pytest.mark.parametrize(
    "marked",
    [
        "We left before the sun was up.|Then it rained for the rest of the day.",
        "When the ferry had finally/left the small harbour behind,|we went below deck and looked/for something to eat.",
        "we walked along the river/for most of the morning ~|and then we took the train/back into the old town",
        "They had all come to see Mr. Hale/and Dr. Watson at the station.",
        "Yes. I think that it was on Monday.",  # Alone, the first sentence would be gone too soon.
        "Vous venez avec nous demain ?|Non, je dois travailler toute la journée.",
    ],
)
def test_broadcast_breaks_at_sentences_then_clauses_then_pauses_with_even_lines(marked):
    cues = cues_of(transcript_of(spoken(re.sub("[|/]", " ", marked))), broadcast=True)
    assert "|".join("/".join(lines) for *_, lines in cues) == marked.replace(" ~", "")


@pytest.mark.parametrize("timed", [False, True])
def test_broadcast_breaks_japanese_at_its_punctuation_and_counts_its_characters_as_two(timed):
    marked = "今日はとても良い天気でしたので、/家族と一緒に公園へ行きました。|明日は雨が降るそうです。"
    row = [(letter, at / 6, (at + 1) / 6) for at, letter in enumerate(re.sub("[|/]", "", marked))]
    assert "|".join("/".join(cue[2]) for cue in cues_of(transcript_of(row, timed=timed), broadcast=True)) == marked


def test_a_fast_cue_stays_into_the_silence_but_not_past_the_next_cue_or_the_end(caplog):
    fast = "This sentence has just forty characters."
    transcript = transcript_of(*(spoken(fast, start, pace=0.2) for start in (0, 10, 11.5)))
    cues = cues_of(transcript, duration=13, broadcast=True)
    assert cues == [(0, 2, [fast]), (10, 11.416, [fast]), (11.5, 13, [fast])]
    (report,) = caplog.messages
    assert report.startswith("2 of 3 cues are too fast to read")
    assert report.endswith("at 00:10.000 (29), 00:11.500 (27).")


def test_a_width_and_a_count_override_broadcasts_own():
    transcript = transcript_of(spoken("one two six ten one two six ten one"))
    assert cues_of(transcript, broadcast=True, max_line_width=11, max_line_count=3)[0][2] == [
        "one two six",
        "ten one two",
        "six ten one",
    ]


@pytest.mark.parametrize(
    ("format", "content"),
    [
        ("txt", "[ch1] Hello?\n[ch0] Hi.\n"),
        ("tsv", "start\tend\ttext\tchannel\n0\t1000\tHello?\t1\n1000\t2000\tHi.\t0\n"),
        ("srt", "1\n00:00:00,000 --> 00:00:01,000\n[ch1] Hello?\n\n2\n00:00:01,000 --> 00:00:02,000\n[ch0] Hi.\n\n"),
        ("vtt", "WEBVTT\n\n00:00.000 --> 00:01.000\n<v ch1>Hello?\n\n00:01.000 --> 00:02.000\n<v ch0>Hi.\n\n"),
    ],
)
def test_each_format_labels_the_channel(format, content):
    call = on_channels(transcript_of([(" Hi.", 1, 2)]), transcript_of([(" Hello?", 0, 1)]))
    assert call.render(format) == call.render(format, max_line_width=40, max_line_count=2) == content


def test_an_interruption_is_shown_when_it_is_spoken():
    call = on_channels(transcript_of(spoken("a b c d e f g h", pace=1)), transcript_of([(" Yes.", 3.5, 4.5)]))
    cues = cues_of(call)
    assert [lines for *_, lines in cues] == [["[ch0] a b c d"], ["[ch1] Yes."], ["[ch0] e f g h"]]
    start, end, _ = cues[1]
    assert 3.5 <= start <= 4
    assert end - start > 0.83
    assert (cues[0][0], cues[2][1]) == (0, 8)


@pytest.mark.parametrize("broadcast", [False, True])
def test_a_label_counts_towards_the_width(broadcast):
    call = on_channels(transcript_of(spoken("one two six ten " * 4)))
    assert max(len(line) for cue in cues_of(call, max_line_width=16, broadcast=broadcast) for line in cue[2]) <= 16
