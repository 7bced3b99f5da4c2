"""whisper-tiny on speech, through the public methods."""

import subprocess
import sys

import numpy as np
import pytest

from shardwright import DataError, ModelError, OptionError, WhisperEngine
from tests.marks import slow
from tests.speech.scoring import count_errors
from tests.speech.whisper.toy import toy_audio, toy_engine, toy_features, toy_model


def wer(reference, transcript):
    return count_errors(reference, transcript.text, "en").wer


@pytest.mark.quick
def test_greedy_tokens_equal_those_of_transformers_from_a_live_model(stock, processor, spoken):
    features = processor([spoken[7][0], spoken[4][0]], sampling_rate=16000, return_tensors="pt").input_features
    expected = [[token for token in row if token != 50257] for row in stock.generate(features, language="en").tolist()]
    engine = WhisperEngine(stock, processor, device="cpu", dtype="fp32")
    assert engine.generate(features) == expected
    assert engine.generate(features[1:], "English") == expected[1:]


def test_a_file_gives_its_text_language_and_times(tiny, example_speech, spoken):
    samples, text = spoken[0]
    transcript = tiny.transcribe(example_speech / "clip-1.flac", word_timestamps=True, beam_size=2)
    assert (wer(text, transcript), transcript.language, transcript.duration) == (0, "en", len(samples) / 16000)
    assert 0.5 < transcript.language_probability <= 1
    words = [word for segment in transcript.segments for word in segment.words]
    assert [word.word.strip() for word in words] == transcript.text.split()
    times = [time for word in words for time in (word.start, word.end)]
    assert times == sorted(times)
    assert times[0] < 0.5
    assert times[-1] > transcript.duration - 1


def test_silence_gives_no_text_and_quiet_speech_does(tiny, spoken):
    dither = np.random.default_rng(0).triangular(-1, 0, 1, 40 * 16000).round().astype(np.int16)
    digital, dithered, quiet = tiny.transcribe_many([np.zeros(40 * 16000), dither, spoken[1][0] / 100])
    assert (digital.text, digital.segments, digital.language, dithered.text) == ("", (), None, "")
    assert wer(spoken[1][1], quiet) < 0.1


@pytest.mark.parametrize("options", [{}, slow({"timestamps": False})], ids=str)
def test_passages_a_minute_apart_come_once_and_on_time(tiny, spoken, options):
    (first, first_text), (second, second_text) = spoken[1:3]
    noise = np.random.default_rng(0).normal(0, 1e-3, 60 * 16000)
    transcript = tiny.transcribe(np.concatenate([first, noise, second]), "en", **options)
    assert wer(f"{first_text} {second_text}", transcript) < 0.1
    pause = len(first) / 16000
    times = [time for segment in transcript.segments for time in (segment.start, segment.end)]
    assert times == pytest.approx([0, pause, pause + 60, transcript.duration], abs=1)


def test_the_command_and_a_saved_model_need_no_transformers(example_speech):
    script = (
        "import sys, shardwright.cli.main; assert 'torch' not in sys.modules; import shardwright as sw;"
        "engine = sw.WhisperEngine.from_pretrained('tiny', dtype='fp32');"
        "print(engine.transcribe(sys.argv[1], initial_prompt='Hello.').text); assert 'transformers' not in sys.modules"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, example_speech / "clip-5.flac"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "after lunch" in done.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam_sise": 2}, "Did you mean 'beam_size'"),
        ({"beam_size": 0}, "at least 1"),
        ({"beam_size": 10**6}, "from 1 to 64"),
        ({"beam_size": 5, "temperature": 0.5}, "beam_size=5.*temperature is 0.5"),
        ({"patience": 2}, "patience=2.*beam_size is 1"),
        ({"temperature": ()}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"word_timestamps": "False"}, "word_timestamps"),
        ({"suppress_tokens": "-1"}, "list of numbers"),
        ({"clip_timestamps": [9, 3]}, "must rise"),
        ({"carry_initial_prompt": True}, "there is none"),
        ({"initial_prompt": "word " * 9}, "has 45 tokens, and there is room for 19"),
        ({"hotwords": "word " * 9}, "hotwords has 45 tokens"),
        ({"hotwords": "word word", "initial_prompt": "word word"}, "has 10 tokens, and there is room for 9"),
        ({"hotwords": ["a", "b"]}, "must be text"),
        ({"channels": "left"}, "channels"),
        ({"vad_filter": "auto"}, "vad_filter"),
        ({"language": "Klingon"}, "no language 'Klingon'"),
        ({"language": "Cantonese"}, "no token"),
        ({"language": ["en", "de"]}, "2 languages for 1 inputs"),
        ({"on_error": "skip"}, "function"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_refused_at_the_call_and_not_at_the_first_result(options, message):
    with pytest.raises(OptionError, match=message):
        toy_engine().transcribe_many([toy_audio(1)], **options)


@pytest.mark.parametrize(
    "one", ["talk.mp3", np.zeros(9, np.float32), np.zeros((99, 2), np.int16)], ids=["path", "array", "stereo"]
)
def test_one_recording_is_not_taken_for_many(one):
    with pytest.raises(OptionError, match="use transcribe"):
        toy_engine().transcribe_many(one)


def test_an_array_of_two_rows_is_refused_and_a_list_of_them_is_two_recordings():
    rows = np.stack([toy_audio(1)] * 2)
    with pytest.raises(OptionError, match=r"stereo.*list\(array\)"):
        toy_engine().transcribe_many(rows)
    assert len(list(toy_engine().transcribe_many(list(rows), temperature=0))) == 2


def test_an_english_only_model_gets_no_language_tokens_and_refuses_others():
    engine = toy_engine(toy_model(is_multilingual=False))
    vocabulary = engine.model.assets.vocabulary
    assert vocabulary.prompt("en", "transcribe", True) == [vocabulary.start]
    assert engine.transcribe(toy_audio(1)).language == "en"
    for options in ({"language": "de"}, {"task": "translate"}):
        with pytest.raises(OptionError, match="English"):
            engine.transcribe(toy_audio(1), **options)


def test_turbo_refuses_to_translate():
    engine = toy_engine()
    engine.model.assets.config.update(d_model=1280, encoder_layers=32, decoder_layers=4)
    with pytest.raises(OptionError, match="large-v3-turbo"):
        engine.transcribe(toy_audio(1), task="translate")


def test_a_folder_without_a_tokenizer_says_what_to_add(tmp_path):
    toy_model().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="save_pretrained of the processor"):
        WhisperEngine.from_pretrained(tmp_path)


def test_a_model_tuned_to_translate_does_so_unless_told_otherwise():
    tuned, features = toy_engine(toy_model(task="translate")), toy_features(3)
    translated, transcribed = (tuned.generate(features, "de", task=task) for task in ("translate", "transcribe"))
    assert tuned.generate(features, "de") == translated != transcribed


def test_generate_says_which_part_of_a_processors_output_it_takes():
    with pytest.raises(DataError, match=r"\.input_features"):
        toy_engine().generate({"input_features": toy_features(1)})


def test_auto_detects_the_language_even_for_a_model_tuned_on_one():
    audio = toy_audio(2)
    detected = toy_engine().transcribe(audio, temperature=0).language
    saved = "de" if detected == "en" else "en"
    tuned = toy_engine(toy_model(language=saved))
    assert [tuned.transcribe(audio, name, temperature=0).language for name in (None, "auto")] == [saved, detected]
