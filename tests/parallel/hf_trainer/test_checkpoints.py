import math
import os
import random
import subprocess
import sys
import time
import types

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import shardwright as sw
from shardwright import Layout
from shardwright.parallel.checkpoint import lending
from shardwright.parallel.hf_trainer import checkpoints
from tests import zoo
from tests.marks import slow
from tests.parallel.hf_trainer import runs
from tests.parity import assert_close, label, weights
from tests.ranks import run_ranks

LLAMA = "LlamaForCausalLM"
IDS = torch.randint(2, zoo.VOCABULARY, (8, 6), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in IDS.tolist()]


def small(**changes):
    return zoo.build(LLAMA, num_hidden_layers=2, **changes)


def make(folder, layout, model=None, keywords=None, cls=transformers.Trainer, **settings):
    defaults = dict(
        use_cpu=True, report_to=[], disable_tqdm=True, max_steps=4, learning_rate=0.01, save_steps=2, logging_steps=1,
        per_device_train_batch_size=2, dataloader_pin_memory=False,
    )  # fmt: skip
    args = transformers.TrainingArguments(str(folder), **defaults | settings)
    keywords = {"train_dataset": ROWS, "eval_dataset": ROWS, **(keywords or {})}
    if layout is None:
        return cls(model or small(), args, **keywords)
    return sw.parallel_trainer(cls)(model or small(), args, layout=layout, **keywords)


def saved(folder):
    return weights(transformers.AutoModelForCausalLM.from_pretrained(folder))


def names_in(folder):
    return sorted(entry.name for entry in folder.iterdir())


class OnFirstRank(transformers.TrainerCallback):
    """It calls `act(control)` on rank 0, at one event of step 2."""

    def __init__(self, event, act):
        def respond(args, state, control, **kwargs):
            if state.is_world_process_zero and state.global_step == 2:
                act(control)

        setattr(self, event, respond)


def _stop_and_save(control):
    control.should_training_stop = True
    control.should_save = True


def _callbacks(folder):
    for event, layout in {"on_step_end": Layout(dp=2), "on_log": Layout(tp=2), "on_evaluate": Layout(pp=2)}.items():
        trainer = make(folder / event, layout, save_strategy="no", eval_strategy="steps", eval_steps=2)
        if trainer.is_world_process_zero():
            trainer.add_callback(OnFirstRank(event, _stop_and_save))
        trainer.train()
        assert trainer.state.global_step == 2
        assert names_in(folder / event) == ["checkpoint-2"]


def test_a_callback_on_rank_0_alone_stops_and_saves(tmp_path):
    run_ranks(2, _callbacks, tmp_path)


def _lone_saves(folder, layout):
    lending.GRACE = 0.3
    lending._PIECE = 1000
    trainer = make(folder, layout)
    trainer.add_callback(OnFirstRank("on_step_end", lambda _: trainer.save_model(str(folder / "in a callback"))))
    trainer.train()
    if trainer.is_world_process_zero():
        trainer.save_model(str(folder / "guarded"))
    dist.barrier()
    trainer.save_model(str(folder / "by all"))
    time.sleep(dist.get_rank())
    trainer.save_model(str(folder / "one is late"))
    dist.barrier()
    for name, step in {"in a callback": 2, "guarded": 4, "by all": 4, "one is late": 4}.items():
        assert_close(saved(folder / name), saved(folder / f"checkpoint-{step}"), name, 0)
    assert_close(saved(folder / "guarded"), weights(sw.restore(trainer.model)), "the trained weights", 0)


@pytest.mark.parametrize("layout", [Layout(dp=2), slow(Layout(tp=2)), slow(Layout(pp=2))], ids=label)
def test_rank_0_saves_alone(layout, tmp_path):
    run_ranks(2, _lone_saves, tmp_path, layout)


