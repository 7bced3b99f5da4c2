import pytest
import torch
from hypothesis import given, strategies as st

from shardwright.parallel.comm import fp8

# The root of half a step: among the normal codes, and among those below them.
KINDS = [(fp8.FORWARD, 2**-5, (2**-10 / 448) ** 0.5), (fp8.BACKWARD, 2**-4, (2**-17 / 57344) ** 0.5)]


def round_trip(values, kind):
    data = fp8.encode(values, kind)
    assert (data.dtype, len(data)) == (torch.uint8, fp8.encoded_bytes(len(values)))
    return fp8.decode(data, kind, len(values))


@pytest.mark.parametrize(("kind", "relative", "of_largest"), KINDS)
@given(st.integers(1, 600), st.integers(-28, 37), st.integers(0, 99))
def test_the_error_is_at_most_half_a_step(kind, relative, of_largest, count, exponent, seed):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(count, generator=generator) * torch.rand(count, generator=generator) ** 6 * 10.0**exponent
    error = (round_trip(values, kind) - values).abs()
    assert (error <= 1.001 * (relative * values.abs() + of_largest * values.abs().max()) + 1e-40).all()


@pytest.mark.parametrize("kind", [fp8.FORWARD, fp8.BACKWARD])
def test_zeros_and_very_large_values_survive_and_an_overflow_stays_one(kind):
    assert torch.equal(round_trip(torch.zeros(300), kind), torch.zeros(300))
    values = torch.tensor([0.0, 3e38, -3e38])
    torch.testing.assert_close(round_trip(values, kind), values, rtol=1e-6, atol=0)
    for bad in (torch.inf, torch.nan):
        assert not round_trip(torch.tensor([1.0, bad]), kind)[1].isfinite()
