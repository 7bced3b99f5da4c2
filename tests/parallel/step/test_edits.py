"""An edited model gives its own gradients, or the axes that depend on the edit are refused by name."""

import contextlib
import types
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from transformers.loss.loss_utils import LOSS_MAPPING
from transformers.models.llama import modeling_llama

import shardwright as sw
from shardwright import Layout
from shardwright.parallel.verify import edited
from tests import parity, zoo
from tests.marks import slow
from tests.ranks import run_ranks

LLAMA = "LlamaForCausalLM"
QWEN = "Qwen2ForCausalLM"


def softmax(model, _):
    model.model.layers[3].mlp.act_fn = nn.Softmax(-1)


def layer_norms(model, _):
    for layer in model.model.layers:
        layer.post_attention_layernorm = nn.LayerNorm(36)


def around(module, change):
    stock = module.forward
    module.forward = lambda *args, **kwargs: change(stock(*args, **kwargs))


def scaled_output(model, _):
    around(model.model.layers[2].mlp, lambda output: output * 1.5)


def some_units(model, _):
    around(model.model.layers[2].mlp.act_fn, lambda units: units * (torch.arange(units.shape[-1]) < 20))


def rows(model, _):
    around(model.model.layers[1].mlp, lambda output: output - output.mean(0))


def gate(model, _):
    def forward(self, x):
        return type(self).forward(self, x) * self.gate

    mlp = model.model.layers[1].mlp
    mlp.gate = nn.Parameter(torch.linspace(0.5, 2, 36))
    mlp.forward = types.MethodType(forward, mlp)


def outside_tensor(model, _):
    vector = nn.Parameter(torch.ones(36))
    around(model.model.layers[1], lambda output: output * vector)


def patched_norm(model, patches):
    def forward(self, x):
        return self.weight * x.tanh()

    patches.enter_context(mock.patch.object(type(model.model.norm), "forward", forward))


def patched_mlp(model, patches):
    def forward(self, x):
        return self.down_proj(self.gate_proj(x).softmax(-1) * self.up_proj(x))

    patches.enter_context(mock.patch.object(type(model.model.layers[0].mlp), "forward", forward))


def own_attention(model, patches):
    def attend(module, queries, *args, **kwargs):
        by_head = torch.arange(1, 1 + queries.shape[1], device=queries.device).view(-1, 1, 1)
        return modeling_llama.eager_attention_forward(module, queries * by_head, *args, **kwargs)

    transformers.AttentionInterface.register("by_head", attend)
    model.config._attn_implementation = "by_head"


def compiled(model, _):
    model.forward = torch.compile(model.forward, backend="eager")
    mlp = model.model.layers[1].mlp
    mlp.forward = torch.compile(mlp.forward, backend="eager")


def shared_mlp(model, _):
    model.model.layers[1].mlp = model.model.layers[0].mlp


def wrapped_mlp(model, _):
    model.model.layers[1].mlp = nn.Sequential(model.model.layers[1].mlp, nn.Linear(36, 36))


class OwnAdapter(nn.Module):
    def __init__(self, base_layer):
        super().__init__()
        self.base_layer = base_layer

    def forward(self, x):
        return self.base_layer(x).softmax(-1)


def own_adapter(model, _):
    model.model.layers[2].mlp.up_proj = OwnAdapter(model.model.layers[2].mlp.up_proj)


def deeper_head(model, _):
    model.lm_head = nn.Sequential(nn.Linear(36, 36), nn.GELU(), model.lm_head)


def smoothed_loss(model, patches):
    def loss(logits, labels, **_):
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.2)

    patches.enter_context(mock.patch.dict(LOSS_MAPPING, {"ForCausalLM": loss}))


# Each edit, the axes that a shipped policy must refuse for it, and a part of the message.
EDITS = {
    softmax: ("tp", "layers.3.mlp.act_fn is a Softmax"),
    layer_norms: ("", ""),
    scaled_output: ("", ""),
    some_units: ("tp", "layers.2.mlp.act_fn.forward has been changed"),
    rows: ("dp pp", "layers.1.mlp.forward has been changed"),
    gate: ("", ""),
    outside_tensor: ("tp dp pp", "holds a tensor that trains"),
    patched_norm: ("", ""),
    patched_mlp: ("tp", "MLP.forward is replaced by forward (test_edits.py"),
    own_attention: ("tp", "its attention is attend"),
    own_adapter: ("tp", "up_proj is a OwnAdapter"),
    deeper_head: ("", ""),
    compiled: ("pp", "is compiled as a whole"),
    smoothed_loss: ("tp dp pp", "its loss is loss"),
    shared_mlp: ("tp", "is tied to"),
}


