import copy

import pytest
import torch
import transformers

import shardwright as sw
from shardwright import Layout, Options
from tests import zoo
from tests.marks import slow, slow_if
from tests.parity import (
    assert_close,
    check_one_step,
    check_parity,
    gradients,
    label,
    oracle_loss,
    share_of,
    whole_gradients,
)
from tests.ranks import run_ranks

# The tests compare for themselves, and must not be passed or failed by the check that they stand beside.
UNCHECKED = Options(self_check=False)
NAMED = [
    *(f"{family}ForCausalLM" for family in ("OPT", "Bloom", "Falcon", "GPTJ", "GPTNeoX", "Phi3", "Olmo2")),
    "RobertaForMaskedLM",
    "ModernBertForMaskedLM",
    "BartForConditionalGeneration",
    "MT5ForConditionalGeneration",
    "ViTForImageClassification",
    "Wav2Vec2ForCTC",
]


def replaced(plan):
    return {change.new: change.count for change in plan.replacements}


@pytest.mark.parametrize(
    "name", [slow_if(name.startswith(("Bloom", "GPTJ", "Olmo2", "Roberta", "MT5")), name) for name in NAMED]
)
@pytest.mark.parity
def test_a_named_family_gives_the_stock_numbers_with_every_block_split(name):
    model = zoo.build(name)
    in_layers = [
        m
        for path, m in model.named_modules()
        if isinstance(m, torch.nn.Linear) and any(map(str.isdigit, path.split(".")))
    ]
    counts = replaced(sw.plan(model, Layout(tp=2)))
    assert counts["column-parallel"] + counts["row-parallel"] == len(in_layers)
    check_parity(name, Layout(tp=2), UNCHECKED)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        slow("Qwen3ForSequenceClassification", Layout(tp=2, pp=2, sequence_parallel=True)),
        ("MistralModel", Layout(tp=2, sequence_parallel=True)),
        ("GemmaForCausalLM", Layout(pp=2, schedule="zbv")),
        ("OPTForCausalLM", Layout(tp=2, sequence_parallel=True)),
        ("BartForConditionalGeneration", Layout(pp=2, layers_per_stage=[3, 1])),
        ("Wav2Vec2ForCTC", Layout(pp=2)),
        slow("FalconForCausalLM", Layout(tp=2, dp=2)),
        *(slow(name, Layout(tp=2, pp=2, dp=2)) for name in NAMED),
        slow("Olmo2ForCausalLM", Layout(tp=4)),
        slow("Phi3ForCausalLM", Layout(tp=4, dp=2)),
    ],
    ids=label,
)
@pytest.mark.quick
@pytest.mark.parity
def test_a_derived_policy_serves_other_layouts(name, layout):
    check_parity(name, layout, UNCHECKED)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        (
            "Gemma2ForCausalLM",
            dict(final_logit_softcapping=2.0, attn_logit_softcapping=1.0, attn_implementation="eager"),
        ),
        ("FalconForCausalLM", dict(alibi=True, multi_query=False, parallel_attn=False, bias=True)),
        ("FalconForCausalLM", dict(new_decoder_architecture=True, num_attention_heads=6, num_kv_heads=3)),
    ],
    ids=["capped logits", "alibi", "grouped and interleaved"],
)
@pytest.mark.parity
def test_the_config_decides_what_is_derived(name, config):
    check_parity(name, Layout(tp=2), UNCHECKED, config=config)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parity
def test_ctc_adds_up_over_ranks_and_microbatches(reduction):
    check_parity("Wav2Vec2ForCTC", Layout(dp=2, microbatches=2), UNCHECKED, config=dict(ctc_loss_reduction=reduction))


@pytest.mark.parametrize("family", zoo.DERIVED)
def test_derived_norms_are_fused(family):
    changes = {(change.old, change.new) for change in sw.plan(zoo.build(f"{family}ForCausalLM")).replacements}
    assert (f"{family}RMSNorm", "fused") in changes


def test_layers_that_the_shrunken_copy_lacks_get_their_own_kinds_roles():
    config = transformers.Qwen3MoeConfig(num_hidden_layers=12, decoder_sparse_step=3)
    counts = replaced(sw.plan(config, Layout(tp=2), model_class=transformers.Qwen3MoeForCausalLM))
    assert (counts["expert-parallel"], counts["row-parallel"]) == (4, 12 + 8)


def test_what_a_layout_does_not_need_cannot_refuse_a_model():
    config = transformers.MambaConfig(num_hidden_layers=2, hidden_size=16, vocab_size=99)
    for layout in (Layout(dp=2), Layout(pp=2)):
        assert len(sw.plan(config, layout).ranks) == 2
    with pytest.raises(sw.PolicyError, match=r"no policy for tp=2.*only 0% of its layers' weights.*Use dp or pp"):
        sw.plan(config, Layout(tp=2))


def _with_images(batch):
    """The first row has an image, so the last data-parallel rank never runs the tower."""
    batch["input_ids"][0, :4] = zoo.VOCABULARY - 1
    batch["attention_mask"][0] = 1
    return batch, torch.linspace(-1, 1, 192).sin().view(1, 3, 8, 8)


def _check_composite(layout, frozen):
    stock = zoo.build("LlavaForConditionalGeneration")
    for name, parameter in stock.named_parameters():
        parameter.requires_grad_(not frozen or "projector" in name)
    parallel = sw.parallelize(copy.deepcopy(stock), layout, UNCHECKED)
    batch, pixels = _with_images(zoo.batch_for("LlavaForConditionalGeneration"))
    expected = oracle_loss(stock, {**batch, "pixel_values": pixels})
    expected.backward()
    own = share_of(batch, parallel) | ({"pixel_values": pixels} if parallel.dp_rank == 0 else {})
    assert_close({"loss": parallel.forward_backward(own)}, {"loss": expected.detach()}, "the loss")
    assert_close(whole_gradients(parallel), gradients(stock), "the gradients")


