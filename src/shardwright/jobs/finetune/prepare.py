"""Everything that can be refused, before a rank starts or a weight is read."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from shardwright.comm.mesh import Group, join_processes, world_group
from shardwright.config import Layout, Options, world_size
from shardwright.engine.options import full_model_name
from shardwright.engine.tuning import tuned_for
from shardwright.engine.vocabulary import Vocabulary
from shardwright.errors import DataError, ModelError, OptionError
from shardwright.jobs.finetune.folder import RunFolder
from shardwright.jobs.finetune.objectives import Classification, Objective, Transcription
from shardwright.jobs.finetune.settings import Settings, flag
from shardwright.jobs.launch import joins_group
from shardwright.jobs.pretrained import POSITIONS_PER_SECOND, load_part, window_seconds
from shardwright.jobs.rows import OnProgress, find_problems, refuse_or_skip, usable_clips
from shardwright.rewrite.skeleton import read_config
from shardwright.speech.languages import LANGUAGES
from shardwright.speech.manifest import Clip, Manifest, Problem, read_manifest
from shardwright.training.api import plan

logger = logging.getLogger(__name__)

# With another value of one of these, a checkpoint's weights or its place in the data would mean something else.
_FIXED = ("model", "batch_size", "seed", "lora", "freeze_encoder", "window", "task", "language")


@dataclasses.dataclass(frozen=True)
class Job:
    """A checked run, as each rank gets it. `record` is what identifies the run in its folder."""

    settings: Settings
    layout: Layout
    options: Options
    config: Any
    objective: Objective
    clips: Sequence[Clip]
    eval_clips: Sequence[Clip]
    record: dict[str, Any]


def prepare(settings: Settings, layout: Layout, options: Options, on_check: OnProgress | None = None) -> Job:
    """Check the output folder, the model, the layout and every row. Under torchrun it is collective."""
    in_group = joins_group(world_size(layout))
    _require_extras(settings)
    model = full_model_name(settings.model)
    model = Path(model).resolve() if Path(model).is_dir() else model
    if model == settings.output.resolve():
        raise OptionError("--output is the folder of --model, which a resumed run needs unchanged. Choose another.")
    settings = dataclasses.replace(settings, model=str(model))
    earlier = RunFolder(settings.output).earlier_run(settings.resume, settings.overwrite)
    data = read_manifest(settings.data, settings.columns)
    held_out = read_manifest(settings.eval_data, settings.columns) if settings.eval_data else None
    if not data.clips:
        refuse_or_skip(data.problems, settings.skip_bad_rows)
        usable_clips(data, data.problems)
    labelled = settings.columns.text is None and any(clip.label is not None for clip in data.clips)
    fixed = {name: getattr(settings, name) for name in _FIXED}
    record: dict[str, Any] = {"settings": fixed, "data": _digest(data), "classifier": labelled}
    if earlier:
        _require_same_run(earlier, record, settings)

    config = read_config(settings.model)
    if config.model_type != "whisper":
        raise ModelError(
            f"finetune trains Whisper, and {settings.model} is a {config.model_type} model. "
            "Use one such as openai/whisper-small, or train this one with ParallelModel in Python."
        )
    objective = _classification(data, config, settings) if labelled else _transcription(config, settings)
    config.architectures = [objective.model_class]
    if settings.dropout is not None:
        config.dropout = settings.dropout
    plan(config, layout, options, model_class=getattr(transformers, objective.model_class))

    if in_group:
        join_processes()
    world = world_group() if in_group else Group()
    window = window_seconds(config)
    if earlier:  # Decoding a large corpus again would hold up every resume, and could change which rows are in.
        problems = [_problem(data.clips[index], cause) for index, cause in earlier["bad_rows"]]
    else:
        problems = find_problems(data.clips, objective.check, window, on_check, world)
    causes = {problem[:2]: problem.cause for problem in problems}
    record["bad_rows"] = [
        (index, causes[at]) for index, c in enumerate(data.clips) if (at := (c.listed_in, c.row)) in causes
    ]
    eval_problems = []
    if held_out:
        eval_problems = [*held_out.problems, *find_problems(held_out.clips, objective.check, window, on_check, world)]
    record["skipped_rows"] = refuse_or_skip([*data.problems, *problems, *eval_problems], settings.skip_bad_rows)
    clips, eval_clips = usable_clips(data, problems), usable_clips(held_out, eval_problems) if held_out else []
    return Job(settings, layout, options, config, objective, clips, eval_clips, record)


def _problem(clip: Clip, cause: str) -> Problem:
    return Problem(clip.listed_in, clip.row, cause)


def _require_extras(settings: Settings) -> None:
    for name, extra in (("lora", "peft"), ("tensorboard", "tensorboard")):
        if getattr(settings, name) and importlib.util.find_spec(extra) is None:
            raise OptionError(f"{flag(name)} needs the {extra} package: pip install 'shardwright[{extra}]'")


def _digest(manifest: Manifest) -> str:
    """Of the rows and their order, but not of where the corpus lies."""
    digest = hashlib.sha256()
    for clip in manifest.clips:
        row = (os.path.basename(clip.path), clip.text, clip.label, clip.language, clip.offset, clip.duration)
        digest.update(ascii(row).encode())
    return digest.hexdigest()


def _require_same_run(earlier: dict[str, Any], record: dict[str, Any], settings: Settings) -> None:
    instead = f"To start a new run from its result, give --model {settings.output} and another --output."
    for name, now in record["settings"].items():
        if (then := earlier["settings"][name]) != now:
            was = f"without {flag(name)}" if then is None or then is False else f"with {flag(name)} {then}"
            raise OptionError(
                f"The run in {settings.output} was started {was.removesuffix(' True')}, and must resume so. {instead}"
            )
    if earlier["data"] != record["data"]:
        raise DataError(f"The rows of {settings.data} are not those of the run in {settings.output}. {instead}")
    if earlier["classifier"] != record["classifier"]:
        learns, how = ("labels", "without") if earlier["classifier"] else ("transcripts", "with")
        raise OptionError(f"The run in {settings.output} learns {learns}, and must resume {how} --text-column.")


def _transcription(config: Any, settings: Settings) -> Transcription:
    if settings.window is not None:
        raise OptionError("--window is for classifiers, and the data has no label column. Leave it out.")
    if "WhisperForAudioClassification" in (config.architectures or ()):
        raise ModelError(f"{settings.model} is a classifier, with no decoder to train. Give data with a label column.")
    tokenizer = load_part(transformers.WhisperTokenizer, settings.model).backend_tokenizer.to_str()
    try:
        generation = transformers.GenerationConfig.from_pretrained(settings.model).to_dict()
    except OSError:  # Older checkpoints keep these settings in the config.
        generation = config.to_dict()
    vocabulary = Vocabulary(functools.partial(json.loads, tokenizer), generation, config.vocab_size)
    if settings.task == "translate" and not vocabulary.multilingual:
        raise OptionError(f"{settings.model} knows only English, so it cannot translate. Use one without '.en'.")
    given = settings.language or _unstated_language(config, generation, vocabulary)
    language = vocabulary.language(given) if given else None
    return Transcription(vocabulary, config.max_target_positions, settings.task, language, settings.allow_empty_text)


def _unstated_language(config: Any, generation: dict[str, Any], vocabulary: Vocabulary) -> str | None:
    """The language of rows that name none, or None to detect it among Whisper's own."""
    if not vocabulary.multilingual:
        return "en"
    # Neither a flag nor a column can name a language that was added to the model, so the model's own word holds.
    with contextlib.suppress(OptionError):  # It names one that it lacks, which is no reason not to train it.
        tuned = tuned_for(config.to_dict(), generation, vocabulary).language
        if tuned is not None and (code := vocabulary.language(tuned)) not in LANGUAGES:
            return code
    if added := sorted(vocabulary.languages.keys() - LANGUAGES.keys()):
        logger.warning(
            "No row is trained as %s, which Whisper's list lacks. To train rows without a language as one of them, "
            "name it as the language in the model's generation_config.json.",
            ", ".join(added),
        )
        vocabulary.languages = {code: token for code, token in vocabulary.languages.items() if code in LANGUAGES}
    return None