def _refusal(name, edit, layout):
    """None if a step gives the gradients of one process."""
    with contextlib.ExitStack() as patches:
        stock, model = (zoo.build(name) for _ in range(2))
        for each in (stock, model):
            torch.manual_seed(1)
            edit(each, patches)
        try:
            parallel = sw.parallelize(model, layout)
        except sw.PolicyError as error:
            return str(error)
        batch = zoo.batch_for(name)
        parity.oracle_loss(stock, batch).backward()
        parallel.forward_backward(parity.share_of(batch, parallel))
        parity.assert_close(parity.whole_gradients(parallel), parity.gradients(stock), edit.__name__)
    return None


def _try_edits(name, axis, is_large, edits):
    if is_large:
        edited._WHOLE = 0
    for edit in edits:
        refused, named = EDITS[edit]
        refusal = _refusal(name, edit, Layout(**{axis: 2}))
        assert bool(refusal) == (axis in refused), (edit.__name__, refusal)
        assert named in (refusal or named), refusal


@pytest.mark.parametrize(
    ("name", "axis", "is_large", "edits"),
    [
        (LLAMA, "tp", True, [softmax, layer_norms, scaled_output, patched_mlp]),
        (LLAMA, "dp", False, [rows, patched_norm, outside_tensor]),
        *(slow(LLAMA, axis, axis != "dp", list(EDITS)) for axis in ("tp", "dp", "pp")),
        slow(QWEN, "tp", True, [softmax, layer_norms, some_units]),
    ],
)
@pytest.mark.parity
def test_an_edit_is_proved_or_its_axes_are_refused_by_name(name, axis, is_large, edits):
    run_ranks(2, _try_edits, name, axis, is_large, edits)


@pytest.mark.slow
@pytest.mark.parity
def test_a_small_model_that_its_familys_policy_no_longer_fits_gets_a_derived_one():
    assert run_ranks(2, _refusal, LLAMA, wrapped_mlp, Layout(tp=2)) == [None, None]


@pytest.mark.parity
def test_on_one_device_a_forward_may_use_a_parameter_from_outside():
    stock, model = (zoo.build(LLAMA) for _ in range(2))
    expected, vector = (nn.Parameter(torch.ones(36)) for _ in range(2))
    around(stock.model.layers[1], lambda output: output * expected)
    around(model.model.layers[1], lambda output: output * vector)
    batch = zoo.batch_for(LLAMA)

    def loss_fn(outputs, _):
        return outputs.logits.sin().sum(), 77

    parity.oracle_loss(stock, batch, loss_fn).backward()
    sw.parallelize(model).forward_backward(batch, loss_fn)
    parity.assert_close({"vector": vector.grad}, {"vector": expected.grad}, "the gradient")


def test_ordinary_changes_need_no_proof():
    peft = pytest.importorskip("peft")
    model = zoo.build("LlamaForSequenceClassification")
    model.resize_token_embeddings(250)
    model.score = nn.Sequential(nn.Dropout(0.1), nn.Linear(36, 8), nn.Tanh(), nn.Linear(8, 3))
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    model.model.layers[0].requires_grad_(False)
    model.model.layers[1].self_attn.scaling = 0.1
    model.model.layers[2].mlp.act_fn = nn.GELU()
    model.model.layers[3].note = "unread"
    model(**zoo.batch_for("LlamaForSequenceClassification"), output_hidden_states=True)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"]))
    assert edited.GivenModel(model.get_base_model().bfloat16()).edits == []


def test_a_replaced_function_of_the_models_file_is_an_edit():
    with mock.patch.object(modeling_llama, "eager_attention_forward", lambda *args, **kwargs: None):
        plan = sw.plan(zoo.build(LLAMA, attn_implementation="eager"), Layout(dp=2))
    assert "modeling_llama.eager_attention_forward is replaced by <lambda>" in plan.notes[-1]
    assert any("Attention is not fused" in note for note in plan.notes)
