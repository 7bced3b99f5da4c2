import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwright.errors import DataError
from shardwright.tuning.data.checks import require_rows
from shardwright.tuning.data.columns import Columns
from shardwright.tuning.data.labels import ONE, SCORES, SEVERAL, LabelFormat, label_doubts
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
        ("instruction,input,context,output\na,b,c,d\n", "'input' and 'context' could be the pair"),
        ("instruction,input\na,b\n", "--target-column"),
        ("sentence1,sentence2\na,b\n", "--label-column"),
        ("text,passage,label\na,b,c\n", "'passage' looks like part of the input"),
        ("system,text,label\na,b,c\n", "'system' looks like part of the input"),
        ("text,score,language_score\na,1,2\n", "'score' and 'language_score' could be the score"),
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
        ({"text": ["a", "b"], "label": "c"}, "its text is a list"),
        ({"messages": [{"from": "function_call", "value": "3"}]}, "the call in its message 1"),
        ({"messages": [{"role": "system", "content": "a"}, *CHAT], "system": "b"}, "one system prompt in its column"),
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
    table = "instruction,input,output\na,b,c\n"
    assert read(tmp_path, "a.csv", table, text="instruction").rows[0][:3] == ("a\n\nb", None, "c")
    with pytest.raises(DataError, match="--ignore-column instruction"):
        read(tmp_path, "a.csv", table, text="input")


@pytest.mark.parametrize(
    ("header", "named"),
    [
        ("sentence1,sentence2,label", {}),
        ("Sentence 1,Sentence 2,Score", {}),
        ("premise,hypothesis,label", {}),
        ("question,sentence,label", {}),
        ("sentence_A,sentence_B,relatedness_score", {}),
        ("left,right,stars", {"text": "left", "pair": "right", "score": "stars"}),
    ],
)
def test_a_pair_is_read_in_its_order(tmp_path, header, named):
    found = read(tmp_path, "a.csv", f"{header}\na,b,1\nc,,0\n", **named)
    assert [(row.text, row.pair, row.label) for row in found.rows] == [("a", "b", "1")]
    assert [problem.cause for problem in found.problems] == ["it has no second text."]
    assert not found.doubts


def test_an_instruction_keeps_its_input_and_its_history(tmp_path):
    rows = [
        {"instruction": "a", "input": "b", "output": "c", "text": "### Instruction: a ### Input: b ### Response: c"},
        {"instruction": "a", "context": "", "response": "c", "category": "d", "history": [["e", "f"]]},
    ]
    found = read(tmp_path, "a.jsonl", rows)
    assert [[turn["content"] for turn in row.messages] for row in found.rows] == [["a\n\nb", "c"], list("efac")]
    assert not found.doubts


@pytest.mark.parametrize(
    "row", [{"instruction": "a", "input": "b", "output": "c"}, {"question": "a", "sentence": "b", "label": "c"}]
)
def test_a_row_that_lacks_its_first_text_is_bad(tmp_path, row):
    found = read(tmp_path, "a.jsonl", [dict(list(row.items())[1:]), row])
    assert [each.row for each in found.rows] == [2]
    assert [each.row for each in found.problems] == [1]


def test_sharegpt_has_tool_calls(tmp_path):
    call = {"name": "add", "arguments": {"to": 1}}
    said = {"human": "a", "function_call": json.dumps(call), "observation": "2", "gpt": "b"}
    turns = [{"from": speaker, "value": value} for speaker, value in said.items()]
    (row,) = read(tmp_path, "a.jsonl", [{"conversations": turns, "tools": '[{"name": "add"}]'}]).rows
    assert [turn["role"] for turn in row.messages] == ["user", "assistant", "tool", "assistant"]
    assert row.messages[1]["tool_calls"] == [{"type": "function", "function": call}]
    assert row.tools == [{"name": "add"}]


