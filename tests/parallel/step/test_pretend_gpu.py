"""Training's CUDA path, on CPU tensors that pose as a GPU's and refuse to be mixed with the host's."""

import copy

import pytest
import torch

import shardwright as sw
from benchmarks.gpu.pretend import GPU, pretend_gpu
from shardwright.common import cuda
from tests import parity, zoo

LLAMA = "LlamaForCausalLM"


@pytest.fixture(autouse=True)
def nothing_said_yet():
    cuda.advise_on_precision.cache_clear()
    cuda.warn_of_slow_bf16.cache_clear()


@pytest.mark.parametrize("microbatches", [1, 3])
@pytest.mark.parametrize("name", zoo.LEADERS)
@pytest.mark.parity
def test_a_clipped_step_gives_the_stock_gradients_and_waits_once(name, microbatches):
    stock = zoo.build(name)
    batch = zoo.batch_for(name)
    model = copy.deepcopy(stock)
    (expected := parity.oracle_loss(stock, batch)).backward()
    assert torch.nn.utils.clip_grad_norm_(stock.parameters(), parity.CLIP) > parity.CLIP
    with pretend_gpu() as gpu:
        parallel = sw.parallelize(model.to(GPU), sw.Layout(microbatches=microbatches))
        gpu.waits.clear()
        loss = parallel.forward_backward(batch)
        parallel.clip_grad_norm_(parity.CLIP)
        assert (parallel.device, loss.device, gpu.own_waits().total()) == (GPU, GPU, 1)
    parity.assert_close({"loss": loss}, {"loss": expected.detach()}, name)
    parity.assert_close(parity.whole_gradients(parallel), parity.gradients(stock), name)


@pytest.mark.parity
def test_a_saved_model_is_read_onto_the_gpu(tmp_path):
    stock = zoo.build(LLAMA)
    stock.save_pretrained(tmp_path)
    batch = zoo.batch_for(LLAMA)
    (expected := parity.oracle_loss(stock, batch)).backward()
    with pretend_gpu():
        parallel = sw.ParallelModel.from_pretrained(tmp_path).train()
        assert {parameter.device for parameter in parallel.module.parameters()} == {GPU}
        loss = parallel.forward_backward(batch)
    parity.assert_close({"loss": loss}, {"loss": expected.detach()}, LLAMA)
    parity.assert_close(parity.whole_gradients(parallel), parity.gradients(stock), LLAMA)


def test_the_pretend_gpu_takes_the_hosts_values_in_a_slice_but_not_at_indices():
    with pretend_gpu() as gpu:
        held = torch.zeros(4, device=GPU)
        held[1:3] = torch.ones(2)
        assert gpu.waits.total() == 1
        with pytest.raises(RuntimeError, match="same device"):
            held[torch.tensor([1, 2])] = torch.ones(2)


def test_ragged_batches_leave_cudnn_few_shapes_to_plan():
    model = zoo.build(zoo.WHISPER)
    with pretend_gpu() as gpu:
        parallel = sw.parallelize(model.to(GPU))
        for length in range(4, 10):
            parallel.forward_backward(zoo.batch_for(zoo.WHISPER, length=length))
    assert (len(gpu.planned), len(gpu.attention)) == (3, 13)
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("has_bf16", "precision", "said"),
    [
        (True, "fp32", ["precision='bf16' should be much faster"]),
        (False, "fp32", ["precision='fp16' should be much faster"]),
        (False, "bf16", ["no bf16 instructions"]),
        (True, "bf16", []),
    ],
)
def test_advice_on_precision_suits_the_card_and_comes_once(has_bf16, precision, said, caplog):
    model = zoo.build(LLAMA)
    with pretend_gpu(has_bf16):
        parallel = sw.parallelize(model.to(GPU), options=sw.Options(precision=precision))
        for _ in range(2):
            parallel.forward_backward(zoo.batch_for(LLAMA))
    messages = [record.getMessage() for record in caplog.records if record.name == cuda.__name__]
    assert all(part in message for part, message in zip(said, messages, strict=True))
