import json
import re
import shutil

import numpy as np
import pytest
import torch

from shardwright import SpeechEngine


def test_standard_output_holds_the_text_and_nothing_else(run, clip):
    status, output, _ = run(clip, "--model", "tiny", "--dtype", "fp32")
    assert status == 0
    assert re.fullmatch(r"[Cc]an you call me back after lunch.\n", output)


def test_the_defaults_are_pythons(run, calls, clip):
    assert run(clip)[0] == 0
    placement = {}
    assert calls == {"model": "openai/whisper-large-v3-turbo", "placement": placement, "options": {"language": None}}


def test_openai_whispers_spellings_mean_the_same_as_ours(run, calls, clip, tmp_path):
    theirs = "--output_dir a --output_format srt --beam_size 2 --language German --word_timestamps True --fp16 False"
    theirs += " --condition_on_previous_text False --logprob_threshold None --temperature_increment_on_fallback 0.5"
    ours = "-o b -f srt --beam-size 2 --language de --word-timestamps --dtype fp32 --no-condition-on-previous-text"
    ours += " --logprob-threshold none --temperature-increment-on-fallback 0.5"
    for flags in (theirs, ours):
        assert run(clip, *flags.split())[:2] == (0, "")
        assert calls.pop("placement")["dtype"] == "fp32"
        assert calls.pop("options") == {
            "language": "de",
            "beam_size": 2,
            "word_timestamps": True,
            "condition_on_previous_text": False,
            "logprob_threshold": None,
            "temperature": [0, 0.5, 1],
        }
    assert (tmp_path / "a/clip-5.srt").read_bytes() == (tmp_path / "b/clip-5.srt").read_bytes() != b""


def test_inputs_with_one_stem_do_not_overwrite_each_other(run, calls, clip, tmp_path):
    names = ["a/talk.flac", "b/Talk.flac", "a/talk.wav", "a/talk.flac-2.ogg", "a/other.v2.flac"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(clip, name)
    assert run(*names, "--output-dir", "out", "--temperature-increment-on-fallback", "none")[0] == 0
    stems = ["talk.flac", "Talk.flac-3", "talk.wav", "talk.flac-2", "other.v2"]
    expected = {f"{stem}.{format}" for stem in stems for format in ("txt", "srt", "vtt", "tsv", "json")}
    assert {path.name for path in (tmp_path / "out").iterdir()} == expected | {".shardwright"}


def test_bad_files_are_named_the_others_are_done_and_the_status_is_not_zero(run, calls, example_speech, clip, tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "[red]cut.flac").write_bytes((example_speech / "clip-8.flac").read_bytes()[:20000])
    status, output, messages = run("empty.wav", "[red]cut.flac", clip, "gone.mp3", "-f", "json")
    assert status == 1
    assert [json.loads(line)["file"] for line in output.splitlines()] == [str(clip)]
    assert all(text in messages for text in ("empty.wav is empty", "[red]cut.flac is", "gone.mp3", "3 of 4"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--beam-size five", "--beam-size takes a whole number"),
        ("--language Germn", "Did you mean 'german'"),
        ("--word_timestamps yes", "True or False"),
        ("--task summarise", "transcribe, translate"),
        ("-f docx", "txt, srt"),
        ("--max-line-width 40", "--output-format srt"),
        ("--output-dir file/below", "Cannot write in"),
    ],
)
def test_a_mistake_is_one_message_before_the_model_is_loaded(run, calls, clip, tmp_path, flags, message):
    (tmp_path / "file").touch()
    status, output, messages = run(clip, *flags.split())
    assert (status, output, calls) == (1, "", {})
    assert message in messages
    assert len(messages.splitlines()) == 1


def test_cues_cut_inside_segments_turn_word_timestamps_on(run, calls, clip):
    status, output, _ = run(clip, "-f", "vtt", "--max-words-per-line", "1")
    assert status == 0
    assert output.startswith("WEBVTT\n\n")
    assert calls["options"]["word_timestamps"]


def test_running_out_of_gpu_memory_says_which_flags_help(run, clip, monkeypatch):
    def load(name, **placement):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has")

    monkeypatch.setattr(SpeechEngine, "from_pretrained", load)
    status, _, messages = run(clip)
    assert status == 1
    assert "--batch-size" in messages
    assert len(messages.splitlines()) == 1


@pytest.mark.parametrize(
    "allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: np.empty(2**60, np.uint8), lambda: b"a" * 2**60]
)
@pytest.mark.parametrize("name", ["transcribe", "export"])
def test_any_lack_of_memory_is_one_line(command, clip, monkeypatch, allocate, name):
    monkeypatch.setattr(SpeechEngine, "from_pretrained", lambda *_, **__: allocate())
    status, _, messages = command(name, *([clip] if name == "transcribe" else ["tiny", "out"]))
    assert status == 1
    assert messages.startswith("Error: The process ran out of memory.")
    assert len(messages.splitlines()) == 1


@pytest.mark.parametrize("flags", ["-f txt", "-f json", "-o out", "--\x1b[2J.flac"])
def test_no_escape_code_in_a_name_reaches_the_terminal(run, calls, clip, flags):
    name = "a\x1b]0;title\x07\x9b2J\r\nb.flac"
    shutil.copy(clip, name)
    _, output, messages = run(name, f"gone-{name}", *flags.split())
    assert re.search(r"\\(u00|x)1b", messages)
    assert not re.search("[\x1b\x07\x9b\r]|^b.flac", output + messages, re.MULTILINE)
    if flags == "-f json":
        assert json.loads(output)["file"] == name
