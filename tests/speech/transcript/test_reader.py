import dataclasses
import json
import random
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from shardwright import DataError, Notice, Transcript, Turn
from shardwright.speech.transcript import edits, reader
from shardwright.speech.transcript.labels import with_speaker
from tests.speech.transcript.test_cues import spoken
from tests.speech.transcript.test_writers import transcript_of, transcripts

STORED = Path(__file__).parents[2] / "stored/v2"
FIRST = "We saw Mr Hail on Monday."
SECOND = "He was in good health."


def talk(timed=True):
    return transcript_of(spoken(FIRST, pace=0.5), spoken(SECOND, start=4, pace=0.5), timed=timed)


def said_by(transcript, *speakers):
    segments = tuple(map(with_speaker, transcript.segments, speakers))
    turns = tuple(Turn(start=each.start, end=each.end, speaker=each.speaker) for each in segments)
    return dataclasses.replace(transcript, segments=segments, turns=turns)


@pytest.fixture
def load(tmp_path):
    def load(content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (tmp_path / "talk.json").write_bytes(data)
        return Transcript.load(tmp_path / "talk.json")

    return load


def written(transcript, checksums=True):
    content = json.loads(transcript.render("json"))
    if not checksums:
        del content["checksum"]
        for segment in content["segments"]:
            segment.pop("checksums", None)
    return content


def timed_words(segment):
    return [(word.word, word.start, word.end) for word in segment.words]


@given(transcripts())
def test_what_was_saved_is_loaded(tmp_path_factory, transcript):
    path = tmp_path_factory.getbasetemp() / "saved.json"
    transcript.save(path)
    assert Transcript.load(path) == transcript


def test_speakers_turns_and_notices_are_loaded(load):
    notice = Notice(kind="lost", start=3.0, end=4.0, message="Gone.", channel=1)
    transcript = dataclasses.replace(said_by(talk(), "Speaker 1", "Zoë"), notices=(notice,))
    assert load(written(transcript)) == transcript


@pytest.mark.parametrize("name", ["transcript", "transcript-words"])
def test_the_json_of_the_last_release_gives_the_subtitles_that_it_gave(name, caplog):
    transcript = Transcript.load(STORED / f"{name}.json")
    assert transcript.render("srt") == (STORED / f"{name}.srt").read_text(encoding="utf-8")
    assert not caplog.messages


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_as_editors_save_it_is_the_same(load, encoding):
    transcript = transcript_of(spoken("Grüß Gott"))
    text = json.dumps(written(transcript), indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert load(f"\r\n{text}\r\n\r\n".encode(encoding)) == transcript


def correct(content, places):
    if "whole" in places:
        content["text"] = content["text"].replace("Hail", "Hale")
    if "segment" in places:
        content["segments"][0]["text"] = content["segments"][0]["text"].replace("Hail", "Hale").strip()
    if "word" in places:
        content["segments"][0]["words"][3]["word"] = "Hale"
    return content


@pytest.mark.parametrize("places", ["whole", "segment", "word", "whole segment word", "segment word", "whole word"])
def test_a_correction_counts_wherever_it_is_made_and_moves_no_word(load, caplog, places):
    transcript = load(correct(written(talk()), places))
    expected = transcript_of(spoken(FIRST.replace("Hail", "Hale"), pace=0.5), spoken(SECOND, start=4, pace=0.5))
    assert transcript.text == expected.text
    assert transcript.render("vtt", max_words_per_line=1) == expected.render("vtt", max_words_per_line=1)
    assert not caplog.messages


@pytest.mark.parametrize("places", ["whole", "segment", "whole segment"])
def test_a_correction_counts_in_a_file_without_words(load, caplog, places):
    assert load(correct(written(talk(timed=False)), places)).render("txt") == f"We saw Mr Hale on Monday.\n{SECOND}\n"
    assert not caplog.messages


@pytest.mark.parametrize("checksums", [False, True])
@pytest.mark.parametrize("places", ["segment", "whole segment"])
def test_a_corrected_segment_always_counts(load, checksums, places):
    segment = load(correct(written(talk(), checksums), places)).segments[0]
    assert (segment.words[3].word, segment.words[3].probability) == (" Hale", 1)
    assert segment.words[4].probability == 0.5


@pytest.mark.parametrize("places", ["whole", "word"])
def test_without_checksums_a_correction_that_is_not_taken_is_quoted(load, caplog, places):
    assert load(correct(written(talk(), checksums=False), places)).text == talk().text
    (warning,) = caplog.messages
    assert '"Hail" and not "Hale"' in warning


def test_of_different_corrections_the_segments_counts_and_the_other_is_quoted(load, caplog):
    content = correct(written(talk()), "segment")
    content["text"] = content["text"].replace("good", "poor")
    assert load(content).text == f"We saw Mr Hale on Monday. {SECOND}"
    assert '"good" and not "poor"' in caplog.text


def test_a_blanked_whole_text_deletes_nothing(load):
    assert load(written(talk()) | {"text": ""}) == talk()


def test_a_deleted_segment_stays_out_and_an_added_one_finds_its_place(load, caplog):
    content = written(talk())
    content["segments"] = [content["segments"][1], {"start": 1, "end": 2, "text": "Well."}]
    transcript = load(content)
    assert transcript.text == f"Well. {SECOND}"
    assert [segment.id for segment in transcript.segments] == [0, 1]
    assert not caplog.messages


def test_a_transcript_that_was_edited_in_python_keeps_the_edit_when_it_is_saved(load):
    first, second = talk().segments
    edited = dataclasses.replace(talk(), segments=(dataclasses.replace(first, text=" We left."), second))
    assert load(written(edited)).text == f"We left. {SECOND}"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" a c", [(" a", 0, 1), (" c", 4, 5)]),
        (" a xx yy c", [(" a", 0, 1), (" xx", 1, 1.5), (" yy", 1.5, 2), (" c", 4, 5)]),
        (" a b x c", [(" a", 0, 1), (" b", 1, 2), (" x", 2, 4), (" c", 4, 5)]),
        (" ab c", [(" ab", 0, 2), (" c", 4, 5)]),
        ("", []),
    ],
)
def test_new_words_take_the_time_of_what_they_replace(text, words):
    (segment,) = transcript_of([(" a", 0, 1), (" b", 1, 2), (" c", 4, 5)]).segments
    assert timed_words(edits.with_fitting_words(dataclasses.replace(segment, text=text))) == words


