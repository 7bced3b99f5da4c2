"""`finetune --pack` beside transformers' Trainer with padding, and which model types may be packed.

    python -m benchmarks.packing speed chat.jsonl --steps 8
    python -m benchmarks.packing types

For the speed, the two take turns on the same rows, in fp32 and from the same weights. Trainer pads each batch to its
longest row. A step is the forward and backward pass, clipping and AdamW; the tokens are ready.

`types` asks `--pack` about each causal model type. For those that it accepts, it compares the loss and every gradient
of a shrunken copy on packed and on padded rows, with other weights and longer rows than the proof had.
"""

from __future__ import annotations

import argparse
import collections
import functools
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.training_tools import verdict
from shardwright.errors import OptionError
from shardwright.parallel.miniature.comparison import CHECK_TOLERANCE, relative_errors
from shardwright.parallel.miniature.dummy_inputs import run
from shardwright.parallel.miniature.miniature import make_miniature
from shardwright.parallel.miniature.shrink import Needs
from shardwright.parallel.rewrite.skeleton import build_skeleton
from shardwright.tuning.run.batches import RowOrder
from shardwright.tuning.run.model import load_model
from shardwright.tuning.run.prepare import prepare
from shardwright.tuning.run.recipe import resolve
from shardwright.tuning.tasks.packed import packed_batch, require_packable
from shardwright.tuning.tasks.task import IGNORED
from shardwright.tuning.tasks.tokens import TextExample, padded

RATE = 1e-5
LENGTHS = (70, 41, 17, 9, 5, 66)


def speed(arguments: argparse.Namespace, scratch: Path) -> None:
    flags = {"data": arguments.data, "model": arguments.model, "output": scratch / "unused", "pack": True}
    job = prepare(resolve(flags, {}, {}))
    order = RowOrder([job.training[0].rows], (), arguments.batch_size, arguments.seed)
    epoch = [[job.task.example(row, None) for row in order.rows(step + 1)] for step in range(order.steps_per_epoch)]
    for name, some in (("An epoch", epoch), ("The timed steps", epoch[: arguments.steps])):
        sizes = [
            sum(make(rows)["input_ids"].numel() for rows in some) for make in (job.task.tokens.batch, job.task.batch)
        ]
        print(f"{name}: {sizes[0]:,} positions with padding, and {sizes[1]:,} packed", flush=True)
    steps = [[min(epoch[0], key=lambda example: len(example.ids))], *epoch[: arguments.steps]]  # The first warms up.
    ours = load_model(job).train()
    optimizer = torch.optim.AdamW(ours.parameter_groups(), RATE, weight_decay=0, fused=True)
    waiting = collections.deque(steps)
    times: list[tuple[float, float]] = []
    losses = []

    class Turns(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            between = time.perf_counter()
            losses.append(float(ours.forward_backward(job.task.batch(waiting.popleft()))))
            ours.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()
            times.append((between - self.started, time.perf_counter() - between))

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs and len(times) > 1:
                theirs, packed = times[-1]
                line = f"Trainer {theirs:.1f} s, loss {logs['loss']:.5f}; --pack {packed:.1f} s, loss {losses[-1]:.5f}"
                print(line, flush=True)

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_: Any) -> Any:
            return range(len(steps))

    settings = transformers.TrainingArguments(
        scratch / "trainer",
        per_device_train_batch_size=1,  # Each item is a whole batch.
        num_train_epochs=1,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        remove_unused_columns=False,
        disable_tqdm=True,
        use_cpu=True,
    )
    stock = transformers.AutoModelForCausalLM.from_pretrained(job.settings.model, dtype=torch.float32)
    trainer = InOrder(stock, settings, lambda items: job.task.tokens.batch(items[0]), steps, callbacks=[Turns()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    theirs, packed = map(sum, zip(*times[1:], strict=True))
    verdict("--pack, times as fast as Trainer", theirs / packed, 1.5, at_least=True)


def compare(model_type: str) -> str:
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]
    try:
        config = transformers.AutoConfig.for_model(model_type)
        skeleton = build_skeleton(config, getattr(transformers, model_class))
    except Exception:
        return "not built"
    try:
        require_packable(config, model_class, "it")
    except OptionError as error:
        return f"refused: {error}"
    miniature = make_miniature(skeleton, Needs())
    tokens = miniature.inputs[0]["input_ids"].flatten()
    rows = [tokens[torch.randint(len(tokens), (length,))].tolist() for length in LENGTHS]
    labels = [[IGNORED, *ids[1:]] for ids in rows]
    packed = packed_batch(list(map(TextExample, rows, labels)), 0, 128, 1)
    apart = {"input_ids": padded(rows, 0), "attention_mask": padded([[1] * len(ids) for ids in rows], 0)}
    results = []
    for batch in (packed, apart | {"labels": padded(labels, IGNORED)}):
        model = miniature.copy(seed=1)
        loss = run(model, batch).loss
        loss.backward()
        results.append({"loss": loss.detach()} | {name: each.grad for name, each in model.named_parameters()})
    name, error = next(iter(relative_errors(*results).items()))
    return "exact" if error <= CHECK_TOLERANCE else f"DIFFERS: {name} by {error:.1e}"


def types(names: list[str]) -> bool:
    from benchmarks.census import in_processes, warm_up

    warm_up()
    names = names or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    counts = collections.Counter[str]()
    for place, result in in_processes([functools.partial(compare, name) for name in names], 1, 120):
        print(names[place], result or "FAILS", flush=True)
        counts[(result or "FAILS").partition(":")[0]] += 1
    print(dict(counts))
    return any(status.isupper() for status in counts)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    timed = parts.add_parser("speed")
    timed.add_argument("data", type=Path)
    timed.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    timed.add_argument("--steps", type=int, default=8)
    timed.add_argument("--seed", type=int, default=0)
    timed.add_argument("--batch-size", type=int, default=8)
    parts.add_parser("types").add_argument("names", nargs="*", help="Default: all.")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if arguments.part == "types":
        return types(arguments.names)
    with tempfile.TemporaryDirectory() as scratch:
        speed(arguments, Path(scratch))
    return False


if __name__ == "__main__":
    sys.exit(main())
