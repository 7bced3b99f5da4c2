import copy
from unittest import mock

import pytest
import torch
import transformers

import shardwright as sw
from shardwright import Layout, Options
from shardwright.parallel.checkpoint.shards import local
from shardwright.parallel.checkpoint.weights import PretrainedWeights
from shardwright.parallel.layout import world_size
from tests import zoo
from tests.marks import slow, slow_if
from tests.parity import assert_close, check_parity, gradients, label, oracle_loss, share_of, weights, whole_gradients
from tests.ranks import run_ranks

MIXTRAL, QWEN, DEEPSEEK, OLMOE, GPT_OSS = zoo.MIXTURES
UNCHECKED = Options(self_check=False)
EP = Layout(dp=2, ep=2)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *(slow_if(name in (QWEN, OLMOE), name, EP) for name in zoo.MIXTURES),
        slow(MIXTRAL, Layout(dp=2, microbatches=2)),
        (QWEN, Layout(pp=2, schedule="zbv")),
        slow(DEEPSEEK, Layout(tp=2, sequence_parallel=True)),
        slow(OLMOE, Layout(tp=2, sequence_parallel=True)),
        slow(GPT_OSS, Layout(tp=2, dp=2, ep=2)),
        slow(MIXTRAL, Layout(dp=4, ep=2)),
        slow(QWEN, Layout(pp=2, dp=2, ep=2, zero=0)),
        *(
            slow(name, layout)
            for name in zoo.MIXTURES
            for layout in (Layout(tp=2, pp=2, dp=2, ep=2, sequence_parallel=True), Layout(dp=4, ep=2, zero=0))
        ),
    ],
    ids=label,
)
@pytest.mark.parity
def test_a_mixture_and_its_routers_loss_match_the_stock_model(name, layout):
    check_parity(name, layout, UNCHECKED)


@pytest.mark.parametrize("implementation", [slow("eager"), slow("batched_mm")])
@pytest.mark.parity
def test_any_implementation_of_the_experts_serves_and_may_be_recomputed(implementation):
    config = dict(experts_implementation=implementation)
    check_parity(MIXTRAL, Layout(dp=2, ep=2, microbatches=2), Options(recompute=1.0, self_check=False), config=config)


def _products_of_experts(layout, options):
    stock = zoo.build(MIXTRAL, hidden_size=32, intermediate_size=16, num_experts_per_tok=5)  # No choice can flip.
    parallel = sw.parallelize(copy.deepcopy(stock), layout, options)
    batch = zoo.batch_for(MIXTRAL)
    oracle_loss(stock, batch).backward()
    with mock.patch.object(torch, "_grouped_mm", wraps=torch._grouped_mm) as product:
        parallel.forward_backward(share_of(batch, parallel))
    assert {tensor.dtype for call in product.call_args_list for tensor in call.args[:2]} == {torch.bfloat16}
    found = whole_gradients(parallel)
    assert all(gradient.dtype == torch.float32 for gradient in found.values())
    assert_close(found, gradients(stock), "the gradients", 0.15)


@pytest.mark.parametrize("layout", [Layout(), slow(EP), slow(Layout(tp=2))], ids=label)
@pytest.mark.parity
def test_experts_compute_in_bf16_when_the_rest_does(layout):
    options = Options(precision="bf16", recompute=0.5, self_check=False)
    run_ranks(world_size(layout), _products_of_experts, layout, options)


def _starve_the_last_rank(model):
    for layer in model.model.layers:
        layer.mlp.router.bias.data[3:] = -30
    return model


@pytest.mark.parity
def test_a_rank_whose_experts_get_no_token_keeps_in_step():
    check_parity(GPT_OSS, EP, UNCHECKED, prepare=_starve_the_last_rank, config=dict(experts_implementation="eager"))


@pytest.mark.parity
def test_accelerate_keeps_the_routers_loss():
    stock = zoo.build(MIXTRAL)
    batch = zoo.batch_for(MIXTRAL)
    outputs = sw.accelerate(copy.deepcopy(stock))(**batch)
    assert outputs.logits is None
    assert_close({"loss": outputs.loss.detach()}, {"loss": stock(**batch).loss.detach()}, "the loss")


