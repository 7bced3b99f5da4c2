import dataclasses
import json
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from faster_whisper.feature_extractor import FeatureExtractor as TheirFeatureExtractor
from faster_whisper.tokenizer import _LANGUAGE_CODES

from shardwright.errors import AudioError, OptionError
from shardwright.faster_whisper import BatchedInferencePipeline, decode_audio
from shardwright.speech.whisper.decoding.batch import SearchBatch
from shardwright.speech.whisper.decoding.decoders import Hypothesis
from tests.speech.whisper.requests import ReadOnDemand

QUICK = {"language": "en", "beam_size": 1}


@pytest.fixture(params=["sequential", "batched"])
def either(request, model):
    return model if request.param == "sequential" else BatchedInferencePipeline(model)


def segments_of(model, audio, **options):
    return list(model.transcribe(audio, **QUICK | options)[0])


def text_of(model, audio, **options):
    return "".join(segment.text for segment in segments_of(model, audio, **options))


def test_the_defaults_detect_and_search_with_five_beams_in_one_pass(either, clip, searches):
    segments, info = either.transcribe(clip)
    assert (info.language, info.duration) == ("en", len(clip) / 16000)
    assert info.all_language_probs[0] == ("en", info.language_probability)
    assert sum(probability for _, probability in info.all_language_probs) == pytest.approx(1, abs=1e-3)
    (segment,) = segments
    assert "late again" in segment.text
    assert (segment.id, segment.words, segment.temperature, type(segment.tokens)) == (1, None, 0, list)
    assert [search.width for search in searches] == [5]
    json.dumps([segment._asdict(), dataclasses.asdict(info)])


def test_a_given_language_decodes_nothing_until_asked(model, clip, searches):
    _, info = model.transcribe(clip, language="de")
    assert (info.language, info.language_probability, info.all_language_probs) == ("de", 1, None)
    assert (info.duration_after_vad, info.vad_options, searches) == (info.duration, None, [])


@pytest.mark.parametrize("read", [0, 1])
def test_dropped_segments_get_no_more_work(model, clip, searches, read):
    segments, _ = model.transcribe(np.tile(clip, 6), beam_size=1, without_timestamps=bool(read), chunk_length=read * 5)
    for _ in range(read):
        next(segments)
    del segments
    searches.clear()
    assert "late again" in text_of(model, clip)
    assert len(searches) == 1
    assert not model._engine._scheduler._requests


def test_the_voice_filter_drops_silence_and_keeps_the_recordings_times(either, gapped, searches):
    parameters = {"min_silence_duration_ms": 500, "speech_pad_ms": 200}
    segments, info = either.transcribe(gapped, vad_filter=True, vad_parameters=parameters, word_timestamps=True)
    words = {word.word.strip(" .?"): word for segment in segments for word in segment.words}
    assert 3 < words["morning"].start < 4
    assert words["office"].end < 8
    assert 12 < words["call"].start < 13
    assert (info.duration, info.vad_options.speech_pad_ms, len(searches)) == (16, 200, 1)
    assert 4 < info.duration_after_vad < 8
    assert len(parameters) == 2


@pytest.mark.parametrize("seconds", [0, 3])
def test_no_speech_gives_no_segments_and_still_a_language(either, seconds):
    segments, info = either.transcribe(np.zeros(seconds * 16000, np.float32), vad_filter=True)
    assert (list(segments), info.duration, info.duration_after_vad) == ([], seconds, 0)
    assert info.language in _LANGUAGE_CODES


@pytest.mark.parametrize("clips", ["11.5", "11.5,15", [11.5, 99]])
def test_only_the_clips_are_heard(model, gapped, clips):
    (segment,) = segments_of(model, gapped, clip_timestamps=clips, vad_filter=True, language=None)
    assert "call me back" in segment.text
    assert segment.start >= 11.5


@pytest.mark.parametrize(("batch_size", "widest"), [(1, 1), (8, 3)])
def test_batched_clips_come_in_their_order_and_share_a_batch(model, gapped, monkeypatch, batch_size, widest):
    sizes = []
    step = SearchBatch.step
    monkeypatch.setattr(SearchBatch, "step", lambda batch: sizes.append(len(batch.searches)) or step(batch))
    monkeypatch.setattr("shardwright.speech.engine.feed.ReadAhead", ReadOnDemand)
    clips = [{"start": 12, "end": 99}, {"start": 2.5, "end": 8}, {"start": 3, "end": 7.5}, {"start": 50, "end": 60}]
    found = segments_of(BatchedInferencePipeline(model), gapped, clip_timestamps=clips, batch_size=batch_size)
    assert [(s.id, s.start, s.end, "train" in s.text) for s in found] == [
        (1, 12, 16, False),
        (2, 2.5, 8, True),
        (3, 3, 7.5, True),
    ]
    assert max(sizes) == widest


