"""`shardwright evaluate`."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardwright.cli.data_flags import (
    Data,
    SkipBadRows,
    columns_from,
    quiet_transformers,
    row_counter,
    with_column_flags,
)
from shardwright.cli.engine_flags import with_engine_flags
from shardwright.cli.terminal import is_first_rank, progress_bar
from shardwright.config import require_count
from shardwright.speech.manifest import read_manifest

if TYPE_CHECKING:
    from shardwright.engine.engine import WhisperEngine


@with_engine_flags
@with_column_flags
def evaluate(
    data: Data,
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, with rates as fractions.")] = False,
    worst: Annotated[int, typer.Option(metavar="N", help="List this many of the worst clips.")] = 5,
    skip_bad_rows: SkipBadRows = False,
    column_flags: dict[str, str],
    model: str,
    load_engine: Callable[[], WhisperEngine],
    decoding: dict[str, Any],
) -> None:
    """Score a model on recordings: word and character error rates, or a classifier's accuracy."""
    require_count("--worst", worst, 0)
    manifest = read_manifest(data, columns_from(column_flags))

    from shardwright.jobs.evaluate import is_classifier, score_labels, score_transcripts

    labelled = bool(manifest.clips) and all(clip.text is None for clip in manifest.clips)
    with progress_bar() as progress:
        shared: dict[str, Any] = {
            "skip_bad_rows": skip_bad_rows,
            "worst": worst,
            "on_check": row_counter(progress, "Checking"),
            "on_progress": row_counter(progress, "Scoring"),
        }
        if labelled or "label_column" in column_flags or is_classifier(model):
            quiet_transformers()
            given = {name: value for name, value in decoding.items() if value is not None}
            report = score_labels(manifest, model, load_engine.keywords | given, **shared)  # type: ignore[attr-defined]
        else:
            report = score_transcripts(manifest, load_engine, decoding, **shared)
    if is_first_rank():
        typer.echo((json.dumps(report, ensure_ascii=False) if as_json else _summary(report)).encode(errors="replace"))


def _summary(report: dict[str, Any]) -> str:
    if "wer" in report:
        lines = [
            f"WER {report['wer']:.2%} ({report['word_errors']:,} errors in {report['words']:,} words)",
            f"CER {report['cer']:.2%} ({report['character_errors']:,} errors in {report['characters']:,} characters)",
        ]
    else:
        lines = [f"Accuracy {report['accuracy']:.2%} ({report['errors']:,} wrong)"]
    skipped = f"; bad rows skipped: {report['skipped_rows']:,}" if report["skipped_rows"] else ""
    lines.append(
        f"{report['clips']:,} clips, {report['audio_seconds']:,.1f} s of audio in {report['seconds']:,.1f} s{skipped}"
    )
    if report["worst"]:
        lines.append("\nWorst clips")
    for clip in report["worst"]:
        errors = f": {clip['word_errors']} of {clip['words']} words" if "words" in clip else ""
        lines.append(f"{clip['file']} (row {clip['row']}){errors}")
        lines += [f"  expected  {clip['reference']}", f"  got       {' '.join(clip['hypothesis'].split())}"]
    return "\n".join(lines)
