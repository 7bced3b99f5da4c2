import json
import logging
import re
from pathlib import Path

import pytest
import torch
import transformers

import shardwright as sw
from shardwright import Layout
from tests import zoo
from tests.ranks import run_ranks
from tests.zoo import WHISPER

TURBO = dict(
    d_model=1280,
    encoder_layers=32,
    decoder_layers=4,
    encoder_attention_heads=20,
    decoder_attention_heads=20,
    encoder_ffn_dim=5120,
    decoder_ffn_dim=5120,
    num_mel_bins=128,
    architectures=[WHISPER],
)


def test_the_plan_shows_replacements_stages_and_ranks():
    plan = sw.plan(zoo.build(WHISPER), Layout(tp=2, pp=2, layers_per_stage=[4, -1]))
    text = " ".join(str(plan).split())
    assert "Linear column-parallel 33 Linear row-parallel 15" in text
    assert "model.encoder.layers.0-2, model.decoder.layers.0," in text
    assert all(f"{rank.parameters:,}" in text for rank in plan.ranks)
    assert len(json.loads(json.dumps(plan.to_dict()))["ranks"]) == 4


@pytest.mark.parametrize(
    "layout", [Layout(tp=2, sequence_parallel=True), Layout(pp=2, schedule="zbv"), Layout(cp=2)], ids=["tp", "pp", "cp"]
)
def test_the_plan_names_no_class_of_ours(layout):
    source = "".join(path.read_text(encoding="utf-8") for path in Path(sw.__file__).parent.glob("parallel/layers/*.py"))
    plan = sw.plan(zoo.build("LlamaForCausalLM").requires_grad_(False), layout, sw.Options(frozen_dtype="bf16"))
    assert not set(re.findall(r"^class (\w+)", source, re.MULTILINE)) & set(str(plan).split())


def test_planning_needs_no_weights_and_leaves_the_config(tmp_path):
    config = transformers.WhisperConfig(**TURBO)
    config.save_pretrained(tmp_path)
    before = config.to_dict()
    assert sw.plan(tmp_path) == sw.plan(config)
    assert sw.plan(config, model_class=transformers.WhisperForCausalLM).parameters < sw.plan(config).parameters / 4
    assert config.to_dict() == before


def test_the_plan_of_a_saved_model_is_that_of_the_loaded_one(tmp_path):
    zoo.build(WHISPER).save_pretrained(tmp_path)
    loaded = transformers.WhisperForConditionalGeneration.from_pretrained(tmp_path)
    assert sw.plan(tmp_path, Layout(tp=2)).ranks == sw.plan(loaded, Layout(tp=2)).ranks


def test_cuts_balance_cost_and_not_layers():
    config = transformers.WhisperConfig(**TURBO | {"decoder_layers": 32})
    first, second = sw.plan(config, Layout(pp=2)).stages
    assert len(first.layers) < 0.7 * len(second.layers)
    assert first.cost == pytest.approx(0.5, abs=0.02)


def test_recomputation_and_sharding_lower_the_estimate():
    config = transformers.WhisperConfig(**TURBO)

    def needed(layout=None, **options):
        return sw.plan(config, layout, sw.Options(**options)).ranks[0].training_bytes

    assert needed(recompute=1.0) < needed(recompute=0.5) < needed()
    assert needed(Layout(dp=4)) < needed(Layout(dp=4, zero=2)) < needed(Layout(dp=4, zero=0)) == needed()


