import pytest
import torch

from shardwright.parallel.layers.token_scores import own_sums, scores


@pytest.mark.parametrize("shares", [[11], [4, 6, 1]])
@pytest.mark.parity
def test_the_ranks_sums_give_the_scores_and_gradients_of_whole_logits(shares):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 5, dtype=torch.float64).mul(3).requires_grad_() for rows in (7, 11))
    logits = hidden @ weight.T
    labels = torch.cat([logits[:3].argmax(1), torch.randint(11, (4,))])
    logs = logits.log_softmax(1)
    expected = {
        "log_probs": logs.gather(1, labels[:, None])[:, 0],
        "entropy": -(logs.exp() * logs).sum(1),
        "log_sum_sq_probs": (2 * logs).logsumexp(1),
        "mean_logits": logits.mean(1),
        "is_top1": logits.argmax(1) == labels,
    }
    sums = [
        own_sums(lambda rows, own=own: rows @ own.T, hidden, labels - sum(shares[:rank]), expected, 3)
        for rank, own in enumerate(weight.split(shares))
    ]
    found = scores(torch.stack(sums, 1), 11)
    torch.testing.assert_close(found, expected)
    for name in expected.keys() - {"is_top1"}:
        gradients = (torch.autograd.grad(s[name].sum(), (hidden, weight), retain_graph=True) for s in (found, expected))
        torch.testing.assert_close(*gradients)
