import os
import time

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from shardwright.parallel.comm import failures
from shardwright.parallel.comm.mesh import connect
from shardwright.parallel.layout import world_size
from tests import zoo
from tests.marks import slow
from tests.parity import label, share_of, spy
from tests.ranks import _context, run_ranks

LLAMA = "LlamaForCausalLM"


def _fail_while_the_peer_waits_on_its_host():
    """The mesh says that it is on a GPU. NCCL's abort is left out, as it does nothing to gloo."""
    mesh = connect(sw.Layout(dp=2), torch.device("cpu"))
    mesh.device = torch.device("cuda", 0)
    failures.PATIENCE = 0.5
    aborts = []
    dist.distributed_c10d._abort_process_group = lambda: aborts.append(mesh.rank)
    dist.barrier = lambda: None  # The groups are broken at the end.
    with pytest.raises((ZeroDivisionError, sw.ShardwrightError), match="the ferry sank"), failures.shared(mesh):
        _fail() if mesh.rank else mesh.world.all_gather_object("a batch")
    assert aborts


def test_an_error_beside_a_gpu_ends_the_waits_of_the_hosts_too():
    run_ranks(2, _fail_while_the_peer_waits_on_its_host, timeout=60)


def _fail(*_):
    raise ZeroDivisionError("the ferry sank")


def _rank(rank, store, layout, where, results):
    """With a timeout that no test waits for."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=world_size(layout), rank=rank)
    failures.PATIENCE = 2.0
    parallel = sw.parallelize(zoo.build(LLAMA), layout)
    batch = share_of(zoo.batch_for(LLAMA), parallel)
    with pytest.raises(sw.DataError):  # A refusal that all ranks make leaves the groups usable.
        parallel.forward_backward({"input_ids": batch["input_ids"]})
    parallel.forward_backward(batch)
    if rank == dist.get_world_size() - 1:
        layers = parallel.module.model.layers
        held = [layer for layer in layers if any(p.numel() and not p.is_meta for p in layer.parameters())]
        module = held[-1].post_attention_layernorm
        (module.register_full_backward_hook if where == "backward" else module.register_forward_hook)(spy(_fail))
    try:
        if where == "generate":
            parallel.generate(batch["input_ids"], max_new_tokens=2)
        else:
            parallel.forward_backward(batch)
    except Exception as error:
        results.put((rank, isinstance(error, sw.ShardwrightError), f"{error} {error.__cause__}"))
    time.sleep(120)  # It has caught the error, and lives on.


@pytest.mark.parametrize(
    ("layout", "where"),
    [
        slow(sw.Layout(tp=2, pp=2), "forward"),
        (sw.Layout(dp=2), "backward"),
        slow(sw.Layout(tp=2), "generate"),
        slow(sw.Layout(pp=2, cp=2, schedule="zbv"), "backward"),
    ],
    ids=label,
)
def test_an_error_on_one_rank_ends_the_others_with_it(layout, where, tmp_path):
    results = _context.Queue()
    ranks = range(world_size(layout))
    processes = [_context.Process(target=_rank, args=(r, tmp_path / "store", layout, where, results)) for r in ranks]
    try:
        for process in processes:
            process.start()
        *others, (_, _, own) = sorted(results.get(timeout=100) for _ in ranks)
    finally:
        for process in processes:
            process.kill()
    assert "the ferry sank" in own
    assert "Rank" not in own
    for _, ours, message in others:
        assert ours
        assert f"Rank {ranks[-1]} failed" in message
        assert "ZeroDivisionError: the ferry sank" in message
