import copy
import sys
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file

import shardwright as sw
from shardwright import Layout, Options
from tests import zoo
from tests.marks import slow, slow_but
from tests.parity import assert_close, check_parity, label, share_of, spy
from tests.ranks import run_ranks
from tests.zoo import WHISPER

TARGETS = {
    WHISPER: dict(target_modules=["q_proj", "v_proj", "out_proj", "fc1", "fc2"]),
    "GPT2LMHeadModel": dict(target_modules=["c_attn", "c_proj"], fan_in_fan_out=True, task_type="CAUSAL_LM"),
    "LlamaForCausalLM": dict(target_modules=["k_proj", "up_proj", "embed_tokens", "lm_head"]),
    "T5ForConditionalGeneration": dict(target_modules="all-linear", task_type="SEQ_2_SEQ_LM"),
    "BertForSequenceClassification": dict(target_modules=["query", "dense"], task_type="SEQ_CLS"),
}


def with_lora(model, **changes):
    settings = TARGETS[type(model).__name__] | {"r": 3, "lora_alpha": 6, "init_lora_weights": False} | changes
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


@pytest.mark.parametrize("name", slow_but(TARGETS, "LlamaForCausalLM"))
@pytest.mark.parity
def test_adapters_match_in_every_family(name):
    layout = Layout(tp=2, pp=2, sequence_parallel=True, schedule="zbv")
    check_parity(name, layout, Options(recompute=1.0), prepare=partial(with_lora, lora_alpha=1))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        slow(WHISPER, Layout(tp=2, dp=2)),
        slow(WHISPER, Layout(pp=2, dp=2, zero=2)),
        slow("LlamaForCausalLM", Layout(tp=4)),
    ],
    ids=label,
)
@pytest.mark.parity
def test_adapters_match_under_other_layouts(name, layout):
    check_parity(name, layout, Options(recompute=0.5), prepare=partial(with_lora, lora_alpha=1))


def _train_and_save(name, folder, layout):
    torch.manual_seed(3)
    config = peft.LoraConfig(**TARGETS[name], r=3, lora_alpha=6, lora_dropout=0.1)
    parallel = sw.ParallelModel.from_pretrained(folder / "base", layout, lora=config)
    optimizer = torch.optim.SGD(parallel.parameter_groups(), lr=0.1)
    batch = zoo.batch_for(name)
    start = parallel(**batch).logits
    for _ in range(2):
        parallel.forward_backward(share_of(batch, parallel))
        optimizer.step()
    parallel.save_pretrained(folder / "adapter")
    parallel.save_pretrained(folder / "merged", merge_lora=True)
    return start, parallel(**batch).logits


@pytest.mark.parametrize("name", slow_but(TARGETS, "LlamaForCausalLM"))
@pytest.mark.parity
def test_the_saved_adapter_loads_in_plain_peft_and_merges(name, tmp_path):
    stock = zoo.build(name).eval()
    batch = zoo.batch_for(name)
    stock.save_pretrained(tmp_path / "base")
    _, alone = _train_and_save(name, tmp_path, Layout())
    start, trained = run_ranks(4, _train_and_save, name, tmp_path, Layout(tp=2, pp=2))[0]
    assert_close({"start": start, "end": trained}, {"start": stock(**batch).logits.detach(), "end": alone}, name)
    assert not torch.allclose(start, trained, atol=1e-3)
    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(stock), tmp_path / "adapter")
    with torch.no_grad():
        found = {"adapter": adapted(**batch).logits, "merged by peft": adapted.merge_and_unload()(**batch).logits}
        found["merged by us"] = type(stock).from_pretrained(tmp_path / "merged")(**batch).logits
    assert_close(found, dict.fromkeys(found, trained), name)


def _adapter_masks():
    parallel = sw.parallelize(with_lora(zoo.build(WHISPER), lora_dropout=0.5), Layout(tp=2))
    layer = parallel.module.get_base_model().model.encoder.layers[0]
    masks = {}
    for name in ("fc1", "fc2"):
        dropout = layer.get_submodule(name).lora_dropout["default"]
        dropout.register_forward_hook(spy(lambda _, __, out, name=name: masks.update({name: out == 0})))
    parallel.forward_backward(zoo.batch_for(WHISPER))
    return masks


def test_an_adapters_dropout_is_shared_only_where_its_input_is():
    first, second = run_ranks(2, _adapter_masks)
    assert torch.equal(first["fc1"], second["fc1"])
    assert not torch.equal(first["fc2"], second["fc2"])


def test_adapters_that_cannot_be_split_are_refused():
    with pytest.raises(sw.PolicyError, match=r"lora_magnitude_vector.* must be plain LoRA"):
        sw.plan(with_lora(zoo.build(WHISPER), use_dora=True), Layout(tp=2))


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(target_modules=["query"], feedforward_modules=[]),
        peft.LoraConfig(target_modules=["query"], lora_bias=True),
        peft.LoraConfig(target_modules=["query"], use_dora=True),
    ],
    ids=["IA3", "bias", "DoRA"],
)
def test_only_plain_lora_is_merged(config, tmp_path):
    parallel = sw.parallelize(peft.get_peft_model(zoo.build("BertModel"), config))
    with pytest.raises(sw.OptionError, match="is not plain LoRA"):
        parallel.save_pretrained(tmp_path, merge_lora=True)


def test_an_adapter_that_is_merged_already_is_not_added_again(tmp_path):
    model = with_lora(zoo.build(WHISPER))
    model.merge_adapter()
    expected = model.get_base_model().model.encoder.layers[0].fc1.weight.detach().clone()
    sw.parallelize(model).save_pretrained(tmp_path, merge_lora=True)
    assert torch.equal(load_file(tmp_path / "model.safetensors")["model.encoder.layers.0.fc1.weight"], expected)


def test_a_lora_that_cannot_be_added_is_refused_with_its_cause(tmp_path, monkeypatch):
    zoo.build(WHISPER).save_pretrained(tmp_path)

    def load(**settings):
        sw.ParallelModel.from_pretrained(tmp_path, lora=peft.LoraConfig(**settings))

    with pytest.raises(sw.OptionError, match=r"does not fit .*'query'"):
        load(target_modules=["query"])
    with pytest.raises(sw.OptionError, match="starts from the whole weights"):
        load(target_modules=["fc1"], trainable_token_indices=[3])
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(sw.OptionError, match="pip install peft"):
        sw.ParallelModel.from_pretrained(tmp_path, lora=object())


def _with_tied_copies(model):
    return with_lora(model, modules_to_save=["wte", "lm_head"], ensure_weight_tying=True, lora_alpha=1)


@pytest.mark.parametrize("layout", [Layout(), slow(Layout(tp=2)), slow(Layout(pp=2)), slow(Layout(dp=2))], ids=label)
@pytest.mark.parity
def test_tied_copies_of_the_embedding_and_the_head_train(layout):
    check_parity("GPT2LMHeadModel", layout, prepare=_with_tied_copies)


def test_a_merged_model_that_keeps_pefts_config_is_saved_whole(tmp_path):
    adapted = peft.get_peft_model(zoo.build("LlamaForCausalLM"), peft.LoraConfig(init_lora_weights=False))
    configs = adapted.peft_config
    merged = adapted.merge_and_unload()
    merged.peft_config = configs  # As PEFT 0.18 leaves it.
    expected = copy.deepcopy(merged.state_dict())
    sw.parallelize(merged).save_pretrained(tmp_path)
    torch.testing.assert_close(type(merged).from_pretrained(tmp_path).state_dict(), expected)
