"""Both libraries' rules on the same probabilities: their detectors are different releases."""

import itertools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from faster_whisper import vad as theirs
from hypothesis import given, settings, strategies as st

from shardwright.errors import OptionError
from shardwright.faster_whisper import vad as ours

RUNS = st.lists(st.tuples(st.sampled_from([0.0, 0.2, 0.4, 0.6, 0.9]), st.integers(1, 70)), min_size=1, max_size=20)
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "threshold": st.sampled_from([0.3, 0.7]),
        "neg_threshold": st.sampled_from([0.1, 0.3]),
        "min_speech_duration_ms": st.integers(0, 1000),
        "min_silence_duration_ms": st.integers(0, 1000),
        "speech_pad_ms": st.integers(0, 600),
    },
)


def both(runs, **options):
    probabilities = np.repeat(*zip(*runs, strict=True))
    audio = np.zeros(len(probabilities) * 512 - 100, np.float32)
    with (
        mock.patch.object(theirs, "get_vad_model", lambda: lambda _: probabilities),
        mock.patch.object(ours, "Silero", lambda: SimpleNamespace(feed=lambda _: probabilities)),
    ):
        return ours.get_speech_timestamps(audio, **options), theirs.get_speech_timestamps(audio, **options)


@settings(max_examples=300)
@given(RUNS, OPTIONS)
def test_spans_are_theirs(runs, options):
    found, expected = both(runs, **options)
    assert found == expected


@pytest.mark.parametrize("option", ["min_silence_duration_ms", "min_speech_duration_ms"])
def test_a_least_duration_holds_to_the_frame(option):
    for frames in range(8, 14):
        runs = [(0.9, frames), (0.0, frames), (0.9, 40)]
        found, expected = both(runs, **{"min_silence_duration_ms": 0, option: 320})
        assert found == expected


@pytest.mark.parametrize("runs", [[(0.9, 400)], [(0.9, 30), (0.0, 6), (0.9, 20), (0.0, 8), (0.9, 60), (0.0, 90)]])
def test_long_speech_is_cut_where_they_cut_it(runs):
    found, expected = both(runs, max_speech_duration_s=4)
    assert len(found) > 1
    assert found == expected


@given(RUNS, OPTIONS)
def test_no_span_is_too_long_or_overlaps_the_next(runs, options):
    found, _ = both(runs, max_speech_duration_s=3, **options)
    assert all(0 < span["end"] - span["start"] <= 3 * 16000 for span in found)
    assert all(one["end"] <= other["start"] for one, other in itertools.pairwise(found))


def test_speech_is_found_within_a_fifth_of_a_second_of_theirs(gapped):
    found, expected = ([list(s.values()) for s in module.get_speech_timestamps(gapped)] for module in (ours, theirs))
    assert len(found) == 2
    np.testing.assert_allclose(found, expected, atol=3200)


@pytest.mark.parametrize("edges", [[], [(0, 10), (20, 45), (50, 60), (70, 100)]])
def test_chunks_are_joined_as_theirs(edges):
    arguments = (np.arange(100, dtype=np.float32), [{"start": a, "end": b} for a, b in edges], 10, 4)
    (arrays, chunks), (expected, described) = ours.collect_chunks(*arguments), theirs.collect_chunks(*arguments)
    assert [list(array) for array in arrays] == [list(array) for array in expected]
    assert [(c["offset"], c["duration"]) for c in chunks] == [(c["offset"], c["duration"]) for c in described]


@pytest.mark.parametrize("parameters", [{"speech_pad_ms": -1}, {"threshold": "high"}, {"min_silence_ms": 500}])
def test_a_bad_parameter_is_named(parameters):
    with pytest.raises(OptionError, match=next(iter(parameters))):
        ours.as_options(parameters)
