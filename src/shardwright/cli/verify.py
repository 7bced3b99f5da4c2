"""`shardwright verify`."""

from __future__ import annotations

from typing import Annotated

import typer

from shardwright.cli.layout_flags import MODEL, MODEL_CLASS, with_layout_flags
from shardwright.cli.terminal import console, is_first_rank
from shardwright.config import Layout, Options, world_size

_SHOWN = 5


@with_layout_flags
def verify(
    model: MODEL,
    model_class: MODEL_CLASS = None,
    policy: Annotated[
        str | None, typer.Option(help="A policy of your own, as FILE.py:NAME or MODULE:NAME. That code is run.")
    ] = None,
    shrink: Annotated[
        bool, typer.Option("--shrink", help="Use a small random copy of the config, and download no weights.")
    ] = False,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="The largest relative error. Default: 1e-4, or more for lossy options.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Seeds the batch and any random weights.")] = 0,
    *,
    layout: Layout,
    options: Options,
) -> None:
    """Run one training step beside the stock model, and compare the loss and every gradient."""
    from shardwright.jobs.verify import Check, run_check

    if is_first_rank():
        console.print(f"Running one step of {model} on {world_size(layout)} rank(s), and one of the stock model.")
    report = run_check(Check(model, layout, options, model_class, policy, shrink, tolerance, seed))
    if is_first_rank():
        print(f"Loss: {report.loss:.6f}, stock {report.stock_loss:.6f}, relative error {report.loss_error:.1e}")
        print(f"The worst of {len(report.errors)} gradients, by relative L2 error:")
        for name, error in list(report.errors.items())[:_SHOWN]:
            print(f"  {error:.1e}  {name}")
        print(f"{'Passed' if report.passed else 'MISMATCH'}: the limit is {report.tolerance:.0e}.")
    if not report.passed:
        raise typer.Exit(1)
