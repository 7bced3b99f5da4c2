import pytest
import torch

from shardwright import OptionError
from shardwright.speech.whisper.decoding.filters import FILTERS, Filters
from tests.speech.whisper.requests import begun
from tests.speech.whisper.toy import END, FIRST, SIZE, toy_engine, toy_features


def test_a_later_segment_opened_before_the_minimum_end_timestamp_cannot_be_left_empty():
    engine = toy_engine()
    state = begun(engine, 3, timestamps=True)
    state.min_end_timestamp.copy_(FIRST + torch.tensor([[59], [60], [61]]))
    filters = Filters(engine.model.assets.vocabulary, state, FILTERS)
    logits = torch.zeros(3, 1, SIZE)
    logits[..., END] = 20
    may_end = []
    for token in (FIRST, 64, FIRST + 60, FIRST + 60, 64):
        filters.record(torch.full((3, 1), token))
        may_end.append(filters.apply(logits)[:, 0, END].isfinite().tolist())
    assert may_end == [[True] * 3] * 3 + [[True, True, False], [True] * 3]


@pytest.mark.parametrize(("tokens", "message"), [([END], "end token"), ([SIZE], "ids end at 417")])
def test_tokens_that_cannot_be_suppressed_are_refused(tokens, message):
    with pytest.raises(OptionError, match=message):
        toy_engine().generate(toy_features(1), suppress_tokens=tokens)
