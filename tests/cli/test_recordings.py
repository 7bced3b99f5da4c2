import json
import os
import shutil

import pytest


@pytest.fixture
def tree(tmp_path, clip):
    """Three recordings, one of them with no suffix, among files that are not media."""
    (tmp_path / "in/2024/may").mkdir(parents=True)
    for name in ("a.flac", "2024/a.flac", "2024/may/voice", "2024/._a.flac"):
        shutil.copy(clip, tmp_path / "in" / name)
    (tmp_path / "in/notes.rst").write_text("# Notes\n")
    (tmp_path / "in/2024/code.ts").write_text("let a = 1;\n")
    (tmp_path / "in/2024/up").symlink_to("..")
    os.mkfifo(tmp_path / "in/pipe.wav")
    return "in"


def files_in(folder):
    return {
        str(path.relative_to(folder))
        for path in folder.rglob("*")
        if path.is_file() and ".shardwright" not in path.parts
    }


def test_a_folders_tree_is_mirrored_and_what_is_not_media_is_passed_over(run, calls, tree, tmp_path):
    status, output, messages = run(tree, "-o", "out", "-f", "json")
    assert (status, output) == (0, "")
    assert files_in(tmp_path / "out") == {"a.json", "2024/a.json", "2024/may/voice.json"}
    assert json.loads((tmp_path / "out/2024/a.json").read_text())["file"] == "in/2024/a.flac"
    assert "Passing over 3 files" in messages
    assert "Wrote out/2024/a.json for in/2024/a.flac (2 of 3 recordings)" in messages


def test_several_folders_keep_their_names(run, calls, tree, tmp_path):
    shutil.copytree("in/2024/may", "june")
    assert run("in/2024/may/", "june", "-o", "out", "-f", "txt")[0] == 0
    assert files_in(tmp_path / "out") == {"may/voice.txt", "june/voice.txt"}


def test_a_broken_recording_in_a_folder_fails_and_the_rest_are_done(run, calls, tree, tmp_path):
    (tmp_path / "in/broken.mp3").write_text("not sound")
    status, _, messages = run(tree, "-o", "out", "-f", "txt")
    assert status == 1
    assert "in/broken.mp3" in messages
    assert "1 of 4 recordings failed" in messages
    assert len(files_in(tmp_path / "out")) == 3


def test_a_folder_with_no_recordings_is_an_error(run, calls, tmp_path):
    (tmp_path / "empty").mkdir()
    assert (run("empty"), calls) == ((1, "", "Error: empty holds no recordings.\n"), {})


def test_skip_existing_makes_only_what_is_missing(run, calls, tree, tmp_path):
    flags = [tree, "-o", tree, "-f", "txt,srt", "--skip-existing"]
    assert run(*flags)[0] == 0
    (tmp_path / "in/a.srt").write_text("edited")
    (tmp_path / "in/a.txt").unlink()
    status, _, messages = run(*flags)
    assert status == 0
    assert "Skipping 2 of 3" in messages
    assert "Wrote in/a.txt for in/a.flac (3 of 3" in messages
    assert (tmp_path / "in/a.srt").read_text() == "edited"
    calls.clear()
    assert (run(*flags)[0], calls) == (0, {})
