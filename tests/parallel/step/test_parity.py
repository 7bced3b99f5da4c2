from unittest import mock

import pytest
import torch
import transformers

import shardwright as sw
from shardwright import Layout, Options
from shardwright.parallel.pipeline.runner import Pipeline
from tests import parity, zoo
from tests.marks import slow, slow_but, slow_if
from tests.parity import check_loaded, check_parity, label
from tests.ranks import run_ranks
from tests.zoo import WHISPER

WHISPERS = [name for name in zoo.CLASSES if name.startswith("Whisper")]
COSTLY = ["T5ForQuestionAnswering", "T5ForSequenceClassification", "WhisperModel"]


@pytest.mark.parametrize("family", zoo.HEADS)
@pytest.mark.quick
def test_the_zoo_has_every_class_of_each_family(family):
    module = getattr(getattr(transformers.models, family.lower()), f"modeling_{family.lower()}")
    classes = {name for name in module.__all__ if isinstance(getattr(module, name), type)}
    models = {name for name in classes if issubclass(getattr(module, name), transformers.PreTrainedModel)}
    assert models - {f"{family}PreTrainedModel"} == {family + head for head in zoo.HEADS[family]}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        # Each class meets one of them here, and the other in the slow tests. A costly one meets both there.
        slow_if((row + column) % 2 or name in COSTLY, name, layout)
        for row, name in enumerate(zoo.CLASSES)
        for column, layout in enumerate([Layout(tp=2, microbatches=2), Layout(pp=2)])
    ],
    ids=label,
)
@pytest.mark.parity
def test_every_class_matches_the_stock_model(name, layout):
    check_parity(name, layout)


@pytest.mark.parametrize(
    "name", slow_but([*WHISPERS, "LlamaForCausalLM"], "WhisperForAudioClassification", "LlamaForCausalLM")
)
@pytest.mark.parity
def test_heads_need_not_divide_and_key_heads_may_be_fewer_than_ranks(name):
    check_parity(name, Layout(tp=4), Options(vocab_multiple=16))


@pytest.mark.parametrize(
    "layout",
    [
        Layout(tp=2, sequence_parallel=True),
        Layout(pp=2, schedule="zbv"),
        slow(Layout(tp=2, pp=2)),
        Layout(dp=2),
    ],
    ids=label,
)
@pytest.mark.parametrize(
    "name",
    [*(slow_if("T5" in name, name) for name in zoo.LEADERS), *(slow(name) for name in WHISPERS if name != WHISPER)],
)
@pytest.mark.quick
@pytest.mark.parity
def test_every_family_matches_under_each_kind_of_parallelism(name, layout):
    four_stages = dict(encoder_layers=4, decoder_layers=4) if name.startswith("Whisper") else None
    check_parity(name, layout, config=four_stages)


@pytest.mark.parametrize(
    "layout",
    [
        Layout(microbatches=3),
        Layout(pp=2, schedule="gpipe", microbatches=3),
        Layout(pp=2, schedule="interleaved"),
        slow(Layout(pp=2, schedule="interleaved", stages_per_rank=3)),
        Layout(pp=2, layers_per_stage=[1, -1]),
        slow(Layout(pp=2, layers_per_stage=[3, 3])),
        slow(Layout(pp=2, layers_per_stage=[4, -1])),
        slow(Layout(pp=3, layers_per_stage=[2, 2, 2])),
        slow(Layout(pp=3, schedule="zbv")),
        Layout(dp=2, zero=0, microbatches=2),
        slow(Layout(dp=3, zero=2, microbatches=2)),
        slow(Layout(tp=2, dp=2)),
        slow(Layout(tp=2, dp=2, zero=0, sequence_parallel=True)),
        slow(Layout(tp=2, pp=2, sequence_parallel=True, schedule="zbv")),
        slow(Layout(pp=2, dp=2, layers_per_stage=[4, 2])),
        slow(Layout(pp=2, dp=2, zero=2, schedule="interleaved")),
        slow(Layout(pp=2, dp=2, schedule="zbv")),
        slow(Layout(tp=2, pp=2, dp=2)),
    ],
    ids=label,
)
@pytest.mark.parity
def test_whisper_matches_under_every_combination(layout):
    check_parity(WHISPER, layout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout", "options"),
    [
        (WHISPER, Layout(tp=2, pp=2, dp=2, sequence_parallel=True, schedule="zbv"), Options(recompute=1.0)),
        ("T5ForConditionalGeneration", Layout(tp=2, pp=2, sequence_parallel=True), Options(recompute=0.5)),
        ("GPT2LMHeadModel", Layout(tp=2, dp=2), Options(recompute=1.0, fuse=False)),
        ("LlamaForCausalLM", Layout(tp=4, dp=2, sequence_parallel=True), Options()),
        ("T5ForConditionalGeneration", Layout(pp=2, dp=2, schedule="zbv"), Options(fuse=False)),
    ],
    ids=label,
)
@pytest.mark.parity
def test_options_change_no_number(name, layout, options):
    check_parity(name, layout, options)


AXES = [Layout(pp=2), Layout(tp=2), Layout(dp=2)]
LARGE = dict(vocab_size=48_000)  # Over 3M parameters, where a miniature is built anew and not copied.