def test_an_unspaced_correction_leaves_the_other_words_whole():
    (segment,) = transcript_of([("今日", 0, 1), ("は", 1, 2), ("雨", 2, 3), ("です", 3, 4)]).segments
    edited = edits.with_fitting_words(dataclasses.replace(segment, text="今日は飴です"))
    assert timed_words(edited) == [("今日", 0, 1), ("は", 1, 2), ("飴", 2, 3), ("です", 3, 4)]


TEXTS = st.lists(st.sampled_from([" a", " b", " cd", "日", "本", ","]), max_size=8).map("".join)


@given(TEXTS, st.lists(TEXTS, min_size=1, max_size=4))
def test_no_edit_of_the_whole_text_loses_any_of_it(text, parts):
    assert "".join(edits.share_out(text, parts)).strip() == text.strip()


@pytest.mark.parametrize("checksums", [False, True])
@pytest.mark.parametrize(("start", "end"), [(4, 7.5), (4.2, 6.5), (20, 22.5), (5, 5.5)])
def test_a_segments_corrected_times_are_those_of_its_cue(load, checksums, start, end):
    content = written(talk(), checksums)
    content["segments"][1] |= {"start": start, "end": end}
    transcript = load(content)
    assert f"00:{start:06.3f} --> 00:{end:06.3f}\n{SECOND}" in transcript.render("vtt")
    times = [time for _, *span in timed_words(transcript.segments[1]) for time in span]
    assert times == sorted(times)


def test_a_segment_that_is_given_to_another_speaker_takes_its_words_and_its_turn(load):
    content = written(said_by(talk(), "Ann", "Ann"))
    content["segments"][1]["speaker"] = "Bob"
    assert load(content) == said_by(talk(), "Ann", "Bob")


def test_words_that_are_all_given_to_another_speaker_take_their_segment_and_its_turn(load):
    content = written(said_by(talk(), "Ann", "Ann"))
    for word in content["segments"][1]["words"]:
        word["speaker"] = "Bob"
    assert load(content) == said_by(talk(), "Ann", "Bob")


def test_an_edit_of_a_text_with_few_different_words_stays_in_its_segment():
    choices = random.Random(0).choices
    parts = ["".join(choices([" one", " two", " three", " four", " five"], k=8)) for _ in range(40)]
    edited = [*parts[:2], parts[2] + " well let me see now", *parts[3:]]
    assert edits.share_out("".join(edited), parts) == edited


def test_words_that_are_given_to_another_speaker_split_their_segment(load):
    content = written(said_by(talk(), "Ann", "Bob"))
    for word in content["segments"][0]["words"][4:]:
        word["speaker"] = "Bob"
    transcript = load(content)
    assert transcript.render("txt") == f"[Ann] We saw Mr Hail\n[Bob] on Monday.\n[Bob] {SECOND}\n"
    assert [(turn.speaker, turn.start) for turn in transcript.turns] == [("Ann", 0), ("Bob", 2), ("Bob", 4)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b'{"segments": [{}, ]}', "comma"),
        (b'{"segments": [\n{"text": "He said "no""}]}', r"line 2, column 20, near .*He said"),
        ('{"segments": [], "text": "Grüß"}'.encode("cp1252"), "not UTF-8"),
        (b'{"segments": []}\n{"segments": []}\n', "several transcripts"),
        (b'{"segments": [], "text": "a", "text": "b"}', '"text" twice'),
        (b"[" * 100_000, "nested too deeply"),
        ({"text": "Hello"}, 'no "segments"'),
        ({"segments": ["Hello"]}, "segment 1: this must be an object"),
        ({"segments": [{"start": 1.5, "end": 2}]}, r'segment 1 \(at 1.5 s\): "text" is missing'),
        ({"segments": [{"start": "0:01", "end": 2, "text": "a"}]}, '"start" must be a number, not "0:01"'),
        ({"segments": [{"start": float("nan"), "end": 2, "text": "a"}]}, '"start" must be seconds'),
        ({"segments": [{"start": 3, "end": 2, "text": "a"}]}, "before its start"),
        ({"segments": [{"start": 1, "end": 2, "text": "a", "speaker": 2}]}, '"speaker" must be text'),
        ({"segments": [{"start": 1, "end": 2, "text": "a", "words": [{"word": "a"}]}]}, 'word 1: "start" is missing'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named(load, content, message):
    with pytest.raises(DataError, match=message):
        load(content)


def test_a_file_over_the_limit_is_refused(load, monkeypatch):
    monkeypatch.setattr(reader, "_MOST_BYTES", 100)
    with pytest.raises(DataError, match="over the limit"):
        load(written(talk()))
