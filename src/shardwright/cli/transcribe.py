"""`shardwright transcribe`."""

from __future__ import annotations

import itertools
import json
import sys
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardwright.cli.decoding_flags import RECORDING, SEARCH, decoding_options
from shardwright.cli.flags import FOLDER, NAME, SWITCH, TRUTH, WHOLE_OR_NONE, Flag, Given, Group, with_flags
from shardwright.cli.model_flags import MODEL, engine_memory_advice, load_engine
from shardwright.cli.terminal import console, is_first_rank, progress_bar
from shardwright.config import require_choice
from shardwright.errors import AudioError, OptionError, ShardwrightError, StorageError
from shardwright.speech.subtitles import FORMATS, CueLimits, one_line, render
from shardwright.speech.transcript import Segment, Transcript

if TYPE_CHECKING:
    from shardwright.engine.engine import WhisperEngine

_OUTPUT = Group(
    "Output",
    Flag("output_dir", FOLDER, "Write files here. Default: print the result.", short="-o", common=True),
    Flag("output_format", NAME, "txt, srt, vtt, tsv, json, several with commas, or all.", short="-f", common=True),
    Flag("max_line_width", WHOLE_OR_NONE, "Characters on a line."),
    Flag("max_line_count", WHOLE_OR_NONE, "Lines in a cue."),
    Flag("max_words_per_line", WHOLE_OR_NONE, "Words on a line."),
    Flag("highlight_words", SWITCH, "Underline each word as it is spoken."),
    Flag("verbose", TRUTH),
)


@with_flags(output=_OUTPUT, model=MODEL, recording=RECORDING, search=SEARCH)
def transcribe(
    audio: Annotated[list[str], typer.Argument(help="Audio or video files. - is standard input.", show_default=False)],
    *,
    output: Given,
    model: Given,
    recording: Given,
    search: Given,
) -> None:
    """Turn recordings into text or subtitles."""
    from shardwright.speech.audio import audio_seconds

    decoding = decoding_options(recording | search)
    writer = _Writer(audio, **output)
    if writer.limits.need_words:
        decoding["word_timestamps"] = True
    failures: list[ShardwrightError] = []

    def fail(error: ShardwrightError) -> None:
        failures.append(error)
        if is_first_rank():
            console.print(f"Error: {error}")

    # Headers are read first, so a mistyped name is reported before a model is fetched. A pipe can be read only once.
    lengths: dict[str, float] = {}
    for name in dict.fromkeys(audio):
        try:
            lengths[name] = 0.0 if name == "-" or Path(name).is_fifo() else audio_seconds(name)
        except OSError as error:
            fail(AudioError(f"Cannot read {name}: {error.strerror}."))
        except AudioError as error:
            fail(error)
    if lengths:
        with engine_memory_advice():
            _run(load_engine(model), lengths, decoding, writer, fail)
    if failures:
        if len(audio) > 1 and is_first_rank():
            console.print(f"{len(failures)} of {len(set(audio))} recordings failed.")
        raise typer.Exit(1)


def _run(
    engine: WhisperEngine,
    lengths: dict[str, float],
    decoding: dict[str, Any],
    writer: _Writer,
    fail: Callable[[ShardwrightError], None],
) -> None:
    names, reached = list(lengths), [0.0] * len(lengths)
    progress = progress_bar()
    task = progress.add_task("Transcribing", total=round(sum(lengths.values())) or None, detail="seconds")

    def advance(index: int, seconds: float) -> None:
        progress.advance(task, max(seconds - reached[index], 0))
        reached[index] = max(seconds, reached[index])

    transcripts = engine.transcribe_many(
        [sys.stdin.buffer if name == "-" else name for name in names],
        on_error=lambda _, error: fail(error),
        on_segment=lambda _, segment: writer.stream(segment),
        on_progress=advance,
        **decoding,
    )
    with progress:
        for index, (name, transcript) in enumerate(zip(names, transcripts, strict=True)):
            advance(index, lengths[name])
            if transcript is not None and is_first_rank():
                if not transcript.text:
                    console.print(f"Warning: found no speech in {name}.")
                try:
                    writer.write(name, transcript)
                except StorageError as error:
                    fail(error)
        progress.update(task, total=round(sum(reached)), completed=round(sum(reached)))


