import pytest
import torch
from transformers import pipeline

from shardwright import DataError, StorageError

pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def adapter(tiny):
    return tiny.as_transformers()


@pytest.fixture(scope="module")
def features(processor, spoken):
    return processor([spoken[4][0], spoken[2][0]], sampling_rate=16000, return_tensors="pt").input_features


@pytest.fixture(scope="module")
def encoded(stock, features):
    return stock.get_encoder()(features)


def test_the_encoder_and_forward_give_the_stock_numbers(adapter, stock, features, encoded):
    torch.testing.assert_close(adapter.get_encoder()(features[:1])[0], encoded[0][:1], atol=1e-3, rtol=1e-3)
    tokens = torch.tensor([[50258, 50259, 50359, 50363, 1664]])
    expected = stock(encoder_outputs=(encoded[0][:1],), decoder_input_ids=tokens).logits
    torch.testing.assert_close(adapter(features[:1], decoder_input_ids=tokens).logits, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "options",
    [{}, {"use_cache": False, "max_new_tokens": 4}, {"num_beams": 3, "language": "en"}, {"return_timestamps": True}],
    ids=str,
)
def test_generate_gives_the_stock_tokens(adapter, stock, encoded, options):
    ours, theirs = (
        model.generate(encoder_outputs=type(encoded)(encoded[0]), **{"language": "en"} | options)
        for model in (adapter, stock)
    )
    assert ours.tolist() == theirs.tolist()


def test_padding_before_a_prompt_changes_nothing(adapter, encoded):
    tokens = torch.tensor([[50257, 50257, 50258, 50259], [50361, 1664, 50258, 50259]])
    mask = (tokens != 50257).long()
    alone = adapter(encoder_outputs=encoded[0][:1], decoder_input_ids=tokens[:1, 2:]).logits[0]
    padded = adapter(encoder_outputs=encoded, decoder_input_ids=tokens[:, :4], decoder_attention_mask=mask).logits[
        0, 2:
    ]
    torch.testing.assert_close(padded, alone, atol=1e-3, rtol=1e-3)
    for length in (3, 4):  # A prompt, then a cached step.
        inputs = {"decoder_input_ids": tokens[:, :length], "decoder_attention_mask": mask[:, :length]}
        last = adapter(encoder_outputs=encoded, logits_to_keep=1, **inputs).logits[0, 0]
        torch.testing.assert_close(last, alone[length - 3], atol=1e-3, rtol=1e-3)


@pytest.mark.usefixtures("working_pipeline")
def test_the_speech_pipeline_gives_the_stock_words_and_times(adapter, stock, processor, spoken):
    parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor, "device": "cpu"}
    ours, theirs = (
        pipeline("automatic-speech-recognition", model=model, **parts)(spoken[4][0], return_timestamps="word")
        for model in (adapter, stock)
    )
    assert "after lunch" in ours["text"]
    assert ours == theirs


def test_an_encoder_output_of_another_shape_is_refused(adapter):
    with pytest.raises(DataError, match=r"\[windows, 1500, 384\]"):
        adapter(encoder_outputs=torch.zeros(1, 70, 384), decoder_input_ids=torch.tensor([[50258]]))


def test_saving_points_to_export(adapter, tmp_path):
    with pytest.raises(StorageError, match=r"engine\.export"):
        adapter.save_pretrained(tmp_path)
