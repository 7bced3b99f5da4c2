"""The attention blocks, MLPs and experts that tensor parallelism can split, each proved by an experiment.

The miniature runs once as each of two ranks would, in this one process. Every row linear's partial result is kept and
replaced by the stock one, so that blocks are judged apart. A role is right if the two parts add up to the stock result.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from shardwright.common.ranges import even_ranges
from shardwright.errors import ShardwrightError
from shardwright.parallel.comm.mesh import offline_mesh
from shardwright.parallel.derive.guesses import guess_roles
from shardwright.parallel.derive.regions import Region, find_regions, is_expert
from shardwright.parallel.derive.trace import ModuleCall, Trace
from shardwright.parallel.layers.calls import Forward
from shardwright.parallel.layers.experts import Dispatcher
from shardwright.parallel.layers.regions import Regions
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.layout import Layout
from shardwright.parallel.miniature.comparison import is_close
from shardwright.parallel.miniature.dummy_inputs import run
from shardwright.parallel.policy import Attention, Experts, Mlp
from shardwright.parallel.rewrite import tensor
from shardwright.parallel.rewrite.editor import Editor, set_by_path
from shardwright.parallel.rewrite.placement import Placement, Split
from shardwright.parallel.rewrite.splits import Splits, split_block
from shardwright.parallel.rewrite.structure import ancestors, build_of, find_block, is_within, without_numbers
from shardwright.parallel.trees import map_tensors

Role = Attention | Mlp
_Role = TypeVar("_Role", bound=Attention | Mlp | Experts)
_LEAST_SHARE = 0.04  # Of its layer's weights. A smaller block is not worth a collective.


def derive_blocks(real: nn.Module, small: nn.Module, lists: Sequence[str], traces: Sequence[Trace]) -> list[Role]:
    """The roles of the blocks of `real`, each with its whole path."""
    proved: dict[str, tuple[str, Role]] = {}
    seen: set[str] = set()
    for trace in traces:
        new = [region for region in find_regions(small, lists, trace) if region.row not in seen]
        # A model may swap a module for another as it runs.
        new = [r for r in new if type(real.get_submodule(r.parent)) is type(small.get_submodule(r.parent))]
        regions = {region.row: region for region in _apart(real, new)}
        seen |= {path for path, calls in trace.calls.items() if calls}
        guesses = {row: guess_roles(real, small, region, trace) for row, region in regions.items()}
        proved |= {row: (regions[row].path, role) for row, role in _choose(small, trace, regions, guesses).items()}
    return _extend_to_twins(real, seen, proved)


def derive_experts(real: nn.Module, small: nn.Module, trace: Trace) -> list[Experts]:
    """The modules of experts that give the stock result when two ranks share them out."""
    modules = {path: module for path, module in small.named_modules() if holds_experts(module) and trace.calls[path]}
    proved = {path: (path, Experts("")) for path, m in modules.items() if _experts_add_up(m, trace.calls[path][0])}
    return _extend_to_twins(real, set(modules), proved)


def holds_experts(module: nn.Module) -> bool:
    """Whether every parameter of `module` has an entry for each of its experts."""
    shapes = [parameter.shape for parameter in module.parameters()] if "num_experts" in vars(module) else []
    return any(len(shape) == 3 for shape in shapes) and all(shape[:1] == (module.num_experts,) for shape in shapes)


def _extend_to_twins(real: nn.Module, ran: set[str], proved: Mapping[str, tuple[str, _Role]]) -> list[_Role]:
    """Give each role to its module in `real`, and to those built like it that did not run in the miniature.

    `proved` has a module's path and its role, under a path within it that tells its roles apart.
    """
    modules = dict(real.named_modules())
    alike: dict[str, list[str]] = defaultdict(list)
    for path in modules:
        alike[without_numbers(path)].append(path)
    roles: dict[str, _Role] = {}
    for key, (path, _) in proved.items():
        if key in roles:
            continue
        within = key.removeprefix(path)
        build = build_of(modules[path])
        twins = [other for other in alike[without_numbers(path)] if build_of(modules[other]) == build]
        tried = [other for other in twins if other in ran]
        for other in twins if all(other + within in proved for other in tried) else [path]:
            own = proved.get(other + within) or proved[tried[-1] + within]
            roles[other + within] = dataclasses.replace(own[1], path=f"^{other}", optional=True)
    return list(roles.values())


def _apart(real: nn.Module, regions: list[Region]) -> list[Region]:
    """The largest regions that have no linear in common, and that are not within an attention block."""

    def size(paths: Sequence[str]) -> int:
        return sum(real.get_parameter(f"{path}.weight").numel() for path in paths)

    def around(region: Region) -> int:
        layer = next(above for above in (region.path, *ancestors(region.path)) if above.rpartition(".")[2].isdigit())
        return sum(p.numel() for name, p in real.get_submodule(layer).named_parameters() if not is_expert(name))

    taken: list[str] = []
    kept = []
    for region in sorted(regions, key=lambda region: (not region.attends, -size((*region.columns, region.row)))):
        linears = (*region.columns, region.row)
        if size(linears) >= _LEAST_SHARE * around(region) and not any(is_within(p, t) for p in linears for t in taken):
            kept.append(region)
            taken += [*linears, *([region.parent] if region.attends and not region.residual else [])]
    return kept


def _choose(
    model: nn.Module, trace: Trace, regions: Mapping[str, Region], guesses: Mapping[str, list[Role]]
) -> dict[str, Role]:
    """Try every block's next guess in one run, until each has a role or no guess left."""
    proved: dict[str, Role] = {}
    left = {row: list(each) for row, each in guesses.items() if each}
    while left:
        tried = proved | {row: each.pop(0) for row, each in left.items()}
        right = _experiment(model, trace, regions, tried)
        proved |= {row: tried[row] for row in left if row in right}
        left = {row: each for row, each in left.items() if each and row not in right}
    # Blocks may hand each other tensors, so those that passed must also pass with the others left whole.
    while 0 < len(proved) < len(regions) and (right := _experiment(model, trace, regions, proved)) != set(proved):
        mlps: dict[str, Role] = {row: role for row, role in proved.items() if isinstance(role, Mlp)}
        proved = {row: proved[row] for row in right} or (mlps if len(mlps) < len(proved) else {})
    return proved


