"""Each hook gives the stock gradients or is refused by name, and the tables say which."""

import pytest
import torch

import shardwright as sw
from shardwright import Layout, Options
from shardwright.parallel.layout import world_size
from tests import parity, zoo
from tests.marks import slow
from tests.ranks import run_ranks

LLAMA = "LlamaForCausalLM"
VECTOR = torch.linspace(-1, 1, 36)


def at(path, register="register_forward_hook", **keywords):
    def attach_with(hook):
        return lambda model, _: getattr(model.get_submodule(path), register)(hook, **keywords)

    return attach_with


def steer(module, args, output):
    return output + VECTOR


def steer_in_place(module, args, output):
    output.mul_(1.5)


def scale_input(module, args, kwargs):
    return (args[0] * 1.5, *args[1:]), kwargs


def centre_rows(module, args, output):
    return output - output.mean(0)


def centre_positions(module, args, output):
    return output - output.mean(1, keepdim=True)


def bend(module, args, output):
    return output.softmax(-1)


def clamp_backward(module, inputs, outputs):
    return (inputs[0].clamp(-0.01, 0.01),)


def outside_parameter(model, vector):
    model.model.norm.register_forward_hook(lambda module, args, output: output + vector)


def own_parameter(model, _):
    model.model.layers[1].register_forward_hook(lambda layer, args, output: output * layer.input_layernorm.weight)


def gradient_of(name, hook, register="register_hook"):
    return lambda model, _: getattr(model.get_parameter(name), register)(hook)


def normalise(gradient):
    return gradient / gradient.norm() * (torch.arange(len(gradient)) % 3 > 0).view(-1, *[1] * (gradient.ndim - 1))


def clamp_added(parameter):
    parameter.grad.clamp_(-0.01, 0.01)


HOOKS = {
    "layer": at("model.layers.1")(steer),
    "layer in place": at("model.layers.1")(steer_in_place),
    "layer input": at("model.layers.2", "register_forward_pre_hook", with_kwargs=True)(scale_input),
    "embedding": at("model.embed_tokens")(steer),
    "logits": at("lm_head")(bend),
    "positions": at("model.layers.0.mlp")(centre_positions),
    "rows": at("model.layers.3.mlp")(centre_rows),
    "units": at("model.layers.0.mlp.act_fn")(bend),
    "model": at("")(lambda *_: None),
    "backward": at("model.layers.2.mlp", "register_full_backward_hook")(clamp_backward),
    "outside parameter": outside_parameter,
    "own parameter": own_parameter,
    "table gradient": gradient_of("model.embed_tokens.weight", normalise),
    "norm gradient": gradient_of("model.layers.2.input_layernorm.weight", normalise),
    "after adding": gradient_of("model.norm.weight", clamp_added, "register_post_accumulate_grad_hook"),
}
IN_LAYERS = {"layer", "layer in place", "layer input", "positions", "rows", "units", "backward", "own parameter"}
# For each layout: those that are refused, and those that are refused only if they come after parallelize.
REFUSED = {
    Layout(): ({"model"}, set()),
    Layout(tp=2): ({"model", "units"}, {"table gradient"}),
    Layout(dp=2): ({"model", "rows", "backward", "after adding"}, {"table gradient", "norm gradient"}),
    Layout(pp=2): ({"model", "rows", "outside parameter"}, set()),
    Layout(dp=2, zero=0, microbatches=2): ({"model", "rows"}, set()),
    Layout(pp=2, schedule="zbv"): ({"model", "rows", "outside parameter"}, set()),
    Layout(tp=2, sequence_parallel=True): ({"model", *IN_LAYERS}, {"table gradient"}),
    Layout(cp=2): ({"model", "after adding", *IN_LAYERS}, {"table gradient", "norm gradient"}),
}


def _refusal(attach, layout, late, options=None):
    """None if two steps give the stock gradients."""
    stock, model = (zoo.build(LLAMA) for _ in range(2))
    expected, vector = (torch.nn.Parameter(VECTOR.clone()) for _ in range(2))
    attach(stock, expected)
    try:
        if not late:
            attach(model, vector)
        parallel = sw.parallelize(model, layout, options)
        if late:
            attach(model, vector)
        for step in range(2):
            batch = zoo.batch_for(LLAMA, step)
            parity.oracle_loss(stock, batch).backward()
            parallel.forward_backward(parity.share_of(batch, parallel))
    except sw.PolicyError as error:
        return str(error)
    found = parity.whole_gradients(parallel) | {"vector": vector.grad}
    parity.assert_close(found, parity.gradients(stock) | {"vector": expected.grad}, str(attach))
    return None


def _try_hooks(layout, late, names):
    always, only_late = REFUSED[layout]
    refusals = {name: _refusal(HOOKS[name], layout, late) for name in names}
    expected = always | only_late if late else always
    assert {name for name, text in refusals.items() if text} == expected & set(names), refusals
    assert all("test_hooks.py, line" in text for text in refusals.values() if text)


@pytest.mark.parametrize(
    ("layout", "late", "names"),
    [
        (Layout(tp=2), True, ["units", "logits"]),
        (Layout(dp=2), False, ["rows", "outside parameter", "table gradient"]),
        (Layout(pp=2), True, ["layer in place"]),
        *(slow(layout, place % 2 == 0, list(HOOKS)) for place, layout in enumerate(REFUSED)),
    ],
    ids=parity.label,
)
@pytest.mark.parity
def test_a_hook_gives_the_stock_gradients_or_is_refused_by_name(layout, late, names):
    run_ranks(world_size(layout), _try_hooks, layout, late, names)


