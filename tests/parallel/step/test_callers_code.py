"""A step among the caller's own code: a model called within a loss, inputs with a history, and caught errors."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F

import shardwright as sw
from shardwright import Layout, Options
from shardwright.parallel.layout import world_size
from tests import zoo
from tests.marks import slow
from tests.parallel.step.test_safe_steps import LLAMA, pair
from tests.parity import assert_close, check_rank, core, gradients, label, oracle_loss, share_of, whole_gradients
from tests.ranks import run_ranks


def assert_same(parallel, stock, batch, loss_fn=None, stocks_loss_fn=None):
    stock.zero_grad()
    parallel.module.zero_grad()
    (expected := oracle_loss(stock, batch, stocks_loss_fn or loss_fn)).backward()
    assert_close(
        {"loss": parallel.forward_backward(share_of(batch, parallel), loss_fn)}, {"loss": expected.detach()}, ""
    )
    assert_close(whole_gradients(parallel), gradients(core(stock)), "the gradients")


def _reference_within_the_loss(layout):
    adapter = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, r=2)
    stock = peft.get_peft_model(zoo.build(LLAMA), adapter)
    parallel = sw.parallelize(copy.deepcopy(stock), layout, Options(recompute=0.5))

    def against(model, call):
        def loss_fn(outputs, batch):
            with torch.no_grad(), model.disable_adapter():
                reference = call(input_ids=batch["input_ids"][:, :5]).logits
            return (outputs.logits[:, :5] - reference).square().sum(), len(reference)

        return loss_fn

    for rows in (4, 1):
        batch = {"input_ids": zoo.batch_for(LLAMA, rows=rows)["input_ids"]}
        if layout.pp > 1:
            with pytest.raises(sw.ShardwrightError, match="before the step"):
                parallel.forward_backward(batch, against(parallel.module, parallel))
            torch.distributed.destroy_process_group()  # Only the last stage refused, which ends the group.
            return
        assert_same(parallel, stock, batch, against(parallel.module, parallel), against(stock, stock))


def _inputs_with_a_history(layout):
    stock, parallel = pair(layout)
    for rows in (4, 1):
        batch = zoo.batch_for(LLAMA, rows=rows) | {"input_ids": torch.linspace(-9, 9, rows * 35).view(rows, 7, 5).sin()}
        projectors = [projector := torch.nn.Linear(5, 36), copy.deepcopy(projector)]
        for each in projectors:
            each.weight.data = torch.arange(180.0).cos().view(36, 5)
            each.bias.data = torch.zeros(36)
        theirs = dict(batch)
        ours = share_of(batch, parallel)
        stock(inputs_embeds=projectors[0](theirs.pop("input_ids")).tanh(), **theirs).loss.backward()
        parallel.forward_backward({"inputs_embeds": projectors[1](ours.pop("input_ids")).tanh(), **ours})
        assert_close(gradients(projectors[1]), gradients(projectors[0]), "the projector")
    if layout.dp > 1:
        with pytest.raises(sw.DataError, match=r"make it an nn\.Parameter"):
            prompt = torch.ones(7, 36, requires_grad=True)
            parallel.forward_backward({"inputs_embeds": prompt.expand(2, 7, 36), "labels": torch.ones(2, 7).long()})


def _a_rank_with_nothing_to_count(layout):
    def loss_fn(outputs, batch):
        labels = batch["labels"][:, 1:]
        if not (count := int((labels != -100).sum())):
            return outputs.logits.new_zeros(()), 0
        return F.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels, reduction="sum"), count

    stock, parallel = pair(layout)
    batch = zoo.batch_for(LLAMA, rows=2)
    batch["labels"][1] = -100
    assert_same(parallel, stock, batch, loss_fn)


def _a_head_that_only_some_rows_use(layout):
    def loss_fn(outputs, batch):
        total = outputs.prediction_logits.square().mean((1, 2)).sum()
        paired = batch["input_ids"][:, 0] == 5
        return total + outputs.seq_relationship_logits[paired].sum() if paired.any() else total, len(paired)

    stock, parallel = pair(layout, "BertForPreTraining")
    assert_same(parallel, stock, {"input_ids": torch.arange(5, 19).view(2, 7)}, loss_fn)


def _retry_after_a_failed_backward_pass(layout):
    def fail(_):
        raise torch.OutOfMemoryError

    def fail_later(module, inputs, output):
        output.register_hook(fail)

    stock, parallel = pair(layout)
    batch = zoo.batch_for(LLAMA, rows=8)
    for path in ("model.norm", "model.layers.1.mlp"):
        with (
            parallel.module.get_submodule(path).register_forward_hook(fail_later),
            pytest.raises(torch.OutOfMemoryError),
        ):
            parallel.forward_backward(share_of(batch, parallel))
        assert_same(parallel, stock, batch)


def _layers_that_begin_to_train(layout):
    stock = zoo.build(LLAMA)
    model = zoo.build(LLAMA)
    batch = zoo.batch_for(LLAMA)
    model.model.layers.requires_grad_(False)
    parallel = sw.parallelize(model, layout, Options(precision="bf16"))
    parallel.forward_backward(share_of(batch, parallel))
    model.requires_grad_(True).zero_grad()
    parallel.forward_backward(share_of(batch, parallel))
    with torch.autocast("cpu", torch.bfloat16):
        loss = stock(**batch).loss
    loss.backward()
    assert_close(whole_gradients(parallel), gradients(stock), "the gradients", 0.05)


def _a_penalty_on_sharded_parameters(layout):
    _, parallel = pair(layout)
    batch = zoo.batch_for(LLAMA)
    with pytest.raises(sw.DataError, match="leave weight decay to the optimiser"):
        parallel.forward_backward(batch, lambda *_: (sum(p.square().sum() for p in parallel.module.parameters()), 1))


def _masks_by_head_or_by_type_of_layer(layout):
    def by_head(batch):
        rows, length = batch["input_ids"].shape
        mask = torch.arange(9.0 * length**2).sin().view(9, length, length)
        return batch | {"attention_mask": (mask + torch.full((length, length), -1e9).triu(1)).expand(rows, -1, -1, -1)}

    check_rank(LLAMA, layout, inputs=by_head)
    stock, parallel = pair(layout, "Qwen2ForCausalLM", Options(self_check=False))
    mask = torch.ones(7, 7).tril().triu(-2).bool().expand(5, 1, 7, 7)
    assert_same(
        parallel, stock, zoo.batch_for(LLAMA) | {"attention_mask": {"full_attention": mask, "sliding_attention": mask}}
    )


def _each(layout, checks):
    for check in checks:
        check(layout)


ANY = [_reference_within_the_loss, _inputs_with_a_history]
SHARDED = [*ANY, _a_rank_with_nothing_to_count, _a_head_that_only_some_rows_use, _retry_after_a_failed_backward_pass]


@pytest.mark.parametrize(
    ("layout", "checks"),
    [
        (Layout(dp=2), [*SHARDED, _layers_that_begin_to_train, _a_penalty_on_sharded_parameters]),
        slow(Layout(dp=2, zero=2, microbatches=2), SHARDED),
        slow(Layout(dp=2, zero=0), SHARDED),
        slow(Layout(cp=2), [*ANY, _masks_by_head_or_by_type_of_layer]),
        (Layout(tp=2, sequence_parallel=True), ANY),
        (Layout(pp=2), [_inputs_with_a_history]),
        slow(Layout(pp=2), [_reference_within_the_loss]),
    ],
    ids=lambda value: label(value) or str(len(value)),
)
@pytest.mark.parity
def test_each_gives_the_stock_numbers_or_an_error(layout, checks):
    run_ranks(world_size(layout), _each, layout, checks)
