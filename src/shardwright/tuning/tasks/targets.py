"""The tokens that Whisper reads and writes for a clip, in each of the forms that it was first trained on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardwright.speech.text.languages import UNSPACED
from shardwright.speech.whisper.model.vocabulary import SECONDS_PER_TIMESTAMP, WhisperVocabulary
from shardwright.tuning.data.clips import Clip
from shardwright.tuning.data.subtitles import Cue
from shardwright.tuning.data.windows import in_turn


class Target(NamedTuple):
    """What the decoder is to write after its start token, and the earlier text that it reads before that."""

    written: list[int]
    context: Sequence[int] = ()


@dataclass(frozen=True)
class Targets:
    """Makes the targets of one model.

    Attributes:
        longest: The decoder's positions.
        language: The language of rows that have none.
        task: The task of rows that have none.
    """

    vocabulary: WhisperVocabulary
    longest: int
    language: str | None
    task: str

    def spoken(self, clip: Clip) -> str:
        """The code of a row's language. One that is yet to be detected counts as English."""
        return self.vocabulary.language(clip.language or self.language or "en")

    def task_of(self, clip: Clip) -> str:
        """Whether a row is transcribed or translated."""
        return clip.task or self.task

    def written(self, clip: Clip) -> str:
        """The code of the language of a row's text."""
        return "en" if self.task_of(clip) == "translate" else self.spoken(clip)

    def prompt(self, clip: Clip, timestamps: bool) -> list[int]:
        """The start token, and what to do."""
        return self.vocabulary.prompt(self.spoken(clip), self.task_of(clip), timestamps)

    def reference(self, clip: Clip) -> str:
        """A row's text, in the language that it is written in."""
        return clip.reference(self.written(clip))

    def plain(self, clip: Clip) -> Target:
        """The target without timestamps."""
        text = self._encode(clip, self.reference(clip))
        return Target([*self.prompt(clip, timestamps=False)[1:], *text, self.vocabulary.end])

    def timed(
        self, clip: Clip, cues: Sequence[Cue], seconds: float, speed: float = 1.0, following: float | None = None
    ) -> Target:
        """The target with `cues` between timestamps, for a clip of `seconds` that is played at `speed`.

        A lone timestamp ends the text where the window's end cuts the `following` cue. The search starts again there.
        """
        tokens = self._stamped(clip, cues, seconds, speed)
        if following is not None:
            tokens.append(max(self._timestamp(following / speed), tokens[-1]))
        return Target([*self.prompt(clip, timestamps=True)[1:], *tokens, self.vocabulary.end])

    def after(self, target: Target, clip: Clip, before: Sequence[Cue], timestamps: bool) -> Target:
        """Give `target` as much context from the cues `before` it as the search would keep, and as fits."""
        if timestamps:
            tokens = self._stamped(clip, before, max(cue.end for cue in before), 1.0)
        else:
            tokens = self._encode(clip, self._space(clip).join(cue.text for cue in before))
        room = min(self.longest // 2, self.longest - len(target.written)) - 1
        return Target(target.written, tokens[-room:]) if room > 0 else target

    def no_speech(self) -> Target:
        """The target of a window in which nobody speaks."""
        return Target([self.vocabulary.no_speech, self.vocabulary.end])

    def _stamped(self, clip: Clip, cues: Sequence[Cue], seconds: float, speed: float) -> list[int]:
        tokens: list[int] = []
        for cue in in_turn(cues):
            start = max(self._timestamp(cue.start / speed), tokens[-1] if tokens else 0)
            end = max(self._timestamp(min(cue.end, seconds) / speed), start + 1)  # No segment may last no time.
            last = self.vocabulary.last_timestamp
            tokens += [min(start, last), *self._encode(clip, cue.text), min(end, last)]
        return tokens

    def _timestamp(self, seconds: float) -> int:
        return self.vocabulary.first_timestamp + round(seconds / SECONDS_PER_TIMESTAMP)

    def _space(self, clip: Clip) -> str:
        return "" if self.written(clip) in UNSPACED else " "

    def _encode(self, clip: Clip, text: str) -> list[int]:
        # Whisper writes a space before a first word, but the search never lets a text start with a space alone.
        tokens = self.vocabulary.encode(self._space(clip) + text) if text else []
        return tokens[1:] if tokens and tokens[0] in self.vocabulary.blank else tokens
