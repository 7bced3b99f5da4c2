import random
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwright import DataError
from shardwright.speech.audio import load_audio
from shardwright.tuning.data.checks import load_clip
from shardwright.tuning.data.clips import read_manifest
from tests.tuning.data.files import write_parquet
from tests.tuning.small import finetune, metrics


@pytest.fixture
def clips(example_speech):
    return sorted(example_speech.glob("*.flac"))


@pytest.mark.parametrize("embed", [True, False], ids=["bytes", "paths"])
def test_the_same_rows_in_a_csv_give_the_same_losses(small_whisper, example_speech, clips, tmp_path, embed):
    texts = [clip.text for clip in read_manifest(example_speech).clips]
    for number, rows in enumerate((slice(5), slice(5, 8))):
        gone = ["/gone.flac"] * len(texts[rows])
        write_parquet(
            tmp_path / f"hub/data/train-0000{number}-of-00002.parquet", clips[rows], embed, text=texts[rows], file=gone
        )
    flags = {"model": str(small_whisper), "steps": 3, "batch_size": 3, "language": "en", "save_every": 0}
    for name, data in (("csv", example_speech), ("parquet", tmp_path / "hub")):
        finetune(flags | {"data": data, "output": tmp_path / name})
    assert metrics(tmp_path / "parquet") == metrics(tmp_path / "csv")


def test_labels_get_their_names_and_a_hidden_one_none(clips, tmp_path):
    shard = write_parquet(tmp_path / "a.parquet", clips[:3], labels=["yes", "no"], label=[1, 0, -1])
    assert [(clip.row, clip.label) for clip in read_manifest(shard).clips] == [(1, "no"), (2, "yes"), (3, "")]


@pytest.mark.parametrize("pattern", ["data/{}-00000-of-00001.parquet", "{}/0000.parquet", "{}_0.parquet"])
def test_one_of_several_splits_must_be_named(clips, tmp_path, pattern):
    for split in ("train", "test"):
        write_parquet(tmp_path / pattern.format(split), clips[:1], text=[split])
    with pytest.raises(DataError, match=r"several splits.*test, .*train\.$"):
        read_manifest(tmp_path)
    assert [clip.text for clip in read_manifest(tmp_path / "train").clips] == ["train"]


def test_rows_come_in_any_order_and_memory_does_not_grow_with_the_audio(clips, tmp_path):
    many = clips * 50
    shard = write_parquet(tmp_path / "a.parquet", many, rows_in_a_group=40, text=["x"] * len(many))
    table = pq.read_table(shard)
    pq.write_table(table, shard, row_group_size=40, use_dictionary=False)
    del table
    before, rows, most = pa.total_allocated_bytes(), read_manifest(shard).clips, 0
    for index in random.Random(0).sample(range(len(many)), 40):
        assert np.array_equal(load_clip(rows[index]), load_audio(many[index]))
        most = max(most, pa.total_allocated_bytes() - before)
    assert most < sum(file.stat().st_size for file in many) * 0.75


def test_what_is_no_usable_parquet_is_refused_with_the_cause(clips, tmp_path):
    shard = write_parquet(tmp_path / "a.parquet", clips, text=["x"] * 8)
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(DataError, match=r"Cannot read .*a\.parquet as Parquet"):
        read_manifest(shard)
    pq.write_table(pa.table({"audio": [{"array": [0.0], "sampling_rate": 8000}], "text": ["x"]}), shard)
    with pytest.raises(DataError, match="neither a recording's bytes nor its path"):
        read_manifest(shard)


def test_the_readers_import_no_torch():
    script = "import sys, shardwright.tuning.data.sources; sys.exit(bool({'torch', 'pyarrow'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_real_shard(real_speech):
    manifest = read_manifest(real_speech / "parquet")
    assert (len(manifest.clips), len({clip.label for clip in manifest.clips})) == (300, 10)
    clip = manifest.clips[137]
    assert np.array_equal(load_clip(clip), load_audio(real_speech / "fsdd" / clip.embedded.name))
