import re

import pytest

from shardwright import DataError
from shardwright.tuning.data.clips import read_manifest
from shardwright.tuning.data.subtitles import read_cues
from tests.tuning.data.files import write_srt

CLEAN = [(1.0, 2.5, "Tom & I said {so}: 1 < 2."), (2.5, 4.0, "It was 1984"), (4.0, 6.0, "42")]

SAVED = {
    "bom and crlf.srt": "\ufeff1\r\n00:00:01,000 --> 00:00:02,500\r\nTom & I said\r\n{so}: 1 < 2.\r\n\r\n2\r\n"
    "00:00:02,500 --> 00:00:04,000\r\nIt was\r\n1984\r\n\r\n3\r\n00:00:04,000 --> 00:00:06,000\r\n42",
    "markup.srt": '1\n00:00:01,000 --> 00:00:02,500 X1:1 X2:2\n{\\an8}<font color="red">Tom & I</font> <i>said</i>'
    "\\N{so}: 1 < 2.\n\n2\n00:00:02.5 --> 00:00:04.0\n<B>It was 1984</B>\n\n3\n00:00:04,000 --> 00:00:06,000\n42\n\n"
    "4\n00:00:07,000 --> 00:00:08,000\n<i></i>\n",
    "overlaps, disorder and doubles.srt": "2\n00:00:02,500 --> 00:00:04,400\nIt was 1984\n\n1\n"
    "00:00:01,000 --> 00:00:02,700\nTom & I said {so}: 1 < 2.\n\n3\n00:00:04,000 --> 00:00:06,000\n42\n\n"
    "3\n00:00:04,000 --> 00:00:06,000\n42\n",
    "notes and names.vtt": "WEBVTT\nKind: captions\n\nSTYLE\n::cue { color: red }\n\n"
    "first\n00:01.000 --> 00:02.500 line:0\n"
    "<v Tom>Tom &amp; I said&nbsp;{so}: 1 &lt; 2.</v>\n\nNOTE not said\n\nsecond\n00:02.500 --> 00:04.000\n"
    "<c.loud>It was</c>\n1984\n\n3\n00:04.000 --> 00:06.000\n&lrm;42\n",
    "rolling.vtt": "WEBVTT\n\n00:00:01.000 --> 00:00:02.500\n \nTom &amp; I<00:00:01.500><c> said</c><00:00:02.000>"
    "<c> {so}: 1 &lt; 2.</c>\n\n00:00:02.490 --> 00:00:02.500\nTom &amp; I said {so}: 1 &lt; 2.\n \n\n"
    "00:00:02.500 --> 00:00:04.000\nTom &amp; I said {so}: 1 &lt; 2.\nIt was 1984\n\n"
    "00:00:04.000 --> 00:00:06.000\nIt was 1984\n42\n",
}
SAVED["spaces between cues.vtt"] = SAVED["notes and names.vtt"].replace("\n\n", "\n \n")
SAVED["double spaced.vtt"] = SAVED["notes and names.vtt"].replace("\n", "\r\r\n")
SAVED["double spaced.srt"] = SAVED["bom and crlf.srt"].replace("\r\n", "\r\r\n")
SAVED["no numbers.srt"] = re.sub(r"\d\r\n(?=00:)", "", SAVED["bom and crlf.srt"])
SAVED["double spaced with no numbers.srt"] = SAVED["no numbers.srt"].replace("\r\n", "\r\r\n")


def cues(path):
    return [cue[:3] for cue in read_cues(path)]


