import io
import json
import ntpath
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from shardwright.cli import origin, record, transcribe
from shardwright.cli.origin import FileSource
from tests.cli.conftest import write_wav
from tests.speech.engine.beeps import beeps

MONDAY = ("monday", "-o", "out", "-f", "txt")
TUESDAY = ("tuesday", *MONDAY[1:])
OUTPUT = Path("out/call.txt")


@pytest.fixture(autouse=True)
def days(run, loads):
    """Two recordings of one name and size, of which Monday's has its output."""
    write_wav("monday/call.wav", beeps("low"))
    write_wav("tuesday/call.wav", beeps("high"))
    assert run(*MONDAY)[0] == 0
    loads.clear()


def edit():
    OUTPUT.write_text("mine\n")


def forget():
    shutil.rmtree("out/.shardwright")


def change_the_sound():
    times = os.stat("monday/call.wav")
    write_wav("monday/call.wav", beeps("middle"))
    os.utime("monday/call.wav", ns=(times.st_atime_ns, times.st_mtime_ns))


def spoil_the_record(text):
    (file,) = Path("out/.shardwright").glob("*.record")
    file.write_text(text(file.read_text()))


@pytest.mark.parametrize(
    ("change", "arguments", "cause"),
    [
        (edit, MONDAY, "has been edited"),
        (edit, (*MONDAY, "--skip-existing", "--seed", "1"), "have changed too"),
        (forget, MONDAY, "no record"),
        (lambda: spoil_the_record(lambda text: text[:40]), MONDAY, "no record"),
        (lambda: spoil_the_record(lambda text: text.replace('"version": 1', '"version": 2')), MONDAY, "no record"),
        (lambda: None, TUESDAY, "another input"),
        (lambda: None, (*TUESDAY, "--skip-existing"), "another input"),
    ],
)
def test_what_is_not_our_unedited_output_for_the_recording_needs_overwrite(run, loads, change, arguments, cause):
    change()
    before = OUTPUT.read_text()
    status, _, messages = run(*arguments)
    assert (status, loads, OUTPUT.read_text()) == (1, [], before)
    assert cause in messages
    assert "Replaced out/call.txt" in run(*arguments, "--overwrite")[2]
    assert run(*arguments)[0] == 0


@pytest.mark.parametrize(
    ("change", "flags", "redone"),
    [
        (lambda: None, "", False),
        (edit, "", False),
        (lambda: os.utime("monday/call.wav"), "", False),
        (lambda: None, "--threads 1 --batch-size 3 --beam-size 1 --model turbo --quantize auto --overwrite", False),
        (change_the_sound, "", True),
        (lambda: None, "--model tiny", True),
        (lambda: None, "--quantize none", True),
        (lambda: None, "--language en", True),
        (lambda: None, "--hotwords Ada", True),
        (lambda: None, "--clip-timestamps 0,0.8", True),
    ],
)
def test_an_output_is_skipped_only_if_its_source_and_options_match(run, loads, change, flags, redone):
    change()
    for _ in range(2):
        assert run(*MONDAY, "--skip-existing", *flags.split())[0] == 0
        assert len(loads) == redone


def test_the_shape_of_subtitles_concerns_only_subtitles(run):
    run(*MONDAY[:-1], "txt,srt")
    assert "Replaced out/call.srt for" in run(*MONDAY[:-1], "txt,srt", "--skip-existing", "--max-line-width", "9")[2]


def test_a_model_that_was_trained_again_in_its_folder_is_another_model(run, loads):
    Path("tuned").mkdir()
    for weights, count in (("a", 1), (None, 1), ("bb", 2)):
        if weights:
            Path("tuned/model.safetensors").write_text(weights)
        run(*MONDAY, "--skip-existing", "--model", "./tuned")
        assert len(loads) == count


def test_outputs_with_no_record_are_kept_and_that_is_said(run):
    forget()
    edit()
    status, _, messages = run(*MONDAY[:-1], "txt,srt", "--skip-existing")
    assert (status, OUTPUT.read_text()) == (0, "mine\n")
    assert "keeping out/call.txt unchecked" in messages
    assert "Wrote out/call.srt" in messages


