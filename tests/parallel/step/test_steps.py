import copy
import math

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from shardwright import Layout, Options
from shardwright.parallel.checkpoint.shards import local
from shardwright.parallel.layers import linear
from shardwright.parallel.layout import world_size
from tests import zoo
from tests.marks import slow
from tests.parity import assert_close, check_parity, gradients, label, share_of, spy, whole_gradients
from tests.ranks import run_ranks
from tests.zoo import WHISPER


def _pair(layout, options=None, name=WHISPER, **config):
    stock = zoo.build(name, **config)
    return stock, sw.parallelize(copy.deepcopy(stock), layout, options)


def _cosine(found, expected):
    flat = (
        torch.cat([g[name].flatten() for name in expected if expected[name] is not None]) for g in (found, expected)
    )
    return float(torch.cosine_similarity(*flat, dim=0))


def _accumulate(layout):
    stock, parallel = _pair(layout)
    for seed in range(2):
        batch = zoo.batch_for(WHISPER, seed)
        stock(**batch).loss.backward()
        parallel.forward_backward(share_of(batch, parallel))
    assert_close(whole_gradients(parallel), gradients(stock), "accumulated")
    assert_close(gradients(sw.restore(parallel)), gradients(stock), "restored")


@pytest.mark.parametrize(
    "layout",
    [
        slow(Layout(tp=2, pp=2, sequence_parallel=True, layers_per_stage=[4, 2])),
        Layout(dp=2, zero=0),
        slow(Layout(dp=2, pp=2)),
    ],
    ids=label,
)
@pytest.mark.parity
def test_gradients_add_up_over_calls(layout):
    run_ranks(world_size(layout), _accumulate, layout)


def _first_rows_unlabelled(batch):
    batch["labels"][: (len(batch["labels"]) - 1)] = -100
    return batch


@pytest.mark.parity
def test_a_whole_share_may_have_no_labels():
    check_parity(WHISPER, Layout(dp=2, pp=2), inputs=_first_rows_unlabelled)


def test_a_batch_without_any_label_gives_zero_and_not_nan():
    _, parallel = _pair(Layout())
    batch = zoo.batch_for(WHISPER)
    assert parallel.forward_backward(batch | {"labels": torch.full_like(batch["labels"], -100)}) == 0
    assert parallel.clip_grad_norm_(1.0) == 0


def _one_rank_meets_nan(layout, precision):
    _, parallel = _pair(layout, Options(precision=precision))
    batch = zoo.batch_for(WHISPER)
    for _ in range(8):
        parallel.forward_backward(share_of(batch, parallel))
    assert not parallel.skipped
    scale = parallel.loss_scale
    batch["input_features"][-1, 0, 0] = math.nan
    parallel.forward_backward(share_of(batch, parallel))
    assert parallel.skipped
    assert all(parameter.grad is None for parameter in parallel.module.parameters())
    assert parallel.loss_scale == (scale / 2 if precision == "fp16" else 1)


@pytest.mark.parametrize("precision", [slow("fp32"), "fp16"])
def test_all_ranks_skip_a_step_that_is_not_finite(precision):
    run_ranks(4, _one_rank_meets_nan, Layout(pp=2, dp=2, fp8_communication=precision == "fp16"), precision)


def _mixed(name, layout, precision):
    stock, parallel = _pair(layout, Options(precision=precision, recompute=0.5), name)
    batch = zoo.batch_for(name)
    products = set()
    for module in parallel.module.modules():
        if isinstance(module, linear.ColumnLinear):
            module.register_forward_hook(spy(lambda _, __, out: products.add(out.dtype)))
    if precision == "fp16":
        parallel._executor.scale.value = 2.0**26
    skips = 0
    while (loss := parallel.forward_backward(share_of(batch, parallel))) is not None and parallel.skipped:
        skips += 1
    assert (skips > 0) == (precision == "fp16")
    assert products == {{"bf16": torch.bfloat16, "fp16": torch.float16}[precision]}
    assert {parameter.dtype for parameter in parallel.module.parameters()} == {torch.float32}
    expected = stock(**batch).loss
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=0.01)
    assert _cosine(whole_gradients(parallel), gradients(stock)) > 0.99
    norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), 1e9)
    assert parallel.clip_grad_norm_(1e9) == pytest.approx(float(norm), rel=0.05)


@pytest.mark.parametrize(
    ("name", "layout", "precision"),
    [
        slow(WHISPER, Layout(tp=2, pp=2, sequence_parallel=True, schedule="zbv"), "bf16"),
        slow(WHISPER, Layout(tp=2, dp=2), "fp16"),
        ("T5ForConditionalGeneration", Layout(tp=2, pp=2, layers_per_stage=[5, 2]), "bf16"),
        slow("GPT2LMHeadModel", Layout(tp=2, pp=2, schedule="zbv"), "fp16"),
        ("LlamaForCausalLM", Layout(tp=2), "bf16"),
    ],
    ids=label,
)
@pytest.mark.parity
def test_mixed_precision_keeps_fp32_weights_and_unscaled_gradients(name, layout, precision):
    run_ranks(world_size(layout), _mixed, name, layout, precision)


