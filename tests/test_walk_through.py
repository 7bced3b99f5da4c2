"""The commands as a user runs them, offline: a small Whisper learns three clips by heart, and must then write them.

On a GPU this is the smoke test of `make gpu-check`.
"""

import csv
import json
import shutil
import signal
import subprocess
import sys

import pytest

from tests.tuning.processes import wait_until
from tests.tuning.small import metrics

CLIPS = ["clip-3.flac", "clip-5.flac", "clip-7.flac"]
STEPS = 250
COMMAND = [sys.executable, "-m", "shardwright"]


def shardwright(*arguments):
    """Its output. Going on without graphs is right for a user, and a failure here."""
    ended = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "without CUDA graphs" not in ended.stderr, ended.stderr
    return ended.stdout


@pytest.fixture(
    scope="module", params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request):
    return f"--device={request.param}"


@pytest.fixture(scope="module")
def clips(example_speech, tmp_path_factory):
    """The text of each, by its path."""
    folder = tmp_path_factory.mktemp("clips")
    with open(example_speech / "metadata.csv", encoding="utf-8") as file:
        rows = [row for row in csv.reader(file) if row[0] in ("file_name", *CLIPS)]
    with open(folder / "metadata.csv", "w", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return {shutil.copy(example_speech / name, folder): text for name, text in rows[1:]}, folder


@pytest.fixture(scope="module")
def tuned(device, clips, small_whisper, tmp_path_factory):
    """A run that was stopped after a checkpoint, and resumed."""
    output = tmp_path_factory.mktemp("tuned") / "run"
    flags = [f"--steps={STEPS}", "--batch-size=3", "--learning-rate=5e-3", "--language=en", "--save-every=20"]
    start = ["finetune", clips[1], "--model", small_whisper, "--output", output, device, *flags]
    with subprocess.Popen([*COMMAND, *map(str, start)]) as process:
        wait_until(lambda: any(output.glob("checkpoint*/*")) or process.poll() is not None)
        process.send_signal(signal.SIGTERM)
    assert 20 <= len(metrics(output)) < STEPS
    shardwright("finetune", "--output", output, "--resume", device)
    return output


def test_a_stopped_run_resumes_and_learns(tuned):
    steps = [line for line in metrics(tuned) if "loss" in line]
    assert [line["step"] for line in steps] == list(range(1, STEPS + 1))
    assert steps[-1]["loss"] < steps[0]["loss"] / 20


@pytest.mark.parametrize("search", [[], ["--beam-size=5", "--word-timestamps"]], ids=["greedy", "beams and words"])
def test_it_transcribes_what_it_learnt(tuned, clips, device, search, tmp_path):
    shardwright("transcribe", *clips[0], "--model", tuned, device, "-f", "json", "-o", tmp_path, *search)
    for name, text in zip(CLIPS, clips[0].values(), strict=True):
        result = json.loads((tmp_path / name).with_suffix(".json").read_text())
        assert result["text"].strip() == text
        if search:
            words = [word for segment in result["segments"] for word in segment["words"]]
            times = [time for word in words for time in (word["start"], word["end"])]
            assert "".join(word["word"] for word in words).strip() == text
            assert times == sorted(times)
            assert 0 <= times[0] < times[-1] <= result["duration"]


def test_it_serves_what_it_learnt(tuned, clips, device, tmp_path):
    pytest.importorskip("openai")
    from tests.speech.server.running import running

    with running(tmp_path, f"--model={tuned}", device, "--batch-size=2") as server:
        for path, text in clips[0].items():
            with open(path, "rb") as file:
                assert server.transcribe(file).text.strip() == text
    assert "without CUDA graphs" not in server.log


def test_verify_passes(small_whisper, device):
    assert "relative error" in shardwright("verify", small_whisper, device, "--microbatches=2")
