"""The CUDA path: on a GPU where there is one, and otherwise as far as fake tensors and a recorder take it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu.pretend import pretend_gpu
from shardwright.speech import devices
from shardwright.speech.kernels.reference import Kernels
from shardwright.speech.whisper.model import RuntimeOptions
from shardwright.speech.whisper.model.export import write_export
from shardwright.speech.whisper.model.graphs import bucket_size
from shardwright.speech.whisper.model.loading import Source
from shardwright.speech.whisper.model.runtime import Runtime
from shardwright.speech.whisper.model.shape import parts
from tests.speech.whisper.model.models import (
    PROMPTS,
    merged_logits,
    merging_runtime,
    padded_features,
    random_features,
    rounded_model,
    runtime_of,
    search_error,
    started,
    turnover_error,
)
from tests.speech.whisper.model.recording import RecordedGraphs, Recorder
from tests.speech.whisper.requests import decode, finish, mixture, same_results
from tests.speech.whisper.toy import outline, toy_audio, toy_engine, toy_model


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


def choose(slots, count=1):
    """Steps whose tokens and parents are chosen on the device."""
    for _ in range(count):
        tokens = slots.step().argmax(2)
        slots.tokens[slots.stepped] = tokens
        slots.reorder(slots.stepped, tokens % slots.beams)


def mixed_results(engine):
    """Searches of all kinds, on windows of four lengths, that join and leave in turn."""
    return finish(engine, *mixture(engine, padded_features(toy_model(), (40, 300, 120, 7))))


def heard(stream):
    updates = [*(stream.feed(part) for part in toy_audio(4).reshape(4, -1)), stream.finish()]
    return [word.word for update in updates for word in update.words]


@pytest.fixture
def record(monkeypatch):
    """Makes a CPU runtime take a GPU's path: the reference kernels, padded buckets and graphs."""
    monkeypatch.setattr(devices, "EagerKernels", Kernels)
    monkeypatch.setattr("shardwright.speech.whisper.model.slots.CudaGraphs", RecordedGraphs)

    def graphed(runtime):
        assert type(runtime.decoder.kernels) is Kernels
        runtime.graphed = True
        return runtime

    return graphed


def test_buckets_waste_less_than_eight_windows():
    assert [bucket_size(windows) for windows in (1, 2, 3, 5, 8, 9, 32, 33)] == [1, 2, 4, 8, 8, 16, 32, 40]


@pytest.mark.parametrize("merge_padding", [False, True])
@pytest.mark.usefixtures("eights")
def test_recorded_steps_and_choices_in_padded_buckets_give_the_eager_tokens(record, merge_padding):
    plain, recorded = (toy_engine(compile=False, merge_padding=merge_padding) for _ in range(2))
    record(recorded.model.runtime)
    assert same_results(mixed_results(recorded), mixed_results(plain))


def test_the_idle_slots_of_a_bucket_choose_real_tokens_when_every_logit_is_negative(record):
    model = toy_model()
    model.proj_out.weight[:, 0] -= 100  # The weight of its constant unit.
    plain, recorded = (toy_engine(model, compile=False) for _ in range(2))
    record(recorded.model.runtime)
    assert same_results(*(decode(engine, random_features(model)) for engine in (recorded, plain)))


def test_a_buckets_step_and_its_two_choosers_are_recorded_once(record):
    engine, features = toy_engine(compile=False), random_features(toy_model())
    record(engine.model.runtime)
    expected = decode(engine, features, beam_size=2)
    decode(engine, features, beam_size=2)  # The buffers no longer grow.
    (batch,) = engine.model.batches.values()
    assert same_results(decode(engine, features, beam_size=2), expected)
    assert batch._slots.graphs.count == 3 * len([1, 2, 4])


@pytest.mark.usefixtures("eights")
def test_nothing_is_captured_after_the_scheduler_is_prepared(record, monkeypatch):
    plain, engine = (toy_engine(compile=False, merge_padding=True, batch_size=4) for _ in range(2))
    record(engine.model.runtime)
    engine.reserve(engine.model.context({"beam_size": 3, "best_of": 3}))
    monkeypatch.setattr(RecordedGraphs, "capture", lambda *_, **__: pytest.fail("A graph was captured."))
    assert same_results(mixed_results(engine), mixed_results(plain))


def test_live_audio_captures_nothing_once_its_stream_is_open(record, monkeypatch):
    plain, engine = (toy_engine(compile=False) for _ in range(2))
    record(engine.model.runtime)
    streams = [each.stream(language="en", vad_filter=False) for each in (plain, engine, engine, engine)]
    monkeypatch.setattr(RecordedGraphs, "capture", lambda *_, **__: pytest.fail("A graph was captured."))
    with ThreadPoolExecutor(4) as pool:
        expected, *found = pool.map(heard, streams)
    assert expected
    assert found == [expected] * 3


def test_searches_go_on_without_graphs_when_a_capture_fails(record, monkeypatch):
    plain, engine = (toy_engine(compile=False) for _ in range(2))
    record(engine.model.runtime)
    capture = RecordedGraphs.capture
    monkeypatch.setattr(RecordedGraphs, "capture", lambda g, *a, **k: capture(g, *a, **k) if g.count < 4 else None)
    assert same_results(mixed_results(engine), mixed_results(plain))


