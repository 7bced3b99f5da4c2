"""From one window to the next, on the toy model's 3 s windows."""

import pytest
import torch

from shardwright import Segment
from shardwright.speech.model import Prior
from shardwright.speech.whisper.decoding.search import Outcome
from shardwright.speech.whisper.longform.passage import split_at_timestamps
from tests.speech.whisper import toy
from tests.speech.whisper.heard import result, stretch, window
from tests.speech.whisper.toy import FIRST, at, toy_engine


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

    vocabulary = toy_engine().model.assets.vocabulary
    assert split_at_timestamps(ids(tokens), vocabulary) == ([ids(row) for row in segments], resume)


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


@pytest.mark.parametrize(("ending", "text"), [([at(1), at(1), 65], "ab"), ([at(2.8), at(2.8)], "a")])
def test_a_piece_whose_end_cut_nothing_off_takes_one_window(scripted, ending, text):
    transcript, asked = scripted([[at(0), 64, *ending]], 3, mode="chunked")
    assert (transcript.text, len(asked)) == (text, 1)


def test_a_window_with_more_text_than_fits_is_split_and_not_cut_short(scripted):
    transcript, _ = scripted([{"tokens": [64] * 9, "overflowed": True}, [64], [65]], 3, timestamps=False)
    first, second = transcript.segments
    assert transcript.text == "a b"
    assert 0 == first.start < 1 < first.end == second.start < 2 < second.end == 3


def test_a_window_that_fills_the_models_positions_still_gets_word_times(scripted):
    transcript, _ = scripted([{"tokens": [64] * 36, "ended": False}], 1, timestamps=False, word_timestamps=True)
    assert [word.word for word in transcript.segments[0].words] == ["a" * 36]


@pytest.mark.parametrize("options", [{}, {"mode": "chunked"}, {"condition_on_previous_text": False}], ids=str)
def test_every_window_reads_the_hotwords_first(scripted, options):
    said, hotwords = [at(0), *range(64, 74), at(3)], [toy.SPACE, 88, 89]
    _, asked = scripted(
        [said, {"tokens": said, "temperature": 0.6}, said], 12, hotwords="yz", initial_prompt="x", **options
    )
    assert len(asked) >= 4
    assert asked[0][1] == [*hotwords, toy.SPACE, 87]
    assert all(context[:3] == hotwords and len(context) <= 19 for _, context in asked)


def answered(heard, tokens, before=(), **options):
    """What a window that decodes to `tokens` comes to after the segments `before`, and the text that it read."""
    model = toy_engine().model
    steps = model.transcribe(model.context(options), heard, Prior(language="en", segments=before))
    (search,) = next(steps)
    search.result = lambda *_: result(tokens)

    (search.encoded,) = model.runtime.encode(search.features()[None])

    def forced_pass(read):
        return torch.zeros(len(search.context.heads_by_layer), len(read), model.runtime.shape.width)

    with pytest.raises(StopIteration) as ended:
        steps.send([Outcome([], 0.0, forced_pass, None)])
    return ended.value.value, search.previous


@pytest.mark.parametrize(("confidence", "seek"), [(0.99, 1), (0.7, 3)])
def test_decoding_goes_on_from_an_early_end_if_plain_speech_follows_it(confidence, seek):
    heard = window(stretch(0, 1), stretch(1.5, 3, confidence), seconds=3)
    assert answered(heard, [at(0), 64, at(1)])[0].seek == seek * 16000


def test_a_segment_leaves_out_the_pause_and_the_note_of_music_before_its_speech():
    heard = window(stretch(0.3, 0.5, 0.6), stretch(1.4, 2.9), seconds=3)
    (segment,) = answered(heard, [at(0), 64, at(3)])[0].segments
    assert (segment.start, segment.end) == (1, 3)


def test_doubtful_sound_does_not_read_the_text_before_it():
    doubtful = window(stretch(1, 1.3, 0.6, sure=False), seconds=3)
    said = [at(0), 64, at(3)]
    before = [Segment(start=0, end=1, text="b", tokens=(65,), language="en")]
    prompts = {"initial_prompt": "x", "hotwords": "y"}
    decoded, previous = answered(doubtful, said, before, **prompts)
    assert len(decoded.segments) == 1
    assert previous == [toy.SPACE, 88]
    assert answered(window(stretch(0, 3), seconds=3), said, before, **prompts)[1] == [toy.SPACE, 88, toy.SPACE, 87, 65]


def test_text_that_was_doubted_is_noticed_and_does_not_lead_the_next_window(scripted):
    said = [at(0), 64, at(3)]
    transcript, asked = scripted([{"tokens": said, "avg_logprob": -2.0}, said], 6)
    assert [(notice.kind, notice.start, notice.end) for notice in transcript.notices] == [("doubted", 0, 3)]
    assert asked == [(0, []), (3, [])]


@pytest.mark.parametrize(
    ("prompted", "tuned", "text"),
    [
        (" A b c, d e.", False, "A b c, d e."),
        (" V w x, y z.", False, "a b c d e"),
        (" A b c, d e.", True, "a b c d e"),
    ],
    ids=["the same words", "other words", "a tuned model"],
)
def test_a_window_in_bare_lower_case_is_tried_with_a_neutral_prompt(scripted, prompted, tuned, text):
    engine = toy_engine(toy.toy_model(trained_without_timestamps=tuned))
    script = [engine.model.assets.vocabulary.encode(each) for each in (" a b c d e", prompted)]
    assert scripted(script, 2, engine, timestamps=False)[0].text == text
