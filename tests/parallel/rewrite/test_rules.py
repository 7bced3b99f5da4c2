import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.parallel.families import registry
from tests import zoo
from tests.parity import check_parity
from tests.ranks import run_ranks
from tests.zoo import WHISPER


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def doubled(old):
    return Doubled(old.in_features, old.out_features)


def with_rules(*rules):
    return sw.Policy(model_type="whisper", extends="whisper", rules=rules)


def snapshot(model):
    """Everything about a model but its tensors' values."""
    ties = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        ties.setdefault(parameter, []).append((name, parameter.shape, parameter.requires_grad, type(parameter)))
    modules = [
        (name, type(m), {k: v for k, v in vars(m).items() if isinstance(v, int | float | None)}, set(vars(m)))
        for name, m in model.named_modules()
    ]
    return modules, list(ties.values()), list(model.state_dict()), model.config._attn_implementation


def test_each_kind_of_rule_applies_by_class_or_name_and_is_undone():
    model = zoo.build(WHISPER)
    before = snapshot(model)
    stock = copy.deepcopy(model)
    policy = with_rules(
        sw.ReplaceModule("WhisperEncoderLayer", "fc2", doubled),
        sw.ReplaceMethod(nn.LayerNorm, "forward", lambda self, x: x * self.weight),
        sw.ReplaceAttribute("WhisperAttention", "scaling", 0.125),
        sw.ReplaceParameter("WhisperDecoder", "embed_tokens.weight", lambda weight: weight + 1),
        sw.ReplaceAttribute("Nowhere", "anything", 1, optional=True),
    )
    assert "Linear Doubled 3" in " ".join(str(sw.plan(model, policy=policy)).split())
    sw.accelerate(model, policy=policy)
    layer = model.model.encoder.layers[0]
    x = torch.ones(38)
    assert torch.equal(layer.fc2(x), 2 * stock.model.encoder.layers[0].fc2(x))
    assert torch.equal(layer.final_layer_norm(torch.ones(24)), layer.final_layer_norm.weight)
    assert layer.self_attn.scaling == 0.125
    assert torch.equal(model.proj_out.weight, stock.proj_out.weight + 1)
    layer.fc2.weight.detach().fill_(3)
    assert snapshot(sw.restore(model)) == before
    assert (layer.fc2.weight == 3).all()


def _fails_on_real_weights(old):
    if not old.weight.is_meta and old.out_features == 30:
        raise ValueError("no good")
    return doubled(old)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (sw.ReplaceModule("WhisperEncoderLayer", "fc3", doubled), r"model.encoder.layers.0 has no such 'fc3'"),
        (sw.ReplaceMethod("Nowhere", "forward", print), "'Nowhere'.* matches nothing"),
        (sw.ReplaceAttribute("WhisperAttention", "scalling", 1), "self_attn has no such 'scalling'"),
        (sw.ReplaceModule("WhisperDecoderLayer", "fc1", _fails_on_real_weights), r"decoder.layers.0.fc1 .*no good"),
        (sw.ReplaceModule("WhisperDecoderLayer", "fc1", nn.Sequential), "layers.0.fc1 must keep its tensors' names"),
        (sw.ReplaceModule("WhisperDecoderLayer", "fc1", lambda old: None), "layers.0.fc1 gave a NoneType"),
        (sw.ReplaceParameter("WhisperEncoder", "conv1.bias", lambda bias: bias[1:]), "conv1.bias must give"),
    ],
)
@pytest.mark.parametrize("apply", [sw.accelerate, sw.parallelize])
def test_a_rule_that_fails_names_the_module_and_leaves_the_model(apply, rule, message):
    model = zoo.build(WHISPER, attn_implementation="eager")
    before = snapshot(model)
    parameters = list(model.parameters())
    values = copy.deepcopy(model.state_dict())
    earlier = [
        sw.ReplaceModule("WhisperEncoderLayer", "fc2", doubled),
        sw.ReplaceParameter("WhisperEncoder", "conv2.bias", lambda bias: bias.zero_()),
    ]
    with pytest.raises(sw.PolicyError, match=message):
        apply(model, policy=with_rules(*earlier, rule))
    assert snapshot(model) == before
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), parameters, strict=True))
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)


def test_a_second_rewrite_is_refused_in_whole_or_in_part():
    model = zoo.build(WHISPER)
    sw.accelerate(model.model)
    before = snapshot(model)
    for target, name in ((model, "model in WhisperForConditionalGeneration"), (model.model.encoder, "WhisperEncoder")):
        with pytest.raises(sw.PolicyError, match=f"{name} has already been rewritten"):
            sw.parallelize(target)
    assert snapshot(model) == before
    sw.restore(model.model)
    with pytest.raises(sw.PolicyError, match="nothing to restore"):
        sw.restore(model.model)
    assert sw.accelerate(model) is model


def _round_trip(name):
    model = zoo.build(name, attn_implementation="eager")
    before = snapshot(model)
    whole = [weakref.ref(parameter) for parameter in model.parameters()]
    layout = sw.Layout(tp=2, pp=2, dp=2, sequence_parallel=True, schedule="zbv")
    parallel = sw.parallelize(model, layout, sw.Options(recompute=0.5))
    gc.collect()
    assert not any(reference() is not None for reference in whole), "the undo log holds tensors"
    parallel.forward_backward(zoo.batch_for(name))
    assert sw.restore(model) is model
    assert snapshot(model) == before
    assert snapshot(pickle.loads(pickle.dumps(model))) == before
    with pytest.raises(sw.ModelError, match="restored"):
        parallel.parameter_groups()


@pytest.mark.slow
@pytest.mark.parametrize("name", [WHISPER, "T5ForConditionalGeneration"])
def test_restore_leaves_no_trace(name):
    run_ranks(8, _round_trip, name)


def test_policies_extend_one_another_and_can_be_registered(monkeypatch):
    monkeypatch.setattr(registry, "_policies", dict(registry._policies))
    first = with_rules(sw.ReplaceAttribute("WhisperAttention", "scaling", 1.0))
    second = sw.Policy(
        model_type="whisper",
        extends=first,
        mlp=[sw.Mlp("layers.*", up="fc1", down="fc2", optional=True)],
        rules=[sw.ReplaceAttribute("WhisperAttention", "dropout", 0.5)],
    )
    sw.register_policy(second)
    assert [role.optional for role in registry.registered("whisper").mlp] == [True]
    attention = sw.accelerate(zoo.build(WHISPER)).model.encoder.layers[0].self_attn
    assert (attention.scaling, attention.dropout) == (1.0, 0.5)
    with pytest.raises(sw.PolicyError, match="extends 'wisper', which is not registered"):
        sw.register_policy(sw.Policy(model_type="x", extends="wisper"))
    with pytest.raises(sw.PolicyError, match="is for 'whisper'"):
        sw.accelerate(zoo.build("BertModel"), policy=first)


def _plain_norm(old):
    return nn.LayerNorm(old.normalized_shape)


@pytest.mark.parity
def test_rules_and_layouts_work_together():
    policy = with_rules(sw.ReplaceModule("WhisperDecoderLayer", "final_layer_norm", _plain_norm))
    check_parity(WHISPER, sw.Layout(tp=2, pp=2, sequence_parallel=True), policy=policy)
