import pytest
import torch
from hypothesis import given, strategies as st

from shardwright.speech.kernels.weight import quantize_int4, quantize_int8

GROUPS = st.sampled_from([16, 32, 64, 128])
FINITE = st.floats(-(2.0**100), 2.0**100, width=32)


@st.composite
def matrices(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    values = torch.randn(draw(st.integers(1, 5)), 256, generator=generator) + draw(st.sampled_from([0, 5, -5]))
    return values * 10.0 ** draw(st.integers(-20, 20))


@given(matrices())
def test_int8_errs_by_at_most_half_a_step(matrix):
    step = matrix.abs().amax(1, keepdim=True) / 127
    assert ((quantize_int8(matrix).dense(torch.float32) - matrix).abs() <= 0.5001 * step).all()


@given(matrices(), GROUPS)
def test_int4_errs_by_at_most_half_a_step_of_its_group(matrix, group_size):
    groups = matrix.view(-1, group_size)
    step = (groups.amax(1, keepdim=True).clamp(min=0) - groups.amin(1, keepdim=True).clamp(max=0)) / 15
    error = quantize_int4(matrix, group_size).dense(torch.float32) - matrix
    assert (error.view(-1, group_size).abs() <= 0.5001 * step).all()


@given(st.lists(FINITE, min_size=4, max_size=4), GROUPS)
def test_constant_groups_and_rows_are_exact(values, group_size):
    constant = torch.tensor(values)[:, None].repeat(1, group_size)
    assert torch.equal(quantize_int8(constant).dense(torch.float32), constant)
    assert torch.equal(quantize_int4(constant.view(2, -1), group_size).dense(torch.float32), constant.view(2, -1))


@pytest.mark.parametrize(("quantize", "bits"), [(quantize_int8, 8.1), (lambda matrix: quantize_int4(matrix, 32), 5.25)])
def test_a_matrix_larger_than_one_block_is_packed(quantize, bits):
    matrix = torch.randn(2100, 512)
    weight = quantize(matrix)
    assert 8 * sum(tensor.nbytes for tensor in weight.tensors().values()) <= bits * matrix.numel()
    assert torch.equal(
        weight.rows(slice(2000, None)).dense(torch.float32), quantize(matrix[2000:]).dense(torch.float32)
    )
