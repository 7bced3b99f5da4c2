"""Scoring a model on a manifest: error rates through the engine, or a classifier's accuracy."""

from __future__ import annotations

import contextlib
import json
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from shardwright.common.cpu import use_threads
from shardwright.common.validation import require_choice, require_count
from shardwright.errors import DataError, ModelError, OptionError
from shardwright.speech.audio import SAMPLE_RATE, AudioSource
from shardwright.speech.engine.engine import SpeechEngine
from shardwright.speech.kernels.weight import DTYPES
from shardwright.speech.text.languages import LANGUAGES, language_code, looks_english
from shardwright.speech.whisper.model.features import log_mel
from shardwright.store.model_folder import CONFIG, TRAINING_CHECKPOINT, is_training_checkpoint, read_json
from shardwright.store.names import full_model_name
from shardwright.tuning.data.checks import (
    OnProgress,
    class_of,
    find_problems,
    load_clip,
    refuse_doubts,
    refuse_or_skip,
    source_of,
    usable_rows,
)
from shardwright.tuning.data.clips import Clip, Manifest
from shardwright.tuning.data.rows import Listing
from shardwright.tuning.data.sources import shard_doubts
from shardwright.tuning.data.windows import in_windows
from shardwright.tuning.tasks.pretrained import load_part, window_frames, window_seconds
from shardwright.tuning.tasks.scores import (
    RowResult,
    by_group,
    label_figures,
    paired_change,
    transcript_figures,
    transcript_result,
)

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_WINDOW = 30
_DETECTION_SECONDS = 180

# Data sets by their names.
Sets = Mapping[str, Manifest]


class Checks(NamedTuple):
    """What to do with bad rows, how many of the `worst` clips to report, and whom to tell of progress."""

    skip_bad_rows: bool
    worst: int
    on_check: OnProgress
    on_progress: OnProgress
    allow_missing_shards: bool = False

    def refuse_unclear(self, listings: Sequence[Listing]) -> None:
        """Refuse data sets that may not be read as the user meant."""
        shards = [] if self.allow_missing_shards else shard_doubts([listing.path for listing in listings])
        refuse_doubts([*(doubt for listing in listings for doubt in listing.doubts), *shards])


def is_classifier(model: str) -> bool:
    """Whether `model` is the folder of a saved classifier, or of a checkpoint of one."""
    try:
        if is_training_checkpoint(Path(model)):
            return "classifier" in json.dumps(list(read_json(Path(model, TRAINING_CHECKPOINT))["shapes"]))
        return "WhisperForAudioClassification" in read_json(Path(model, CONFIG))["architectures"]
    except (OSError, ModelError, KeyError, TypeError):
        return False


def score_transcripts(
    read: Callable[[Collection[str]], Sets],
    engines: Sequence[Callable[[], SpeechEngine]],
    decoding: Mapping[str, Any],
    checks: Checks,
) -> dict[str, Any]:
    """Transcribe every row and pool the errors. A row's own language and task come before those in `decoding`.

    Args:
        read: Gives the data sets, for a model that has these language codes beyond Whisper's.
        engines: What loads the model, and perhaps a baseline to compare it with.
        decoding: The options of `transcribe`.
        checks: What to do with the rows.

    Returns:
        The report. Its `results` has an entry for each clip, in order.
    """

    def check_text(clip: Clip) -> None:
        if clip.text is None:
            raise DataError("it has no transcript.")

    engine = engines[0]()
    sets = {name: in_windows(manifest, _WINDOW) for name, manifest in read(engine.model.added_languages).items()}
    rows, skipped = _checked(sets, check_text, None, checks)
    results, audio_seconds, seconds = _transcribed(engine, rows, decoding, checks.on_progress)
    _detect_languages(engine, [clip for _, clip in rows], results, checks.on_progress)
    ranked = sorted(results, key=lambda each: (-each["word_errors"], -each["word_errors"] / max(each["words"], 1)))
    report = {
        **transcript_figures(results),
        **_totals(results, skipped, audio_seconds, seconds),
        "sets": by_group(results, "set", transcript_figures),
        "languages": by_group(results, "spoken_language", transcript_figures),
        "worst": [result for result in ranked[: checks.worst] if result["word_errors"]],
        "results": results,
    }
    del engine
    if len(engines) > 1:
        # One language for both, or their texts could be normalised differently.
        written = [result["language"] for result in results]
        before = _transcribed(engines[1](), rows, decoding, checks.on_progress, written)[0]
        report["baseline"] = _change(before, results, "word_errors", [result["words"] for result in results])
    return report


