"""`shardwright transcribe --live`."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import sys
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING

from shardwright.cli.flags import Given
from shardwright.cli.model_flags import live_model_name, load_engine
from shardwright.cli.recordings import STDIN
from shardwright.cli.terminal import emit, require_stdout
from shardwright.common.options import flag
from shardwright.errors import AudioError, OptionError
from shardwright.speech.options import StreamKeywords
from shardwright.speech.text.sentences import ABBREVIATION, SENTENCE_END
from shardwright.speech.transcript.segment import Word
from shardwright.speech.transcript.writers import json_line, live_fields

if TYPE_CHECKING:
    import numpy as np

_BLOCK_SECONDS = 0.1
_BACKLOG_SECONDS = 600  # Read on while the model loads or lags: a recorder whose pipe is full drops sound.
_READING = ("sample_rate", "track", "allow_damage")


def transcribe_live(audio: Sequence[str], output: Given, decoding: Given, model: Given) -> None:
    """Print the words of one growing source as they become final. `output` has the flags that shape files too."""
    from shardwright.speech.audio import stream_audio

    _check(audio, output, decoding)
    timed = decoding.pop("word_timestamps", False)  # Live words always have the best times that the model has.
    reading = {name: value for name, value in decoding.items() if name in _READING and value is not None}
    source = sys.stdin.buffer if audio[0] == STDIN else audio[0]
    blocks = stream_audio(source, block_seconds=_BLOCK_SECONDS, raw="sample_rate" in reading, **reading)
    printer = _Printer(as_json=output.get("output_format") == "json")
    with contextlib.closing(_Arrivals(blocks)) as arrivals:
        engine = load_engine(model | {"model": live_model_name(model)})
        if timed:
            engine.model.context({"word_timestamps": True})  # It refuses a model that has no times for its words.
        with engine.stream(**{name: value for name, value in decoding.items() if name not in _READING}) as stream:
            with arrivals.ended_by_ctrl_c():
                while (samples := arrivals.take()) is not None:
                    printer.print(stream.feed(samples).words)
            printer.print(stream.finish().words)
            printer.end_line()
    if arrivals.cause is not None:
        raise arrivals.cause


def _check(audio: Sequence[str], output: Given, decoding: Given) -> None:
    if len(audio) > 1:
        raise OptionError(f"--live follows one source, not {len(audio)}.")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise OptionError("--live runs in one process. Start it without torchrun.")
    if audio[0] == STDIN and (sys.stdin is None or sys.stdin.isatty()):
        raise AudioError(
            "--live reads standard input, and nothing is piped into it. docs/speech/live.md shows a microphone."
        )
    if output.get("output_format", "txt") not in ("txt", "json"):
        raise OptionError(f"--live prints txt or json, not {output['output_format']}.")
    known = {"language", "output_format", "word_timestamps", *_READING, *StreamKeywords.__annotations__}
    if unknown := [name for name in output | decoding if name not in known]:
        raise OptionError(f"{flag(unknown[0])} does not apply to --live. Leave it out.")
    require_stdout()


class _Arrivals:
    """The blocks of a source, read in a thread from now on.

    Attributes:
        cause: What ended them early. The words up to there still count, so it is the caller's to raise.
    """

    def __init__(self, blocks: Generator[np.ndarray, None, None]) -> None:
        from shardwright.speech.audio.read_ahead import ReadAhead

        self.cause: AudioError | KeyboardInterrupt | None = None
        self._signals: queue.SimpleQueue[None] = queue.SimpleQueue()  # Unlike an Event, it is safe in a handler.
        self._reader = ReadAhead(blocks, round(_BACKLOG_SECONDS / _BLOCK_SECONDS), lambda: self._signals.put(None))

    @contextlib.contextmanager
    def ended_by_ctrl_c(self) -> Iterator[None]:
        """Let the first Ctrl-C end the audio, and not break into a pass of the model."""

        def stop(*_: object) -> None:
            self.cause = KeyboardInterrupt()
            self._signals.put(None)
            signal.signal(signal.SIGINT, before)

        before = signal.signal(signal.SIGINT, stop)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)

    def take(self) -> np.ndarray | None:
        """Wait for audio, and return all that has come, up to half a minute. Return None at the end."""
        import numpy as np

        blocks: list[np.ndarray] = []
        while not (self.cause or self._reader.exhausted) and len(blocks) < 30 / _BLOCK_SECONDS:
            if blocks and self._signals.empty():
                break
            self._signals.get()
            try:
                if (block := self._reader.take()) is not None:
                    blocks.append(block)
            except AudioError as error:
                self.cause = error
        return np.concatenate(blocks) if blocks else None

    def close(self) -> None:
        self._reader.close()


class _Printer:
    """Prints text with a sentence on each line, or JSON with a word on each."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._in_line = False

    def print(self, words: Sequence[Word]) -> None:
        for word in words:
            if self._as_json:
                emit(json_line(live_fields(word)))
                continue
            emit(word.word if self._in_line else word.word.lstrip())
            self._in_line = True
            if SENTENCE_END.search(word.word) and not ABBREVIATION.fullmatch(word.word.strip()):
                self.end_line()

    def end_line(self) -> None:
        if self._in_line:
            emit("\n")
        self._in_line = False
