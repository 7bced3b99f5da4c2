"""Results go to standard output. Progress, warnings and errors go to standard error, from rank 0."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from shardwright.errors import JobError, StorageError

# Messages quote users' file names and text, so nothing in them may be read as markup.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def is_first_rank() -> bool:
    """Whether this process is the one that talks to the user."""
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Tell the user something, once however many ranks there are."""
    if is_first_rank():
        console.print(message)


def require_stdout() -> None:
    """Refuse to work for a standard output that is closed."""
    if sys.stdout is None:
        raise StorageError("Cannot write to standard output: it is closed.")


def emit(text: str) -> None:
    """Put a result on standard output, as UTF-8 and at once."""
    require_stdout()
    content = text.encode(errors="backslashreplace")
    try:
        if sys.stdout.isatty() and console.is_terminal:
            console.print(content.decode(), end="")  # Above the progress bar, which would otherwise overwrite it.
        else:
            typer.echo(content, nl=False)
    except OSError as error:
        abandon_stdout()
        raise StorageError(f"Cannot write to standard output: {error.strerror}.") from None


def abandon_stdout() -> None:
    """Drop what standard output could not take. Python would try it again at exit, and report that too."""
    with contextlib.suppress(OSError):
        sys.stdout.close()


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
    """Turn a GPU's running out of memory into one message that ends with `advice`, where {half} is its 16-bit type."""
    try:
        yield
    except RuntimeError as error:
        import torch

        from shardwright.common.cuda import half_precision

        if not isinstance(error, torch.OutOfMemoryError):
            raise
        half = half_precision(torch.device("cuda")) if torch.cuda.is_available() else "bf16"
        raise JobError(f"The GPU ran out of memory. {advice.format(half=half)}") from None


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
