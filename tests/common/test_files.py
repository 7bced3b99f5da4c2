import os
import stat

import pytest

from shardwright import OptionError, StorageError
from shardwright.common.files import expand_home, require_writable, write_whole


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "a.txt").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StorageError, match=r"a\.txt: No space"):
        write_whole(tmp_path / "a.txt", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.txt": "old"}


def test_a_new_file_has_the_usual_mode_and_a_replaced_one_keeps_its_mode_and_links(tmp_path):
    (tmp_path / "usual").touch()
    write_whole(tmp_path / "a.txt", "old")
    assert (tmp_path / "a.txt").stat().st_mode == (tmp_path / "usual").stat().st_mode
    (tmp_path / "a.txt").chmod(0o640)
    (tmp_path / "link.txt").symlink_to("a.txt")
    write_whole(tmp_path / "link.txt", "new")
    assert (tmp_path / "a.txt").read_text() == "new"
    assert stat.S_IMODE((tmp_path / "a.txt").stat().st_mode) == 0o640


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe.txt")
    with open(os.open(tmp_path / "pipe.txt", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_whole(tmp_path / "pipe.txt", "text")
        assert reader.read() == b"text"


@pytest.mark.parametrize("name", ["folder", "file/below", "x" * 300], ids=["folder", "below a file", "too long"])
def test_a_path_that_cannot_be_written_is_refused_beforehand(tmp_path, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="Cannot write"):
        require_writable(tmp_path / name)


def test_an_unknown_home_is_refused():
    with pytest.raises(OptionError, match="unknown home folder"):
        expand_home("~no-such-user/x")