def _transcribed(
    engine: SpeechEngine,
    rows: Sequence[tuple[str, Clip]],
    decoding: Mapping[str, Any],
    on_progress: OnProgress,
    written: Sequence[str] = (),
) -> tuple[list[RowResult], float, float]:
    """Each row's result, the seconds of audio, and the seconds that it took."""
    clips = [clip for _, clip in rows]
    spoken = [clip.language or decoding.get("language") for clip in clips]
    if written:  # A baseline detects a language that only the tuned model has a code for.
        known = {*LANGUAGES, *engine.model.added_languages}
        spoken = [code if _code(code, known) else "auto" if code else None for code in spoken]
    tasks: list[Any] = [clip.task or decoding.get("task") for clip in clips]
    started = time.perf_counter()
    transcripts = {}
    for task in dict.fromkeys(tasks):
        places = [place for place, own in enumerate(tasks) if own == task]
        options = {**decoding, "task": task, "language": [spoken[place] for place in places]}
        found = engine.transcribe_many((_source(clips[place]) for place in places), **options)
        for place, transcript in zip(places, found, strict=True):
            transcripts[place] = (transcript.text.strip(), transcript.language, transcript.duration)
            on_progress(len(transcripts), len(clips))
    seconds = time.perf_counter() - started
    contexts = {task: engine.model.context({"task": task}) for task in set(tasks)}
    guessed = _guessed_languages([row for place, row in enumerate(rows) if transcripts[place][1] is None])
    results = []
    for place, (name, clip) in enumerate(rows):
        text, heard, _ = transcripts[place]
        language = heard or guessed.get(name)
        if written:
            language = written[place]
        elif contexts[tasks[place]].options.task == "translate":
            language = "en"
        was_told = spoken[place] not in (None, "auto") and contexts[tasks[place]].detects_language
        reference = clip.reference(language)
        results.append(
            _entry(clip, reference, text)
            | {"language": language, **transcript_result(reference, text, language), "set": name}
            | {"spoken_language": heard, "detected_language": heard if was_told else None}
        )
    return results, sum(duration for *_, duration in transcripts.values()), seconds


def _guessed_languages(rows: Sequence[tuple[str, Clip]]) -> dict[str, str]:
    """For each set, of the rows whose language nothing names. Only English is scored by many rules of its own."""
    texts = defaultdict[str, list[str]](list)
    for name, clip in rows:
        texts[name].append(clip.reference(None))
    return {name: "en" for name, references in texts.items() if looks_english(references)}


def _code(language: str | None, known: Collection[str]) -> str | None:
    with contextlib.suppress(OptionError):
        return language and language_code(language, known)
    return None


def _source(clip: Clip) -> AudioSource:
    return load_clip(clip) if clip.offset or clip.duration else source_of(clip)


def _detect_languages(
    engine: SpeechEngine, clips: Sequence[Clip], results: Sequence[RowResult], on_progress: OnProgress
) -> None:
    """Put in `results` what the model detects in each row with speech whose language was given, as if it were not."""
    for result in results:
        result["detected_language"] = result["detected_language"] if result["words"] else None
    stated = [(clip, result) for clip, result in zip(clips, results, strict=True) if result["detected_language"]]
    if not stated:
        return
    # Detection never looks further than this, and the text is not needed.
    starts = (load_clip(clip._replace(duration=clip.duration or _DETECTION_SECONDS)) for clip, _ in stated)
    brief = engine.transcribe_many(starts, language="auto", timestamps=False, temperature=0.0, max_new_tokens=4)
    for done, ((_, result), transcript) in enumerate(zip(stated, brief, strict=True), 1):
        result["detected_language"] = transcript.language
        on_progress(done, len(stated))


def score_labels(
    sets: Sets, models: Sequence[str], runtime_options: Mapping[str, Any], checks: Checks
) -> dict[str, Any]:
    """Classify every row, and again with a baseline if `models` has two.

    The worst clips are the wrong ones whose own label the model found least likely.
    """
    classifier, batch_size = _load_classifier(str(full_model_name(models[0])), **runtime_options)
    classes = _classes(classifier)
    window = window_seconds(classifier.config)
    sets = {name: in_windows(manifest, window) for name, manifest in sets.items()}
    rows, skipped = _checked(sets, lambda clip: class_of(clip, classes), window, checks)
    started = time.perf_counter()
    results, samples = _classified(classifier, batch_size, rows, checks.on_progress)
    wrong = [result for result in results if result["errors"]]
    report = {
        **label_figures(results),
        **_totals(results, skipped, samples / SAMPLE_RATE, time.perf_counter() - started),
        "sets": by_group(results, "set", label_figures),
        "worst": sorted(wrong, key=lambda entry: entry["probability"])[: checks.worst],
        "results": results,
    }
    if len(models) > 1:
        baseline, batch_size = _load_classifier(str(full_model_name(models[1])), **runtime_options)
        before, _ = _classified(baseline, batch_size, rows, checks.on_progress)
        report["baseline"] = _change(before, results, "errors", [1] * len(results))
    return report


