"""All that the engine asks of a family of speech models.

The engine owns requests, audio, voice detection, fairness and transcripts. A family owns its network and its search.
They meet in jobs: the family says which jobs a window needs, and the engine decides when each gets a slot.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
import torch

from shardwright.common.processes import Group
from shardwright.errors import OptionError
from shardwright.speech.notice import Notice
from shardwright.speech.options import TranscribeOptions
from shardwright.speech.transcript.segment import Segment, Word
from shardwright.speech.vad.windows import Window

T = TypeVar("T")

DEFAULT_BATCH = {"cpu": 8, "cuda": 16}
"""The windows that are decoded together, by the type of device."""

_LEAST_PROBABILITY = 1e-30

Job: TypeAlias = Hashable
"""Work that takes one slot of the batch. Only its family looks inside."""

Steps: TypeAlias = Generator[Sequence[Job], list[Any], T]
"""A coroutine that yields jobs, and is sent their outcomes. It goes on while the last to end still has its slot."""

Probabilities: TypeAlias = dict[str, float]
"""The probability of each language, by its code."""


def likeliest(probabilities: Probabilities) -> str:
    """The code of the most probable language."""
    return max(probabilities, key=probabilities.__getitem__)


class TokenScore(NamedTuple):
    """The UTF-8 that a token adds to the text, which may be a part of a character, and its log-probability."""

    spelling: bytes
    logprob: float


@dataclass(frozen=True, kw_only=True)
class ScoredWord(Word):
    """A live word under a context that `scores_tokens`."""

    scores: tuple[TokenScore, ...]


@dataclass(frozen=True, kw_only=True)
class ScoredSegment(Segment):
    """A segment under a context that `scores_tokens`."""

    scores: tuple[TokenScore, ...]


@dataclass(eq=False)
class DecodeContext:
    """One call's options, as they apply to one model. A family may add what it derives from them.

    Attributes:
        window_size: The most samples in a window.
        multilingual: Each phrase has its language detected.
        detects_language: The model can say which language it hears. If not, one that was not given may stay None.
        languages: The codes that detection chooses among. Empty for all.
        scores_tokens: Segments and live words come with the log-probability of each text token.
    """

    options: TranscribeOptions
    window_size: int
    multilingual: bool = False
    detects_language: bool = False
    languages: Sequence[str] = ()
    scores_tokens: bool = False

    @property
    def chunked(self) -> bool:
        """Whether windows are decoded side by side, each without the text before it."""
        return self.options.mode in (None, "chunked")

    def prompt_tail(self, prompt: str) -> str:
        """As much of the end of `prompt` as the model has room for."""
        return prompt

    def narrowed(self, probabilities: Probabilities) -> Probabilities:
        """The `probabilities`, given that one of `languages` is spoken."""
        if not self.languages:
            return probabilities
        kept = {code: max(probabilities.get(code, 0), _LEAST_PROBABILITY) for code in self.languages}
        total = sum(kept.values())
        return {code: probability / total for code, probability in kept.items()}


@dataclass(frozen=True, kw_only=True)
class Prior:
    """What is known before a window is decoded.

    Attributes:
        language: That of the speech before it. None asks for detection, if the model can detect one.
        fixed: The language was given, so it is not to be doubted.
        sample: Surer speech than the window's, to detect the language on.
        on_language: To be called with a detected language that may speak for the recording, and the probabilities.
        segments: The last of the text that leads up to it, each with its language.
        opens_lane: The speech just before it has not been decoded yet, so `language` is that of an earlier part.
        opens: No text comes before it, and its own is to start with the user's prefix.
        final: It ends at a pause, and no later window will hear its end again.
        again: It is a part of a window whose text left some speech out.
        alone: It is to be decoded with no text before it, and with none of the user's prompts.
    """

    language: str | None
    fixed: bool = True
    sample: np.ndarray | None = None
    on_language: Callable[[str, Probabilities], None] = lambda language, probabilities: None
    segments: Sequence[Segment] = ()
    opens_lane: bool = False
    opens: bool = False
    final: bool = False
    again: bool = False
    alone: bool = False


class Decoded(NamedTuple):
    """What a window came to.

    Attributes:
        language: None if none was given, and the model cannot detect one.
        seek: The sample to go on from, which may lie within the window.
        words: Those of each segment, if the segments lack them and the model has timed them all the same.
    """

    segments: list[Segment]
    language: str | None
    seek: int
    notices: Sequence[Notice] = ()
    words: Sequence[Sequence[Word]] = ()


class Listener(Protocol):
    """Decides which words of live audio are final.

    Attributes:
        language: The one that was given or last detected.
    """

    language: str | None

    @property
    def pending(self) -> str:
        """The words that are not final yet."""

    def hear(self, samples: np.ndarray, last: bool) -> Steps[list[Word]]:
        """The words that `samples` make final. With `last` that is all of them, and any later audio is new speech."""


class SpeechModel(Protocol):
    """A loaded model. The scheduler's thread calls `admit`, `step`, `release`, `reset` and `reserve`.

    Attributes:
        ranks: The processes that split it.
        batch_size: How many jobs it runs at once, unless the user says otherwise.
        admits_together: It gains from starting many jobs at once. If not, running jobs get a step between two starts.
    """

    device: torch.device = torch.device("cpu")
    ranks: Group = Group()
    batch_size: int = 8
    admits_together: bool = True

    @property
    def added_languages(self) -> frozenset[str]:
        """The codes that it takes beyond those of `LANGUAGES`."""
        return frozenset()

    def context(self, options: Mapping[str, Any]) -> DecodeContext:
        """Check the keywords of `transcribe`, and refuse those that the model cannot honour."""

    def language(self, given: str | None) -> str | None:
        """The code of the `given` language, or of the model's own. None asks for detection."""

    def transcribe(self, context: Any, window: Window, prior: Prior) -> Steps[Decoded]:
        """Turn a window, or its first part, into segments."""

    def admit(self, jobs: Sequence[Any]) -> None:
        """Give each job a slot. One that was released or forgotten before its end may come again, and starts anew."""

    def step(self) -> Iterable[tuple[Job, Any]]:
        """Advance every job that has a slot. Gives those that have ended, each with its outcome."""

    def release(self, job: Any) -> None:
        """Free a job's slot, whether it has ended or not."""

    def reset(self) -> None:
        """Forget all jobs and caches, after a step has failed."""
        return None

    def spare(self) -> SpeechModel:
        """The same weights with slots of their own, where urgent jobs take steps while long ones wait.

        A model that gives itself gets a few jobs more than its batch, and only the starts of long ones wait.
        """
        return self

    def needs_reserve(self, context: Any, jobs: int) -> bool:
        """Whether `reserve` has anything to do. Any thread may ask."""
        return False

    def reserve(self, context: Any, jobs: int) -> None:
        """Do now the set-up that so many jobs under `context` would else do in their midst."""
        return None

    def detect_language(self, context: Any, samples: np.ndarray) -> Steps[Probabilities]:
        """Find the language of up to a window of `samples`."""
        raise OptionError("This model cannot detect a language. Name one with language.")

    def listener(self, context: Any, language: str | None) -> Listener:
        """Begin to follow live audio."""
        raise OptionError("This model cannot transcribe live audio.")
