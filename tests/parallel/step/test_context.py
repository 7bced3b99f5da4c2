"""Context parallelism and replicas, alone and in pairs with the other axes."""

import copy
import inspect

import peft
import pytest
import torch
import transformers
from transformers.models.llama4.modeling_llama4 import Llama4TextAttention

import shardwright as sw
from shardwright import Layout, Options
from shardwright.parallel.layout import world_size
from tests import zoo
from tests.marks import slow
from tests.parity import assert_close, check_one_step, check_parity, check_rank, label, whole_gradients
from tests.ranks import run_ranks

LLAMA = "LlamaForCausalLM"


def _packed(batch):
    positions = torch.arange(batch["input_ids"].shape[1]) % 4
    positions = positions.expand(len(batch["input_ids"]), -1)
    return {"input_ids": batch["input_ids"], "labels": batch["labels"], "position_ids": positions, "use_cache": False}


def _unpadded(batch):
    return {"input_ids": batch["input_ids"], "labels": batch["labels"]}


def _left_padded(batch):
    return {name: value.flip(1) for name, value in batch.items()} | {"labels": _after_padding(batch)}


def _after_padding(batch):
    mask = batch["attention_mask"].flip(1)
    return batch["input_ids"].flip(1).masked_fill(mask.cumsum(1) < 2, -100)


def _lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, r=2))


def _all_states(outputs, batch):
    return sum((index + 1) * state.sin().sum() for index, state in enumerate(outputs.hidden_states)), len(
        batch["input_ids"]
    )


CASES = {
    "grouped queries": (LLAMA, {}),
    "no mask": (LLAMA, dict(inputs=_unpadded)),
    "left padding": (LLAMA, dict(inputs=_left_padded)),
    "packed documents": (LLAMA, dict(inputs=_packed)),
    "eager": (LLAMA, dict(config=dict(attn_implementation="eager"))),
    "lora": (LLAMA, dict(prepare=_lora)),
    "every layer": ("LlamaModel", dict(inputs=lambda b: b | {"output_hidden_states": True}, loss_fn=_all_states)),
    "classifier": ("LlamaForSequenceClassification", {}),
    "position table": ("GPT2LMHeadModel", {}),
    "sliding window": ("MistralForCausalLM", dict(config=dict(sliding_window=3))),
    "sinks and experts": ("GptOssForCausalLM", {}),
}


def _check_cases(names, layout):
    for name in names:
        check_rank(CASES[name][0], layout, **CASES[name][1])


@pytest.mark.quick
@pytest.mark.parity
def test_cp_is_exact_at_lengths_and_head_counts_that_do_not_divide():
    run_ranks(2, _check_cases, list(CASES), Layout(cp=2))


@pytest.mark.slow
@pytest.mark.parity
def test_a_rank_may_have_no_head_and_no_position():
    check_parity(LLAMA, Layout(cp=4, zero=0), config=dict(num_attention_heads=3, num_key_value_heads=1))


@pytest.mark.parametrize(
    ("name", "layout", "options"),
    [
        slow(LLAMA, Layout(cp=2, tp=2, sequence_parallel=True), Options(recompute=0.5)),
        (LLAMA, Layout(cp=2, pp=2, microbatches=3), Options(recompute=1.0)),
        slow("MixtralForCausalLM", Layout(cp=2, dp=2, ep=2), Options()),
        slow(LLAMA, Layout(dp=4, replicas=2), Options()),
        slow(LLAMA, Layout(cp=2, tp=2), Options(fuse=False)),
        slow(LLAMA, Layout(cp=2, pp=2, schedule="zbv", zero=2), Options()),
        slow(LLAMA, Layout(cp=2, dp=2, zero=0), Options()),
        slow(LLAMA, Layout(cp=2, dp=2, replicas=2), Options()),
        slow("DeepseekV3ForCausalLM", Layout(cp=3), Options()),
        slow("Gemma2ForCausalLM", Layout(cp=2), Options()),
        slow("MixtralForCausalLM", Layout(dp=4, replicas=2, ep=2), Options()),
        slow(LLAMA, Layout(dp=4, replicas=2, tp=2), Options()),
        slow(zoo.WHISPER, Layout(dp=4, replicas=2, pp=2), Options()),
    ],
    ids=label,
)
@pytest.mark.parity
def test_the_new_axes_combine_with_the_others(name, layout, options):
    eager = dict(attn_implementation="eager") if name.startswith("Gemma2") else None
    check_parity(name, layout, options, config=eager)


