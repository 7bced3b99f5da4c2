"""What the commands that read a manifest share: its flags, and a bar for work that is counted in rows."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace

from rich.progress import Progress, TaskID

from shardwright.cli.flags import NAME, FlagGroup, Kind, flags_of, list_of
from shardwright.tuning.data.columns import Columns
from shardwright.tuning.settings import Settings


def _loan(text: str) -> tuple[str, str]:
    code, lender = text.split("=")
    return code, lender


_LOANS = Kind("NEW=KNOWN", "pairs such as ga=cy", list_of(_loan))
SETTINGS = flags_of(Settings, device=NAME, borrow_language=_LOANS)
# Each of these takes a list and may be repeated too, so that a second flag does not replace the first.
JOINED = ("borrow_language", "lora_targets", "report_to")
SETTINGS |= {name: replace(SETTINGS[name], kind=replace(SETTINGS[name].kind, repeatable=True)) for name in JOINED}
DATA_HELP = SETTINGS.pop("data").help

COLUMNS = FlagGroup("Columns", *map(SETTINGS.pop, Columns().flags()))


def row_counter(progress: Progress, description: str) -> Callable[[int, int], None]:
    """Return a callback that shows a bar from its first call on."""
    tasks: list[TaskID] = []

    def update(done: int, total: int) -> None:
        if not tasks:
            tasks.append(progress.add_task(description, total=total, detail="rows"))
        progress.update(tasks[0], completed=done, total=total)

    return update


def quiet_transformers() -> None:
    """Keep the advice and progress bars that `transformers` gives its own users out of our output."""
    from transformers.utils.logging import disable_progress_bar, set_verbosity_error

    set_verbosity_error()
    disable_progress_bar()
    logging.getLogger("bitsandbytes.backends.cpu").setLevel(logging.ERROR)  # PEFT imports it, even for plain LoRA.