def test_a_record_holds_after_its_folder_is_moved_alone_or_with_the_recordings(run, loads, monkeypatch):
    shutil.copytree("out", "far/away")
    assert (run("monday", "-o", "far/away", "-f", "txt", "--skip-existing")[0], loads) == (0, [])
    for folder in ("monday", "out"):
        shutil.copytree(folder, f"moved/{folder}")
    monkeypatch.chdir("moved")
    change_the_sound()
    assert run(*MONDAY, "--skip-existing")[0] == 0
    assert OUTPUT.read_text() == "middle\n"


def test_a_pipe_is_never_taken_for_the_one_before(run, monkeypatch):
    for day, status in (("monday", 0), ("tuesday", 1)):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path(day, "call.wav").read_bytes())))
        assert run("-", *MONDAY[1:], "--skip-existing")[0] == status
    assert Path("out/stdin.txt").read_text() == "low\n"


def test_a_record_names_no_path_and_no_prompt(run, tmp_path):
    run(*MONDAY, "--initial-prompt", "Lovelace", "--hotwords", "Babbage", "--prefix", "Byron", "--seed", "7")
    (file,) = Path("out/.shardwright").glob("*.record")
    assert json.loads(file.read_text())["outputs"][".txt"]["settings"]["seed"] == 7
    for secret in ("Lovelace", "Babbage", "Byron", "monday", "call", tmp_path.name):
        assert secret not in file.name + file.read_text()


def test_on_windows_recordings_may_be_on_another_drive_than_their_outputs(monkeypatch):
    monkeypatch.setattr(origin, "os", SimpleNamespace(path=ntpath))
    assert len({origin.Source([f"{drive}:/call.wav"]).place("C:/out") for drive in "CDE"}) == 3


def test_an_edit_during_the_work_is_kept_and_so_is_the_work(run, monkeypatch):
    load = transcribe.load_engine
    monkeypatch.setattr(transcribe, "load_engine", lambda flags: edit() or load(flags))
    Path("out/call.new.txt").write_text("also mine\n")
    status, _, messages = run(*MONDAY)
    assert status == 1
    assert "out/call.new2.txt" in messages
    texts = [Path(f"out/call{part}.txt").read_text() for part in ("", ".new", ".new2")]
    assert texts == ["mine\n", "also mine\n", "low\n"]


@pytest.mark.parametrize("writes", range(3))
@pytest.mark.parametrize("edited", [False, True])
def test_the_record_is_true_wherever_a_kill_falls(run, monkeypatch, writes, edited):
    if edited:
        edit()
    written = []

    def write_until_killed(path, text, write=record.write_whole):
        if len(written) == writes:
            raise SystemExit(137)
        written.append(write(path, text))

    with monkeypatch.context() as patch:
        patch.setattr(record, "write_whole", write_until_killed)
        assert run(*TUESDAY, "--overwrite")[0] == 137
    owner, other = (TUESDAY, MONDAY) if OUTPUT.read_text() == "high\n" else (MONDAY, TUESDAY)
    assert "Skipping 1 of 1" in run(*owner, "--skip-existing")[2]
    assert "another input" in run(*other, "--skip-existing")[2]


def test_of_jobs_that_write_one_name_at_once_one_gets_it_and_no_text_is_lost():
    def write(number):
        Path(f"{number}.wav").write_text(str(number))
        own = record.Record(Path("out/same"), FileSource(f"{number}.wav"))
        return own.write({".txt": (str(number), {}), f".{number}": ("", {})})[1]

    with ThreadPoolExecutor(6) as pool:
        diverted = list(pool.map(write, range(6)))
    assert diverted.count([]) == 1
    assert sorted(path.read_text() for path in Path("out").glob("same*.txt")) == list("012345")
    for number in range(6):
        own = record.Record(Path("out/same"), FileSource(f"{number}.wav"), skip_existing=True)
        assert own.judge(f".{number}", {}) is record.Action.SKIP


def test_an_output_that_cannot_be_written_is_refused_before_the_work(run, loads):
    Path("out/call.srt").mkdir()
    status, _, messages = run(*MONDAY[:-1], "srt", "--overwrite")
    assert (status, loads) == (1, [])
    assert "Cannot write out/call.srt" in messages
