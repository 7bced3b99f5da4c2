"""CTranslate2's `model.bin`.

It has a header, its variables, and then aliases for those that were equal to another. All is little-endian. A string
has its length in front and a zero behind. A variable has a name, a shape, a type, a size in bytes and its values.
"""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import BinaryIO

from torch import Tensor

from shardwright.errors import ModelError
from shardwright.store.tensors import STORED_DTYPES, TensorPlace, reading_weights

_VERSION = 6  # Written since CTranslate2 3.0, the first with Whisper.
_TYPES = ("F32", "I8", "I16", "I32", "F16", "BF16")
_SCALE = "_scale"
# These bound the memory that a damaged file can claim. large-v3 has about 1,300 names, of up to 60 bytes.
_MOST_NAMES = 20_000
_LONGEST_NAME = 256
_MOST_DIMENSIONS = 4


class Variables:
    """The variables of a `model.bin`, each read only when it is asked for.

    Attributes:
        kind: The architecture, such as "WhisperSpec".
        revision: The version of that architecture's names.
        shapes: The shape of each variable and alias, but for the scales of quantised ones.
        has_int8: Whether any weight is quantised to int8.
        aliases: The variable that each alias stands for.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading_weights(path), path.open("rb") as file:
            reader = _Reader(path, file)
            if (version := reader.number(4)) != _VERSION:
                raise OSError(f"it starts with {version}, where a CTranslate2 model has the version {_VERSION}")
            self.kind = reader.name()
            self.revision = reader.number(4)
            variables = [(reader.name(), reader.place()) for _ in range(reader.count())]
            aliases = [(reader.name(), reader.name()) for _ in range(reader.count())]
            if reader.left:
                raise OSError(f"it has {reader.left} bytes after its last entry")
            self._places = dict(variables)
            self.aliases = dict(aliases)
            if len(self._places.keys() | self.aliases.keys()) != len(variables) + len(aliases):
                raise OSError("two of its entries have the same name")
            if lost := set(self.aliases.values()) - self._places.keys():
                raise OSError(f"it refers to {min(lost)!r}, which it lacks")
        self.shapes = {name: place.shape for name, place in variables if not name.endswith(_SCALE)}
        self.shapes |= {alias: self._places[name].shape for alias, name in aliases}
        self.has_int8 = any(place.dtype == "I8" and place.shape for _, place in variables)

    def read(self, name: str, rows: range | None = None) -> Tensor:
        """A variable, or some of its rows. Quantised values come as the floats that they stand for."""
        name = self.aliases.get(name, name)
        values = self._places[name].read(rows)
        if name + _SCALE not in self._places:
            return values
        shape = self._places[name].shape
        scale = self._places[name + _SCALE].read()
        fits = shape and scale.shape in ((), shape[:1]) and not values.is_floating_point()
        if not (fits and scale.isfinite().all() and (scale > 0).all()):
            raise ModelError(f"The scale of {name} in {self.path} is damaged. Copy or download it again.")
        if scale.dim():  # int8 has a scale for each row, and int16 one for all.
            scale = scale if rows is None else scale[rows.start : rows.stop]
            scale = scale.view(-1, *[1] * (len(shape) - 1))
        return values.float().div_(scale)


class _Reader:
    """Reads the file's fields in turn, and believes no size that the file has no room for."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self.left = os.fstat(file.fileno()).st_size

    def _take(self, size: int) -> int:
        if size > self.left:
            raise OSError("it is cut short, or damaged")
        self.left -= size
        return size

    def number(self, size: int, low: float = 0, high: float = math.inf, what: str = "") -> int:
        value = int.from_bytes(self._file.read(self._take(size)), "little")
        if not low <= value <= high:
            raise OSError(f"it is damaged at byte {self._file.tell() - size}, where {what} is {value}")
        return value

    def count(self) -> int:
        return self.number(4, 0, _MOST_NAMES, "the number of entries")

    def name(self) -> str:
        size = self.number(2, 2, _LONGEST_NAME, "the length of a name")
        name = self._file.read(self._take(size - 1)).decode("ascii", "replace")
        self.number(1, 0, 0, "the end of a name")
        return name

    def place(self) -> TensorPlace:
        dimensions = self.number(1, 0, _MOST_DIMENSIONS, "the number of dimensions")
        shape = tuple(self.number(4, 1, math.inf, "a dimension") for _ in range(dimensions))
        dtype = _TYPES[self.number(1, 0, len(_TYPES) - 1, "the number of a type")]
        size = math.prod(shape) * STORED_DTYPES[dtype].itemsize
        self.number(4, size, size, f"the size of {size} bytes")
        start = self._file.tell()
        self._file.seek(self._take(size), os.SEEK_CUR)
        return TensorPlace(self._path, start, size, dtype, shape)