def test_a_policy_that_leaves_the_routers_loss_out_is_refused():
    policy = sw.Policy(model_type="mixtral", losses=[sw.Loss(MIXTRAL, [sw.Term("classes", shift=True)])])
    with pytest.raises(sw.PolicyError, match="adds an auxiliary loss"):
        sw.parallelize(zoo.build(MIXTRAL), policy=policy)


def _check_calls(layout):
    stock = zoo.build(MIXTRAL).eval()
    parallel = sw.parallelize(copy.deepcopy(stock), layout)
    batch = share_of(zoo.batch_for(MIXTRAL), parallel)
    found = parallel(**batch)
    expected = stock(**batch)
    for fields in (found, expected):
        fields["router_logits"] = torch.stack(fields["router_logits"])
    assert_close(
        *({n: o[n].detach() for n in ("loss", "aux_loss", "router_logits")} for o in (found, expected)), "call"
    )
    settings = dict(input_ids=batch["input_ids"][:1, :3], max_new_tokens=2 + 3 * parallel.dp_rank)  # One ends first.
    if transformers.__version__ == "5.0.0":  # Its stock model cannot generate with the routers' loss on.
        settings["output_router_logits"] = False
    assert torch.equal(parallel.generate(**settings), stock.generate(**settings))


@pytest.mark.parametrize("layout", [EP, Layout(pp=2)], ids=label)
@pytest.mark.parity
def test_calls_and_generate_are_the_stock_models(layout):
    run_ranks(2, _check_calls, layout)


def _load_and_save(folder):
    read = set()
    get = PretrainedWeights.get
    PretrainedWeights.get = lambda self, key, index=None: read.add(key) or get(self, key, index)
    parallel = sw.ParallelModel.from_pretrained(folder / "stock", EP, UNCHECKED)
    parallel.save_pretrained(folder / "saved")
    held = len(local(parallel.module.model.layers[0].mlp.experts.down_proj))
    return held, {int(key.split(".")[5]) for key in read if ".experts." in key}


def test_a_rank_reads_only_its_experts_and_they_are_saved_as_transformers_saves_them(tmp_path):
    stock = zoo.build(MIXTRAL)
    stock.save_pretrained(tmp_path / "stock")
    assert run_ranks(2, _load_and_save, tmp_path) == [(3, {0, 1, 2}), (2, {3, 4})]
    assert PretrainedWeights(str(tmp_path / "saved")).shapes == PretrainedWeights(str(tmp_path / "stock")).shapes
    assert_close(weights(transformers.MixtralForCausalLM.from_pretrained(tmp_path / "saved")), weights(stock), "", 0)


def _two_steps(layout, folder, first):
    parallel = sw.parallelize(zoo.build(QWEN), layout, UNCHECKED)
    optimizer = torch.optim.SGD(parallel.parameter_groups(), lr=0.1, momentum=0.9, foreach=True)
    if not first:
        parallel.load_checkpoint(folder, optimizer)
    parallel.forward_backward(share_of(zoo.batch_for(QWEN, int(first)), parallel))
    optimizer.step()
    return parallel.save_checkpoint(folder, optimizer) if first else weights(sw.restore(parallel))


@pytest.mark.parametrize(("before", "after"), [slow(EP, Layout(tp=2)), slow(Layout(dp=2), EP)], ids=label)
@pytest.mark.parity
def test_checkpoints_reshard(before, after, tmp_path):
    run_ranks(world_size(before), _two_steps, before, tmp_path / "step", True)
    found = run_ranks(world_size(after), _two_steps, after, tmp_path / "step", False)[-1]
    stock = zoo.build(QWEN)
    optimizer = torch.optim.SGD(stock.parameters(), lr=0.1, momentum=0.9)
    for seed in (1, 0):
        oracle_loss(stock, zoo.batch_for(QWEN, seed)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(found, weights(stock), "the weights")


def test_layouts_that_experts_do_not_fit_are_refused():
    with pytest.raises(sw.OptionError, match="must divide dp=1"):
        Layout(ep=2)
    with pytest.raises(sw.OptionError, match="none was found in Llama"):
        sw.plan(zoo.build("LlamaModel"), EP)
    with pytest.raises(sw.OptionError, match="without an expert"):
        sw.plan(zoo.build(MIXTRAL), Layout(dp=6, ep=6))
