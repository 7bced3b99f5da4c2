"""A trainer's class and arguments: what becomes an option, what cannot be honoured, and what is known of the loss."""

from __future__ import annotations

import dataclasses
import inspect
import re
import sys
from typing import TYPE_CHECKING

from shardwright.common.processes import process_count
from shardwright.errors import OptionError
from shardwright.parallel.layout import Options
from shardwright.parallel.rewrite.skeleton import core_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel, Trainer, TrainingArguments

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
    "batch_rebalance": "Its batches depend on the number of processes",
    "use_vllm": "The sharded model samples by itself",
    "use_transformers_continuous_batching": "The sharded model samples by itself",
    "cast_lm_head_to_fp32": "The head has the precision of training",
}
_OLDEST_TRL = (1, 15)
_ONLINE_TRAINERS = ("GRPOTrainer", "RLOOTrainer")
_TRL_TRAINERS = (
    *("SFTTrainer", "DPOTrainer", "KTOTrainer", "RewardTrainer", "ORPOTrainer", "CPOTrainer", "GKDTrainer"),
    *_ONLINE_TRAINERS,
)
_DPO_OVER_ROWS = {"sft", "aot", "aot_unpaired"}  # These losses sort the rows, or pool their tokens.
_CHANGES_LOSS = re.compile("_?compute_loss|(training|prediction)_step|_prepare_inputs?|get_batch_samples")
_ASKED = "_shardwright_recomputes"  # For another trainer that is given the same arguments.
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")


def refuse_arguments(args: TrainingArguments, model_init: object) -> None:
    """Name the first argument that a sharded model cannot honour."""
    given = vars(args) | {"model_init": model_init, "split_batches": args.accelerator_config.split_batches}
    given["batch_rebalance"] = given.get("train_sampling_strategy") == "batch_rebalance"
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


def refuse_trainer(cls: type) -> None:
    """Refuse an old release of TRL, and those of its trainers whose numbers would not be one process's."""
    found = trl_classes(cls)
    if not found:
        return
    release = sys.modules["trl"].__version__
    if tuple(map(int, release.split(".")[:2])) < _OLDEST_TRL:
        oldest = ".".join(map(str, _OLDEST_TRL))
        raise OptionError(f"parallel_trainer needs TRL {oldest} or later, not {release}: pip install 'trl>={oldest}'.")
    if unknown := next((each for each in found if not _is_supported(each)), None):
        raise OptionError(
            f"parallel_trainer does not support TRL's {unknown.__name__}, of {unknown.__module__}. It supports "
            f"{', '.join(_TRL_TRAINERS)}."
        )


def _is_supported(cls: type) -> bool:
    """An experiment may give its trainer the name of the one that it changes."""
    method = cls.__name__.removesuffix("Trainer").lower()
    is_at_home = bool({method, f"{method}_trainer"}.intersection(cls.__module__.split(".")[:3]))
    return (cls.__name__ in _TRL_TRAINERS and is_at_home) or cls.__name__.endswith(("BaseTrainer", "Mixin"))


def trl_classes(cls: type) -> list[type]:
    """Those of TRL's classes that `cls` is, or derives from."""
    return [each for each in cls.__mro__ if _library(each) == "trl"]


def is_online(cls: type) -> bool:
    """Whether the trainer samples completions and rewards them."""
    return any(each.__name__ in _ONLINE_TRAINERS for each in trl_classes(cls))


def has_stock_loss(trainer: Trainer, *owners: str) -> bool:
    """Whether `compute_loss` is that of one of the library classes `owners`, and nothing of the user's changes it."""
    if getattr(trainer, "compute_loss_func", None) or getattr(trainer, "label_smoother", None):
        return False
    classes = [each for each in type(trainer).__mro__ if _library(each) != "shardwright"]
    users = [trainer, *(each for each in classes if _library(each) not in ("transformers", "trl"))]
    if any(_CHANGES_LOSS.fullmatch(name) for each in users for name in vars(each)):
        return False
    return next(each for each in classes if "compute_loss" in vars(each)).__name__ in owners


def has_users_loss(trainer: Trainer) -> bool:
    """Whether anything but the code of transformers and TRL computes the loss."""
    return not has_stock_loss(trainer, "Trainer", *_TRL_TRAINERS)


def loads_by_rank(trainer: Trainer, has_one_mean: bool) -> bool:
    """Whether each rank had best load its own examples: they are large, and the loss is exact that way too.

    `has_one_mean` tells whether the model's own loss is known to be one mean over its labels or rows.
    """
    names = inspect.signature(core_of(trainer.model).forward).parameters
    if not any(name.startswith(("pixel_values", "input_features")) for name in names):
        return False
    kinds = vars(trainer.args).get("loss_type") or ()
    if _DPO_OVER_ROWS.intersection([kinds] if isinstance(kinds, str) else kinds):
        return False
    return has_stock_loss(trainer, "SFTTrainer", "DPOTrainer") or (has_one_mean and has_stock_loss(trainer, "Trainer"))


def _library(cls: type) -> str:
    return cls.__module__.partition(".")[0]
