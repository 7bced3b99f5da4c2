import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwright.errors import DataError
from shardwright.tuning.data.checks import require_rows
from shardwright.tuning.data.columns import Columns
from shardwright.tuning.data.labels import label_doubts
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
        ("a.txt", "text\tlabel\r\nÜber, 1e3\t007\r\nNA\tNone\r\n", "utf-16"),
        ("a.txt", [{"text": "Über, 1e3", "label": "007"}, {"label": "None", "text": "NA"}], "utf-8"),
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
        ("message,type\n" + "Hello,greeting\n" * 29 + "Why,question\nBye,greeting\n", "are 'message', 'type'"),
        ("message,type\nWhy,question\nBye,greeting\n", "are 'message', 'type'"),
        ("message,type\nHi,greeting\n\nWhy,question\nBye,greeting\n", "are 'message', 'type'"),
        ("message,type\nHi,greeting\nsentence,label\nBye,greeting\n", "are 'message', 'type'"),
        ("Hello\nGood day\nquestion\nBye\n", "the columns are 'Hello'"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, "a.csv", content)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": CHAT[:1]}, "'assistant'"),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0}]}, "whose weight is not 0"),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0.5}]}, "has the weight 0.5"),
        ({"messages": [CHAT[0], CHAT[1] | {"loss_mask": 0}]}, "has the loss_mask 0"),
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


def test_a_row_that_names_more_columns_than_the_header_is_a_row(tmp_path):
    found = read(tmp_path, "a.csv", "text,type\nHello,greeting\ninput,question\n", label="type")
    assert [row.text for row in found.rows] == ["Hello", "input"]


def test_spaces_at_a_lines_end_stay_within_quotes(tmp_path):
    found = read(tmp_path, "a.csv", 'label,text\na,"One  \n""Two""  \nThree " \nb,Four \n')
    assert [row.text for row in found.rows] == ['One  \n"Two"  \nThree ', "Four"]


def test_a_long_list_in_json_is_read(tmp_path):
    assert len(read(tmp_path, "a.json", json.dumps([{"text": "a" * 1000}] * 1100)).rows) == 1100


def test_a_wrong_schema_is_told_once(tmp_path):
    with pytest.raises(DataError, match="--text-column") as refusal:
        read(tmp_path, "a.jsonl", [{"body": "a"}] * 20)
    assert str(refusal.value).count("'body'") == 1
    with pytest.raises(DataError, match="19 more rows") as refusal:
        require_rows([read(tmp_path, "a.jsonl", [{"messages": [{"from": "human", "value": "a"}]}] * 20)])
    assert str(refusal.value).count("is not like") == 1
    assert "--skip-bad-rows" not in str(refusal.value)


@pytest.mark.parametrize("content", ["Good.\tyes\nBad.\tno\n", "so glad;joy\nso low;sad\nup;joy\n", '{"body": "a"}\n'])
def test_a_txt_with_cells_is_plain_text_only_if_the_user_says_so(tmp_path, content):
    with pytest.raises(DataError, match="--plain-text"):
        read(tmp_path, "a.txt", content)
    assert [row.text for row in read(tmp_path, "a.txt", content, plain_text=True).rows] == content.splitlines()


@pytest.mark.parametrize(
    "content",
    [
        "Yes, I do.\nNo, not I.\nWell, 1,000.\n",
        "\tIndented.\n\tToo.\n",
        "{Sic} it is.\n",
        "One\nQuestion, answer\nThe end.\n",
    ],
)
def test_prose_is_no_table(tmp_path, content):
    assert [row.text for row in read(tmp_path, "a.txt", content).rows] == content.splitlines()


@pytest.mark.parametrize(
    ("rows", "unused"),
    [
        ([{"text": "a", "translation": "b"}], ["translation"]),
        ([{"text": "a", "stars": 5, "topic": "b"}], ["stars", "topic"]),
        ([{"prompt": "a", "chosen": "b", "rejected": "c"}], ["chosen", "rejected"]),
        ([{"messages": CHAT, "label": True}, {"messages": CHAT, "label": False}], ["label"]),
        ([{"messages": CHAT, "rejected": CHAT}], ["rejected"]),
        ([{"text": "a", "label": "b", "aspect": ""}, {"text": "a", "label": "b", "aspect": "c"}], ["aspect"]),
        ([{"question": "a", "answer": "b", "choices": ["b", "c"]}], ["choices"]),
        ([{"messages": CHAT, "weight": 1}, {"messages": CHAT, "weight": 0}], ["weight"]),
        ([{"text": "a", "split": "train"}, {"text": "b", "split": "test"}], ["split"]),
        ([{"text": "a", "id": 1, "url": "b", "title": "c d", "timestamp": "e", "meta": {"f": 1}, "split": "g"}], []),
        ([{"text": "a", "label": 0, "label_text": "b", "idx": 1, "confidence": 0.5}], []),
        ([{"messages": CHAT, "prompt": "Grüß dich", "prompt_id": "a", "category": "b", "source": "c"}], []),
    ],
)
@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_every_column_is_used_or_ignored_or_metadata(tmp_path, rows, unused, suffix):
    read(tmp_path, "a.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    doubts = read_texts(tmp_path / f"a{suffix}", Columns()).doubts
    assert [doubt.split("--ignore-column ")[1] for doubt in doubts] == [f"{name}." for name in unused]
    assert not read_texts(tmp_path / f"a{suffix}", Columns(ignore=tuple(unused))).doubts


@pytest.mark.parametrize(
    ("labels", "doubt"),
    [
        (["Positive", "negative", "positive"], "'Positive' and 'positive' differ only in spelling"),
        (["1", "0", "1.0"], "'1' and '1.0' differ only in spelling"),
        (["0,5", "1", "NA"], "scores"),
        ([str(7 * number) for number in range(12)] * 5, "scores"),
        ([f"It is {number}." for number in range(12)], "12 rows have 12 different labels"),
        (["joy", "fear", "joy|fear"], "looks like several"),
        (["-1", "0.0", "1"], None),
        (["C", "C++", "C#", "A-", "A"], None),
        ([str(number) for number in range(77)] * 2, None),
    ],
)
def test_labels_that_may_be_no_classes_are_doubted(labels, doubt):
    assert [doubt in each for each in label_doubts(labels)] == ([True] if doubt else [])


def test_a_long_cell_is_read(tmp_path):
    assert len(read(tmp_path, "a.csv", f'text,label\n"{"a" * 150_000}",b\n').rows[0].text) == 150_000
