import csv
import json

import pytest

REFERENCES = ["=Can you call me back after lunch?", 'Can you, "please", call me back after lunch']


@pytest.fixture
def index(tmp_path, clip):
    with open(tmp_path / "index.csv", "w", newline="") as file:
        csv.writer(file).writerows([("file_name", "text"), *((clip, text) for text in REFERENCES)])
    return "index.csv"


def test_the_output_has_every_clip_and_its_errors_add_up_to_the_scores(command, index, clip, tmp_path):
    status, output, messages = command("evaluate", index, "--model", "tiny", "--json", "-o", "new/clips.jsonl")
    assert status == 0
    assert messages.count("int8") == 1
    assert "Wrote new/clips.jsonl" in messages
    clips = [json.loads(line) for line in (tmp_path / "new/clips.jsonl").read_text().splitlines()]
    assert [(c["file"], c["row"], c["reference"], c["word_errors"], c["words"]) for c in clips] == [
        (str(clip), 2, REFERENCES[0], 0, 7),
        (str(clip), 3, REFERENCES[1], 1, 8),
    ]
    assert all("call me back" in c["hypothesis"] for c in clips)
    assert json.loads(output)["wer"] == 1 / 15
    assert "results" not in json.loads(output)


@pytest.mark.parametrize(("name", "delimiter"), [("clips.csv", ","), ("clips.TSV", "\t")])
def test_a_table_keeps_text_as_text(command, calls, index, tmp_path, name, delimiter):
    (tmp_path / name).write_text("old")
    assert f"Replaced {name}" in command("evaluate", index, "--output", name, "--overwrite")[2]
    with open(tmp_path / name, newline="", encoding="utf-8") as file:
        references = [row["reference"] for row in csv.DictReader(file, delimiter=delimiter)]
    assert references == ["\u2060" + REFERENCES[0], REFERENCES[1]]


@pytest.mark.parametrize(
    ("name", "message"), [("./index.csv", "an input"), ("a.xlsx", ".jsonl"), ("index.csv/a.csv", "Cannot write")]
)
def test_a_bad_output_is_refused_before_the_model_is_loaded(command, calls, index, name, message):
    status, output, messages = command("evaluate", index, "-o", name)
    assert (status, output, calls) == (1, "", {})
    assert message in messages
    assert len(messages.splitlines()) == 1


def test_only_our_unedited_results_on_the_same_data_are_replaced(command, calls, index, tmp_path):
    def refusal(data):
        calls.clear()
        before = (tmp_path / "a.csv").read_bytes()
        status, _, messages = command("evaluate", data, "-o", "a.csv")
        assert (status, calls) == (1, {})
        assert (tmp_path / "a.csv").read_bytes() == before
        return messages

    (tmp_path / "a.csv").write_text("mine")
    assert "no record" in refusal(index)
    (tmp_path / "a.csv").unlink()
    assert "Wrote a.csv" in command("evaluate", index, "-o", "a.csv")[2]
    assert "Replaced a.csv" in command("evaluate", index, "-o", "a.csv", "--seed", "1")[2]
    (tmp_path / "other.csv").write_bytes((tmp_path / index).read_bytes())
    assert "another input" in refusal("other.csv")
    (tmp_path / "a.csv").write_text("mine")
    assert "edited" in refusal(index)
