"""A `Network` as the engine's `SpeechModel`."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from shardwright.common.validation import from_keywords
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.coverage import notice_on
from shardwright.speech.model import DEFAULT_BATCH, DecodeContext, Decoded, Listener, Prior, SpeechModel, Steps
from shardwright.speech.options import TranscribeOptions
from shardwright.speech.recognizer.evidence import is_guesswork
from shardwright.speech.recognizer.hearing import hear
from shardwright.speech.recognizer.languages import choose_language
from shardwright.speech.recognizer.listeners import PhraseListener, WordListener
from shardwright.speech.recognizer.protocol import Network, Token, Utterance
from shardwright.speech.recognizer.refusals import check_transcribe_options
from shardwright.speech.recognizer.words import passages, segment_of, sentences
from shardwright.speech.text.languages import LANGUAGES
from shardwright.speech.vad.windows import Window

_MOST_IN_A_CPU_STEP = 60 * SAMPLE_RATE  # A step cannot be called back, and live and short work waits for its end.


class Recognizer(SpeechModel):
    """Its jobs are utterances, and each ends in the step that takes it."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.device = network.device
        self.batch_size = DEFAULT_BATCH[network.device.type]
        self.admits_together = network.batches
        self._admitted: list[Utterance] = []

    @property
    def added_languages(self) -> frozenset[str]:
        return (self.network.languages or frozenset()).difference(LANGUAGES)

    def context(self, options: Mapping[str, Any]) -> DecodeContext:
        checked = from_keywords(TranscribeOptions, options)
        check_transcribe_options(checked, self.network)
        window_size = round(self.network.window_seconds * SAMPLE_RATE)
        return DecodeContext(dataclasses.replace(checked, mode="chunked"), window_size)

    def language(self, given: str | None) -> str | None:
        return choose_language(self.network, given)

    def transcribe(self, context: DecodeContext, window: Window, prior: Prior) -> Steps[Decoded]:
        words, notices = yield from hear(window, prior.language, context.options)
        if is_guesswork([each.word for each in words]):
            message = "The model was unsure of this text. The speech may be unclear, or in a language that it lacks."
            notices = [*notices, notice_on(window, "doubted", message)]
        runs = sentences(words) if self.network.timed else passages(words)
        segments = [segment_of(run, context.scores_tokens) for run in runs]
        if context.options.word_timestamps:
            return Decoded(segments, prior.language, window.end, notices)
        timed = [segment.words or () for segment in segments] if self.network.timed else []
        bare = [dataclasses.replace(segment, words=None) for segment in segments]
        return Decoded(bare, prior.language, window.end, notices, timed)

    def listener(self, context: DecodeContext, language: str | None) -> Listener:
        return (WordListener if self.network.timed else PhraseListener)(context, language)

    def admit(self, jobs: Sequence[Utterance]) -> None:
        self._admitted += jobs

    def step(self) -> list[tuple[Utterance, list[Token]]]:
        batch = self._admitted[:]
        if self.device.type == "cpu":
            totals = itertools.accumulate(len(utterance.samples) for utterance in batch)
            batch = batch[: max(sum(total <= _MOST_IN_A_CPU_STEP for total in totals), 1)]
        return list(zip(batch, self.network.recognize(batch), strict=True))

    def release(self, job: Utterance) -> None:
        self._admitted.remove(job)

    def reset(self) -> None:
        self._admitted.clear()

    def spare(self) -> Recognizer:
        return Recognizer(self.network)
