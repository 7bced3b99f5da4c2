"""Modules that are no transformers models, under dp. The oracle is the module in one process, on the global batch."""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import shardwright as sw
from shardwright import Layout, Options
from shardwright.errors import DataError, ModelError, PolicyError
from shardwright.parallel.checkpoint.shards import local
from shardwright.parallel.layout import world_size
from shardwright.parallel.step import gathered
from tests.marks import slow
from tests.parallel import modules
from tests.parity import assert_close, gradients, label, share_of, spy, weights, whole_gradients
from tests.ranks import run_ranks

DP = Layout(dp=2)


def _squares(outputs, batch):
    return (outputs - batch["y"]).square().sum(), batch["y"].numel()


def _denoising(outputs, batch):
    return F.mse_loss(outputs.sample, batch["noise"]), 1


CASES = {
    "pairs": (modules.Pairs, modules.pairs, lambda outputs, batch: (modules.contrastive(*outputs), 1)),
    "contrastive": (modules.Contrastive, modules.pairs, None),
    "wrapper": (modules.Wrapper, modules.tokens, None),
    "coupled": (modules.Coupled, modules.pairs, None),
    "routed": (modules.Routed, modules.pairs, _squares),
    "sequential": (modules.sequential, modules.sequences, _squares),
    "unet": (modules.unet, modules.images, _denoising),
}


def _stock_loss(model, batch, loss_fn):
    names = model.forward.__code__.co_varnames[: model.forward.__code__.co_argcount]
    outputs = model(**{name: value for name, value in batch.items() if name in names})
    if loss_fn is None:
        return outputs["loss"] if isinstance(outputs, dict) else getattr(outputs, "loss", outputs)
    total, count = loss_fn(outputs, batch)
    return total / count


def _check(names, layout, options=None, at_once=gathered.AT_ONCE):
    gathered.AT_ONCE = at_once
    for name in names:
        make, batch_of, loss_fn = CASES[name]
        stock = modules.build(make)
        parallel = sw.parallelize(modules.build(make), layout, options)
        optimizers = [torch.optim.SGD(each, lr=0.02) for each in (stock.parameters(), parallel.parameter_groups())]
        for step, rows in enumerate([7, 6, 3]):
            batch = batch_of(rows, step)
            expected = _stock_loss(stock, batch, loss_fn)
            expected.backward()
            loss = parallel.forward_backward(share_of(batch, parallel), loss_fn)
            assert_close({"loss": loss}, {"loss": expected.detach()}, f"{name}, step {step}")
            assert_close(whole_gradients(parallel), gradients(stock), f"{name}, gradients at step {step}")
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        expected = _stock_loss(stock.eval(), batch, loss_fn).detach()
        assert_close({"loss": parallel.eval().loss(share_of(batch, parallel), loss_fn)}, {"loss": expected}, name)
        assert_close(weights(sw.restore(parallel)), weights(stock), f"{name}, weights and buffers")


OWN = [name for name in CASES if name != "unet"]


@pytest.mark.parity
@pytest.mark.parametrize("layout", [DP, slow(Layout(dp=2, zero=0)), slow(Layout(dp=4, replicas=2))], ids=label)
def test_a_module_has_the_gradients_of_one_process(layout):
    run_ranks(world_size(layout), _check, OWN, layout)


@pytest.mark.slow
@pytest.mark.parity
def test_a_diffusers_model_has_the_gradients_of_one_process():
    pytest.importorskip("diffusers")
    run_ranks(2, _check, ["unet"], DP, Options(recompute=0.5))


@pytest.mark.slow
@pytest.mark.parity
def test_large_outputs_may_stay_on_their_ranks_and_recomputing_updates_no_buffer_twice():
    run_ranks(2, _check, ["contrastive", "wrapper", "sequential"], DP, Options(recompute=1.0), 0)


