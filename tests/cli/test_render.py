import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.speech.transcript.test_cues import spoken
from tests.speech.transcript.test_reader import said_by, talk
from tests.speech.transcript.test_writers import transcript_of


@pytest.fixture
def render(command):
    said_by(talk(), "Speaker 1", "Speaker 2").save("talk.json")
    return lambda *arguments: command("render", *arguments)


@pytest.fixture
def corrected(run, calls, clip):
    """The outputs of `transcribe`, with a correction in the json."""
    assert run(clip, "-o", "out")[0] == 0
    path = Path("out/clip-5.json")
    content = json.loads(path.read_text())
    content["segments"][0]["text"] = "Corrected."
    path.write_text(json.dumps(content))
    return path


def test_the_text_is_printed_with_the_names(render):
    expected = "[Ann Lee] We saw Mr Hail on Monday.\n[Bob] He was in good health.\n"
    assert render("talk.json", "--speaker-names", "Ann Lee, Bob") == (0, expected, "")


def test_it_imports_no_model_library(render):
    code = "import sys; from shardwright.cli.main import app; app(standalone_mode=False); print(*sys.modules)"
    arguments = ["render", "talk.json", "-o", "out", "--broadcast"]
    modules = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True).split()
    assert not {"torch", "transformers", "onnxruntime", "av"} & set(modules)
    assert {path.suffix for path in Path("out").glob("talk.*")} == {".txt", ".srt", ".vtt", ".tsv", ".md"}


def test_it_replaces_the_unedited_outputs_for_the_same_recording_and_then_its_own(render, corrected):
    for _ in range(2):
        status, _, messages = render(corrected, "-o", "out", "-f", "srt")
        assert (status, messages.split()[0]) == (0, "Replaced")
        assert "Corrected." in Path("out/clip-5.srt").read_text()


def test_transcribe_does_not_undo_what_was_rendered(render, corrected, run, clip):
    render(corrected, "-o", "out", "-f", "srt")
    assert run(clip, "-o", "out", "-f", "srt")[0] == 1
    assert "Corrected." in Path("out/clip-5.srt").read_text()


@pytest.mark.parametrize(("name", "cause"), [("clip-5.srt", "has been edited"), ("clip-5.md", "no record")])
def test_a_persons_file_is_replaced_only_with_overwrite(render, corrected, name, cause):
    path = Path("out", name)
    path.write_text("Mine.")
    status, _, messages = render(corrected, "-o", "out")
    assert (status, path.read_text()) == (1, "Mine.")
    assert cause in messages
    assert render(corrected, "-o", "out", "--overwrite")[0] == 0
    assert "Corrected." in path.read_text()


def test_the_outputs_for_another_recording_are_not_replaced(render, corrected):
    Path("talk.json").rename("clip-5.json")
    assert "another input" in render("clip-5.json", "-o", "out", "-f", "srt")[2]


def test_its_input_is_never_replaced(render):
    assert "which is an input" in render("talk.json", "-o", ".", "-f", "json", "--overwrite")[2]


def test_json_still_names_the_recording(render, corrected, clip):
    assert json.loads(render(corrected, "-f", "json")[1])["file"] == str(clip)


def test_bad_files_are_named_and_the_others_are_done(render):
    talk().save("plain.json")
    status, _, messages = render("gone.json", "plain.json", "talk.json", "-f", "rttm")
    assert status == 1
    assert "Cannot read gone.json" in messages
    assert "plain.json: rttm says who speaks" in messages
    assert Path("talk.rttm").read_text().startswith("SPEAKER talk 1 0.000 3.000")


def test_fast_cues_are_reported_once_for_both_formats(render):
    transcript_of(spoken("This sentence has just forty characters.", start=2, pace=0.1)).save("fast.json")
    assert render("fast.json", "-f", "srt,vtt", "--broadcast")[2].count("fast.json: 1 of 1 cues is too fast") == 1


@pytest.mark.parametrize(
    ("flags", "advice"), [("-f rttm", "--diarize"), ("--speaker-names A", "--diarize"), ("--mark-doubts", "format md")]
)
def test_transcribe_refuses_what_it_could_not_write_before_the_model_is_loaded(run, calls, clip, flags, advice):
    status, _, messages = run(clip, *flags.split())
    assert (status, calls) == (1, {})
    assert advice in messages
