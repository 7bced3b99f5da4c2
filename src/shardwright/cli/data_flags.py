"""What the commands that read a manifest share: its flags, and a bar for work that is counted in rows."""

from __future__ import annotations

from collections.abc import Callable

from rich.progress import Progress, TaskID

from shardwright.cli.flags import ON, TEXT, WHOLE, Flag, FlagGroup

DATA_HELP = "Data sets: each an index such as metadata.csv, Parquet, subtitles beside recordings, or texts."
SKIP_BAD_ROWS = Flag("skip_bad_rows", ON, "Leave out rows that cannot be used, and count them.")
MAX_LENGTH = Flag("max_length", WHOLE, "For a text model, the most tokens in a row. Default: the model's limit.")

COLUMNS = FlagGroup(
    "Columns",
    Flag("audio_column", TEXT, "The column of file names. Default: file_name, audio_filepath or path."),
    Flag("text_column", TEXT, "The column of transcripts or texts. Default: text, transcription or sentence."),
    Flag("label_column", TEXT, "The column of class labels. Default: label."),
    Flag("target_column", TEXT, "For a text model, the column of what to write. Default: target or summary."),
    Flag("messages_column", TEXT, "For a text model, the column of chats. Default: messages."),
    Flag("language_column", TEXT, "The column of languages, or none to ignore it. Default: language or locale."),
    Flag("ignore_column", TEXT, "A column that plays no role, whatever its name. Repeatable.", repeatable=True),
)


def row_counter(progress: Progress, description: str) -> Callable[[int, int], None]:
    """A callback that shows a bar from its first call on."""
    tasks: list[TaskID] = []

    def update(done: int, total: int) -> None:
        if not tasks:
            tasks.append(progress.add_task(description, total=total, detail="rows"))
        progress.update(tasks[0], completed=done, total=total)

    return update


def quiet_transformers() -> None:
    """Keep the advice and progress bars that `transformers` gives its own users out of our output."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
