"""One search for CTC and transducer heads, on many windows at once.

It is greedy. With hotwords, a path may leave the likeliest symbols only to spell a phrase, and ends unless it spells
all of it. So the text changes only where a phrase wins.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from shardwright.errors import ModelError
from shardwright.speech.conformer.heads import Head, History, Scores
from shardwright.speech.conformer.hotwords import Hotwords, Match, bonus

_BEAM = 8
_MARGIN = 10.0  # In log-probability. A path that falls further behind is given up.


class Emission(NamedTuple):
    """A token, its first frame, the frame after its last, and its log-probability."""

    token: int
    start: int
    end: int
    logprob: float


class _Path(NamedTuple):
    """A way through a window's frames.

    Attributes:
        last: The symbol that it took last, which may be the blank.
        symbols: Its tokens on this frame.
        match: The part of a phrase that it has spelled.
        forced: It left the likeliest symbols for that phrase.
    """

    history: History
    last: int
    frame: int = 0
    score: float = 0.0
    emissions: tuple[Emission, ...] = ()
    symbols: int = 0
    match: Match = b""
    forced: bool = False

    @property
    def prospect(self) -> float:
        return self.score + bonus(self.match)


def search(
    head: Head, states: Tensor, lengths: Sequence[int], hotwords: Sequence[Hotwords | None]
) -> list[tuple[Emission, ...]]:
    """The tokens of each window, whose `lengths` rows lie end to end in `states`."""
    score = head.scorer(states)
    start = _Path(History(head.blank), head.blank)
    origins = itertools.accumulate(lengths, initial=0)
    beams = [_Beam(head, start, *window) for window in zip(origins, lengths, hotwords, strict=False)]
    while due := [(beam, path) for beam in beams for path in beam.take_earliest()]:
        rows = [beam.origin + path.frame for beam, path in due]
        for (beam, path), scores in zip(due, score(rows, [path.history for _, path in due]), strict=True):
            beam.extend(path, scores)
    return [beam.best() for beam in beams]


class _Beam:
    """The paths of one window, by the frame that each has reached."""

    def __init__(self, head: Head, start: _Path, origin: int, length: int, hotwords: Hotwords | None) -> None:
        self.origin = origin
        self._head = head
        self._length = length
        self._hotwords = hotwords
        self._paths = defaultdict[int, dict[tuple[Match, bool, int], _Path]](dict)
        self._keep(start)

    def take_earliest(self) -> list[_Path]:
        """The best of the paths that are furthest behind. One that is not forced is always among them."""
        if (frame := min(self._paths, default=self._length)) == self._length:
            return []
        paths = list(self._paths.pop(frame).values())
        if len(paths) == 1:
            return paths
        paths.sort(key=lambda path: -path.prospect)
        free = next((path for path in paths if not path.forced), None)
        least = paths[0].prospect - _MARGIN
        return [path for rank, path in enumerate(paths) if path is free or (rank < _BEAM and path.prospect > least)]

    def extend(self, path: _Path, scores: Scores) -> None:
        """Keep the paths that follow from `path`."""
        if not math.isfinite(scores.logprob):
            raise ModelError("The model's scores are not finite. If dtype is fp16, use bf16 or fp32.")
        if (hotwords := self._hotwords) is None:
            return self._keep(self._advance(path, scores.symbol, scores.logprob, scores.duration))
        for symbol, logprob in self._candidates(hotwords, path, scores).items():
            following = self._advance(path, symbol, logprob, scores.duration)
            strays = symbol != scores.symbol
            if following.history is path.history:
                self._keep(following._replace(forced=path.forced or strays))
                continue
            for match, forced, earned in _matches(hotwords, path, symbol):
                if match or not strays:
                    self._keep(following._replace(match=match, forced=forced or strays, score=following.score + earned))

    def best(self) -> tuple[Emission, ...]:
        """The tokens of the best path to the window's end."""

        def final_score(path: _Path) -> float:
            if self._hotwords and (earned := self._hotwords.earned(path.match)) is not None:
                return path.score + earned
            return -math.inf if path.forced else path.score

        return max(self._paths[self._length].values(), key=final_score).emissions

    def _candidates(self, hotwords: Hotwords, path: _Path, scores: Scores) -> dict[int, float]:
        """The likeliest symbol, and those that start a phrase, go on with one or wait within one."""
        logprobs = scores.logprobs.cpu()
        least = scores.logprob - _MARGIN
        found = {scores.symbol: scores.logprob}
        for match in dict.fromkeys([path.match, b""]):
            _, tokens = hotwords.continuations(match)
            tokens = tokens[logprobs[tokens] > least]
            found.update(zip(tokens.tolist(), logprobs[tokens].tolist(), strict=True))
        if path.match:
            waits = [self._head.blank, path.last] if self._head.merges_repeats else [self._head.blank]
            found.update((symbol, logprob) for symbol in waits if (logprob := float(logprobs[symbol])) > least)
        return found

    def _advance(self, path: _Path, symbol: int, logprob: float, duration: int) -> _Path:
        head = self._head
        end = min(path.frame + max(duration, 1), self._length)
        history = path.history
        emissions = path.emissions
        symbols = 0
        if symbol != head.blank:
            if head.merges_repeats and symbol == path.last:
                emissions = (*emissions[:-1], emissions[-1]._replace(end=end))
            else:
                emissions = (*emissions, Emission(symbol, path.frame, end, logprob))
                history = History(symbol, history)
                symbols = 0 if duration else (path.symbols + 1) % head.most_symbols
        frame = path.frame if symbols else end
        return _Path(history, symbol, frame, path.score + logprob, emissions, symbols, path.match, path.forced)

    def _keep(self, path: _Path) -> None:
        """Of the paths that reach one frame at one place in a phrase, only the best goes on."""
        rivals = self._paths[path.frame]
        key = (path.match, path.forced, path.last if path.match and self._head.merges_repeats else 0)
        if key not in rivals or path.score > rivals[key].score:
            rivals[key] = path


def _matches(hotwords: Hotwords, path: _Path, token: int) -> Iterator[tuple[Match, bool, float]]:
    """Each way to read `path` and then `token`: the match, whether the path stays forced, and what it earns."""
    if path.match and (further := hotwords.continuations(path.match)[0].get(token)):
        yield further, path.forced, 0.0
    earned = hotwords.earned(path.match, token)
    if earned is not None or not path.forced:
        yield hotwords.continuations(b"")[0].get(token, b""), False, earned or 0.0
