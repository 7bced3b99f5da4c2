"""The timed parts of a transcript. Times are in seconds from the start of the recording."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Word:
    """One word and when it is spoken.

    Attributes:
        word: Its text, with the space before it and the punctuation around it.
        start: When it starts.
        end: When it ends.
        probability: The mean probability of its tokens.
        speaker: Who says it, if speakers were asked for.
    """

    word: str
    start: float
    end: float
    probability: float
    speaker: str | None = None


@dataclass(frozen=True, kw_only=True)
class Segment:
    """A phrase or a few sentences.

    `seek` and the four measures are Whisper's, for the whole window that it was decoded in. Other models give None.

    Attributes:
        id: Its place in the transcript, from 0.
        seek: Where its window starts, in frames of 10 ms.
        start: When it starts.
        end: When it ends.
        text: Its text, with the space before it, so that segments join into the transcript.
        tokens: Its token ids, timestamps included.
        temperature: The temperature of the attempt that was kept.
        avg_logprob: The mean log-probability of the tokens.
        compression_ratio: How many times zlib shrinks the text. Repetition makes it high.
        no_speech_prob: The model's probability that there is no speech.
        words: Its words, if word timestamps were asked for.
        language: The code of its own language, where that is known.
        channel: The channel that it was heard on, from 0, if the channels were split.
        speaker: Who says it, such as "Speaker 1", if speakers were asked for.
    """

    id: int = 0
    seek: int | None = None
    start: float
    end: float
    text: str
    tokens: tuple[int, ...] = ()
    temperature: float | None = None
    avg_logprob: float | None = None
    compression_ratio: float | None = None
    no_speech_prob: float | None = None
    words: tuple[Word, ...] | None = None
    language: str | None = None
    channel: int | None = None
    speaker: str | None = None


@dataclass(frozen=True, kw_only=True)
class Turn:
    """A stretch in which one person speaks. Those of different speakers may overlap.

    Attributes:
        start: When it starts.
        end: When it ends.
        speaker: Who speaks.
        channel: The channel that it was heard on, from 0, if the channels were split.
    """

    start: float
    end: float
    speaker: str
    channel: int | None = None
