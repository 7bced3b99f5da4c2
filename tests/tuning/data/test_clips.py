import csv
import io
import json

import pytest
from hypothesis import given, strategies as st

from shardwright.errors import DataError
from shardwright.speech.audio import load_audio
from shardwright.tuning.data.checks import load_clip
from shardwright.tuning.data.clips import read_manifest
from shardwright.tuning.data.columns import Columns


def write(folder, name, text):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


def rows(folder, path=None, columns=None, fields=("text",)):
    manifest = read_manifest(path or folder, columns)
    assert not manifest.problems
    assert not manifest.doubts
    return [(clip.path.removeprefix(f"{folder}/"), *(getattr(clip, f) for f in fields)) for clip in manifest.clips]


@pytest.mark.parametrize(
    "text",
    [
        'file_name,text\na/1.wav,NA\n2.wav,007\n3.wav,"Oh, é"\n',
        "file_name;transcription\na/1.wav;NA\n2.wav;007\n3.wav;Oh, é",
        "sentence\tfile_name\nNA\ta/1.wav\n007\t2.wav\nOh, é\t3.wav\n",
        "file_name|text\na/1.wav|NA\n2.wav|007\n3.wav|Oh, é\n",
        '\ufeff File Name , TEXT\r\na\\1.wav, NA \r\n\r\n,\r\n2.wav,007\r\n3.wav, "Oh, é" \r\n',
        'sep=,\nText, audio and more\n\nfile_name,text,,\na/1.wav,NA,,\n2.wav,007\n3.wav,"Oh,\né",,\n',
        "file_name\ttext\r\na/1.wav\tNA\r\n2.wav\t007\r\n3.wav\tOh, é\r\n".encode("utf-16"),
        'file_name,text\na/1.wav,NA\n\ufeffFile name,Text\n2.wav,007\n3.wav,"Oh, é"\n',
        ',file_name,text\r0,a/1.wav,NA\r,file_name,text\r1,2.wav,007\r2,3.wav,"Oh, é"\r',
    ],
)
def test_a_table_as_users_save_it_gives_the_clean_rows(tmp_path, text):
    write(tmp_path, "metadata.csv", text)
    assert rows(tmp_path) == [("a/1.wav", "NA"), ("2.wav", "007"), ("3.wav", "Oh, é")]


def test_json_numbers_stay_as_written(tmp_path):
    write(tmp_path, "metadata.jsonl", '{"file_name": "a.wav", "text": 1.50, "label": 0, "language": "German"}\n\n')
    assert rows(tmp_path, fields=("text", "label", "language")) == [("a.wav", "1.50", "0", "de")]


def test_nemo_offsets_select_a_slice_and_a_lone_duration_cuts_nothing(tmp_path):
    lines = [
        {"audio_filepath": "/data/a.wav", "text": "x", "duration": 2.5, "offset": 10},
        {"audio_filepath": "b.wav", "text": "y", "duration": 2.5},
    ]
    for text in ("\n".join(map(json.dumps, lines)), json.dumps(lines, indent=2)):
        path = write(tmp_path, "train.json", text)
        assert rows(tmp_path, path, fields=("offset", "duration")) == [("/data/a.wav", 10, 2.5), ("b.wav", 0, None)]


def test_start_and_end_columns_select_a_slice(tmp_path):
    write(tmp_path, "metadata.csv", "file_name;start;end;text\na.wav;1,5;4;x\n")
    assert rows(tmp_path, fields=("offset", "duration")) == [("a.wav", 1.5, 2.5)]


def test_common_voice_quotes_are_text(tmp_path):
    (tmp_path / "clips").mkdir()
    text = 'client_id\tpath\tsentence\tlocale\n1\ta.mp3\t"Go\tzh-CN\n2\tb.mp3\t"Stop"\tsv-SE\n'
    path = write(tmp_path, "train.tsv", text)
    expected = [("clips/a.mp3", '"Go', "zh"), ("clips/b.mp3", '"Stop"', "sv")]
    assert rows(tmp_path, path, fields=("text", "language")) == expected
    with pytest.raises(DataError, match=r"Name the index.*train\.tsv"):
        read_manifest(tmp_path)


def test_ljspeech_gives_the_normalised_text(tmp_path):
    write(tmp_path, "metadata.csv", 'Title\nLJ1|"In 1455, text|"In fourteen fifty-five, text\nLJ2|Only this\n')
    assert rows(tmp_path) == [("wavs/LJ1.wav", '"In fourteen fifty-five, text'), ("wavs/LJ2.wav", "Only this")]


def test_librispeech_chapters_are_read_in_order(tmp_path):
    write(tmp_path, "2/7/2-7.trans.txt", "2-7-0 C\n")
    write(tmp_path, "1/5/1-5.trans.txt", "1-5-0 A B\r\n\r\n")
    assert rows(tmp_path) == [("1/5/1-5-0.flac", "A B"), ("2/7/2-7-0.flac", "C")]


