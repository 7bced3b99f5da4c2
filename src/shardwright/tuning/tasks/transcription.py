"""Writing each clip's text."""

from __future__ import annotations

import collections
import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from torch import Tensor

from shardwright.errors import AudioError, DataError, ModelError, OptionError
from shardwright.parallel.rewrite.skeleton import core_of
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.text.languages import LANGUAGES
from shardwright.speech.vad.regions import find_stretches
from shardwright.speech.whisper.model.tuning import tuned_for
from shardwright.speech.whisper.model.vocabulary import SECONDS_PER_TIMESTAMP, WhisperVocabulary
from shardwright.store.model_folder import GENERATION
from shardwright.tuning.data.checks import load_clip
from shardwright.tuning.data.clips import Clip
from shardwright.tuning.data.subtitles import Cue
from shardwright.tuning.settings import Settings
from shardwright.tuning.tasks.frontend import AudioFrontend
from shardwright.tuning.tasks.generation import allow_late_start, lift_bans, read_tokens, steer
from shardwright.tuning.tasks.scores import Figures, RowResult, transcript_figures, transcript_result
from shardwright.tuning.tasks.spoken_language import detect_language, script_of
from shardwright.tuning.tasks.targets import Target, Targets
from shardwright.tuning.tasks.task import IGNORED, Measure, RunStart, SampleSeed, Subset, Task

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from shardwright.parallel.api.model import ParallelModel
    from shardwright.parallel.step.batches import Batch

# For a row that trains with timestamps: the chances that a sample has them, has the text before it, or has no speech.
_TIMED = 0.7
_WITH_CONTEXT = 0.5
_NO_SPEECH = 0.04
# `transcribe` skips a long pause before a window's speech and other programs do not, so half of the samples skip it.
_LONG_LEAD = 1.0
_SHORT_LEAD = 0.5
_HISS_DECIBELS = (-80, -30)

SpeechExample = tuple[Tensor, Target]


