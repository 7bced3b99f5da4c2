"""faster-whisper's view of a model's `hf_tokenizer`. The engine itself does not use it."""

from __future__ import annotations

import functools
import itertools
import string
from collections.abc import Iterable, Sequence
from typing import cast

import tokenizers

from shardwright.common.validation import require_choice
from shardwright.speech.text.languages import LANGUAGES, UNSPACED
from shardwright.speech.whisper.model.vocabulary import SECONDS_PER_TIMESTAMP

_TASKS = ("transcribe", "translate")
_LANGUAGE_CODES = tuple(LANGUAGES)

# What Whisper writes around speakers' names and noises. A sign is banned if it is one token, and a note by its first.
_SIGNS = (
    *'"#()*+/:;<=>@[\\]^_`{|}~「」『』',
    *(sign * count for sign in "<>-()♪" for count in (2, 3)),
    *(sign * 2 for sign in "[]{}"),
    *("-(", "-[", "('", '("'),
)
_NOTES = "♩♪♫♬♭♮♯"
_INCOMPLETE = "\ufffd"

Words = tuple[list[str], list[list[int]]]


class Tokenizer:
    """The ids that steer the decoder, for one task and language, and the way between text and ids."""

    def __init__(
        self, tokenizer: tokenizers.Tokenizer, multilingual: bool, task: str | None = None, language: str | None = None
    ) -> None:
        def control(name: str | None) -> int:
            return cast(int, tokenizer.token_to_id(f"<|{name}|>"))

        if multilingual:
            require_choice("task", task, _TASKS)
            require_choice("language", language, _LANGUAGE_CODES)
        self.tokenizer = tokenizer
        self.task = control(task) if multilingual else None
        self.language = control(language) if multilingual else None
        self.language_code = language if multilingual else "en"
        self.transcribe = control("transcribe")
        self.translate = control("translate")
        self.sot = control("startoftranscript")
        self.sot_lm = control("startoflm")
        self.sot_prev = control("startofprev")
        self.eot = control("endoftext")
        self.no_timestamps = control("notimestamps")
        self.no_speech = self.no_timestamps - 1
        self.timestamp_begin = self.no_timestamps + 1

    @property
    def sot_sequence(self) -> list[int]:
        """The start token, and those of the language and the task if the model has them."""
        return [token for token in (self.sot, self.language, self.task) if token is not None]

    @functools.cached_property
    def non_speech_tokens(self) -> tuple[int, ...]:
        """The ids that -1 stands for in faster-whisper's `suppress_tokens`."""
        signs = [self.encode(space + sign) for sign in _SIGNS for space in ("", " ")]
        notes = [self.encode(space + note) for note in _NOTES for space in ("", " ")]
        banned = [*(tokens for tokens in signs if len(tokens) == 1), *notes, self.encode(" -"), self.encode(" '")]
        return tuple(sorted({tokens[0] for tokens in banned}))

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with nothing put around them."""
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of `tokens`, without the special ones and the timestamps."""
        return self.tokenizer.decode([token for token in tokens if token < self.eot])

    def decode_with_timestamps(self, tokens: Iterable[int]) -> str:
        """As `decode`, with each timestamp written like `<|1.08|>`."""
        text = ""
        for are_times, run in itertools.groupby(tokens, lambda token: token >= self.timestamp_begin):
            if are_times:
                text += "".join(f"<|{(token - self.timestamp_begin) * SECONDS_PER_TIMESTAMP:.2f}|>" for token in run)
            else:
                text += self.tokenizer.decode(list(run))
        return text

    def split_to_word_tokens(self, tokens: Sequence[int]) -> Words:
        """The words of `tokens`, and the tokens of each."""
        if self.language_code in UNSPACED:
            return self.split_tokens_on_unicode(tokens)
        return self.split_tokens_on_spaces(tokens)

    def split_tokens_on_unicode(self, tokens: Sequence[int]) -> Words:
        """The shortest runs of `tokens` that spell whole characters, and the tokens of each."""
        rest = self.decode_with_timestamps(tokens)
        words = []
        runs = []
        start = 0
        for end in range(1, len(tokens) + 1):
            text = self.decode_with_timestamps(tokens[start:end])
            if _INCOMPLETE not in text or rest.startswith(text):
                words.append(text)
                runs.append(list(tokens[start:end]))
                rest = rest[len(text) :]
                start = end
        return words, runs

    def split_tokens_on_spaces(self, tokens: Sequence[int]) -> Words:
        """The words, marks and special tokens of `tokens`, and the tokens of each."""
        words: list[str] = []
        runs: list[list[int]] = []
        for text, run in zip(*self.split_tokens_on_unicode(tokens), strict=True):
            if not words or run[0] >= self.eot or text.startswith(" ") or text.strip() in string.punctuation:
                words.append("")
                runs.append([])
            words[-1] += text
            runs[-1] += run
        return words, runs
