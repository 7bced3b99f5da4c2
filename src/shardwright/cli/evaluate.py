"""`shardwright evaluate`."""

from __future__ import annotations

import json
import os
from typing import Any

from shardwright.cli.clip_results import check_results_path, write_results
from shardwright.cli.data_flags import COLUMNS, SKIP_BAD_ROWS, Data, columns_from, quiet_transformers, row_counter
from shardwright.cli.decoding_flags import RECORDING, SEARCH, decoding_options
from shardwright.cli.flags import COMMON, FILE, ON, WHOLE, Flag, Given, Group, with_flags
from shardwright.cli.model_flags import MODEL, engine_memory_advice, load_engine, model_name
from shardwright.cli.terminal import emit, is_first_rank, progress_bar, require_stdout, say
from shardwright.config import require_count
from shardwright.speech.manifest import read_manifest

_WORST = 5

_REPORT = Group(
    COMMON,
    Flag("json", ON, "Print one JSON object, with rates as fractions."),
    Flag("output", FILE, "Write each clip's reference, hypothesis and errors: a .jsonl, .csv or .tsv.", short="-o"),
    Flag("worst", WHOLE, f"List this many of the worst clips. Default: {_WORST}."),
    SKIP_BAD_ROWS,
)


@with_flags(own=_REPORT, columns=COLUMNS, model=MODEL, recording=RECORDING, search=SEARCH)
def evaluate(data: Data, *, own: Given, columns: Given, model: Given, recording: Given, search: Given) -> None:
    """Score a model on recordings: word and character error rates, or a classifier's accuracy."""
    decoding = decoding_options(recording | search)
    require_count("--worst", own.get("worst", _WORST), 0)
    require_stdout()
    manifest = read_manifest(data, columns_from(columns))
    if output := own.get("output"):
        check_results_path(output, manifest)

    from shardwright.jobs.evaluate import is_classifier, score_labels, score_transcripts

    labelled = bool(manifest.clips) and all(clip.text is None for clip in manifest.clips)
    with engine_memory_advice(), progress_bar() as progress:
        shared: dict[str, Any] = {
            "skip_bad_rows": own.get("skip_bad_rows", False),
            "worst": own.get("worst", _WORST),
            "on_check": row_counter(progress, "Checking"),
            "on_progress": row_counter(progress, "Scoring"),
        }
        if labelled or "label_column" in columns or is_classifier(model_name(model)):
            quiet_transformers()
            given = {name: value for name, value in (model | decoding).items() if name != "model" and value is not None}
            report = score_labels(manifest, model_name(model), given, **shared)
        else:
            report = score_transcripts(manifest, lambda: load_engine(model), decoding, **shared)
    results = report.pop("results")
    if is_first_rank():
        emit((json.dumps(report, ensure_ascii=False) if own.get("json") else _summary(report)) + "\n")
        if output:
            verb = "Replaced" if os.path.isfile(output) else "Wrote"
            write_results(output, results)
            say(f"{verb} {output} for {data}")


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
