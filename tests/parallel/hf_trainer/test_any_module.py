"""Trainers on modules that are no transformers models. The oracle is the stock trainer in one process."""

import datasets
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

import shardwright as sw
from tests import zoo
from tests.marks import slow
from tests.parallel import modules
from tests.parallel.hf_trainer.runs import tokenizer
from tests.parity import assert_close
from tests.ranks import run_ranks

GLOBAL_BATCH = 6
ROWS = 15  # The last batch is short, and does not divide.


class TowerTrainer(transformers.Trainer):
    """Its loss calls a part of the module, and reads a parameter."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = modules.contrastive(self.model.tower(inputs["x"]), self.model.tower(inputs["y"]), self.model.scale)
        return (loss, {}) if return_outputs else loss


class DenoisingTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        noise = torch.randn_like(inputs["sample"])
        loss = F.mse_loss(model(inputs["sample"] + noise, torch.randint(1000, (len(noise),))).sample, noise)
        return (loss, {}) if return_outputs else loss


class Classifier(modules.Wrapper):
    def forward(self, input_ids, attention_mask, labels):
        return vars(super().forward(input_ids, attention_mask, labels))


def _own(make, batch_of, cls, label):
    def parts(folder):
        batch = batch_of(ROWS, 0)
        rows = [{name: value[row] for name, value in batch.items()} for row in range(ROWS)]
        keywords = {"model": modules.build(make), "train_dataset": rows, "eval_dataset": rows[:7]}
        return cls, transformers.TrainingArguments, keywords, {"label_names": [label]}

    return parts


def _sentences(loss_name):
    def parts(folder):
        import sentence_transformers as st
        from sentence_transformers.sentence_transformer import evaluation, losses

        torch.manual_seed(0)
        model = st.SentenceTransformer(str(folder / "encoder"), device="cpu")
        texts = [" ".join(f"w{2 + (row * 7 + word) % 150}" for word in range(2 + row % 5)) for row in range(2 * ROWS)]
        columns = {"anchor": texts[:ROWS], "positive": texts[ROWS:]}
        settings = {"CachedMultipleNegativesRankingLoss": (20.0, st.util.cos_sim, 4), "SoftmaxLoss": (20, 3)}
        if loss_name == "SoftmaxLoss":  # It has parameters of its own.
            columns["label"] = [row % 3 for row in range(ROWS)]
        rows = datasets.Dataset.from_dict(columns)
        keywords = {
            "model": model,
            "loss": getattr(losses, loss_name)(model, *settings.get(loss_name, ())),
            "train_dataset": rows,
            "eval_dataset": rows.select(range(7)),
            "evaluator": evaluation.EmbeddingSimilarityEvaluator(texts[:5], texts[5:10], [0, 1, 0.5, 0.2, 0.9], 2),
        }
        return st.SentenceTransformerTrainer, st.SentenceTransformerTrainingArguments, keywords, {}

    return parts


CASES = {
    "contrastive": _own(modules.Contrastive, modules.pairs, transformers.Trainer, "y"),
    "tower": _own(modules.Pairs, modules.pairs, TowerTrainer, "y"),
    "wrapper": _own(Classifier, modules.tokens, transformers.Trainer, "labels"),
    "unet": _own(modules.unet, modules.images, DenoisingTrainer, "sample"),
    "sentences": _sentences("MultipleNegativesRankingLoss"),
    "cached": _sentences("CachedMultipleNegativesRankingLoss"),
    "softmax": _sentences("SoftmaxLoss"),
}


def _trainer(name, folder, output, dp):
    cls, arguments, keywords, settings = CASES[name](folder)
    size = GLOBAL_BATCH // (dp or 1)
    args = arguments(
        str(folder / output), use_cpu=True, max_steps=4, optim="sgd", learning_rate=0.05, logging_steps=1,
        per_device_train_batch_size=size, per_device_eval_batch_size=size, eval_strategy="steps", eval_steps=2,
        save_steps=2, report_to=[], disable_tqdm=True, **settings,
    )  # fmt: skip
    return (
        sw.parallel_trainer(cls)(args=args, layout=sw.Layout(dp=dp), **keywords) if dp else cls(args=args, **keywords)
    )


def _run(name, folder, dp):
    output = f"{name}-{dp}"
    trainer = _trainer(name, folder, output, dp)
    trainer.train()
    trainer.save_model()
    if dp:
        again = _trainer(name, folder, f"{output}-resumed", dp)
        again.train(str(folder / output / "checkpoint-2"))
        again.save_model()
    kept = ("loss", "grad_norm", "eval_loss", "eval_pearson_cosine")
    return {f"{key} {log['step']}": log[key] for log in trainer.state.log_history for key in kept if key in log}


def _run_all(names, folder, dp):
    return [_run(name, folder, dp) for name in names]


@pytest.mark.parity
@pytest.mark.parametrize(
    ("names", "library"),
    [
        slow(["contrastive", "tower"], "torch"),
        slow(["wrapper"], "torch"),
        slow(["unet"], "diffusers"),
        slow(["sentences", "cached", "softmax"], "sentence_transformers"),
    ],
)
def test_a_trainer_gives_the_stock_trainers_numbers_and_files(names, library, tmp_path):
    pytest.importorskip(library)
    zoo.build("BertModel").save_pretrained(tmp_path / "encoder")
    tokenizer().save_pretrained(tmp_path / "encoder")
    (expected,) = run_ranks(1, _run_all, names, tmp_path, None)
    found = run_ranks(2, _run_all, names, tmp_path, 2)[0]
    for name, ours, theirs in zip(names, found, expected, strict=True):
        assert ours == pytest.approx(theirs, rel=2e-4, abs=1e-4), name
        stock = tmp_path / f"{name}-None"
        for folder in (tmp_path / f"{name}-2", tmp_path / f"{name}-2-resumed"):
            assert {each.name for each in folder.iterdir() if each.is_file()} == {
                each.name for each in stock.iterdir() if each.is_file()
            }
            # As in the stock trainer, a checkpoint lacks the parameters of a loss.
            if not (name == "softmax" and folder.name.endswith("resumed")):
                assert_close(*(load_file(each / "model.safetensors") for each in (folder, stock)), folder.name)
