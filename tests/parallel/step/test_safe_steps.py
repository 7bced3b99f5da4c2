"""Idioms of post-training that must give the stock gradients, or an error that says what to do."""

import copy
import logging
import pickle

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

import shardwright as sw
from shardwright import Layout, Options
from shardwright.parallel.layers.cross_entropy import Slicing, sliced_cross_entropy
from shardwright.parallel.layout import world_size
from tests import zoo
from tests.parity import assert_close, gradients, label, reference_cross_entropy, share_of, weights, whole_gradients
from tests.ranks import run_ranks

LLAMA = "LlamaForCausalLM"
TWO_RANKS = [Layout(tp=2), Layout(pp=2), Layout(dp=2)]


def pair(layout=None, name=LLAMA, options=None):
    stock = zoo.build(name)
    return stock, sw.parallelize(copy.deepcopy(stock), layout, options)


def count(*batches):
    return sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in batches)


def assert_same_step(parallel, loss, stock, expected):
    expected.backward()
    assert_close({"loss": loss}, {"loss": expected.detach()}, "the loss")
    assert_close(whole_gradients(parallel), gradients(stock), "the gradients")
    stock.zero_grad()
    parallel.module.zero_grad()


def _in_batch_negatives(outputs, batch):
    first, second = outputs.logits[:, 1].chunk(2)
    return F.cross_entropy(first @ second.T / 50, torch.arange(len(first)), reduction="sum"), len(first)


def _compare_rows(layout):
    stock, parallel = pair(layout)
    batch = zoo.batch_for(LLAMA, rows=4, seed=parallel.dp_rank)
    every = [zoo.batch_for(LLAMA, rows=4, seed=rank) for rank in range(parallel.dp_size)]
    expected = sum(_in_batch_negatives(stock(**each), each)[0] for each in every) / (2 * len(every))
    assert_same_step(parallel, parallel.forward_backward(batch, _in_batch_negatives), stock, expected)


def _lists(layout):
    """The ranks' lists differ in length, and the microbatches in their rows and their length."""
    stock, parallel = pair(layout, options=Options(recompute=0.5))
    every = [zoo.batch_for(LLAMA, seed, rows, length) for seed, (rows, length) in enumerate([(3, 7), (1, 9), (3, 4)])]
    expected = sum(stock(**each).loss * count(each) for each in every) / count(*every)
    assert_same_step(parallel, parallel.forward_backward(every[parallel.dp_rank :: parallel.dp_size]), stock, expected)


def _own_parameters(layout):
    stock, parallel = pair(layout, "LlamaModel")
    batch = zoo.batch_for("LlamaModel")
    del batch["input_ids"]
    torch.manual_seed(1)
    theirs = torch.nn.ModuleDict({"prompt": torch.nn.Embedding(7, 36), "head": torch.nn.Linear(36, 3)})
    ours = copy.deepcopy(theirs)

    def inputs(own):
        return {**batch, "inputs_embeds": own["prompt"].weight + torch.arange(zoo.ROWS)[:, None, None]}

    def loss_of(own):
        return lambda outputs, rows: (own["head"](outputs.last_hidden_state).sin().sum(), rows["attention_mask"].sum())

    for _ in range(2):  # They accumulate too.
        torch.div(*loss_of(theirs)(stock(**inputs(theirs)), batch)).backward()
        parallel.forward_backward(share_of(inputs(ours), parallel), loss_of(ours))
    assert_close(gradients(ours), gradients(theirs), "the caller's")
    assert_close(whole_gradients(parallel), gradients(stock), "the model's")


def _accumulate(layout):
    stock, parallel = pair(layout)
    every = [zoo.batch_for(LLAMA, seed, rows) for seed, rows in enumerate([5, 2])]
    items = {"num_items_in_batch": torch.tensor(count(*every))}
    loss = sum(parallel.forward_backward(share_of(each, parallel) | items) for each in every)
    joint = {name: torch.cat([each[name] for each in every]) for name in every[0]}
    assert_same_step(parallel, loss, stock, stock(**joint).loss)
    if parallel.dp_size > 1:
        with pytest.raises(sw.DataError, match="count over all ranks"):
            parallel.forward_backward(every[0] | {"num_items_in_batch": 9 + parallel.dp_rank})


def _packed(layout):
    stock, parallel = pair(layout)
    documents = [{"input_ids": list(range(start, start + length))} for start, length in ((3, 4), (50, 7), (90, 2))]
    ids = [torch.tensor([each["input_ids"]]) for each in documents]
    apart = sum(stock(input_ids=each, labels=each).loss * (each.shape[1] - 1) for each in ids) / 10
    for positions in (True, False):
        collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_position_ids=positions)
        batch = collate(documents)
        for found in (parallel(**batch).loss, parallel.loss(batch), parallel.forward_backward(batch)):
            assert_close({"loss": found}, {"loss": apart.detach()}, "the loss")


