"""All that a `Recognizer` asks of a network."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch

from shardwright.speech.options import RuntimeOptions, TranscribeOptions


class Untuned(Exception):
    """A tuned path does not cover this model, for the reason in the message, so the general path is to load it."""


class Token(NamedTuple):
    """One token of a window's text.

    Attributes:
        text: What it adds to the text, with a leading space where it begins a word. Part of a character adds "".
        start: When it starts, in seconds from the window's start, if the network is timed.
        end: When it ends.
        cut_short: It is the last only because the network ran out of room.
    """

    id: int
    text: str
    start: float | None = None
    end: float | None = None
    logprob: float = 0.0
    cut_short: bool = False


@dataclass(frozen=True, eq=False)
class Utterance:
    """One window: float32 `samples` at 16 kHz, from a quarter of a second up to the network's `window_seconds`."""

    samples: np.ndarray
    language: str | None
    options: TranscribeOptions


class Network(Protocol):
    """A loaded model that gives all of a window's tokens in one call.

    Attributes:
        name: What the user called it.
        options: The options in force, with none left open.
        window_seconds: The longest window that it is to be given.
        languages: The codes of its languages, or None if they are not known.
        timed: Its tokens have times.
        honours: The fields of `TranscribeOptions` that it obeys, of those that depend on the model.
        needs_language: It must be told which of its languages is spoken.
        batches: It gains from having several utterances in one call.
    """

    name: str
    device: torch.device
    options: RuntimeOptions
    window_seconds: float
    languages: frozenset[str] | None
    timed: bool
    honours: frozenset[str]
    needs_language: bool = False
    batches: bool = True

    def check(self, options: TranscribeOptions) -> None:
        """Raise `OptionError` for a bad value of an option that it honours."""

    def recognize(self, utterances: Sequence[Utterance]) -> list[list[Token]]:
        """The tokens of each utterance. They do not depend on the others, beyond rounding."""
