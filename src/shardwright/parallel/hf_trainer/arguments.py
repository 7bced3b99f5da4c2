"""A trainer's arguments: those that become options, and those that cannot be honoured."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from shardwright.common.processes import process_count
from shardwright.errors import OptionError
from shardwright.parallel.layout import Layout, Options

if TYPE_CHECKING:
    from transformers import PreTrainedModel, TrainingArguments

_REFUSED = {
    "fsdp": "The layout's dp shards the model",
    "deepspeed": "The layout's dp shards the model",
    "parallelism_config": "The layout says how the model is sharded",
    "auto_find_batch_size": "One rank alone cannot start again after running out of memory",
    "use_liger_kernel": "Options(fuse=True) fuses the norms and the loss",
    "fp16_full_eval": "Evaluation has the precision of training",
    "bf16_full_eval": "Evaluation has the precision of training",
    "save_on_each_node": "All hosts must share the output folder",
    "enable_jit_checkpoint": "All ranks must save at the same step",
    "model_init": "Pass the model itself",
    "split_batches": "Batch sizes count each data-parallel rank's examples",
}
_ASKED = "_shardwright_recomputes"  # For another trainer that is given the same arguments.
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")


def refuse_arguments(args: TrainingArguments, model_init: object) -> None:
    """Name the first argument that a sharded model cannot honour."""
    given = vars(args) | {"model_init": model_init, "split_batches": args.accelerator_config.split_batches}
    for name, reason in _REFUSED.items():
        if given.get(name):
            raise OptionError(f"parallel_trainer cannot honour {name}. {reason}, so leave it out.")
    if args.n_gpu > 1:
        raise OptionError(f"This process sees {args.n_gpu} GPUs. Start one process for each with torchrun.")
    if args.world_size != process_count():
        raise OptionError(
            f"There are {process_count()} processes, but the trainer's arguments know of {args.world_size}. Start the "
            "script with torchrun, and on a CPU pass use_cpu=True."
        )


def take_options(args: TrainingArguments, model: PreTrainedModel, options: Options) -> Options:
    """`options` with the precision, recomputation and compilation that `args` ask for, which the trainer then skips."""
    precision = "bf16" if args.bf16 else "fp16" if args.fp16 else options.precision
    if options.precision not in ("fp32", precision):
        raise OptionError(f"The trainer's {precision}=True conflicts with Options(precision={options.precision!r}).")
    recomputes = any(vars(args).get(name) for name in (*_CHECKPOINTING, _ASKED))
    vars(args)[_ASKED] = recomputes
    for module in model.modules():
        for name in (name for name in _CHECKPOINTING if vars(module).get(name) is True):
            recomputes = True
            setattr(module, name, False)
    vars(args).update({name: False for name in _CHECKPOINTING if name in vars(args)})
    args.average_tokens_across_devices = True  # As in one process.
    return dataclasses.replace(
        options,
        precision=precision,
        recompute=options.recompute or float(recomputes),
        compile=options.compile or bool(args.torch_compile),
    )


def refuse_losses_over_rows(args: TrainingArguments, layout: Layout) -> None:
    """Some of DPO's losses sort a batch's rows, or pool their tokens."""
    kinds = vars(args).get("loss_type") or ()
    kinds = [kinds] if isinstance(kinds, str) else kinds
    if layout.dp > 1 and (found := {"sft", "aot", "aot_pair", "aot_unpaired"} & set(kinds)):
        raise OptionError(
            f"parallel_trainer cannot honour loss_type {min(found)!r} under dp: it needs all rows. Use tp."
        )
