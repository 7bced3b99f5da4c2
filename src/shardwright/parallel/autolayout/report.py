"""The report of `choose_layout`'s estimates, as text or as JSON data."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from shardwright.parallel.autolayout.estimates import Estimate, Workload
from shardwright.parallel.layout import Layout
from shardwright.parallel.rewrite.plan import size_text, table_text


def flags_of(found: Estimate) -> str:
    """The flags that give an estimate's layout and recomputation."""
    fields = [(name, value) for name, value in vars(found.layout).items() if value != getattr(Layout(), name)]
    if found.options.recompute:
        fields.append(("recompute", f"{found.options.recompute:g}"))
    flags = [f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}") for name, value in fields]
    return " ".join(flags) or "the defaults"


def reason(found: Estimate, best: Estimate) -> str:
    """Explain an estimate's place in the ranking."""
    causes = [f"waits for other ranks {found.waiting:.0%} of the time"] if found.waiting >= 0.005 else []
    if found.options.recompute:
        causes.append("must recompute to fit")
    if found.layout.pp == 1 and (count := found.layout.microbatches or 1) > 1:
        causes.insert(0, f"accumulates gradients over {count} microbatches")
    slower = found.seconds / best.seconds - 1
    rank = "The fastest" if found is best else f"{slower:.0%} slower"
    return "; ".join([rank if found is best or slower > 0.005 else "As fast, but less simple", *causes])


def as_text(model: str, work: Workload, best: Sequence[Estimate]) -> str:
    rows = [(flags_of(each), size_text(each.memory), f"{each.seconds:.3g} s", reason(each, best[0])) for each in best]
    batch = "1 row" if work.batch_size == 1 else f"{work.batch_size:,} rows"
    machine = "H100s" if work.hardware.device == "cuda" else "CPU cores"
    return "\n\n".join(
        [
            f"{model}, on {batch} of {work.trace.length:,} tokens, in {best[0].options.precision}",
            table_text(("Layout", "Memory", "Step", "Why"), rows),
            f"Memory is that of the rank that needs most, with AdamW. Step times are estimates for {machine}.",
        ]
    )


def as_data(best: Sequence[Estimate]) -> list[dict[str, object]]:
    return [dataclasses.asdict(each) | {"reason": reason(each, best[0])} for each in best]


def advice(
    model: str, processes: int, memory: int, least: Estimate, margin: float, finer: int | None, enough: int | None
) -> str:
    """Advise on a model that does not fit. It would with `finer` microbatches, or on `enough` processes."""
    remedies = [f"{size_text(int(least.memory * margin * 1.01))} for each process, with {flags_of(least)}"]
    if finer:
        remedies.append(f"microbatches={finer}, which a loss_fn then sees one by one")
    if enough:
        remedies.append(f"{enough:,} processes")
    lossy = " Training in bf16, or with LoRA, also takes less memory." if least.options.precision == "fp32" else ""
    return (
        f"No layout of {model} fits {processes:,} x {size_text(memory)}. It would fit with "
        f"{'; or '.join(remedies)}.{lossy}"
    )
