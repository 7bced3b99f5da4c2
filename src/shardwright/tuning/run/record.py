"""run.json: a run's recipe, what identifies its data, and which files in its folder it wrote."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

from shardwright.errors import StorageError

VERSION = 3
# With another value of one of these, a checkpoint's weights or its place in the data would mean something else.
FIRST_FIXED = ("model", "batch_size", "seed", "lora", "freeze_encoder", "window", "task", "language")
_RECORDED = (*FIRST_FIXED, "weights", "borrow_language")
FIXED = (*_RECORDED, "revision", "optimizer", "lora_alpha", "lora_targets", "drop_punctuation")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The content of run.json. Version 1 has only the fields without a default, and `FIRST_FIXED` as its settings.

    Attributes:
        data: A digest of the training rows and their order.
        bad_rows: The index and the fault of each training row that was skipped.
        audio: Four bytes for each training recording, in base64.
        uncued: For each subtitled training recording, its speech without cues. Version 2 lacks it.
        held_out: A digest of the held-out rows.
        files: The finished model's files in the folder. Until a run has finished, they may be an earlier run's.
        model_step: The step whose weights those are, if they are this run's.
        card: The checksum of the model card as it was written.
    """

    version: int = VERSION
    settings: dict[str, Any]
    data: str
    classifier: bool
    bad_rows: list[Any]
    skipped_rows: int
    layout: dict[str, Any] = dataclasses.field(default_factory=dict)
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    audio: str = ""
    uncued: list[Any] = dataclasses.field(default_factory=list)
    held_out: str = ""
    files: list[str] = dataclasses.field(default_factory=list)
    model_step: int | None = None
    card: int | None = None

    def text(self) -> str:
        return json.dumps(vars(self))


def read_fields(path: Path) -> dict[str, Any] | None:
    """What a run.json holds. None if it is missing, unreadable, or another program's file of that name."""
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    ours = isinstance(fields, dict) and len(fields.keys() & {"settings", "classifier", "bad_rows", "skipped_rows"}) > 2
    return fields if ours else None


def parse(fields: dict[str, Any], path: Path) -> RunRecord:
    """The record in `fields`, of any released version."""
    version = fields.get("version")
    if isinstance(version, int) and version > VERSION:
        raise StorageError(f"{path} has format {version}, and this release reads up to {VERSION}. Upgrade.")
    kinds = {"version": int, "settings": dict, "data": str, "classifier": bool, "bad_rows": list, "skipped_rows": int}
    if version != 1:
        kinds |= {"layout": dict, "options": dict, "audio": str, "held_out": str, "files": list}
    if version not in (1, 2):
        kinds |= {"uncued": list}
    lacks = [name for name, kind in kinds.items() if not isinstance(fields.get(name), kind)]
    lacks = lacks or [name for name in (FIRST_FIXED if version == 1 else _RECORDED) if name not in fields["settings"]]
    if lacks:
        raise damaged(path, f"it lacks {', '.join(lacks)}")
    try:
        uncued = [[(int(place), float(end)) for place, end in each] for each in fields.get("uncued", [])]
    except (TypeError, ValueError):
        raise damaged(path, "its uncued are not places and times") from None
    fields = fields | {"uncued": uncued}
    return RunRecord(
        **{field.name: fields[field.name] for field in dataclasses.fields(RunRecord) if field.name in fields}
    )


def damaged(path: Path, cause: str) -> StorageError:
    """The error for a run.json that cannot be followed."""
    return StorageError(f"{path} is damaged: {cause}. Restore it, or start again with --overwrite.")
