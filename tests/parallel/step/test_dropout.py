import functools
import random

import numpy as np
import pytest
import torch
import transformers

import shardwright as sw
from shardwright import Layout, Options
from shardwright.parallel.checkpoint.shards import local
from shardwright.parallel.layout import world_size
from tests import zoo
from tests.marks import slow
from tests.parity import assert_close, label, oracle_loss, share_of, spy, whole_gradients
from tests.ranks import run_ranks
from tests.zoo import WHISPER

NOISY = dict(
    dropout=0.2,
    attention_dropout=0.2,
    activation_dropout=0.2,
    encoder_layerdrop=0.3,
    decoder_layerdrop=0.3,
    apply_spec_augment=True,
    mask_time_prob=0.3,
    mask_time_length=2,
    mask_feature_prob=0.3,
    mask_feature_length=2,
)
LAYOUTS = [
    Layout(tp=2, microbatches=2),
    slow(Layout(tp=2, pp=2, sequence_parallel=True, schedule="zbv")),
    slow(Layout(tp=2, dp=2, zero=0)),
    slow(Layout(pp=2, dp=2, layers_per_stage=[4, 2])),
]


def _noisy(layout, options=None):
    model = zoo.build(WHISPER, **NOISY)
    torch.manual_seed(100 + torch.distributed.get_rank())  # Ranks that the user has seeded differently.
    return sw.parallelize(model, layout, options)


def _train_and_list_parts(layout):
    parallel = _noisy(layout)
    optimizer = torch.optim.AdamW(parallel.parameter_groups(), lr=1e-2)
    for step in range(4):
        batch = zoo.batch_for(WHISPER, step)
        before = batch["input_features"].clone()
        parallel.forward_backward(share_of(batch, parallel))
        assert not parallel.skipped
        assert torch.equal(batch["input_features"], before)
        optimizer.step()
        optimizer.zero_grad()
    shards = parallel._executor.shards
    return {(p.name, tuple(shards.boxes(p))): local(shards.model.get_parameter(p.name)) for p in shards.held}


@pytest.mark.parametrize("layout", LAYOUTS, ids=label)
def test_replicas_stay_bit_identical(layout):
    first = {}
    replicas = 0
    for parts in run_ranks(world_size(layout), _train_and_list_parts, layout):
        for key, values in parts.items():
            replicas += key in first
            assert torch.equal(first.setdefault(key, values), values), key[0]
    assert replicas


def _compare_recomputed(layout):
    found = []
    for recompute in (0.0, 1.0):
        parallel = _noisy(layout, Options(recompute=recompute))
        losses = [float(parallel.forward_backward(share_of(zoo.batch_for(WHISPER), parallel))) for _ in range(2)]
        assert losses[0] != losses[1]
        found.append(whole_gradients(parallel))
    assert_close(*found, "recomputed", tolerance=1e-6)


@pytest.mark.parametrize("layout", LAYOUTS, ids=label)
def test_recomputation_changes_no_gradient(layout):
    run_ranks(world_size(layout), _compare_recomputed, layout)


def _masks(layout):
    parallel = sw.parallelize(zoo.build("T5EncoderModel", dropout_rate=0.5), layout)
    block = parallel.module.encoder.block[1].layer[-1]
    masks = {}
    for name, dropout in (("hidden units", block.DenseReluDense.dropout), ("residual", block.dropout)):
        dropout.register_forward_pre_hook(spy(lambda _, args: torch.ones_like(args[0])))
        dropout.register_forward_hook(spy(lambda _, __, out, name=name: masks.update({name: out.detach() == 0})))
    parallel.forward_backward(zoo.batch_for("T5EncoderModel", length=8), zoo.hidden_loss)
    return masks


@pytest.mark.parametrize(
    ("layout", "shared"),
    [(Layout(tp=2), {"residual"}), (Layout(tp=2, sequence_parallel=True), set()), (Layout(dp=2), set())],
    ids=label,
)
def test_masks_are_equal_on_replicated_tensors_and_differ_on_split_ones(layout, shared):
    first, second = run_ranks(2, _masks, layout)
    assert {name for name in first if torch.equal(first[name], second[name])} == shared
    assert all(0.4 < mask.float().mean() < 0.6 for mask in first.values())


