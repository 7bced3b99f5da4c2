"""GRPO, RLOO and GKD: the stock trainer's run with fixed completions, and what happens when they sample."""

import random
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl

import shardwright as sw
from shardwright import Layout
from shardwright.parallel.layout import world_size
from tests import zoo
from tests.marks import slow
from tests.parallel.hf_trainer import online, runs
from tests.parity import assert_close, label
from tests.ranks import run_ranks

WITH_AND_WITHOUT_LORA = ["GRPO", "GRPO, LoRA", "RLOO", "RLOO, LoRA", "GKD", "GKD, LoRA"]
VARIANTS = ["GRPO, an adapter as reference", "GRPO, a moving reference", "GRPO, rollouts", "GRPO, experts"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return online.save_models(tmp_path_factory.mktemp("models"))


def _train_each(names, saved, folder, layout):
    if layout is None:
        runs.leave_process_group()
    cases = online.cases(saved)
    return {
        name: runs.train(folder=folder / str(list(cases).index(name)), layout=layout, **cases[name]) for name in names
    }


@pytest.fixture(scope="module")
def stock(saved, tmp_path_factory):
    known = {}

    def run(names):
        if missing := [name for name in names if name not in known]:
            known.update(run_ranks(1, _train_each, missing, saved, tmp_path_factory.mktemp("stock"), None)[0])
        return known

    return run


@pytest.mark.parametrize(
    ("names", "layout"),
    [
        (["GRPO"], Layout(dp=2)),
        (["RLOO, LoRA"], Layout(tp=2)),
        (["GKD"], Layout(pp=2)),
        slow([name for name in WITH_AND_WITHOUT_LORA if name != "GRPO"] + VARIANTS, Layout(dp=2)),
        slow([name for name in WITH_AND_WITHOUT_LORA if name != "RLOO, LoRA"] + VARIANTS[:1], Layout(tp=2)),
        slow([name for name in WITH_AND_WITHOUT_LORA if name != "GKD"] + VARIANTS[1:2], Layout(pp=2)),
        slow(["GRPO", "GRPO, LoRA", "RLOO", "GKD"], Layout(tp=2, dp=2)),
    ],
    ids=label,
)
@pytest.mark.parity
def test_with_fixed_completions_the_run_is_the_stock_trainers(names, layout, saved, stock, tmp_path):
    expected = stock(names)
    for found in run_ranks(world_size(layout), _train_each, names, saved, tmp_path, layout):
        for name, (logged, weights) in found.items():
            assert expected[name][0]["grad_norm at 2"] > 0.01, name
            assert logged == pytest.approx(expected[name][0], rel=2e-4, abs=2e-5), name
            assert_close(weights, expected[name][1], f"the weights after {name}")


def _sampling(saved, folder, layout, rewards, cls=trl.GRPOTrainer, **settings):
    """A trainer whose batch is one prompt, eight times."""
    defaults = online.SHORT | dict(num_generations=8, max_completion_length=6, eval_strategy="no", beta=0.1)
    keywords = {"reward_funcs": rewards}
    given = dict(cls=cls, edit=lambda _: saved["policy"], keywords=keywords)
    return runs.make("GRPOTrainer", folder, layout, **given, **defaults | settings)


def _size(model):
    return sum(getattr(each, "_local_tensor", each).numel() for each in model.parameters())


def _sample(saved, folder, layout):
    judged = []
    trained = []

    def judge(completion_ids, **kwargs):
        """It answers differently on every call, as a model behind a server may."""
        scores = [random.SystemRandom().random() for _ in completion_ids]
        judged.append(list(zip(completion_ids, scores, strict=True)))
        return scores

    class Watched(trl.GRPOTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            rows = zip(inputs["completion_ids"], inputs["completion_mask"], inputs["advantages"], strict=True)
            trained.extend((ids[mask == 1].tolist(), float(advantage)) for ids, mask, advantage in rows)
            return super().compute_loss(model, inputs, **kwargs)

    trainer = _sampling(
        saved, folder, layout, [judge, saved["reward"]], Watched, reward_weights=[1, 0], scale_rewards="none"
    )
    trainer.train()
    teacher = runs.make(folder=folder / "gkd", layout=layout, **online.cases(saved)["GKD"]).teacher_model
    return judged, trained, [_size(each) for each in (trainer.ref_model, trainer.reward_funcs[1], teacher)]


@pytest.mark.parametrize("layout", [Layout(dp=2), slow(Layout(pp=2)), slow(Layout(tp=2, dp=2))], ids=label)
def test_each_sample_is_drawn_apart_and_trained_with_its_own_reward(layout, saved, tmp_path):
    (judged, trained, sizes), *others = run_ranks(world_size(layout), _sample, saved, tmp_path, layout)
    for their_judged, their_trained, _ in others:
        assert their_judged == []
        assert their_trained == trained
    assert len(judged) == 2
    for step, scored in enumerate(judged):
        completions = [ids for ids, _ in scored]
        assert len({tuple(ids) for ids in completions}) > 6  # With one seed, each dp rank would draw the same four.
        mean = sum(score for _, score in scored) / 8
        found = sorted(trained[8 * step : 8 * step + 8])
        assert [ids for ids, _ in found] == sorted(completions)
        assert [advantage + mean for _, advantage in found] == pytest.approx(
            [each[1] for each in sorted(scored)], abs=1e-6
        )
    for size, role in zip(sizes, ("policy", "reward", "teacher"), strict=True):
        assert size < 0.8 * sum(each.numel() for each in runs.load_file(f"{saved[role]}/model.safetensors").values()), (
            role
        )


def _with_tools(folder):
    called = []
    trained = []

    def chance(what):
        called.append(what)
        return str(random.SystemRandom().randrange(10**9))

    class Dice:
        def reset(self, **kwargs):
            return chance("reset")

        async def roll(self) -> str:
            """Roll the dice."""
            self.reset()
            return {chance("roll"): 1}.keys()  # This cannot be pickled.

        def get_reward(self):
            return int(chance("reward")) % 100

    class Rolling(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            completions, *rest = super()._generate_single_turn(prompt_ids, *args, **kwargs)
            call = tokenizer.encode('<tool_call>\n{"name": "roll", "arguments": {}}\n</tool_call><|im_end|>')
            is_first = "</tool_response>" not in tokenizer.decode(prompt_ids[0])
            return [call] * len(completions) if is_first else completions, *rest

        def compute_loss(self, model, inputs, **kwargs):
            trained.append([inputs[name].tolist() for name in ("prompt_ids", "completion_ids", "advantages")])
            return super().compute_loss(model, inputs, **kwargs)

    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = Path(trl.__file__).with_name("chat_templates").joinpath("qwen3.jinja").read_text()
    model = zoo.build("LlamaForCausalLM", vocab_size=len(tokenizer), max_position_embeddings=1024)
    args = trl.GRPOConfig(
        str(folder), use_cpu=True, bf16=False, max_steps=1, per_device_train_batch_size=2, num_generations=2,
        max_completion_length=128, generation_kwargs={"max_new_tokens": 3}, save_strategy="no",
    )  # fmt: skip
    rows = datasets.Dataset.from_dict({"prompt": [[{"role": "user", "content": "Roll. "}]] * 2})
    given = dict(args=args, train_dataset=rows, processing_class=tokenizer, environment_factory=Dice)
    sw.parallel_trainer(Rolling)(model, **given, layout=Layout(dp=2)).train()
    return called, trained


@pytest.mark.slow
def test_the_first_rank_alone_calls_environments_and_tools(tmp_path):
    first, second = run_ranks(2, _with_tools, tmp_path)
    assert first[0] == ["reset"] * 4 + ["reset", "roll"] * 4 + ["reward"] * 4
    assert second[0] == []
    assert first[1] == second[1]


def _resume(saved, folder):
    settings = dict(max_steps=3, save_strategy="steps", save_steps=2, use_adaptive_entropy=True, entropy_target=10.0)
    logs = []
    for checkpoint in (None, str(folder / "checkpoint-2")):
        trainer = _sampling(saved, folder, Layout(dp=2), [online.by_tokens], **settings)
        trainer.train(checkpoint)
        logs.append({name: trainer.state.log_history[2][name] for name in ("reward", "grad_norm", "entropy_coef")})
    return logs


@pytest.mark.slow
def test_a_resumed_run_samples_what_the_whole_one_did(saved, tmp_path):
    whole, resumed = run_ranks(2, _resume, saved, tmp_path)[0]
    assert resumed == pytest.approx(whole, rel=1e-5)


def _partly_in_four_bits(saved, folder):
    def load(_):
        model = transformers.AutoModelForCausalLM.from_pretrained(saved["policy"])
        model.model.layers[0].requires_grad_(False)
        return model

    settings = dict(edit=load, options=sw.Options(frozen_dtype="nf4"), max_steps=1, eval_strategy="no")
    return runs.train(
        folder=folder, layout=Layout(dp=2), **online.cases(saved)["GRPO, LoRA"] | settings | {"lora": False}
    )


@pytest.mark.slow
def test_a_reference_starts_as_the_model_does_though_some_of_that_is_in_four_bits(saved, tmp_path):
    logged, _ = run_ranks(2, _partly_in_four_bits, saved, tmp_path)[0]
    assert logged["kl at 1"] == pytest.approx(0, abs=1e-7)


def _refusals(saved, folder):
    def failing(**kwargs):
        raise KeyError("no answer")

    for name in ("use_vllm", "cast_lm_head_to_fp32"):
        with pytest.raises(sw.OptionError, match=f"cannot honour {name}"):
            _sampling(saved, folder, Layout(tp=2), [failing], **{name: True})
    with pytest.raises(sw.OptionError, match="average_over_ranks is not for online"):
        _sampling(saved, folder, Layout(dp=2), [failing], parallel={"average_over_ranks": True})
    with pytest.raises(sw.OptionError, match="dp is 8, which is no multiple of the 16 generations"):
        _sampling(saved, folder, Layout(tp=2), [failing], num_generations=16)
    with pytest.raises(sw.JobError if torch.distributed.get_rank() else KeyError, match="no answer"):
        _sampling(saved, folder, Layout(tp=2), [failing], beta=0.0).train()


def test_what_an_online_trainer_cannot_do_is_named_on_every_rank(saved, tmp_path):
    run_ranks(2, _refusals, saved, tmp_path)


def _with_a_teacher_of_one_layer(saved, folder, layout):
    if layout is None:
        runs.leave_process_group()
    teacher = zoo.build("LlamaForCausalLM", num_hidden_layers=1)
    return runs.train(
        folder=folder, layout=layout, **online.cases(saved)["GKD"] | {"keywords": {"teacher_model": teacher}}
    )


@pytest.mark.slow
def test_a_teacher_that_the_layout_does_not_fit_stays_whole(saved, tmp_path):
    [expected] = run_ranks(1, _with_a_teacher_of_one_layer, saved, tmp_path / "stock", None)
    found = run_ranks(2, _with_a_teacher_of_one_layer, saved, tmp_path / "ours", Layout(pp=2))[0]
    assert found[0] == pytest.approx(expected[0], rel=2e-4, abs=2e-5)