@dataclass
class Transcription(Task[Clip, SpeechExample]):
    """The task of writing each clip's transcript.

    Attributes:
        generation: The tuned model's generation config.
        timestamps: Whether rows train with timestamps. With None, the rows that have cues do.
        lenders: The codes whose tokens other languages have taken.
    """

    model_class = "WhisperForConditionalGeneration"
    head = ()
    learning_rate = 1e-5
    hub_tag = "automatic-speech-recognition"
    measure = Measure("wer", "WER", "word_errors", "words")

    frontend: AudioFrontend
    targets: Targets
    generation: dict[str, Any]
    timestamps: bool | None
    allow_empty: bool
    lenders: Sequence[str]
    _any_timed: bool = False

    def fits(self, recording: Clip, cues: Sequence[Cue]) -> bool:
        """Whether one window's text may hold `cues`. Their language is not known yet, so it is tried both ways."""
        with contextlib.suppress(OptionError):  # `check` names a language that the model lacks.
            encode = self.targets.vocabulary.encode
            text = sum(max(len(encode(cue.text)), len(encode(f" {cue.text}"))) + 2 for cue in cues)
            return text + len(self.targets.prompt(recording, timestamps=False)) + 1 <= self.targets.longest
        return True

    def check(self, row: Clip) -> None:
        targets = self.targets
        if row.text is None or not (row.text or self.allow_empty):
            raise DataError("it has no transcript. If the clip has no speech, add --allow-empty-text.")
        if targets.spoken(row) in self.lenders:
            raise DataError(f"it is in {targets.spoken(row)!r}, whose token is lent to another language.")
        if targets.task_of(row) == "translate" and not targets.vocabulary.multilingual:
            raise DataError("it is a translation, and this model knows only English.")
        if (count := max(len(form.written) for form in self._forms(row))) > targets.longest:
            raise DataError(
                f"its transcript takes {count} tokens, and the model's limit is {targets.longest}. Split it."
            )

    def begin(self, start: RunStart[Clip]) -> dict[str, Any]:
        """Give each row its language, and the model the generation config that suits the rows."""
        targets = self.targets
        training = start.training
        if targets.vocabulary.multilingual:
            # A language that was only detected is not forced on the model's users.
            stated = {row.language or targets.language for data in training for row in data.rows}
            steer(self.generation, stated, {targets.task_of(row) for data in training for row in data.rows})
        found: dict[str, str] = dict(start.saved.get("languages", {}))
        # A checkpoint of 0.1.0 has one language for all rows that name none.
        common = targets.language or start.saved.get("language")
        for number, data in enumerate([*training, *start.held_out]):
            key = str(number) if number < len(training) else f"held out: {data.name}"
            if number == len(training) and len(set(found.values())) == 1:
                (common,) = set(found.values())
            found |= self._name_languages(start, data, key, found, found.get(key) or common)
        rows = [row for data in training for row in data.rows]
        self._any_timed = any(map(self._is_timed, rows))
        lift_bans(self.generation, self.frontend.config, targets.vocabulary, self._taught(rows))
        starts = (row.timing.cues[0].start for row in rows if row.timing and row.timing.cues and self._any_timed)
        allow_late_start(self.generation, round(max(starts, default=0) / SECONDS_PER_TIMESTAMP))
        model = core_of(start.parallel.module)
        model.generation_config = transformers.GenerationConfig.from_dict(self._saved_generation())
        return {"languages": found}

    def _taught(self, rows: Sequence[Clip]) -> set[int]:
        """The text tokens and timestamps that `rows` teach."""
        vocabulary = self.targets.vocabulary
        tokens = {token for row in rows for form in self._forms(row) for token in form.written}
        timestamps = range(vocabulary.first_timestamp, vocabulary.last_timestamp + 1) if self._any_timed else ()
        return {*vocabulary.text_tokens(tokens), *timestamps}

    def _forms(self, row: Clip) -> list[Target]:
        return [self.targets.plain(row), *([self._timed(row, self.frontend.window)] if self._is_timed(row) else [])]

    def _name_languages(
        self, start: RunStart[Clip], data: Subset[Clip], key: str, saved: dict[str, str], given: str | None
    ) -> dict[str, str]:
        """Give the rows without a language the `given` one, or else that of the rows in their script. Collective."""

        def listen(rows: Sequence[Clip]) -> tuple[Sequence[str], Tensor]:
            features = self.frontend.stack([self.frontend.features(self.frontend.load(row)) for row in rows])
            codes, chances = self._language_chances(start.parallel.eval(), features)
            return codes, start.world.broadcast_object(chances.detach().cpu())

        groups = collections.defaultdict(list)
        for place, row in enumerate(data.rows):
            if not row.language:
                groups["" if given else script_of(row)].append(place)
        if "" in groups and len(groups) > 1:  # Numbers and silence go with the most rows.
            letterless = groups.pop("")
            max(groups.values(), key=len).extend(letterless)
        found = {}
        for script, places in groups.items():
            own = f"{key}, {script}" if len(groups) > 1 else key
            name = f"the data set {data.name!r}"
            if len(groups) > 1:
                name = f"the {script.title()} text of {name}"
            rows = [data.rows[place] for place in places]
            found[own] = given or saved.get(own) or detect_language(name, rows, listen)
            for place, row in zip(places, rows, strict=True):
                data.rows[place] = row._replace(language=found[own])
        return found

    def _language_chances(self, parallel: ParallelModel, features: Tensor) -> tuple[Sequence[str], Tensor]:
        vocabulary = self.targets.vocabulary
        start = torch.full((len(features), 1), vocabulary.start)
        logits = parallel(input_features=features, decoder_input_ids=start).logits[:, 0]
        codes, tokens = zip(*vocabulary.languages.items(), strict=True)
        return codes, logits[:, list(tokens)].float().softmax(-1)

    def _is_timed(self, row: Clip) -> bool:
        return row.timing is not None if self.timestamps is None else self.timestamps

    def _timed(self, row: Clip, seconds: float, speed: float = 1.0, following: float | None = None) -> Target:
        cues = row.timing.cues if row.timing else [Cue(0, seconds, row.text)] if row.text else []
        return self.targets.timed(row, cues, seconds, speed, following)

    def example(self, row: Clip, seed: SampleSeed | None) -> SpeechExample:
        frontend = self.frontend
        samples = frontend.load(row)
        speed = frontend.speed(samples, seed)
        if seed is None or not self._is_timed(row):
            return frontend.features(samples, seed, speed), self.targets.plain(row)
        random = np.random.default_rng([*seed, *b"form"])
        silent, timed, with_context, skips_lead = random.random(4) < (_NO_SPEECH, _TIMED, _WITH_CONTEXT, 0.5)
        if silent or not row.text:
            samples = self._without_speech(row, len(samples), random) if row.text else samples
            return frontend.features(samples, seed), self.targets.no_speech()
        if skips_lead:
            row, samples = _without_lead(row, samples)
        timing = row.timing
        target = self.targets.plain(row)
        if timed:
            following = timing.following if timing and speed <= 1 else None
            if following is not None and following < (frontend.window - SECONDS_PER_TIMESTAMP) * speed:
                samples = load_clip(row._replace(duration=frontend.window * speed))
            else:
                following = None
            target = self._timed(row, len(samples) / SAMPLE_RATE, speed, following)
        if with_context and timing and timing.before:
            target = self.targets.after(target, row, timing.before, bool(timed))
        return frontend.features(samples, seed, speed), target

    def _without_speech(self, row: Clip, length: int, random: np.random.Generator) -> np.ndarray:
        """A pause in the row's recording, if the voice detector agrees that it is one. Else faint hiss."""
        if row.timing and row.timing.pause:
            with contextlib.suppress(AudioError):  # It may lie outside what was checked.
                samples = load_clip(row._replace(offset=row.timing.pause[0], duration=row.timing.pause[1]))
                if not find_stretches(samples):
                    return samples
        return random.standard_normal(length, np.float32) * np.float32(10 ** (random.uniform(*_HISS_DECIBELS) / 20))

    def batch(self, examples: Sequence[SpeechExample]) -> Batch:
        """Padding is told by length: the pad token is also the end token, which must be learned."""
        vocabulary = self.targets.vocabulary
        leads = [[vocabulary.previous, *target.context] if target.context else [] for _, target in examples]
        lengths = [len(lead) + len(target.written) for lead, (_, target) in zip(leads, examples, strict=True)]
        labels = torch.full((len(examples), max(lengths, default=1)), IGNORED)
        inputs = torch.full_like(labels, vocabulary.end)
        for row, (lead, (_, target)) in enumerate(zip(leads, examples, strict=True)):
            inputs[row, : lengths[row]] = torch.tensor([*lead, vocabulary.start, *target.written[:-1]])
            labels[row, len(lead) : lengths[row]] = torch.tensor(target.written)
        features = self.frontend.stack([features for features, _ in examples])
        return {"input_features": features, "decoder_input_ids": inputs, "labels": labels}

    def evaluate(self, parallel: ParallelModel, batch: Batch, rows: Sequence[Clip]) -> list[RowResult]:
        """The errors of greedy search on each clip, and the language that the model hears in it."""
        targets = self.targets
        vocabulary = targets.vocabulary
        features = batch["input_features"]
        prompts = torch.tensor([targets.prompt(row, timestamps=False) for row in rows])
        # Half of the positions is Whisper's own bound on a loop, but some scripts need more for their text.
        lengths = (batch["labels"] != IGNORED).sum(1).tolist()
        room = targets.longest - prompts.shape[1]
        limits = [min(max(targets.longest // 2, length * 5 // 4), room) for length in lengths]
        # Whisper's own `generate` takes one task for all rows, unless it is given the prompts.
        steering = {"language": [f"<|{targets.spoken(row)}|>" for row in rows], "task": targets.task_of(rows[0])}
        tokens = parallel.generate(
            input_features=features,
            decoder_input_ids=prompts,
            max_new_tokens=max(limits),
            return_timestamps=False,
            force_unique_generate_call=True,
            **(steering if vocabulary.multilingual else {}),
        )
        detected: list[str | None] = [None] * len(rows)
        if vocabulary.multilingual:
            codes, chances = self._language_chances(parallel, features)
            detected = [codes[index] for index in chances.argmax(-1).tolist()]
        texts = [
            vocabulary.decode(vocabulary.text_tokens(row)[:n]) for row, n in zip(tokens.tolist(), limits, strict=True)
        ]
        return [
            transcript_result(targets.reference(row), text, targets.written(row))
            | {"spoken_language": targets.spoken(row), "detected_language": heard if row.text else None}
            for row, text, heard in zip(rows, texts, detected, strict=True)
        ]

    def figures(self, results: Sequence[RowResult]) -> Figures:
        return transcript_figures(results)

    def _saved_generation(self) -> dict[str, Any]:
        # transformers makes such a config anew from the model's, and so would lose what only this one has.
        return {key: value for key, value in self.generation.items() if key != "_from_model_config"}

    def describe(self, folder: Path, trained: bool) -> None:
        generation = self._saved_generation()
        if trained:
            generation["trained_without_timestamps"] = not self._any_timed
        (folder / GENERATION).write_text(json.dumps(generation, indent=2, sort_keys=True) + "\n")
        self.frontend.save_processor(folder)


def _without_lead(row: Clip, samples: np.ndarray) -> tuple[Clip, np.ndarray]:
    """A row's cues and sound from just before its first cue, if that comes late."""
    if not (row.timing and row.timing.cues) or row.timing.cues[0].start <= _LONG_LEAD:
        return row, samples
    cut = row.timing.cues[0].start - _SHORT_LEAD
    cues = tuple(cue._replace(start=cue.start - cut, end=cue.end - cut) for cue in row.timing.cues)
    return row._replace(timing=row.timing._replace(cues=cues, following=None)), samples[round(cut * SAMPLE_RATE) :]


def transcription(frontend: AudioFrontend, settings: Settings) -> Transcription:
    """The task that `settings` ask for."""
    config = frontend.config
    settings.refuse("window", "is for classifiers, and the data has no label column. Leave it out.")
    if "WhisperForAudioClassification" in (config.architectures or ()):
        raise ModelError(f"{settings.model} is a classifier, with no decoder to train. Give data with a label column.")
    vocabulary, generation = read_tokens(frontend.folder, config, settings)
    if settings.task == "translate" and not vocabulary.multilingual:
        raise OptionError(f"{settings.model} knows only English, so it cannot translate. Use one without '.en'.")
    timestamps = settings.timestamps
    if not vocabulary.is_timestamp(vocabulary.first_timestamp):
        if timestamps:
            raise OptionError(f"--timestamps does not work with {settings.model}, whose added tokens took their ids.")
        timestamps = False
    given = settings.language or _unstated_language(config, generation, vocabulary)
    language = vocabulary.language(given) if given else None
    targets = Targets(vocabulary, config.max_target_positions, language, settings.task)
    lenders = list(settings.borrow_language.values())
    return Transcription(frontend, targets, generation, timestamps, settings.allow_empty_text, lenders)


def _unstated_language(
    config: PreTrainedConfig, generation: dict[str, Any], vocabulary: WhisperVocabulary
) -> str | None:
    """The language of rows that name none, or None to detect it."""
    if not vocabulary.multilingual:
        return "en"
    with contextlib.suppress(OptionError):  # It names one that it lacks, which is no reason not to train it.
        tuned = tuned_for(config.to_dict(), generation, vocabulary).language
        if tuned is not None and (code := vocabulary.language(tuned)) not in LANGUAGES:
            return code
    return None
