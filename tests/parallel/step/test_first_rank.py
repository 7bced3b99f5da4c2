"""All ranks start from rank 0's model, whatever the others hold."""

import peft
import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from shardwright import Layout
from tests import zoo
from tests.marks import slow
from tests.parity import assert_close, core, gradients, label, oracle_loss, share_of, whole_gradients
from tests.ranks import run_ranks

LLAMA = "LlamaForCausalLM"


def _on_meta(model):
    with torch.device("meta"):
        return type(model)(model.config)


def _with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))


def _compare(stock, model, layout):
    parallel = sw.parallelize(model, layout)
    batch = zoo.batch_for(LLAMA)
    oracle_loss(stock, batch).backward()
    parallel.forward_backward(share_of(batch, parallel))
    assert_close(whole_gradients(parallel), gradients(core(stock)), "the gradients")
    return parallel


def _start(layout):
    is_first = dist.get_rank() == 0
    loaded = zoo.build(LLAMA, attention_dropout=0.5).eval()
    loaded.generation_config.update(max_new_tokens=3, min_new_tokens=3)
    parallel = _compare(zoo.build(LLAMA), loaded if is_first else _on_meta(loaded), layout)
    assert parallel.generate(input_ids=torch.tensor([[4, 5]])).shape == (1, 5)

    unset = _on_meta(zoo.build(LLAMA)).to_empty(device="cpu")
    unset.model.rotary_emb.inv_freq.fill_(7.0)
    _compare(zoo.build(LLAMA), zoo.build(LLAMA) if is_first else unset, layout)

    def narrow():
        model = zoo.build(LLAMA)
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16()
        return _with_lora(model)

    _compare(narrow().float(), narrow() if is_first else _with_lora(_on_meta(zoo.build(LLAMA))), layout)

    with pytest.raises(sw.ModelError, match="on the meta device on rank 0"):
        sw.parallelize(_on_meta(loaded) if is_first else zoo.build(LLAMA), layout)
    with pytest.raises(sw.ModelError, match=r"embed_tokens\.weight is \[90, 36\] on rank 0, and \[91, 36\] on rank 1"):
        sw.parallelize(zoo.build(LLAMA, vocab_size=90 + dist.get_rank()), layout)


@pytest.mark.parametrize("layout", [Layout(tp=2), slow(Layout(dp=2)), slow(Layout(pp=2))], ids=label)
@pytest.mark.parity
def test_other_ranks_may_hold_no_weights_or_garbage(layout):
    run_ranks(2, _start, layout)