def _rank_1_is_a_step_ahead(folder):
    lending.GRACE = 0.3
    parallel = sw.parallelize(small(), Layout(tp=2))
    optimizer = torch.optim.SGD(parallel.parameter_groups(), lr=0.1)
    parallel.forward_backward({"input_ids": IDS, "labels": IDS})
    if dist.get_rank() == 0:
        with pytest.raises(sw.StorageError, match="is at another step"):
            parallel.save_pretrained(folder)
        assert names_in(folder) == []
    optimizer.step()
    if dist.get_rank() == 0:
        parallel.save_pretrained(folder)
    dist.barrier()
    assert_close(saved(folder), weights(sw.restore(parallel)), "after the step", 0)


def test_a_lone_save_never_mixes_two_steps(tmp_path):
    run_ranks(2, _rank_1_is_a_step_ahead, tmp_path)


SCRIPT = """
import gc, pathlib, sys, time, torch, shardwright as sw
from tests.parallel.hf_trainer.test_checkpoints import make

def main():
    trainer = make(sys.argv[1], sw.Layout(dp=2))
    trainer.train()
    if trainer.is_world_process_zero():
        time.sleep(2)
        trainer.save_model()

main()
gc.collect()
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_rank_0_saves_after_the_other_ranks_script_has_ended(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([*launch, tmp_path / "train.py", tmp_path / "out"], check=True, env=os.environ | paths)
    assert_close(saved(tmp_path / "out"), saved(tmp_path / "out" / "checkpoint-4"), "the weights", 0)


def _state_dicts():
    for layout in (Layout(tp=2), Layout(pp=2), Layout(dp=2)):
        model = peft.get_peft_model(small(), peft.LoraConfig(target_modules=["q_proj"]))
        expected = {name: tensor.clone() for name, tensor in weights(model).items()}
        parallel = sw.parallelize(model, layout)
        core = model.get_base_model()
        for each in (parallel, model, core, core.model, core.model.layers[1].mlp):
            with pytest.raises(sw.ModelError, match=r"trainer\.save_model\(\)"):
                each.state_dict()
        assert_close(weights(sw.restore(parallel)), expected, "restored", 0)
    assert_close(weights(sw.parallelize(small(), Layout(dp=2, zero=0)).module), weights(small()), "replicas", 0)


def test_a_state_dict_is_whole_or_refused():
    run_ranks(2, _state_dicts)


class WithNotes(transformers.Trainer):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        if self.is_world_process_zero():
            with open(f"{self.args.output_dir}/checkpoint-{self.state.global_step}/notes.txt", "w") as notes:
                notes.write("kept")


def _killed_at(folder, method):
    """End this process in the middle of the second checkpoint."""
    trainer = make(folder, Layout(), save_total_limit=1)
    stock = getattr(trainer, method)
    setattr(trainer, method, lambda *args: os._exit(9) if trainer.state.global_step == 4 else stock(*args))
    trainer.train()


def _resume(folder):
    whole = make(folder / "whole", Layout(), cls=WithNotes)
    whole.train()
    (folder / "run" / "checkpoint-9").mkdir()  # As an earlier release would have left one.
    make(folder / "run", Layout()).train(resume_from_checkpoint=True)
    assert_close(saved(folder / "run" / "checkpoint-4"), saved(folder / "whole" / "checkpoint-4"), "resumed", 0)
    assert names_in(folder / "run") == ["checkpoint-2", "checkpoint-4", "checkpoint-9"]
    make(folder / "whole", Layout(), save_only_model=True).train(str(folder / "run" / "checkpoint-2"))
    assert (folder / "whole" / "checkpoint-4" / "notes.txt").read_text() == "kept"
    with pytest.raises(sw.StorageError, match="has no optimiser"):
        make(folder / "whole", Layout()).train(resume_from_checkpoint=True)
    with pytest.raises(ValueError, match="no whole checkpoint"):
        make(folder / "new", Layout()).train(resume_from_checkpoint=True)
    with pytest.raises(RuntimeError, match=r"Resume it with shardwright\.parallel_trainer"):
        make(folder / "plain", None).train(str(folder / "run" / "checkpoint-2"))


def _alone(function, *args):
    dist.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    function(*args)


@pytest.mark.parametrize("method", ["_save_rng_state", slow("_save_optimizer_and_scheduler")])
def test_a_run_that_is_killed_in_mid_save_resumes_from_the_checkpoint_before(method, tmp_path):
    with pytest.raises(AssertionError, match="rank 0 died"):
        run_ranks(1, _alone, _killed_at, tmp_path / "run", method)
    assert names_in(tmp_path / "run") == ["_saving", "checkpoint-2"]
    run_ranks(1, _alone, _resume, tmp_path)


def _best(folder, only_model):
    def adapted():
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, modules_to_save=["norm"])
        model = peft.get_peft_model(small().bfloat16() if not only_model else small(), config)
        model.add_adapter("ours", config)
        model.set_adapter("ours")
        return model

    # The worst model counts as the best, so that it is not the last.
    best = dict(load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=True, save_total_limit=1)
    for _ in range(2):
        trainer = make(
            folder, Layout(tp=2), adapted(), eval_strategy="steps", eval_steps=2, save_only_model=only_model, **best
        )
        trainer.train()
        assert trainer.state.best_model_checkpoint == str(folder / "checkpoint-2")
        assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric, rel=1e-6)
        trainer.save_model()
        assert "ours" in names_in(folder)


@pytest.mark.parametrize("only_model", [False, slow(True)])
def test_the_best_of_several_adapters_is_loaded_in_a_second_run_too(only_model, tmp_path):
    run_ranks(2, _best, tmp_path, only_model)


class Coded(torch.optim.Optimizer):
    """SGD whose momentum is 8-bit codes and a scale, and which, like bitsandbytes, takes only plain tensors."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                state = self.state[parameter]
                momentum = torch.from_numpy(parameter.grad.numpy()) + state.get("codes", 0) * state.get("scale", 0)
                state["scale"] = momentum.abs().max().view(1) / 127 + 1e-12
                state["codes"] = (momentum / state["scale"]).round().to(torch.int8)
                parameter -= group["lr"] * momentum


