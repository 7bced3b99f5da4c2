"""Whether a resume has the data that its run began with."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from shardwright.errors import DataError
from shardwright.tuning.data import digests
from shardwright.tuning.data.clips import Clip
from shardwright.tuning.data.rows import Listing, Problem
from shardwright.tuning.run.batches import RowOrder
from shardwright.tuning.run.folder import RunFolder
from shardwright.tuning.run.recipe import start_anew
from shardwright.tuning.run.record import VERSION, RunRecord, damaged
from shardwright.tuning.settings import Settings
from shardwright.tuning.tasks.task import Dataset, Subset

logger = logging.getLogger(__name__)


def skipped_rows(earlier: RunRecord, dataset: Dataset, settings: Settings) -> list[Problem] | None:
    """The rows that the run left out, or None if its release read the same files as other rows.

    A digest cannot tell a changed file from a mended reader. So for a run of an earlier release, the files count as
    the same if they have the same names and none is newer than run.json.

    Raises:
        DataError: The data has changed.
    """
    folder = RunFolder(settings.output)
    rows = [row for listing in dataset.training for row in listing.rows]
    if earlier.data == dataset.digest([listing.rows for listing in dataset.training], earlier.version):
        try:
            return [Problem(rows[at].listed_in, rows[at].row, cause) for at, cause in earlier.bad_rows]
        except (IndexError, TypeError, ValueError):
            raise damaged(folder.record, "its bad_rows are not rows of the data") from None
    if not _is_untouched(earlier, "data", dataset.training, settings):
        raise _other_rows(earlier, settings)
    return None


def require_same(
    earlier: RunRecord, record: RunRecord, dataset: Dataset, training: Sequence[Subset], settings: Settings
) -> None:
    """Refuse a resume whose recordings, or whose measure of the best step, are not its run's."""
    folder = RunFolder(settings.output)
    reread = earlier.data != dataset.digest([listing.rows for listing in dataset.training], earlier.version)
    if earlier.version == 1:
        # It names no file, so the length of an epoch is all that tells its data from another, older file.
        steps = RowOrder([each.rows for each in training], (), settings.batch_size, 0).steps_per_epoch
        lengths = {round(line["step"] / line["epoch"]) for line in folder.logged()[:1]}
        if reread and lengths - {steps} and not settings.same_data:
            raise _other_rows(earlier, settings)
    elif not reread or len(earlier.audio) == len(record.audio):
        _require_same_sound(earlier, record, dataset.recordings([r for each in training for r in each.rows]), folder)
    if earlier.held_out != record.held_out and all(each.settings.get("keep_best") for each in (earlier, record)):
        if not _is_untouched(earlier, "eval_data", dataset.held_out, settings):
            raise DataError(
                f"The held-out rows are not those by which the run in {folder.path} chose its best step. "
                "Give those, or add --no-keep-best."
            )
        logger.warning("an earlier release misread the held-out rows, so the best step is chosen from here on.")
    if reread:
        logger.warning(
            "an earlier release misread some rows, and the steps so far learned from that. The run resumes on the "
            "corrected rows; --overwrite starts it again."
        )


def has_same_names(earlier: RunRecord, setting: str, settings: Settings) -> bool:
    """Whether the data sets of a `setting` are called what they were. They may have moved."""
    names = [Path(os.path.abspath(path)).name for path in getattr(settings, setting)]
    return setting not in earlier.settings or names == [Path(path).name for path in earlier.settings[setting]]


def _is_untouched(earlier: RunRecord, setting: str, listings: Sequence[Listing], settings: Settings) -> bool:
    if earlier.version == VERSION:
        return False
    files = {row.listed_in for listing in listings for row in (*listing.rows, *listing.problems)}
    written = RunFolder(settings.output).record.stat().st_mtime_ns
    older = all(os.stat(file).st_mtime_ns <= written for file in files)
    return settings.same_data or (older and has_same_names(earlier, setting, settings))


def _other_rows(earlier: RunRecord, settings: Settings) -> DataError:
    folder = RunFolder(settings.output)
    data = ", ".join(map(str, settings.data))
    advice = start_anew(folder)
    if earlier.version < VERSION:
        advice += " If they are its own files, which an earlier release read otherwise, add --same-data."
    return DataError(f"The rows of {data} are not those of the run in {folder.path}. {advice}")


def _require_same_sound(earlier: RunRecord, record: RunRecord, rows: Sequence[Clip], folder: RunFolder) -> None:
    if earlier.audio != record.audio:
        changed = digests.changed_recordings(rows, earlier.audio, record.audio)
        listing = "".join(f"\n  {Problem(clip.listed_in, clip.row, clip.path)}" for clip in changed[:10])
        raise DataError(
            f"{len(changed):,} of the recordings have changed or gone since the run in {folder.path} began:{listing}\n"
            f"Restore them. {start_anew(folder)}"
        )