def test_chunk_length_limits_the_windows(either, gapped):
    found = segments_of(either, gapped, chunk_length=5, vad_filter=True, without_timestamps=True)
    assert len(found) == 2
    assert "train" in found[0].text
    assert "lunch" in found[1].text


def test_the_prompt_leads_the_first_window_or_every_batched_one(either, model, gapped, searches):
    options = {"chunk_length": 5, "vad_filter": True, "condition_on_previous_text": False, "temperature": 0}
    segments_of(either, gapped, initial_prompt="Hello.", hotwords="Oslo", without_timestamps=True, **options)
    contexts = [model.hf_tokenizer.decode(search.previous) for search in searches]
    assert contexts == [" Oslo Hello.", " Oslo" if either is model else " Oslo Hello."]


def test_a_long_prompt_of_ids_keeps_its_end(model, clip, searches, caplog):
    segments_of(model, clip, initial_prompt=iter(range(1000, 1300)), max_new_tokens=1, temperature=0)
    assert searches[0].previous == list(range(1077, 1300))
    assert "initial_prompt has 300 tokens" in caplog.text


@pytest.mark.parametrize(("words", "kept"), [(150, 200), (223, 195)])
def test_hotwords_and_the_prompt_each_have_a_budget(model, clip, searches, words, kept):
    prompt = [50361, *range(1000, 1200), 50257]
    segments_of(model, clip, hotwords="boat " * words, initial_prompt=prompt, max_new_tokens=1, temperature=0)
    assert searches[0].previous == model.hf_tokenizer.encode(" boat" * words, add_special_tokens=False).ids + list(
        range(1200 - kept, 1200)
    )


@pytest.mark.parametrize("without_timestamps", [False, True])
def test_the_prefix_starts_the_first_window_alone(model, gapped, searches, without_timestamps):
    options = {"clip_timestamps": [0, 8, 11.5], "without_timestamps": without_timestamps, "temperature": 0}
    text = text_of(model, gapped, prefix="The Morning", hotwords="Oslo", **options)
    assert text.startswith(" The Morning ")
    assert "lunch" in text.lower()
    assert [(bool(search.prefix), bool(search.previous)) for search in searches] == [(True, False), (False, True)]


def test_the_silence_threshold_keeps_speech_and_drops_what_noise_gave(model, gapped):
    options = {"word_timestamps": True, "hallucination_silence_threshold": 1, "temperature": 0}
    assert text_of(model, gapped, **options) == text_of(model, gapped, temperature=0)
    noise = np.random.default_rng(0).normal(0, 0.01, 3 * 16000).astype(np.float32)
    options |= {"no_speech_threshold": None, "max_new_tokens": 8}
    assert text_of(model, noise, **options | {"hallucination_silence_threshold": None})
    assert not text_of(model, noise, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"beam_size": np.int64(2), "best_of": None, "max_new_tokens": np.int32(30), "patience": np.float32(0.1)},
        {"temperature": [np.float32(0.1)], "beam_size": None, "best_of": 0, "hotwords": False, "prefix": ""},
        {"temperature": -1, "chunk_length": 60, "max_initial_timestamp": 99, "suppress_tokens": np.array([-1, -2])},
        {"clip_timestamps": np.array([-1, np.inf]), "language": None, "language_detection_segments": np.int64(2)},
    ],
)
def test_loose_values_are_taken(model, clip, options):
    assert "late again" in text_of(model, clip, **options)


def test_clips_may_go_back(model, gapped):
    found = segments_of(model, gapped, clip_timestamps=[12, 16, 3, 8], condition_on_previous_text=False)
    assert [(segment.start, "train" in segment.text) for segment in found] == [(12, False), (3, True)]


@pytest.mark.parametrize(("reset_above", "carried"), [(0.5, True), (0.05, False)])
def test_text_sampled_above_the_reset_temperature_leads_no_window(model, clip, searches, reset_above, carried):
    options = {"temperature": 0.1, "best_of": 1, "beam_size": 5, "patience": 2, "clip_timestamps": [0, 2, 2, 3]}
    segments_of(model, clip, prompt_reset_on_temperature=reset_above, **options)
    assert bool(searches[-1].previous) == carried


@pytest.mark.parametrize(("penalty", "length"), [(0.4, 2), (0.6, 8), (1, 8)])
def test_length_penalty_is_the_exponent_of_the_length(model, clip, searches, penalty, length):
    segments_of(model, clip, length_penalty=penalty, max_new_tokens=1, temperature=0)
    rivals = [Hypothesis(tokens=[500] * 2, logprob=-1.0), Hypothesis(tokens=[500] * 8, logprob=-2.0)]
    assert len(searches[0].result(rivals, 0).tokens) == length


