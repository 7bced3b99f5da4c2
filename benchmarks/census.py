"""Plan every model type of transformers, train a shrunken copy of each beside the stock model, and tabulate them.

    python benchmarks/census.py --table docs/reference/model-types.md
    python benchmarks/census.py opt bloom

It exits with status 1 if a type differs from the stock model, or ends in anything but a refusal.
"""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import gc
import importlib
import itertools
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")

import torch
import torch.distributed as dist
import transformers
from transformers.models.auto import modeling_auto

import shardwright as sw
from shardwright.parallel.api.planning import Planner
from shardwright.parallel.comm.mesh import connect
from shardwright.parallel.layers.batch_norm import keeping_rows_together
from shardwright.parallel.miniature.comparison import CHECK_TOLERANCE, TOLERANCE, relative_errors, stock_loss
from shardwright.parallel.miniature.miniature import Miniature
from shardwright.parallel.rewrite.skeleton import build_skeleton
from shardwright.parallel.rewrite.structure import find_structure
from shardwright.parallel.verify.edited import GivenModel
from shardwright.parallel.verify.self_check import SelfCheck

TASKS = ["CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CTC", "TDT"]
TASKS += ["AUDIO_CLASSIFICATION", "IMAGE_CLASSIFICATION"]
# Not counted in the shares, as they belong to none of those tasks.
OTHERS = {"sam": "SamModel", "blip-2": "Blip2ForConditionalGeneration", "llava": "LlavaForConditionalGeneration"}
LAYOUTS = {"dp": sw.Layout(dp=2), "pp": sw.Layout(pp=2), "tp": sw.Layout(tp=2), "ep": sw.Layout(dp=2, ep=2)}
ACCEPTED = ("exact", "within rounding", "not compared")  # The last is for --plan-only.
SEEDS = range(4, 8)  # The derivation never saw these.
SECONDS = 600


@dataclasses.dataclass
class Cell:
    """One type under one layout: one of ACCEPTED, "refused", or a failure."""

    status: str
    detail: str = ""
    partly: bool = False  # Under tp: attention or the MLP is left whole.
    generates: bool = True


def model_types() -> dict[str, str]:
    """The class that stands for each type."""
    found: dict[str, str] = {}
    for task in TASKS:
        for name, kind in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES", {}).items():
            found.setdefault(name, kind if isinstance(kind, str) else kind[0])
    return found


def in_processes(calls: Sequence[Callable[[], Any]], at_once: int, seconds: float) -> Iterator[tuple[int, Any]]:
    """Each call's place and result, from a process of its own. One that hangs or dies gives None."""
    waiting = list(enumerate(calls))
    running = dict[Connection, tuple[int, int, float]]()
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                place, call = waiting.pop(0)
                ours, theirs = multiprocessing.Pipe(duplex=False)
                if (pid := os.fork()) == 0:
                    try:
                        theirs.send(call())
                    finally:
                        os._exit(0)
                theirs.close()
                running[ours] = place, pid, time.monotonic() + seconds
            ready = wait(list(running), 1)
            for pipe in [pipe for pipe, (*_, end) in running.items() if pipe in ready or time.monotonic() > end]:
                place, pid, _ = running.pop(pipe)
                try:
                    result = pipe.recv() if pipe in ready else None
                except EOFError:
                    result = None
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
                yield place, result
    finally:
        for _, pid, _ in running.values():
            os.kill(pid, signal.SIGKILL)


def stock_rounding(check: SelfCheck) -> float:
    """How far the stock model's gradients in fp32 are from its own in fp64."""
    errors = [0.0]
    for seed, trial in itertools.product(SEEDS, check._trials):
        gradients = []
        for dtype in (torch.float32, torch.float64):
            model = check._stock(seed).to(dtype)
            batch = {name: each.to(dtype) if each.is_floating_point() else each for name, each in trial.batch.items()}
            stock_loss(model(**batch)).backward()
            gradients.append({name: parameter.grad for name, parameter in model.named_parameters()})
        errors += relative_errors(*gradients).values()
    return max(errors)


def agreement(check: SelfCheck) -> Cell:
    """A model that misses the tolerance by its own rounding alone is reported apart. Any other miss is raised."""
    try:
        return Cell("exact", f"{check.training(TOLERANCE, SEEDS):.0e}")
    except sw.PolicyError:
        rounding = min(stock_rounding(check), CHECK_TOLERANCE)
        return Cell("within rounding", f"{check.training(rounding, SEEDS):.1e}, and the stock model {rounding:.1e}")


def compare_on_rank(rank: int, store: str, miniature: Miniature, policy: sw.Policy, layout: sw.Layout) -> Cell:
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=SECONDS), world_size=2, rank=rank)
    try:
        check = SelfCheck(miniature, policy, layout, sw.Options(), connect(layout, torch.device("cpu")))
        cell = agreement(check)
    except sw.ModelError as error:
        return Cell("refused", str(error))
    except sw.PolicyError as error:
        return Cell("DIFFERS", str(error))
    except Exception:
        return Cell("FAILS", traceback.format_exc())
    try:
        if miniature.model.can_generate() and layout.dp == 1:
            check.generation()
    except sw.PolicyError as error:
        cell.generates = False
        cell.detail = str(error)
    return cell


def compare(planner: Planner, layout: sw.Layout) -> Cell:
    miniature = planner.miniature
    policy = planner.policy(layout)
    if not isinstance(miniature, Miniature):
        return Cell("FAILS", f"It is accepted unchecked. {miniature}")
    layout = keeping_rows_together(miniature.model, layout)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [lambda r=rank: compare_on_rank(r, f"{folder}/store", miniature, policy, layout) for rank in range(2)]
        cell = next(in_processes(ranks, 2, SECONDS / 4))[1]  # After an error, the other rank may wait for ever.
    return cell or Cell("FAILS", "A rank hung or died.")


