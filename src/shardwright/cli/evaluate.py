"""`shardwright evaluate`."""

from __future__ import annotations

import contextlib
import functools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardwright.cli.clip_results import ResultsFile
from shardwright.cli.data_flags import COLUMNS, DATA_HELP, SETTINGS, quiet_transformers, row_counter
from shardwright.cli.decoding_flags import RECORDING, SEARCH, decoding_options
from shardwright.cli.flags import COMMON, ON, PATH, TEXT, WHOLE, Flag, FlagGroup, Given, with_flags
from shardwright.cli.model_flags import MODEL, engine_memory_advice, load_engine, model_name
from shardwright.cli.origin import settings_of
from shardwright.cli.record import OVERWRITE
from shardwright.cli.terminal import emit, is_first_rank, progress_bar, require_stdout
from shardwright.common.validation import require_count
from shardwright.errors import ModelError, OptionError
from shardwright.tuning.data.columns import Columns
from shardwright.tuning.run.figures import one_line

if TYPE_CHECKING:
    from rich.progress import Progress

    from shardwright.tuning.data.clips import Manifest
    from shardwright.tuning.evaluate.speech import Checks

_WORST = 5

_REPORT = FlagGroup(
    COMMON,
    Flag("json", ON, "Print one JSON object, with rates as fractions."),
    Flag("output", PATH, "Write each clip's reference, hypothesis and errors: a .jsonl, .csv or .tsv.", short="-o"),
    OVERWRITE,
    Flag("worst", WHOLE, f"List this many of the worst clips. Default: {_WORST}."),
    Flag("baseline", TEXT, "Also score this model, and say whether the difference is more than chance."),
    SETTINGS["max_length"],
    SETTINGS["skip_bad_rows"],
    SETTINGS["allow_missing_shards"],
)


@with_flags(own=_REPORT, columns=COLUMNS, model=MODEL, recording=RECORDING, search=SEARCH)
def evaluate(
    data: Annotated[list[Path], typer.Argument(help=DATA_HELP, show_default=False)],
    *,
    own: Given,
    columns: Given,
    model: Given,
    recording: Given,
    search: Given,
) -> None:
    """Score a model on recordings or texts: error rates, accuracy or ROUGE."""
    require_count("--worst", own.get("worst", _WORST), 0)
    require_stdout()
    if "output" in own:
        settings = settings_of(model, recording | search)
        own["output"] = ResultsFile(own["output"], data, settings, own.get("overwrite", False))
    if _takes_text(model):
        report = _score_texts(data, own, columns, model | recording | search)
    else:
        report = _score_recordings(data, own, columns, model, decoding_options(recording | search))
    results = report.pop("results")
    if is_first_rank():
        emit((json.dumps(report, ensure_ascii=False) if own.get("json") else _summary(report)) + "\n")
        if output := own.get("output"):
            output.write(results)


def _takes_text(model: Given) -> bool:
    """Whether the model reads text. The usual speech models are recognised without the slow import of transformers."""
    from shardwright.store.model_folder import is_training_checkpoint, model_type
    from shardwright.store.names import full_model_name

    name = str(full_model_name(model_name(model)))
    with contextlib.suppress(OSError, ModelError):
        if name != model_name(model) or name.startswith("openai/whisper") or model_type(Path(name)) == "whisper":
            return False
    from shardwright.speech.stock.loading import transcribes
    from shardwright.tuning.tasks.adapters import adapted_config, find_start

    if not is_training_checkpoint(Path(name)):  # One of 0.1.0 has no config, and Whisper's loader reads it.
        name = find_start(name, model.get("revision")).source
    try:
        return not transcribes(adapted_config(name).model_type)
    except Exception:  # The engine reads more than transformers does, and says why it cannot.
        return False


def _checks(own: Given, progress: Progress) -> Checks:
    from shardwright.tuning.evaluate.speech import Checks

    return Checks(
        own.get("skip_bad_rows", False),
        own.get("worst", _WORST),
        row_counter(progress, "Checking"),
        row_counter(progress, "Scoring"),
        own.get("allow_missing_shards", False),
    )


def _score_texts(data: list[Path], own: Given, columns: Given, flags: Given) -> dict[str, Any]:
    from shardwright.tuning.evaluate.text import score_texts
    from shardwright.tuning.tasks.adapters import find_start

    if output := own.get("output"):
        output.check(data)
    quiet_transformers()
    models = [find_start(flags.pop("model"), flags.pop("revision", None)).source]
    if "baseline" in own:
        models.append(find_start(own["baseline"]).source)
    if "max_length" in own:
        flags["max_length"] = own["max_length"]
    with progress_bar() as progress:
        return score_texts(data, Columns.from_flags(columns), models, flags, _checks(own, progress))