def _generate(layout):
    stock = zoo.build(LLAMA).eval()
    parallel = sw.parallelize(copy.deepcopy(stock), layout)
    ids = zoo.batch_for(LLAMA)["input_ids"][:, :3]
    assert torch.equal(parallel.generate(ids, max_new_tokens=4), stock.generate(ids, max_new_tokens=4))
    embedded = [torch.linspace(-1, 1, 5 * 36).view(1, 5, 36).requires_grad_() for _ in range(2)]
    labels = torch.arange(5)[None]
    stock(inputs_embeds=embedded[0], labels=labels).loss.backward()
    parallel.forward_backward({"inputs_embeds": embedded[1], "labels": labels})
    torch.testing.assert_close(embedded[1].grad, embedded[0].grad)


@pytest.mark.parity
def test_generate_and_the_gradient_of_an_input_are_whole():
    run_ranks(2, _generate, Layout(cp=2))


def _continue_from(folder, layouts):
    found = []
    for step, layout in enumerate(layouts):
        parallel = sw.parallelize(zoo.build(LLAMA), layout)
        optimizer = torch.optim.AdamW(parallel.parameter_groups(), lr=0.01, eps=1e-3)
        if step:
            parallel.load_checkpoint(folder / str(step - 1), optimizer)
        batch = zoo.batch_for(LLAMA, step)
        parallel.forward_backward({name: rows[parallel.dp_rank :: parallel.dp_size] for name, rows in batch.items()})
        found.append(whole_gradients(parallel))
        optimizer.step()
        parallel.save_checkpoint(folder / str(step), optimizer)
    return found


@pytest.mark.slow
@pytest.mark.parity
def test_a_checkpoint_moves_between_the_old_axes_and_the_new(tmp_path):
    layouts = [Layout(tp=2, pp=2), Layout(dp=4, replicas=2), Layout(cp=2, dp=2, replicas=2), Layout(dp=4), Layout(cp=4)]
    assert {world_size(layout) for layout in layouts} == {4}
    stock = zoo.build(LLAMA)
    optimizer = torch.optim.AdamW(stock.parameters(), lr=0.01, eps=1e-3)
    for step, found in enumerate(run_ranks(4, _continue_from, tmp_path, layouts)[0]):
        stock(**zoo.batch_for(LLAMA, step)).loss.backward()
        assert_close(found, {name: p.grad for name, p in stock.named_parameters()}, f"step {step}")
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("Lfm2", dict(layer_types=["conv", "full_attention"]), r"layers\.0\.conv"),
        ("Bloom", {}, "outside transformers' attention functions"),
    ],
)
def test_a_model_that_mixes_positions_outside_attention_is_refused(kind, settings, message):
    sizes = dict(vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2)
    config = getattr(transformers, f"{kind}Config")(**sizes, intermediate_size=16, **settings)
    with pytest.raises(sw.PolicyError, match=message):
        sw.plan(transformers.AutoModelForCausalLM.from_config(config), Layout(cp=2), Options(self_check=False))


@pytest.mark.parity
def test_attention_that_goes_by_position_is_exact_if_it_is_told_them_and_refused_if_it_counts_them():
    sizes = zoo.CONFIGS["Llama"] | dict(num_hidden_layers=2, num_local_experts=2, intermediate_size_mlp=16, head_dim=4)
    if "cache_position" in inspect.signature(Llama4TextAttention.forward).parameters:
        config = transformers.Llama4TextConfig(**sizes, no_rope_layers=[1, 0], floor_scale=2)
        run_ranks(2, check_one_step, config, Layout(cp=2), zoo.batch_for(LLAMA))
        return
    with pytest.raises(sw.PolicyError, match="numbers its positions"):
        sw.plan(transformers.Llama4TextConfig(**sizes, no_rope_layers=[1, 0]), Layout(cp=2), Options(self_check=False))


def test_what_cannot_be_split_is_refused():
    with pytest.raises(sw.PolicyError, match="one stack"):
        sw.plan(zoo.build(zoo.WHISPER), Layout(cp=2))
    with pytest.raises(sw.OptionError, match="must divide dp=4"):
        Layout(dp=4, replicas=3)
