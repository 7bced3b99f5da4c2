"""The `shardwright` command."""

from __future__ import annotations

import errno
import sys
from typing import Annotated

import typer

import shardwright
from shardwright.cli import align, evaluate, export, finetune, plan, render, serve, transcribe, verify
from shardwright.cli.flags import GroupedHelp
from shardwright.cli.terminal import abandon_stdout, complain, emit, memory_advice, show_log
from shardwright.errors import ShardwrightError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    transcribe.transcribe,
    align.align,
    render.render,
    serve.serve,
    evaluate.evaluate,
    finetune.finetune,
    plan.plan,
    verify.verify,
    export.export,
):
    app.command(cls=GroupedHelp)(command)


def _show_version(asked: bool) -> None:
    if asked:
        emit(f"shardwright {shardwright.__version__}\n")
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train Hugging Face models across many devices with unchanged results, and transcribe fast on one."""
    show_log()


def main() -> None:
    """Run the command. A user's mistake gives one message and exit status 1."""
    try:
        with memory_advice("Use a smaller model, or give it more."):
            app(prog_name="shardwright")
    except ShardwrightError as error:
        complain(f"Error: {error}")
        sys.exit(1)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        abandon_stdout()  # Typer prints the help itself, and not through `emit`.
        complain(f"Error: Cannot write {error.filename or 'the output'}: {error.strerror}.")
        sys.exit(1)
