"""The tuned paths against the stock models."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.gpu.pretend import pretend_gpu
from shardwright.errors import ModelError
from shardwright.speech.recognizer.protocol import Untuned
from tests.speech.conformer.models import load, random_model, recognize, save, sound, stock_inputs, stock_tokens

# The least that the engine gives, and lengths that leave each stride a remainder or none.
SOUNDS = [sound(count) for count in (4000, 40960, 23519, 30241)]


def relative_error(network, model, sounds):
    """Of the encoder's states, for the worst of the sounds."""
    with torch.inference_mode():
        states, packing = network.encoder([torch.from_numpy(samples).to(network.device) for samples in sounds])
        errors = []
        for ours, samples in zip(states.float().cpu().split(packing.lengths), sounds, strict=True):
            stock = model.encoder(**stock_inputs(model, samples))
            theirs = stock.last_hidden_state[0]
            theirs = theirs if stock.attention_mask is None else theirs[stock.attention_mask[0].bool()]
            assert ours.shape == theirs.shape
            errors.append(float((ours - theirs).norm() / theirs.norm()))
    return max(errors)


def assert_stock_tokens(network, model):
    found = [[(token.id, round(token.start / 0.08)) for token in tokens] for tokens in recognize(network, SOUNDS)]
    assert sum(map(len, found)) > 10
    assert found == [stock_tokens(model, samples) for samples in SOUNDS]


@pytest.mark.parametrize("compile", [True, False])
def test_fp32_gives_the_stock_states_and_tokens(saved, compile):
    model, folder = saved
    network = load(folder, compile=compile)
    assert relative_error(network, model, SOUNDS) < 1e-4
    assert_stock_tokens(network, model)


def test_the_longest_window_is_exact(saved):
    model, folder = saved
    assert relative_error(load(folder), model, [sound(480000)]) < 1e-4


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("options", [{"dtype": "bf16"}, {"quantize": "int8"}], ids=str)
def test_smaller_types_stay_near(saved, options, compile):
    model, folder = saved
    network = load(folder, compile=compile, **options)
    assert 1e-4 < relative_error(network, model, SOUNDS) < 0.1
    assert any(recognize(network, SOUNDS))


def test_int8_tokens_do_not_depend_on_the_batch(saved):
    network = load(saved[1], dtype=None, quantize="int8")
    assert recognize(network, SOUNDS) == [recognize(network, [samples])[0] for samples in SOUNDS]


def test_a_pretend_gpu_gives_the_cpus_tokens(saved):
    """It refuses to mix its tensors with the host's."""
    expected = recognize(load(saved[1], compile=False), SOUNDS[:2], hotwords="banana")
    with pretend_gpu() as gpu:
        found = recognize(load(saved[1], device="cuda"), SOUNDS[:2], hotwords="banana")
    assert [[token.id for token in each] for each in found] == [[token.id for token in each] for each in expected]
    assert gpu.attention
    assert not gpu.planned


@pytest.mark.gpu
def test_on_a_gpu(saved):
    model, folder = saved
    network = load(folder, device="cuda", dtype=None)
    assert network.options.dtype == "fp16"
    assert relative_error(network, model, SOUNDS) < 2e-2
    assert any(recognize(network, SOUNDS, hotwords="banana"))
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_stock_tokens(load(folder, device="cuda"), model)


def test_a_transcript_needs_neither_transformers_nor_torchaudio(tmp_path):
    folders = [str(save(random_model(kind), tmp_path / kind)) for kind in ("tdt", "granite")]
    code = f"""
import sys, numpy, shardwright
for folder in {folders}:
    engine = shardwright.SpeechEngine.from_pretrained(folder, "cpu")
    noise = numpy.random.default_rng(0).uniform(-1, 1, 40000)
    assert engine.transcribe(noise, vad_filter=False, energy_gate=False, hotwords="banana").text
assert not {{"transformers", "torchaudio"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 1}, "no place for, such as encoder.layers.1"),
        ({"num_hidden_layers": 3}, "has no weight 'encoder.layers.2"),
        ({"intermediate_size": 64}, r"config asks for floating point \[64\]"),
        ({"attention_bias": False}, "no place for"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(tmp_path, change, message):
    path = save(random_model("ctc"), tmp_path) / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"encoder_config": config["encoder_config"] | change}))
    with pytest.raises(ModelError, match=message):
        load(tmp_path)


def test_a_weight_that_is_not_finite_or_a_missing_tokenizer_is_refused(tmp_path):
    path = save(random_model("ctc"), tmp_path) / "model.safetensors"
    save_file(load_file(path) | {"encoder.layers.0.norm_out.bias": torch.full((48,), torch.nan)}, path)
    with pytest.raises(ModelError, match=r"norm_out\.bias .* not finite"):
        load(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match=r"tokenizer\.json"):
        load(tmp_path)


def test_other_activations_and_features_are_left_to_the_general_path(tmp_path):
    with pytest.raises(Untuned, match="hidden_act='gelu'"):
        load(save(random_model("ctc", hidden_act="gelu"), tmp_path))
    (save(random_model("ctc"), tmp_path) / "preprocessor_config.json").write_text('{"preemphasis": null}')
    with pytest.raises(Untuned, match="preemphasis=None"):
        load(tmp_path)
