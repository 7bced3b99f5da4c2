"""Windows, prompts and batches, on the toy model's 3 s windows."""

import dataclasses
import itertools
import threading

import pytest

from shardwright import AudioError
from shardwright.engine.search import Result, Search
from shardwright.engine.track import split_at_timestamps
from tests.engine import toy
from tests.engine.toy import FIRST, toy_audio, toy_engine, toy_model

RECORDINGS = [toy_audio(seconds, seed) for seed, seconds in enumerate([8, 1, 3.5, 0.3])]


def at(seconds):
    return FIRST + round(seconds * 50)


@pytest.fixture
def scripted(monkeypatch):
    """Transcribe with given tokens for each window. Gives the transcript, and each window's start and earlier text."""

    def run(script, seconds, engine=None, **options):
        answers, asked = itertools.chain(script, itertools.repeat(script[-1])), []

        def decode(self, encoded, prompts, starts, owed):
            asked.extend((start / 16000, p[1 : p.index(toy.START)]) for start, p in zip(starts, prompts, strict=True))
            sure = {"temperature": 0.0, "avg_logprob": -0.1, "compression_ratio": 1.0, "no_speech_prob": 0.0}
            return [
                Result(**sure | (a if isinstance(a, dict) else {"tokens": a}))
                for _, a in zip(prompts, answers, strict=False)
            ]

        monkeypatch.setattr(Search, "decode", decode)
        return (engine or toy_engine()).transcribe(toy_audio(seconds), "en", **options), asked

    return run


@pytest.mark.parametrize(
    ("tokens", "segments", "resume"),
    [
        ([0, "a", 1, 1, "b", 2], [[0, "a", 1], [1, "b", 2]], None),
        ([0, "a", 1, 2, "b"], [[0, "a", 1]], 1),
        ([0, "a", 1, 1, "b", 2, 2], [[0, "a", 1], [1, "b", 2]], 2),
        ([0, "a", "b"], [[0, "a", "b"]], None),
        ([0], [[0]], None),
    ],
)
def test_a_window_advances_to_its_last_closed_timestamp_or_in_full(tokens, segments, resume):
    def ids(row):
        return [ord(token) if isinstance(token, str) else FIRST + token for token in row]

    assert split_at_timestamps(ids(tokens), FIRST) == ([ids(row) for row in segments], resume)


def test_an_unfinished_segment_is_decoded_again_after_the_text_before_it(scripted):
    transcript, asked = scripted([[at(0), 64, at(2), at(2), 65], [at(0.2), 66, at(2.9)]], 4.5)
    assert asked == [(0, []), (2, [at(0), 64, at(2)])]
    assert [(s.id, s.seek, s.start, s.end, s.text) for s in transcript.segments] == [
        (0, 0, 0, 2, "a"),
        (1, 200, 2.2, 4.5, " c"),
    ]


def test_a_hot_result_clears_the_prompt_and_silence_is_skipped(scripted):
    said = [at(0), 64, at(3)]
    silent = {"tokens": said, "no_speech_prob": 0.9, "avg_logprob": -2.0}
    transcript, asked = scripted([said, silent, {"tokens": said, "temperature": 0.6}, said], 12)
    assert asked == [(0, []), (3, said), (6, said), (9, [])]
    assert [segment.start for segment in transcript.segments] == [0, 6, 9]


def test_the_initial_prompt_scrolls_away_unless_it_is_carried(scripted):
    said, prompt = [at(0), *range(64, 74), at(3)], [toy.SPACE, 87]
    contexts = {
        (): [prompt, prompt + said, (said * 2)[-19:]],
        (("carry_initial_prompt", True),): [prompt, prompt + said, prompt + (said * 2)[-17:]],
        (("condition_on_previous_text", False),): [prompt, [], []],
        (("mode", "chunked"),): [prompt] * 3,
    }
    for options, expected in contexts.items():
        _, asked = scripted([said], 6.5, initial_prompt="x", **dict(options))
        assert [context for _, context in asked] == expected


def test_a_piece_that_the_model_left_unfinished_is_resumed_in_order(scripted):
    script = [[at(0), 64, at(1), at(1)], [at(0), 66, at(1)], [at(0), 65, at(1)]]
    assert scripted(script, 4, mode="chunked")[0].text == "a b c"