def examine(name: str, kind: str, compared: bool) -> dict[str, Cell]:
    """The type's result under each layout. There is none if its default config does not build."""
    try:
        model = build_skeleton(transformers.AutoConfig.for_model(name), getattr(transformers, kind))
    except Exception:
        return {}
    if edits := GivenModel(model).edits:
        return {"dp": Cell("FAILS", f"It is taken for an edited model: {edits[0].what}.")}
    planner = Planner(model, None, sw.Layout())
    cells = {}
    for axis, layout in LAYOUTS.items():
        try:
            if axis == "ep" and not planner.policy(sw.Layout()).experts:
                continue
            planner.plan(layout, sw.Options(), 2)
            structure = find_structure(model, planner.policy(layout))
            if structure.loss is None and name not in OTHERS:
                raise sw.PolicyError("It has no loss that can be described, so it trains only with a loss_fn.")
            ready = isinstance(planner.miniature, Miniature) and not compared
            cells[axis] = Cell("not compared") if ready else compare(planner, layout)
            roles = {type(block.role) for block in structure.blocks} | ({sw.Mlp} if structure.mixtures else set())
            cells[axis].partly = axis == "tp" and len(roles) < 2
        except sw.ShardwrightError as error:
            cells[axis] = Cell("refused", str(error))
        except Exception:
            cells[axis] = Cell("FAILS", traceback.format_exc())
    return cells


def warm_up() -> None:
    """Do here, once, the imports that each process would do on its first plan and its first step."""
    for name in ("torch._dynamo", "torch.distributed.tensor.debug", "torch.distributed.pipelining"):
        importlib.import_module(name)
    sw.plan(transformers.OPTConfig(), sw.Layout(pp=2))
    gc.freeze()


def summary(rows: dict[str, dict[str, Cell]]) -> list[str]:
    counted = [cells for name, cells in rows.items() if cells and name not in OTHERS]
    lines = [f"| Of the {len(counted)} types whose default config builds | Accepted | Of those, exact |"]
    lines += ["| --- | --- | --- |"]
    for axis, title in (("dp", "dp=2"), ("pp", "pp=2"), ("tp", "tp=2, with attention and MLP both split")):
        cells = [cell for row in counted if (cell := row.get(axis)) and cell.status in ACCEPTED and not cell.partly]
        exact = sum(cell.status == "exact" for cell in cells)
        lines += [f"| {title} | {len(cells)} ({len(cells) / max(len(counted), 1):.0%}) | {exact} |"]
    return lines


def shown(cell: Cell) -> str:
    marks = [cell.status]
    if cell.partly:
        marks.append("partly")
    if not cell.generates:
        marks.append("no `generate`")
    return ", ".join(marks)


def table(rows: dict[str, dict[str, Cell]]) -> list[str]:
    """One list of types for each set of results, the longest first."""
    built = {name: cells for name, cells in sorted(rows.items()) if cells}
    groups: dict[str, list[str]] = {}
    for name, cells in built.items():
        results = "; ".join(f"{axis} {shown(cells[axis])}" for axis in LAYOUTS if axis in cells)
        groups.setdefault(results, []).append(name)
    lines = []
    for results, names in sorted(groups.items(), key=lambda group: -len(group[1])):
        lines.append(f"- **{results}:** {', '.join(names)}")
    unbuilt = ", ".join(sorted(set(rows) - set(built)))
    return [*lines, "", f"These have no default config that builds, so run `plan` on your own: {unbuilt}."]


def write_page(path: Path, rows: dict[str, dict[str, Cell]]) -> None:
    """Replace what follows the page's mark."""
    mark = "<!-- `make census` writes the rest. -->"
    versions = f"With transformers {transformers.__version__} and torch {torch.__version__.partition('+')[0]}:"
    lines = [path.read_text().partition(mark)[0] + mark, "", versions, "", *summary(rows), "", *table(rows), ""]
    path.write_text("\n".join(lines))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*", help="Model types. Default: all.")
    parser.add_argument("--table", type=Path, help="The page to write.")
    parser.add_argument("--log", type=Path, help="A JSON file with each reason. Types that it has are not run again.")
    parser.add_argument("--plan-only", action="store_true", help="Start no ranks, and compare nothing.")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    warm_up()
    kinds = model_types() | OTHERS
    logged = json.loads(arguments.log.read_text()) if arguments.log and arguments.log.exists() else {}
    rows = {name: {axis: Cell(**cell) for axis, cell in cells.items()} for name, cells in logged.items()}
    names = arguments.types or [name for name in kinds if name not in rows]
    calls = [lambda name=name: examine(name, kinds[name], not arguments.plan_only) for name in names]
    for place, cells in in_processes(calls, arguments.workers, SECONDS):
        rows[names[place]] = cells = {"dp": Cell("FAILS", "It hung or died.")} if cells is None else cells
        print(names[place], *(f"{axis}: {cell.status}" for axis, cell in cells.items()), sep="  ", flush=True)
        if arguments.log:
            arguments.log.write_text(json.dumps(rows, default=dataclasses.asdict))
    cells = [(name, axis, cell) for name, row in rows.items() for axis, cell in row.items()]
    failed = [f"{name}, {axis}: {cell.detail}" for name, axis, cell in cells if cell.status.isupper()]
    print("", *summary(rows), *failed, sep="\n")
    if arguments.table and not failed:
        write_page(arguments.table, rows)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
