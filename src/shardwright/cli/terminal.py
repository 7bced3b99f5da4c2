"""Progress, warnings and errors: on standard error, from rank 0."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from shardwright.errors import JobError

# Messages quote users' file names and text, so nothing in them may be read as markup.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def is_first_rank() -> bool:
    """Whether this process is the one that talks to the user."""
    return os.environ.get("RANK", "0") == "0"


def progress_bar() -> Progress:
    """A bar for tasks added with `add_task(description, total=..., detail="")`."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        redirect_stdout=False,
        disable=not is_first_rank(),
    )


@contextlib.contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    """Turn a GPU's running out of memory into one message that ends with `advice`."""
    try:
        yield
    except RuntimeError as error:
        import torch

        if not isinstance(error, torch.OutOfMemoryError):
            raise
        raise JobError(f"The GPU ran out of memory. {advice}") from None


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        console.print(prefix + record.getMessage())


def show_log() -> None:
    """Print what the library logs. Call it once in each process."""
    logger = logging.getLogger("shardwright")
    logger.handlers = [_Handler()]
    logger.setLevel(logging.INFO if is_first_rank() else logging.ERROR)
    logger.propagate = False