def _check_occasional_mixing():
    for kind in modules.OCCASIONAL:
        models = [modules.build(partial(modules.Around, kind)) for _ in range(2)]
        parallel = sw.parallelize(models[1], DP)
        for step in range(15):  # Call 15 is far from those that are tried as a matter of course.
            batch = modules.pairs(6, step) | {"late": step == 14}
            modules.PHASE = step
            for model in models:
                model.inner.settings.epoch = step
                model.inner.clock.fill_(step)
            expected = models[0](**batch)
            expected.backward()
            loss = parallel.forward_backward(share_of(batch, parallel))
            assert_close({"loss": loss}, {"loss": expected.detach()}, f"{kind.__name__}, step {step}")
        assert_close(whole_gradients(parallel), gradients(models[0]), kind.__name__)


@pytest.mark.slow
@pytest.mark.parity
def test_a_module_that_mixes_rows_only_at_times_has_the_gradients_of_one_process():
    run_ranks(2, _check_occasional_mixing)


def _seen_by(kind):
    parallel = sw.parallelize(modules.build(partial(modules.Around, kind)), DP)
    seen = []
    parallel.module.inner.inner.register_forward_pre_hook(spy(lambda _, args: seen.append(len(args[0]))))
    modules.BOARD.clear()
    for step in range(3):
        seen.clear()
        parallel.forward_backward(share_of(modules.pairs(10, step) | {"late": False}, parallel))
    return seen, modules.BOARD.get("rows")


def test_a_module_is_not_tried_again_while_nothing_changes():
    assert run_ranks(2, _seen_by, modules.BySetting) == [([5], None)] * 2


@pytest.mark.parametrize("kind", [modules.ByPythonsChance, modules.ByTorchsChance])
def test_a_module_that_leaves_its_course_to_chance_gets_the_global_batch(kind):
    assert [rows for _, rows in run_ranks(2, _seen_by, kind)] == [10, 10]


def _check_sharing():
    for name, path in (("contrastive", "tower.blocks.1.inner.0"), ("wrapper", "body.layers.1.mlp")):
        make, batch_of, loss_fn = CASES[name]
        model = modules.build(make)
        size = sum(each.numel() for each in model.parameters())
        parallel = sw.parallelize(model, DP)
        assert sum(local(each).numel() for each in model.parameters()) < 0.55 * size
        seen = []
        first = model.get_submodule(path.replace(".1.", ".0."))

        def look(_, args, first=first, seen=seen):
            is_cut = all(local(each).numel() < each.numel() for each in first.parameters())
            seen.append((len(args[0]), is_cut))

        model.get_submodule(path).register_forward_pre_hook(spy(look))
        parallel.forward_backward(share_of(batch_of(10, 0), parallel), loss_fn)
        assert seen[-1] == (5, True)


def test_a_rank_runs_its_own_rows_with_one_layer_gathered_at_a_time():
    run_ranks(2, _check_sharing)


def _check_saving(folder):
    def start(layout):
        model = modules.build(lambda: modules.Tower(dropout=0.3))
        model.blocks[2].inner[0].weight = model.blocks[0].inner[0].weight
        parallel = sw.parallelize(model, layout)
        return parallel, torch.optim.AdamW(parallel.parameter_groups(), lr=0.01)

    def step(parallel, optimizer):
        loss = parallel.forward_backward(share_of(modules.pairs(6, 0), parallel), _squares)
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": loss}

    first = start(DP)
    step(*first)
    first[0].save_checkpoint(folder / "checkpoint", first[1])
    second = start(Layout(dp=2, zero=0))
    second[0].load_checkpoint(folder / "checkpoint", second[1])
    assert_close(step(*second), step(*first), "resumed")
    first[0].save_pretrained(folder / "saved")
    assert step(*first)["loss"].isfinite()
    loaded = modules.Tower()
    loaded.load_state_dict(load_file(folder / "saved" / "model.safetensors"))
    assert_close(weights(loaded), weights(sw.restore(second[0])), "saved")


def test_a_module_resumes_under_another_layout_and_saves_its_state_dict(tmp_path):
    run_ranks(2, _check_saving, tmp_path)