def _classification(data: Manifest, config: Any, settings: Settings) -> Classification:
    if settings.task != "transcribe":
        raise OptionError("--task is for transcripts, and the data has a label column. Name a --text-column to use.")
    if settings.lora and settings.freeze_encoder:
        raise OptionError("--lora adapts a classifier's encoder, and --freeze-encoder leaves it as it is. Give one.")
    if settings.language:
        logger.warning("--language has no effect: the data has a label column, so this trains a classifier.")
    if data.clips[0].text is not None:
        logger.warning("the data has labels and transcripts: training a classifier. --text-column picks the text.")
    labels = {clip.label for clip in data.clips if clip.label}
    known = [str(config.id2label[number]) for number in sorted(config.id2label)]
    has_head = Classification.model_class in (config.architectures or ())
    names = (
        known
        if has_head and labels <= set(known)
        else sorted(labels, key=lambda name: (len(name) * name.isdecimal(), name))
    )
    if len(names) < 2:
        raise DataError(
            f"A classifier needs two labels or more, and {data.path} has {len(names)}. "
            "To train on transcripts, name their column with --text-column."
        )
    if has_head and len(names) != len(known):
        raise ModelError(
            f"{settings.model} is a classifier of {len(known)} labels, and {data.path} has {len(names)}, "
            "some of them new. Give --model the Whisper model that it was trained from."
        )
    config.id2label = dict(enumerate(names))
    config.label2id = {name: number for number, name in enumerate(names)}
    if settings.window is not None:
        if settings.window > window_seconds(config):
            raise OptionError(
                f"--window can be at most the model's {window_seconds(config):g} s, not {settings.window}."
            )
        config.max_source_positions = settings.window * POSITIONS_PER_SECOND
    return Classification(config.label2id)