def _compare_with_layers_removed(layout):
    parallel = sw.parallelize(zoo.build(WHISPER, encoder_layerdrop=0.5, decoder_layerdrop=0.5), layout)
    seen = set()
    for step in range(4):
        batch = zoo.batch_for(WHISPER, step)
        loss = parallel.forward_backward(share_of(batch, parallel))
        found = whole_gradients(parallel)
        stock = zoo.build(WHISPER)
        for name in ("encoder", "decoder"):
            stack = stock.model.get_submodule(name)
            kept = [i for i in range(3) if found[f"model.{name}.layers.{i}.fc1.weight"] is not None]
            stack.layers = torch.nn.ModuleList(stack.layers[i] for i in kept)
            seen.add((name, *kept))
        assert_close({"loss": loss}, {"loss": oracle_loss(stock, batch | {"use_cache": False}).detach()}, "LayerDrop")
        parallel.module.zero_grad()
    assert len(seen) > 3


@pytest.mark.parity
def test_layerdrop_skips_whole_layers_for_the_whole_batch():
    run_ranks(4, _compare_with_layers_removed, Layout(pp=2, dp=2, zero=0))


@pytest.mark.parity
def test_layerdrop_spares_a_stack_in_evaluation_mode():
    stock = zoo.build(WHISPER)
    batch = zoo.batch_for(WHISPER)
    parallel = sw.parallelize(zoo.build(WHISPER, encoder_layerdrop=1.0))
    parallel.module.model.encoder.eval()
    assert_close({"loss": parallel.forward_backward(batch)}, {"loss": oracle_loss(stock, batch).detach()}, "LayerDrop")


def _draw():
    return torch.rand(()).item(), np.random.rand(), random.random()


def _draws_of_a_users_forward(layout, folder):
    """What the model's own code draws before and after its embedding, and in its layers, and what the loop draws."""
    model = zoo.build("BertForMaskedLM", hidden_dropout_prob=0.2)
    layers = {layer.output.dropout: index for index, layer in enumerate(model.bert.encoder.layer)}
    names = {model.bert: "before", model.bert.encoder: "after", **layers}
    found = {}

    def drawing(inner):
        @functools.wraps(inner)
        def forward(self, *args, **kwargs):
            if self in names:
                found[names[self]] = _draw()
            return inner(self, *args, **kwargs)

        return forward

    for kind in set(map(type, names)):  # As if they were the user's classes. This process ends with the test.
        kind.forward = drawing(kind.forward)
    transformers.set_seed(3)
    parallel = sw.parallelize(model, layout)
    optimizer = torch.optim.SGD(parallel.parameter_groups(), lr=0.0)

    def step():
        found.clear()
        parallel.forward_backward(share_of(zoo.batch_for("BertForMaskedLM"), parallel))
        return dict(found)

    transformers.set_seed(4)
    first = step()
    in_the_loop = _draw()
    transformers.set_seed(4)
    assert in_the_loop == _draw()
    parallel.save_checkpoint(folder, optimizer)
    second = step()
    assert not {*first["before"]} & {*second["before"]}
    parallel.load_checkpoint(folder, optimizer)
    assert step() == second
    transformers.set_seed(parallel.dp_rank + 10 * torch.distributed.get_rank())
    parallel.eval()
    return first | {"in evaluation mode": step()["before"]}


@pytest.mark.parametrize("axis", ["dp", "tp", "pp", "cp"])
def test_torch_numpy_and_python_draw_alike_on_the_ranks_that_share_a_batch(axis, tmp_path):
    first, second = run_ranks(2, _draws_of_a_users_forward, Layout(**{axis: 2}), tmp_path / "saved")
    for name in ("before", "after", "in evaluation mode"):
        assert [ours == theirs for ours, theirs in zip(first[name], second[name], strict=True)] == [axis != "dp"] * 3
    in_layers = [each for found in (first, second) for name in found if isinstance(name, int) for each in found[name]]
    assert len(set(in_layers)) == len(in_layers) // (2 if axis == "tp" else 1)


@pytest.mark.parity
def test_a_recomputed_layer_draws_again_what_it_drew():
    found = []
    for recompute in (0.0, 1.0):
        model = zoo.build("LlamaForCausalLM")
        for layer in model.model.layers:
            layer.mlp.act_fn.forward = lambda hidden: hidden.sin() * sum(_draw())
        parallel = sw.parallelize(model, options=Options(recompute=recompute, self_check=False))
        parallel.forward_backward(zoo.batch_for("LlamaForCausalLM"))
        found.append(whole_gradients(parallel))
    assert_close(*found, "recomputed", tolerance=1e-6)