def _classes(classifier: PreTrainedModel) -> dict[str, int]:
    return {str(name): number for number, name in classifier.config.id2label.items()}


@torch.inference_mode()
def _classified(
    classifier: PreTrainedModel, batch_size: int, rows: Sequence[tuple[str, Clip]], on_progress: OnProgress
) -> tuple[list[RowResult], int]:
    """Each row's result, and the number of samples."""
    config = classifier.config
    classes = _classes(classifier)
    samples = 0
    results = []
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size]
        waves = [torch.from_numpy(load_clip(clip)) for _, clip in batch]
        samples += sum(map(len, waves))
        features = torch.stack([log_mel(wave, config.num_mel_bins, window_frames(config)) for wave in waves])
        chances = classifier(features.to(classifier.device, classifier.dtype)).logits.float().softmax(-1).cpu()
        for (name, clip), row in zip(batch, chances, strict=True):
            right = class_of(clip, classes)
            chosen = int(row.argmax())
            scores = {"errors": int(chosen != right), "probability": float(row[right]), "set": name}
            results.append(_entry(clip, clip.label, config.id2label[chosen]) | scores)
        on_progress(start + len(batch), len(rows))
    return results, samples


def _change(
    before: Sequence[RowResult], after: Sequence[RowResult], key: str, sizes: Sequence[int]
) -> dict[str, float]:
    return paired_change([each[key] for each in before], [each[key] for each in after], sizes)._asdict()


def _load_classifier(
    name: str,
    device: str | None = None,
    dtype: str = "fp32",
    batch_size: int = 8,
    threads: int | None = None,
    **others: object,
) -> tuple[PreTrainedModel, int]:
    from transformers import WhisperForAudioClassification

    from shardwright.parallel.rewrite.skeleton import read_config
    from shardwright.speech.whisper.model.checkpoints import open_checkpoint

    if others:
        raise OptionError(f"--{next(iter(others)).replace('_', '-')} is for transcription, and this scores labels.")
    require_choice("dtype", dtype, list(DTYPES))
    require_count("batch_size", batch_size)
    use_threads(threads)
    if not is_classifier(name) and "WhisperForAudioClassification" not in (read_config(name).architectures or ()):
        raise ModelError(
            f"The data has labels and no transcripts, but {name} is not a classifier built on Whisper. "
            "Give --model the output of `shardwright finetune` on labelled data, or name a --text-column."
        )
    if is_training_checkpoint(Path(name)):
        weights, described = open_checkpoint(Path(name), name)
        classifier = WhisperForAudioClassification(read_config(described.base or described.folder))
        classifier.load_state_dict(weights)
        classifier.to(DTYPES[dtype]).eval()
    else:
        classifier = load_part(WhisperForAudioClassification, name, dtype=DTYPES[dtype])
    try:
        return classifier.to(device or ("cuda" if torch.cuda.is_available() else "cpu")), batch_size
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError):
        raise OptionError(f"This machine cannot run on device {device!r}. Use --device cpu.") from None


def _checked(
    sets: Sets, check: Callable[[Clip], object], window: float | None, checks: Checks
) -> tuple[list[tuple[str, Clip]], int]:
    """The usable rows, each with its set's name, and the number of the others."""
    checks.refuse_unclear(list(sets.values()))
    problems = [problem for manifest in sets.values() for problem in manifest.problems]
    problems += find_problems([clip for each in sets.values() for clip in each.clips], check, window, checks.on_check)
    skipped = refuse_or_skip(list(sets.values()), problems, checks.skip_bad_rows)
    return [(name, clip) for name, manifest in sets.items() for clip in usable_rows(manifest, problems)], skipped


def _totals(results: Sequence[RowResult], skipped: int, audio_seconds: float, seconds: float) -> dict[str, float]:
    return {"clips": len(results), "skipped_rows": skipped, "audio_seconds": audio_seconds, "seconds": seconds}


def _entry(clip: Clip, reference: str | None, hypothesis: str) -> RowResult:
    return {"file": clip.path, "row": clip.row, "reference": reference, "hypothesis": hypothesis}
