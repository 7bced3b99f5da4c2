"""When data-parallel ranks sum their gradients: during the last backward pass, and once a step."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from shardwright.common.processes import Group
from shardwright.parallel.comm.mesh import connect
from shardwright.parallel.step import overlap, sharding
from tests import parity, zoo
from tests.ranks import run_ranks

LLAMA = "LlamaForCausalLM"


def _pair(layout):
    stock = zoo.build(LLAMA)
    batch = zoo.batch_for(LLAMA, rows=8)
    parallel = sw.parallelize(copy.deepcopy(stock), layout)
    parity.oracle_loss(stock, batch).backward()
    return parity.gradients(stock), parallel, parity.share_of(batch, parallel)


def _replicas_sum_beside_the_last_pass():
    overlap.BUCKET = 2000
    expected, parallel, batch = _pair(sw.Layout(dp=2, zero=0, microbatches=2))
    events = []
    start = Group.start_all_reduce
    weight = parallel.module.model.layers[0].input_layernorm.weight
    weight.register_hook(parity.spy(lambda _: events.append("first layer")))
    with mock.patch.object(Group, "start_all_reduce", lambda *args: (events.append("sum"), start(*args))[1]):
        parallel.forward_backward(batch)
    assert events[0] == "first layer", events
    assert events.index("first layer", 1) > 4, events
    parity.assert_close(parity.whole_gradients(parallel), expected, "gradients")


@pytest.mark.parity
def test_replicas_sum_beside_the_last_backward_pass_alone():
    run_ranks(2, _replicas_sum_beside_the_last_pass)


def _late_and_missing_terms():
    overlap.BUCKET = 1
    rank = dist.get_rank()
    group = connect(sw.Layout(dp=2, zero=0), torch.device("cpu"))["replicas"]
    shared, one_sided, unused = (torch.nn.Parameter(torch.ones(2)) for _ in range(3))
    x = torch.full((2,), rank + 1.0, requires_grad=True)
    with overlap.summing(group, [unused, one_sided, shared]):
        y = checkpoint(shared.mul, checkpoint(shared.mul, x, use_reentrant=True), use_reentrant=True)
        (y + 5 * one_sided if rank else y).sum().backward()
    assert (shared.grad.tolist(), one_sided.grad.tolist(), unused.grad) == ([6, 6], [5, 5], None)


def test_a_gradient_that_comes_in_two_terms_or_on_one_rank_is_summed_whole():
    run_ranks(2, _late_and_missing_terms)


def _sums(room):
    expected, parallel, batch = _pair(sw.Layout(dp=2, microbatches=4))
    with (
        mock.patch.object(sharding, "has_room_for", return_value=room),
        mock.patch.object(_fsdp_param_group, "foreach_reduce", wraps=_fsdp_param_group.foreach_reduce) as reduce,
    ):
        parallel.forward_backward(batch)
    parity.assert_close(parity.whole_gradients(parallel), expected, "gradients")
    return reduce.call_count


def _sums_once_if_there_is_room():
    assert _sums(room=False) == 4 * _sums(room=True) > 0


@pytest.mark.parity
def test_shards_are_summed_once_a_step_where_whole_gradients_fit():
    run_ranks(2, _sums_once_if_there_is_room)


def _step_after_a_refused_one(layout):
    expected, parallel, batch = _pair(layout)
    bad = batch | {"labels": batch["labels"].clone()}
    bad["labels"][-1] = 10**6
    with pytest.raises(sw.DataError):
        parallel.forward_backward(bad)
    calls = []

    def refuse_the_second(*_):
        calls.append(1)
        if len(calls) == 2:
            raise sw.DataError("every rank refuses this")

    with parallel.module.model.norm.register_forward_hook(refuse_the_second), pytest.raises(sw.DataError):
        parallel.forward_backward(batch)
    parallel.forward_backward(batch)
    parity.assert_close(parity.whole_gradients(parallel), expected, "gradients")


@pytest.mark.parametrize("zero", [0, 3])
@pytest.mark.parity
def test_a_step_that_failed_halfway_leaves_nothing_in_the_next(zero):
    run_ranks(2, _step_after_a_refused_one, sw.Layout(dp=2, zero=zero, microbatches=2))