def _different_batches(layout):
    _, parallel = pair(layout)
    batch = zoo.batch_for(LLAMA, dist.get_rank())
    for use in (parallel.forward_backward, parallel.loss, lambda b: parallel(**b), lambda b: parallel.generate(**b)):
        with pytest.raises(sw.DataError, match="Ranks 0 and 1 have the same dp_rank"):
            use(batch)


class Clipping(torch.optim.Adam):
    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        super().step()


def _optimisers(layout):
    model = zoo.build(LLAMA)
    early = torch.optim.SGD(model.parameters(), lr=0.1)
    parallel = sw.parallelize(model, layout)
    parallel.forward_backward(zoo.batch_for(LLAMA))
    with pytest.raises(sw.OptionError, match="Make the optimiser afterwards"):
        early.step()
    matrices = [parameter for parameter in parallel.parameter_groups()[0]["params"] if parameter.ndim == 2]
    with pytest.raises(sw.OptionError, match="clip outside it"):
        Clipping(matrices).step()
    for kind in (torch.optim.AdamW, torch.optim.RMSprop, torch.optim.Adagrad):
        kind(matrices).step()


def _all_idioms(layout):
    for check in (_compare_rows, _lists, _own_parameters, _accumulate, _packed, _optimisers):
        check(layout)
    if layout.dp == 1:
        _different_batches(layout)


@pytest.mark.parametrize("layout", TWO_RANKS, ids=label)
@pytest.mark.quick
@pytest.mark.parity
def test_each_idiom_gives_the_stock_numbers_or_an_error(layout):
    run_ranks(2, _all_idioms, layout)


@pytest.mark.parametrize(
    "layout", [Layout(tp=2, pp=2, sequence_parallel=True), Layout(pp=2, schedule="interleaved")], ids=label
)
@pytest.mark.parity
def test_a_list_of_microbatches_of_several_lengths_goes_through_a_pipeline(layout):
    run_ranks(world_size(layout), _lists, layout)


def test_loss_fn_sees_each_microbatch_if_the_layout_asks_for_them():
    seen = []
    pair(Layout(microbatches=2))[1].loss(zoo.batch_for(LLAMA), lambda o, b: (seen.append(len(o.logits)) or o.loss, 1))
    assert seen == [3, 2]


def _call(parallel, finite, **extra):
    parallel.forward_backward(zoo.batch_for(LLAMA) | extra, lambda o, _: (o.loss * (1 if finite else torch.nan), 5))


@pytest.mark.parametrize("extra", [{}, {"num_items_in_batch": 20}], ids=["uncounted", "counted"])
@pytest.mark.parametrize("bad", [(0, 0), (1, 0), (1, 2), (1, 3)])
def test_one_call_that_is_not_finite_skips_its_whole_step_and_no_other(bad, extra):
    _, parallel = pair()
    optimizer = torch.optim.SGD(parallel.parameter_groups(), lr=0.1)
    moved = []
    for step in range(3):  # This loop never asks whether a step was skipped.
        before = copy.deepcopy(weights(parallel.module))
        for call in range(4):
            _call(parallel, (step, call) != bad, **extra)
        optimizer.step()
        optimizer.zero_grad()
        moved.append(not all(map(torch.equal, before.values(), weights(parallel.module).values())))
    assert moved == [step != bad[0] for step in range(3)]


def test_skipped_holds_to_the_end_of_a_step_and_a_loop_may_continue_past_it():
    _, parallel = pair()
    seen = []
    for finite in (True, True, False, True, True):
        _call(parallel, finite, num_items_in_batch=20)
        seen.append(parallel.skipped)
    assert seen == [False, False, True, True, False]
    for finite in (False, True):
        _call(parallel, finite)
        assert parallel.skipped != finite


def _set_to_none(optimizer, module):
    for parameter in module.parameters():
        parameter.grad = None


@pytest.mark.parametrize(
    "end",
    [
        lambda optimizer, _: optimizer.zero_grad(),
        lambda optimizer, _: optimizer.zero_grad(set_to_none=False),
        lambda optimizer, _: optimizer.step(),
        lambda _, module: module.zero_grad(),
        _set_to_none,
    ],
)
def test_a_step_that_is_left_at_a_bad_call_costs_no_other(end):
    _, parallel = pair()
    optimizer = torch.optim.SGD(parallel.parameter_groups(), lr=0.1)
    _call(parallel, False, num_items_in_batch=20)
    end(optimizer, parallel.module)
    _call(parallel, True, num_items_in_batch=20)
    assert not parallel.skipped


@pytest.mark.parametrize("items", [20, 3], ids=["a count", "a mere divisor"])
def test_a_skipped_step_is_not_ended_by_a_logger_or_another_optimiser(items):
    _, parallel = pair()
    other = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
    for _ in range(2):  # This step is given up, and must not count towards the next.
        _call(parallel, True, num_items_in_batch=items)
    parallel.module.zero_grad(set_to_none=False)
    for finite in (False, True, True, True):
        _call(parallel, finite, num_items_in_batch=items)
        other.step()
        other.zero_grad()
        if items == 20:
            assert all(parameter.grad is None for parameter in parallel.module.parameters())
    assert parallel.skipped


