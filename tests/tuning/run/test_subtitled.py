"""whisper-tiny, tuned on one subtitled window."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import faster_whisper
import numpy as np
import pysubs2
import pytest

from shardwright import WhisperEngine
from shardwright.speech.audio import load_audio
from tests.test_manual import blocks
from tests.tuning.data.files import write_srt
from tests.tuning.small import finetune, write_samples

pytestmark = pytest.mark.slow

# Not where the stock model would break or how it would spell, so the cues can only come from the tuning.
CUES = [
    (2.0, 3.8, "[Ann] The morning train was late again"),
    (3.8, 5.6, "so we walked to the office!"),
    (7.0, 8.8, 'Bob: "Can you call me back after lunch?"'),
]


@pytest.fixture(scope="module")
def talk(example_speech, tmp_path_factory):
    samples = np.zeros(9 * 16000, np.float32)
    for second, number in ((2, 1), (7, 5)):
        clip = load_audio(example_speech / f"clip-{number}.flac")[: 2 * 16000 if second == 7 else None]
        samples[second * 16000 :][: len(clip)] = clip
    folder = tmp_path_factory.mktemp("talks")
    write_srt(folder / "talk.en.srt", CUES)
    return write_samples(folder / "talk.wav", samples)


@pytest.fixture(scope="module")
def tuned(talk, tmp_path_factory):
    output = tmp_path_factory.mktemp("run") / "out" / "tuned"
    flags = {
        "data": talk.parent,
        "model": "tiny",
        "output": output,
        "steps": 30,
        "learning_rate": 1e-4,
        "freeze_encoder": True,
        "save_every": 0,
    }
    finetune(flags)
    return output


@pytest.mark.parametrize("skips_silence", [True, False])
def test_it_gives_its_cues_back(talk, tuned, skips_silence):
    segments = WhisperEngine.from_pretrained(tuned, "cpu", "fp32").transcribe(talk, energy_gate=skips_silence).segments
    assert [segment.text.strip() for segment in segments] == [text for *_, text in CUES]
    assert [(each.start, each.end) for each in segments] == [pytest.approx(cue[:2], abs=0.5) for cue in CUES]


def test_it_still_gives_long_audio_in_segments(tuned, example_speech):
    long = example_speech.parent / "talk" / "talk.ogg"
    transcript = WhisperEngine.from_pretrained(tuned, "cpu", "fp32").transcribe(long, mode="sequential")
    # So much tuning on three sentences spoils the words, but the times must still follow the sound.
    starts = [cue.start / 1000 for cue in pysubs2.load(long.with_name("talk.en.srt"))]
    found = [start for start in starts if any(abs(each.start - start) < 0.5 for each in transcript.segments)]
    assert len(found) > len(starts) / 2
    assert transcript.segments[-1].end == pytest.approx(transcript.duration, abs=1.5)


def test_it_converts_for_faster_whisper_as_the_manual_shows(talk, tuned):
    (command,) = (block for block in blocks("docs/training/finetuning.md", "sh") if block.startswith("ct2-"))
    program, *words = shlex.split(re.sub(r"\\\n", " ", command))
    subprocess.run([Path(sys.executable).with_name(program), *words], cwd=tuned.parents[1], check=True)
    model = faster_whisper.WhisperModel(str(tuned.with_name("tuned-ct2")), "cpu", compute_type="float32")
    segments, _ = model.transcribe(load_audio(talk), "en", beam_size=1, suppress_tokens=[], max_initial_timestamp=30)
    assert [segment.text.strip() for segment in segments] == [text for *_, text in CUES]
