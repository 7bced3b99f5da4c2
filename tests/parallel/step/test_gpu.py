"""Training on CUDA: precisions on one GPU, and layouts on as many as there are."""

import copy

import pytest
import torch

import shardwright as sw
from shardwright.common.processes import join_processes
from shardwright.parallel.comm.launch import launch
from shardwright.parallel.layout import world_size
from tests import parity, zoo
from tests.ranks import run_ranks

pytestmark = pytest.mark.gpu


def moved(batch, device):
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}


def _check_parity(name, layout, options=None):
    device = join_processes(torch.device("cuda"))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # Convolutions would round to 10 bits.
        parity.check_rank(name, layout, options, prepare=lambda m: m.to(device), inputs=lambda b: moved(b, device))


@pytest.mark.parametrize("options", [sw.Options(), sw.Options(recompute=1.0)], ids=parity.label)
@pytest.mark.parametrize("name", zoo.LEADERS)
@pytest.mark.parity
def test_fp32_gives_the_stock_gradients(name, options):
    _check_parity(name, sw.Layout(microbatches=2), options)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", [zoo.WHISPER, "LlamaForCausalLM"])
@pytest.mark.parity
def test_mixed_precision_follows_fp32(name, precision, compile):
    device = join_processes(torch.device("cuda"))
    stock = zoo.build(name).to(device)
    batch = moved(zoo.batch_for(name), device)
    parallel = sw.parallelize(copy.deepcopy(stock), options=sw.Options(precision=precision, compile=compile))
    expected = parity.oracle_loss(stock, batch)
    expected.backward()
    for _ in range(20):  # Until the loss scale has come down.
        loss = parallel.forward_backward(batch)
        if not parallel.skipped:
            break
    assert loss.item() == pytest.approx(expected.item(), rel=2e-2)
    ours = parity.whole_gradients(parallel)
    theirs = parity.gradients(stock)
    names = [name for name, gradient in theirs.items() if gradient is not None]
    flat = [torch.cat([each[name].flatten().cpu() for name in names]) for each in (ours, theirs)]
    assert (flat[0] - flat[1]).norm() < 0.1 * flat[1].norm()


@pytest.mark.parametrize("layout", [sw.Layout(tp=2), sw.Layout(dp=2, zero=0)], ids=parity.label)
@pytest.mark.parity
def test_layouts_with_ranks_that_share_one_gpu(layout):
    """NCCL refuses two ranks on one GPU, and gloo sends no CUDA tensor from rank to rank, so no pipeline is here."""
    run_ranks(2, _check_parity, zoo.WHISPER, layout)


@pytest.mark.parametrize(
    "layout",
    [
        sw.Layout(tp=2),
        sw.Layout(tp=2, sequence_parallel=True),
        *(sw.Layout(pp=2, schedule=schedule) for schedule in ("gpipe", "1f1b", "interleaved", "zbv")),
        *(sw.Layout(dp=2, zero=zero) for zero in (0, 3)),
        sw.Layout(tp=2, pp=2),
        sw.Layout(tp=2, pp=2, dp=2),
    ],
    ids=parity.label,
)
@pytest.mark.parity
def test_layouts_on_nccl(layout):
    if torch.cuda.device_count() < world_size(layout):
        pytest.skip(f"needs {world_size(layout)} GPUs")
    launch(_check_parity, (zoo.WHISPER, layout), world_size(layout))