@pytest.mark.parametrize(
    ("layout", "frozen"),
    [slow(Layout(dp=2), False), (Layout(dp=2), True), (Layout(pp=2), False), slow(Layout(tp=2), False)],
    ids=label,
)
@pytest.mark.parity
def test_a_tower_may_run_for_some_rows_only(layout, frozen):
    run_ranks(2, _check_composite, layout, frozen)


def test_the_plan_names_what_is_replicated():
    model = zoo.build("LlavaForConditionalGeneration")
    assert "run on every pipeline stage: model.vision_tower" in str(sw.plan(model, Layout(pp=2)))
    assert "model.multi_modal_projector" in sw.plan(model, Layout(tp=2)).notes[0].partition("so replicated: ")[2]


class NormAndActivation(torch.nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


def _check_batch_norm():
    name = "ResNetForImageClassification"
    stock = zoo.build(name)
    norms = [module for module in stock.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    norms[0].__class__ = NormAndActivation
    norms[1].momentum = None
    parallel = sw.parallelize(copy.deepcopy(stock), Layout(dp=2), UNCHECKED)
    for rows in (5, 1):  # Then one rank has no row.
        batch = zoo.batch_for(name, rows=rows)
        oracle_loss(stock, batch).backward()
        parallel.forward_backward(share_of(batch, parallel))
        assert_close(whole_gradients(parallel), gradients(stock), f"{rows} rows")
    assert_close(*({n: b.float() for n, b in m.named_buffers()} for m in (parallel.module, stock)), "the statistics")


@pytest.mark.parity
def test_batch_norm_is_synchronised_or_refused():
    run_ranks(2, _check_batch_norm)
    model = zoo.build("ResNetForImageClassification")
    with pytest.raises(sw.OptionError, match=r"normalization is a batch norm.*Use dp"):
        sw.plan(model, Layout(microbatches=2))
    parallel = sw.parallelize(model.eval(), Layout(microbatches=2))
    parallel.forward_backward(zoo.batch_for("ResNetForImageClassification"))
    with pytest.raises(sw.OptionError, match="is a batch norm"):
        parallel.train().forward_backward(zoo.batch_for("ResNetForImageClassification"))


class Centred(transformers.MistralModel):
    def forward(self, input_ids, attention_mask=None):
        outputs = super().forward(input_ids, attention_mask)
        outputs.last_hidden_state = outputs.last_hidden_state - outputs.last_hidden_state.mean(0)
        return outputs


def test_a_model_that_couples_rows_in_its_own_way_is_refused():
    model = Centred(zoo.build("MistralModel").config)
    with pytest.raises(sw.PolicyError, match="depend on the other rows"):
        sw.plan(model, Layout(dp=2))
    assert replaced(sw.plan(model, Layout(tp=2)))["row-parallel"] == 8


class OwnArguments(transformers.MistralForCausalLM):
    def __init__(self, config, scale):
        super().__init__(config)


class OwnInputs(transformers.MistralForCausalLM):
    def forward(self, graph):
        return super().forward(inputs_embeds=graph.nodes)


def test_a_class_that_only_takes_other_arguments_is_checked_as_the_one_above_it():
    with torch.device("meta"):
        model = OwnArguments(transformers.MistralConfig(num_hidden_layers=2), 2)
    assert (
        sw.plan(model, Layout(tp=2)).notes
        == sw.plan(model.config, Layout(tp=2), model_class=OwnArguments.__base__).notes
    )


def test_a_model_with_no_shrunken_copy_is_refused_or_split_unchecked_by_its_configs_plan():
    with torch.device("meta"):
        model = OwnInputs(transformers.MistralConfig(num_hidden_layers=2))
    plan = sw.plan(model, Layout(tp=2, pp=2), UNCHECKED)
    assert replaced(plan)["row-parallel"] == 4
    assert "not proved" in plan.notes[-1]
    with pytest.raises(sw.PolicyError, match=r"No shrunken copy of OwnInputs.*self_check=False"):
        sw.parallelize(model)


def test_a_label_that_the_derived_loss_does_not_know_is_refused():
    model = transformers.AlbertForPreTraining(transformers.AlbertConfig(**zoo.CONFIGS["Roberta"], embedding_size=8))
    batch = zoo.batch_for("RobertaForMaskedLM") | {"sentence_order_label": torch.zeros(zoo.ROWS, dtype=torch.long)}
    with pytest.raises(sw.PolicyError, match="loss_fn"):
        sw.parallelize(model).forward_backward(batch)


@pytest.mark.skipif(not hasattr(transformers, "Gemma4TextConfig"), reason="this transformers has no Gemma 4")
@pytest.mark.parity
def test_what_later_stages_need_of_the_stem_is_replicated_and_what_they_need_of_earlier_layers_is_refused():
    sizes = zoo.CONFIGS["Llama"] | dict(vocab_size_per_layer_input=zoo.VOCABULARY, hidden_size_per_layer_input=4)
    sizes |= dict(global_head_dim=8, layer_types=["sliding_attention", "full_attention"] * 2)
    run_ranks(
        2, check_one_step, transformers.Gemma4TextConfig(**sizes), Layout(pp=2), zoo.batch_for("GemmaForCausalLM")
    )
    with pytest.raises(sw.PolicyError, match="no policy for pp=2"):
        sw.plan(transformers.Gemma4TextConfig(**sizes, num_kv_shared_layers=2), Layout(pp=2))
