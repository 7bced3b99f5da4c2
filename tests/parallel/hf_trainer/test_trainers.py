import functools

import pytest
import torch
import transformers

import shardwright as sw
from shardwright import Layout, Options
from shardwright.parallel.layout import world_size
from tests.marks import slow, slow_if
from tests.parallel.hf_trainer import runs
from tests.parity import assert_close, label
from tests.ranks import run_ranks

KINDS = ["Trainer", "Seq2SeqTrainer", "SFTTrainer", "DPOTrainer"]
TWO_RANKS = [Layout(tp=2), Layout(pp=2), Layout(dp=2)]
# Each trainer meets an axis here, and the others in the slow tests.
DEFAULT_RUNS = [
    ("Trainer", Layout(tp=2), False),
    ("Seq2SeqTrainer", Layout(dp=2), True),
    ("SFTTrainer", Layout(pp=2), True),
    ("SFTTrainer", Layout(dp=2), False),
    ("DPOTrainer", Layout(dp=2), True),
]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """In a process of its own, as accelerate keeps global state."""

    @functools.cache
    def run(kind, **settings):
        return run_ranks(1, functools.partial(_train_alone, **settings), kind, tmp_path_factory.mktemp("stock"))[0]

    return run


def _train_alone(kind, folder, **settings):
    runs.leave_process_group()
    return runs.train(kind, folder, **settings)


def sharded(kind, folder, layout, **settings):
    return run_ranks(world_size(layout), functools.partial(runs.train, **settings), kind, folder, layout)[0]


def assert_same_run(found, expected):
    assert found[0] == pytest.approx(expected[0], rel=2e-4, abs=2e-5)
    assert_close(found[1], expected[1], "the saved weights")


@pytest.mark.parametrize(
    ("kind", "layout", "lora"),
    [
        slow_if((kind, layout, lora) not in DEFAULT_RUNS, kind, layout, lora)
        for kind in KINDS
        for layout in TWO_RANKS
        for lora in (False, True)
    ],
    ids=label,
)
@pytest.mark.parity
def test_the_run_is_the_stock_trainers(kind, layout, lora, stock, tmp_path):
    assert_same_run(sharded(kind, tmp_path, layout, lora=lora), stock(kind, lora=lora))


OTHERS = {
    "KTO": dict(kind="KTOTrainer"),
    "KTO, LoRA": dict(kind="KTOTrainer", lora=True),
    "reward": dict(kind="RewardTrainer", learning_rate=0.03),
    "images": dict(kind="SFTTrainer", name="LlavaForConditionalGeneration", data="images", max_length=None),
}


def _train_others(folder, layout):
    if layout is None:
        runs.leave_process_group()
    short = dict(max_steps=2, save_strategy="no", load_best_model_at_end=False)
    return {name: runs.train(folder=folder / name, layout=layout, **short | case) for name, case in OTHERS.items()}


@pytest.fixture(scope="module")
def stock_others(tmp_path_factory):
    return run_ranks(1, _train_others, tmp_path_factory.mktemp("stock"), None)[0]


@pytest.mark.parametrize("layout", TWO_RANKS, ids=label)
@pytest.mark.slow
@pytest.mark.parity
def test_kto_reward_models_and_sft_on_images_are_the_stock_trainers(layout, stock_others, tmp_path):
    for name, found in run_ranks(2, _train_others, tmp_path, layout)[0].items():
        assert_same_run(found, stock_others[name])


def _mean_loss(outputs, labels, num_items_in_batch=None):
    return torch.nn.functional.cross_entropy(outputs.logits, labels)


def _summed_loss(outputs, labels, num_items_in_batch=None):
    return _mean_loss(outputs, labels) * len(labels) / (num_items_in_batch or len(labels))


