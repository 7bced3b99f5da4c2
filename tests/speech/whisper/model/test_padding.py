"""Merged padding, against a statement of it in plain torch."""

import pytest
import torch
from hypothesis import given, strategies as st

from shardwright.common.merged_padding import Grouping, Groups, sound_positions
from shardwright.speech import devices
from shardwright.speech.kernels.reference import Kernels
from shardwright.speech.whisper.model import Encoded, Runtime, RuntimeOptions, padding
from shardwright.speech.whisper.model.export import write_export
from shardwright.speech.whisper.model.features import log_mel
from shardwright.speech.whisper.model.padding import CAREFUL, grouping_for
from tests.ranks import run_ranks
from tests.speech.whisper.model.models import (
    EIGHTS,
    PROMPTS,
    fed,
    merged_logits,
    merged_states,
    merging_runtime,
    padded_features,
    random_features,
    random_model,
    relative_error,
    repeated_states,
    rounded_model,
    runtime_of,
    search_error,
    started,
    step,
    turnover_error,
)
from tests.speech.whisper.toy import outline, toy_audio, toy_engine, toy_model

GROUPINGS = st.builds(Grouping, st.dictionaries(st.integers(0, 400), st.integers(1, 64), max_size=4))


def sizes_of(grouping, sound, positions):
    groups = grouping.groups(sound, positions)
    return groups and groups.sizes(torch.device("cpu")).tolist()


def check_groups(grouping, sound, positions):
    if (sizes := sizes_of(grouping, sound, positions)) is not None:
        assert sum(sizes) == positions
        assert min(sizes) >= 1
        assert max(sizes) in grouping.sizes.values()
        assert {*sizes[: sound + 16], *sizes[-4:]} == {1}


@given(GROUPINGS, st.integers(1, 1500), st.floats(0, 1))
def test_groups_cover_the_window_exactly_and_leave_the_sound_and_the_edge_single(grouping, positions, share):
    check_groups(grouping, round(share * positions), positions)


def test_every_shipped_grouping_covers_the_window_at_every_length():
    for grouping in (CAREFUL, *padding._MEASURED.values()):
        assert len(sizes_of(grouping, 350, 1500)) < 1000
        for sound in range(1501):
            check_groups(grouping, sound, 1500)


def test_groups_grow_with_the_sound_and_too_little_sound_or_padding_merges_nothing():
    grouping = Grouping({10: 2, 75: 4, 150: 8})
    assert [max(sizes_of(grouping, sound, 1500)) for sound in (10, 74, 75, 149, 150, 1472)] == [2, 2, 4, 4, 8, 8]
    assert [sizes_of(grouping, sound, 1500) for sound in (9, 1473, 1500)] == [None] * 3


def test_an_unknown_shape_gets_the_careful_grouping(model):
    assert grouping_for(runtime_of(model).shape) == CAREFUL


def test_sound_lasts_until_the_frames_stop_changing(model):
    features = padded_features(model, (0, 1, 2, 3, 149, 150, 60))
    features[6, :, 10:50] = features[6, :, -1:]  # A silence within the sound is not padding.
    assert sound_positions(features) == [0, 1, 1, 2, 75, 75, 30]
    assert sound_positions(log_mel(torch.from_numpy(toy_audio(7)), 80)[None]) == [351]


@pytest.mark.parametrize("options", [{}, {"attention_slice": 7}], ids=str)
def test_the_merged_encoder_follows_the_recipe(model, compile, options):
    features = padded_features(model, (0, 1, 14, 21, 21, 22, 94, 95, 150))
    encoded = merging_runtime(model, compile=compile, **options).encode(features)
    assert [window.sizes is None for window in encoded] == [False] * 7 + [True] * 2
    for window, ours in zip(features, encoded, strict=True):
        states, sizes = merged_states(model, window)
        assert ours.sizes is None or ours.sizes.tolist() == sizes.tolist()
        assert max(map(relative_error, ours.states, states)) < 1e-5


def test_groups_of_one_give_what_the_full_window_gives(model, compile, monkeypatch):
    features = padded_features(model, (0, 1, 2, 21, 22))
    runtime = merging_runtime(model, compile=compile)
    monkeypatch.setattr(Grouping, "groups", lambda _, sound, n: Groups(sound + 3, (1,) * (n - sound - 4), 1))
    for ours, theirs in zip(runtime.encode(features), model.model.encoder(features)[0], strict=True):
        assert ours.sizes is not None
        assert max(map(relative_error, ours.states, theirs)) < 1e-5


def test_a_full_window_is_left_as_it_is(model, compile):
    features, tokens = random_features(model), torch.tensor([[4, 9, 2]] * 3)
    merged, plain = (fed(make(model, compile=compile), features, tokens)[0] for make in (merging_runtime, runtime_of))
    assert relative_error(merged, plain) < 1e-6


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("kernels", ["reference", "eager", "native"])
def test_windows_of_mixed_lengths_join_and_leave_with_the_recipes_logits(model, kernels, beams, monkeypatch):
    if kernels == "reference":
        monkeypatch.setattr(devices, "EagerKernels", Kernels)
    runtime = merging_runtime(model, compile=kernels == "native")
    assert turnover_error(runtime, model, beams, padded_features(model), merged_logits) < 1e-5


