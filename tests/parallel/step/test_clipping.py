"""What loops do to gradients before the optimiser's step gives one process's numbers, or is refused."""

import copy
import math
import pickle

import accelerate
import pytest
import torch
import torch.distributed as dist
from torch.nn import utils

import shardwright as sw
from shardwright import Layout
from shardwright.parallel.comm import failures
from shardwright.parallel.layout import world_size
from tests import zoo
from tests.marks import slow
from tests.parity import CLIP, assert_close, gradients, label, share_of, weights, whole_gradients
from tests.ranks import run_ranks

LLAMA = "LlamaForCausalLM"


def _stock_clip(parameters):
    return utils.clip_grad_norm_(parameters, CLIP)


def _other_orders(parameters):
    return utils.clip_grad_norm_(parameters, 0.01, math.inf) + utils.clip_grad_norm_(parameters, CLIP, norm_type=1)


def _in_two_calls(parameters):
    norm = utils.get_total_norm([each.grad for each in parameters], foreach=True)
    utils.clip_grads_with_norm_(parameters, CLIP, norm, foreach=True)
    return norm


def _by_value_first(parameters):
    utils.clip_grad_value_(parameters, 1e-3)
    return _stock_clip(parameters)


def _matrices_apart(parameters):
    return _stock_clip([p for p in parameters if p.ndim > 1]) + _stock_clip([p for p in parameters if p.ndim == 1])


def _by_hand(parameters):
    for each in parameters:
        each.grad /= 4
    norm = sum(each.grad.data.norm(2).item() ** 2 for each in parameters) ** 0.5
    for each in parameters:
        each.grad.data.mul_(CLIP / norm)
    return torch.tensor(norm) + _stock_clip(parameters)


def _by_squares(parameters):
    norm = sum(each.grad.pow(2).sum() for each in parameters).sqrt()
    for each in parameters:
        each.grad = each.grad * (CLIP / norm)
    return norm + max(each.grad.abs().max() for each in parameters) + parameters[-1].grad.abs().mean()


def _by_accelerate(parameters):
    return accelerate.Accelerator(cpu=True).clip_grad_norm_(parameters, CLIP)


IDIOMS = [_stock_clip, _other_orders, _in_two_calls, _by_value_first, _matrices_apart, _by_hand, _by_squares]


def _compare_idioms(name, layout):
    stock = zoo.build(name)
    parallel = sw.parallelize(copy.deepcopy(stock), layout)
    theirs = list(stock.parameters())
    ours = parallel.parameter_groups()[0]["params"]
    optimizers = [torch.optim.SGD(each, lr=1.0, momentum=0.5) for each in (theirs, ours)]
    for step, idiom in enumerate([*IDIOMS, _by_accelerate]):
        for seed in range(2 if step == 0 else 1):  # The first step accumulates.
            batch = zoo.batch_for(name, step + seed)
            stock(**batch).loss.backward()
            parallel.forward_backward(share_of(batch, parallel))
        assert_close({"norm": idiom(ours)}, {"norm": idiom(theirs)}, idiom.__name__)
        assert_close(whole_gradients(parallel), gradients(stock), idiom.__name__)
        for optimizer in optimizers:
            optimizer.step()
        if step == 0 and dist.get_rank() == 0:  # A logger on one rank.
            assert_close({"norm": ours[-1].grad.norm()}, {"norm": theirs[-1].grad.norm()}, "after the step")
        for optimizer in optimizers:
            optimizer.zero_grad()

    def closure():
        parallel.forward_backward(share_of(batch, parallel))
        return _stock_clip(ours)

    stock(**batch).loss.backward()
    assert_close({"norm": optimizers[1].step(closure)}, {"norm": _stock_clip(theirs)}, "a closure")
    optimizers[0].step()
    assert b"shardwright" not in pickle.dumps([ours[0].grad, optimizers[1].state_dict()])
    assert_close(weights(sw.restore(parallel)), weights(stock), "the weights")


def _refuse_one_ranks_view(layout):
    failures.ARRIVAL = 1.0
    parallel = sw.parallelize(zoo.build(LLAMA), layout)
    parameters = parallel.parameter_groups()[0]["params"]
    optimizer = torch.optim.SGD(parameters, lr=1.0)

    def new_step():
        optimizer.zero_grad()
        parallel.forward_backward(share_of(zoo.batch_for(LLAMA), parallel))

    new_step()
    if layout.zero:
        with pytest.raises(sw.OptionError, match="joined gradients"):
            torch.cat([parameters[0].grad, parameters[0].grad]).norm()
        if dist.get_rank() == 0:
            with pytest.raises(sw.OptionError, match="all of them must ask for this max"):
                parameters[0].grad.abs().max()
        dist.barrier()
    failures.ARRIVAL = 60.0
    if layout.tp > 1:
        gradient = parallel.module.model.layers[0].mlp.up_proj.weight.grad
        for use in (lambda: gradient.norm(dim=0), gradient.std, lambda: gradient.__setitem__(3, 0)):
            with pytest.raises(sw.OptionError, match=r"only a part of .*up_proj.*clip_grad_norm_"):
                use()
    if layout.pp > 1:
        _stock_clip([each for each in parameters if each.numel()])
        with pytest.raises(sw.OptionError, match="this pipeline stage alone"):
            optimizer.step()
        return
    for each in parameters:
        each.grad.mul_(1 + dist.get_rank())
    with pytest.raises(sw.OptionError, match="in different ways"):
        optimizer.step()
    if layout.tp > 1 or not layout.zero:
        new_step()
        parameters[-2].grad.add_(torch.full_like(parameters[-2], dist.get_rank()))
        with pytest.raises(sw.OptionError, match="in different ways"):
            optimizer.step()


def _check(layout):
    _compare_idioms(LLAMA, layout)
    _refuse_one_ranks_view(layout)


@pytest.mark.parametrize("layout", [Layout(tp=2), Layout(pp=2), Layout(dp=2), slow(Layout(dp=2, zero=0))], ids=label)
@pytest.mark.quick
@pytest.mark.parity
def test_clipping_gives_the_stock_norm_and_update_or_is_refused(layout):
    run_ranks(2, _check, layout)


@pytest.mark.parametrize(
    ("name", "layout"),
    [("GPT2LMHeadModel", Layout(tp=2, pp=2)), (LLAMA, Layout(pp=2, dp=2)), (LLAMA, Layout(tp=2, cp=2))],
    ids=label,
)
@pytest.mark.slow
@pytest.mark.parity
def test_clipping_counts_tied_and_twice_cut_weights_once(name, layout):
    run_ranks(world_size(layout), _compare_idioms, name, layout)
