"""A stand-in for CUDA graphs, on a CPU."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu.pretend import READS
from shardwright.speech.whisper.model.graphs import Graph


class Recorder(TorchDispatchMode):
    """Notes each operator with its tensors, and what those that it changed held before."""

    def __init__(self):
        super().__init__()
        self.calls, self.before = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator._schema.is_mutable:
            self.before += [(x, x.clone()) for x in tree_leaves(kwargs.get("out", args[0]))]
        self.calls.append((operator, args, kwargs, operator(*args, **kwargs)))
        return self.calls[-1][3]


class NoHost(TorchFunctionMode):
    """Refuses what would wait for a device, or copy from the host."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        masked = name == "__getitem__" and any(getattr(x, "dtype", None) == torch.bool for x in tree_leaves(args[1]))
        assert name not in (*READS, "tensor"), f"a graph cannot hold {name}"
        assert not masked, f"a graph cannot hold {name}"
        return function(*args, **kwargs or {})


class RecordedGraphs:
    """Behaves as `CudaGraphs` does: recording changes nothing, and a replay runs no Python and moves no tensor."""

    def __init__(self, device):
        self.count = 0

    def capture(self, function, warm_up):
        self.count += 1
        if warm_up:
            function()
        with NoHost(), Recorder() as recorder:
            result = function()
        for tensor, value in reversed(recorder.before):
            tensor.copy_(value)

        def replay():
            for operator, args, kwargs, outputs in recorder.calls:
                for old, new in zip(tree_leaves(outputs), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
            return result

        return Graph(replay, result)
