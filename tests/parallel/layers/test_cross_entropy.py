import pytest
import torch

from shardwright.parallel.layers.cross_entropy import Slicing, sliced_cross_entropy
from tests.parity import assert_close, reference_cross_entropy


def run(function, *extra, rows=37, biased=True, device="cpu", autocast=False):
    torch.manual_seed(0)
    shapes = {"hidden": (rows, 16), "weight": (101, 16), **({"bias": (101,)} if biased else {})}
    inputs = {name: torch.randn(shape).to(device).requires_grad_() for name, shape in shapes.items()}
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        loss = function(
            inputs["hidden"], inputs["weight"], inputs.get("bias"), torch.randint(101, (rows,)).to(device), *extra
        )
    (loss * 0.3).backward()
    return {"loss": loss.detach()} | {name: tensor.grad for name, tensor in inputs.items()}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("rows", "sliced", "biased"), [(37, None, True), (37, 8, True), (37, 1, False), (0, 8, True)])
@pytest.mark.parity
def test_it_gives_the_reference_loss_and_gradients(rows, sliced, biased, autocast, device):
    case = dict(rows=rows, biased=biased, autocast=autocast, device=device)
    found = run(sliced_cross_entropy, Slicing(rows=sliced, multiple=64), **case)
    # bf16 has 8 bits, and the two round their products at different places.
    assert_close(found, run(reference_cross_entropy, **case), "sliced", tolerance=2**-7 if autocast else 1e-5)


def test_no_tensor_is_as_large_as_the_logits():
    with torch.profiler.profile(profile_memory=True) as profile:
        run(sliced_cross_entropy, Slicing(rows=50), rows=1000)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 1000 * 101 * 4 / 4


@pytest.mark.parametrize("rows", [1, 3, 7])
@pytest.mark.parity
def test_a_few_rows_are_summed_over_a_real_vocabulary_without_losing_digits(rows):
    torch.manual_seed(0)
    hidden = torch.randn(rows, 256, requires_grad=True)
    labels = torch.arange(rows)
    weight = torch.randn(256) / 2 + torch.randn(50_000, 256) / 8  # Trained embeddings share a large mean.
    exact = torch.nn.functional.cross_entropy(hidden.double() @ weight.double().T, labels, reduction="sum")
    found, expected = (
        torch.autograd.grad(loss, hidden)[0]
        for loss in (sliced_cross_entropy(hidden, weight, None, labels, Slicing()), exact)
    )
    assert_close({"hidden": found}, {"hidden": expected}, "few rows", tolerance=1e-5)