def _traffic(layout):
    """The bytes that this rank hands to the backend in a step, its widest tensor, and the gradient's cosine."""
    stock, parallel = _pair(layout, d_model=96, max_source_positions=64)
    batch = zoo.batch_for(WHISPER, rows=8, length=16) | {"input_features": torch.randn(8, 8, 128)}
    with torch.profiler.profile(record_shapes=True) as profile:
        parallel.forward_backward(batch)
    sizes = {"float": 4, "unsigned char": 1, "double": 8, "int": 4, "long int": 8}
    events = profile.profiler.kineto_results.events()  # In torch 2.11 only these give their types.
    sent = [e for e in events if e.name().startswith("gloo:") and e.name() != "gloo:recv"]
    stock(**batch).loss.backward()
    total = sum(math.prod(e.shapes()[0]) * sizes[e.dtypes()[0]] for e in sent)
    return (
        total,
        {e.shapes()[0][-1] for e in sent if e.shapes()[0] and e.dtypes()[0] != "double"},  # Not the list of norms.
        _cosine(whole_gradients(parallel), gradients(stock)),
    )


@pytest.mark.parametrize(
    ("fields", "most"),
    [
        # Uncompressed, an all-reduce is counted once; in fp8 its two halves are counted apart.
        slow(dict(tp=2), 0.42),
        (dict(tp=2, sequence_parallel=True), 0.3),
        slow(dict(pp=2, layers_per_stage=[1, 5]), 0.27),
        slow(dict(pp=2, schedule="zbv", layers_per_stage=[1, 2, 1, 2]), 0.4),  # The tied weight's sum stays in fp32.
    ],
)
@pytest.mark.parity
def test_fp8_shrinks_what_is_sent(fields, most):
    plain, lossy = (run_ranks(2, _traffic, Layout(**fields, fp8_communication=on)) for on in (False, True))
    for (plain_bytes, _, _), (lossy_bytes, _, cosine) in zip(plain, lossy, strict=True):
        assert 0 < lossy_bytes < most * plain_bytes
        assert 0.99 < cosine < 0.999999


def test_the_loss_never_gathers_the_logits():
    for _, widths, _ in run_ranks(2, _traffic, Layout(tp=2)):
        assert widths
        assert not widths & {zoo.VOCABULARY, 128, 139, 64, 75}


def _watch_weight_gradients(layout):
    _, parallel = _pair(layout)
    accumulate = linear._accumulate
    late = []

    def watched(*args):
        late.append(torch._C._current_graph_task_id() == -1)
        accumulate(*args)

    linear._accumulate = watched
    parallel.forward_backward(zoo.batch_for(WHISPER))
    held = [m for m in parallel.module.modules() if isinstance(m, linear.DeferringLinear) and m.weight.numel()]
    assert late == [True] * 4 * len(held)
    assert held


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parity
def test_zero_bubble_computes_weight_gradients_outside_the_backward_pass(tp):
    run_ranks(2 * tp, _watch_weight_gradients, Layout(tp=tp, pp=2, schedule="zbv"))


def _held_bytes(layout):
    stock, parallel = _pair(layout)
    optimizer = torch.optim.AdamW(parallel.parameter_groups(0.1), lr=1e-3, foreach=True)
    parallel.forward_backward(share_of(zoo.batch_for(WHISPER), parallel))
    optimizer.step()
    planned = sw.plan(stock, layout).ranks[dist.get_rank()]
    assert sum(local(parameter).nbytes for parameter in parallel.module.parameters()) == planned.parameter_bytes
    moments = [local(value) for state in optimizer.state.values() for value in state.values() if value.ndim]
    assert sum(moment.nbytes for moment in moments) == planned.optimizer_bytes


@pytest.mark.parametrize(
    "layout",
    [Layout(tp=4), slow(Layout(pp=2, dp=2, schedule="zbv")), Layout(tp=2, dp=2, zero=0), slow(Layout(dp=3))],
    ids=label,
)
def test_each_rank_holds_what_the_plan_says(layout):
    run_ranks(world_size(layout), _held_bytes, layout)


def _bad_share():
    _, parallel = _pair(Layout(dp=2))
    batch = zoo.batch_for(WHISPER)
    if parallel.dp_rank == 1:
        batch["labels"][0, 0] = zoo.VOCABULARY
    with pytest.raises(sw.DataError, match="include 203; they must be from 0 to 202"):
        parallel.forward_backward(batch)
    assert parallel.forward_backward(zoo.batch_for(WHISPER)) > 0


def test_one_bad_share_fails_on_every_rank():
    run_ranks(2, _bad_share)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": None}, "no 'labels'"),
        ({"labels": torch.zeros(5, 25).long()}, "25 tokens; this model takes at most 24"),
        ({"labels": torch.zeros(4, 5).long()}, "same number of rows"),
        ({"labels": torch.zeros(5, 5)}, "whole numbers"),
        ({"decoder_input_ids": torch.zeros(5, 6).long()}, r"shape \[5, 5\]"),
    ],
)
def test_a_bad_batch_is_refused_with_its_cause(change, message):
    with pytest.raises(sw.DataError, match=message):
        _pair(Layout())[1].forward_backward(zoo.batch_for(WHISPER) | change)