def test_flags_name_the_columns(tmp_path):
    write(tmp_path, "metadata.csv", "Take,text,What was said,Tongue\na.wav,no,yes,fr\n")
    columns = Columns(audio="take", text="What was said", language="tongue")
    assert rows(tmp_path, columns=columns, fields=("text", "language")) == [("a.wav", "yes", "fr")]


def test_a_language_that_whisper_lacks_can_be_set_aside(tmp_path):
    write(tmp_path, "metadata.tsv", "path\tsentence\tlocale\na.mp3\tSaluton\teo\n")
    assert "--language-column none" in read_manifest(tmp_path).problems[0].cause
    assert rows(tmp_path, columns=Columns(language="none"), fields=("language",)) == [("a.mp3", None)]


def test_every_bad_row_is_listed_by_its_line(tmp_path):
    text = 'Title\nfile_name,text,language,offset\na.wav,"x\ny",en\nb.wav,one, two,en,1\n,x\nc.wav,x,Elvish\n'
    path = write(tmp_path, "metadata.csv", text + 'd.wav,"Hi" he said\ne.wav\nf.wav,x,en,"1,234"\ng.wav,x\n')
    manifest = read_manifest(path)
    assert [clip.row for clip in manifest.clips] == [3, 11]
    causes = ["5 cells", "no recording", "Elvish", "double quotes", "1 cells", "'1,234'"]
    for row, (problem, cause) in enumerate(zip(manifest.problems, causes, strict=True), 5):
        assert str(problem).startswith(f"{path}, row {row}: ")
        assert cause in problem.cause


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no recordings"),
        ("file_name,text\n", "lists no recordings"),
        ("file_name,words\na.wav,x\n", "'file_name', 'words'.*--text-column"),
        ("take,words\na.wav,x\n", "'take', 'words'.*--audio-column"),
        ("file_name,text,sentence\na.wav,x,y\n", "both 'text' and 'sentence'"),
        ("file_name,text,Text\na.wav,x,y\n", "two columns"),
        ('file_name,text\na.wav,"x\nb.wav,y\nc.wav,z"\n', "row 2 is not closed"),
        ('file_name,text\na.wav,"x\nb.wav,y\n', "row 2 is not closed"),
        ("file_name,text\na.wav,é\n".encode("cp1252"), "not UTF-8"),
        ("file_name,text\na.wav,x\ntext,file_name\ny,b.wav\n", "row 3 is a header with the columns in another order"),
        pytest.param("x" * 2_000_000, "a line has over", id="endless line"),
    ],
)
def test_an_unusable_index_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        read_manifest(write(tmp_path, "metadata.csv", text))


_LETTERS = st.characters(categories=("L", "M", "N", "P", "S")) | st.sampled_from(" ,;|\"'\\")


@given(
    texts=st.lists(st.text(_LETTERS, max_size=20).map(lambda text: " ".join(text.split())), min_size=1, max_size=5),
    delimiter=st.sampled_from([",", ";", "\t", "|", "json"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    start=st.sampled_from(["", "\ufeff", "\n\n"]),
)
def test_any_transcript_survives_any_dialect(tmp_path_factory, texts, delimiter, newline, quoting, start):
    folder = tmp_path_factory.mktemp("dialect")
    expected = [(f"{number}.wav", text) for number, text in enumerate(texts)]
    file = io.StringIO()
    if delimiter == "json":
        file.writelines(json.dumps({"file_name": name, "text": text}) + newline for name, text in expected)
    else:
        writer = csv.writer(file, delimiter=delimiter, lineterminator=newline, quoting=quoting)
        writer.writerows([("file_name", "text"), *expected])
    assert rows(folder, write(folder, "index.txt", start + file.getvalue())) == expected


@given(st.sampled_from(["", "file_name,text\n", '{"file_name":']), st.text('a,;|"\n\r\t\0{}[]:1', max_size=40))
def test_any_content_gives_rows_or_a_data_error(tmp_path_factory, start, rest):
    path = write(tmp_path_factory.mktemp("noise"), "metadata.csv", start + rest)
    try:
        manifest = read_manifest(path)
    except DataError as error:
        assert str(path) in str(error)
    else:
        assert manifest.clips or manifest.problems


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("start,duration", "1,2", (1, 2)),
        ("offset,end", "1,3", (1, 2)),
        ("start,end", "1", (1, None)),
        ("end", "3", (0, 3)),
    ],
)
def test_a_slice_may_be_given_by_any_of_its_ends_and_its_length(tmp_path, header, cells, expected):
    write(tmp_path, "metadata.csv", f"file_name,text,{header}\na.wav,x,{cells}\n")
    assert rows(tmp_path, fields=("offset", "duration")) == [("a.wav", *expected)]


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("start_time,end_time", "1,3", (1, 2)),
        ("Start (s),End (s)", "1,3", (1, 2)),
        ("startTime,stopTime", "00:01:01.5,00:01:03", (61.5, 1.5)),
        ("start,end", "1:02.5,1:04", (62.5, 1.5)),
        ("begin_ms,duration_ms", "1500,500", (1.5, 0.5)),
        ("segment_start,dur", "1,2", (1, 2)),
        ("offset,duration", ",2.6", (0, 2.6)),
        ("duration_ms", "500", (0, None)),
    ],
)
def test_a_slice_is_used_under_its_other_names(tmp_path, header, cells, expected, caplog):
    write(tmp_path, "metadata.csv", f"file_name,text,{header}\na.wav,x,{cells}\n")
    assert rows(tmp_path, fields=("offset", "duration")) == [("a.wav", *expected)]
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *((name, "1") for name in ("start_sample", "endFrame", "from", "timestamp", "lang_id", "speaker_language")),
        *((name, "1") for name in ("task_id", "channel", "translation", "corrected_text")),
        ("english", "This is what it means."),
        ("weight", "0"),
    ],
)
def test_a_column_that_may_matter_is_used_or_ignored_by_name(tmp_path, name, cell):
    write(tmp_path, "metadata.csv", f"file_name,text,gender,{name}\na.wav,x,f,\nb.wav,y,m,{cell}\n")
    assert len(rows(tmp_path, columns=Columns(ignore=(name,)))) == 2
    (doubt,) = read_manifest(tmp_path).doubts
    assert f"--ignore-column {name}." in doubt