def _other_ways():
    batch = zoo.batch_for(LLAMA)
    model = zoo.build(LLAMA)
    table = model.model.embed_tokens.weight
    calls = []
    handle = table.register_hook(calls.append)
    parallel = sw.parallelize(model, Layout(tp=2, microbatches=2))
    table.register_hook(lambda gradient: gradient * 0)  # On the tensor of before parallelize.
    parallel.forward_backward(batch)
    assert [gradient.shape for gradient in calls] == [table.shape]
    assert not model.model.embed_tokens.weight.grad.any()
    handle.remove()
    parallel.forward_backward(batch)
    assert len(calls) == 1

    with (
        model.model.norm.register_forward_hook(lambda _, __, output: output + table[0]),
        pytest.raises(sw.PolicyError, match=r"holds the model\.embed_tokens\.weight of before parallelize"),
    ):
        parallel.forward_backward(batch)
    with torch.nn.modules.module.register_module_forward_hook(steer), pytest.raises(sw.PolicyError, match="global"):
        parallel.forward_backward(batch)
    activation = model.model.layers[1].mlp.act_fn
    model.model.layers[1].mlp.act_fn = torch.nn.Softmax(-1)
    with pytest.raises(sw.ModelError, match=r"layers\.1\.mlp has been given another forward or submodule"):
        parallel.forward_backward(batch)
    model.model.layers[1].mlp.act_fn = activation
    restored = sw.restore(parallel)
    restored.zero_grad()
    restored(**batch).loss.backward()
    assert not restored.model.embed_tokens.weight.grad.any()

    seen = []
    model = zoo.build(LLAMA)
    model.model.layers[0].register_forward_hook(lambda _, __, output: seen.append(output))
    parallel = sw.parallelize(model, Layout(pp=2))
    parallel.forward_backward(batch)
    assert sum(map(len, seen)) == (zoo.ROWS if torch.distributed.get_rank() == 0 else 0)
    assert all(output.isfinite().all() for output in seen)
    with pytest.raises(sw.PolicyError, match="your loss could not use what it has seen"):
        parallel.forward_backward(batch, lambda outputs, _: (outputs.logits.sum(), 1))

    stock, model = (zoo.build(LLAMA) for _ in range(2))
    for each in (stock, model):
        each.model.layers[1].mlp.register_forward_hook(lambda _, __, output: seen.append(output))

    def loss_fn(outputs, _):
        return outputs.logits.sin().sum() + seen.pop().square().sum(), 1

    parity.oracle_loss(stock, batch, loss_fn).backward()
    parallel = sw.parallelize(model, Layout(tp=2))
    parallel.forward_backward(batch, loss_fn)
    parity.assert_close(parity.whole_gradients(parallel), parity.gradients(stock), "a loss on what a hook has seen")


def test_hooks_can_be_removed_and_restored_and_see_no_stand_in():
    run_ranks(2, _other_ways)


@pytest.mark.parity
def test_a_hook_on_the_head_sees_logits_under_accelerate():
    stock, model = (zoo.build(LLAMA) for _ in range(2))
    sw.accelerate(model)
    for each in (stock, model):
        each.lm_head.register_forward_hook(bend)
        each(**zoo.batch_for(LLAMA)).loss.backward()
    parity.assert_close(parity.gradients(model), parity.gradients(stock), "the gradients")


@pytest.mark.parity
def test_hooks_run_again_under_recomputation_and_a_scaled_gradient_is_refused():
    assert _refusal(HOOKS["outside parameter"], Layout(microbatches=2), False, Options(recompute=1.0)) is None
    assert _refusal(HOOKS["positions"], Layout(microbatches=2), True, Options(recompute=1.0)) is None
    on_activation = at("model.norm")(lambda _, __, output: output.register_hook(torch.sign) and None)
    assert "a multiple of the stock gradient" in _refusal(on_activation, Layout(), False, Options(precision="fp16"))


def test_a_hook_on_eager_attention_gets_its_weights():
    seen = []
    early, late = (zoo.build(LLAMA, attn_implementation="eager") for _ in range(2))
    early.model.layers[0].self_attn.register_forward_hook(lambda _, __, output: seen.append(output[1]))
    sw.parallelize(early).forward_backward(zoo.batch_for(LLAMA))
    assert [weights.shape for weights in seen] == [(zoo.ROWS, 9, zoo.LENGTH, zoo.LENGTH)]
    parallel = sw.parallelize(late)
    late.model.layers[0].self_attn.register_forward_hook(print)
    with pytest.raises(sw.PolicyError, match="no attention weights"):
        parallel.forward_backward(zoo.batch_for(LLAMA))


def _watch_on_rank_0(layout):
    stock, model = (zoo.build(LLAMA) for _ in range(2))
    seen = []
    if torch.distributed.get_rank() == 0:
        model.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits.shape[-1]))
    parallel = sw.parallelize(model, layout)
    batch = zoo.batch_for(LLAMA)
    parity.oracle_loss(stock, batch).backward()
    parallel.forward_backward(parity.share_of(batch, parallel))
    parity.assert_close(parity.whole_gradients(parallel), parity.gradients(stock), "the gradients")
    return seen


@pytest.mark.parametrize("layout", [Layout(tp=2), slow(Layout(dp=2))], ids=parity.label)
@pytest.mark.parity
def test_rank_0_alone_may_watch_the_logits(layout):
    assert run_ranks(2, _watch_on_rank_0, layout) == [[zoo.VOCABULARY], []]
