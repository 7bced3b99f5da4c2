"""Every CPU backend, at every instruction set that runs here, against the references in fp32."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from shardwright.speech.kernels import eager
from shardwright.speech.kernels.native.backend import NativeKernels
from shardwright.speech.kernels.packing import Packing
from shardwright.speech.kernels.reference import Kernels, MergedKeys, split_heads
from shardwright.speech.kernels.weight import Weight, quantize_int4, quantize_int8
from tests.speech.kernels.native.levels import LEVELS, native_kernels

REFERENCE = Kernels(torch.float32)
LIMITS = {torch.float32: 3e-6, torch.bfloat16: 1.2e-2}
PACKINGS = {
    "float": Weight,
    "int8": quantize_int8,
    "int4 by 16": lambda matrix: quantize_int4(matrix, 16),
    "int4 by 32": lambda matrix: quantize_int4(matrix, 32),
}


@pytest.fixture(params=LIMITS, ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=["eager", "eager without VNNI", *LEVELS])
def kernels(request, dtype, monkeypatch):
    torch.manual_seed(0)
    if request.param == "eager without VNNI":
        monkeypatch.setattr(eager, "can_run", lambda level: False)
    if request.param.startswith("eager"):
        return eager.EagerKernels(dtype)
    return native_kernels(request.param, dtype)


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def error(ours, theirs):
    """The worst row's relative error, so that one wrong row at an edge cannot hide."""
    return float(((ours.float() - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max())


def make_weight(kernels, packing, outputs, inputs):
    weight = replace(PACKINGS[packing](torch.randn(outputs, inputs) / inputs**0.5), bias=torch.randn(outputs))
    return weight.to(kernels.dtype, kernels.activations)


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize(("rows", "per_token"), [(1, True), (11, True), (157, True), (100, False), (301, False)])
def test_linear_with_and_without_its_fused_parts(kernels, packing, rows, per_token):
    inputs = 96 if "int4" in packing else 83 if rows == 11 else 96
    weight = make_weight(kernels, packing, 203, inputs)
    prepared, exact = kernels.prepare(weight, per_token), weight.to(torch.float32)
    x, add = (torch.randn(1, rows, width).to(kernels.activations) for width in (inputs, 203))
    norm = Weight(torch.randn(inputs), torch.randn(inputs)).to(kernels.activations)
    limit = LIMITS[kernels.dtype] if packing == "float" else 1.2e-2
    assert error(kernels.linear(x, prepared), REFERENCE.linear(x.float(), exact)) < limit
    for activation in ("gelu", "silu", "relu"):
        fused = REFERENCE.linear(x.float(), exact, norm=norm.to(torch.float32), activation=activation, add=add.float())
        assert error(kernels.linear(x, prepared, norm=norm, activation=activation, add=add), fused) < limit
    assert error(kernels.norm(x, norm), REFERENCE.norm(x.float(), norm.to(torch.float32))) < LIMITS[kernels.dtype]


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("rows", [4, 7, 16, 17, 33, 230])
def test_int8_rows_together_give_what_each_gives_alone(kernels, rows, per_token):
    """Where there is AMX, it makes the first of these products, and the vector unit the second."""
    torch.manual_seed(0)
    prepared = kernels.prepare(make_weight(kernels, "int8", 203, 128), per_token)
    x = torch.randn(1, rows, 128).to(kernels.activations)
    alone = torch.cat([kernels.linear(x[:, row : row + 1].contiguous(), prepared).clone() for row in range(rows)], 1)
    if isinstance(kernels, NativeKernels):
        assert torch.equal(kernels.linear(x, prepared), alone)
    else:
        assert error(kernels.linear(x, prepared), alone.float()) < 1.2e-2


@pytest.mark.parametrize(("outputs", "inputs"), [(800, 768), (700, 1024)])
def test_eager_int8_products_at_the_width_of_larger_models(dtype, outputs, inputs):
    torch.manual_seed(0)
    kernels = eager.EagerKernels(dtype)
    weight, x = make_weight(kernels, "int8", outputs, inputs), torch.randn(1, 70, inputs).to(dtype)
    ours = kernels.linear(x, kernels.prepare(weight, per_token=False))
    assert ours.dtype == dtype
    assert error(ours, REFERENCE.linear(x.float(), weight.to(torch.float32))) < 1.2e-2


@pytest.mark.parametrize("inputs", [512, 96])
def test_a_backends_own_quantising_gives_the_product(kernels, inputs):
    weight = Weight(torch.randn(70, inputs) / inputs**0.5, torch.randn(70))
    norm = Weight(torch.randn(inputs), torch.randn(inputs))
    x = torch.randn(9, inputs).to(kernels.activations)
    prepared = kernels.quantize(weight, False, x.device)
    assert error(kernels.linear(x, prepared), REFERENCE.linear(x.float(), weight)) < 2e-2
    normed = kernels.linear(x, prepared, norm=norm.to(kernels.activations))
    assert error(normed, REFERENCE.linear(x.float(), weight, norm=norm)) < 2e-2


@pytest.mark.parametrize("level", LEVELS)
def test_rotation_keeps_the_small_activations_beside_a_large_one(level):
    torch.manual_seed(0)
    kernels = native_kernels(level, torch.float32)
    weight = Weight(torch.randn(64, 512).index_fill_(1, torch.tensor([7]), 0))
    x = torch.randn(9, 512).index_fill_(1, torch.tensor([7]), 60)
    prepared = [kernels.quantize(weight, False, x.device), kernels.prepare(quantize_int8(weight.data), False)]
    rotated, plain = (error(kernels.linear(x, each), REFERENCE.linear(x, weight)) for each in prepared)
    assert rotated < 0.75 * plain


@pytest.mark.parametrize("sign", [1, -1])
def test_int8_products_do_not_saturate_and_zero_rows_give_the_bias(kernels, sign):
    weight = Weight(torch.full((16, 512), 127 * sign, dtype=torch.int8), torch.ones(16), torch.ones(16))
    x = torch.tensor([[1.0], [-1.0], [0.0]]).repeat(1, 512)
    y = kernels.linear(x.to(kernels.activations), kernels.prepare(weight.to(kernels.dtype, kernels.activations), False))
    assert error(y, REFERENCE.linear(x, weight)) < 1e-2


@pytest.mark.parametrize("per_token", [False, True])
def test_no_pair_of_large_activations_saturates(kernels, per_token):
    x = torch.randint(-1, 2, (200, 16)) * (torch.rand(200, 16) < torch.rand(200, 1))
    weight = Weight(torch.tensor([[127], [-127]], dtype=torch.int8).repeat(8, 16), None, torch.full((16,), 1 / 127))
    y = kernels.linear(x.to(kernels.activations), kernels.prepare(weight, per_token))
    assert (
        (y.float() - x.sum(1, keepdim=True) * torch.tensor([1, -1]).repeat(8)).abs()
        <= x.abs().sum(1, keepdim=True) / 100 + 1e-3
    ).all()


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_prepared_weight_is_restored_exactly_and_serves_as_an_embedding(kernels, packing):
    weight = make_weight(kernels, packing, 203, 96)
    prepared = kernels.prepare(weight, per_token=True)
    torch.testing.assert_close(kernels.restore(prepared).tensors(), weight.tensors(), rtol=0, atol=0)
    tokens, starts, positions = torch.tensor([[0, 202, 64], [63, 7, 7]]), torch.tensor([2, 7]), torch.randn(9, 96)
    ours = kernels.embed(tokens, starts, prepared, positions.to(kernels.activations))
    assert error(ours, REFERENCE.embed(tokens, starts, weight, positions)) < LIMITS[kernels.dtype]


@pytest.mark.parametrize(("positions", "width"), [(201, 64), (75, 5), (64, 80)])
def test_attention_at_lengths_and_widths_that_fill_no_tile(kernels, positions, width):
    qkv = torch.randn(2, positions, 3 * 3 * width).to(kernels.activations)
    expected = REFERENCE.attention(qkv.float(), 3)
    for queries_at_once in (None, 50):
        assert error(kernels.attention(qkv, 3, queries_at_once), expected) < 2 * LIMITS[kernels.dtype]


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(("positions", "width"), [(1500, 64), (129, 64), (75, 5), (256, 80)])
def test_int8_attention_stays_near_the_reference_and_keeps_weak_positions(level, positions, width):
    torch.manual_seed(0)
    kernels, qkv = native_kernels(level, torch.float32, int8_attention=True), torch.randn(2, positions, 6 * width)
    qkv[..., 2 * width : 4 * width] += 20  # An offset in the keys must cost no precision.
    assert error(kernels.attention(qkv, 2), REFERENCE.attention(qkv, 2)) < 5e-2
    # One position weighs 1,000 times each of the others. Only those in its own span may round to zero.
    qkv = torch.zeros(1, positions, 3 * width)
    qkv[0, :, 0], qkv[0, 0, width], qkv[0, 128:, 2 * width] = width**0.5, 6.9, 1.0
    torch.testing.assert_close(kernels.attention(qkv, 1), REFERENCE.attention(qkv, 1), rtol=0.15, atol=1e-3)


def biased_attention_error(kernels, positions, width):
    """Of self-attention with log(size) on each key, from plain attention with each key repeated."""
    sizes = torch.tensor([1, 1, 8, 1, 3])[torch.randint(5, (positions,))]
    qkv = torch.randn(2, positions, 6 * width).to(kernels.activations)
    expected = REFERENCE.attention(qkv.float().repeat_interleave(sizes, 1), 2)[:, sizes.cumsum(0) - 1]
    return max(error(kernels.attention(qkv, 2, at_once, sizes.log()), expected) for at_once in (None, 50))


def merged_cross_attention_error(kernels, lengths, width, positions=260, beams=3):
    """The same for cross caches of mixed `lengths`, each filled over what a longer window left."""
    cache = kernels.new_cross_cache(len(lengths), 2, positions, width, torch.device("cpu"))
    kernels.fill_cross_cache(
        torch.full((len(lengths), positions, 4 * width), torch.nan).to(kernels.activations), cache, 2
    )
    q = torch.randn(len(lengths), beams, 2, 2 * width).to(kernels.activations)
    bias, expected = torch.full((len(lengths), positions), -torch.inf), []
    for window, length in enumerate(lengths):
        sizes = torch.tensor([1, 1, 8, 1, 3])[torch.randint(5, (length,))]
        kv = torch.randn(1, length, 4 * width).to(kernels.activations)
        kernels.fill_cross_cache(kv, cache[window : window + 1], 2)
        bias[window, :length] = sizes.log()
        repeated = split_heads(kv.float().repeat_interleave(sizes, 1), 2, 2)
        expected.append(REFERENCE.cross_attention(q[window].float(), repeated, 2, int(sizes.sum()), torch.ones(1) > 0))
    merged = MergedKeys(torch.tensor(lengths), bias)
    ours = kernels.cross_attention(q.flatten(0, 1), cache, 2, positions, torch.ones(len(lengths)) > 0, merged)
    return error(ours, torch.cat(expected))


MERGED_ERRORS = [
    *(partial(biased_attention_error, positions=n, width=width) for n, width in [(201, 64), (75, 5), (128, 80)]),
    *(partial(merged_cross_attention_error, lengths=[129, 260, 1, 64, 37], width=width) for width in (64, 5)),
]


@pytest.mark.parametrize("measure", MERGED_ERRORS)
def test_a_key_bias_equals_repeating_the_key(kernels, measure):
    assert measure(kernels) < 2 * LIMITS[kernels.dtype]


@pytest.mark.parametrize("measure", MERGED_ERRORS)
def test_a_key_bias_equals_repeating_the_key_in_the_reference(dtype, measure):
    torch.manual_seed(0)
    assert measure(Kernels(dtype)) < 2 * LIMITS[dtype]


@pytest.mark.parametrize("measure", MERGED_ERRORS)
@pytest.mark.parametrize("level", LEVELS)
def test_a_key_bias_equals_repeating_the_key_in_int8_attention(level, measure):
    torch.manual_seed(0)
    assert measure(native_kernels(level, torch.float32, int8_attention=True)) < 5e-2


def test_attention_survives_scores_far_apart(kernels):
    qkv = torch.randn(1, 70, 48)
    qkv[..., :32] = 40 * torch.eye(16).repeat(5, 2)[:70] - 20
    ours = kernels.attention(qkv.to(kernels.activations), 1)
    assert error(ours, REFERENCE.attention(qkv, 1)) < LIMITS[kernels.dtype]


def test_beams_share_a_cross_cache_and_a_finished_window_stays_finite(kernels):
    kv, q = torch.randn(3, 75, 2 * 96), torch.randn(3 * 5, 2, 96)
    active, results = torch.tensor([True, False, True]), []
    for backend in (kernels, REFERENCE):
        cache = backend.new_cross_cache(3, 3, 75, 32, torch.device("cpu"))
        backend.fill_cross_cache(kv.to(backend.activations), cache, 3)
        results.append(backend.cross_attention(q.to(backend.activations), cache, 3, 75, active).unflatten(0, (3, 5)))
    assert error(results[0][active], results[1][active]) < LIMITS[kernels.dtype]
    assert results[0].isfinite().all()


@pytest.mark.parametrize("width", [64, 5])
@pytest.mark.parametrize(("count", "beams"), [(1, False), (1, True), (4, False), (3, True)])
def test_self_attention_reads_each_rows_own_history(kernels, width, count, beams):
    starts, cache = torch.tensor([0, 17, 17, 40 - count]), torch.randn(4, 2, 3, 40, width).to(kernels.dtype)
    past = torch.arange(40) < starts[:, None]
    origins = torch.where(past & (starts == 17)[:, None], torch.randint(1, 3, (4, 40)), torch.arange(4)[:, None])
    origins = origins if beams else None
    qkv, expected_cache = torch.randn(4, count, 9 * width).to(kernels.activations), cache.float().clone()
    expected = REFERENCE.self_attention(qkv.float(), expected_cache, starts, origins)
    filled = (torch.arange(40) < starts[:, None] + count)[:, None, None, :, None]
    cache.masked_fill_(~filled, torch.nan)
    assert error(kernels.self_attention(qkv, cache, starts, origins), expected) < LIMITS[kernels.dtype]
    assert torch.equal(cache.nan_to_num(), (expected_cache * filled).to(kernels.dtype))


@pytest.mark.parametrize(("lengths", "width"), [((96, 1, 65, 7), 128), ((64,), 5), ((33, 90), 72)])
def test_relative_attention_keeps_to_each_sequence(kernels, lengths, width):
    packing = Packing(lengths, torch.device("cpu"))
    table = Weight(torch.randn(2 * 192, width), torch.randn(2 * 192)).to(kernels.dtype, kernels.activations)
    qkv = torch.randn(sum(lengths), 6 * width).to(kernels.activations)
    ours = kernels.relative_attention(qkv, 2, packing, kernels.prepare(table, per_token=False))
    expected = []
    for own in qkv.float().split(lengths):
        q, k, v = split_heads(own[None], 3, 2)[0]
        rows = 96 + torch.arange(len(own)) - torch.arange(len(own))[:, None]
        keys = k[:, None] + table.data.float().view(2, 192, width)[:, rows]
        scores = (q[:, :, None] * keys).sum(3) + table.bias.float().view(2, 192)[:, rows]
        expected.append(((scores / width**0.5).softmax(2) @ v).transpose(0, 1).flatten(1))
    assert error(ours, torch.cat(expected)) < 2 * LIMITS[kernels.dtype]


@pytest.mark.parametrize(("channels", "taps"), [(256, 9), (133, 7), (21, 3)])
def test_a_gated_convolution_keeps_to_each_sequence(kernels, channels, taps):
    lengths = (40, 1, 3, 17)
    filter = Weight(torch.randn(taps, channels), torch.randn(channels)).to(kernels.activations)
    x = torch.randn(sum(lengths), 2 * channels).to(kernels.activations)
    x[0, channels:] *= 200  # Gates far beyond the range of exp.
    ours = kernels.gated_convolution(x, filter, Packing(lengths, x.device))
    exact = filter.to(torch.float32)
    alone = [
        REFERENCE.gated_convolution(own, exact, Packing((len(own),), x.device)) for own in x.float().split(lengths)
    ]
    assert error(ours, torch.cat(alone)) < LIMITS[kernels.dtype]


@pytest.mark.parametrize(("frames", "bins", "channels"), [(37, 80, 32), (16, 13, 21), (1, 2, 24), (6, 7, 24)])
def test_subsampling_with_and_without_its_opening_layer(kernels, frames, bins, channels):
    filters = [Weight(torch.randn(9, channels), torch.randn(channels)).to(kernels.activations) for _ in range(2)]
    for count, inputs in [(1, channels), (2, 1)]:
        x = torch.randn(frames, bins, inputs).to(kernels.activations)
        expected = REFERENCE.subsample(x.float(), *(each.to(torch.float32) for each in filters[:count]))
        assert error(kernels.subsample(x, *filters[:count]), expected) < LIMITS[kernels.dtype]


@pytest.mark.parametrize("width", [640, 21])
def test_an_lstm_cell(kernels, width):
    gates = (3 * torch.randn(5, 4 * width)).to(kernels.activations)
    cell = torch.randn(5, 3 * width).to(kernels.activations)[:, width : 2 * width]
    expected = REFERENCE.lstm_cell(gates.float(), cell.float())
    assert error(kernels.lstm_cell(gates, cell), expected) < LIMITS[kernels.dtype]


def test_the_fp16_residual_is_clamped_instead_of_overflowing():
    big = torch.full((1, 4), 6e4, dtype=torch.float16)
    assert Kernels(torch.float16).linear(big, Weight(torch.eye(4, dtype=torch.float16)), add=big).isfinite().all()