@pytest.mark.parametrize(
    "others",
    [
        "client_id sentence_id sentence_domain up_votes down_votes age gender accents variant segment",
        "id num_samples raw_transcription gender lang_id lang_group_id",
        "speaker_id chapter_id text_original text_normalized title url source category original_full_path",
    ],
    ids=["Common Voice", "FLEURS", "audiobooks"],
)
def test_the_metadata_of_public_corpora_needs_no_flag(tmp_path, others):
    row = {name: 2 if name.endswith(("votes", "samples", "segment")) else "Some more words" for name in others.split()}
    write(tmp_path, "metadata.jsonl", json.dumps(row | {"path": "a.wav", "sentence": "x", "locale": "eng"}))
    assert rows(tmp_path, fields=("text", "language")) == [("a.wav", "x", "en")]


def test_a_file_that_is_its_slice_already_is_read_whole(tmp_path, example_speech):
    clip = example_speech / "clip-1.flac"
    whole = load_audio(clip)
    end = 1 + len(whole) / 16000
    write(tmp_path, "metadata.csv", f"file_name,text,begin_time,end_time\n{clip},x,1,{end}\n{clip},x,1,2\n")
    assert [len(load_clip(row)) for row in read_manifest(tmp_path).clips] == [len(whole), 16000]


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("a/1.wav|Go on now|0", "Go on now"),
        ("a/1.wav|Go on now|speaker_7", "Go on now"),
        ("a/1.wav|yes|12", "yes"),
        ("a/1.wav|12|Go on now", "Go on now"),
        ("a/1.wav|Dr. No came|Doctor No came", "Doctor No came"),
        ("a/1.wav|Go on now|Mary Ann", None),
        ("a/1.wav|yes|mary", None),
    ],
)
def test_a_speaker_is_not_taken_for_the_transcript(tmp_path, line, text):
    write(tmp_path, "metadata.csv", line)
    if text is None:
        with pytest.raises(DataError, match=r"could be the transcript.*file_name\|text\|speaker"):
            read_manifest(tmp_path)
    else:
        assert rows(tmp_path) == [("a/1.wav", text)]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"source_lang": "de", "target_lang": "de"}, ("de", "transcribe")),
        ({"source_lang": "de", "target_lang": "en", "taskname": "ast"}, ("de", "translate")),
        ({"language_code": "fr", "task": "Translate"}, ("fr", "translate")),
        ({"language": "ger"}, ("de", None)),
        ({"language": "fra_Latn"}, ("fr", None)),
        ({"source_lang": "en", "target_lang": "de"}, "translates only into English"),
        ({"text": "<|0.00|> a <|1.00|> b"}, "not in rising order around all of its words"),
        ({"text": "<|2.00|> a <|1.00|>"}, "not in rising order"),
    ],
)
def test_a_row_has_its_own_language_and_task_or_is_bad(tmp_path, fields, expected):
    write(tmp_path, "metadata.jsonl", json.dumps({"audio": {"path": "a.wav", "bytes": None}, "text": "x"} | fields))
    if isinstance(expected, str):
        assert expected in read_manifest(tmp_path).problems[0].cause
    else:
        assert rows(tmp_path, fields=("language", "task")) == [("a.wav", *expected)]


def test_an_unknown_task_is_not_taken_for_transcribing(tmp_path):
    write(tmp_path, "metadata.csv", "file_name,text,task\na.wav,x,summarize\n")
    assert "'summarize' are neither" in read_manifest(tmp_path).doubts[0]
    assert rows(tmp_path, columns=Columns(ignore=("task",))) == [("a.wav", "x")]


@pytest.mark.parametrize(
    "name", ["start-time.csv", "empty-offset.csv", "with-speaker.csv", "time-marks.csv", "nested-audio.jsonl"]
)
def test_real_awkward_indexes(real_speech, name):
    clips = read_manifest(real_speech / "awkward" / name).clips
    assert sum(len(load_clip(clip)) for clip in clips) / 16000 == pytest.approx(11, abs=0.01)
    assert clips[0].text.split()[0] == "And"
