"""Data sets for the `datasets` library, in local folders. No test here asks the hub."""

import gzip
import importlib.util
import json
from pathlib import Path

import pytest

from shardwright.errors import DataError
from shardwright.tuning.data.columns import Columns
from shardwright.tuning.data.hub import is_hub_name
from shardwright.tuning.data.texts import read_texts

datasets = pytest.importorskip("datasets")

CARD = """---
configs:
- config_name: one
  data_files: [{split: train, path: a.jsonl.gz}, {split: test, path: b.jsonl.gz}]
- config_name: two
  data_files: c.jsonl.gz
---
"""


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture
def repository(tmp_path):
    (folder := tmp_path / "repository").mkdir()
    (folder / "README.md").write_text(CARD)
    for name in "abc":
        (folder / f"{name}.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": name}).encode()))
    return folder


def texts(path, split=None):
    return [row.text for row in read_texts(Path(path), Columns(), split).rows]


def test_a_folder_has_the_configs_and_splits_of_its_card(repository):
    assert texts(repository / "one", "train") == ["a"]
    assert texts(repository / "one/test", "train") == ["b"]
    assert texts(repository / "two") == ["c"]
    with pytest.raises(DataError, match=r"several splits.*one/train, .*one/test"):
        texts(repository / "one")
    with pytest.raises(DataError, match="has no split 'dev'"):
        texts(repository / "one/dev")
    with pytest.raises(DataError, match=r"'one', 'two'.*repository/CONFIG"):
        texts(repository)


def test_a_name_is_given_to_the_library(repository, monkeypatch):
    load = datasets.load_dataset_builder
    folders = {"someone/texts": str(repository)}
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda name, config: load(folders[name], config))
    (row,) = read_texts(Path("someone/texts/one/test"), Columns()).rows
    assert (row.text, row.listed_in, row.row) == ("b", "someone/texts/one/test", 1)


def test_without_the_library_a_name_is_refused_with_its_cause(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(DataError, match="pip install datasets"):
        texts("someone/texts")


def test_a_path_is_no_name():
    Path("data").mkdir()
    names = ("data/train", "dta/train.jsonl", "train", "/someone/texts", "../texts", "someone/texts-v1.5")
    assert [name for name in names if is_hub_name(Path(name))] == ["someone/texts-v1.5"]


def test_text_stays_text_in_a_folder_of_splits(tmp_path):
    (tmp_path / "text").mkdir()
    (tmp_path / "text/train.csv").write_text("text,label\n007,a\nNA,b\n")
    (tmp_path / "text/test.csv").write_text("text,label\n1.50,a\n")
    assert texts(tmp_path / "text", "train") == ["007", "NA"]
    assert texts(tmp_path / "text/test") == ["1.50"]


def test_files_that_name_no_split_are_not_joined(tmp_path):
    (tmp_path / "two").mkdir()
    for name in ("chats", "held-out"):
        (tmp_path / f"two/{name}.csv").write_text("text\na\n")
    with pytest.raises(DataError, match="Name the index"):
        texts(tmp_path / "two", "train")


def test_a_saved_data_set_keeps_the_names_of_its_labels(tmp_path):
    features = datasets.Features(text=datasets.Value("string"), labels=[datasets.ClassLabel(names=["joy", "fear"])])
    rows = datasets.Dataset.from_dict({"text": ["a", "b"], "labels": [[1, 0], []]}, features)
    datasets.DatasetDict(train=rows, test=rows.select([1])).save_to_disk(tmp_path / "saved")
    assert [row.label for row in read_texts(tmp_path / "saved", Columns(), "train").rows] == ['["fear", "joy"]', "[]"]
    assert texts(tmp_path / "saved/test") == ["b"]


@pytest.mark.parametrize(
    ("names", "message"),
    [(("chats", "chats_test"), "chats.csv, which is in no"), (("train", "more"), "more.csv"), (("test",), "no split")],
)
def test_a_folder_is_not_trained_on_in_part_or_by_its_test_split(tmp_path, names, message):
    (tmp_path / "files").mkdir()
    for name in names:
        (tmp_path / f"files/{name}.csv").write_text("text\na\n")
    with pytest.raises(DataError, match=message):
        texts(tmp_path / "files", "train")


def test_rows_that_are_saved_again_are_read_again(tmp_path):
    for text in "ab":
        rows = datasets.Dataset.from_dict({"text": [""]})
        rows.map(lambda _, text=text: {"text": text}, new_fingerprint="same").save_to_disk(tmp_path / "saved")
        assert texts(tmp_path / "saved") == [text]
    with pytest.raises(DataError, match="has no split 'test'"):
        texts(tmp_path / "saved/test")