class OwnLoss(transformers.Seq2SeqTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        return (2 * loss, outputs) if return_outputs else 2 * loss


@pytest.mark.parametrize(
    ("kind", "layout", "settings"),
    [
        slow("Seq2SeqTrainer", Layout(pp=2, dp=2), dict(cls=OwnLoss)),
        ("Trainer", Layout(dp=2), dict(loss_function=_mean_loss, streams=True)),
        slow("SFTTrainer", Layout(tp=2), dict(lora=True, saved=("lm_head", "embed_tokens"))),
        slow("DPOTrainer", Layout(dp=2), dict(lora=True, precompute_ref_log_probs=True)),
        *(
            slow(*case)
            for case in [
                ("SFTTrainer", Layout(tp=2, pp=2, sequence_parallel=True), dict(name="MixtralForCausalLM")),
                ("SFTTrainer", Layout(dp=2, ep=2), dict(name="MixtralForCausalLM")),
                ("SFTTrainer", Layout(tp=2), dict(name="Gemma2ForCausalLM", padding_free=True, max_length=None)),
                ("SFTTrainer", Layout(cp=2), {}),
                ("SFTTrainer", Layout(pp=2, dp=2), dict(lora=True, saved=("lm_head", "embed_tokens"))),
                ("Trainer", Layout(dp=2), dict(loss_function=_summed_loss)),
                ("Trainer", Layout(dp=2), dict(label_smoothing_factor=0.1)),
            ]
        ),
    ],
    ids=label,
)
@pytest.mark.parity
def test_other_losses_are_the_stock_trainers(kind, layout, settings, stock, tmp_path):
    assert_same_run(sharded(kind, tmp_path, layout, **settings), stock(kind, **settings))


@pytest.mark.parametrize("lora", [False, slow(True)])
@pytest.mark.parity
def test_a_run_resumes_under_another_layout(lora, tmp_path):
    settings = dict(optim="adamw_torch", learning_rate=0.01, adam_epsilon=1e-3, save_steps=1, eval_steps=1, lora=lora)
    whole = sharded("SFTTrainer", tmp_path, Layout(pp=2), **settings)
    resumed = sharded("SFTTrainer", tmp_path, Layout(dp=2), resume=str(tmp_path / "checkpoint-1"), **settings)
    for logged, _ in (whole, resumed):  # TRL's count of tokens starts again, and the mean is over the steps since.
        for name in [name for name in logged if "num_tokens" in name or name.startswith("train_loss")]:
            del logged[name]
    assert_same_run(resumed, whole)


def _refusals(folder):
    for name in ("auto_find_batch_size", "bf16_full_eval", "use_liger_kernel"):
        with pytest.raises(sw.OptionError, match=f"cannot honour {name}"):
            runs.make("Trainer", folder, Layout(tp=2), **{name: True})
    with pytest.raises(sw.OptionError, match="conflicts with"):
        runs.make("Trainer", folder, Layout(tp=2), options=Options(precision="fp16"), bf16=True)


def _two_trainers(folder):
    first = runs.make(
        "SFTTrainer", folder, Layout(dp=2), gradient_checkpointing=True, max_steps=2, per_device_eval_batch_size=5
    )
    first.train()
    before = first.evaluate()["eval_loss"]
    keywords = dict(
        train_dataset=first.train_dataset, eval_dataset=first.eval_dataset, processing_class=runs.tokenizer()
    )
    second = type(first)(model=first.model, args=first.args, layout=Layout(tp=2), **keywords)
    assert second._sharded().parallel._executor.rewritten.design.options.recompute == 1
    assert second.evaluate()["eval_loss"] == pytest.approx(before, rel=1e-4)


def test_a_second_trainer_takes_over_the_first_ones_model_and_arguments(tmp_path):
    run_ranks(2, _two_trainers, tmp_path)


def test_what_cannot_be_honoured_is_refused_by_name(tmp_path):
    run_ranks(2, _refusals, tmp_path)
    with pytest.raises(sw.OptionError, match="takes a class of trainer"):
        sw.parallel_trainer(dict)