def test_marks_that_are_not_listed_stay_words_of_their_own(model, clip):
    (segment,) = segments_of(model, clip, word_timestamps=True, append_punctuations=",")
    assert [word.word for word in segment.words[-2:]] == [" office", "."]


def test_suppressed_tokens_never_come(model, clip):
    ids = model.hf_tokenizer.encode(" morning", add_special_tokens=False).ids
    assert " morning" not in text_of(model, clip, suppress_tokens=[-1, *ids], temperature=0)
    assert " morning" in text_of(model, clip, suppress_tokens=None)


def test_thresholds_that_nothing_passes_use_every_temperature(model, clip, searches):
    options = {"log_prob_threshold": 1, "no_speech_threshold": 2, "temperature": (0, 0.1), "best_of": 2}
    (segment,) = segments_of(model, clip, **options)
    assert (segment.temperature, len(searches), searches[-1].width) == (0.1, 2, 2)
    assert segments_of(BatchedInferencePipeline(model), clip, **options)[0].temperature == 0


@pytest.mark.parametrize(
    "option",
    [
        {"hallucination_silence_threshold": "2", "word_timestamps": True},
        {"chunk_length": -1},
        {"clip_timestamps": "a,b"},
        {"clip_timestamps": [{"start": 0, "end": 1}]},
        {"initial_prompt": [60000]},
        {"initial_prompt": 5},
        {"suppress_tokens": "-1"},
        {"vad_parameters": 500, "vad_filter": True},
        {"beam_size": 0},
        {"task": "summarise"},
        {"language": "klingon"},
        {"language_detection_segments": 0},
    ],
)
def test_an_option_that_cannot_be_honoured_is_named_by_the_call(model, clip, option):
    with pytest.raises(OptionError, match=next(iter(option))):
        model.transcribe(clip, **option)


def test_a_missing_file_fails_in_the_call(either, tmp_path):
    with pytest.raises(AudioError, match=r"gone\.wav"):
        either.transcribe(str(tmp_path / "gone.wav"), language="en")


def test_detect_language_ranks_the_supported_ones(model, gapped):
    language, probability, ranked = model.detect_language(gapped, vad_filter=True)
    assert (language, probability) == ranked[0]
    assert language == "en"
    assert sorted(dict(ranked)) == sorted(model.supported_languages) == sorted(set(_LANGUAGE_CODES) - {"yue"})


def test_features_are_theirs_and_tell_the_language(model, clip):
    features = model.feature_extractor(clip)
    np.testing.assert_allclose(features, TheirFeatureExtractor()(clip), atol=1e-3)
    assert model.detect_language(features=features)[0] == "en"
    with pytest.raises(OptionError, match=r"features of the shape \[80, frames\]"):
        model.detect_language(features=features.T)


@pytest.mark.parametrize(("threshold", "expected"), [(0.5, ("de", 0.6)), (0.65, ("fr", 0.7)), (0.9, ("fr", 0.7))])
def test_the_first_sure_window_tells_the_language_or_else_the_majority(model, monkeypatch, threshold, expected):
    heard = iter([{"de": 0.6}, {"fr": 0.7}, {"en": 0.8}, {"fr": 0.4}, {"es": 1.0}])

    def detect(*_):
        yield from ()
        return next(heard)

    monkeypatch.setattr(model._engine.model, "detect_language", detect)
    audio = np.zeros(150 * 16000, np.float32)
    _, info = model.transcribe(audio, language_detection_segments=4, language_detection_threshold=threshold)
    assert (info.language, info.language_probability) == expected


def test_multilingual_gives_each_window_its_language(model, clip, real_speech):
    german = decode_audio(real_speech / "fleurs" / "fleurs-de-000.ogg")
    options = {"clip_timestamps": [0, len(clip) / 16000, len(clip) / 16000], "language": None, "multilingual": True}
    first, *rest = segments_of(model, np.concatenate([clip, german]), **options)
    assert "late again" in first.text
    assert {"der", "die", "das", "und", "ist"} & set("".join(segment.text for segment in rest).lower().split())


def test_threads_share_one_model(model, clip, gapped):
    with ThreadPoolExecutor(3) as pool:
        texts = list(pool.map(lambda audio: text_of(model, audio, language=None), [clip, gapped[180000:], clip]))
    assert ["train" in text for text in texts] == [True, False, True]
    assert "lunch" in texts[1]


def test_progress_and_their_logger_report(model, clip, capsys, caplog):
    with caplog.at_level(logging.INFO, "faster_whisper"):
        segments_of(model, clip, log_progress=True)
    assert "100%" in capsys.readouterr().err
    assert {record.name for record in caplog.records} == {"faster_whisper"}
