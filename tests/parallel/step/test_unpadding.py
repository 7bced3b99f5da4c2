import copy

import pytest
import torch

import shardwright as sw
from tests import parity, zoo


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel"])
@pytest.mark.parametrize(
    ("side", "labelled", "computed"), [("right", False, 20), ("right", True, 35), ("left", False, 35)]
)
@pytest.mark.parity
def test_mlps_skip_the_padding_unless_it_has_a_label(name, side, labelled, computed):
    """Padded on the left, the last pad predicts the first token."""
    stock = zoo.build(name)
    batch = zoo.batch_for(name, rows=5, length=7)
    mask = (torch.arange(7) < torch.tensor([7, 5, 4, 2, 2])[:, None]).long()
    batch["attention_mask"] = mask if side == "right" else mask.flip(1)
    batch["labels"] = batch["input_ids"].masked_fill((batch["attention_mask"] == 0) & (not labelled), -100)
    parallel = sw.parallelize(copy.deepcopy(stock), options=sw.Options(recompute=0.5))
    rows = set()
    for path, module in parallel.module.named_modules():
        if path.endswith(("mlp.up_proj", "mlp.c_fc")):
            module.register_forward_pre_hook(parity.spy(lambda _, inputs: rows.add(inputs[0].shape[:-1].numel())))
    (expected := stock(**batch).loss).backward()
    parity.assert_close({"loss": parallel.forward_backward(batch)}, {"loss": expected.detach()}, name)
    parity.assert_close(parity.whole_gradients(parallel), parity.gradients(stock), name)
    assert rows == {computed}
    torch.testing.assert_close(parallel(**batch).logits, stock(**batch).logits, atol=1e-4, rtol=1e-4)
