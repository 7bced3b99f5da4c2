"""`ParallelModel`: one rank's view of a model that is sharded over several."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from shardwright.common.cuda import advise_on_precision
from shardwright.errors import ModelError, OptionError, StorageError
from shardwright.parallel.api.planning import plan_and_rewrite, with_defaults
from shardwright.parallel.checkpoint import resume
from shardwright.parallel.checkpoint.loading import Pretrained
from shardwright.parallel.checkpoint.saving import Saver
from shardwright.parallel.checkpoint.shards import NOT_WHOLE
from shardwright.parallel.layers.calls import Forward
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.layout import Layout, Options
from shardwright.parallel.policy import Policy
from shardwright.parallel.rewrite.any_module import is_any_module
from shardwright.parallel.rewrite.frozen import keeping_frozen_type, require_packable
from shardwright.parallel.rewrite.skeleton import core_of
from shardwright.parallel.step.executor import HALF_TYPES, Executor
from shardwright.parallel.step.objective import LossFunction
from shardwright.parallel.step.passes import Rewritten
from shardwright.parallel.step.scaling import LossScale
from shardwright.store.checkpoint_format import read_manifest
from shardwright.store.four_bit import PACKED, Packing, packings_in

if TYPE_CHECKING:
    from peft import LoraConfig
    from transformers import PreTrainedConfig

logger = logging.getLogger(__name__)

Batches = Mapping[str, Any] | Sequence[Mapping[str, Any]]
_RESTORED = "This ParallelModel has been restored. Use the model that restore returned."
_EXTRA_STATES = "extra_states"  # In a manifest: the caller's `extra` is paired with the modules' own extra state.
_SAVED_TYPES: dict[object, torch.dtype] = {
    name: dtype
    for short, dtype in {"fp32": torch.float32, **HALF_TYPES}.items()
    for name in (short, dtype, str(dtype).removeprefix("torch."))
}


class ParallelModel:
    """A model sharded over ranks. Make one with `parallelize` or `from_pretrained`.

    Every rank makes the same calls, in the same order. Ranks with the same `dp_rank` pass the same inputs.

    Attributes:
        module: The rewritten model, which holds this rank's share of the parameters.
        device: Where that share is.
        dp_rank: Which share of each batch this rank takes.
        dp_size: The number of those shares.
    """

    def __init__(
        self, module: nn.Module, rewritten: Rewritten, allocate: bool = False, new: Sequence[str] = ()
    ) -> None:
        try:
            require_packable(rewritten.design)
        except OptionError:
            rewritten.editor.undo()
            raise
        mesh = rewritten.state.mesh
        self.module: Any = module
        self.device = mesh.device
        self.dp_rank = mesh.dp.rank
        self.dp_size = mesh.dp.size
        self._skipped = False
        types = {name: parameter.dtype for name, parameter in rewritten.model.named_parameters()}
        self._running: Executor | None = Executor(rewritten, allocate)
        self._saving: Saver | None = Saver(module, self._running.shards, rewritten.editor, types, new)
        self._running.shards.guard_state_dicts(rewritten.editor)
        rewritten.owner = self
        for each in (each for each in rewritten.model.modules() if isinstance(each, PreTrainedModel)):
            rewritten.editor.set(each, "resize_token_embeddings", _refuse_resizing)
        if mesh.world.size > 1:
            rewritten.editor.wrap(rewritten.model, _refuse_own_training, rewritten.state)
            for each in (each for each in {module, rewritten.model} if hasattr(each, "save_pretrained")):
                rewritten.editor.set(each, "save_pretrained", _refuse_own_saving)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        layout: Layout | None = None,
        options: Options | None = None,
        model_class: type | None = None,
        *,
        policy: Policy | None = None,
        config: PreTrainedConfig | None = None,
        lora: LoraConfig | None = None,
    ) -> ParallelModel:
        """Read only this rank's share of a saved model. As in transformers, it starts in evaluation mode.

        Args:
            name: A folder or a hub name, with weights in safetensors or in `pytorch_model.bin`.
            layout: Where the parts go.
            options: How they compute.
            model_class: The class to build, if not the one that was saved. A head that the files lack is
                initialised from torch's seed on rank 0.
            policy: A policy to use in place of the registered one.
            config: A config to use in place of the saved one.
            lora: A `peft.LoraConfig`, for new adapters.
        """
        layout, options = with_defaults(layout, options)
        source = Pretrained(os.path.expanduser(name), config, model_class, lora)
        options = keeping_frozen_type(source.model, options)
        rewritten = plan_and_rewrite(core_of(source.model), policy, layout, options, alone=False)
        parallel = cls(source.model, rewritten, allocate=True, new=source.new)
        source.fill(parallel._executor.shards, rewritten.parameter_rules)
        return parallel

    @property
    def _executor(self) -> Executor:
        if self._running is None:
            raise ModelError(_RESTORED)
        return self._running

    @property
    def _saver(self) -> Saver:
        if self._saving is None:
            raise ModelError(_RESTORED)
        return self._saving

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not (name == "config" or hasattr(PreTrainedModel, name)):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        raise _NoModule(
            f"A ParallelModel is not a torch module, and has no {name!r}; its `module` has. For a Trainer, pass the "
            "plain model to shardwright.parallel_trainer(Trainer)(model=model, layout=layout, ...)."
        )

    @property
    def skipped(self) -> bool:
        """Whether this step has met a value that is not finite, and so has no gradients."""
        if self._running:
            self._running.accumulation.notice()
        return self._skipped

    @property
    def loss_scale(self) -> float:
        """What the loss is multiplied by in the backward pass: 1 unless the precision is fp16."""
        return self._executor.scale.value if self._executor.scale else 1.0

    def train(self, mode: bool = True) -> ParallelModel:
        """Switch dropout, LayerDrop, SpecAugment and recomputation on, or off."""
        self.module.train(mode)
        return self

    def eval(self) -> ParallelModel:
        """Switch to evaluation mode, as `train(False)` does."""
        return self.train(False)

    def freeze(self, pattern: str) -> None:
        """Stop training the parameters whose name matches a shell-style `pattern`, such as "*encoder.*"."""
        shards = self._executor.shards
        matched = [p for p in shards.placements if any(fnmatchcase(path, pattern) for path in p.paths)]
        if not matched:
            raise OptionError(f"No parameter matches {pattern!r}. Their names are like {shards.placements[0].name}.")
        newly_frozen = any(shards.model.get_parameter(p.name).requires_grad and len(p.shape) > 1 for p in matched)
        for placement in matched:
            parameter = shards.model.get_parameter(placement.name).requires_grad_(False)
            if placement.may_be_narrow and not placement.shard:
                parameter.data = parameter.data.bfloat16()
                parameter.grad = None
        if self._executor.rewritten.design.options.frozen_dtype == "nf4" and newly_frozen:
            logger.warning("%s is not quantised. For nf4, freeze it before parallelize.", pattern)
        elif any(p.may_be_narrow and p.shard and p.dtype != torch.bfloat16 for p in matched):
            logger.warning("FSDP has sharded %s in fp32. For frozen_dtype, freeze it before parallelize.", pattern)

    def parameter_groups(self, weight_decay: float | None = None) -> list[dict[str, Any]]:
        """This rank's trainable parameters, for an optimiser.

        With `weight_decay`, matrices get it, and biases and norms go in a second group that does not. Those of other
        pipeline stages are in the groups, empty, so that a norm over a group is the whole model's.
        """
        parameters = [parameter for parameter in self._executor.parameters() if parameter.requires_grad]
        if weight_decay is None:
            return [{"params": parameters}]
        return [
            {"params": [parameter for parameter in parameters if parameter.ndim > 1], "weight_decay": weight_decay},
            {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "weight_decay": 0.0},
        ]

    def forward_backward(self, batch: Batches, loss_fn: LossFunction | None = None) -> Tensor:
        """Add the gradients of the stock model's loss on the whole global batch to `.grad`, and return that loss.

        If the loss or any gradient is not finite, every `.grad` on every rank is None and `skipped` is true. When
        gradients are accumulated, that holds for the step's remaining calls too.

        Args:
            batch: This data-parallel rank's rows, as the model's keyword arguments, labels included. A list is
                its microbatches, which are not cut further. With `num_items_in_batch`, the count over all ranks and
                all the step's calls, the loss is the batch's sum over that count.
            loss_fn: `loss_fn(outputs, microbatch)` returns a sum and a count. The loss is then the sum of all the
                sums over that of all the counts. It sees this rank's whole batch, unless
                the layout sets `microbatches`. For a module that is no transformers model it sees the global batch,
                and may be left out if the module returns its loss.
        """
        if self._executor.mesh.rank == 0:
            advise_on_precision(self.device, self._executor.rewritten.design.options.precision)
        loss, kept = self._executor.train(batch, loss_fn)
        self._skipped = not kept
        return _without_backward(loss)

    def loss(self, batch: Batches, loss_fn: LossFunction | None = None) -> Tensor:
        """What `forward_backward` would return, without the gradients. In evaluation mode no padding is merged."""
        return _without_backward(self._executor.evaluate(batch, loss_fn))

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Scale the whole model's gradient down to an L2 norm of `max_norm`. Returns its norm before."""
        if not max_norm >= 0:
            raise OptionError(f"max_norm must be 0 or more, not {max_norm!r}. With math.inf, nothing is clipped.")
        self._executor.accumulation.end_step()
        return self._executor.gradients.clip(max_norm)

    def __call__(self, *args: object, **inputs: object) -> Any:
        """The model's whole outputs for this rank's inputs, without gradients."""
        outputs = self._executor.call(self._executor.rewritten.model, args, inputs, search=False)
        if isinstance(outputs, Mapping) and isinstance(outputs.get("loss"), Tensor):
            _without_backward(outputs["loss"])
        return outputs

    def generate(self, *args: object, **inputs: object) -> Any:
        """transformers' `generate`, with whole results for this rank's inputs."""
        model = self._executor.rewritten.model
        if is_any_module(model) or not model.can_generate():
            raise ModelError(f"{type(model).__name__} does not generate.")
        mesh = self._executor.mesh
        settings = (model.generation_config, inputs.get("generation_config"))
        timed = inputs.get("max_time") or any(getattr(each, "max_time", None) for each in settings)
        if timed and mesh.tp.size * mesh.pp.size * mesh.ep.size > 1:
            raise OptionError("max_time would stop the ranks at different tokens, and hang. Use max_new_tokens.")
        caches = [
            inputs.get("cache_implementation"),
            *(getattr(each, "cache_implementation", None) for each in settings),
        ]
        if mesh.ep.size > 1 and any("static" in str(cache) for cache in caches):
            raise OptionError("Under ep, a rank that has finished goes on, which would overflow a static cache.")
        if check := self._executor.rewritten.before_generating:
            check()
            self._executor.rewritten.before_generating = None
        # Under ep, a rank that has finished must go on serving its experts.
        return self._executor.call(model.generate, args, {"synced_gpus": mesh.ep.size > 1, **inputs}, search=True)

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, merge_lora: bool = False, dtype: torch.dtype | str | None = None
    ) -> None:
        """Write an ordinary model from rank 0, a tensor at a time. A PEFT model gives its adapter, unless merged.

        `dtype` is "fp32", "bf16" or "fp16", by that name or torch's. By default each weight has the type that it came
        in. All ranks call it, or rank 0 alone.
        """
        if dtype is not None and dtype not in _SAVED_TYPES:
            raise OptionError(f"dtype must be one of fp32, bf16 and fp16, by that name or torch's, not {dtype!r}.")
        with self._saver.saving(Path(folder).expanduser(), merge_lora, _SAVED_TYPES.get(dtype)):
            pass

    def state_dict(self, *args: object, **kwargs: object) -> NoReturn:
        """Refuse, and say how to save."""
        raise ModelError(f"A ParallelModel has no state_dict. {NOT_WHOLE}")

    def save_checkpoint(
        self, folder: str | os.PathLike[str], optimizer: resume.Optimizers, extra: object = None
    ) -> None:
        """Write all that training needs to go on, to a new folder that all ranks see.

        `optimizer` may be a list of several, such as Muon and AdamW.
        Rank 0's `extra` is kept with it: numbers, text and tensors, in any nesting of lists, tuples and dicts.
        """
        executor = self._executor
        scale = executor.scale and dataclasses.asdict(executor.scale)
        progress: dict[str, Any] = {"seed": executor.seed, "draws": executor.draws, "loss_scale": scale}
        modules = executor.shards.model.named_modules()
        if states := {path: each.get_extra_state() for path, each in modules if _has_extra_state(each)}:
            progress[_EXTRA_STATES] = True
            extra = (extra, states)
        if packings := self._packings:
            progress[PACKED] = {name: dataclasses.asdict(packing) for name, packing in packings.items()}
        resume.save(Path(folder).expanduser(), executor.shards, optimizer, progress, extra)

    def load_checkpoint(self, folder: str | os.PathLike[str], optimizer: resume.Optimizers) -> Any:
        """Read a checkpoint that was written under any layout. Returns its `extra`.

        As in torch, the optimiser's settings, such as its learning rate, become the saved ones.
        """
        executor = self._executor
        folder = Path(folder).expanduser()
        with executor.shards.together(f"read the checkpoint {folder}"):
            kinds = [_four_bit_kinds(each) for each in (packings_in(read_manifest(folder)), self._packings)]
            if kinds[0] != kinds[1]:
                raise StorageError(
                    f"The frozen weights are {kinds[0]} in the checkpoint {folder}, but {kinds[1]} here."
                )
        progress, extra = resume.load(folder, executor.shards, optimizer)
        if progress.get(_EXTRA_STATES):
            extra, states = extra
            for path, state in states.items():
                executor.shards.model.get_submodule(path).set_extra_state(state)
        executor.seed = progress["seed"]
        executor.draws = progress["draws"]
        if executor.scale and progress["loss_scale"]:
            executor.scale = LossScale(**progress["loss_scale"])
        return extra

    @property
    def _packings(self) -> dict[str, Packing]:
        return {each.name: each.packing for each in self._executor.shards.placements if each.packing}


