"""A trainer that is given a model's name, or a `ParallelModel`, and never holds the whole model."""

import logging.handlers
import weakref

import peft
import pytest
import torch
import transformers

import shardwright as sw
from shardwright import Layout
from shardwright.parallel.checkpoint.conversions import StoredTensor
from shardwright.parallel.hf_trainer import unread
from tests import zoo
from tests.marks import slow
from tests.parallel.hf_trainer import online, runs
from tests.parity import assert_close, label
from tests.ranks import run_ranks

MODELS = ("LlamaForCausalLM", "GPT2LMHeadModel", "BertForSequenceClassification")
LLAMA, GPT2, BERT = MODELS
# The trainer, the saved model, whether it is given as a `ParallelModel`, and more settings.
CASES = {
    "Trainer": ("Trainer", BERT, False, {}),
    "SFT, sharded": ("SFTTrainer", GPT2, True, dict(lora=True, gradient_checkpointing=True)),
    "Trainer, sharded": ("Trainer", BERT, True, {}),
    "DPO": ("DPOTrainer", GPT2, False, dict(keywords={"ref_model": None})),
    "DPO, sharded": ("DPOTrainer", LLAMA, True, dict(keywords={"ref_model": None})),
    "ORPO": ("ORPOTrainer", GPT2, False, dict(remove_unused_columns=False)),
    "a new head": ("RewardTrainer", LLAMA, False, dict(learning_rate=0.03)),
    "copied tables": ("SFTTrainer", LLAMA, False, dict(lora=True, saved=("lm_head", "embed_tokens"))),
    "settings": (
        "SFTTrainer",
        LLAMA,
        False,
        dict(model_init_kwargs={"attn_implementation": "eager", "rms_norm_eps": 0.1}),
    ),
    "DoRA": ("SFTTrainer", LLAMA, False, dict(keywords={"peft_config": peft.LoraConfig(r=2, use_dora=True)})),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in MODELS:
        zoo.build(name).to(torch.bfloat16 if name == LLAMA else torch.float32).save_pretrained(folder / name)
    return folder


def _watch_reading():
    """The sizes of the whole weights that are in memory, each time that another one is read."""
    alive = weakref.WeakValueDictionary()
    totals = []
    read = StoredTensor.whole

    def whole(*args):
        tensor = read(*args)
        alive[len(totals)] = tensor.untyped_storage()
        totals.append(sum(each.nbytes() for each in alive.values()))
        return tensor

    StoredTensor.whole = whole
    return totals


def _train_each(names, saved, folder, layout):
    if layout is None:
        runs.leave_process_group()
    warnings = logging.handlers.BufferingHandler(100)
    unread.logger.addHandler(warnings)
    found = {}
    for number, name in enumerate(names):
        kind, model, is_sharded, settings = CASES[name]
        given = str(saved / model)
        if layout and is_sharded:
            given = sw.ParallelModel.from_pretrained(given, layout)
            settings = settings | {"parallel": {"layout": None}}
        elif not layout and kind == "Trainer":
            given = getattr(transformers, model).from_pretrained(given)
        found[name] = runs.train(
            kind, folder / str(number), layout, edit=lambda _, given=given: given, **online.SHORT | settings
        )
        if layout and is_sharded:
            given.save_pretrained(folder / str(number) / "again", dtype="fp32")
            found[name] = found[name][0], runs.load_file(next(folder.glob(f"{number}/again/*.safetensors")))
        assert not warnings.buffer, name
    return found


@pytest.mark.parametrize(
    ("names", "layout"),
    [
        slow(["Trainer", "SFT, sharded"], Layout(dp=2)),
        slow(["Trainer, sharded", "DPO", "a new head", "settings", "copied tables"], Layout(tp=2)),
        slow(["DPO, sharded", "ORPO", "DoRA"], Layout(pp=2)),
    ],
    ids=label,
)
@pytest.mark.parity
def test_the_run_is_that_of_the_whole_model(names, layout, saved, tmp_path):
    [expected] = run_ranks(1, _train_each, names, saved, tmp_path / "stock", None)
    for name, (logged, weights) in run_ranks(2, _train_each, names, saved, tmp_path / "ours", layout)[0].items():
        assert logged == pytest.approx(expected[name][0], rel=2e-4, abs=2e-5), name
        assert_close(weights, expected[name][1], f"the weights after {name}")


def _in_four_bits(saved, folder):
    """Each way to give a 4-bit base, with a copy of its adapter as the reference."""
    layout = Layout(tp=2)
    options = sw.Options(frozen_dtype="nf4")
    adapter = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    sharded = sw.ParallelModel.from_pretrained(saved / GPT2, layout, options, lora=adapter)
    sharded.save_pretrained(folder / "adapter")
    whole = transformers.GPT2LMHeadModel.from_pretrained(saved / GPT2)
    whole = peft.PeftModel.from_pretrained(whole, folder / "adapter", is_trainable=True)
    unread_base = peft.PeftModel.from_pretrained(unread.open_model(saved / GPT2), folder / "adapter", is_trainable=True)
    found = []
    for number, (model, given) in enumerate(
        [(whole, options), (unread_base, options), (sharded, sw.Options(recompute=1.0))]
    ):
        settings = dict(edit=lambda _, model=model: model, options=given, keywords={"ref_model": None})
        found.append(runs.train("DPOTrainer", folder / str(number), layout, **online.SHORT | settings))
    assert any(placement.packing for placement in sharded._executor.shards.placements)
    return found


@pytest.mark.slow
def test_a_base_in_four_bits_is_the_same_however_it_is_given(saved, tmp_path):
    expected, *others = run_ranks(2, _in_four_bits, saved, tmp_path)[0]
    for logged, weights in others:
        assert logged == pytest.approx(expected[0], rel=2e-4, abs=2e-5)
        assert_close(weights, expected[1], "the adapter")


def _most_at_once(saved, folder):
    totals = _watch_reading()
    runs.make("DPOTrainer", folder, Layout(dp=2), edit=lambda _: str(saved / LLAMA), keywords={"ref_model": None})
    return totals


def test_whole_weights_are_read_and_let_go_in_turn(saved, tmp_path):
    sizes = [each.nbytes for each in zoo.build(LLAMA).parameters()]
    for totals in run_ranks(2, _most_at_once, saved, tmp_path):
        assert len(totals) == 2 * len(sizes)  # Each weight of the model and of its reference, once.
        assert max(totals) < 0.6 * sum(sizes)


def _with_own_optimizer(saved, folder):
    parallel = sw.ParallelModel.from_pretrained(saved / BERT, Layout(tp=2))
    optimizer = torch.optim.SGD(parallel.parameter_groups(), lr=0.1)
    keywords = {"optimizers": (optimizer, None)}
    trainer = runs.make("Trainer", folder, Layout(dp=2), edit=lambda _: parallel, keywords=keywords)
    assert parallel.dp_size == 2
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, trainer.model.parameters()))
    optimizer.state[optimizer.param_groups[0]["params"][0]]["step"] = 1
    with pytest.raises(sw.OptionError, match="optimiser has state"):
        runs.make("Trainer", folder, Layout(dp=2), edit=lambda _: parallel, keywords=keywords)
    with pytest.raises(sw.ModelError, match="Cannot read the model"):
        runs.make("Trainer", folder, Layout(dp=2), edit=lambda _: str(folder))


def test_a_parallel_model_and_its_optimiser_follow_the_trainers_layout(saved, tmp_path):
    run_ranks(2, _with_own_optimizer, saved, tmp_path)


def test_a_weight_is_read_at_its_first_use_and_keeps_what_is_written_to_it(saved):
    model = unread.open_model(saved / GPT2)
    stock = transformers.GPT2LMHeadModel.from_pretrained(saved / GPT2)
    for each in (model, stock):
        torch.manual_seed(0)
        each.resize_token_embeddings(zoo.VOCABULARY + 2)
        each.transformer.ln_f.weight.data.mul_(2)
    assert sum(not isinstance(each, unread.UnreadParameter) for each in model.parameters()) == 2
    assert model.lm_head.weight is model.transformer.wte.weight
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
