"""What `transcribe` was given, as a list of recordings, each with a name for its outputs that no other has."""

from __future__ import annotations

import itertools
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardwright.cli.terminal import say
from shardwright.common.files import file_identity
from shardwright.errors import AudioError
from shardwright.speech.audio.suffixes import MEDIA_SUFFIXES
from shardwright.speech.transcript.writers import FORMATS

STDIN = "-"

OnError = Callable[[AudioError], None]


@dataclass(frozen=True)
class InputFile:
    """One input.

    Attributes:
        name: Its path, which starts as the user wrote it, or `STDIN`.
        stem: Its outputs' path within the output folder, less the suffix.
    """

    name: str
    stem: str

    @property
    def shown(self) -> str:
        """Its name, for a message of one line."""
        return self.name.replace("\n", "\\n")


def is_folder(argument: str) -> bool:
    """Whether an argument of the command names a folder."""
    return argument != STDIN and os.path.isdir(argument)


def find_recordings(arguments: Sequence[str], on_error: OnError) -> list[InputFile]:
    """The files among `arguments`, and the recordings below the folders, in order.

    The stems depend on nothing but the recordings' names, so a second run finds the first one's outputs.
    """
    arguments = list(dict.fromkeys(arguments))
    places: dict[str, Path] = {}
    for argument in arguments:
        if is_folder(argument):
            # Beside other inputs a folder keeps its own name, since two trees may hold the same paths.
            top = Path(os.path.basename(os.path.abspath(argument)) if len(arguments) > 1 else "")
            for name in _recordings_in(argument, on_error):
                places.setdefault(name, top / os.path.relpath(name, argument))
        else:
            places.setdefault(argument, Path("stdin" if argument == STDIN else Path(argument).name))
    return input_files(places)


def input_files(places: dict[str, Path]) -> list[InputFile]:
    """The inputs, given each one's name and its place within the output folder."""
    return list(itertools.starmap(InputFile, _distinct_stems(places).items()))


def _recordings_in(folder: str, on_error: OnError) -> list[str]:
    found = []
    others = 0
    for name in _walk(folder, on_error):
        if _is_recording(name):
            found.append(name)
        elif Path(name).suffix[1:] not in FORMATS:  # Those are mostly outputs, and nobody takes them for recordings.
            others += 1
    if not found:
        on_error(AudioError(f"{folder} holds no recordings."))
    elif others:
        say(f"Passing over {others:,} {'file' if others == 1 else 'files'} in {folder} with no sound to read.")
    return found


def _walk(top: str, on_error: OnError) -> Iterator[str]:
    """The files below `top` that are not hidden, sorted: a folder's own files, and then its folders'."""

    def report(error: OSError) -> None:
        on_error(AudioError(f"Cannot read the folder {error.filename}: {error.strerror}."))

    root = Path(top).resolve()
    seen = set()
    for folder, folders, files in os.walk(top, onerror=report, followlinks=True):
        if (identity := file_identity(folder)) in seen:
            folders.clear()
            continue
        seen.add(identity)
        folders[:] = sorted(name for name in folders if name[0] != "." and not _leads_back(Path(folder, name), root))
        yield from (os.path.join(folder, name) for name in sorted(files) if name[0] != ".")


def _leads_back(folder: Path, root: Path) -> bool:
    """Whether `folder` is a link to a folder above itself, or to one that the walk reaches under its own name."""
    if not folder.is_symlink():
        return False
    target = folder.resolve()
    if target.is_relative_to(root):
        return not any(part[0] == "." for part in target.relative_to(root).parts)
    return root.is_relative_to(target) or folder.parent.resolve().is_relative_to(target)


def _is_recording(name: str) -> bool:
    from shardwright.speech.audio import audio_seconds

    if os.path.exists(name) and not os.path.isfile(name):
        return False  # Opening a pipe or a device could wait for ever.
    if Path(name).suffix.lower() in MEDIA_SUFFIXES:
        return True
    try:
        audio_seconds(name)
    except AudioError:
        return False
    return True


def _distinct_stems(places: dict[str, Path]) -> dict[str, str]:
    """Name each output by its place less the suffix. Names that clash keep the suffix, and then get a number too."""

    def folded(name: str) -> str:  # Names that some file systems take for one.
        return unicodedata.normalize("NFC", name).casefold()

    bare = {name: str(place.parent / place.stem) for name, place in places.items()}
    uses = Counter(map(folded, bare.values()))
    wanted = {name: stem if uses[folded(stem)] == 1 else str(places[name]) for name, stem in bare.items()}
    taken = set(map(folded, wanted.values()))
    numbers = Counter[str]()
    stems = {}
    for name, stem in wanted.items():
        numbers[folded(stem)] += 1
        if (first := numbers[folded(stem)]) > 1:
            stem = next(free for n in itertools.count(first) if folded(free := f"{stem}-{n}") not in taken)
            taken.add(folded(stem))
        stems[name] = stem
    return stems
