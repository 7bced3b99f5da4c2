"""What scores the next symbol of a path through a window's frames: a CTC head, or a transducer's two small networks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from shardwright.speech.conformer.weights import Reader
from shardwright.speech.kernels.reference import Kernels
from shardwright.speech.kernels.weight import Weight


class Scores(NamedTuple):
    """The likeliest symbol, its log-probability, the frames that a token here would pass, and all log-probabilities."""

    symbol: int
    logprob: float
    duration: int
    logprobs: Tensor


@dataclass(eq=False, slots=True)
class History:
    """The text of a path, as a transducer's predictor knows it.

    Attributes:
        state: Each layer's hidden and cell states side by side, and then the output. It is empty until it is needed.
    """

    token: int
    before: History | None = None
    state: Sequence[Tensor] = ()


Scorer = Callable[[Sequence[int], Sequence[History]], list[Scores]]
"""From rows of the encoder's output, and the text of the path at each, to their scores."""


class Head(Protocol):
    """Turns the encoder's output into scores.

    Attributes:
        merges_repeats: A token on several frames in a row is one token.
        most_symbols: After so many tokens on one frame, a path goes on to the next.
    """

    blank: int
    merges_repeats: bool
    most_symbols: int = 1

    def scorer(self, states: Tensor) -> Scorer:
        """Do all that does not depend on the text."""


class CtcHead(Head):
    """Scores each frame alone."""

    merges_repeats = True

    def __init__(self, kernels: Kernels, projection: Any, blank: int) -> None:
        self.blank = blank
        self._kernels = kernels
        self._projection = projection

    def scorer(self, states: Tensor) -> Scorer:
        logits = self._kernels.linear(states, self._projection).float()
        scores = _scores(torch.log_softmax(logits, 1, out=logits), [1] * len(states))
        return lambda rows, histories: [scores[row] for row in rows]


class Transducer(Head):
    """An RNN-T or, with `durations`, a token-and-duration transducer (TDT)."""

    DEFAULTS: ClassVar = {
        "vocab_size": 8193,
        "decoder_hidden_size": 640,
        "num_decoder_layers": 2,
        "max_symbols_per_step": 10,
        "blank_token_id": 8192,
    }
    FIXED: ClassVar = {"hidden_act": "relu"}
    merges_repeats = False

    def __init__(self, reader: Reader, config: dict[str, Any], encoder_width: int, durations: Sequence[int]) -> None:
        self.blank = config["blank_token_id"]
        self.most_symbols = config["max_symbols_per_step"]
        self._kernels = reader.kernels
        self._durations = durations
        self._size = size = config["vocab_size"]
        self._width = width = config["decoder_hidden_size"]
        self._embedding = reader.vectors(Weight(reader.tensor("decoder.embedding.weight", size, width))).data
        self._layers = [_read_lstm(reader, layer, width) for layer in range(config["num_decoder_layers"])]
        self._of_text = reader.matrix(reader.layer("decoder.decoder_projector", width, width), per_token=True)
        self._of_sound = reader.matrix(reader.layer("encoder_projector", width, encoder_width), exact=True)
        self._joint = reader.matrix(reader.layer("joint.head", size + len(durations), width), per_token=True)
        self._first_state = self._embedding.new_zeros(1, 2 * width)

    def scorer(self, states: Tensor) -> Scorer:
        sounds = self._kernels.linear(states, self._of_sound).split(1)

        def score(rows: Sequence[int], histories: Sequence[History]) -> list[Scores]:
            if unread := [history for history in dict.fromkeys(histories) if not history.state]:
                self._predict(unread)
            texts = _stack([history.state[-1] for history in histories])
            logits = self._kernels.linear((_stack([sounds[row] for row in rows]) + texts).relu_(), self._joint)
            durations = [0] * len(rows)
            if self._durations:
                durations = [self._durations[row.index(max(row))] for row in logits[:, self._size :].tolist()]
            return _scores(logits[:, : self._size].log_softmax(1, torch.float32), durations)

        return score

    def _predict(self, histories: Sequence[History]) -> None:
        kernels = self._kernels
        width = self._width
        x = _stack([self._embedding[history.token : history.token + 1] for history in histories])
        states = []
        for index, layer in enumerate(self._layers):
            before = _stack([each.before.state[index] if each.before else self._first_state for each in histories])
            gates = kernels.linear(torch.cat([x, before[:, :width]], 1), layer)
            states.append(kernels.lstm_cell(gates, before[:, width:]))
            x = states[-1][:, :width]
        states.append(kernels.linear(x, self._of_text))
        for history, *state in zip(histories, *map(_unstack, states), strict=True):
            history.state = state
            history.before = None


def _read_lstm(reader: Reader, layer: int, width: int) -> Any:
    """One product, on a layer's input and its hidden state side by side."""
    matrices = [reader.tensor(f"decoder.lstm.weight_{side}_l{layer}", 4 * width, width) for side in ("ih", "hh")]
    first, second = (reader.tensor(f"decoder.lstm.bias_{side}_l{layer}", 4 * width) for side in ("ih", "hh"))
    return reader.matrix(Weight(torch.cat(matrices, 1), first + second), per_token=True)


def _stack(rows: list[Tensor]) -> Tensor:
    return rows[0] if len(rows) == 1 else torch.cat(rows)


def _unstack(rows: Tensor) -> Sequence[Tensor]:
    return [rows] if rows.shape[0] == 1 else rows.split(1)


def _scores(logprobs: Tensor, durations: Sequence[int]) -> list[Scores]:
    if logprobs.is_cpu:  # NumPy's argmax is vectorised, and torch's is not.
        values = logprobs.numpy()
        symbols = values.argmax(1).tolist()
        best = [values.item(row, symbol) for row, symbol in enumerate(symbols)]
    else:
        best, symbols = (each.tolist() for each in logprobs.max(1))
    return list(itertools.starmap(Scores, zip(symbols, best, durations, logprobs.unbind(), strict=True)))
