"""What is learned from a row: its transcript or its label. Each objective makes targets and judges predictions."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from shardwright.engine.vocabulary import Vocabulary
from shardwright.errors import DataError
from shardwright.jobs.evaluate import class_of
from shardwright.speech.error_rates import Errors, count_errors, pooled
from shardwright.speech.languages import LANGUAGES, UNSPACED
from shardwright.speech.manifest import Clip

if TYPE_CHECKING:
    from shardwright.training.model import ParallelModel

logger = logging.getLogger(__name__)

_IGNORED = -100


@dataclass
class Transcription:
    """Writing each row's text.

    Attributes:
        longest: The decoder's positions.
        language: For rows that have none. None until it is detected.
    """

    model_class: ClassVar[str] = "WhisperForConditionalGeneration"
    head: ClassVar[Sequence[str]] = ()
    learning_rate: ClassVar[float] = 1e-5

    vocabulary: Vocabulary
    longest: int
    task: str
    language: str | None
    allow_empty: bool

    def check(self, clip: Clip) -> None:
        """Raise what is wrong with a row's target."""
        if clip.text is None or not (clip.text or self.allow_empty):
            raise DataError("it has no transcript. If the clip has no speech, add --allow-empty-text.")
        if (count := self.count(clip)) > self.longest:
            raise DataError(f"its transcript takes {count} tokens, and the model's limit is {self.longest}. Split it.")

    def count(self, clip: Clip) -> int:
        """The terms that a row adds to the loss."""
        return len(self._tokens(clip))

    def labels(self, clips: Sequence[Clip]) -> Tensor:
        """[rows, tokens]. Padding is told by length: the pad token is also the end token, which must be learned."""
        rows = [self._tokens(clip) for clip in clips]
        labels = torch.full((len(rows), max(map(len, rows), default=1)), _IGNORED)
        for padded, row in zip(labels, rows, strict=True):
            padded[: len(row)] = torch.tensor(row)
        return labels

    def _tokens(self, clip: Clip) -> list[int]:
        # The model puts the start token before the labels itself, and writes a space before a first word.
        prompt = self.vocabulary.prompt(self._spoken(clip), self.task, timestamps=False)[1:]
        space = " " if clip.text and self._written(clip) not in UNSPACED else ""
        text = self.vocabulary.encode(space + (clip.text or ""))
        if text and text[0] in self.vocabulary.blank:  # Search never lets a text start with a space alone.
            del text[0]
        return [*prompt, *text, self.vocabulary.end]

    def _spoken(self, clip: Clip) -> str:
        return self.vocabulary.language(clip.language or self.language or "en")

    def _written(self, clip: Clip) -> str:
        return "en" if self.task == "translate" else self._spoken(clip)

    def detect_language(self, parallel: ParallelModel, features: Tensor) -> str:
        """The likeliest language of these clips taken together. Collective."""
        start = torch.full((len(features), 1), self.vocabulary.start, device=features.device)
        logits = parallel(input_features=features, decoder_input_ids=start).logits[:, 0]
        codes, tokens = zip(*self.vocabulary.languages.items(), strict=True)
        chances = logits[:, list(tokens)].float().softmax(-1)
        code = codes[int(chances.sum(0).argmax())]
        heard = sorted({LANGUAGES[codes[index]].title() for index in chances.argmax(-1).tolist()})
        logger.log(
            logging.WARNING if len(heard) > 1 else logging.INFO,
            "Training as %s: no language was given, and a sample of the clips sounds like %s. "
            "Give --language or a language column to choose.",
            LANGUAGES[code].title(),
            ", ".join(heard),
        )
        return code

    def judge(self, parallel: ParallelModel, features: Tensor, clips: Sequence[Clip]) -> list[Any]:
        """The errors of greedy search on each clip. Collective."""
        steering = {"language": [f"<|{self._spoken(clip)}|>" for clip in clips], "task": self.task}
        # Half of the positions is Whisper's own bound on a loop, but some scripts need more for their text.
        room = self.longest - len(self.vocabulary.prompt(self._spoken(clips[0]), self.task, timestamps=False))
        limits = [min(max(self.longest // 2, self.count(clip) * 5 // 4), room) for clip in clips]
        tokens = parallel.generate(
            input_features=features,
            max_new_tokens=max(limits),
            return_timestamps=False,
            force_unique_generate_call=True,
            **(steering if self.vocabulary.multilingual else {}),
        )
        rows = map(self.vocabulary.text_tokens, tokens.tolist())
        texts = (self.vocabulary.decode(row[:limit]) for row, limit in zip(rows, limits, strict=True))
        return [count_errors(c.text or "", text, self._written(c)) for c, text in zip(clips, texts, strict=True)]

    def summary(self, verdicts: Sequence[Errors]) -> dict[str, float]:
        """The corpus's scores."""
        total = pooled(verdicts)
        return {"wer": total.wer, "cer": total.cer}


@dataclass
class Classification:
    """Choosing each row's label among `classes`."""

    model_class: ClassVar[str] = "WhisperForAudioClassification"
    head: ClassVar[Sequence[str]] = ("projector", "classifier")
    learning_rate: ClassVar[float] = 1e-4

    classes: dict[str, int]

    def check(self, clip: Clip) -> None:
        """Raise what is wrong with a row's target."""
        class_of(clip, self.classes)

    def count(self, clip: Clip) -> int:
        """The terms that a row adds to the loss."""
        return 1

    def labels(self, clips: Sequence[Clip]) -> Tensor:
        """[rows]."""
        return torch.tensor([class_of(clip, self.classes) for clip in clips], dtype=torch.long)

    def judge(self, parallel: ParallelModel, features: Tensor, clips: Sequence[Clip]) -> list[Any]:
        """Whether each clip gets its label. Collective."""
        return (parallel(input_features=features).logits.argmax(-1).cpu() == self.labels(clips)).tolist()

    def summary(self, verdicts: Sequence[bool]) -> dict[str, float]:
        """The corpus's score."""
        return {"accuracy": sum(verdicts) / len(verdicts)}


Objective = Transcription | Classification
