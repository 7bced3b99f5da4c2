"""A run trains on the data that it was given, or names the flag that settles what it cannot tell."""

import json
import os
import shutil

import pytest
import torch

from shardwright import DataError
from shardwright.tuning.data import uncued
from shardwright.tuning.data.clips import read_manifest
from shardwright.tuning.data.sources import shard_doubts
from shardwright.tuning.tasks.transcription import Transcription
from tests.tuning.data.files import write_parquet, write_srt
from tests.tuning.run.test_recipe import bare, edit_record
from tests.tuning.small import finetune, prepared


@pytest.mark.parametrize(
    ("names", "given", "whole"),
    [
        (["train-00000-of-00004.parquet"], ["."], False),
        (["train-00000-of-00002.parquet", "train-00001-of-00002.parquet"], ["train"], True),
        (["train-00000-of-00002.parquet", "train-00001-of-00002.parquet"], ["train-00000-of-00002.parquet"], False),
        (["a-1-of-2.jsonl", "a-2-of-2.jsonl"], ["a-1-of-2.jsonl", "a-2-of-2.jsonl"], True),
        (["a-1-of-3.jsonl", "a-2-of-3.jsonl"], ["a-1-of-3.jsonl", "a-2-of-3.jsonl"], False),
        (["a-0-of-1.parquet", "a-0-of-2.parquet", "a-1-of-2.parquet"], ["."], False),
        (["2020.parquet", "2024.parquet"], ["."], True),
        (["0000.parquet", "0002.parquet"], ["."], False),
        (["2020.parquet", "2024.parquet"], ["2020.parquet", "2024.parquet"], True),
    ],
)
def test_a_series_of_shards_must_be_whole(tmp_path, names, given, whole):
    for name in names:
        (tmp_path / name).touch()
    assert bool(shard_doubts([tmp_path / name for name in given])) != whole


def test_a_missing_shard_is_refused_unless_it_is_allowed(flags, tmp_path):
    write_parquet(tmp_path / "hub/train-00000-of-00004.parquet", [flags["data"] / "clip-1.flac"], text=["a"])
    flags["data"] = tmp_path / "hub"
    with pytest.raises(DataError, match=r"one of 4 shards.*--allow-missing-shards"):
        prepared(flags)
    assert len(prepared(flags | {"allow_missing_shards": True}).training[0].rows) == 1


@pytest.mark.parametrize(
    ("held_out", "shared"), [("copy.flac,0,1.5", True), ("a.flac,1,3", True), ("a.flac,2,3", False)]
)
def test_held_out_sound_that_is_trained_on_is_refused(flags, tmp_path, held_out, shared):
    for name in ("a.flac", "copy.flac"):
        shutil.copy(flags["data"] / "clip-1.flac", tmp_path / name)
    (tmp_path / "train.csv").write_text("file_name,start,end,text\na.flac,0,2,x\n")
    (tmp_path / "test.csv").write_text(f"file_name,start,end,text\n{held_out},y\n")
    flags |= {"data": tmp_path / "train.csv", "eval_data": tmp_path / "test.csv"}
    if shared:
        with pytest.raises(DataError, match="--allow-eval-overlap"):
            prepared(flags)
    assert len(prepared(flags | {"allow_eval_overlap": shared}).held_out[0].rows) == 1


def hearing(monkeypatch, *chances):
    """Make the model give these probabilities of English to the clips, in turn."""
    given = iter(chances)

    def language_chances(_task, _parallel, features):
        english = torch.tensor([next(given) for _ in features])
        return ("en", "de", "fr"), torch.stack([english, 0.95 * (1 - english), 0.05 * (1 - english)], 1)

    monkeypatch.setattr(Transcription, "_language_chances", language_chances)


@pytest.mark.parametrize(("chances", "cause"), [([1] * 7 + [0], "row 9 .* like German"), ([0.49] * 8, "unsure")])
def test_a_doubtful_language_is_refused_and_the_folder_stays_free(flags, monkeypatch, chances, cause):
    hearing(monkeypatch, *chances)
    with pytest.raises(DataError, match=f"{cause}.*--language"):
        finetune(flags | {"language": None})
    assert finetune(flags | {"steps": 1}).step == 1


def test_texts_in_two_scripts_each_get_their_own_language(flags, tmp_path, monkeypatch):
    lines = [f"{flags['data']}/clip-1.flac,{text}\n" for text in ("yes", "да", "no", "12")]
    (tmp_path / "mixed.csv").write_text("".join(["file_name,text\n", *lines]))
    hearing(monkeypatch, 1, 1, 1, 0)
    finetune(flags | {"data": tmp_path / "mixed.csv", "language": None, "steps": 1})
    extra = torch.load(flags["output"] / "checkpoints/step-000001/extra.pt")
    assert extra["languages"] == {"0, LATIN": "en", "0, CYRILLIC": "de"}
    assert finetune(bare(flags, steps=2)).step == 2


@pytest.fixture
def partly_subtitled(flags, tmp_path):
    """The second of three sentences has no cue."""
    (tmp_path / "talks").mkdir()
    shutil.copy(flags["data"].parent / "talk/talk.ogg", tmp_path / "talks")
    write_srt(tmp_path / "talks/talk.srt", [(0.5, 4.2, "one"), (8.5, 11.2, "three")])
    return flags | {"data": tmp_path / "talks", "steps": 1}


def test_a_resume_does_not_listen_again(partly_subtitled, monkeypatch):
    finetune(partly_subtitled)
    (((place, end),),) = json.loads((partly_subtitled["output"] / "run.json").read_text())["uncued"]
    assert place == 1
    assert end == pytest.approx(8.2, abs=0.3)
    monkeypatch.delattr(uncued, "find_stretches")
    assert prepared(bare(partly_subtitled)).training[0].rows[1].offset == end


def test_a_run_that_an_earlier_release_read_otherwise_goes_on_unless_its_files_changed(partly_subtitled, caplog):
    flags = partly_subtitled
    finetune(flags)
    edit_record(flags["output"], lambda record: record.update(version=2, data="of other windows", uncued=[]))
    later = (flags["output"] / "run.json").stat().st_mtime + 9
    os.utime(flags["data"] / "talk.srt", (later, later))
    with pytest.raises(DataError, match=r"not those of the run.*--same-data"):
        prepared(bare(flags))
    assert prepared(bare(flags, same_data=True))
    os.utime(flags["data"] / "talk.srt", (0, 0))
    (flags["data"] / "unsubtitled.wav").touch()
    os.utime(flags["data"] / "unsubtitled.wav", (0, 0))
    assert read_manifest(flags["data"]).problems
    assert finetune(bare(flags, steps=2)).step == 2
    assert "misread some rows" in caplog.text
    assert finetune(bare(flags, steps=3)).step == 3
