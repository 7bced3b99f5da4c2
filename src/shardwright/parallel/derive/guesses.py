"""The roles that a region might have, the likeliest first. An experiment picks among them."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from shardwright.parallel.derive.regions import Region
from shardwright.parallel.derive.trace import Trace
from shardwright.parallel.policy import Attention, Mlp
from shardwright.parallel.rewrite.structure import is_within, join

_HEAD_SIZES = ("v_head_dim", "head_dim", "head_size", "attention_head_size", "key_value_proj_dim", "dim_per_head")
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "num_query_heads")
_KEY_COUNTS = ("num_key_value_heads", "num_kv_heads", "kv_heads")
_OF_KEYS = re.compile("key_value|kv")
_BY_QUERY_HEAD = re.compile("gate|^g_|^relative_")  # A conformer projects its relative positions for each head.
_A_WIDTH = re.compile("dim|size|d_model|embd")


def guess_roles(real: nn.Module, small: nn.Module, region: Region, trace: Trace) -> list[Attention | Mlp]:
    """Guess the region's roles, with names that are relative to its module."""
    guesser = _Guesser(real, small, region, trace)
    roles: Iterator[Attention | Mlp] = guesser.attention() if region.attends else guesser.mlp()
    return list(dict.fromkeys(roles))


def count_heads(attention: nn.Module, width: int) -> tuple[int, int] | None:
    """The query heads and the key/value heads of a block whose output projection takes `width` numbers."""
    numbers = {name: value for name, value in vars(attention).items() if type(value) is int and value > 0}
    counts = [width // numbers[name] for name in _HEAD_SIZES if name in numbers and width % numbers[name] == 0]
    counts += [numbers[name] for name in _HEAD_COUNTS if name in numbers]
    if not counts:
        return None
    keys = [counts[0] // numbers["num_key_value_groups"]] if "num_key_value_groups" in numbers else []
    return counts[0], max([*keys, *(numbers[name] for name in _KEY_COUNTS if name in numbers), counts[0]][0], 1)


def widths_of(linear: Any) -> tuple[int, int]:
    """A linear's inputs and outputs."""
    rows, columns = linear.weight.shape
    return (columns, rows) if isinstance(linear, nn.Linear) else (rows, columns)


class _Guesser:
    """Numbers are read in the real model and in the miniature: a coincidence in one is seldom one in both."""

    def __init__(self, real: nn.Module, small: nn.Module, region: Region, trace: Trace) -> None:
        self._models = (real, small)
        self._region = region
        self._trace = trace
        self._parents = [model.get_submodule(region.parent) for model in self._models]
        self._widths = [widths_of(model.get_submodule(region.row))[0] for model in self._models]

    def _relative(self, path: str) -> str:
        return path.removeprefix(self._region.path).lstrip(".")

    def _numbers(self, wanted: list[int], named: Callable[[str], object]) -> list[str]:
        """The parent's attributes that have the `wanted` value in each model."""
        return [
            name
            for name, value in vars(self._parents[1]).items()
            if type(value) is int and named(name) and [vars(parent).get(name) for parent in self._parents] == wanted
        ]

    def _other_parts(self, inner_only: bool) -> dict[str, list[str]]:
        """The parent's children and own parameters besides the projections, each with its parameters' names."""
        region = self._region
        parts = dict[str, list[str]]()
        for name, _ in self._parents[1].named_parameters():
            path = join(region.parent, name)
            projects = any(is_within(path, linear) for linear in (*region.columns, region.row))
            if not projects and (path in region.inner or not inner_only):
                parts.setdefault(name.partition(".")[0], []).append(name)
        return parts

    def _spans(self, part: str, names: list[str]) -> bool:
        """Whether a child takes a whole projection's result."""
        region = self._region
        small = self._models[1]
        calls = self._trace.calls.get(join(region.parent, part))
        if not calls or len(calls[0].given) != 1 or join(region.parent, names[0]) not in region.inner:
            return False
        widths = {self._widths[1], *(widths_of(small.get_submodule(column))[1] for column in region.columns)}
        taken = next(iter(calls[0].values.values()))
        parameter = small.get_parameter(join(region.parent, names[0]))
        return taken.ndim <= 3 and taken.shape[-1] in widths and parameter.shape == taken.shape[-1:]

    def mlp(self) -> Iterator[Mlp]:
        region = self._region
        parts = self._other_parts(inner_only=True)
        across = [part for part, names in parts.items() if self._spans(part, names)]
        packed = any(widths_of(self._models[1].get_submodule(c))[1] != self._widths[1] for c in region.columns)
        if region.direct:
            return
        for per_unit in ([], self._numbers(self._widths, _A_WIDTH.search)):
            for interleaved in (False, True) if packed else (False,):
                yield Mlp(
                    "",
                    up=[self._relative(column) for column in region.columns],
                    down=self._relative(region.row),
                    packed=packed,
                    interleaved=interleaved,
                    per_unit=per_unit,
                    shared=[part for part in parts if part not in across],
                    across=across,
                    residual=region.residual or bool(region.side),
                )

    def attention(self) -> Iterator[Attention]:
        region = self._region
        counts = {count_heads(parent, width) for parent, width in zip(self._parents, self._widths, strict=True)}
        if len(counts) != 1 or (heads := counts.pop()) is None or heads[0] < 2:
            return
        names = {self._relative(column): column.rpartition(".")[2].lower() for column in region.columns}
        gates = [column for column, name in names.items() if _BY_QUERY_HEAD.search(name)]
        qkv = [column for column in names if column not in gates]
        if not qkv:
            return
        qkv.sort(key=lambda column: not re.match("(w_?|to_|linear_)?q", names[column]))
        parts = self._other_parts(inner_only=region.residual)
        across = [part for part, within in parts.items() if self._spans(part, within)]
        tables = [part for part, within in parts.items() if part not in across and self._is_table(within[0], heads)]
        by_head = [name for name in region.call.values if self._goes_by_head(name, heads[0])]
        for head_tables, head_arguments in ((tables, by_head), ([], by_head), (tables, [])):
            memory = [name for name in region.side if name not in (*head_arguments, *region.handed)]
            if region.residual and set(memory) & set(region.direct):
                continue
            role = Attention(
                "",
                qkv=qkv,
                out=self._relative(region.row),
                gates=gates,
                heads=heads,
                head_tables=head_tables,
                shared=[part for part in parts if part not in (*head_tables, *across)],
                across=across,
                head_arguments=head_arguments,
                memory=[] if region.residual else memory,
                residual=region.residual,
                fusable=getattr(self._parents[1], "attn_logit_softcapping", None) is None,
            )
            for numbers in self._head_numbers(heads):
                for interleaved in (False, True) if len(qkv) < 3 else (False,):
                    yield dataclasses.replace(role, interleaved=interleaved, **numbers)

    def _is_table(self, name: str, heads: tuple[int, int]) -> bool:
        real, small = (parent.get_parameter(name).shape for parent in self._parents)
        if "." in name and isinstance(self._parents[1].get_submodule(name.rpartition(".")[0]), nn.Linear):
            return False
        return any(size == other and size in heads and size > 1 for size, other in zip(real, small, strict=True))

    def _goes_by_head(self, name: str, heads: int) -> bool:
        call = self._region.call
        shape = call.values[name].shape
        hidden = call.values[call.hidden or name].shape
        if name in self._region.handed or shape == hidden:
            return False
        return (len(shape) == 4 and shape[1] == heads) or (len(shape) == 3 and shape[0] in (heads, heads * hidden[0]))

    def _head_numbers(self, heads: tuple[int, int]) -> Iterator[dict[str, Any]]:
        """Which numbers to scale: as few as will do, as one that the trace did not need may have another use."""

        def counts(name: str) -> bool:
            return "head" in name and not _A_WIDTH.search(name)

        queries, keys = heads
        per_key = self._numbers([keys] * 2, lambda name: counts(name) and _OF_KEYS.search(name))
        per_head = self._numbers([queries] * 2, lambda name: counts(name) and name not in per_key)
        yield {"per_head": per_head, "per_key": per_key}
        key_widths = [width // queries * keys for width in self._widths]
        wide_keys = self._numbers(key_widths, lambda name: _A_WIDTH.search(name) and _OF_KEYS.search(name))
        wide = self._numbers(self._widths, lambda name: _A_WIDTH.search(name) and name not in wide_keys)
        yield {"per_head": [*per_head, *wide], "per_key": [*per_key, *wide_keys]}
        if hasattr(self._parents[1], "config"):
            in_config = {"per_head": "config.num_attention_heads", "per_key": "config.num_key_value_heads"}
            yield {"per_head": [*per_head, in_config["per_head"]], "per_key": [*per_key, in_config["per_key"]]}
        if not self._region.residual:
            yield {"per_head": [*per_head, *wide], "per_key": [*per_key, *wide_keys], "reads_width": True}