@pytest.mark.parametrize(("ending", "text"), [([at(1), at(1), 65], "ab"), ([at(2.8), at(2.8)], "a")])
def test_a_piece_whose_end_cut_nothing_off_takes_one_window(scripted, ending, text):
    transcript, asked = scripted([[at(0), 64, *ending]], 3, mode="chunked")
    assert (transcript.text, len(asked)) == (text, 1)


def test_a_window_with_more_text_than_fits_is_split_and_not_cut_short(scripted):
    transcript, _ = scripted([{"tokens": [64] * 9, "overflowed": True}, [64], [65]], 3, timestamps=False)
    first, second = transcript.segments
    assert transcript.text == "a b" and 0 == first.start < 1 < first.end == second.start < 2 < second.end == 3


def test_a_model_tuned_without_timestamps_is_cut_into_pieces_that_cover_the_audio(scripted):
    engine = toy_engine(toy_model(trained_without_timestamps=True))
    transcript, asked = scripted([[64]], 10, engine)
    edges = [time for segment in transcript.segments for time in (segment.start, segment.end)]
    assert edges[0] == 0 and edges[1:-1:2] == edges[2::2] and edges[-1] == 10
    assert all(context == [] for _, context in asked)


@pytest.mark.parametrize(
    ("options", "threshold"),
    [({}, -1.55), ({"mode": "chunked", "word_timestamps": True}, -1.55), ({"beam_size": 2, "timestamps": False}, -1.3)],
    ids=str,
)
def test_results_do_not_depend_on_the_batch(options, threshold):
    def outline(transcript):
        return transcript.language, [(s.start, s.end, s.tokens, s.temperature) for s in transcript.segments]

    options = options | {"language": [None, "de", None, "fr"], "temperature": (0, 0.4), "logprob_threshold": threshold}
    alone, together = (list(toy_engine(batch_size=size).transcribe_many(RECORDINGS, **options)) for size in (1, 3))
    assert list(map(outline, alone)) == list(map(outline, together))
    assert [transcript.language for transcript in alone[1::2]] == ["de", "fr"]
    assert {segment.temperature for transcript in alone for segment in transcript.segments} == {0, 0.4}


def test_windows_of_different_recordings_share_a_batch(monkeypatch):
    sizes, decode = [], Search.decode
    monkeypatch.setattr(Search, "decode", lambda self, *rest: sizes.append(len(rest[0])) or decode(self, *rest))
    list(toy_engine(batch_size=3).transcribe_many([toy_audio(1)] * 7, timestamps=False, temperature=0))
    assert sizes == [3, 3, 1]


def test_inputs_are_taken_lazily_and_dropping_the_results_stops_the_readers():
    counter = itertools.count()
    results = toy_engine(batch_size=2).transcribe_many((toy_audio(1 + 20 * (n > 1)) for n in counter), timestamps=False)
    assert next(results).duration == 1
    assert next(counter) <= 4
    results.close()
    assert not [thread for thread in threading.enumerate() if thread.name == "shardwright-audio"]


def test_a_bad_input_fails_in_its_turn_and_spares_the_others():
    broken = toy_audio(9)
    broken[-1] = float("nan")
    sources, errors, engine = [RECORDINGS[1], "gone.wav", broken, RECORDINGS[3]], [], toy_engine()
    results = engine.transcribe_many(sources, lambda source, error: errors.append(str(error)), temperature=0)
    assert [result and result.duration for result in results] == [1, None, None, 0.3]
    assert "gone.wav" in errors[0] and "NaN" in errors[1]
    results = engine.transcribe_many(sources, temperature=0)
    assert next(results).duration == 1
    with pytest.raises(AudioError, match=r"gone\.wav"):
        next(results)


def test_segments_are_reported_as_they_come_and_equal_the_result():
    seen = []
    transcript = toy_engine().transcribe(RECORDINGS[0], on_segment=seen.append, timestamps=False, mode="sequential")
    assert len(seen) > 2 and tuple(seen) == transcript.segments
    assert dataclasses.asdict(seen[-1])["id"] == len(seen) - 1


def test_windows_are_kept_apart_where_the_model_writes_no_first_space(scripted):
    transcript, _ = scripted([[64], [65]], 4, timestamps=False)
    assert transcript.text == "".join(segment.text for segment in transcript.segments) == "a b"


def test_a_window_that_fills_the_models_positions_still_gets_word_times(scripted):
    transcript, _ = scripted([{"tokens": [64] * 36, "ended": False}], 1, timestamps=False, word_timestamps=True)
    assert [word.word for word in transcript.segments[0].words] == ["a" * 36]