@pytest.mark.parametrize("options", [{"dtype": "bf16"}, {"quantize": "int8"}, {"quantize": "int4"}], ids=str)
def test_rounded_models_stay_near_the_recipe(model, compile, options):
    runtime = merging_runtime(model, compile=compile, **options)
    oracle = rounded_model(model, runtime) if "quantize" in options else model
    assert search_error(runtime, oracle, 2, 3, padded_features(model), merged_logits) < 3e-2


@pytest.mark.parametrize("options", [{}, {"dtype": "bf16"}, {"quantize": "int8"}], ids=str)
def test_each_length_is_the_same_alone_and_in_a_mixed_batch_in_slots_that_held_nan(model, compile, options):
    runtime, features = merging_runtime(model, compile=compile, **options), padded_features(model)

    def logits(slots, windows):
        slots.prefill(slots.add(runtime.encode(features[windows])), PROMPTS[windows])
        return step(slots, [4] * len(slots))

    used, _ = started(runtime, features * torch.nan)
    for _ in features:
        used.free(0)
    for window, together in enumerate(logits(used, slice(None))):
        (alone,) = logits(runtime.slots(), slice(window, window + 1))
        assert relative_error(together, alone) <= (0 if compile else 2e-2 if options else 1e-5)


@pytest.mark.parametrize(
    ("options", "merged"),
    [
        ({}, False),
        ({"dtype": "bf16"}, False),
        ({"quantize": "int8"}, True),
        ({"quantize": "int4"}, True),
        ({"merge_padding": True}, True),
        ({"quantize": "int8", "merge_padding": False}, False),
    ],
    ids=str,
)
@pytest.mark.usefixtures("eights")
def test_merging_is_on_for_quantised_weights_alone_unless_it_is_set(model, options, merged):
    (window,) = runtime_of(model, **options).encode(padded_features(model, [2]))
    assert (len(window.states) < 75) == merged


@pytest.mark.slow
@pytest.mark.usefixtures("eights")
def test_a_quantised_export_merges_unless_told_not_to(model, tmp_path):
    write_export(runtime_of(model, quantize="int8"), tmp_path)
    for setting, merged in [(None, True), (False, False)]:
        runtime = Runtime.load(tmp_path, RuntimeOptions(device="cpu", merge_padding=setting))
        assert (len(runtime.encode(padded_features(model, [2]))[0].states) < 75) == merged


@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16], ids=str)
def test_torchs_default_type_changes_no_logit(model, compile, default):
    features, tokens = padded_features(model), torch.tensor([[4, 9, 2]] * 3)
    expected, _ = fed(merging_runtime(model, compile=compile), features, tokens)
    torch.set_default_dtype(default)
    try:
        logits, _ = fed(merging_runtime(model, compile=compile), features, tokens)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(logits, expected)


def merging_engine(model, **keywords):
    engine = toy_engine(model, merge_padding=True, **keywords)
    engine.model.runtime.grouping = EIGHTS
    return engine


def recipe_engine(model):
    """An engine that knows no merging, and is handed the recipe's states, each repeated."""
    engine = toy_engine(model, tp=1)
    engine.model.runtime.encode = lambda features: [Encoded(repeated_states(model, window)) for window in features]
    return engine


CLIPS = [toy_audio(seconds, seed) for seed, seconds in enumerate([0.4, 1.5, 4, 2.9, 1])]


def transcribed(engine, **options):
    return list(engine.transcribe_many(CLIPS, **{"temperature": 0, "word_timestamps": True, **options}))


@pytest.mark.parametrize("options", [{}, {"beam_size": 3}, {"temperature": 0.5, "best_of": 2}], ids=str)
def test_tokens_languages_and_word_times_are_those_of_the_recipe(compile, options):
    model = toy_model()
    ours = transcribed(merging_engine(model, compile=compile), **options)
    theirs = transcribed(recipe_engine(model), **options)
    assert list(map(outline, ours)) == list(map(outline, theirs))
    assert sum(len(segment.words) for transcript in ours for segment in transcript.segments) > len(CLIPS)
    shares = [transcript.language_probability for transcript in theirs]
    assert [transcript.language_probability for transcript in ours] == pytest.approx(shares, abs=1e-4)


def test_the_transformers_view_gives_the_recipes_states_and_logits():
    model, tokens = toy_model(), [4, 9, 2]
    adapter, features = merging_engine(model).as_transformers(), padded_features(model, (21, 300))
    output = adapter(features, decoder_input_ids=torch.tensor([tokens] * 2))
    for window, states, logits in zip(features, output.encoder_last_hidden_state, output.logits, strict=True):
        assert relative_error(states, repeated_states(model, window)) < 1e-5
        assert relative_error(logits, merged_logits(model, window, tokens)) < 1e-5


def _split_over_ranks():
    model = toy_model()
    engines = (merging_engine(model, tp=2), recipe_engine(model))
    return [list(map(outline, transcribed(engine, beam_size=2))) for engine in engines]


@pytest.mark.slow
def test_two_ranks_give_the_recipes_tokens_languages_and_word_times():
    for ours, theirs in run_ranks(2, _split_over_ranks):
        assert ours == theirs


def test_only_sizes_for_which_merging_is_harmless_merge_by_default():
    deep = random_model(encoder_layers=13)
    assert Runtime.from_model(deep, RuntimeOptions(device="cpu", quantize="int8")).grouping is None
    assert Runtime.from_model(deep, RuntimeOptions(device="cpu", merge_padding=True)).grouping is not None
