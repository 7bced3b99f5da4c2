"""The search, on heads whose scores are written out."""

import pytest
import torch

from shardwright.errors import ModelError, OptionError
from shardwright.speech.conformer.heads import Head, Scores
from shardwright.speech.conformer.hotwords import Hotwords, Spellings
from shardwright.speech.conformer.search import search
from tests.speech.conformer.models import BLANK, PIECES, load, recognize, sound, tokenizer

SPELLINGS = Spellings(tokenizer(), len(PIECES))


class Scripted(Head):
    """A frame is its likeliest piece and then rivals, each with what it costs: "▁c ▁b:2". "-" is the blank."""

    blank = BLANK

    def __init__(self, frames, merges_repeats=True, duration=1):
        self.merges_repeats = merges_repeats
        self.most_symbols = 3
        self.duration = duration
        self.logprobs = torch.full((len(frames), len(PIECES)), -30.0)
        for row, frame in zip(self.logprobs, frames, strict=True):
            for piece, _, cost in (entry.partition(":") for entry in frame.split()):
                row[BLANK if piece == "-" else PIECES.index(piece)] = -float(cost or 0)

    def scorer(self, states):
        scores = [Scores(int(row.argmax()), float(row.max()), self.duration, row) for row in self.logprobs]
        return lambda rows, histories: [scores[row] for row in rows]


def text(frames, hotwords=None, **options):
    (found,) = search(Scripted(frames, **options), None, [len(frames)], [hotwords and Hotwords(hotwords, SPELLINGS)])
    return tokenizer().decode([emission.token for emission in found])


def test_ctc_merges_repeats_unless_a_blank_parts_them():
    (found,) = search(Scripted(["▁a", "l", "l", "-", "l"]), None, [5], [None])
    assert [(emission.start, emission.end) for emission in found] == [(0, 1), (1, 3), (4, 5)]


def test_a_transducer_that_sticks_on_a_frame_is_moved_on():
    assert text(["a", "-", "b"], merges_repeats=False, duration=0) == "aaabbb"


def test_scores_that_are_not_finite_are_an_error():
    with pytest.raises(ModelError, match="not finite"):
        text(["a:nan"])


@pytest.mark.parametrize("merges_repeats", [True, False])
@pytest.mark.parametrize(
    ("frames", "hotwords", "expected"),
    [
        (["▁c ▁b:2", "an", "-", "d", "▁a"], "band", "band a"),
        (["▁c ▁b:2", "a", "n", "d"], "band", "band"),  # However it is split, and at the window's end.
        (["▁c ▁b:9", "an", "d"], "band", "cand"),  # It costs more than it earns.
        (["▁c ▁b:1", "an", "e", "▁a"], "band", "cane a"),  # A phrase that is begun must be finished.
        (["▁c ▁b:1", "an"], "band", "can"),
        (["▁c ▁b:1", "an", "d", "y"], "band", "candy"),  # And it must be the whole word.
        (["▁b", "an", "- d:2", "▁a"], "band", "band a"),
        (["▁b", "an", "t -:2", "d"], "band", "band"),
        (["▁c ▁b:1", "e", "▁c ▁d:1", "o"], "be, be do", "be do"),
        (["▁c ▁b:1", "e", "▁c ▁d:1", "a"], "be, be do", "be ca"),
        (["▁c ▁b:1", "e", "▁c ▁d:1", "o"], "be do", "be do"),
        (["▁", "a A:1", "d", "a"], "Ada", "Ada"),
        (["▁c ▁b:1", "e", "e", "n"], "Ben", None),  # The vocabulary has no B, so it is written in lower case.
    ],
)
def test_a_phrase_wins_only_where_all_of_it_nearly_does(frames, hotwords, expected, merges_repeats):
    expected = expected or ("ben" if merges_repeats else "ceen")
    assert text(frames, hotwords, merges_repeats=merges_repeats) == expected


def test_a_phrase_also_wins_in_the_case_that_the_model_prefers():
    assert text(["▁e ▁a:1", "d", "a", "m"], "Adam") == "adam"


def test_a_long_list_earns_less():
    others = ", ".join(f"h{a}{b}{c}" for a in "abcdefgh" for b in "abcdefgh" for c in "abcdefghijklmnop")
    assert text(["▁c ▁b:2", "an", "d"], f"band, {others}") == "cand"


def test_digits_that_were_added_to_the_vocabulary_can_be_spelled():
    extended = tokenizer()
    extended.add_tokens(["4", "<|x|>"])
    spellings = Spellings(extended, extended.get_vocab_size())
    assert spellings.can_write(b" gpt4")
    assert not spellings.can_write(b"<|x|>")


def test_hotwords_that_are_not_near_change_nothing(saved):
    network = load(saved[1])
    sounds = [sound(20000), sound(9000)]
    assert recognize(network, sounds, hotwords="quizzically" * 9) == recognize(network, sounds)


@pytest.mark.parametrize(
    ("hotwords", "message"), [("band, Žižek", "'Žižek'.* cannot spell"), ("a " * 30000, "may have")]
)
def test_bad_hotwords_are_refused(hotwords, message):
    with pytest.raises(OptionError, match=message):
        Hotwords(hotwords, SPELLINGS)