@pytest.mark.parametrize(
    ("layout", "processes", "message"),
    [
        (Layout(tp=8), None, r"tp=8 would leave a rank without an attention head: .* only 4\. .*tp=4 pp=2 dp=1"),
        (Layout(pp=4, schedule="zbv"), None, "8 stages, but there are 6 layers"),
        (Layout(tp=2), 3, r"= 2 processes, but there are 3\. .*tp=1 pp=1 dp=3; tp=3 pp=1 dp=1"),
        (Layout(pp=2, layers_per_stage=[1, 2, 3]), None, "3 entries, but this layout has 2 stages"),
        (Layout(pp=2, layers_per_stage=[1, 2]), None, "adds up to 3 layers, but the model has 6"),
        (Layout(pp=2, layers_per_stage=[6, -1]), None, "needs at least 7 layers, but the model has 6"),
        (Layout(pp=2, layers_per_stage=[0, 6]), None, "at least 1 layer"),
        (Layout(pp=2, schedule="interleaved", microbatches=5), None, "microbatches=5 on pp=2. Use 4"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused_with_the_numbers(layout, processes, message):
    with pytest.raises(sw.OptionError, match=message):
        sw.plan(zoo.build(WHISPER), layout, processes=processes)


def test_parallelize_refuses_too_few_processes():
    with pytest.raises(sw.OptionError, match="2 processes, but there is 1"):
        sw.parallelize(zoo.build(WHISPER), Layout(tp=2))


def _rename(model):
    attention = model.model.decoder.layers[1].encoder_attn
    attention.query = attention.q_proj
    del attention.q_proj


def _add_gate(model):
    model.model.encoder.layers[2].self_attn.gate = torch.nn.Linear(24, 6)


def _add_mixer(model):
    model.model.encoder.layers[2].mixer = torch.nn.Conv1d(24, 24, 3)


def _move_stack(model):
    model.model.decoder.blocks = model.model.decoder.layers
    del model.model.decoder.layers


def _drop_stem(model):
    del model.model.encoder.conv2


def _subclass_linear(model):
    model.model.encoder.layers[0].fc1.__class__ = type("Odd", (torch.nn.Linear,), {"forward": lambda self, x: x})


@pytest.mark.parametrize(
    ("change", "module"),
    [
        (_rename, "model.decoder.layers.1.encoder_attn.q_proj"),
        (_add_gate, "model.encoder.layers.2.self_attn.gate.weight"),
        (_add_mixer, "model.encoder.layers.2.mixer.weight"),
        (_move_stack, "model.decoder.blocks.0.self_attn"),
        (_drop_stem, "conv2"),
        (_subclass_linear, "model.encoder.layers.0.fc1"),
    ],
)
def test_a_model_that_has_changed_fails_the_plan_by_name(change, module):
    model = zoo.build(WHISPER)
    change(model)
    with pytest.raises(sw.PolicyError, match=module):
        sw.plan(model, Layout(tp=2, sequence_parallel=True))


def _stem_left_out():
    policy = sw.Policy(model_type="gpt2", extends="gpt2", stacks=[sw.Stack("h", stem=["wte"])])
    parallel = sw.parallelize(zoo.build("GPT2LMHeadModel"), Layout(pp=2), sw.Options(self_check=False), policy=policy)
    parallel.forward_backward(zoo.batch_for("GPT2LMHeadModel"))


def test_a_stem_that_the_policy_leaves_out_is_an_error_and_not_a_wrong_loss():
    with pytest.raises(AssertionError, match=r"PolicyError: transformer\.wpe is placed on stage 1 but is needed on"):
        run_ranks(2, _stem_left_out)


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (Layout, dict(tp=0), "tp must be a whole number of at least 1"),
        (Layout, dict(zero=1), "zero must be one of 0, 2, 3"),
        (Layout, dict(sequence_parallel=True), "tp is 1"),
        (Layout, dict(fp8_communication=True, dp=2), "tp and pp are both 1"),
        (Layout, dict(pp=2, schedule="zbv", stages_per_rank=3), "Use stages_per_rank=2"),
        (Layout, dict(layers_per_stage=[1]), "needs a pipeline"),
        (Layout, dict(pp=2, layers_per_stage=3), "is a list"),
        (sw.Options, dict(recompute=2), "from 0 to 1"),
        (sw.Options, dict(precision="int8"), "fp32, bf16, fp16"),
    ],
)
def test_bad_fields_are_refused(kind, fields, message):
    with pytest.raises(sw.OptionError, match=message):
        kind(**fields)


def test_a_stack_that_reads_another_must_name_the_argument():
    decoder = sw.Stack("decoder.block", stem=["embed_tokens"], reads="encoder.block", memory="context")
    policy = sw.Policy(model_type="t5", extends="t5", stacks=[decoder])
    with pytest.raises(sw.PolicyError, match="decoder takes no argument 'context'"):
        sw.plan(zoo.build("T5Model"), Layout(tp=2), policy=policy)


def test_a_class_that_cannot_be_built_is_named(caplog, monkeypatch):
    config = transformers.T5Config(**zoo.CONFIGS["T5"], architectures=["T5WithLMHeadModel"])
    with pytest.raises(sw.ModelError, match="model_class must be a class"):
        sw.plan(config, model_class="T5Model")
    monkeypatch.setattr(logging.getLogger("shardwright"), "propagate", True)
    assert sw.plan(config).model == "T5Model"
    assert "no T5WithLMHeadModel, so this is the base model" in caplog.text


def test_a_norm_without_a_weight_is_left_as_it_is():
    model = zoo.build("LlamaModel")
    del model.norm.weight
    assert [change.count for change in sw.plan(model).replacements if change.new == "fused"] == [8]