def _has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def _four_bit_kinds(packings: Mapping[str, Packing]) -> str:
    return " and ".join(sorted({f"in {packing.kind}" for packing in packings.values()})) or "not in 4 bits"


class _NoModule(ModelError, AttributeError):
    """This error is also an `AttributeError`, for those who only ask whether there is such an attribute."""


def _without_backward(loss: Tensor) -> Tensor:
    vars(loss).update(backward=_refuse_backward, __getstate__=dict)  # The second keeps both out of a pickle.
    return loss


def _refuse_backward(*args: object, **kwargs: object) -> None:
    raise ModelError("This loss has no backward pass. forward_backward(batch) adds the gradients by itself: then step.")


def _refuse_resizing(*args: object, **kwargs: object) -> None:
    raise ModelError("The embedding has been sharded already. Call resize_token_embeddings before parallelize.")


def _refuse_own_training(state: RunState, forward: Forward, /, *args: object, **kwargs: object) -> object:
    if torch.is_grad_enabled() and not state.running:
        raise ModelError(
            "This model is sharded over ranks, and its own backward pass would give only partial gradients. Use "
            "the ParallelModel: forward_backward(batch) to train, or call it for outputs. For a Trainer, see "
            "shardwright.parallel_trainer."
        )
    return forward(*args, **kwargs)


def _refuse_own_saving(*args: object, **kwargs: object) -> None:
    raise ModelError(NOT_WHOLE)


def take_apart(parallel: ParallelModel) -> None:
    """Give every rank the whole parameters, and end the use of `parallel`."""
    parallel._executor.gradients.whole.forget()
    parallel._executor.shards.make_whole()
    parallel._running = None
    parallel._saving = None
