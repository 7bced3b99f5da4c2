import pytest
import torch
import transformers

import shardwright as sw
from shardwright.parallel.api.verify import Check, run_check
from shardwright.speech.audio import load_audio
from tests.parity import label
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow
GENERATORS = {
    "distilbert/distilgpt2": transformers.AutoModelForCausalLM,
    "google-t5/t5-small": transformers.AutoModelForSeq2SeqLM,
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.AutoModelForCausalLM,
    "openai/whisper-tiny": transformers.AutoModelForSpeechSeq2Seq,
}
DERIVED = [
    "FacebookAI/roberta-base",
    "facebook/bart-large-cnn",
    "google/vit-base-patch16-224",
    "facebook/wav2vec2-base-960h",
]


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", *GENERATORS])
def test_verify_passes(name):
    report = run_ranks(4, run_check, Check(name, sw.Layout(tp=2, pp=2), sw.Options()), timeout=590)[0]
    print(name, report.loss_error, next(iter(report.errors.items())))
    assert report.passed


def _generate(name, layout, inputs):
    return sw.ParallelModel.from_pretrained(name, layout).generate(**inputs)


@pytest.mark.parametrize("layout", [sw.Layout(tp=2), sw.Layout(pp=2)], ids=label)
@pytest.mark.parametrize("name", GENERATORS)
def test_greedy_search_gives_the_stock_tokens(name, layout, example_speech):
    processor = transformers.AutoProcessor.from_pretrained(name)
    if "whisper" in name:
        audio = load_audio(min(path for path in example_speech.iterdir() if path.suffix not in (".csv", ".md")))
        inputs = processor(audio, sampling_rate=16000, return_tensors="pt")
    else:
        inputs = processor("translate English to German: The ferry leaves at noon, and", return_tensors="pt")
    inputs = {**inputs, "max_new_tokens": 20, "do_sample": False}
    expected = GENERATORS[name].from_pretrained(name, dtype=torch.float32).generate(**inputs)
    assert len(expected.unique()) > 5
    for found in run_ranks(2, _generate, name, layout, inputs):
        assert torch.equal(found, expected)


@pytest.mark.parametrize("layout", [sw.Layout(tp=2), sw.Layout(pp=2)], ids=label)
@pytest.mark.parametrize("name", DERIVED)
def test_verify_passes_with_a_derived_policy(name, layout):
    report = run_ranks(2, run_check, Check(name, layout, sw.Options()), timeout=590)[0]
    print(name, report.loss_error, next(iter(report.errors.items())))
    assert report.passed
