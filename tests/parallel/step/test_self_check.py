import random

import numpy as np
import pytest
import torch
import transformers

import shardwright as sw
from shardwright import Layout, Options
from shardwright.parallel.verify.comparing import exact_products
from tests import zoo
from tests.ranks import run_ranks

NEOX = "GPTNeoXForCausalLM"


def neox_policy(stem=("embed_in",), shift=True, **attention):
    return sw.Policy(
        model_type="gpt_neox",
        attention=[sw.Attention("attention", qkv=["query_key_value"], out="dense", head_size="head_size", **attention)],
        stacks=[sw.Stack("layers", stem=stem)],
        losses=[sw.Loss(NEOX, [sw.Term("classes", shift=shift)])],
    )


def _check_neox():
    with torch.device("meta"):
        model = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(num_attention_heads=4, hidden_size=512))
    with pytest.raises(sw.PolicyError, match=r"first module that differs is gpt_neox\.layers\.0\.attention\.dense"):
        sw.parallelize(model, Layout(tp=2), policy=neox_policy())
    with pytest.raises(sw.PolicyError, match=r"embed_in is placed on stage 1 but is needed on stage 0"):
        sw.parallelize(model, Layout(pp=2), policy=neox_policy(stem=()))
    uncounted = sw.Attention("self_attn", qkv=["q_proj", "k_proj", "v_proj"], out="out_proj")
    policy = sw.Policy(model_type="opt", attention=[uncounted], stacks=[sw.Stack("layers")])
    with pytest.raises(sw.PolicyError, match=r"layers\.0\.self_attn fails"):
        sw.parallelize(zoo.build("OPTForCausalLM"), Layout(tp=2), policy=policy)
    sw.parallelize(model, Layout(tp=2), policy=neox_policy(interleaved=True))
    sw.parallelize(zoo.build(NEOX), Layout(tp=2), Options(self_check=False), policy=neox_policy())


@pytest.mark.quick
def test_a_wrong_policy_is_refused_on_every_rank_and_the_model_is_left_as_it_was():
    run_ranks(2, _check_neox)


@pytest.mark.parametrize("rewrite", [sw.accelerate, sw.parallelize])
def test_a_wrong_loss_is_refused_in_one_process_too(rewrite):
    with pytest.raises(sw.PolicyError, match=r"The forward pass agrees: the gradient of .* is off by"):
        rewrite(zoo.build(NEOX), policy=neox_policy(shift=False))


def test_rules_apply_to_both_sides_and_randomness_and_lossy_options_to_neither():
    rules = [
        sw.ReplaceModule("GPTNeoXMLP", "act", lambda _: torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Dropout(0.5))),
        sw.ReplaceAttribute("GPTNeoXAttention", "attention_dropout", 0.3),
        sw.ReplaceParameter("GPTNeoXMLP", "dense_4h_to_h.bias", lambda bias: bias * 9),
    ]
    policy = sw.Policy(model_type="gpt_neox", extends=neox_policy(), rules=rules)
    parallel = sw.parallelize(zoo.build(NEOX, hidden_dropout=0.2), options=Options(precision="bf16"), policy=policy)
    layer = parallel.module.gpt_neox.layers[0]
    assert (layer.attention.attention_dropout, layer.post_mlp_dropout.p) == (0.3, 0.2)


def test_the_callers_random_state_is_left_as_it_was():
    model = zoo.build("OPTForCausalLM")

    def state():
        return (
            torch.get_rng_state().tolist(),
            torch.initial_seed(),
            np.random.get_state()[1].tolist(),
            random.getstate(),
        )

    before = state()
    with torch.no_grad():
        sw.parallelize(model)
    assert state() == before


def _exact_products_after(setting):
    backends = torch.backends
    switches = [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv]
    if setting == "newer":
        backends.cuda.matmul.fp32_precision = "tf32"
    elif setting == "older":
        backends.cuda.matmul.allow_tf32 = True
    else:
        torch.set_float32_matmul_precision(setting)
    before = [switch.fp32_precision for switch in switches]
    with exact_products():
        assert {switch.fp32_precision for switch in switches} <= {"ieee", "none"}
        assert not backends.cuda.matmul.allow_tf32
        assert not backends.cudnn.allow_tf32
    assert [switch.fp32_precision for switch in switches] == before
    assert backends.cudnn.allow_tf32
    if setting not in ("newer", "older"):
        assert torch.get_float32_matmul_precision() == setting


@pytest.mark.parametrize("setting", ["medium", "high", "highest", "older", "newer"])
def test_the_check_turns_tf32_off_and_leaves_both_of_torchs_switches_as_they_were(setting):
    run_ranks(1, _exact_products_after, setting)
