"""Between a model's tensors and those in its files, which transformers may rename, stack, join or cut as it loads."""

from __future__ import annotations

import copy
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from shardwright.errors import ModelError
from shardwright.parallel.checkpoint.weights import PretrainedWeights
from shardwright.parallel.rewrite.editor import Editor
from shardwright.store.checkpoint_format import Box

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass
class StoredTensor:
    """One of the model's tensors, as it is in the files."""

    files: PretrainedWeights
    keys: list[str]
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        """The type that it was saved in."""
        return self.files.dtype(self.keys[0])

    def read(self, box: Box, into: Tensor) -> None:
        """Copy a block of the tensor to its place in `into`."""
        self.files.read(self.keys[0], box, into)

    def whole(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        """Read the tensor's leading block of `shape`."""
        tensor = torch.empty(shape, dtype=dtype)
        origin = (0,) * len(shape)
        self.read(Box(origin, origin, tuple(shape)), tensor)
        return tensor


@dataclass
class _Conversion:
    """One use of a converter: for each of its patterns, the keys that match."""

    converter: Any
    target: str
    model: PreTrainedModel
    keys: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def run(self, get: Callable[[str], Tensor], only: int | None = None) -> dict[str, Tensor]:
        """Run the converter. With `only`, it gets that one entry of each list."""
        converter = copy.deepcopy(self.converter)
        for pattern, keys in self.keys.items():
            for key in keys if only is None else [keys[only]]:
                converter.add_tensor(self.target, key, pattern, get(key))
        made = converter.convert(self.target, model=self.model, config=self.model.config)
        made = made[0] if isinstance(made, tuple) else made  # Early releases of 5.x also return their errors.
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    @property
    def stacks_experts(self) -> bool:
        """Whether it stacks a file's tensor for each expert, and does nothing that mixes them."""
        first, *rest = self.converter.operations
        apart = all(isinstance(each, loading.Concatenate) and each.dim > 0 for each in rest)
        return isinstance(first, loading.MergeModulelist) and first.dim == 0 and apart


@dataclass
class _Converted(StoredTensor):
    conversion: _Conversion
    name: str

    def read(self, box: Box, into: Tensor) -> None:
        if not self.conversion.stacks_experts:
            into[box.local] = self.conversion.run(self.files.get)[self.name][box.whole]
            return
        for place in range(box.size[0]):  # So that a rank reads its own experts, and no others.
            expert = self.conversion.run(self.files.get, box.start[0] + place)[self.name][0]
            into[box.local][place] = expert[box.whole[1:]]


def sources_of(model: PreTrainedModel, files: PretrainedWeights) -> dict[str, StoredTensor]:
    """What the files hold, by the names that this release of transformers has for it."""
    changes = get_model_conversion_mapping(model)
    own = model.state_dict(keep_vars=True).keys()
    sources: dict[str, StoredTensor] = {}
    conversions: dict[str, _Conversion] = {}
    for key in sorted(files.shapes, key=lambda key: re.sub(r"\d+", lambda number: number[0].zfill(9), key)):
        name = key
        pattern = None
        for change in (change for change in changes if isinstance(change, loading.WeightRenaming)):
            name, _ = change.rename_source_key(name)
        for change in (change for change in changes if not isinstance(change, loading.WeightRenaming)):
            target, pattern = change.rename_source_key(name)
            if pattern is not None:
                conversions.setdefault(target, _Conversion(change, target, model)).keys[pattern].append(key)
                break
        if pattern is None:
            # As in transformers, a key that the model has is not renamed to one that it lacks.
            sources[key if key in own and name not in own else name] = StoredTensor(files, [key], files.shapes[key])
    for conversion in conversions.values():
        keys = [key for each in conversion.keys.values() for key in each]
        try:
            made = conversion.run(lambda key: torch.empty(files.shapes[key], device="meta"))
        except Exception as error:
            raise ModelError(
                f"transformers rearranges {keys[0]} when it loads {files.name!r}, and that fails in parts ({error}). "
                "Load the model with transformers, and use parallelize."
            ) from error
        sources |= {name: _Converted(files, keys, tuple(t.shape), conversion, name) for name, t in made.items()}
    return sources


def as_saved(
    model: PreTrainedModel, blanks: Mapping[str, Tensor], tensors: Iterator[Tensor]
) -> tuple[dict[str, Tensor], Iterator[Tensor]]:
    """The names and shapes that transformers would save, as tensors on the meta device, and their values in turn.

    `tensors` are the values of `blanks`. No more than a layer's are held at once.
    """
    changes = get_model_conversion_mapping(model, add_legacy=False)
    # One that drops a prefix, if there is one, cannot be told whether to put it back.
    if not (changes := [change for change in changes if type(change).__name__ != "PrefixChange"]):
        return dict(blanks), tensors

    def revert(group: dict[str, Tensor]) -> dict[str, Tensor]:
        editor = Editor()
        editor.set(model, "_weight_conversions", changes)
        try:
            return loading.revert_weight_conversion(model, group)
        finally:
            editor.undo()

    groups = [list(names) for _, names in itertools.groupby(blanks, _group_of)]
    saved = [revert({name: blanks[name] for name in group}) for group in groups]

    def values() -> Iterator[Tensor]:
        for group, names in zip(groups, saved, strict=True):
            reverted = revert({name: next(tensors) for name in group})
            yield from (reverted[name] for name in names)

    return {name: blank for each in saved for name, blank in each.items()}, values()


def _group_of(name: str) -> str:
    """Tensors that are saved as one are in one layer, or in sibling modules."""
    layer = re.match(r".*?\.\d+\.", name)
    return layer[0] if layer else name.rsplit(".", 2)[0]
