from typing import get_type_hints

import numpy as np
import pytest
import torch

from shardwright.speech.options import RuntimeKeywords, RuntimeOptions, TranscribeKeywords, TranscribeOptions
from shardwright.speech.transcript.render_options import RenderKeywords, RenderOptions


@pytest.mark.parametrize(
    ("keywords", "options"),
    [(TranscribeKeywords, TranscribeOptions), (RuntimeKeywords, RuntimeOptions), (RenderKeywords, RenderOptions)],
)
def test_the_typed_keywords_have_the_names_and_types_of_the_options(keywords, options):
    assert get_type_hints(keywords) == get_type_hints(options)


@pytest.mark.parametrize("dtype", ["bf16", "bfloat16", torch.bfloat16])
def test_a_type_may_be_given_as_torch_names_it(dtype):
    assert RuntimeOptions(dtype=dtype, device=torch.device("cpu")).dtype == "bf16"


@pytest.mark.parametrize("rate", [44100.0, np.int64(44100)])
def test_a_sample_rate_may_come_as_audio_libraries_give_it(rate):
    assert TranscribeOptions(sample_rate=rate).sample_rate == 44100
