import copy
import json

import pytest
import torch

from shardwright.errors import ModelError, OptionError
from shardwright.speech.whisper.model import Runtime, RuntimeOptions
from tests.speech.whisper.model.models import random_model, runtime_of, search_error

FP32 = RuntimeOptions(device="cpu", dtype="fp32")


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("shard", ["1GB", "300KB"])
def test_a_folder_of_one_file_or_many_gives_the_stock_logits(tmp_path, shard, tied):
    model = random_model(tie_word_embeddings=tied)
    model.save_pretrained(tmp_path, max_shard_size=shard)
    runtime = Runtime.load(tmp_path, FP32)
    for path in tmp_path.glob("*.safetensors"):
        path.write_bytes(b"")  # Nothing may still be mapped from the files.
    assert runtime.shape.tied == tied
    assert search_error(runtime, model) < 1e-5


def test_an_old_pickled_checkpoint_loads_only_if_it_holds_plain_tensors(model, tmp_path):
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert search_error(Runtime.load(tmp_path, FP32), model, steps=1) < 1e-5
    torch.save({**model.state_dict(), "step": 3, "notes": {"rate": 0.1}}, tmp_path / "pytorch_model.bin")
    assert search_error(Runtime.load(tmp_path, FP32), model, steps=1) < 1e-5
    for wrapped in ({"model": model.state_dict(), "loss": torch.ones(())}, {"step": 3}, [torch.ones(())]):
        torch.save(wrapped, tmp_path / "pytorch_model.bin")
        with pytest.raises(ModelError, match="not a dict of tensors"):
            Runtime.load(tmp_path, FP32)
    torch.save({"options": FP32}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="more than tensors"):
        Runtime.load(tmp_path, FP32)


def test_a_live_model_is_copied(model, compile):
    live = copy.deepcopy(model)
    runtime = runtime_of(live, compile=compile)
    for parameter in live.parameters():
        parameter.zero_()
    assert search_error(runtime, model) < 1e-5


@pytest.mark.parametrize(("value", "dtype"), [(torch.nan, "fp32"), (-torch.inf, "bf16"), (1e6, "fp16")])
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_weights_that_are_not_finite_are_refused_by_name(model, value, dtype, quantize):
    broken = copy.deepcopy(model)
    broken.model.decoder.layers[1].fc2.weight[3, 5] = value
    with pytest.raises(ModelError, match=rf"decoder.layers.1.fc2.weight .* not finite in {dtype}"):
        runtime_of(broken, dtype=dtype, quantize=quantize)


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot read .*config.json"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "Cannot read the weights"),
        (lambda folder: change_config(folder, model_type="bert"), "'bert' model"),
        (lambda folder: change_config(folder, d_model="wide"), "d_model must be a positive whole number"),
        (lambda folder: change_config(folder, decoder_ffn_dim=64), r"fc1.weight .* \[224, 96\].*\[64, 96\]"),
        (lambda folder: change_config(folder, encoder_layers=3), "no weight 'encoder.layers.2"),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(model, tmp_path, damage, message):
    model.save_pretrained(tmp_path)
    damage(tmp_path)
    with pytest.raises(ModelError, match=message):
        Runtime.load(tmp_path, FP32)


def test_pickled_shards_load_and_a_missing_one_is_named(model, tmp_path):
    model.config.save_pretrained(tmp_path)
    homes = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(model.state_dict())}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    for shard in set(homes.values()):
        torch.save(
            {name: value for name, value in model.state_dict().items() if homes[name] == shard}, tmp_path / shard
        )
    assert search_error(Runtime.load(tmp_path, FP32), model, steps=1) < 1e-5
    (tmp_path / "pytorch_model-1.bin").unlink()
    with pytest.raises(ModelError, match=r"has no pytorch_model-1\.bin"):
        Runtime.load(tmp_path, FP32)
    for damaged in ("{", "{}", "[]", '{"weight_map": []}'):
        (tmp_path / "pytorch_model.bin.index.json").write_text(damaged)
        with pytest.raises(ModelError, match=r"index\.json does not list a model's weights"):
            Runtime.load(tmp_path, FP32)


def test_layers_that_the_config_does_not_count_are_refused(model, tmp_path):
    model.save_pretrained(tmp_path)
    change_config(tmp_path, decoder_layers=1)
    with pytest.raises(ModelError, match=r"\(decoder_layers=1\), so decoder.layers.1 would not be used"):
        Runtime.load(tmp_path, FP32)
    live = copy.deepcopy(model)
    live.config.encoder_layers = 1
    with pytest.raises(ModelError, match=r"encoder.layers.1 would not be used"):
        runtime_of(live)


def test_a_model_that_cannot_fit_in_the_container_is_refused_before_it_is_read(model, monkeypatch):
    size = sum(parameter.nbytes for parameter in model.parameters())
    monkeypatch.setattr("shardwright.speech.devices.usable_memory", lambda: 200_000_000 + 0.8 * size)
    with pytest.raises(ModelError, match=r"needs over 0.20 GB.*int8"):
        runtime_of(model)
    runtime_of(model, quantize="int8")


@pytest.mark.parametrize(
    ("held", "named", "message"),
    [
        (["ct2/model.bin"], "ct2/model.bin", "not a folder.*CTranslate2"),
        (["ggml-tiny.bin"], "ggml-tiny.bin", r"not a folder.*whisper\.cpp"),
        (["models/ggml-tiny.bin"], "models", r"no config.json.*whisper\.cpp"),
        (["large-v3.pt"], "large-v3.pt", "not a folder.*openai-whisper"),
        (["m/model.safetensors"], "m/model.safetensors", "Give the folder that holds the model"),
        (["m/adapter_model.bin"], "m", "no adapter_config.json"),
        (["m/config.json", "m/weights.safetensors"], "m", "no shardwright.json.*MLX"),
        (["run/optimizer.pt", "run/checkpoint-5/config.json"], "run", "no config.json and no model.*checkpoint-5"),
    ],
)
def test_what_is_no_checkpoint_is_told_from_one_with_what_to_name_instead(tmp_path, held, named, message):
    for name in held:
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text("{}")
    with pytest.raises(ModelError, match=message):
        Runtime.load(tmp_path / named, FP32)


def test_a_missing_folder_and_a_wrong_object_are_refused(tmp_path):
    with pytest.raises(ModelError, match="is not a folder"):
        Runtime.load(str(tmp_path / "absent"), FP32)
    with pytest.raises(ModelError, match="not a str"):
        Runtime.from_model("openai/whisper-tiny", FP32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 32, "quantize": "int8"}, "group_size=32 conflicts with quantize='int8'"),
        ({"quantize_scope": "all"}, "quantize_scope='all' conflicts with quantize=None"),
        ({"dtype": "fp16", "compile": True}, "dtype='fp16' conflicts with compile"),
        ({"quantize": "int4", "group_size": 64}, "does not divide the 96 inputs.*Use group_size=32"),
        ({"quantize": "int4", "group_size": 7}, "one of 16, 32, 64, 128"),
        ({"dtype": "double"}, "one of fp32, bf16, fp16"),
        ({"compile": "no"}, "compile must be one of True, False"),
        ({"attention_slice": 0}, "at least 1"),
        ({"device": "tpu"}, "cpu, cuda"),
        ({"device": "cuda:99"}, "GPU that is not there"),
        ({"tp": 2}, "tp=2 needs 2 processes"),
    ],
)
def test_options_that_cannot_be_met_are_refused(model, options, message):
    with pytest.raises(OptionError, match=message):
        runtime_of(model, **options)
