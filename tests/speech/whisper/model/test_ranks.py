import pytest
import torch

from shardwright.errors import OptionError
from shardwright.speech.whisper.model.export import write_export
from tests.ranks import run_ranks
from tests.speech.whisper.model.models import (
    fed,
    random_features,
    random_model,
    relative_error,
    rounded_model,
    runtime_of,
    search_error,
)


def _split_model(compile):
    model, tokens = random_model(), torch.tensor([[4, 202, 0]] * 3)
    runtime, whole = runtime_of(model, compile=compile, vocabulary_slice=40), runtime_of(model, tp=1)
    split, unsplit = (fed(each, random_features(model), tokens, [(1, 2), (0, 0)]) for each in (runtime, whole))
    assert search_error(runtime, model, 2) < 1e-5
    assert relative_error(split[1], unsplit[1]) < 1e-5
    for quantize in ("int8", "int4"):
        rounded = rounded_model(model, runtime_of(model, quantize=quantize, tp=1))
        assert search_error(runtime_of(model, compile=compile, quantize=quantize), rounded, steps=2) < 3e-2
    return split[0].tolist(), runtime.decoder.weights["0.self_qkv"].outputs


def test_two_ranks_with_three_heads_hold_a_share_each_and_give_the_stock_logits(compile):
    (first, first_rows), (second, second_rows) = run_ranks(2, _split_model, compile)
    assert first == second
    assert (first_rows, second_rows) == (3 * 64, 3 * 32)


def _refusals(folder):
    with pytest.raises(OptionError, match=r"tp=2 is more than the 1 .*Use tp=1"):
        runtime_of(random_model(encoder_attention_heads=1))
    with pytest.raises(OptionError, match="group_size=32 conflicts with tp=2"):
        runtime_of(random_model(decoder_attention_heads=6), quantize="int4")
    with pytest.raises(OptionError, match="export conflicts with tp=2"):
        write_export(runtime_of(random_model()), folder)


def test_what_cannot_be_split_is_refused(tmp_path):
    run_ranks(2, _refusals, tmp_path)
