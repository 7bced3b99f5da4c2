import json
import shutil
import signal
import subprocess
import sys

import pytest

from shardwright import WhisperEngine

COMMAND = [sys.executable, "-m", "shardwright", "transcribe", "--model", "tiny", "--device", "cpu", "--dtype", "fp32"]


@pytest.mark.parametrize("link", [False, True])
def test_an_input_is_never_written_over(run, calls, clip, tmp_path, link):
    name = "rec.flac" if link else "rec.txt"
    shutil.copy(clip, name)
    if link:
        (tmp_path / "rec.txt").symlink_to(name)
    status, _, messages = run(name, clip, "-o", ".", "-f", "txt")
    assert status == 1
    assert "would replace rec.txt, which is an input" in messages
    assert (tmp_path / name).read_bytes() == clip.read_bytes()
    assert (tmp_path / "clip-5.txt").exists()


def test_numbered_outputs_name_their_inputs(run, calls, clip, tmp_path):
    for folder in "AB":
        (tmp_path / folder).mkdir()
        shutil.copy(clip, f"{folder}/talk.flac")
    messages = run("A/talk.flac", "B/talk.flac", "-o", "out", "-f", "json")[2]
    for output, name in (("out/talk.flac.json", "A/talk.flac"), ("out/talk.flac-2.json", "B/talk.flac")):
        assert f"Wrote {output} for {name}" in messages
        assert json.loads((tmp_path / output).read_text())["file"] == name


def test_the_command_writes_what_python_renders(run, clip):
    tiny = WhisperEngine.from_pretrained("tiny", dtype="fp32")
    expected = tiny.transcribe(clip, word_timestamps=True).render("srt", broadcast=True, max_line_width=20)
    flags = ["--model", "tiny", "--dtype", "fp32", "-f", "srt", "--broadcast", "--max-line-width", "20"]
    assert run(clip, *flags)[1] == expected
    assert len(expected.splitlines()) == 5


@pytest.mark.parametrize("flag", ["-o", "--model"])
def test_an_unknown_home_folder_is_one_line(run, clip, flag):
    status, _, messages = run(clip, flag, "~no-such-user/x")
    assert status == 1
    assert "unknown home folder" in messages
    assert len(messages.splitlines()) == 1


@pytest.mark.parametrize(
    ("redirection", "cause"), [pytest.param(">/dev/full", "No space left", marks=pytest.mark.slow), (">&-", "closed")]
)
def test_a_full_or_closed_standard_output_is_one_line(clip, redirection, cause):
    result = subprocess.run(["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND, clip], capture_output=True, text=True)
    (line,) = (line for line in result.stderr.splitlines() if not line.startswith("Transcribing"))
    assert result.returncode == 1
    assert line.startswith("Error: Cannot write to standard output")
    assert cause in line


def test_ctrl_c_with_standard_input_still_open_gives_status_130(example_speech):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # A shell's background jobs inherit an ignored SIGINT.
    heed = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen([*COMMAND, "-"], **pipes, **heed) as process:
        sound = (example_speech / "clip-8.flac").read_bytes()[:-1000]
        assert len(sound) > 2**16  # More than a pipe holds, so the write ends only once the command is reading.
        process.stdin.write(sound)
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=120) == 130
        assert b"Traceback" not in process.stderr.read()
