"""A script, lyrics or subtitles as lines of words. Joined, the words are the text as it was written."""

from __future__ import annotations

import itertools
import logging
import os
import re
from pathlib import Path
from typing import NamedTuple

from shardwright.common.files import expand_home
from shardwright.common.text_files import open_text
from shardwright.errors import DataError, OptionError
from shardwright.speech.coverage import word_key
from shardwright.speech.text.graphemes import is_unspaced, line_breaks
from shardwright.speech.transcript import subtitle_reader

logger = logging.getLogger(__name__)

MOST_CHARACTERS = 3_000_000  # Some fifty hours of speech.
_OTHER_FORMATS = {".ass", ".ssa", ".lrc", ".sbv", ".ttml", ".json", ".rtf", ".doc", ".docx", ".odt", ".pdf", ".html"}


class Script(NamedTuple):
    """Each word has the white space before it. `lines` gives the first word of each line, or of each cue."""

    words: list[str]
    lines: list[int]


def read_script(source: str | os.PathLike[str]) -> Script:
    """Read the text itself, or the file that a path object names. Either may be SubRip or WebVTT."""
    if isinstance(source, os.PathLike):
        name = str(source)
        text = _read(expand_home(source))
    elif isinstance(source, str):
        name = "The text"
        text = source.removeprefix("\ufeff")
    else:
        raise OptionError(f"text must be a string or a pathlib.Path, not a {type(source).__name__}.")
    if len(text) > MOST_CHARACTERS:
        raise DataError(f"{name} has over {MOST_CHARACTERS:,} characters. Align it in parts.")
    lines = text.splitlines()
    if (preamble := subtitle_reader.before_cues(lines)) is not None:
        if any(map(str.isalpha, preamble)) and not preamble.lstrip().startswith("WEBVTT"):
            raise DataError(f"{name} has text before its first cue. Give that a cue, or remove all the times.")
        parts = [f"\n\n{cue}" for cue in _cues(name, "\n".join(lines)) if cue]
    else:
        filled = [index for index, line in enumerate(lines) if line.strip()]
        parts = ["\n" * (index - before) + lines[index].rstrip() for before, index in itertools.pairwise([-1, *filled])]
    if not any(map(str.isalnum, "".join(parts))):
        raise DataError(f"{name} has no words to align.")
    parts[0] = parts[0].lstrip() if is_unspaced(parts[0].lstrip()[0]) else " " + parts[0].lstrip()
    split = [_words(part) for part in parts]
    return Script(list(itertools.chain(*split)), list(itertools.accumulate(map(len, split[:-1]), initial=0)))


def _read(path: Path) -> str:
    if path.suffix.lower() in _OTHER_FORMATS:
        raise DataError(f"{path} is not plain text, SubRip (.srt) or WebVTT (.vtt). Save it as one of those.")
    with open_text(path) as file:
        return file.read(MOST_CHARACTERS + 1)


def _cues(name: str, text: str) -> list[str]:
    blocks = sorted(subtitle_reader.blocks(name, text), key=lambda block: block[0])
    if any(subtitle_reader.has_markup(lines) for _, _, lines in blocks):
        logger.warning("%s has italics or other styling, which the aligned text does not keep.", name)
    return [subtitle_reader.plain(lines, keep_direction=True) for _, _, lines in blocks]


def _words(line: str) -> list[str]:
    """A mark that stands alone, such as a dash, joins the word before it, or the first word of its line."""
    cuts = sorted(line_breaks(re.sub(r"\s", " ", line)))
    words: list[str] = []
    for start, end in itertools.pairwise([0, *cuts, len(line)]):
        piece = line[start:end]
        if words and (not word_key(words[-1]) or not (word_key(piece) or piece[0] == "\n")):
            words[-1] += piece
        else:
            words.append(piece)
    return words