class Listing(torch.optim.SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["history"] = [types.SimpleNamespace()]


def _resumes(folder, layout, other, **settings):
    make(folder / "whole", layout, **settings).train()
    make(folder / "resumed", other, **settings).train(str(folder / "whole" / "checkpoint-2"))
    assert_close(saved(folder / "resumed/checkpoint-4"), saved(folder / "whole/checkpoint-4"), "resumed", 1e-6)


def _optimisers(folder):
    _resumes(folder, Layout(dp=2), Layout(dp=2, zero=0), keywords={"optimizer_cls_and_kwargs": (Coded, {"lr": 0.01})})


def test_an_optimisers_state_is_saved_whatever_its_shapes(tmp_path):
    run_ranks(2, _optimisers, tmp_path)


def _refusals(folder):
    def refused(trainer, message):
        with pytest.raises(sw.ShardwrightError, match=message):
            trainer.train()
        assert trainer.state.global_step == 0

    listing = {"optimizer_cls_and_kwargs": (Listing, {"lr": 0.01})}
    refused(make(folder, Layout(pp=2), keywords=listing), "'history' may hold only numbers")
    refused(make(folder / str(dist.get_rank()), Layout(tp=2)), "Not every rank sees")
    model = small()
    model.generation_config.max_new_tokens = -1
    refused(make(folder, Layout(tp=2), model, save_strategy="no"), "max_new_tokens")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints.shutil, "disk_usage", lambda _: types.SimpleNamespace(total=10**9, free=10**5))
        refused(make(folder, Layout(tp=2)), "A checkpoint will take")


def test_what_would_fail_at_the_first_checkpoint_fails_before_step_1(tmp_path):
    run_ranks(2, _refusals, tmp_path)