def _check_unet_saves(folder):
    stock = modules.build(modules.unet)
    sw.parallelize(modules.build(modules.unet), DP).save_pretrained(folder)
    assert_close(weights(type(stock).from_pretrained(folder)), weights(stock), "saved", 0)


@pytest.mark.slow
def test_a_diffusers_model_saves_itself(tmp_path):
    pytest.importorskip("diffusers")
    run_ranks(2, _check_unet_saves, tmp_path)


class _Either(nn.Module):
    """It hides from the search for layers that a rank may skip them."""

    def __init__(self):
        super().__init__()
        self.tower = modules.Tower().eval()

    def forward(self, x):
        return self.run(x)

    def run(self, x):
        return self.tower(x) if dist.get_rank() else x * self.tower.norm.weight


class _Collecting(modules.Block):
    def forward(self, x):
        modules.BOARD.setdefault("penalties", []).append(x.mean())
        return super().forward(x)


def _check_refusals():
    parallel = sw.parallelize(modules.build(modules.Pairs), DP)
    with pytest.raises(DataError, match=r"'x' cannot be joined: it is \[2, 12\], \[2, 11\]"):
        parallel.forward_backward({"x": torch.ones(2, 12 - dist.get_rank())}, _squares)
    for value in (0.3 * dist.get_rank(), torch.tensor(dist.get_rank())):
        with pytest.raises(DataError, match="'mix' does not go by row"):
            parallel.forward_backward({**modules.pairs(2, 0), "mix": value}, _squares)
    with pytest.raises(ModelError, match="_Collecting collects tensors outside the module"):
        sw.parallelize(_Collecting(), DP).forward_backward(modules.pairs(4, 0), _squares)


def test_rows_of_other_lengths_and_tensors_that_pile_up_elsewhere_are_refused():
    run_ranks(2, _check_refusals)


def _check_divergence():
    batch = modules.pairs(4, 0)
    assert sw.parallelize(_Either(), Layout(dp=2, zero=2)).forward_backward([batch], _squares).isfinite()
    with pytest.raises(ModelError, match=r"ran different layers.*zero=2"):
        sw.parallelize(_Either(), DP).forward_backward([batch], _squares)


def test_ranks_that_run_different_layers_are_refused_and_the_advice_works():
    run_ranks(2, _check_divergence)


@pytest.mark.parametrize("axis", ["tp", "pp", "cp"])
def test_other_axes_are_refused(axis):
    with pytest.raises(PolicyError, match=f"Wrapper is not a transformers model, so it cannot be split by {axis}=2"):
        sw.parallelize(modules.Wrapper(), Layout(**{axis: 2}))


def test_a_module_in_bf16_trains_in_fp32():
    parallel = sw.parallelize(modules.build(modules.Contrastive).bfloat16())
    expected = modules.build(modules.Contrastive).bfloat16().float()(**modules.pairs(4, 0))["loss"].detach()
    assert_close({"loss": parallel.forward_backward(modules.pairs(4, 0))}, {"loss": expected}, "the loss")


def _run_example(code):
    exec(code, names := {})
    torch.manual_seed(0)
    return float(names["loss"]), float(names["Pairs"]()(*torch.randn(2, 16, 8)).detach())


def test_the_manuals_example_has_the_loss_that_it_states():
    page = (Path(__file__).parents[3] / "docs/training/modules.md").read_text(encoding="utf-8")
    code = page.split("```python\n")[1].partition("```")[0]
    for found, expected in run_ranks(2, _run_example, code):
        assert found == pytest.approx(expected)
        assert f"# {found:.4f} on both ranks" in code


class _Counting(modules.Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_a_checkpoint_has_a_modules_extra_state(tmp_path):
    first, second = sw.parallelize(_Counting()), sw.parallelize(_Counting())
    first.forward_backward(modules.pairs(4, 0), _squares)
    first.save_checkpoint(tmp_path / "checkpoint", torch.optim.SGD(first.parameter_groups()), "mine")
    assert second.load_checkpoint(tmp_path / "checkpoint", torch.optim.SGD(second.parameter_groups())) == "mine"
    assert second.module.calls == 1