@pytest.mark.parametrize("mode", ["sequential", "chunked"])
def test_a_pretend_gpu_gives_the_cpus_transcript_and_plans_few_shapes(mode):
    """It refuses to mix its tensors with the host's."""
    options = {"mode": mode, "beam_size": 2, "word_timestamps": True, "temperature": 0.0}
    expected = toy_engine(compile=False).transcribe(toy_audio(7), **options)
    with pretend_gpu() as gpu:
        found = toy_engine(device="cuda", cuda_graphs=False).transcribe(toy_audio(7), **options)
    assert outline(found) == outline(expected)
    assert found.segments
    assert 1 <= len(gpu.planned) <= 4 < len(gpu.attention)
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("beams", [1, 2])
def test_recorded_steps_give_the_stock_logits_and_with_merged_padding_the_recipes(model, record, beams):
    assert turnover_error(record(runtime_of(model, compile=False)), model, beams) < 1e-5
    merging = record(merging_runtime(model, compile=False))
    assert turnover_error(merging, model, beams, padded_features(model), merged_logits) < 1e-5


@pytest.mark.parametrize(("quantize", "merging"), [(None, False), (None, True), ("int8", True), ("int4", False)])
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.usefixtures("eights")
def test_a_step_on_fake_cuda_tensors_has_static_shapes_and_no_host_sync(model, quantize, merging, beams, monkeypatch):
    source, cuda = runtime_of(model, dtype="fp16", quantize=quantize, merge_padding=merging), torch.device("cuda", 0)
    # The one value that the host reads, once for each window.
    monkeypatch.setattr("shardwright.speech.whisper.model.runtime.sound_positions", lambda features: [9, 9, 75])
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

        runtime = Runtime(Source(source.shape, lambda part: held[part].map(fake), options))
        encoded = runtime.encode(fake(random_features(model)))
        assert runtime.encoder.weights["conv1"].data.device == options.encoder_device
        assert {window.states.device for window in encoded} == {cuda}
        assert [len(window.states) for window in encoded] == ([35, 35, 75] if merging else [75] * 3)
        slots, traces = runtime.slots(beams), []
        slots.add(encoded)
        for _ in range(3):
            with Recorder() as recorder:
                choose(slots)
            tensors = [x for call in recorder.calls for x in tree_leaves(call) if isinstance(x, torch.Tensor)]
            copies = [call for call in recorder.calls if call[2].get("device", cuda) != cuda]
            assert len(tensors) > 100
            assert not copies
            traces.append([tensor.shape for tensor in tensors])
    assert traces[1] == traces[2]


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize(("dtype", "limit"), [("fp32", 1e-4), ("fp16", 3e-3), ("bf16", 3e-2)])
def test_the_gpu_gives_the_stock_logits(model, dtype, limit, cuda_graphs):
    runtime = runtime_of(model, device="cuda", dtype=dtype, cuda_graphs=cuda_graphs)
    assert max(search_error(runtime, model, beams) for beams in (1, 3)) < limit


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_the_gpu_gives_the_recipes_logits_with_merged_padding(model, cuda_graphs):
    runtime = merging_runtime(model, device="cuda", cuda_graphs=cuda_graphs)
    assert turnover_error(runtime, model, 2, padded_features(model), merged_logits) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("merge_padding", [False, True])
@pytest.mark.usefixtures("eights")
def test_graphs_give_the_eager_tokens(merge_padding):
    graphed, plain = (toy_engine(device="cuda", cuda_graphs=on, merge_padding=merge_padding) for on in (True, False))
    assert same_results(mixed_results(graphed), mixed_results(plain))


@pytest.mark.gpu
def test_live_audio_on_a_gpu_gives_the_cpus_words():
    expected, found = (heard(toy_engine(device=d).stream(language="en", vad_filter=False)) for d in ("cpu", "cuda"))
    assert expected
    assert found == expected


@pytest.mark.gpu
@torch.inference_mode()
def test_a_step_never_waits(model):
    slots, used = started(merging_runtime(model, device="cuda"), padded_features(model), beams=2)
    slots.prefill(used, PROMPTS)
    choose(slots)
    torch.cuda.set_sync_debug_mode("error")
    try:
        choose(slots, 5)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize(("device", "encoder_device"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_the_encoders_output_lands_on_the_decoders_device(model, device, encoder_device):
    runtime = runtime_of(model, device=device, encoder_device=encoder_device)
    assert runtime.encode(random_features(model))[0].states.device.type == device
    assert search_error(runtime, model, 2) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_gpu_export_loads_on_the_gpu_and_on_the_cpu(model, quantize, tmp_path):
    source = runtime_of(model, device="cuda", dtype="fp16", quantize=quantize)
    write_export(source, tmp_path, batch_size=2)
    for device in ("cuda", "cpu"):
        runtime = Runtime.load(tmp_path, RuntimeOptions(device=device))
        assert search_error(runtime, rounded_model(model, source), 2) < 3e-2
