import multiprocessing
import os
import signal
from pathlib import Path

import pytest

from shardwright.errors import StorageError
from shardwright.speech.whisper.model.staging import require_free, staging

FILES = ["config.json", "shardwright.json", "weights.safetensors"]


def export(folder, text="new"):
    with staging(folder) as stage:
        for name in FILES:
            (stage / name).write_text(text)


def stop_after(moves, stop):
    """A `Path.rename` that calls `stop` in place of any move past the first `moves`."""
    allowed = iter([os.rename] * moves)
    return lambda path, target: next(allowed, stop)(path, target)


def killed_export(folder, moves):
    def run():
        Path.rename = stop_after(moves, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        export(folder, "old")

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in folder.rglob("*")}


@pytest.mark.parametrize("moves", [0, 1, 2])
def test_a_killed_export_can_be_run_again(tmp_path, moves):
    killed_export(tmp_path, moves)
    assert len(os.listdir(tmp_path)) == 1 + moves
    require_free(tmp_path)
    export(tmp_path)
    assert contents(tmp_path) == dict.fromkeys(FILES, "new")


def test_an_interrupted_export_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", stop_after(2, interrupt))
    with pytest.raises(KeyboardInterrupt):
        export(tmp_path / "new")
    assert not contents(tmp_path)


@pytest.mark.parametrize("theirs", ["notes.txt", "config.json", "unfinished-chapters/config.json"])
def test_nothing_is_removed_from_a_folder_that_holds_more_than_a_leftover(tmp_path, theirs):
    killed_export(tmp_path, 2)
    (tmp_path / theirs).parent.mkdir(exist_ok=True)
    (tmp_path / theirs).write_text("the user's")
    before = contents(tmp_path)
    with pytest.raises(StorageError, match=f"not an empty folder: it holds {Path(theirs).parts[0]}"):
        export(tmp_path)
    assert contents(tmp_path) == before


def test_a_running_export_is_no_leftover(tmp_path):
    with staging(tmp_path) as stage:
        (stage / "shardwright.json").write_text("first")
        with pytest.raises(StorageError, match="Another export is writing"):
            export(tmp_path)
    assert contents(tmp_path) == {"shardwright.json": "first"}


def test_a_file_that_appears_meanwhile_is_not_replaced(tmp_path):
    with pytest.raises(StorageError, match="appeared while"), staging(tmp_path) as stage:
        (stage / "config.json").write_text("ours")
        (tmp_path / "config.json").write_text("the user's")
    assert contents(tmp_path) == {"config.json": "the user's"}
