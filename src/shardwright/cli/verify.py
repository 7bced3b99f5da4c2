"""`shardwright verify`."""

from __future__ import annotations

import typer

from shardwright.cli.data_flags import SETTINGS
from shardwright.cli.flags import COMMON, NUMBER, ON, TEXT, WHOLE, Flag, FlagGroup, Given, with_flags
from shardwright.cli.layout_flags import LAYOUT, MODEL_CLASS, OPTIONS, ModelName
from shardwright.cli.terminal import emit, is_first_rank, say
from shardwright.errors import OptionError
from shardwright.parallel.comm.devices import use_device
from shardwright.parallel.layout import Layout, Options, axis_sizes

_SHOWN = 5

_CHECK = FlagGroup(
    COMMON,
    MODEL_CLASS,
    Flag("policy", TEXT, "A policy of your own, as FILE.py:NAME or MODULE:NAME. That code is run."),
    SETTINGS["device"],
    Flag("shrink", ON, "Use a small random copy of the config, and download no weights."),
    Flag("tolerance", NUMBER, "The largest relative error. Default: 1e-4, or more for lossy options."),
    Flag("seed", WHOLE, "Seeds the batch and any random weights. Default: 0."),
)


@with_flags(own=_CHECK, layout=LAYOUT, options=OPTIONS)
def verify(model: ModelName, *, own: Given, layout: Given, options: Given) -> None:
    """Run one training step beside the unmodified model, and compare the loss and every gradient."""
    if not own.get("tolerance", 0) >= 0:
        raise OptionError(f"--tolerance must be 0 or more, not {own['tolerance']}.")

    use_device(own.pop("device", None))

    from shardwright.parallel.api.verify import Check, run_check

    check = Check(model, Layout(**layout), Options(**options), **own)
    say(f"Running one step of {model} with {axis_sizes(check.layout)}, and one of the unmodified model.")
    report = run_check(check)
    if is_first_rank():
        emit(f"Loss: {report.loss:.6f}, unmodified {report.stock_loss:.6f}, relative error {report.loss_error:.1e}\n")
        emit(f"The worst of {len(report.errors)} gradients, by relative L2 error:\n")
        for name, error in list(report.errors.items())[:_SHOWN]:
            emit(f"  {error:.1e}  {name}\n")
        emit(f"{'Passed' if report.passed else 'MISMATCH'}: the limit is {report.tolerance:.0e}.\n")
    if not report.passed:
        raise typer.Exit(1)
