"""The CUDA path: on a GPU where there is one, and otherwise as far as fake tensors and a recorder take it."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardwright.engine.runtime import RuntimeOptions, placement, workspace
from shardwright.engine.runtime.export import write_export
from shardwright.engine.runtime.graphs import bucket_size
from shardwright.engine.runtime.runtime import Runtime
from shardwright.engine.runtime.shape import parts
from shardwright.kernels.inference import Kernels
from tests.engine.runtime.models import PROMPTS, random_features, rounded_model, runtime_of, search_error


class Recorder(TorchDispatchMode):
    """Notes each operator with its tensors, and what those that it changed held before."""

    def __init__(self):
        super().__init__()
        self.calls, self.before = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a graph cannot wait for the host"
        kwargs = kwargs or {}
        if operator._schema.is_mutable:
            self.before += [(x, x.clone()) for x in tree_leaves(kwargs.get("out", args[0]))]
        self.calls.append((operator, args, kwargs, operator(*args, **kwargs)))
        return self.calls[-1][3]


class RecordedGraphs:
    """Behaves as `CudaGraphs` does: recording changes nothing, and a replay runs no Python and moves no tensor."""

    def __init__(self, device):
        self.count = 0

    def capture(self, function, warm_up):
        self.count += 1
        if warm_up:
            function()
        with Recorder() as recorder:
            result = function()
        for tensor, value in reversed(recorder.before):
            tensor.copy_(value)

        def replay():
            for operator, args, kwargs, outputs in recorder.calls:
                for old, new in zip(tree_leaves(outputs), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
            return result

        return replay


class CudaIndexing(TorchFunctionMode):
    """A CPU build of torch cannot index even a fake CUDA tensor, so each is relabelled for the length of that call."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ not in ("__getitem__", "__setitem__", "copy_", "contiguous"):
            return function(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        (device,) = {tensor.device for tensor in tensors}
        for tensor in tensors:
            tensor.fake_device = torch.device("cpu")
        result = function(*args, **(kwargs or {}))
        for tensor in tensors if result is None else [*tensors, result]:
            tensor.fake_device = device
        return result


def search(runtime, model, windows, beams):
    """Tokens chosen through `advance`, with beams that swap places at every step."""
    decoding = runtime.start(runtime.encode(random_features(model, 3)[:windows]))
    decoding.prefill(PROMPTS[:windows], beams)
    rows = torch.arange(windows * beams, device=runtime.device)
    chosen, step = rows.new_zeros(6, len(rows)), rows.new_zeros(1)

    def choose(logits):
        tokens = (logits.argmax(1) + rows + step) % 200
        chosen.index_copy_(0, step, tokens[None])
        step.add_(1)
        return tokens, rows // beams * beams + (rows + 1) % beams

    decoding.advance(choose, 2)
    decoding.advance(choose, 4)
    return chosen.tolist()


SEARCHES = [(3, 1), (1, 1), (3, 2), (2, 3), (3, 1), (3, 2)]


def test_buckets_waste_less_than_eight_windows():
    assert [bucket_size(windows) for windows in (1, 2, 3, 5, 8, 9, 32, 33)] == [1, 2, 4, 8, 8, 16, 32, 40]


def test_recorded_steps_and_choices_in_padded_buckets_give_the_eager_tokens(model, monkeypatch):
    plain = runtime_of(model)
    monkeypatch.setattr(placement, "EagerKernels", Kernels)
    monkeypatch.setattr(workspace, "CudaGraphs", RecordedGraphs)
    recorded = runtime_of(model)
    recorded._graphed = True
    for windows, beams in SEARCHES:
        assert search(recorded, model, windows, beams) == search(plain, model, windows, beams)
    graphs = recorded._idle[0].graphs
    before = graphs.count
    search(recorded, model, 3, 2)
    assert graphs.count == before + 1, "a bucket's step is recorded once, and a chooser once a search"
    assert search_error(recorded, model, 2) < 1e-5


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("beams", [1, 3])
def test_a_step_on_fake_cuda_tensors_has_static_shapes_and_no_host_sync(model, quantize, beams):
    source, cuda = runtime_of(model, dtype="fp16", quantize=quantize), torch.device("cuda", 0)
    sides = {"encoder": source.encoder, "decoder": source.decoder}

    def read(part):
        side, name = part.name.split(".", 1)
        held = sides[side].weights[name]
        return sides[side].kernels.restore(held) if part.is_matrix else held

    held = {part: read(part) for part in parts(source.shape)}
    options = replace(source.options, device=cuda, encoder_device=torch.device("cuda", 1), cuda_graphs=False)
    # With no shape environment, reading a value or making a shape depend on one raises an error.
    with FakeTensorMode(), CudaIndexing(), torch.inference_mode():

        def fake(tensor):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=cuda)

        runtime = Runtime(source.shape, lambda part: held[part].map(fake), options)
        encoded = runtime.encode(fake(random_features(model)))
        assert (runtime.encoder.weights["conv1"].data.device, encoded.device) == (options.encoder_device, cuda)
        decoding = runtime.start(encoded)
        decoding.reset(beams)
        rows, traces = torch.zeros(3 * beams, dtype=torch.int64, device=cuda), []
        for _ in range(3):
            with Recorder() as recorder:
                decoding.advance(lambda logits: (logits.argmax(1), rows))
            tensors = [x for call in recorder.calls for x in tree_leaves(call) if isinstance(x, torch.Tensor)]
            copies = [call for call in recorder.calls if call[2].get("device", cuda) != cuda]
            assert len(tensors) > 100 and not copies
            traces.append([tensor.shape for tensor in tensors])
    assert traces[1] == traces[2]


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize(("dtype", "limit"), [("fp32", 1e-4), ("fp16", 3e-3), ("bf16", 3e-2)])
def test_the_gpu_gives_the_stock_logits(model, dtype, limit, cuda_graphs):
    runtime = runtime_of(model, device="cuda", dtype=dtype, cuda_graphs=cuda_graphs)
    assert max(search_error(runtime, model, beams) for beams in (1, 3)) < limit


@pytest.mark.gpu
def test_graphs_give_the_eager_tokens_and_a_step_never_waits(model):
    graphed, plain = (runtime_of(model, device="cuda", cuda_graphs=on) for on in (True, False))
    for windows, beams in SEARCHES:
        assert search(graphed, model, windows, beams) == search(plain, model, windows, beams)
    decoding = graphed.start(graphed.encode(random_features(model)))
    decoding.prefill(PROMPTS)
    torch.cuda.set_sync_debug_mode("error")
    try:
        decoding.advance(lambda logits: (logits.argmax(1), None), 5)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize(("device", "encoder_device"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_the_encoders_output_lands_on_the_decoders_device(model, device, encoder_device):
    runtime = runtime_of(model, device=device, encoder_device=encoder_device)
    assert runtime.encode(random_features(model)).device.type == device
    assert search_error(runtime, model, 2) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_gpu_export_loads_on_the_gpu_and_on_the_cpu(model, quantize, tmp_path):
    source = runtime_of(model, device="cuda", dtype="fp16", quantize=quantize)
    write_export(source, tmp_path, batch_size=2)
    for device in ("cuda", "cpu"):
        runtime = Runtime.load(tmp_path, RuntimeOptions(device=device))
        assert search_error(runtime, rounded_model(model, source), 2) < 3e-2
