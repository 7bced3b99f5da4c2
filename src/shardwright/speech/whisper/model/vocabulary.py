"""A Whisper checkpoint's tokens: text to ids and back, and the ids that steer the decoder."""

from __future__ import annotations

import array
import codecs
import functools
import itertools
import json
import re
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shardwright.errors import ModelError, OptionError
from shardwright.speech.text.graphemes import join_clusters
from shardwright.speech.text.languages import LANGUAGES, UNSPACED, bare_name, language_code

if TYPE_CHECKING:
    from tokenizers import Tokenizer

SECONDS_PER_TIMESTAMP = 0.02
TIMESTAMPS = 1501
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")
_CONTROL = re.compile(r"<\|.+\|>")

# Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_BYTE = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_ENGLISH_ONLY_SIZE = 51_864


class WhisperVocabulary:
    """The tokens of one checkpoint.

    Ids run: text, `end`, the other special tokens, `no_timestamps`, then the timestamps from `first_timestamp`
    up to `last_timestamp`. Tokens that were added later follow: text, languages and other control tokens.

    Args:
        read: Gives the content of its tokenizer.json.
        generation: Its generation config.
        size: The number of logits that the model gives.

    Attributes:
        added_text: The ids of the text tokens that were added.
        languages: The token of each language that can be detected: Whisper's own, and those of `lang_to_id`.
    """

    def __init__(self, read: Callable[[], dict[str, Any]], generation: Mapping[str, Any], size: int) -> None:
        self._read = read
        tokenizer = read()
        special = {token["content"]: token["id"] for token in tokenizer.get("added_tokens", ())}
        try:
            self.end: int = special["<|endoftext|>"]
            self.start: int = special["<|startoftranscript|>"]
            self.previous: int = special["<|startofprev|>"]
            self.no_timestamps: int = special["<|notimestamps|>"]
            self.tasks: dict[str, int] = {task: special[f"<|{task}|>"] for task in ("transcribe", "translate")}
        except KeyError as missing:
            raise ModelError(
                f"The tokenizer has no {missing.args[0]} token, so it is not Whisper's. "
                "Save the model's processor in the same folder as the model."
            ) from None
        if self.no_timestamps >= size:
            raise ModelError(f"The tokenizer has over {self.no_timestamps} tokens, but the model only {size}.")
        self.size = size
        self.no_speech = self.no_timestamps - 1  # Its name differs between releases; its place does not.
        self.first_timestamp = self.no_timestamps + 1
        listed = self._listed_languages(generation)
        self.languages = {code: special[f"<|{code}|>"] for code in LANGUAGES if special.get(f"<|{code}|>", size) < size}
        self.languages |= listed
        added = [
            token
            for token in tokenizer["added_tokens"]
            if self.no_timestamps < token["id"] < size and not _TIMESTAMP.fullmatch(token["content"])
        ]
        # Nothing says which other control tokens are languages, so they can be asked for, but are never detected.
        controls = {bare_name(token["content"]): token["id"] for token in added if _CONTROL.fullmatch(token["content"])}
        self._language_tokens = controls | self.languages
        # A language that was trained under another's token is what that token now means.
        lent = {token for code, token in listed.items() if code not in LANGUAGES}
        self.languages = {code: at for code, at in self.languages.items() if at not in lent or code not in LANGUAGES}
        self._added = {
            token["id"]: token for token in added if not token["special"] and token["id"] not in self.languages.values()
        }
        self.added_text: list[int] = sorted(self._added)
        # Older tokenizers do not list the timestamps, and so give their ids to what is added.
        taken = [token for token in (*self._added, *listed.values()) if token > self.no_timestamps]
        if added and size == max(token["id"] for token in added) + 1:  # The model was resized to its tokenizer.
            taken += [token["id"] for token in added]
        self.last_timestamp = min([self.first_timestamp + TIMESTAMPS, *taken]) - 1
        multilingual = generation.get("is_multilingual")
        self.multilingual: bool = size != _ENGLISH_ONLY_SIZE if multilingual is None else multilingual
        self.non_speech: list[int] = list(generation.get("suppress_tokens") or ())
        spellings = tokenizer["model"]["vocab"]
        self.blank = [token for token in (spellings.get("Ġ"), self.end) if token is not None]
        # One string and its offsets: 50,000 small ones would pin 20 MB of the parser's memory.
        ordered = sorted(spellings, key=spellings.__getitem__)[: self.end]
        self._spellings = "".join(ordered)
        self._offsets = array.array("I", itertools.accumulate(map(len, ordered), initial=0))

    def _listed_languages(self, generation: Mapping[str, Any]) -> dict[str, int]:
        """The languages of `lang_to_id`, but for ids that the model lacks or uses otherwise, as in a copied config."""
        steering = {self.end, self.start, self.previous, self.no_speech, self.no_timestamps, *self.tasks.values()}
        return {
            bare_name(name): token
            for name, token in (generation.get("lang_to_id") or {}).items()
            if token in range(self.size) and token not in steering
        }

    @functools.cached_property
    def _encoder(self) -> Tokenizer:
        # Only prompts need it, and it costs more to load than all the rest.
        from tokenizers import Tokenizer

        # Without the special tokens, a prompt that spells one stays text.
        added = list(self._added.values())
        plain = {"added_tokens": added, "post_processor": None, "truncation": None, "padding": None}
        return Tokenizer.from_str(json.dumps(self._read() | plain))

    @functools.cached_property
    def _renumbered(self) -> dict[int | None, int]:
        """The model's id for each of the encoder's added tokens, which it numbers straight after its own."""
        return {self._encoder.token_to_id(token["content"]): index for index, token in self._added.items()}

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, all of them text tokens."""
        tokens = self._encoder.encode(text.encode(errors="replace").decode()).ids
        return [self._renumbered.get(token, token) for token in tokens]

    @functools.cached_property
    def encode_character(self) -> Callable[[str], list[int]]:
        """`encode`, with a memory for the few characters that a language has."""
        return functools.cache(self.encode)

    def is_timestamp(self, token: int) -> bool:
        """Whether `token` stands for a time."""
        return self.first_timestamp <= token <= self.last_timestamp

    def is_text(self, token: int) -> bool:
        """Whether `token` spells text: one of Whisper's own, or one of `added_text`."""
        return token < self.end or token in self._added

    def text_tokens(self, tokens: Iterable[int]) -> list[int]:
        """`tokens` without the special ones and the timestamps."""
        return [token for token in tokens if self.is_text(token)]

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of `tokens`."""
        return b"".join(map(self.spelling, self.text_tokens(tokens))).decode(errors="replace")

    def spelling(self, token: int) -> bytes:
        """The UTF-8 of a text token, which may be a part of a character."""
        if token in self._added:
            return self._added[token]["content"].encode()
        return self._spellings[self._offsets[token] : self._offsets[token + 1]].translate(_TO_BYTE).encode("latin-1")

    def split_words(self, tokens: Sequence[int], language: str) -> list[tuple[str, int]]:
        """Text tokens as words and punctuation marks, each with its number of tokens.

        In a language without spaces, a word is the shortest run of tokens that spells whole grapheme clusters.
        """
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        words: list[tuple[str, int]] = []
        text = ""
        count = 0
        for index, token in enumerate(tokens, 1):
            text += decoder.decode(self.spelling(token), final=index == len(tokens))
            count += 1
            if decoder.getstate()[0]:
                continue
            if words and not (language in UNSPACED or text.startswith(" ") or text.strip() in string.punctuation):
                start, before = words.pop()
                text = start + text
                count = before + count
            words.append((text, count))
            text = ""
            count = 0
        return join_clusters(words)

    def language(self, name_or_code: str) -> str:
        """The code of a language that this model has."""
        code = language_code(name_or_code, self.added_languages)
        if code != "en" and not self.multilingual:
            raise OptionError(
                f"This model knows only English, not {name_or_code!r}. Use one without '.en' in its name."
            )
        if self.multilingual and code not in self._language_tokens:
            raise OptionError(f"This model has no token for {name_or_code!r}. openai/whisper-large-v3 has.")
        return code

    @property
    def added_languages(self) -> set[str]:
        """The language codes that the model takes beyond Whisper's."""
        return self._language_tokens.keys() - LANGUAGES.keys()

    def language_of(self, token: int | None) -> str | None:
        """The code of the language that `token` names, if it names one."""
        tables = (self.languages, self._language_tokens)
        return next((code for table in tables for code, known in table.items() if known == token), None)

    def prompt(self, language: str, task: str, timestamps: bool, context: Sequence[int] = ()) -> list[int]:
        """What the decoder reads before it writes: earlier text, the start token, and what to do."""
        tokens = [self.previous, *context, self.start] if context else [self.start]
        if self.multilingual:
            tokens += [self._language_tokens[language], self.tasks[task]]
        if not timestamps:
            tokens.append(self.no_timestamps)
        return tokens