def _score_recordings(data: list[Path], own: Given, columns: Given, model: Given, decoding: Given) -> dict[str, Any]:
    from shardwright.tuning.data.checks import set_names
    from shardwright.tuning.data.clips import read_manifest

    if "max_length" in own:
        raise OptionError("--max-length is for a text model.")

    @functools.cache
    def read(added: frozenset[str]) -> dict[str, Manifest]:
        wanted: Given = {"language": decoding.get("language"), "task": decoding.get("task"), "added": added}
        manifests = (read_manifest(path, Columns.from_flags(columns), **wanted) for path in data)
        return dict(zip(set_names(data), manifests, strict=True))

    sets = read(frozenset())
    if output := own.get("output"):
        indexes = {row.listed_in for each in sets.values() for rows in (each.clips, each.problems) for row in rows}
        output.check(indexes | {clip.path for each in sets.values() for clip in each.clips})

    from shardwright.tuning.evaluate.speech import is_classifier, score_labels, score_transcripts

    clips = [clip for manifest in sets.values() for clip in manifest.clips]
    labelled = bool(clips) and all(clip.text is None for clip in clips)
    models = [model]
    if "baseline" in own:
        models.append(
            {key: model[key] for key in model.keys() - {"revision", "subfolder"}} | {"model": own["baseline"]}
        )
    with engine_memory_advice(), progress_bar() as progress, contextlib.ExitStack() as stack:
        models = [_readable(flags, stack) for flags in models]
        model = models[0]
        checks = _checks(own, progress)
        if labelled or "label_column" in columns or is_classifier(model_name(model)):
            quiet_transformers()
            given = {name: value for name, value in (model | decoding).items() if name != "model" and value is not None}
            return score_labels(sets, list(map(model_name, models)), given, checks)
        engines = [functools.partial(load_engine, flags) for flags in models]
        return score_transcripts(lambda added: read(frozenset(added)), engines, decoding, checks)


def _readable(flags: Given, stack: contextlib.ExitStack) -> Given:
    """The flags of a speech model, with a plain model in place of an adapter or a checkpoint that needs one."""
    from shardwright.store.model_folder import ADAPTER_CONFIG, is_training_checkpoint, model_type

    folder = Path(model_name(flags), flags.get("subfolder") or "")
    is_adapter = (folder / ADAPTER_CONFIG).exists() and model_type(folder) is None
    if not is_adapter and not (is_training_checkpoint(folder) and model_type(folder) not in (None, "whisper")):
        return flags
    from shardwright.tuning.evaluate.plain import plain_folder

    quiet_transformers()
    plain = stack.enter_context(plain_folder(str(folder)))
    return {name: value for name, value in flags.items() if name != "subfolder"} | {"model": plain}


def _summary(report: dict[str, Any]) -> str:
    from shardwright.tuning.tasks.scores import Change

    if "wer" in report:
        kinds = ", ".join(f"{report[kind]:,} {kind}" for kind in ("substitutions", "deletions", "insertions"))
        lines = [
            f"WER {report['wer']:.2%} ({report['word_errors']:,} errors in {report['words']:,} words): {kinds}",
            f"CER {report['cer']:.2%} ({report['character_errors']:,} errors in {report['characters']:,} characters)",
            f"Raw WER {report['raw_wer']:.2%}, with case and punctuation",
        ]
        if "language_accuracy" in report:
            lines.append(f"Language detected rightly in {report['language_accuracy']:.2%} of the rows that state it")
    elif report.keys() & {"f1", "r2", "rouge_l"}:
        lines = [one_line(report | {"loss": None})]
    elif "accuracy" in report:
        lines = [f"Accuracy {report['accuracy']:.2%} ({report['errors']:,} wrong)"]
    else:
        lines = [f"Token accuracy {report['token_accuracy']:.2%} ({report['errors']:,} wrong of {report['tokens']:,})"]
    if "loss" in report:
        lines.append(f"Loss {report['loss']:.4f}")
    for groups in (report["sets"], report.get("languages", {})):
        if len(groups) > 1:
            lines += [f"  {name}: {_brief(figures)}" for name, figures in groups.items()]
    if "baseline" in report:
        change = Change(**report["baseline"])
        lines.append(f"From the baseline's {change.before:.2%}, the error rate changed by {change}")
    skipped = f"; bad rows skipped: {report['skipped_rows']:,}" if report["skipped_rows"] else ""
    unit = "clips" if "clips" in report else "rows"
    heard = f", {report['audio_seconds']:,.1f} s of audio" if unit == "clips" else ""
    lines.append(f"{report[unit]:,} {unit}{heard} in {report['seconds']:,.1f} s{skipped}")
    if report["worst"]:
        lines.append(f"\nWorst {unit}")
    for clip in report["worst"]:
        errors = ""
        if "tokens" in clip:
            errors = f": {clip['errors']} of {clip['tokens']} tokens"
        elif "words" in clip:
            errors = f": {clip['word_errors']} of {clip['words']} words"
        lines.append(f"{clip['file']} (row {clip['row']}){errors}")
        if "reference" in clip:
            for title, name in (("expected", "reference"), ("got", "hypothesis")):
                lines.append(f"  {title:<8}  {' '.join(str(clip[name]).split())}")
    return "\n".join(lines)


def _brief(figures: dict[str, Any]) -> str:
    unit = "clip" if "clips" in figures else "row"
    count = figures[f"{unit}s"]
    return ", ".join([one_line(figures), f"1 {unit}" if count == 1 else f"{count:,} {unit}s"])