def test_an_optimiser_that_was_made_first_trains_if_its_parameters_stay():
    model = zoo.build(LLAMA)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    before = model.lm_head.weight.clone()
    sw.parallelize(model).forward_backward(zoo.batch_for(LLAMA))
    optimizer.step()
    assert not torch.equal(model.lm_head.weight, before)


def test_a_loss_that_reaches_no_parameter_is_an_error():
    model = peft.get_peft_model(zoo.build(LLAMA), peft.LoraConfig(target_modules=["q_proj"]))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    if getattr(model.get_base_model(), "_require_grads_hooks", None):
        model.disable_input_require_grads()
    with pytest.raises(sw.ModelError, match="use_reentrant=False"):
        sw.parallelize(model).forward_backward(zoo.batch_for(LLAMA))


def test_the_model_cannot_be_changed_afterwards(tmp_path):
    _, parallel = pair()
    with pytest.raises(sw.ModelError, match="before parallelize"):
        parallel.module.resize_token_embeddings(300)
    parallel.module.lm_head = torch.nn.Linear(36, 300)
    for use in (lambda: parallel.forward_backward(zoo.batch_for(LLAMA)), lambda: parallel.save_pretrained(tmp_path)):
        with pytest.raises(sw.ModelError, match=r"lm_head\.bias has been added"):
            use()


@pytest.mark.parametrize(
    ("ids", "message"),
    [(torch.ones(2, 0).long(), "rows are empty"), (torch.ones(4).long(), r"input_ids\[None\]"), ([[1, 2]], "'pt'")],
)
def test_a_batch_of_the_wrong_form_says_what_to_do(ids, message):
    _, parallel = pair()
    for use in (parallel.forward_backward, lambda batch: parallel(**batch)):
        with pytest.raises(sw.DataError, match=message):
            use({"input_ids": ids, "labels": ids})


def test_other_misuses_say_what_to_do(tmp_path):
    _, parallel = pair()
    loss = parallel.forward_backward(zoo.batch_for(LLAMA))
    with pytest.raises(sw.ModelError, match="adds the gradients by itself"):
        loss.backward()
    assert b"shardwright" not in pickle.dumps(loss)
    with pytest.raises(sw.OptionError, match="max_norm must be 0 or more"):
        parallel.clip_grad_norm_(-1)
    with pytest.raises(sw.ModelError, match="parallel_trainer"):
        transformers.Trainer(parallel, transformers.TrainingArguments(tmp_path, use_cpu=True))


def test_a_token_that_most_rows_have_does_not_overflow_fp16():
    torch.manual_seed(0)
    hidden = torch.randn(2670, 8) + 50
    labels = torch.randint(9, (2670,)).masked_fill(torch.rand(2670) < 0.57, 3)
    weight = (torch.randn(9, 8) / 100).requires_grad_()
    with torch.autocast("cpu", torch.float16):
        loss = sliced_cross_entropy(hidden, weight, None, labels, Slicing())
    found, expected = (
        torch.autograd.grad(each, weight)[0] for each in (loss, reference_cross_entropy(hidden, weight, None, labels))
    )
    assert expected.abs().max() > torch.finfo(torch.float16).max
    assert_close({"": found}, {"": expected}, "the head's gradient", 2e-3)


class Runs:
    def __reduce__(self):
        return print, ("code ran",)


def test_a_pickled_model_is_read_safely_with_its_spare_weights_named(tmp_path, caplog, monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger("shardwright"), "propagate", True)
    stock = zoo.build(LLAMA)
    stock.config.architectures = [LLAMA]
    stock.config.save_pretrained(tmp_path)
    saved = weights(stock)
    norm = saved["model.norm.weight"]
    torch.save(saved | {"value_head.weight": norm}, tmp_path / "pytorch_model.bin")
    found = weights(sw.ParallelModel.from_pretrained(tmp_path).module)
    assert_close({name: found[name] for name in saved}, saved, "the weights", 0)
    assert "does not use: value_head.weight" in caplog.text
    torch.save({"model.norm.weight": Runs()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(sw.ModelError, match="more than tensors"):
        sw.ParallelModel.from_pretrained(tmp_path)
    assert "code ran" not in capsys.readouterr().out


def test_saving_takes_a_type_and_a_home_folder_and_keeps_an_adapter(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    stock = zoo.build(LLAMA)
    parallel = sw.parallelize(peft.get_peft_model(copy.deepcopy(stock), peft.LoraConfig(target_modules=["q_proj"])))
    parallel.save_pretrained("~/m")
    parallel.save_pretrained("~/m", merge_lora=True, dtype="bf16")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "m")
    assert saved.dtype == torch.bfloat16
    assert_close(weights(saved), weights(stock.bfloat16()), "the weights", 0)
    assert peft.PeftModel.from_pretrained(stock, tmp_path / "m" / "adapter").peft_config["default"].r == 8
    with pytest.raises(sw.OptionError, match="dtype must be"):
        parallel.save_pretrained("~/m", dtype=torch.int8)
