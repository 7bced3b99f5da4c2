"""Pieces and their order, on the toy model's 3 s windows."""

import pytest

from shardwright.speech.whisper.decoding.search import Search
from tests.speech.sounds import music
from tests.speech.whisper.heard import result
from tests.speech.whisper.toy import at, outline, toy_audio, toy_engine, toy_model


def test_a_piece_that_the_model_left_unfinished_is_resumed_in_order(scripted):
    script = [[at(0), 64, at(1), at(1)], [at(0), 66, at(1)], [at(0), 65, at(1)]]
    assert scripted(script, 4, mode="chunked")[0].text == "a b c"


def test_a_model_tuned_without_timestamps_is_cut_into_pieces_that_cover_the_audio(scripted):
    engine = toy_engine(toy_model(trained_without_timestamps=True))
    transcript, asked = scripted([[64]], 10, engine)
    edges = [time for segment in transcript.segments for time in (segment.start, segment.end)]
    assert edges[0] == 0
    assert edges[1:-1:2] == edges[2::2]
    assert edges[-1] == 10
    assert all(context == [] for _, context in asked)


def test_windows_are_kept_apart_where_the_model_writes_no_first_space(scripted):
    transcript, _ = scripted([[64], [65]], 4, timestamps=False)
    assert transcript.text == "".join(segment.text for segment in transcript.segments) == "a b"


def test_the_first_piece_speaks_for_the_language_of_the_others():
    engine = toy_engine()
    audio = toy_audio(12)
    options = {"mode": "chunked", "temperature": 0}
    detected = engine.transcribe(audio, **options)
    first = engine.transcribe(audio, clip_timestamps=[0, 3.1], **options)
    assert (detected.language, detected.language_probability) == (first.language, first.language_probability)
    assert outline(detected) == outline(engine.transcribe(audio, detected.language, **options))


@pytest.mark.parametrize(
    ("options", "first", "searches"),
    [
        ({}, {}, [(1, 0)]),
        ({"beam_size": 3}, {}, [(1, 0), (3, 0)]),
        ({"beam_size": 3}, {"avg_logprob": -2.0}, [(1, 0)]),
        ({}, {"ended": False, "compression_ratio": 9.0}, [(1, 0), (1, 0), (1, 0.2)]),
        ({}, {"compression_ratio": 9.0}, [(1, 0)]),
    ],
    ids=["a song", "beams", "noise", "a loop", "a chorus"],
)
def test_doubtful_sound_gets_one_cheap_pass_and_the_full_search_only_if_it_has_words(
    monkeypatch, options, first, searches
):
    engine, asked = toy_engine(), []
    lyrics = [at(0), *engine.model.assets.vocabulary.encode(" a b c d e f g h i j k"), at(2)]

    def answer(search, *_):
        asked.append((search.width, search.temperature))
        return result(lyrics, **{} if search.temperature else first)

    monkeypatch.setattr(Search, "result", answer)
    transcript = engine.transcribe(music(2), "en", vad_filter=None, **options)
    assert asked == searches
    assert bool(transcript.text) == ("avg_logprob" not in first)
