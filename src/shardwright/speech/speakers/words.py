"""From turns to a labelled transcript: each word gets a speaker, and segments are split where that changes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shardwright.speech.notice import Notice
from shardwright.speech.text.sentences import CLAUSE_END, SENTENCE_END
from shardwright.speech.transcript.labels import speaker_label, split_by_speaker, with_speaker
from shardwright.speech.transcript.transcript import Segment, Transcript, Turn, Word

# A word counts for a speaker by the seconds of it that lie in their turns. A long word is no more to be trusted.
_LEAST_SECONDS = 0.1
_MOST_SECONDS = 0.5
_PER_SECOND_AWAY = 0.02  # A word that is in nobody's turn goes with the nearest, unless its neighbours say otherwise.
_FARTHEST_SECONDS = 10
# What a change of speaker costs, in those seconds. Turns and words have rough edges, and the text shows the true one.
_AFTER_SENTENCE = 0.01
_AT_BREAK = 0.08  # A pause, or the start of a segment.
_AT_CLAUSE = 0.1
_IN_CLAUSE = 0.3
_PAUSE_SECONDS = 0.3


def with_speakers(transcript: Transcript, turns: Sequence[Turn], fewest: int = 1) -> Transcript:
    """`transcript` with the speakers of `turns`, numbered in the order of their first words.

    If there are fewer speakers than `fewest`, a notice says so.
    """
    turns = list(turns)
    labelled: dict[int, Segment] = {}
    for channel in dict.fromkeys(segment.channel for segment in transcript.segments):
        own = {index: each for index, each in enumerate(transcript.segments) if each.channel == channel}
        if not any(turn.channel == channel for turn in turns):  # Such as song, which the segmenter passes over.
            turns += [
                Turn(start=each.start, end=each.end, speaker=str(channel), channel=channel) for each in own.values()
            ]
        heard = [turn for turn in turns if turn.channel == channel]
        labelled |= zip(own, _labelled(list(own.values()), heard), strict=True)
    parts = [part for index in sorted(labelled) for part in split_by_speaker(labelled[index])]
    parts.sort(key=lambda part: part.start)
    turns.sort(key=lambda turn: turn.start)
    speakers = dict.fromkeys([*(part.speaker for part in parts), *(turn.speaker for turn in turns)])
    labels = {speaker: speaker_label(index) for index, speaker in enumerate(speakers)}
    segments = [replace(with_speaker(part, labels[part.speaker]), id=number) for number, part in enumerate(parts)]
    notices = transcript.notices
    if 0 < len(speakers) < fewest:
        message = f"Only {len(speakers)} of the {fewest} speakers that were asked for could be told apart."
        notices = (Notice(kind="doubted", start=0.0, end=transcript.duration, message=message), *notices)
    return replace(
        transcript,
        notices=notices,
        text="".join(segment.text for segment in segments).strip(),
        segments=tuple(segments),
        turns=tuple(replace(turn, speaker=labels[turn.speaker]) for turn in turns),
    )


def _labelled(segments: Sequence[Segment], turns: Sequence[Turn]) -> list[Segment]:
    """One channel's segments, with a speaker on each word. One that has no words is judged whole."""
    rows = [each.words or (Word(word=each.text, start=each.start, end=each.end, probability=1),) for each in segments]
    words = [word for row in rows for word in row]
    speakers = list(dict.fromkeys(turn.speaker for turn in turns))
    starts, ends = np.array([(word.start, word.end) for word in words]).T
    scores = np.stack(
        [_scores(starts, ends, [turn for turn in turns if turn.speaker == each]) for each in speakers], axis=1
    )
    openers = set(itertools.accumulate(map(len, rows)))
    pairs = enumerate(itertools.pairwise(words), 1)
    costs = [0.0, *(_cost_of_change(*pair, index in openers) for index, pair in pairs)]
    chosen = (speakers[index] for index in _best_path(scores, costs))
    return [
        replace(each, words=tuple(replace(word, speaker=next(chosen)) for word in each.words))
        if each.words
        else replace(each, speaker=next(chosen))
        for each in segments
    ]


def _scores(starts: np.ndarray, ends: np.ndarray, turns: Sequence[Turn]) -> np.ndarray:
    """How well each word fits one speaker's turns, which are in order and do not overlap."""
    edges = np.array([(turn.start, turn.end) for turn in turns]).ravel()
    spoken = np.cumsum(np.diff(edges, prepend=0) * (np.arange(len(edges)) % 2))
    ends = np.maximum(ends, starts + _LEAST_SECONDS)
    share = (np.interp(ends, edges, spoken) - np.interp(starts, edges, spoken)) / (ends - starts)
    middles = (starts + ends) / 2
    following = np.searchsorted(edges, middles)
    bounds = np.concatenate([[-np.inf], edges, [np.inf]])
    away = np.where(following % 2, 0, np.minimum(middles - bounds[following], bounds[following + 1] - middles))
    scores: np.ndarray = share * np.minimum(ends - starts, _MOST_SECONDS)
    return scores - _PER_SECOND_AWAY * np.minimum(away, _FARTHEST_SECONDS)


def _cost_of_change(before: Word, after: Word, opens_segment: bool) -> float:
    if SENTENCE_END.search(before.word):
        return _AFTER_SENTENCE
    if opens_segment or after.start - before.end >= _PAUSE_SECONDS:
        return _AT_BREAK
    return _AT_CLAUSE if CLAUSE_END.search(before.word) else _IN_CLAUSE


def _best_path(scores: np.ndarray, costs: Sequence[float]) -> list[int]:
    """Viterbi's search over `[words, speakers]`, given the cost of a change before each word."""
    totals = np.zeros(scores.shape[1])
    sources = np.empty(scores.shape, int)
    for index, cost in enumerate(costs):
        changed = totals.max() - cost
        sources[index] = np.where(totals >= changed, np.arange(len(totals)), totals.argmax())
        totals = np.maximum(totals, changed) + scores[index]
    path = [int(totals.argmax())]
    for row in sources[:0:-1]:
        path.append(int(row[path[-1]]))
    return path[::-1]