def test_a_target_in_json_stays_text_and_a_printed_chat_is_no_text(tmp_path):
    (row,) = read(tmp_path, "a.jsonl", [{"prompt": "a", "completion": json.dumps(CHAT)}]).rows
    assert row.target == json.dumps(CHAT)
    (problem,) = read(tmp_path, "a.csv", f'prompt,completion\n"{CHAT[:1]}","{CHAT[1:]}"\n').problems
    assert "not a list in JSON" in problem.cause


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
        require_rows([read(tmp_path, "a.jsonl", [{"messages": [{"speaker": "human", "value": "a"}]}] * 20)])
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
        ([{"text": "a", "labels": 1, "score": 0.5, "category": "b"}], ["labels", "score"]),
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
        (["a|b", "b|c", "a|c"], "looks like several"),
        (["Food, drink", "Food", "Travel"], None),
        (["-1", "0.0", "1"], None),
        (["C", "C++", "C#", "A-", "A"], None),
        ([str(number) for number in range(77)] * 2, None),
    ],
)
def test_labels_that_may_be_no_classes_are_doubted(labels, doubt):
    assert [doubt in each for each in label_doubts(labels)] == ([True] if doubt else [])


@pytest.mark.parametrize(
    ("labels", "role", "problem", "values"),
    [
        (["a", "b|a", "b"], "label:label", SEVERAL, [[1, 0], [1, 1], [0, 1]]),
        (["a | b", "b", ""], "label:Tags", SEVERAL, [[1, 1], [0, 1], [0, 0]]),
        (['["a, b"]', "[]", "c"], "label:label", SEVERAL, [[1, 0], [0, 0], [0, 1]]),
        (["['a' 'b']", "['b', 'a']", "['b']"], "label:label", SEVERAL, [[1, 1], [1, 1], [0, 1]]),
        (["[0, 1]", "[1]", "[2]"], "label:labels", SEVERAL, [[1, 1, 0], [0, 1, 0], [0, 0, 1]]),
        (["[0, 1]", "[1.0, 0.0]", "[1. 1.]"], "label:labels", SEVERAL, [[0, 1], [1, 0], [1, 1]]),
        (['{"b": "TRUE", "a": "0"}'], "label:b", SEVERAL, [[0, 1]]),
        (["0.5", "-1", "2e1"], "label:label", SCORES, [[0.5], [-1], [20]]),
        (["2,5", "2", "5", "4,125"], "score:score", SCORES, [[2.5], [2], [5], [4.125]]),
        (["[0.5, 1]", "[2, 0.25]"], "label:label", SCORES, [[0.5, 1], [2, 0.25]]),
        (["2,5", "2", "5"], "label:label", ONE, None),
        (["1.1", "1.2"], "label:category", ONE, None),
        (["Arts, Culture", "Sports"], "label:labels", ONE, None),
        (["1.0", "0.0"], "label:label", ONE, None),
        (["[unknown]", "a", "b"], "label:label", ONE, None),
    ],
)
def test_the_labels_show_whether_they_are_classes_or_several_or_scores(labels, role, problem, values):
    found = LabelFormat.of(labels, role, None)
    assert found.problem == problem
    if values:
        names = sorted(found.outputs(labels, role, []))
        assert [found.values(label, names) for label in labels] == values


@pytest.mark.parametrize(
    ("labels", "role", "message"),
    [
        (["0.5", "1.5", "NA"], "label:label", "not a plain number"),
        (["0.5", "nan"], "score:score", "not a plain number"),
        (["0.5", "1,234"], "score:score", "decimal comma, or thousands"),
        (["[0, 1, 1]", "[1, 0, 0]", "[1, 0]"], "label:labels", "has 2 values, and the model has 3"),
        (['{"a": "1", "b": "0"}', '{"a": "1", "b": ""}'], "label:a", "where a label is 0 or 1"),
    ],
)
def test_a_label_that_does_not_fit_the_others_is_refused(labels, role, message):
    found = LabelFormat.of(labels, role, None)
    with pytest.raises(DataError, match=message):
        found.values(labels[-1], sorted(found.outputs(labels, role, [])))


def test_a_long_cell_is_read(tmp_path):
    assert len(read(tmp_path, "a.csv", f'text,label\n"{"a" * 1_500_000}",b\n').rows[0].text) == 1_500_000
