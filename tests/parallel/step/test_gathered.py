"""A tensor that stays on its ranks gives the values and gradients of the whole one."""

import pytest
import torch
import torch.nn.functional as F

from shardwright import DataError, Layout
from shardwright.parallel.comm.mesh import connect
from shardwright.parallel.step import gathered
from tests.ranks import run_ranks

LABELS = torch.tensor([[1, 0, -100, 3, 2]] * 2 + [[4, -100, -100, 0, 1]] * 3)
OTHER = torch.linspace(-1, 1, 125).view(5, 5, 5).sin()


def _in_place(x):
    x = x.clone()
    x /= 2
    x[:, 1:].mul_(OTHER[:, 1:])
    return x


# All three dimensions have one size, so that a mistake in the dimension would raise no error.
ON_OWN_ROWS = [
    lambda x: F.cross_entropy(x.view(-1, x.size(-1)), LABELS.view(-1)),
    lambda x: F.cross_entropy(x.flatten(0, 1), LABELS.flatten(), torch.arange(1.0, 6), label_smoothing=0.1),
    lambda x: F.cross_entropy(x.reshape(25, 5), OTHER.softmax(-1).view(25, 5)),
    lambda x: F.nll_loss(x.log_softmax(-1)[LABELS >= 0], LABELS[LABELS >= 0], reduction="sum"),
    lambda x: F.kl_div(F.log_softmax(x / 2, dim=-1), OTHER.softmax(-1), reduction="batchmean"),
    lambda x: F.mse_loss(OTHER, x.double().float()),
    lambda x: x.gather(-1, LABELS.clamp(min=0).unsqueeze(-1)).squeeze(-1) - x.logsumexp(-1),
    lambda x: (1 - x) * OTHER[0] + OTHER[:, :1] / (2 + x.tanh()) - OTHER[0, 0] * x**2,
    lambda x: torch.where(OTHER > 0, x, -x).masked_fill(OTHER > 0.5, 0).mean(),
    lambda x: torch.stack([x, OTHER]).logsumexp(0),
    lambda x: x[..., :-1, :].contiguous().max(-1).values + x.argmax(dim=2)[:, 1:],
    lambda x: x.topk(2).values,
    lambda x: x[1:4, -1] + x[-3:, :, 0],
    lambda x: x.unsqueeze(0)[0].sum(-1, keepdim=True),
    _in_place,
    lambda x: F.cross_entropy(x.transpose(1, 2), LABELS, reduction="none"),
    lambda x: x.permute(2, 0, 1).sum(0),
    lambda x: x.chunk(2)[1],
    lambda x: x.split(2, dim=1)[1],
    lambda x: x[3, 1:],
    lambda x: torch.stack([row.logsumexp(-1) for row in x]),
]
ACROSS_ROWS = [
    lambda x: x.softmax(0) * x.softmax(1),
    lambda x: x[::2, ::2],
    lambda x: x @ x.flip(0),
    lambda x: x + x.transpose(0, 1),
    lambda x: x[torch.arange(5), LABELS[0].clamp(min=0)],
    lambda x: x.gather(2, LABELS[:2, :, None].clamp(min=0)),
    lambda x: x.chunk(2)[0].sum() * x.chunk(2)[1].sum(),
    lambda x: OTHER.clone().add_(x),
]


def _compare(function, mesh, counts, room):
    expected = OTHER.flip(1).exp().requires_grad_()
    parts = gathered.Parts(mesh, expected.detach().split(counts)[mesh.dp.rank].clone().requires_grad_(), 0, counts)
    gathered.ROOM = room
    found = function(parts.as_tensor())
    gathered.ROOM = 1
    found = gathered.whole(found)
    wanted = function(expected)
    torch.testing.assert_close(found, wanted)
    weights = torch.linspace(1, 2, wanted.numel()).view(wanted.shape)
    (wanted * weights).sum().backward()
    ((found * weights).sum() / mesh.dp.size).backward()
    torch.testing.assert_close(parts.own.grad, parts.own_of(expected.grad, 0))


def _try_each():
    mesh = connect(Layout(dp=2), torch.device("cpu"))
    gathered.AT_ONCE = 4 * 25
    for counts in ([3, 2], [5, 0]):
        for function in ON_OWN_ROWS:
            _compare(function, mesh, counts, room=0)
        for function in ACROSS_ROWS:
            _compare(function, mesh, counts, room=1)
    gathered.ROOM = 0
    tensor = gathered.Parts(mesh, OTHER[:2].clone(), 0, [2, 2]).as_tensor()
    with pytest.raises(DataError, match=r"flip needs an output of shape \[4, 5, 5\].*one number of each token"):
        tensor.flip(0)
    gathered.ROOM = 1
    with pytest.raises(DataError, match="__setitem__ needs"):
        tensor[0] = 0


@pytest.mark.parity
def test_a_sharded_tensor_acts_as_the_whole_or_is_refused():
    run_ranks(2, _try_each)
