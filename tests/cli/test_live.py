import json
import signal
import subprocess
import sys

import numpy as np
import pytest

from shardwright.speech.audio import load_audio

TINY = ("--model", "tiny", "--language", "en")


def test_raw_samples_are_printed_while_the_pipe_is_open_and_ctrl_c_keeps_the_last_words(example_speech):
    first, second = (load_audio(example_speech / f"clip-{number}.flac") for number in (5, 3))
    samples = np.concatenate([first, np.zeros(32000), second, np.zeros(8000)])
    command = [sys.executable, "-m", "shardwright", "transcribe", "--live", "--sample-rate", "16000", *TINY]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdin.write((samples * 32767).astype("<i2").tobytes())
        child.stdin.flush()
        assert child.stdout.readline().lower().startswith(b"can you call me back after lunch")
        child.send_signal(signal.SIGINT)
        assert child.stdout.read().lower() == b"my sister keeps a small boat on the lake.\n"
        assert child.wait() == 130


def test_a_container_gives_a_line_of_json_for_each_word(run, clip):
    status, out, _ = run(clip, "--live", "-f", "json", *TINY)
    words = [json.loads(line) for line in out.splitlines()]
    assert status == 0
    assert "".join(word["word"] for word in words).lower()[:-1] == " can you call me back after lunch"
    assert 0 <= words[0]["start"] < words[-1]["end"] < 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.wav", "b.wav", "--live"], "one source"),
        (["a.wav", "--live", "-f", "srt"], "txt or json"),
        (["a.wav", "--live", "-o", "out"], "--output-dir does not apply"),
        (["a.wav", "--live", "--channels", "split"], "--channels does not apply"),
        (["a.wav", "--sample-rate", "8000"], "only --live"),
        (["missing.wav", "--live"], "missing.wav"),
        ([], "Name a recording"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(run, calls, arguments, message):
    status, out, err = run(*arguments)
    assert status != 0
    assert out == ""
    assert message in err
