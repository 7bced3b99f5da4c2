"""Results go to standard output. Progress, warnings and errors go to standard error, from rank 0."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import typer
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
)

from shardwright.errors import JobError, ShardwrightError, StorageError
from shardwright.speech.notice import Notice
from shardwright.speech.transcript.writers import escape_controls

_MOST_NOTICES = 5  # Shown for one recording.
_FIRST_LINE_SECONDS = 1
_MOST_SECONDS_BETWEEN_LINES = 30
# How torch, C++, the C library, the dynamic loader and Python's threads say that they got no memory.
_NO_MEMORY = re.compile(
    "can't allocate memory|Cannot allocate memory|not enough memory|bad_alloc|failed to map segment"
    "|can't start new thread"
)

# Messages quote users' file names and text, so nothing in them may be read as markup.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def is_first_rank() -> bool:
    """Whether this process is the one that talks to the user."""
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Tell the user something, once however many ranks there are."""
    if is_first_rank():
        complain(message)


def complain(message: str) -> None:
    """Tell the user something from any rank. No escape code in a name or a text that it quotes reaches the terminal."""
    console.print(escape_controls(message))


def clock(seconds: float) -> str:
    """A time as hours, minutes and seconds."""
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def require_stdout() -> None:
    """Refuse to work for a standard output that is closed."""
    if sys.stdout is None:
        raise StorageError("Cannot write to standard output: it is closed.")


def emit(text: str) -> None:
    """Put a result on standard output, as UTF-8 and at once. Control characters are spelled out."""
    require_stdout()
    content = escape_controls(text).encode(errors="backslashreplace")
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


class _LoggedProgress(Progress):
    """Progress for a log file, where a bar would show only at the end. It is a plain line now and then."""

    def __init__(self, *columns: ProgressColumn, **keywords: Any) -> None:
        super().__init__(*columns, **keywords)
        self._wait = _FIRST_LINE_SECONDS
        self._last_line = time.monotonic()

    def start(self) -> None:
        pass

    def stop(self) -> None:
        pass

    def update(self, task_id: TaskID, **changes: Any) -> None:
        super().update(task_id, **changes)
        if time.monotonic() - self._last_line < self._wait:
            return
        self._last_line = time.monotonic()
        self._wait = min(2 * self._wait, _MOST_SECONDS_BETWEEN_LINES)
        task = next(task for task in self.tasks if task.id == task_id)
        total = f"/{task.total:.0f}" if task.total else ""
        left = f", {clock(task.time_remaining)} left" if task.time_remaining else ""
        say(f"{task.description}: {task.completed:.0f}{total} {task.fields['detail']}{left}")


def progress_bar() -> Progress:
    """A bar, or lines in a log, for tasks added with `add_task(description, total=..., detail="")`."""
    kind = Progress if console.is_terminal and not console.is_dumb_terminal else _LoggedProgress
    return kind(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        speed_estimate_period=600,  # A large model may take a minute for one batch.
        redirect_stdout=False,
        disable=not is_first_rank(),
    )


@contextlib.contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    """Turn any lack of memory into one message that ends with `advice`, where {half} is the device's 16-bit type."""
    try:
        yield
    except Exception as error:
        torch = sys.modules.get("torch")  # There may be no room to import it.
        if torch and isinstance(error, getattr(torch, "OutOfMemoryError", ())):
            from shardwright.common.cuda import half_precision

            half = half_precision(torch.device("cuda")) if torch.cuda.is_available() else "bf16"
            raise JobError(f"The GPU ran out of memory. {advice.format(half=half)}") from None
        if _lacks_memory(error):
            raise JobError(f"The process ran out of memory. {advice.format(half='bf16')}") from None
        raise


def _lacks_memory(error: BaseException | None) -> bool:
    """Whether an error, or one that it was raised from, is a failure to get memory."""
    if error is None:
        return False
    says_so = not isinstance(error, ShardwrightError) and _NO_MEMORY.search(str(error))  # Ours quote users' text.
    return isinstance(error, MemoryError) or bool(says_so) or _lacks_memory(error.__cause__)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        complain(prefix + record.getMessage())


def show_log() -> None:
    """Print what the library logs. Call it once in each process."""
    logger = logging.getLogger("shardwright")
    logger.handlers = [_Handler()]
    logger.setLevel(logging.INFO if is_first_rank() else logging.ERROR)
    logger.propagate = False


def show_notices(name: str, notices: Sequence[Notice]) -> None:
    """Show the gravest few, losses first and then the longest, in the order of their times."""
    gravest = sorted(notices, key=lambda notice: (notice.kind != "lost", notice.start - notice.end))
    for notice in sorted(gravest[:_MOST_NOTICES], key=lambda notice: notice.start):
        channel = "" if notice.channel is None else f", ch{notice.channel}"
        message = " ".join(notice.message.split())
        say(f"Warning: {name}, {clock(notice.start)} to {clock(notice.end + 0.999)}{channel}: {message}")
    if rest := gravest[_MOST_NOTICES:]:
        kinds = ", ".join(sorted({notice.kind for notice in rest}))
        say(f"Warning: {name} has {len(rest):,} more such notices ({kinds}). --output-format json lists them all.")
