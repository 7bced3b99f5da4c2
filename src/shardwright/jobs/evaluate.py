"""Scoring a model on a manifest: error rates through the engine, or a classifier's accuracy."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from shardwright.config import require_choice, require_count
from shardwright.engine.engine import WhisperEngine, translates
from shardwright.engine.options import full_model_name
from shardwright.engine.runtime.options import DTYPES
from shardwright.errors import DataError, ModelError, OptionError
from shardwright.jobs.pretrained import load_part, window_frames, window_seconds
from shardwright.jobs.rows import OnProgress, find_problems, load_clip, refuse_or_skip, usable_clips
from shardwright.kernels.processor import use_threads
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.error_rates import count_errors, pooled
from shardwright.speech.features import log_mel
from shardwright.speech.manifest import Clip, Manifest


def is_classifier(model: str) -> bool:
    """Whether `model` is the folder of a saved classifier."""
    try:
        return "WhisperForAudioClassification" in json.loads(Path(model, "config.json").read_bytes())["architectures"]
    except (OSError, ValueError, KeyError, TypeError):
        return False


def score_transcripts(
    manifest: Manifest,
    load_engine: Callable[[], WhisperEngine],
    decoding: Mapping[str, Any],
    *,
    skip_bad_rows: bool,
    worst: int,
    on_check: OnProgress,
    on_progress: OnProgress,
) -> dict[str, Any]:
    """Transcribe every row and pool the errors. A row's own language comes before the one in `decoding`.

    The report's `results` has an entry for each clip, in order.
    """

    def check_text(clip: Clip) -> None:
        if clip.text is None:
            raise DataError("it has no transcript.")

    clips, skipped = _checked(manifest, check_text, None, skip_bad_rows, on_check)
    engine = load_engine()
    languages = [clip.language or decoding.get("language") for clip in clips]
    sources = (load_clip(clip) if clip.offset or clip.duration else clip.path for clip in clips)
    started, transcripts = time.perf_counter(), []
    for transcript in engine.transcribe_many(sources, **{**decoding, "language": languages}):
        transcripts.append((transcript.text.strip(), transcript.language, transcript.duration))
        on_progress(len(transcripts), len(clips))
    seconds = time.perf_counter() - started

    english = translates(engine, decoding.get("task"))
    errors = []
    results = []
    for clip, (text, spoken, _) in zip(clips, transcripts, strict=True):
        language = "en" if english else spoken
        errors.append(count_errors(clip.text or "", text, language))
        results.append(_entry(clip, clip.text, text) | {"language": language} | errors[-1]._asdict())
    total = pooled(errors)
    ranked = sorted(range(len(clips)), key=lambda index: (-errors[index].word_errors, -errors[index].wer))
    return {
        "wer": total.wer,
        "cer": total.cer,
        **total._asdict(),
        **_totals(clips, skipped, sum(duration for *_, duration in transcripts), seconds),
        "worst": [results[index] for index in ranked[:worst] if errors[index].word_errors],
        "results": results,
    }


@torch.inference_mode()
def score_labels(
    manifest: Manifest,
    model: str,
    placement: Mapping[str, Any],
    *,
    skip_bad_rows: bool,
    worst: int,
    on_check: OnProgress,
    on_progress: OnProgress,
) -> dict[str, Any]:
    """Classify every row. The worst clips are the wrong ones whose own label the model found least likely."""
    classifier, batch_size = _load_classifier(str(full_model_name(model)), **placement)
    config = classifier.config
    classes = {str(name): number for number, name in config.id2label.items()}
    clips, skipped = _checked(
        manifest, lambda clip: class_of(clip, classes), window_seconds(config), skip_bad_rows, on_check
    )
    started, samples, results = time.perf_counter(), 0, []
    for start in range(0, len(clips), batch_size):
        batch = clips[start : start + batch_size]
        waves = [torch.from_numpy(load_clip(clip)) for clip in batch]
        samples += sum(map(len, waves))
        features = torch.stack([log_mel(wave, config.num_mel_bins, window_frames(config)) for wave in waves])
        chances = classifier(features.to(classifier.device, classifier.dtype)).logits.float().softmax(-1).cpu()
        for clip, row in zip(batch, chances, strict=True):
            right, chosen = class_of(clip, classes), int(row.argmax())
            scores = {"errors": int(chosen != right), "probability": float(row[right])}
            results.append(_entry(clip, clip.label, config.id2label[chosen]) | scores)
        on_progress(start + len(batch), len(clips))
    wrong = [result for result in results if result["errors"]]
    return {
        "accuracy": 1 - len(wrong) / len(clips),
        "errors": len(wrong),
        **_totals(clips, skipped, samples / SAMPLE_RATE, time.perf_counter() - started),
        "worst": sorted(wrong, key=lambda entry: entry["probability"])[:worst],
        "results": results,
    }


def class_of(clip: Clip, classes: Mapping[str, int]) -> int:
    """The number of a row's label."""
    if not clip.label:
        raise DataError("it has no label.")
    if clip.label not in classes:
        known = ", ".join(map(repr, list(classes)[:12])) + ", ..." * (len(classes) > 12)
        raise DataError(f"its label {clip.label!r} is not one that the model is trained on: {known}.")
    return classes[clip.label]


def _load_classifier(
    name: str,
    device: str | None = None,
    dtype: str = "fp32",
    batch_size: int = 8,
    threads: int | None = None,
    **others: Any,
) -> tuple[Any, int]:
    from transformers import WhisperForAudioClassification

    from shardwright.rewrite.skeleton import read_config

    if others:
        raise OptionError(f"--{next(iter(others)).replace('_', '-')} is for transcription, and this scores labels.")
    require_choice("dtype", dtype, list(DTYPES))
    require_count("batch_size", batch_size)
    use_threads(threads)
    if "WhisperForAudioClassification" not in (read_config(name).architectures or ()):
        raise ModelError(
            f"The data has labels and no transcripts, but {name} is not a classifier. "
            "Give --model the output of `shardwright finetune` on labelled data, or name a --text-column."
        )
    classifier = load_part(WhisperForAudioClassification, name, dtype=DTYPES[dtype])
    try:
        return classifier.to(device or ("cuda" if torch.cuda.is_available() else "cpu")), batch_size
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError):
        raise OptionError(f"This machine cannot run on device {device!r}. Use --device cpu.") from None


def _checked(
    manifest: Manifest, check: Callable[[Clip], object], window: float | None, skip: bool, on_check: OnProgress
) -> tuple[list[Clip], int]:
    problems = [*manifest.problems, *find_problems(manifest.clips, check, window, on_check)]
    skipped = refuse_or_skip(problems, skip)
    return usable_clips(manifest, problems), skipped


def _totals(clips: Sequence[Clip], skipped: int, audio_seconds: float, seconds: float) -> dict[str, Any]:
    return {"clips": len(clips), "skipped_rows": skipped, "audio_seconds": audio_seconds, "seconds": seconds}


def _entry(clip: Clip, reference: str | None, hypothesis: str) -> dict[str, Any]:
    return {"file": clip.path, "row": clip.row, "reference": reference, "hypothesis": hypothesis}