@pytest.mark.parametrize("name", SAVED)
def test_subtitles_as_people_save_them_give_the_clean_cues(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    assert cues(tmp_path / name) == CLEAN


@pytest.mark.parametrize(
    ("saved", "text"),
    [
        ("if a < b and c > d then < i >stop</ i>", "if a < b and c > d then stop"),
        ("cut&copy, Q&notes; &copy; &#233;", "cut&copy, Q&notes; © é"),
        ("one<BR>two", "one two"),
        (r"one\Ntwo\hthree", "one two three"),
        (r"Open C:\New or D:\home", r"Open C:\New or D:\home"),
        (r"in Users\Nick\Desktop", r"in Users\Nick\Desktop"),
        ("今日は天気が\nいいですね。\nはい\nOK", "今日は天気がいいですね。はい OK"),
        ("10:30:00 - 11:00:00", "10:30:00 - 11:00:00"),
    ],
)
def test_text_that_looks_like_markup_stays_and_a_line_break_adds_no_word(tmp_path, saved, text):
    assert cues(write_srt(tmp_path / "a.srt", [(0, 1, saved)])) == [(0, 1, text)]


@pytest.mark.parametrize(
    ("written", "seconds"),
    [("1:02:03,4", 3723.4), ("02:03.45", 123.45), ("00:00:01.118999", 1.118), ("100:00:00,001", 360000.001)],
)
def test_a_time_is_read_to_the_millisecond(tmp_path, written, seconds):
    (tmp_path / "a.srt").write_text(f"00:00,0 --> {written}\na\n")
    assert cues(tmp_path / "a.srt") == [(0, seconds, "a")]


@pytest.mark.parametrize("lines", [0, 4])
def test_words_that_are_really_said_again_stay(tmp_path, lines):
    said = [(0, 1, "No."), (1, 2, "No."), (2, 3, "No. Never."), *((n + 3, n + 4, f"Line {n}") for n in range(lines))]
    assert cues(write_srt(tmp_path / "a.srt", said)) == said


def in_a_row(texts):
    return [(second, second + 1, text) for second, text in enumerate(texts)]


@pytest.mark.parametrize(
    "texts",
    [
        ["No.", "No.\nI said no."],
        ["No.", "No. I said no.", "Yes.", "Yes. I said yes."],
        ["No.", "No. No.", "No. No. No."],
        ["Step 1: open it.", "Step 2: close it."],
        ["He said: go.", "She said: no.", "He said: why?", "She said: because."],
        ["Note: it is hot.", "So wait.", "It is 10:30 now."],
    ],
)
def test_words_that_only_look_like_rolling_or_like_a_speaker_stay(tmp_path, texts):
    assert cues(write_srt(tmp_path / "a.srt", in_a_row(texts))) == in_a_row(" ".join(t.split()) for t in texts)


@pytest.mark.parametrize(
    "texts",
    [
        ["one", "one\ntwo", "two\nthree: four"],
        ["one", "one two", "one two three: four"],
        ["Ann Lee: one", "José (he/him): two", "Speaker 3: three: four"],
        ["Ann Lee: one", "two", "Ann Lee: three: four"],
        ["ann.lee: one", "iPhone 2: two", "ann.lee: three: four"],
    ],
)
def test_rolled_lines_and_speakers_names_are_not_spoken(tmp_path, texts):
    assert cues(write_srt(tmp_path / "a.srt", in_a_row(texts))) == in_a_row(["one", "two", "three: four"])


def test_subtitles_in_utf_16_are_read(tmp_path):
    (tmp_path / "a.srt").write_text(SAVED["markup.srt"], "utf-16")
    assert cues(tmp_path / "a.srt") == CLEAN


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no cue with text"),
        (b"1\n00:00:01,000 --> 00:00:200,000\na\n", "cannot be read in line 2"),
        ("1\n00:00:01,000 --> 00:00:02,000\né\n".encode("cp1252"), "not UTF-8"),
        (b"1\n00:00:01,000 --> 00:00:02,000\na\n\n2\n00:00:03 --> 00:00:04\nb\n", "cannot be read in line 6"),
        ("1\n00:00:01,000 --> 00:00:02,000\na\n\n2\n00:00:03,000 → 00:00:04,000\nb\n".encode(), "read in line 6"),
        (b"1\n00:00:01,000 --> 00:00:02,000\na\n\n2\n00: 00: 03,000 -> 00: 00: 04,000\nb\n", "read in line 6"),
    ],
)
def test_unreadable_subtitles_are_a_bad_row(tmp_path, content, cause):
    (tmp_path / "a.mp3").touch()
    (tmp_path / "a.srt").write_bytes(content)
    assert cause in read_manifest(tmp_path).problems[0].cause


def test_subtitles_find_their_recordings_and_name_their_languages(tmp_path):
    (tmp_path / "more").mkdir()
    for name in ("talk.mp3", "talk.info.json", "v1.2.MP4", "more/a.wav", "more/alone.wav", "more/._a.srt"):
        (tmp_path / name).touch()
    for name in ("talk.de-DE.sdh.srt", "v1.2.srt", "more/a.srt", "more/a.vtt", "lost.srt"):
        write_srt(tmp_path / name, CLEAN)
    manifest = read_manifest(tmp_path)
    found = {clip.path.removeprefix(f"{tmp_path}/"): clip.language for clip in manifest.clips}
    assert (found, len(manifest.clips)) == ({"talk.mp3": "de", "v1.2.MP4": None, "more/a.wav": None}, 3)
    lost, alone = map(str, manifest.problems)
    assert "lost.srt, row 1: no recording" in lost
    assert "alone.wav, row 1: this recording has no subtitles" in alone


def test_subtitles_in_another_language_than_the_run_needs_are_not_taken(tmp_path):
    (tmp_path / "talk.mp3").touch()
    write_srt(tmp_path / "talk.deu.srt", CLEAN)
    assert "needs English text" in read_manifest(tmp_path, task="translate").problems[0].cause
    assert "is named as 'de', and --language is 'fr'" in read_manifest(tmp_path, language="fr").doubts[0]
    assert not read_manifest(tmp_path, language="de").doubts


def test_a_translation_is_never_taken_for_a_transcript_by_guess(tmp_path):
    (tmp_path / "talk.mp3").touch()
    for code, text in (("de", "Ja"), ("en", "Yes")):
        write_srt(tmp_path / f"talk.{code}.srt", [(0, 1, text)])
    with pytest.raises(DataError, match="Choose with --language"):
        read_manifest(tmp_path)
    for task, expected in ((None, ("Ja", "de")), ("translate", ("Yes", None))):
        (clip,) = read_manifest(tmp_path, language="de", task=task).clips
        assert (clip.timing.cues[0].text, clip.language) == expected
