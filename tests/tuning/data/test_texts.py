import csv
import json

import pytest

from shardwright.errors import DataError
from shardwright.tuning.data.columns import Columns
from shardwright.tuning.data.texts import read_texts

CHAT = [{"role": "user", "content": "Grüß dich"}, {"role": "assistant", "content": "007"}]


def read(folder, name, content, encoding="utf-8", **columns):
    if not isinstance(content, str):
        content = "".join(json.dumps(row) + "\n" for row in content)
    (folder / name).write_bytes(content.encode(encoding))
    return read_texts(folder / name, Columns(**columns))


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.csv", 'text,category\n"Über, 1e3",007\nNA,None\n', "utf-8"),
        ("a.csv", " Text ;Label\r\nÜber, 1e3; 007\r\n\r\nNA;None\r\n", "utf-8-sig"),
        ("a.tsv", "id\tsentence\tintent\n1\tÜber, 1e3\t007\n2\tNA\tNone", "utf-8"),
        ("a.jsonl", [{"text": "Über, 1e3", "label": "007"}, {"label": "None", "text": "NA"}], "utf-8"),
    ],
)
def test_labelled_texts_stay_text_however_they_were_saved(tmp_path, name, content, encoding):
    found = read(tmp_path, name, content, encoding)
    assert [(row.text, row.label) for row in found.rows] == [("Über, 1e3", "007"), ("NA", "None")]
    assert not found.problems


def test_the_columns_say_what_is_learned(tmp_path):
    assert read(tmp_path, "a.jsonl", [{"messages": CHAT, "source": "x"}]).rows[0].messages == CHAT
    assert read(tmp_path, "a.jsonl", [{"prompt": "a", "completion": "b"}]).rows[0].kind == "targets"
    assert [row.text for row in read(tmp_path, "a.txt", 'One, "two".\n\nThree\n').rows] == ['One, "two".', "Three"]
    both = [{"text": "a", "label": 0, "summary": "b"}]
    assert read(tmp_path, "a.jsonl", both, label="label").rows[0][:3] == ("a", "0", None)
    assert read(tmp_path, "a.jsonl", both, target="summary").rows[0][:3] == ("a", None, "b")
    with open(tmp_path / "chat.csv", "w", newline="") as file:
        csv.writer(file).writerows([["messages"], [json.dumps(CHAT)]])
    assert read_texts(tmp_path / "chat.csv", Columns()).rows[0].messages == CHAT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label,summary\na,b,c\n", "--label-column or --target-column"),
        ("instruction,input,output\na,b,c\n", "'instruction' looks like part of the input"),
        ("question,passage,label\na,b,c\n", "'passage' looks like part of the input"),
        ("system_prompt,question,response\na,b,c\n", "'system_prompt' looks like part of the input"),
        ("system,messages\na,[]\n", "'system' looks like part of the input"),
        ("text,prompt\na,b\n", "--text-column"),
        ("file_name,text\na.wav,b\n", "lists recordings"),
        ("text,label\n", "no rows"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, "a.csv", content)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": CHAT[:1]}, "'assistant'"),
        ({"messages": ["hello"]}, "message 1 is not like"),
        ({"messages": "hello"}, "not a list"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}, CHAT[1]]}, "not text"),
        ({"text": " ", "label": "a"}, "no text"),
        ({"text": "a", "label": None}, "no label"),
        ({"text": "\ud83d", "label": "a"}, "surrogate"),
    ],
)
def test_a_bad_row_is_named_and_the_others_are_kept(tmp_path, row, message):
    good = {"messages": CHAT} if "messages" in row else {"text": "a", "label": "b"}
    found = read(tmp_path, "a.jsonl", [good, row, good])
    assert [each.row for each in found.rows] == [1, 3]
    assert len(found.problems) == 1
    assert message in str(found.problems[0])


def test_naming_one_part_of_the_input_does_not_drop_the_other(tmp_path):
    with pytest.raises(DataError, match="--ignore-column input"):
        read(tmp_path, "a.csv", "instruction,input,output\na,b,c\n", text="instruction")


def test_a_quote_that_a_later_row_closes_does_not_merge_rows(tmp_path):
    with pytest.raises(DataError, match="swallows the rows to 4"):
        read(tmp_path, "a.tsv", 'sentence\tlabel\n"Awful.\tneg\nDull.\tneg\nA triumph."\tpos\n')
    assert read(tmp_path, "a.tsv", 'sentence\tlabel\n"One.\nTwo."\tneg\n').rows[0].text == "One.\nTwo."


def test_a_long_cell_is_read(tmp_path):
    assert len(read(tmp_path, "a.csv", f'text,label\n"{"a" * 150_000}",b\n').rows[0].text) == 150_000