@pytest.mark.parametrize(
    ("name", "config", "layouts"),
    [
        ("LlamaForCausalLM", LARGE, AXES[:2]),
        slow("Qwen3ForCausalLM", {}, AXES[:1]),
        slow("Olmo2ForCausalLM", LARGE, AXES),
        slow("MixtralForCausalLM", {}, [Layout(dp=2, ep=2)]),
        slow(WHISPER, dict(vocab_size=130_000), AXES),
    ],
)
@pytest.mark.parity
def test_a_loaded_model_in_bf16_and_training_mode_matches(name, config, layouts, tmp_path):
    model = zoo.build(name, **config)
    assert (model.num_parameters() > 3e6) == bool(config)
    model.bfloat16().save_pretrained(tmp_path)
    run_ranks(2, check_loaded, name, tmp_path, layouts)


def _steps_of_one_shape(layout):
    stock = zoo.build("LlamaForCausalLM")
    parallel = sw.parallelize(zoo.build("LlamaForCausalLM"), layout)
    with mock.patch.object(Pipeline, "_schedule", autospec=True, side_effect=Pipeline._schedule) as built:
        for seed, length in enumerate([7, 7, 7, 9]):
            batch = zoo.batch_for("LlamaForCausalLM", seed, length=length)
            parity.oracle_loss(stock, batch).backward()
            with mock.patch.object(torch.distributed, "recv", wraps=torch.distributed.recv) as votes:
                parallel.forward_backward(batch)
            assert seed == 0 or not votes.called
    assert built.call_count == 2
    parity.assert_close(parity.whole_gradients(parallel), parity.gradients(stock), "the gradients")


@pytest.mark.parametrize("schedule", slow_but(["1f1b", "gpipe", "interleaved", "zbv"], "1f1b"))
@pytest.mark.parity
def test_a_pipeline_keeps_its_schedule_while_the_shapes_stay_and_votes_once(schedule):
    run_ranks(2, _steps_of_one_shape, Layout(pp=2, schedule=schedule))


def _untie(model):
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) * 0.2)
    return model


def _with_memory(batch):
    rows = len(batch["input_ids"])
    return {**batch, "encoder_hidden_states": torch.linspace(-1, 1, rows * 80).sin().view(rows, 4, 20)}


def _real_labels(batch):
    return {**batch, "labels": batch["labels"].float()}


def _label_sets(batch):
    return {**batch, "labels": torch.nn.functional.one_hot(batch["labels"], 3).float()}


def _freeze_encoder(model):
    model.freeze_encoder()
    return model


def _every_hidden_state(outputs, batch):
    states = (*outputs.encoder_hidden_states, *outputs.decoder_hidden_states)
    return sum((index + 1) * state.sin().sum() for index, state in enumerate(states)), len(states[0])


def _ask_for_hidden_states(batch):
    return {**batch, "output_hidden_states": True}


def _own_loss_times_count(outputs, batch):
    count = (batch["labels"] != -100).sum()
    return outputs.loss * count, count


VARIANTS = {
    "gated and untied": (
        "T5ForConditionalGeneration",
        dict(config=dict(feed_forward_proj="gated-gelu", tie_word_embeddings=False), prepare=_untie),
    ),
    "tied, with biases": ("LlamaForCausalLM", dict(config=dict(tie_word_embeddings=True, attention_bias=True))),
    "gpt2 cross-attention": ("GPT2LMHeadModel", dict(config=dict(add_cross_attention=True), inputs=_with_memory)),
    "bert cross-attention": ("BertLMHeadModel", dict(config=dict(add_cross_attention=True), inputs=_with_memory)),
    "eager attention": ("GPT2DoubleHeadsModel", dict(config=dict(attn_implementation="eager"))),
    "regression": ("BertForSequenceClassification", dict(config=dict(num_labels=1), inputs=_real_labels)),
    "multi-label": ("LlamaForSequenceClassification", dict(inputs=_label_sets)),
    "frozen encoder": (WHISPER, dict(prepare=_freeze_encoder)),
    "every encoder layer dropped": (WHISPER, dict(config=dict(encoder_layerdrop=1.0))),
    "weighted layer sum": ("WhisperForAudioClassification", dict(config=dict(use_weighted_layer_sum=True))),
    "all hidden states": ("WhisperModel", dict(inputs=_ask_for_hidden_states, loss_fn=_every_hidden_state)),
    "custom loss on whole logits": (WHISPER, dict(loss_fn=_own_loss_times_count)),
}


@pytest.mark.parametrize("variant", slow_but(VARIANTS, "multi-label"))
@pytest.mark.parity
def test_variants_match_split_by_head_position_and_stage(variant):
    name, keywords = VARIANTS[variant]
    check_parity(name, Layout(tp=2, pp=2, sequence_parallel=True, microbatches=5), **keywords)


@pytest.mark.parametrize("variant", [slow("frozen encoder"), slow("every encoder layer dropped"), "all hidden states"])
@pytest.mark.parity
def test_variants_match_with_sharded_parameters_and_deferred_gradients(variant):
    name, keywords = VARIANTS[variant]
    check_parity(name, Layout(pp=2, dp=2, schedule="zbv"), **keywords)
