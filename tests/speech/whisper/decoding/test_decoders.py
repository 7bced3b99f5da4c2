import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from shardwright.speech.whisper.decoding.decoders import BeamSearchDecoder, GreedyDecoder, SamplingDecoder
from shardwright.speech.whisper.decoding.filters import FILTERS, Filters
from shardwright.speech.whisper.decoding.state import SearchState
from tests.speech.whisper.requests import begun
from tests.speech.whisper.toy import END, SIZE, toy_engine


def test_samples_follow_the_tempered_distribution():
    engine, slots, width = toy_engine(), 80, 50
    rows = slots * width
    state = begun(engine, slots, timestamps=False, suppress_tokens=[7], temperature=0.5, best_of=width)
    state.draws[..., 0] = torch.arange(0.5, rows, dtype=torch.float64).view(slots, width) / rows
    logits = torch.full((slots, width, SIZE), -40.0)
    logits[..., [7, 10, 11, 300]] = torch.tensor([9.0, 0.0, -0.5, -1.0])
    filters = Filters(engine.model.assets.vocabulary, state, ())
    tokens, _ = SamplingDecoder(state, filters, torch.ones(slots, dtype=torch.bool), END)(logits)
    shares = torch.bincount(tokens.flatten())[[10, 11, 300]] / rows
    assert torch.allclose(shares, torch.tensor([0.0, -1.0, -2.0]).softmax(0), atol=1e-3)


@pytest.mark.parametrize("kind", [GreedyDecoder, SamplingDecoder, BeamSearchDecoder])
def test_choosing_reads_nothing_on_the_host_and_rebinds_no_state(kind):
    """Fake tensors have no values to read; and a CUDA graph would not replay a Python assignment."""
    vocabulary = toy_engine().model.assets.vocabulary
    with FakeTensorMode():
        state = SearchState.zeros(2, 3, 9, SIZE, torch.device("cpu"))
        filters = Filters(vocabulary, state, FILTERS)
        decoder = kind(state, filters, torch.ones(2, dtype=torch.bool), END)
        parts = [decoder, state, filters, *filters._filters]
        before = [dict(vars(part)) for part in parts]
        tokens, _ = decoder(torch.empty(2, 3, SIZE))
    assert tokens.shape == (2, 3)
    for part, held in zip(parts, before, strict=True):
        assert all(value is held[name] for name, value in vars(part).items())
