"""Fine-tuning with and without --merge-padding, beside transformers' Seq2SeqTrainer.

    python -m benchmarks.finetune_speed TRAIN TEST --size base --parts speed
    python -m benchmarks.finetune_speed TRAIN TEST --size tiny --parts cosine wer

TRAIN and TEST are data sets of short English clips. For the speed, the three take turns on each batch, in fp32. A step
is the forward and backward pass, clipping and AdamW; the features are ready. Seq2SeqTrainer needs accelerate.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.training_tools import verdict
from shardwright.speech.audio import load_audio
from shardwright.speech.text.error_rates import compare
from shardwright.tuning.data.clips import read_manifest
from shardwright.tuning.run.batches import RowOrder
from shardwright.tuning.run.model import load_model
from shardwright.tuning.run.prepare import Job, prepare
from shardwright.tuning.run.recipe import resolve
from shardwright.tuning.run.train import train
from shardwright.tuning.tasks.scores import paired_change

BATCH = 8
OURS = {"Shardwright": False, "Shardwright, --merge-padding": True}


def job_for(arguments: argparse.Namespace, output: Path, merged: bool) -> Job:
    flags = {"data": arguments.train, "model": arguments.size, "output": output, "language": "en", "save_every": 0}
    return prepare(resolve(flags | {"batch_size": BATCH, "epochs": 2}, {}, {"merge_padding": merged}))


def batches_of(job: Job, steps: int) -> list[dict[str, torch.Tensor]]:
    order = RowOrder([job.training[0].rows], (), BATCH, 0)
    return [job.task.batch([job.task.example(row, None) for row in order.rows(step + 1)]) for step in range(steps)]


def speed(arguments: argparse.Namespace, scratch: Path) -> None:
    jobs = {label: job_for(arguments, scratch / "unused", merged) for label, merged in OURS.items()}
    job = jobs["Shardwright"]
    batches = batches_of(job, arguments.steps + 1)
    models = {label: load_model(each).train() for label, each in jobs.items()}
    optimizers = {
        label: torch.optim.AdamW(model.parameter_groups(), 1e-5, fused=True) for label, model in models.items()
    }
    times: dict[str, list[float]] = {label: [] for label in ("Seq2SeqTrainer", *OURS)}
    taken: list[dict[str, torch.Tensor]] = []

    class Turns(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            times["Seq2SeqTrainer"].append(time.perf_counter() - self.started)
            batch = taken.pop(0)
            for label, model in models.items():
                started = time.perf_counter()
                model.forward_backward(batch)
                model.clip_grad_norm_(1.0)
                optimizers[label].step()
                optimizers[label].zero_grad()
                times[label].append(time.perf_counter() - started)

    def collate(indices: list[int]) -> dict[str, torch.Tensor]:
        taken.append(batches[indices[0]])
        return taken[-1]

    stock = transformers.WhisperForConditionalGeneration.from_pretrained(job.settings.model)
    stock.model.encoder.embed_positions.requires_grad_(False)
    settings = transformers.Seq2SeqTrainingArguments(
        scratch / "trainer",
        per_device_train_batch_size=1,  # Each item is a whole batch.
        num_train_epochs=1,
        learning_rate=1e-5,
        save_strategy="no",
        report_to=[],
        remove_unused_columns=False,
        disable_tqdm=True,
        use_cpu=True,
    )
    transformers.Seq2SeqTrainer(stock, settings, collate, list(range(len(batches))), callbacks=[Turns()]).train()
    rates = {
        label: BATCH * arguments.steps / sum(seconds[1:]) for label, seconds in times.items()
    }  # The first warms up.
    for label, rate in rates.items():
        print(f"{job.settings.model}, {label}: {rate:.2f} clips a second")
    theirs, exact, merged = rates.values()
    verdict("Merged, times as fast as Seq2SeqTrainer", merged / theirs, 2, at_least=True)
    verdict("Merged, times as fast as our exact run", merged / exact, 2, at_least=True)


def cosine(arguments: argparse.Namespace, scratch: Path) -> None:
    job = job_for(arguments, scratch / "unused", merged=True)
    merged, found = load_model(job).train(), []
    stock = transformers.WhisperForConditionalGeneration.from_pretrained(job.settings.model).train()
    for batch in batches_of(job, arguments.steps):
        merged.forward_backward(batch)
        stock(**batch).loss.backward()
        names = [name for name, parameter in merged.module.named_parameters() if parameter.requires_grad]
        flat = [
            torch.cat([model.get_parameter(name).grad.flatten() for name in names]) for model in (merged.module, stock)
        ]
        found.append(float(torch.cosine_similarity(flat[0].double(), flat[1].double(), dim=0)))
        merged.module.zero_grad()
        stock.zero_grad()
    print("Gradient cosines with the stock model:", ", ".join(f"{each:.4f}" for each in found))
    verdict("The worst, in per cent", 100 * min(found), 99, at_least=True)


def wer(arguments: argparse.Namespace, scratch: Path) -> None:
    clips, errors = read_manifest(arguments.test).clips, []
    for label, merged in OURS.items():
        train(job_for(arguments, scratch / label, merged))
        model = transformers.WhisperForConditionalGeneration.from_pretrained(scratch / label)
        processor = transformers.WhisperProcessor.from_pretrained(scratch / label)
        features = processor([load_audio(clip.path) for clip in clips], sampling_rate=16000, return_tensors="pt")
        texts = processor.batch_decode(model.generate(features.input_features), skip_special_tokens=True)
        errors.append([compare(clip.text or "", text, "en")[0] for clip, text in zip(clips, texts, strict=True)])
    exact, merged_errors = ([each.word_errors for each in run] for run in errors)
    change = paired_change(exact, merged_errors, [each.words for each in errors[0]])
    print(f"Held-out WER in plain transformers: exact {change.before:.2%}, merged {change.after:.2%}; {change}")


def main() -> None:
    parts = {"speed": speed, "cosine": cosine, "wer": wer}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--size", default="base")
    parser.add_argument("--steps", type=int, default=4, help="batches to time, and to compare gradients on")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        for part in arguments.parts:
            parts[part](arguments, Path(scratch))


if __name__ == "__main__":
    main()