@torch.no_grad()
def _experiment(model: nn.Module, trace: Trace, regions: Mapping[str, Region], roles: Mapping[str, Role]) -> set[str]:
    """The rows of the blocks whose role is right."""
    wrong: set[str] = set()
    parts: dict[str, list[Tensor]] = defaultdict(list)
    for rank in range(2):
        editor = Editor()
        state = RunState(offline_mesh(Layout(tp=2), rank, "cpu"))
        with contextlib.ExitStack() as stack:
            stack.callback(editor.undo)
            ready = {}
            for row, role in roles.items():
                try:
                    split_block(model, block := find_block(model, role, regions[row].path), 2, splits := Splits())
                    ready[row] = block, splits
                except ShardwrightError:
                    wrong.add(row)
            for row, (block, splits) in ready.items():
                tensor.split_block_modules(model, block, splits, Regions(state, model), editor)
                stack.enter_context(_own_parts(model, splits.parameters, rank))
                for path, shares in splits.across.items():
                    editor.wrap(model.get_submodule(path), _replay_across, iter(trace.calls[path]), shares[rank])
                editor.wrap(model.get_submodule(row), _keep_part, iter(trace.calls[row]), parts[row])
                editor.wrap(model.get_submodule(block.path), _contain, iter(trace.calls[block.path]), wrong, row)
            with contextlib.suppress(Exception):  # The blocks after the error then lack a part.
                run(model, trace.batch)
    return {row for row in roles if row not in wrong and _add_up(parts[row], trace.calls[row])}


def _add_up(parts: Sequence[Tensor], calls: Sequence[ModuleCall]) -> bool:
    if len(parts) != 2 * len(calls):
        return False
    pairs = zip(parts, parts[len(calls) :], calls, strict=False)
    return all(one.shape == other.shape and is_close(one + other, call.output) for one, other, call in pairs)


@contextlib.contextmanager
def _own_parts(model: nn.Module, splits: Mapping[str, Split], rank: int) -> Iterator[None]:
    wholes = {path: model.get_parameter(path) for path in splits}
    for path, whole in wholes.items():
        set_by_path(model, path, nn.Parameter(Placement((path,), whole.shape, splits[path]).take(whole, rank)))
    try:
        yield
    finally:
        for path, whole in wholes.items():
            set_by_path(model, path, whole)


def _keep_part(
    calls: Iterator[ModuleCall], parts: list[Tensor], forward: Forward, /, *args: object, **kwargs: object
) -> Tensor:
    stock = next(calls).output
    parts.append(forward(*args, **kwargs))
    return stock.clone()


def _replay_across(calls: Iterator[ModuleCall], own: range, _: Forward, x: Tensor, /) -> Tensor:
    call = next(calls)
    if not is_close(x, next(iter(call.values.values()))[..., own.start : own.stop]):
        raise ValueError("This is not the rank's share of the stock input.")
    return call.output[..., own.start : own.stop].clone()


def _contain(
    calls: Iterator[ModuleCall], wrong: set[str], row: str, forward: Forward, /, *args: object, **kwargs: object
) -> object:
    stock = next(calls).output
    try:
        return forward(*args, **kwargs)
    except Exception:
        wrong.add(row)
        return map_tensors(torch.clone, stock)


@torch.no_grad()
def _experts_add_up(module: Any, call: ModuleCall) -> bool:
    kinds = [(value.ndim, value.is_floating_point()) for value in call.values.values()]
    if kinds != [(2, True), (2, False), (2, True)]:
        return False
    owned = even_ranges(count := module.num_experts, 2)
    total = 0
    splits = {name: Split(0, tuple((own,) for own in owned)) for name, _ in module.named_parameters()}
    try:
        for rank, own in enumerate(owned):
            module.num_experts = len(own)
            dispatcher = Dispatcher(RunState(offline_mesh(Layout(tp=2), rank, "cpu")), None, owned, list(call.values))
            with _own_parts(module, splits, rank):
                total = total + dispatcher.run(module.forward, *call.values.values())
        return len(call.given) == 3 and is_close(torch.as_tensor(total), call.output)
    except Exception:
        return False
    finally:
        module.num_experts = count
