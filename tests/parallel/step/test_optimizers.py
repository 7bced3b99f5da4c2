"""Optimisers that need whole matrices give one process's update under every layout."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from transformers.optimization import Adafactor, AdafactorSchedule

import shardwright as sw
from shardwright import Layout
from shardwright.parallel.layout import world_size
from shardwright.parallel.optim import stewards
from shardwright.parallel.optim.trial import Needs
from shardwright.parallel.step import overlap
from tests import zoo
from tests.marks import slow
from tests.parallel.hf_trainer.test_checkpoints import make, saved
from tests.parity import assert_close, core, gradients, label, oracle_loss, share_of, weights, whole_gradients
from tests.ranks import run_ranks

LLAMA = "LlamaForCausalLM"


class Counting(torch.optim.Optimizer):
    """It normalises each gradient, counts its steps outside its state, and takes gradients for granted."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "steps": 0})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["steps"] += 1
            for parameter in group["params"]:
                parameter -= group["lr"] * parameter.grad / parameter.grad.norm() / (group["steps"] + self.calls)


class Hybrid(torch.optim.Optimizer):
    """A word in each group says whether it normalises the gradients. Its last group does not."""

    def __init__(self, model):
        first, *rest = model.parameters()
        super().__init__([{"params": rest, "rule": "normalised"}, {"params": [first], "rule": "plain"}], {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * parameter.grad / (1 if group["rule"] == "plain" else parameter.grad.norm())


class Listing(torch.optim.Optimizer):
    """Its state is a list of tensors, as Shampoo's is."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            recent = self.state[parameter].setdefault("recent", [])
            recent[:] = [*recent[-1:], parameter.grad.clone()]
            parameter -= self.param_groups[0]["lr"] * sum(recent)


class Joined(torch.optim.Optimizer):
    """Muon and AdamW as one optimiser, as a Trainer needs."""

    def __init__(self, model):
        self.parts = _muon(model)

    @property
    def param_groups(self):
        return [group for part in self.parts for group in part.param_groups]

    def state_dict(self):
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, saved):
        for part, state in zip(self.parts, saved["parts"], strict=True):
            part.load_state_dict(state)

    def step(self, closure=None):
        for part in self.parts:
            part.step()


def _muon(model):
    hidden = [p for name, p in model.named_parameters() if p.ndim == 2 and "embed" not in name and "head" not in name]
    others = [p for p in model.parameters() if p not in set(hidden)]
    return [torch.optim.Muon(hidden, lr=0.02), torch.optim.AdamW(others, lr=0.01, eps=1e-3)]


def _bitsandbytes():
    return pytest.importorskip("bitsandbytes")


def _eight_bits(model):
    manager = _bitsandbytes().optim.GlobalOptimManager.get_instance()
    manager.initialize()
    manager.register_module_override(model.get_input_embeddings(), "weight", {"optim_bits": 32})
    return [_bitsandbytes().optim.AdamW8bit(model.parameters(), lr=0.01, min_8bit_size=500)]


KINDS = {
    "muon": _muon,
    "torch's adafactor": lambda model: [torch.optim.Adafactor(model.parameters(), weight_decay=0.1)],
    "transformers' adafactor": lambda model: [Adafactor(model.parameters(), beta1=0.9)],
    "8-bit adam": _eight_bits,
    "bitsandbytes in 32 bits": lambda model: [_bitsandbytes().optim.AdamW(model.parameters())],
    "listing": lambda model: [Listing(model.parameters())],
    "hybrid": lambda model: [Hybrid(model)],
    "counting": lambda model: [Counting(model.parameters())],
}


def _step_both(stock, parallel, optimizers, name, step):
    """The stock model gets our gradients: Muon's bf16, and 8-bit codes, would magnify their rounding."""
    batch = zoo.batch_for(name, step)
    oracle_loss(stock, batch).backward()
    parallel.forward_backward(share_of(batch, parallel))
    found = whole_gradients(parallel)
    assert_close(found, gradients(stock), f"gradients at step {step}")
    for path, parameter in stock.named_parameters():
        parameter.grad = found[path]
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def _same_updates(name, layouts, kinds):
    overlap.BUCKET = 3000  # So that there are several turns.
    for layout in layouts:
        for kind in kinds:
            stock = zoo.build(name)
            parallel = sw.parallelize(copy.deepcopy(stock), layout, sw.Options(self_check=False))
            ours = KINDS[kind](core(parallel.module))
            optimizers = [*ours, *KINDS[kind](stock)]
            if kind == "8-bit adam":  # Each call has reset bitsandbytes' one manager.
                ours[0].mng.register_module_override(
                    parallel.module.get_input_embeddings(), "weight", {"optim_bits": 32}
                )
            for step in range(3):
                _step_both(stock, parallel, optimizers, name, step)
            assert_close(weights(sw.restore(parallel)), weights(stock), f"{kind}, {label(layout)}", tolerance=0)


@pytest.mark.parametrize(
    ("name", "layouts", "kinds"),
    [
        (LLAMA, [Layout(dp=2)], ["torch's adafactor", "counting"]),
        (LLAMA, [Layout(tp=2)], ["hybrid"]),
        slow(LLAMA, [Layout(dp=2)], ["bitsandbytes in 32 bits"]),
        slow(LLAMA, [Layout(cp=2)], ["transformers' adafactor"]),
        slow(LLAMA, [Layout(tp=2, dp=2), Layout(tp=4), Layout(dp=4, replicas=2)], ["8-bit adam"]),
        slow("GPT2LMHeadModel", [Layout(tp=2, pp=2), Layout(pp=2, dp=2, schedule="zbv")], ["muon"]),
        slow("MixtralForCausalLM", [Layout(dp=2, ep=2, tp=2), Layout(dp=4, ep=2)], ["transformers' adafactor"]),
    ],
)
@pytest.mark.parity
def test_the_update_is_one_processs_to_the_bit(name, layouts, kinds):
    run_ranks(world_size(layouts[0]), _same_updates, name, layouts, kinds)


def _state_sizes(layout):
    parallel = sw.parallelize(zoo.build(LLAMA), layout)
    muon, _ = _muon(parallel.module)
    parallel.forward_backward(share_of(zoo.batch_for(LLAMA), parallel))
    muon.step()
    return sum(state["momentum_buffer"].numel() for state in muon.state.values())


def _all_state_sizes():
    return [_state_sizes(layout) for layout in (Layout(tp=2), Layout(dp=2), Layout(dp=2, zero=0))]


def test_each_rank_steps_half_of_the_matrices():
    whole = sum(each.numel() for each in _muon(zoo.build(LLAMA))[0].param_groups[0]["params"])
    assert run_ranks(2, _all_state_sizes) == [[whole // 2] * 3] * 2


def _resumed(folder, kinds, layouts):
    for index, kind in enumerate(kinds):
        stock = zoo.build(LLAMA)
        theirs = KINDS[kind](stock)
        for step, layout in enumerate(layouts):
            parallel = sw.parallelize(zoo.build(LLAMA), layout)
            ours = KINDS[kind](parallel.module)
            if step:
                parallel.load_checkpoint(folder / f"{index}-{step}", ours)
            elif kind == "8-bit adam":
                ours[0].mng.register_module_override(stock.get_input_embeddings(), "weight", {"optim_bits": 32})
            _step_both(stock, parallel, [*ours, *theirs], LLAMA, step)
            parallel.save_checkpoint(folder / f"{index}-{step + 1}", ours)
        assert_close(weights(sw.restore(parallel)), weights(stock), kind, tolerance=0)


@pytest.mark.parametrize("kinds", [["muon"], slow([*list(KINDS)[1:4], "listing"])])
@pytest.mark.parity
def test_the_state_resumes_under_another_layout(kinds, tmp_path):
    run_ranks(2, _resumed, tmp_path, kinds, [Layout(dp=2), Layout(tp=2), Layout(pp=2), Layout(dp=2, zero=0)])


def _stepped_in_parts(folder):
    def train(steps, layout, load=None, save=None):
        parallel = sw.parallelize(zoo.build(LLAMA), layout)
        optimizer = _eight_bits(parallel.module)[0]
        if load:
            parallel.load_checkpoint(folder / load, optimizer)
        for step in steps:
            parallel.forward_backward(zoo.batch_for(LLAMA, step))
            optimizer.step()
            optimizer.zero_grad()
        if save:
            parallel.save_checkpoint(folder / save, optimizer)
        return weights(sw.restore(parallel))

    with pytest.MonkeyPatch.context() as patch:  # As release 0.2.0 trained.
        patch.setattr(stewards, "needs_of", lambda _: Needs())
        expected = train(range(3), Layout(tp=2))
        train([0], Layout(tp=2), save="first")
    train([1], Layout(tp=2), load="first", save="second")
    assert_close(train([2], Layout(tp=2), load="second"), expected, "resumed", tolerance=0)
    with pytest.raises(sw.StorageError, match="Resume under the layout that wrote it"):
        train([], Layout(dp=2), load="first")


@pytest.mark.slow
def test_a_state_that_was_quantised_part_by_part_goes_on_under_its_own_layout(tmp_path):
    run_ranks(2, _stepped_in_parts, tmp_path)


class Talking(Counting):
    def step(self):
        dist.all_reduce(torch.zeros(1))
        super().step()


class Remembering(Counting):
    def __init__(self, params):
        super().__init__(params)
        self.special = set(params[:2])


class CountingInState(Counting):
    def step(self):
        self.calls = self.state["calls"] = self.state.get("calls", 0) + 1
        super().step()


class Untriable(Counting):
    def step(self, closure=None):
        closure()


def test_the_state_of_another_librarys_optimiser_of_that_name_is_refused(tmp_path):
    parallel = sw.parallelize(zoo.build(LLAMA))
    optimizer = Adafactor(parallel.parameter_groups())
    parallel.forward_backward(zoo.batch_for(LLAMA))
    optimizer.step()
    parallel.save_checkpoint(tmp_path / "saved", optimizer)
    with pytest.raises(sw.StorageError, match="another kind of Adafactor"):
        parallel.load_checkpoint(tmp_path / "saved", torch.optim.Adafactor(parallel.parameter_groups()))


def _refusals():
    parallel = sw.parallelize(zoo.build(LLAMA), Layout(tp=2))
    parallel.forward_backward(zoo.batch_for(LLAMA))
    matrices = [each for each in parallel.module.parameters() if each.ndim == 2]
    before = [each.clone() for each in matrices]
    given = torch.optim.Muon(matrices)
    given.state[matrices[0]]["momentum_buffer"] = torch.zeros(zoo.VOCABULARY, 36)
    for optimizer, message in [
        (Untriable(matrices), "a copy of it could not take a step"),
        (Talking(matrices), "shares its work between processes by itself"),
        (Remembering(matrices), "keeps parameters outside its param_groups"),
        (CountingInState(matrices), "cannot take its parameters a few at a time"),
        (torch.optim.Muon(matrices[dist.get_rank() :]), "Only some ranks have given model.embed_tokens.weight"),
        (given, "Its state_dict is only that rank's share"),
    ]:
        with pytest.raises(sw.OptionError, match=message):
            optimizer.step()
    assert all(map(torch.equal, matrices, before))


def test_an_optimiser_that_would_step_wrongly_is_refused_before_it_moves_a_weight():
    run_ranks(2, _refusals)


def _closure_and_hooks():
    stock = zoo.build(LLAMA)
    parallel = sw.parallelize(copy.deepcopy(stock), Layout(tp=2))
    batch = zoo.batch_for(LLAMA)
    extras = [torch.nn.Parameter(torch.ones(2, 2)) for _ in range(2)]
    calls = []

    def stock_closure():
        (loss := oracle_loss(stock, batch)).backward()
        return loss

    def halve_rate(optimizer, *_):
        calls.append(optimizer)
        optimizer.param_groups[0]["lr"] /= 2

    closures = (stock_closure, partial(parallel.forward_backward, batch))
    losses = []
    for model, closure, extra in zip((stock, parallel.module), closures, extras, strict=True):
        extra.grad = torch.eye(2)
        optimizer = torch.optim.Adafactor([*model.parameters(), extra])
        optimizer.register_step_pre_hook(halve_rate)
        losses.append(optimizer.step(closure).item())
    assert len(calls) == 2
    assert math.isclose(*losses, rel_tol=1e-5)
    assert torch.equal(*extras)
    assert_close(weights(sw.restore(parallel)), weights(stock), "weights")


@pytest.mark.parity
def test_a_closure_a_hook_and_a_parameter_of_the_users_own_are_each_used_once():
    run_ranks(2, _closure_and_hooks)


def _trainer(folder, layout, kind, resume=None):
    model = zoo.build(LLAMA, num_hidden_layers=2, intermediate_size=128)
    keywords = {}
    settings = {"per_device_train_batch_size": 4 // (layout.dp if layout else 1), "warmup_steps": 1}
    if kind == "joined":
        keywords["optimizers"] = (Joined(model), None)
    elif kind == "scheduled":
        optimizer = Adafactor(model.parameters())
        keywords["optimizers"] = (optimizer, AdafactorSchedule(optimizer))
    else:
        settings["optim"] = kind
    if "8bit" in kind:
        _bitsandbytes().optim.GlobalOptimManager.get_instance().initialize()
    start = copy.deepcopy(weights(model))
    make(folder, layout, model, keywords, **settings).train(resume and str(resume))
    return {name: weight - start[name] for name, weight in saved(folder / "checkpoint-4").items()}


def _trainers(folder, kind):
    whole = _trainer(folder / "whole", Layout(dp=2), kind)
    others = [Layout(tp=2), Layout(pp=2)]
    return [whole, *(_trainer(folder / label(each), each, kind, folder / "whole/checkpoint-2") for each in others)]


# Rounding to bf16 in Muon, and to codes in 8-bit Adam, magnifies the gradients' own.
@pytest.mark.parametrize(
    ("kind", "tolerance"),
    [("adafactor", 1e-4), slow("scheduled", 1e-4), slow("joined", 3e-2), slow("adamw_bnb_8bit", 1e-2)],
)
@pytest.mark.parity
def test_a_trainer_moves_the_weights_as_the_stock_one_does_and_resumes_under_another_layout(kind, tolerance, tmp_path):
    expected = _trainer(tmp_path / "stock", None, kind)
    for found in run_ranks(2, _trainers, tmp_path, kind)[0]:
        assert_close(found, expected, kind, tolerance)
