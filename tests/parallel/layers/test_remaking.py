import copy
import resource
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef

import shardwright as sw
from shardwright.parallel.comm.mesh import offline_mesh
from shardwright.parallel.layers import heap
from shardwright.parallel.layers.remaking import keep_less
from shardwright.parallel.layers.state import RunState
from tests import zoo
from tests.parity import assert_close, gradients

STATE = RunState(offline_mesh(sw.Layout()))


def _inputs():
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in ((2, 3, 8), (2, 3, 8), (5, 4))]


@pytest.mark.parametrize("activation", [F.silu, F.gelu, lambda x: F.gelu(x, approximate="tanh")])
@pytest.mark.parity
def test_an_activation_and_a_product_are_freed_and_the_gradients_keep_their_bits(activation):
    storages = []

    def layer(gate, up, weight):
        product = (activated := activation(gate)) * up
        storages[:] = [StorageWeakRef(each.untyped_storage()) for each in (activated, product)]
        return F.linear(product.view(-1, 4)[1:], weight).sum()

    inputs = _inputs()
    expected = torch.autograd.grad(layer(*inputs), inputs)
    loss = keep_less(STATE, layer, *inputs)
    assert [each.expired() for each in storages] == [True, True]
    assert all(map(torch.equal, torch.autograd.grad(loss, inputs), expected))


def _changed_unseen(gate, up, weight):
    product = gate * up
    with torch.no_grad():
        product.clamp_(-0.5, 0.5)
    return F.linear(product.view(-1, 4), weight).sum()


def _with_a_frozen_factor(gate, up, weight):
    return F.linear((gate * up.detach()).view(-1, 4), weight).sum() + up.sum()


def _transposed(gate, up, weight):
    return (F.silu(gate.mT) * up.mT).square().sum() + weight.sum()


@pytest.mark.parametrize("layer", [_changed_unseen, _with_a_frozen_factor, _transposed])
@pytest.mark.parity
def test_what_could_not_be_made_again_is_kept(layer):
    inputs = _inputs()
    expected = torch.autograd.grad(layer(*inputs), inputs)
    assert all(map(torch.equal, torch.autograd.grad(keep_less(STATE, layer, *inputs), inputs), expected))


def test_a_kept_tensor_that_is_overwritten_is_still_an_error():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        keep_less(STATE, lambda x: x.exp().add_(1), _inputs()[0]).sum().backward()


def test_a_graph_that_is_dropped_frees_what_it_kept():
    result = weakref.ref(keep_less(STATE, lambda x: F.silu(x.exp()).exp(), _inputs()[0]))
    assert result() is None


class Rounding(torch.nn.Linear):
    def forward(self, x):
        x.data = x.data.round()
        return super().forward(x)


@pytest.mark.parity
def test_a_users_layer_may_write_to_its_inputs_data():
    stock = zoo.build("LlamaForCausalLM")
    stock.model.layers[1].mlp.down_proj.__class__ = Rounding
    parallel = sw.parallelize(copy.deepcopy(stock), options=sw.Options(self_check=False))
    batch = zoo.batch_for("LlamaForCausalLM")
    stock(**batch).loss.backward()
    parallel.forward_backward(batch)
    assert_close(gradients(parallel.module), gradients(stock), "the gradients")


@pytest.mark.skipif(not heap.can_trim(), reason="needs glibc")
def test_the_holes_between_kept_tensors_go_back_to_the_system():
    pairs = [(bytearray(b"x") * 2**16, bytearray(b"x") * 2**16) for _ in range(500)]
    kept = [first for first, _ in pairs]
    del pairs
    before = heap._resident()
    heap.Heap().watch(torch.exp, _inputs()[0])
    assert before - heap._resident() > len(kept) * 2**16 / 2 / resource.getpagesize()
