"""What data-parallel ranks load and draw under a trainer, and the uses that are refused."""

import pytest
import torch
import torch.distributed.nn
import transformers
import trl
from torch.utils.data import DataLoader, DistributedSampler

import shardwright as sw
from benchmarks.gpu.pretend import GPU, HOST, pretend_gpu
from shardwright import Layout
from shardwright.parallel.step import objective
from tests import zoo
from tests.marks import slow
from tests.parallel.hf_trainer import losses, runs
from tests.ranks import run_ranks

LLAMA = "LlamaForCausalLM"


class Augmented(torch.utils.data.Dataset):
    def __init__(self):
        self.draws = []

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.draws.append(float(torch.rand(())))
        ids = (index + torch.arange(2, 8)).roll(int(6 * self.draws[-1]))
        mask = (torch.arange(6) < 4).long()
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask == 1, -100)}


def _trainer(folder, layout, cls=transformers.Trainer, use_cpu=True, **keywords):
    args = transformers.TrainingArguments(
        str(folder), per_device_train_batch_size=2, num_train_epochs=1, use_cpu=use_cpu, report_to=[], optim="sgd",
        save_strategy="no", disable_tqdm=True, dataloader_pin_memory=False,
    )  # fmt: skip
    return sw.parallel_trainer(cls)(zoo.build(LLAMA), args, train_dataset=Augmented(), layout=layout, **keywords)


def _draws(folder):
    found = []
    for layout, averages in ((Layout(dp=2), False), (Layout(dp=2), True), (Layout(tp=2), False)):
        trainer = _trainer(folder, layout, average_over_ranks=averages)
        trainer.train()
        found.append((trainer.train_dataset.draws, trainer.state.total_flos))
    return found


def test_each_example_is_loaded_and_counted_once_with_its_own_draws(tmp_path):
    whole, averaged, split = zip(*run_ranks(2, _draws, tmp_path), strict=True)
    for (first, _), (second, _) in (whole, averaged):
        assert len(first + second) == len({*first, *second}) == 8
    assert split[0][0] == split[1][0]
    operations = 6 * 8 * 6 * zoo.build(LLAMA).num_parameters(exclude_embeddings=True)
    assert [each[0][1] for each in (whole, averaged, split)] == pytest.approx([operations] * 3)


class OwnLoader(transformers.Trainer):
    prepares = False

    def get_train_dataloader(self):
        loader = DataLoader(self.train_dataset, batch_size=2, sampler=DistributedSampler(self.train_dataset))
        return self.accelerator.prepare(loader) if self.prepares else loader


class OwnBackward(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**inputs).loss
        loss.backward()
        return loss.detach()


class OwnGather(transformers.Trainer):
    def compute_loss(self, model, inputs, num_items_in_batch=None):
        logits = model(inputs["input_ids"]).logits[:, 0]
        return torch.cat(torch.distributed.nn.all_gather(logits)).logsumexp(0).mean()


def _refusals(folder):
    with pytest.raises(sw.OptionError, match=r"gathers rows with torch\.distributed"):
        _trainer(folder, Layout(dp=2), OwnGather).train()
    trainer = _trainer(folder, Layout(dp=2), OwnLoader)
    trainer.prepares = True
    with pytest.raises(sw.OptionError, match="DistributedSampler would lose examples"):
        trainer.train()
    with pytest.raises(sw.DataError, match=r"different inputs.*average_over_ranks=True"):
        _trainer(folder, Layout(dp=2), OwnLoader).train()
    assert _trainer(folder, Layout(dp=2), OwnLoader, average_over_ranks=True).train().global_step == 2
    with pytest.raises(sw.ModelError, match=r"self\.accelerator\.backward"):
        _trainer(folder, Layout(dp=2), OwnBackward).train()
    with pytest.raises(sw.ModelError, match="meta device on rank 0"):
        runs.make("Trainer", folder, Layout(dp=2), edit=lambda model: model.to("meta"))
    if "train_sampling_strategy" in transformers.TrainingArguments.__dataclass_fields__:
        with pytest.raises(sw.OptionError, match="cannot honour batch_rebalance"):
            runs.make("Trainer", folder, Layout(tp=2), train_sampling_strategy="batch_rebalance")


