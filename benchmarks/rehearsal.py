"""One rank of each large layout takes a step, on a fake process group and fake tensors: python -m benchmarks.rehearsal

Nothing is computed or sent. It shows that shapes, groups and schedule fit together at a size that we cannot run.
"""

from __future__ import annotations

import argparse
import time
from collections import Counter
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed import fake_pg  # noqa: F401  It registers the backend.
from torch.utils._python_dispatch import TorchDispatchMode

import shardwright as sw
from benchmarks.choosing import LARGE, large_config
from shardwright.common.processes import Group
from shardwright.parallel.api.planning import plan_and_rewrite
from shardwright.parallel.checkpoint.shards import local
from shardwright.parallel.rewrite.skeleton import build_skeleton
from shardwright.parallel.trees import tensors_in

aten = torch.ops.aten
LENGTH = 8192
_SMALL = 256


class FakeFloats(TorchDispatchMode):
    """Ids, labels and counts keep their values, which the step reads. Weights and their products are fake."""

    def __init__(self) -> None:
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.collectives = Counter[str]()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tensors = kwargs or {}, tensors_in((args, kwargs))
        if DTensor in types:
            return NotImplemented
        if function.namespace == "c10d":
            self.collectives[function.overloadpacket.__name__] += 1
        if function is torch.ops.c10d.recv_.default and not tensors[0].is_floating_point():
            tensors[0].fill_(1)  # The other stages' vote that their shapes are known.
        fakes = [tensor for tensor in tensors if isinstance(tensor, FakeTensor)]
        if fakes and function is aten._local_scalar_dense.default:
            return True if args[0].dtype == torch.bool else 1
        allocates = function.overloadpacket in (aten.empty, aten.zeros) and torch.Size(args[0]).numel() > _SMALL
        if not fakes and not (allocates and (kwargs.get("dtype") or torch.float32).is_floating_point):
            return function(*args, **kwargs)
        with self.fake:
            return function(*args, **kwargs)


def rehearse(config: Any, layout: sw.Layout, options: sw.Options, processes: int, rows: int, length: int) -> str:
    """The last rank's step, as if all the others had a batch like its own."""
    dist.init_process_group("fake", store=dist.HashStore(), rank=processes - 1, world_size=processes)
    alike = {"all_gather_object": lambda group, value: [value] * group.size, "broadcast_object": lambda _, v, *__: v}
    try:
        model = build_skeleton(config)
        ids = torch.randint(config.vocab_size, (rows // layout.dp, length))
        with mock.patch.multiple(Group, **alike):
            rewritten = plan_and_rewrite(model, None, layout, options, alone=False)
        model.model.rotary_emb.to_empty(device="cpu")
        with mock.patch.multiple(Group, **alike), FakeFloats() as mode:
            parallel = sw.ParallelModel(model, rewritten, allocate=True).train()
            parallel.forward_backward({"input_ids": ids, "labels": ids})
        parameters = parallel.parameter_groups()[0]["params"]
        assert all(local(each.grad).shape == local(each).shape for each in parameters)
        held = sum(local(each).numel() for each in parameters)
        assert held == sw.plan(config, layout, options).ranks[-1].parameters
        return f"{held:,} parameters have gradients, after {mode.collectives.total():,} collectives"
    finally:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(LARGE)}; default: all")
    for name in parser.parse_args().models or LARGE:
        config = large_config(name)
        processes, rows = LARGE[name][4:]
        start = time.perf_counter()
        given = {"processes": processes, "batch_size": rows, "sequence_length": LENGTH, "device": "cuda"}
        layout, options = sw.choose_layout(config, memory="80GiB", options=sw.Options(precision="bf16"), **given)
        result = rehearse(config, layout, options, processes, rows, LENGTH)
        print(f"{name}, the last of {processes} ranks: {result} ({time.perf_counter() - start:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
