"""TRL's trainers that sample completions and reward them: GRPO and RLOO.

As with any other trainer, every rank is the one process, and only the models' calls are shared out. What is particular
here is that TRL also asks accelerate about the processes, and that it calls functions of the user's, such as rewards,
which may cost money or answer differently each time. The first rank alone calls those.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import logging
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from shardwright.errors import JobError, OptionError
from shardwright.parallel.comm import random
from shardwright.parallel.rewrite.editor import Editor
from shardwright.parallel.trees import map_tensors

logger = logging.getLogger(__name__)

_Base: Any = object
_JOIN = "join"  # The first rank's function has called a sharded model, so the others must run it too.
_LOGGERS = ("log_metric", "log_extra")  # What TRL gives a reward function to log with.


class OnlineTrainer(_Base):
    """A mixin that stands before `_ParallelTrainer`."""

    reward_funcs: list[Any]
    rollout_func: Any
    _in_function = False

    def __init__(self, *args: object, **kwargs: Any) -> None:
        if kwargs.get("average_over_ranks"):
            raise OptionError("average_over_ranks is not for online trainers, whose groups span the global batch.")
        super().__init__(*args, **kwargs)
        self.reward_funcs = [
            each if isinstance(each, torch.nn.Module) else partial(self._reward, each) for each in self.reward_funcs
        ]
        if getattr(self, "rollout_func", None):
            self.rollout_func = partial(self._once, self.rollout_func)
        if factories := getattr(self, "environment_factories", None):
            self.environment_factories = {name: partial(self._environment, make) for name, make in factories.items()}
            for pool in self._environment_pool.values():
                pool[:] = map(self._reset_once, pool)
        self._take_first_ranks_streams()  # TRL has given each process a seed of its own.

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        _count_completions(self.args, self._layout.dp)

    def _take_first_ranks_streams(self) -> None:
        mesh = self._sharded().mesh
        random.set_states(mesh.world.broadcast_object(random.get_states(mesh.device)), mesh.device)

    def training_step(self, *args: object, **kwargs: object) -> object:
        with _alone():
            return super().training_step(*args, **kwargs)

    def prediction_step(self, *args: object, **kwargs: object) -> object:
        with _alone():
            return super().prediction_step(*args, **kwargs)

    def _prepare_inputs(self, inputs: object) -> object:
        """TRL samples and scores the completions here, and deals them to the coming steps."""
        with self._global_sizes(self.args), self._sharded().apart():
            return super()._prepare_inputs(inputs)

    def _reward(self, function: Callable[..., object], /, **kwargs: Any) -> object:
        def rewards_and_logs() -> tuple[object, list[Any]]:
            logs: list[Any] = []

            def note(name: str, *args: object, **kwargs: object) -> None:
                logs.append((name, args, kwargs))

            noting = {name: partial(note, name) for name in _LOGGERS if name in kwargs}
            return list(self._awaited(function(**kwargs | noting))), logs

        rewards, logs = self._once(rewards_and_logs)
        for name, args, keywords in logs:
            kwargs[name](*args, **keywords)
        return rewards

    def _environment(self, make: Callable[[], object]) -> object:
        return self._reset_once(make())

    def _reset_once(self, environment: Any) -> object:
        environment.reset = partial(self._once, environment.reset)
        return environment

    def _tool_call_loop(self, *args: object, **kwargs: object) -> object:
        tables = zip(self._sync_tool_dicts, self._async_tool_dicts, strict=True)  # type: ignore[has-type]
        tools = [plain | awaited for plain, awaited in tables]
        self._sync_tool_dicts = [{name: partial(self._tool, tool) for name, tool in each.items()} for each in tools]
        return super()._tool_call_loop(*args, **kwargs)

    def _tool(self, tool: Callable[..., object], /, **arguments: object) -> object:
        """TRL makes text of any result but a list of a message's parts, and text can be sent."""

        def content() -> object:
            result = self._awaited(tool(**arguments))
            return result if isinstance(result, list) else str(result)

        return self._once(content)

    def _awaited(self, result: Any) -> Any:
        """TRL keeps one event loop for the functions that are asynchronous."""
        if inspect.iscoroutine(result):
            return asyncio.run_coroutine_threadsafe(result, self.async_loop).result()
        return result

    def _once(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
        """What `function` returns on the first rank. The others call it only if it runs a sharded model. Collective."""
        if self._in_function:  # Such as a tool that resets its environment.
            return function(*args, **kwargs)
        world = self._sharded().mesh.world
        message: Any = world.broadcast_object(None) if world.rank else _JOIN
        if isinstance(message, str):
            summon = None if world.rank else partial(world.broadcast_object, _JOIN)
            self._in_function = True
            try:
                with self._sharing.changed(summon=summon):
                    result = pickle.dumps(map_tensors(torch.Tensor.cpu, function(*args, **kwargs)))
            except Exception as error:
                world.broadcast_object(JobError(str(error)))
                raise
            finally:
                self._in_function = False
            message = world.broadcast_object(result)
        if isinstance(message, JobError):
            raise message
        self._take_first_ranks_streams()
        return pickle.loads(message)


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """accelerate's own `gather` and `gather_object` would bring each rank's copy of the global batch."""
    from accelerate import DistributedType, PartialState

    editor = Editor()
    editor.set(PartialState(), "distributed_type", DistributedType.NO)
    try:
        yield
    finally:
        editor.undo()


def _count_completions(args: Any, dp: int) -> None:
    """TRL's config has counted every process as one with a batch of its own."""
    counted = args.generation_batch_size
    args.generation_batch_size = args.per_device_train_batch_size * dp * args.steps_per_generation
    sizes = {
        f"per_device_train_batch_size x steps_per_generation x dp is {args.generation_batch_size}": (
            args.generation_batch_size,
            args.num_generations,
        )
    }
    if args.eval_strategy != "no":
        size = args.per_device_eval_batch_size * dp
        sizes[f"per_device_eval_batch_size x dp is {size}"] = size, args.num_generations_eval or args.num_generations
    for what, (size, group) in sizes.items():
        if size % group:
            raise OptionError(
                f"{what}, which is no multiple of the {group} generations of a prompt. Ranks that share a model count "
                "as one device, so make the batch larger."
            )
    # The config does not tell which of the two its user gave.
    may_be_given = args.steps_per_generation != args.gradient_accumulation_steps
    if counted != args.generation_batch_size and may_be_given and args.process_index == 0:
        logger.warning(
            "Ranks that share a model count as one device, so with steps_per_generation=%d, generation_batch_size is "
            "%d and not %d. To sample %d completions at once, give steps_per_generation=%d.",
            args.steps_per_generation,
            args.generation_batch_size,
            counted,
            counted,
            counted // (args.per_device_train_batch_size * dp),
        )
