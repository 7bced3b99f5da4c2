"""Data sets that the `datasets` library loads: by their name on the hub, or from a folder that is laid out like one."""

from __future__ import annotations

import re
from pathlib import Path

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.+=-]*){1,3}")
_OF_FILES = re.compile(r"\.(jsonl?|[ct]sv|txt|parquet|srt|vtt|gz|zip)$", re.IGNORECASE)


def is_hub_name(path: Path, start: Path = Path()) -> bool:
    """Whether `path` is like owner/name, perhaps with a config and a split, and leads to nothing from `start`."""
    name = path.as_posix()
    if not _NAME.fullmatch(name) or _OF_FILES.search(name):
        return False
    return not (start / path.parts[0]).is_dir()
