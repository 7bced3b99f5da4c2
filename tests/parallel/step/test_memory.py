import copy

import peft
import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from shardwright import Layout, Options
from shardwright.parallel.checkpoint.shards import local
from shardwright.parallel.layout import world_size
from tests import zoo
from tests.marks import slow
from tests.parity import assert_close, core, gradients, label, share_of, whole_gradients
from tests.ranks import run_ranks

NARROW = Options(frozen_dtype="bf16", self_check=False)


def _adapted(name):
    """Its frozen matrices are bf16 numbers already, so storing them so loses nothing."""
    config = peft.LoraConfig(target_modules=["c_attn" if "GPT2" in name else "q_proj"], init_lora_weights=False)
    return peft.get_peft_model(zoo.build(name).bfloat16().float(), config)


def _check_frozen(name, layout, folder):
    stock = _adapted(name)
    batch = zoo.batch_for(name)
    planned = [sw.plan(stock, layout, options).ranks[dist.get_rank()].parameter_bytes for options in (NARROW, None)]
    parallel = sw.parallelize(copy.deepcopy(stock), layout, NARROW)
    assert sum(local(p).nbytes for p in parallel.module.parameters()) == planned[0] < 0.6 * planned[1]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        parallel.forward_backward(share_of(batch, parallel))
    stock(**batch).loss.backward()
    assert_close(whole_gradients(parallel), gradients(core(stock)), "the gradients")
    matrices = {local(p).shape for p in parallel.module.parameters() if p.dtype == torch.bfloat16}
    assert layout.dp > 1 or not [t.shape for t in saved if t.dtype == torch.float32 and t.shape in matrices]
    parallel.save_pretrained(folder, merge_lora=True)
    assert_close(sw.restore(parallel).state_dict(), stock.state_dict(), "the weights", 0)


@pytest.mark.parametrize(
    ("name", "layout"),
    [("LlamaForCausalLM", Layout(dp=2)), ("GPT2LMHeadModel", Layout(pp=2)), slow("MixtralForCausalLM", Layout(tp=2))],
    ids=label,
)
@pytest.mark.parity
def test_frozen_weights_take_half_the_bytes_and_compute_in_fp32(name, layout, tmp_path):
    run_ranks(world_size(layout), _check_frozen, name, layout, tmp_path)


def test_what_is_frozen_later_is_narrowed_then():
    parallel = sw.parallelize(zoo.build(zoo.WHISPER), options=NARROW)
    parallel.freeze("*encoder.*")
    assert parallel.forward_backward(zoo.batch_for(zoo.WHISPER)).isfinite()
    layers = (parallel.module.model.encoder.layers[0], parallel.module.model.decoder.layers[0])
    assert [layer.fc1.weight.dtype for layer in layers] == [torch.bfloat16, torch.float32]


def _gathered_in_bf16():
    name = "LlamaForCausalLM"
    found = []
    for zero in (3, 0):
        parallel = sw.parallelize(zoo.build(name), Layout(dp=2, zero=zero, microbatches=2), Options(precision="bf16"))
        layer = parallel.module.model.layers[1]
        types = set()
        layer.mlp.register_forward_pre_hook(
            lambda *_, m=layer, t=types: t.update((p.ndim, p.dtype) for p in m.parameters())
        )
        parallel.forward_backward(share_of(zoo.batch_for(name), parallel))
        assert types == {(1, torch.float32), (2, torch.bfloat16 if zero else torch.float32)}
        found.append(whole_gradients(parallel))
    assert_close(*found, "beside replicas in fp32", 1e-6)


def test_fsdp_gathers_in_bf16_only_what_autocast_rounds_and_sums_in_fp32():
    run_ranks(2, _gathered_in_bf16)