def _tokenizers(folder):
    small().save_pretrained(folder / "source")
    runs.tokenizer().save_pretrained(folder / "source")
    (folder / "source" / "special_tokens_map.json").write_text('{"eos_token": {"content": "w7"}}')
    changed = runs.tokenizer()
    changed.eos_token = "w9"

    def save(name, **keywords):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "source")
        make(folder / name, Layout(), model, keywords).save_model()

    def end_of(name):
        return transformers.AutoTokenizer.from_pretrained(folder / name).eos_token

    changed.save_pretrained(folder / "before")
    save("before")
    save("given", processing_class=changed)
    save("after")
    assert end_of("after") == end_of("source") == "w7"
    changed.save_pretrained(folder / "after")
    assert [end_of(name) for name in ("before", "given", "after")] == ["w9"] * 3


def test_the_users_tokenizer_stays_whenever_it_is_saved(tmp_path):
    run_ranks(1, _alone, _tokenizers, tmp_path)


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return len(IDS)

    def __getitem__(self, index):
        ids = (IDS[index] + torch.randint(50, (6,)) + random.randrange(50)) % zoo.VOCABULARY
        return {"input_ids": ids, "labels": ids}


def _train_augmented(folder, layout, checkpoint=None):
    """An epoch has two steps."""
    size = 4 // (layout.dp if layout else 1)
    keywords = {"train_dataset": Augmented()}
    settings = dict(per_device_train_batch_size=size, save_steps=1, optim="sgd", learning_rate=0.3)
    make(folder, layout, keywords=keywords, **settings).train(checkpoint and str(checkpoint))


def _resume_augmented(folder, layout):
    _train_augmented(folder / "whole", layout)
    for step in (1, 2):
        _train_augmented(folder / f"from {step}", layout, folder / f"whole/checkpoint-{step}")


@pytest.mark.parametrize("layout", [Layout(dp=2), slow(Layout(tp=2))], ids=label)
@pytest.mark.parity
def test_augmentation_after_a_resume_is_the_stock_trainers(layout, tmp_path):
    ours = tmp_path / "ours"
    stock = tmp_path / "stock"
    run_ranks(1, _alone, _resume_augmented, stock, None)
    run_ranks(2, _resume_augmented, ours, layout)
    run_ranks(1, _alone, _train_augmented, ours / "fewer", Layout(), ours / "whole/checkpoint-2")
    for name, like in {"whole": "whole", "from 1": "from 1", "from 2": "whole", "fewer": "whole"}.items():
        assert_close(saved(ours / name / "checkpoint-4"), saved(stock / like / "checkpoint-4"), name)


class ClipsInParts(transformers.Trainer):
    def training_step(self, model, *args, **kwargs):
        loss = super().training_step(model, *args, **kwargs)
        self.accelerator.clip_grad_norm_(model.model.layers[1].parameters(), 0.05)
        self.accelerator.clip_grad_norm_(model.parameters(), 0.01, norm_type=math.inf)
        return loss


def _clip_in_parts(folder, layouts):
    for layout in layouts:
        size = 4 // (layout.dp if layout else 1)
        settings = dict(per_device_train_batch_size=size, max_steps=2, optim="sgd", learning_rate=3.0)
        make(folder / str(label(layout)), layout, cls=ClipsInParts, **settings).train()


@pytest.mark.parametrize("layouts", [[Layout(pp=2)], slow([Layout(dp=2), Layout(tp=2)])])
@pytest.mark.parity
def test_the_accelerator_clips_the_given_parameters_by_the_given_norm(layouts, tmp_path):
    run_ranks(1, _alone, _clip_in_parts, tmp_path, [None])
    run_ranks(2, _clip_in_parts, tmp_path, layouts)
    for name in map(label, layouts):
        assert_close(saved(tmp_path / name / "checkpoint-2"), saved(tmp_path / "None/checkpoint-2"), name)