def test_what_would_lose_examples_or_gradients_is_refused(tmp_path):
    run_ranks(2, _refusals, tmp_path)


def _keep_in_forward(model):
    mlp = model.model.layers[0].mlp
    features = model.features = []
    stock = mlp.forward

    def forward(hidden):
        features.append(stock(hidden))
        return features[-1]

    mlp.forward = forward
    return model


def _loss_on_what_is_kept(folder, layout, edit, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        runs.make(folder=folder, layout=layout, **losses.CASES["hooked features"] | {"edit": edit}).train()


@pytest.mark.parametrize(
    ("layout", "edit", "message"),
    [
        (Layout(dp=2), _keep_in_forward, "a tensor that a module has kept"),
        slow(Layout(pp=2), losses.with_features_kept, r"losses\.py, line .* runs on one stage of pp"),
    ],
    ids=["dp", "pp"],
)
def test_a_loss_on_what_only_one_rank_has_kept_is_refused(layout, edit, message, tmp_path):
    run_ranks(2, _loss_on_what_is_kept, tmp_path, layout, edit, message)


def _asking_for_gradients(model):
    def make_inputs_require_grad(module, inputs, output):
        output.requires_grad_(True)

    model.get_input_embeddings().register_forward_hook(make_inputs_require_grad)
    return model


def _harmless_hooks(folder):
    short = dict(max_steps=1, eval_strategy="no", save_strategy="no", load_best_model_at_end=False)
    own_loss = losses.CASES["mean over tokens"] | short
    trainers = [
        runs.make(folder=folder / "own", layout=Layout(pp=2), edit=_asking_for_gradients, **own_loss),
        runs.make("SFTTrainer", folder / "stock", Layout(pp=2), edit=losses.with_features_kept, **short),
    ]
    return [trainer.train().global_step for trainer in trainers]


@pytest.mark.slow
def test_hooks_that_no_loss_can_read_train_under_pp(tmp_path):
    assert run_ranks(2, _harmless_hooks, tmp_path) == [[1, 1]] * 2


def _refuse_trainers():
    from trl.experimental import bema_for_ref_model, gmpo

    for cls in (trl.DistillationTrainer, gmpo.GMPOTrainer, bema_for_ref_model.DPOTrainer):
        with pytest.raises(sw.OptionError, match=f"does not support TRL's {cls.__name__}, of {cls.__module__}"):
            sw.parallel_trainer(type("Mine", (cls,), {}))
    trl.__version__ = "1.14.2"
    with pytest.raises(sw.OptionError, match=r"needs TRL 1\.15 or later, not 1\.14\.2"):
        sw.parallel_trainer(trl.SFTTrainer)


def test_other_trainers_and_an_old_trl_are_refused_by_name():
    run_ranks(1, _refuse_trainers)


def _beside_a_gpu(folder):
    runs.leave_process_group()
    masks = []
    find_positions = objective.unpadded_positions
    objective.unpadded_positions = lambda *args: masks.append(find_positions(*args)) or masks[-1]
    with pretend_gpu():
        assert next(_trainer(folder, Layout()).model.parameters()).device == HOST
        transformers.TrainingArguments.device = GPU
        trainer = _trainer(folder, Layout())
        assert next(trainer.model.parameters()).device == GPU
        trainer.accelerator.state.device = GPU
        trainer.current_gradient_accumulation_steps = 1
        batch = next(iter(trainer.get_train_dataloader()))
        assert batch["attention_mask"].device == HOST
        trainer.training_step(trainer.model, batch)
    assert len(masks) == 1
    assert masks[0] is not None


def test_use_cpu_is_honoured_and_padding_is_skipped_on_a_gpu(tmp_path):
    run_ranks(1, _beside_a_gpu, tmp_path)