class _Writer:
    """Puts transcripts on standard output, or in a folder under names that do not clash."""

    def __init__(
        self,
        audio: list[str],
        output_dir: str | None = None,
        output_format: str | None = None,
        verbose: bool = False,
        **limits: Any,
    ) -> None:
        self.limits, self._several = CueLimits(**limits), len(set(audio)) > 1
        asked = (output_format or ("txt" if output_dir is None else "all")).replace(",", " ").split() or [""]
        for name in asked:
            require_choice("--output-format", name, (*FORMATS, "all"))
        self._formats = [name for name in FORMATS if name in asked or "all" in asked]
        if self.limits != CueLimits() and not {"srt", "vtt"} & set(self._formats):
            flag = next(iter(limits)).replace("_", "-")
            raise OptionError(f"--{flag} shapes subtitles, but the format is {asked[0]}. Add --output-format srt.")

        # One stream can hold several recordings as txt or json. Anything more goes to files, as in openai-whisper.
        printable = len(self._formats) == 1 and (not self._several or self._formats[0] in ("txt", "json"))
        self._folder = None if output_dir is None and printable else Path(output_dir or ".").expanduser()
        self._streaming = not self._several and (self._formats == ["txt"] if self._folder is None else verbose)
        self._stems = _distinct_stems(audio)
        if self._folder is not None:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self._folder).close()
            except OSError as error:
                raise StorageError(f"Cannot write in {self._folder}: {error.strerror}. Change --output-dir.") from None

    def stream(self, segment: Segment) -> None:
        """Print a segment as soon as it is known, if the output allows."""
        if self._streaming and is_first_rank():
            _print(one_line(segment.text) + "\n")

    def write(self, name: str, transcript: Transcript) -> None:
        """Put out whatever `stream` did not."""
        for format in self._formats:
            text = render(transcript, format, self.limits)
            if self._folder is not None:
                path = self._folder / f"{self._stems[name]}.{format}"
                try:
                    path.write_bytes(text.encode())
                except OSError as error:
                    raise StorageError(f"Cannot write {path}: {error.strerror}.") from None
            elif self._several and format == "json":
                _print(json.dumps({"file": name} | json.loads(text), ensure_ascii=False) + "\n")
            elif not self._streaming:
                _print(f"==> {one_line(name)} <==\n{text}" if self._several else text)
        if self._folder is not None:
            console.print(f"Wrote {self._folder / self._stems[name]}.{', .'.join(self._formats)}")


def _print(text: str) -> None:
    if sys.stdout.isatty() and console.is_terminal:
        console.print(text, end="")  # Above the progress bar, which would otherwise overwrite it.
    else:
        typer.echo(text.encode(errors="replace"), nl=False)


def _distinct_stems(audio: list[str]) -> dict[str, str]:
    """Each input's stem; where stems clash, its whole name; and where those clash too, a number after it."""

    def folded(name: str) -> str:  # Names that some file systems take for one.
        return unicodedata.normalize("NFC", name).casefold()

    paths = {name: Path("stdin" if name == "-" else name) for name in audio}
    uses = Counter(folded(path.stem) for path in paths.values())
    wanted = {name: path.stem if uses[folded(path.stem)] == 1 else path.name for name, path in paths.items()}
    stems, taken, numbers = {}, set(map(folded, wanted.values())), Counter[str]()
    for name, stem in wanted.items():
        numbers[folded(stem)] += 1
        if (first := numbers[folded(stem)]) > 1:
            stem = next(free for n in itertools.count(first) if folded(free := f"{stem}-{n}") not in taken)
            taken.add(folded(stem))
        stems[name] = stem
    return stems
