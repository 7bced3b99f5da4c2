import copy

import pytest
import torch

import shardwright as sw
from shardwright import Layout
from shardwright.parallel.layout import world_size
from tests import zoo
from tests.marks import slow, slow_but
from tests.parity import assert_close, label, share_of
from tests.ranks import run_ranks
from tests.zoo import WHISPER

GENERATORS = [
    WHISPER,
    slow("WhisperForCausalLM"),
    slow("BertLMHeadModel"),
    "GPT2LMHeadModel",
    slow("GPT2DoubleHeadsModel"),
    "LlamaForCausalLM",
    "T5ForConditionalGeneration",
]


def _flat(outputs):
    tensors = {name: value for name, value in outputs.items() if torch.is_tensor(value)}
    lists = {name: value for name, value in outputs.items() if name.endswith("hidden_states")}
    return tensors | {f"{name}.{i}": state for name, states in lists.items() for i, state in enumerate(states)}


def _compare_calls(names, layout):
    for name in names:
        stock = zoo.build(name).eval()
        parallel = sw.parallelize(copy.deepcopy(stock), layout)
        batch = share_of(zoo.batch_for(name), parallel)
        for extra in ({}, {"output_hidden_states": True}):
            outputs = parallel(**batch, **extra)
            assert not outputs[0].requires_grad
            with torch.no_grad():
                assert_close(_flat(outputs), _flat(stock(**batch, **extra)), name)


@pytest.mark.parametrize("family", slow_but(zoo.HEADS, "Llama"))
def test_calling_gives_whole_outputs_on_every_rank(family):
    names = [family + head for head in zoo.HEADS[family]]
    run_ranks(4, _compare_calls, names, Layout(tp=2, pp=2, sequence_parallel=True))


def _compare_searches(name, layout):
    stock = zoo.build(name).eval()
    parallel = sw.parallelize(copy.deepcopy(stock), layout)
    batch = share_of(zoo.batch_for(name.replace("DoubleHeads", "LMHead"), rows=3), parallel)
    inputs = {key: value.flip(-1) for key, value in batch.items() if key != "labels"}  # Padded on the left.
    length = 5 + 2 * parallel.dp_rank  # Data-parallel ranks need not stop together.
    for search in ({}, {"num_beams": 3}, {"do_sample": True}, {"use_cache": False}):
        torch.manual_seed(parallel.dp_rank)
        expected = stock.generate(**inputs, max_new_tokens=length, **search)
        torch.manual_seed(parallel.dp_rank if parallel.dp_size > 1 else torch.distributed.get_rank())
        assert torch.equal(parallel.generate(**inputs, max_new_tokens=length, **search), expected), search
    assert len(expected.unique()) > 1


@pytest.mark.parametrize("layout", [Layout(tp=2), Layout(pp=2)], ids=label)
@pytest.mark.parametrize("name", GENERATORS)
def test_generate_gives_the_stock_tokens(name, layout):
    run_ranks(2, _compare_searches, name, layout)


@pytest.mark.parametrize("layout", [Layout(dp=2), Layout(pp=2, schedule="zbv"), slow(Layout(tp=2, pp=2))], ids=label)
@pytest.mark.quick
def test_whisper_generates_under_other_layouts(layout):
    run_ranks(world_size(layout), _compare_searches, WHISPER, layout)


def _count_decoder_positions():
    parallel = sw.parallelize(zoo.build(WHISPER).eval(), Layout(pp=2, layers_per_stage=[4, 2]))
    seen = []
    layer = parallel.module.model.decoder.layers[torch.distributed.get_rank()]
    layer.fc1.register_forward_hook(lambda _, args, __: seen.append(args[0].shape[1]))
    parallel.generate(zoo.batch_for(WHISPER)["input_features"], min_new_tokens=6, max_new_tokens=6)
    return seen


def test_each_stage_keeps_a_cache():
    assert run_ranks(2, _count_decoder_positions) == [[1] * 6] * 2


def _evaluate_between_steps(layout):
    stock = zoo.build(WHISPER)
    parallel = sw.parallelize(copy.deepcopy(stock), layout)
    batch = zoo.batch_for(WHISPER)
    optimizer = torch.optim.SGD(parallel.parameter_groups(), lr=0.1)
    parallel.eval().generate(batch["input_features"], max_new_tokens=2)
    parallel.train().forward_backward(share_of(batch, parallel))
    parallel(**batch)
    optimizer.step()
    stock(**batch).loss.backward()
    torch.optim.SGD(stock.parameters(), lr=0.1).step()
    assert_close({"logits": parallel(**batch).logits}, {"logits": stock(**batch).logits.detach()}, "after a step")


@pytest.mark.parametrize("layout", [Layout(dp=2, zero=2), Layout(dp=2, pp=2)], ids=label)
@pytest.mark.parity
def test_a_call_sees_the_weights_of_the_last_step(layout):
    run_ranks(world_size(layout), _evaluate_between_steps, layout)


def _refusals():
    parallel = sw.parallelize(zoo.build("GPT2LMHeadModel", attn_implementation="eager"), Layout(tp=2))
    with pytest.raises(sw.OptionError, match="output_attentions"):
        parallel(input_ids=torch.ones(1, 3).long(), output_attentions=True)
    with pytest.raises(IndexError):
        parallel(input_ids=torch.tensor([[zoo.VOCABULARY]]))


def test_what_cannot_be_whole_is_refused():
    run_ranks(2, _refusals)


def _generate_by_the_clock():
    parallel = sw.parallelize(zoo.build("LlamaForCausalLM"), sw.Layout(tp=2))
    with pytest.raises(sw.OptionError, match="Use max_new_tokens"):
        parallel.generate(input_ids=torch.ones(1, 2).long(), max_time=1.0)


def test_a_time_limit_that_each_rank_would_measure_alone_is_refused():
    run_ranks(2, _generate_by_the_clock)
