"""whisper-tiny on real recordings."""

import csv

import numpy as np
import pytest
import torch

from shardwright import WhisperEngine
from shardwright.speech.audio import load_audio
from shardwright.speech.whisper.model.features import log_mel
from tests.speech.scoring import count_errors, pooled

pytestmark = pytest.mark.slow


def rows(folder, name="metadata.csv"):
    with open(folder / name, encoding="utf-8") as file:
        return [row | {"path": folder / row["file_name"]} for row in csv.DictReader(file)]


def features_of(path):
    return log_mel(torch.from_numpy(load_audio(path)), 80)


@pytest.mark.timeout(1800)
def test_greedy_tokens_equal_those_of_transformers_at_batch_1_and_8(tiny, stock, processor, english_speech):
    paths = [row["path"] for row in rows(english_speech)]
    expected = []
    for path in paths:
        features = processor(load_audio(path), sampling_rate=16000, return_tensors="pt").input_features
        expected.append([token for token in stock.generate(features, language="en")[0].tolist() if token != 50257])
    assert [tiny.generate(features_of(path), "en")[0] for path in paths] == expected
    assert tiny.generate(torch.stack(list(map(features_of, paths))), "en") == expected


@pytest.mark.parametrize("compile", [False, True])
def test_a_short_clip_after_a_long_one_gives_what_it_gives_alone(english_speech, compile):
    short, *_, long = sorted((row["path"] for row in rows(english_speech)), key=lambda path: path.stat().st_size)
    engine = WhisperEngine.from_pretrained("tiny", device="cpu", dtype="fp32", compile=compile, batch_size=1)
    alone, longer, after = engine.generate(torch.stack([features_of(path) for path in (short, long, short)]))
    assert after == alone
    assert len(longer) > len(alone)


def test_one_batch_of_three_languages_comes_out_each_in_its_own(tiny, real_speech):
    clips = rows(real_speech / "fleurs")[::5]
    transcripts = list(tiny.transcribe_many([row["path"] for row in clips]))
    assert [transcript.language for transcript in transcripts] == ["de", "de", "es", "es", "fr", "fr"]
    for row, transcript in zip(clips, transcripts, strict=True):
        assert count_errors(row["text"], transcript.text, row["language"]).cer < 0.3


def test_translation_gives_the_stock_models_english(tiny, stock, processor, real_speech):
    path = real_speech / "fleurs/fleurs-de-000.ogg"
    transcript = tiny.transcribe(path, task="translate", timestamps=False, temperature=0, vad_filter=False)
    tokens = stock.generate(features_of(path)[None], language="de", task="translate")[0]
    assert transcript.language == "de"
    assert " the " in transcript.text
    assert transcript.text == processor.decode(tokens, skip_special_tokens=True).strip()


def test_every_format_transcribes(real_speech):
    base, clips = WhisperEngine.from_pretrained("base"), rows(real_speech / "formats")  # tiny mishears 8 kHz speech.
    for row, transcript in zip(clips, base.transcribe_many([row["path"] for row in clips], language="en"), strict=True):
        assert transcript.duration > 2
        text = transcript.text.replace("1, 2, 3", "one two three")  # The normaliser reads those words as 123.
        assert not row["text"] or count_errors(row["text"], text, "en").cer < 0.25, (row, text)


def test_speech_turned_down_by_40_db_is_as_well_transcribed(tiny, real_speech):
    """Rounding to 16 bits so far down adds noise. The loud copy has that noise too, so only the level differs."""
    clips = rows(real_speech / "librispeech")
    quiet = [(load_audio(row["path"]) * 0.01 * 32767).round().astype(np.int16) for row in clips]
    rates = []
    for samples in (quiet, [each * np.float32(100 / 32768) for each in quiet]):
        texts = [transcript.text for transcript in tiny.transcribe_many(samples, language="en")]
        assert all(texts)
        rates.append(pooled(count_errors(row["text"], text, "en") for row, text in zip(clips, texts, strict=True)).wer)
    assert rates[0] < rates[1] + 0.01, rates


@pytest.mark.parametrize("options", [{}, {"mode": "chunked"}, {"timestamps": False}], ids=str)
def test_no_passage_of_the_long_file_is_lost_or_repeated(tiny, real_speech, options):
    passages = rows(real_speech / "longform", "segments.csv")
    transcript = tiny.transcribe(passages[0]["path"], word_timestamps=True, **options)
    words = [word for segment in transcript.segments for word in segment.words]
    for row in passages:
        heard = "".join(w.word for w in words if float(row["start"]) <= (w.start + w.end) / 2 < float(row["end"]))
        assert count_errors(row["text"], heard, "en").wer < 0.35, (row, heard)


def test_real_passages_around_a_minute_of_noise_come_once_and_on_time(tiny, real_speech):
    first, second = rows(real_speech / "librispeech")[2:4]
    parts = [load_audio(first["path"]), np.random.default_rng(0).normal(0, 2e-3, 960_000), load_audio(second["path"])]
    transcript = tiny.transcribe(np.concatenate(parts))
    alone = " ".join(tiny.transcribe(part).text for part in parts[::2])
    assert count_errors(alone, transcript.text, "en").wer < 0.15
    times = [time for segment in transcript.segments for time in (segment.start, segment.end)]
    assert times == pytest.approx(np.cumsum([0, *map(len, parts)]) / 16000, abs=1)
