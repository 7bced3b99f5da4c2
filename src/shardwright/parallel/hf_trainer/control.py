"""What a callback asks for on one rank, such as to stop or to save, all ranks do."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from shardwright.parallel.rewrite.editor import Editor

_FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")
# The trainer reads the flags after these, and after it logs or evaluates, which scripts also do on one rank.
_DECIDING = ("on_substep_end", "on_step_end", "on_epoch_end", "on_save")
_Base: Any = object


class SharedControl(_Base):
    """A mixin that stands before a `Trainer`. Its subclass gives `_sharded()` and `_before_first_step()`."""

    _loop_logs = False  # Whether the next call of `log` is the loop's own, which all ranks make.

    def train(self, *args: object, **kwargs: object) -> object:
        editor = Editor()
        handler = self.callback_handler
        editor.set(handler, "call_event", functools.partial(self._call_event, handler.call_event))
        try:
            return super().train(*args, **kwargs)
        finally:
            editor.undo()

    def _call_event(self, call: Callable[..., object], event: str, *args: object, **kwargs: object) -> object:
        control = call(event, *args, **kwargs)
        if event == "on_train_begin":
            self._before_first_step()
        if event in _DECIDING:
            self._agree(control)
        return control

    def _maybe_log_save_evaluate(self, *args: object, **kwargs: object) -> None:
        self._loop_logs = self.control.should_log and self.state.global_step > self._globalstep_last_logged
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def log(self, *args: object, **kwargs: object) -> None:
        by_loop = self._loop_logs
        self._loop_logs = False
        super().log(*args, **kwargs)
        if by_loop:
            self._agree(self.control)

    def _evaluate(self, *args: object, **kwargs: object) -> object:
        metrics = super()._evaluate(*args, **kwargs)
        self._agree(self.control)
        return metrics

    def _agree(self, control: Any) -> None:
        mesh = self._sharded().mesh
        counts = mesh.world.sum_counts([bool(getattr(control, flag)) for flag in _FLAGS], mesh.device)
        for flag, count in zip(_FLAGS, counts, strict=True):
            setattr(control, flag, count > 0)
