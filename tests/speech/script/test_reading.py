import pytest

from shardwright.errors import DataError, OptionError
from shardwright.speech.script.reading import MOST_CHARACTERS, read_script

TEXT = "Grüße, Welt\n\n- Ja."


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_alike_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "script.txt"
    path.write_text(f"\n{TEXT}  \n\n", encoding, newline=newline)
    assert read_script(path) == ([" Grüße,", " Welt", "\n\n- Ja."], [0, 2])


def test_webvtt_gives_its_cues_without_notes_or_styling(caplog):
    text = "WEBVTT\n\nNOTE hi\n\nfirst\n00:01.000 --> 00:02.000 line:0\n<i>Tom &amp; Ann</i>\nleft\n"
    assert read_script(text) == ([" Tom &", " Ann", "\nleft"], [0])
    assert "styling" in caplog.text


def test_a_cue_keeps_its_marks_of_direction():
    assert read_script("1\n00:00:01,000 --> 00:00:02,000\nשלום!\u200f\n").words == [" שלום!\u200f"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n...\n", "no words"),
        ("a.txt", "Grüße".encode("latin-1"), "not UTF-8"),
        ("a.srt", b"Hello.\n00:01.000 --> 00:02.000\nBye.", "before its first cue"),
        ("a.lrc", b"[00:01.00]Hello", "not plain text"),
        ("a.txt", b"a" * (MOST_CHARACTERS + 1), "Align it in parts"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_what_is_no_script_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_script(tmp_path / name)


def test_a_missing_file_and_a_list_are_refused(tmp_path):
    with pytest.raises(DataError, match="Cannot read"):
        read_script(tmp_path / "none.txt")
    with pytest.raises(OptionError, match="not a list"):
        read_script(["a line"])