def test_a_loss_that_no_policy_describes_needs_a_loss_function():
    stock = zoo.build("GPT2LMHeadModel")

    class Smoothed(type(stock)):
        def forward(self, **inputs):
            return super().forward(**inputs)

    batch = zoo.batch_for("GPT2LMHeadModel")
    stock.loss_function = lambda *args, **kwargs: 0
    for model in (Smoothed(stock.config), stock, zoo.build("GPT2Model")):
        with pytest.raises(sw.PolicyError, match="Pass loss_fn"):
            sw.parallelize(model).forward_backward(batch)
    with pytest.raises(sw.DataError, match="must return a pair"):
        sw.parallelize(zoo.build("GPT2LMHeadModel")).forward_backward(batch, lambda outputs, _: outputs.loss)


def _pass_keywords_on():
    stock = zoo.build("GPT2LMHeadModel")

    class Passing(type(stock)):
        def forward(self, *args, **inputs):
            return super().forward(*args, **inputs)

    model = Passing(stock.config).train(stock.training)
    model.load_state_dict(stock.state_dict())
    batch = {"input_ids": zoo.batch_for("GPT2LMHeadModel")["input_ids"]}
    stock(**batch).logits.square().mean().backward()
    parallel = sw.parallelize(model, Layout(tp=2))
    parallel.forward_backward(batch, lambda outputs, _: (outputs.logits.square().sum(), outputs.logits.numel()))
    assert_close(whole_gradients(parallel), gradients(stock), "gradients")


@pytest.mark.parity
def test_a_subclass_that_only_passes_its_keywords_on_is_checked_and_trains():
    run_ranks(2, _pass_keywords_on)


def _unequal_start():
    model = zoo.build(WHISPER)
    expected = copy.deepcopy(model).state_dict()
    for parameter in model.parameters():
        parameter.detach().add_(dist.get_rank())
    assert_close(sw.restore(sw.parallelize(model, Layout(tp=2))).state_dict(), expected, "start", tolerance=0)


def test_every_rank_starts_from_the_first_ranks_weights():
    run_ranks(2, _unequal_start)


def _freeze_late():
    stock, parallel = _pair(Layout(pp=2, dp=2))
    parallel.freeze("*encoder.*")
    stock.freeze_encoder()
    batch = zoo.batch_for(WHISPER)
    stock(**batch).loss.backward()
    parallel.forward_backward(share_of(batch, parallel))
    assert_close(whole_gradients(parallel), gradients(stock), "frozen")
    with pytest.raises(sw.OptionError, match="No parameter matches"):
        parallel.freeze("encoder")


@pytest.mark.parity
def test_parameters_can_be_frozen_after_sharding():
    run_ranks(4, _freeze_late)


def test_a_step_that_fails_leaves_the_earlier_gradients():
    _, parallel = _pair(Layout(microbatches=2))
    parallel.forward_backward(zoo.batch_for(WHISPER))
    before = whole_gradients(parallel)

    def fail_on_the_second(outputs, microbatch):
        return (outputs.loss, 1) if len(microbatch["labels"]) == 3 else None

    with pytest.raises(sw.DataError):
        parallel.forward_backward(zoo.batch_for(WHISPER), fail_on_the_second)
    assert_close(whole_gradients(parallel), before, "kept", tolerance=0)


def test_labels_that_every_microbatch_would_count_again_are_refused():
    _, parallel = _pair(Layout(microbatches=3), name="LlamaForCausalLM")
    packed = zoo.batch_for("LlamaForCausalLM", rows=1) | {"position_ids": torch.arange(7).expand(3, 7)}
    with pytest.raises(sw.DataError, match=r"3 rows, but its 'labels' have shape \[1, 7\]"):
        parallel.forward_backward(packed)


def _stock_checkpointing():
    _, parallel = _pair(Layout(tp=2), dropout=0.2)
    parallel.module.gradient_checkpointing_enable()
    with pytest.raises(sw.OptionError, match=r"use Options\(recompute=1.0\)"):
        parallel.forward_backward(zoo.batch_for(WHISPER))


def test_transformers_own_checkpointing_is_refused_where_it_would_draw_other_masks():
    run_ranks(2, _stock_checkpointing)


def _use_the_model_itself(folder):
    model = zoo.build(WHISPER)
    batch = zoo.batch_for(WHISPER)
    parallel = sw.parallelize(model, Layout(tp=2))
    with pytest.raises(sw.ModelError, match="forward_backward"):
        model(**batch)
    with pytest.raises(sw.ModelError, match="only one rank's share"):
        model.save_pretrained(folder)
    sw.restore(parallel)(**batch).loss.backward()
    model.save_pretrained(folder)


def test_the_model_itself_neither_trains_nor_saves_until_it_is_restored(tmp_path):
    run_ranks(2, _use_the_model_itself, tmp_path)
