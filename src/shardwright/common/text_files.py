"""Opening a file of the user's text."""

from __future__ import annotations

import contextlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from shardwright.errors import DataError


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open UTF-8, UTF-16 or UTF-32. A failure to read or to decode it becomes a `DataError`."""
    try:
        with open(path, "rb") as file, io.TextIOWrapper(file, json.detect_encoding(file.peek(4))) as text:
            yield text
    except UnicodeError:
        how = "; in a spreadsheet program, choose the type 'CSV UTF-8'" if path.suffix.lower() == ".csv" else ""
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8{how}.") from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
