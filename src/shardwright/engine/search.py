"""From a batch of encoded windows to their tokens: language detection, one search, and retries."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from shardwright.engine.choosers import Beams, Hypothesis, Independent
from shardwright.engine.filters import Filters, banned_by_phase
from shardwright.engine.options import TranscribeOptions
from shardwright.engine.runtime import Decoding, Runtime
from shardwright.engine.vocabulary import Vocabulary
from shardwright.errors import ModelError

# A GPU runs ahead of the host until it is asked whether the search is over. A CPU has nothing to run ahead of.
_CHECK_EVERY = {"cuda": 8, "cpu": 1}
_WINDOW_TOKENS = 224


@dataclass(frozen=True, kw_only=True)
class Result:
    """What a window decoded to, and the measures that say whether to believe it.

    `ended` says that the model wrote its end token, and `overflowed` that it ran out of room with sound text instead.
    """

    tokens: list[int]
    ended: bool = True
    overflowed: bool = False
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Encoded:
    """The encoder's output for a batch of windows, and the decoder's caches for those in use."""

    def __init__(self, runtime: Runtime, features: Tensor) -> None:
        self._runtime, self._states = runtime, runtime.encode(features)
        self._selected: list[int] = []
        self._decoding: Decoding | None = None

    def __len__(self) -> int:
        return len(self._states)

    def select(self, windows: Sequence[int]) -> Decoding:
        """Caches for `windows`. They are filled anew only when the selection changes."""
        if self._decoding is None or list(windows) != self._selected:
            self._decoding = None  # Hands its buffers back, for the next one to use.
            self._selected = list(windows)
            whole = self._selected == list(range(len(self)))
            self._decoding = self._runtime.start(self._states if whole else self._states[self._selected])
        return self._decoding


class Search:
    """Decodes windows under one set of options, in which `timestamps` is settled."""

    def __init__(self, runtime: Runtime, vocabulary: Vocabulary, options: TranscribeOptions) -> None:
        self.runtime, self.vocabulary, self.options = runtime, vocabulary, options
        self._banned = banned_by_phase(vocabulary, options, runtime.device)

    def fill_languages(self, encoded: Encoded, given: Sequence[str | None]) -> list[tuple[str, float | None]]:
        """Each window's `given` language or, where there is none, its likeliest and the probability of that."""
        if all(given):
            return [(str(code), None) for code in given]
        logits, _ = encoded.select(range(len(encoded))).prefill([[self.vocabulary.start]] * len(encoded))
        codes = list(self.vocabulary.languages)
        shares, likeliest = logits[:, list(self.vocabulary.languages.values())].softmax(1).max(1)
        found = zip(given, likeliest.tolist(), shares.tolist(), strict=True)
        return [(code, None) if code else (codes[best], share) for code, best, share in found]

    def decode(
        self, encoded: Encoded, prompts: Sequence[list[int]], seeds: Sequence[int], owed: Sequence[int] = ()
    ) -> list[Result]:
        """Search each window, and again at each higher temperature while its text is repetitive or unlikely.

        A window's random draws follow from its entry in `seeds`, so they do not depend on the rest of the batch.
        `owed` is empty, or has each window's timestamp token as `Filters` takes it.
        """
        results: dict[int, Result] = {}
        windows = list(range(len(encoded)))
        for attempt, temperature in enumerate(self.options.temperatures):
            keys = [(self.options.seed, attempt, seeds[window]) for window in windows]
            own_prompts, own_owed = [prompts[w] for w in windows], [owed[w] for w in windows if owed]
            found = self._search(encoded.select(windows), own_prompts, own_owed, temperature, keys)
            results.update(zip(windows, found, strict=True))
            if not (windows := [window for window in windows if self._needs_retry(results[window])]):
                break
        return list(results.values())

    def is_silence(self, result: Result) -> bool:
        """Whether the model expected no speech, and then wrote nothing that it was sure of."""
        options = self.options
        expected = options.no_speech_threshold is not None and result.no_speech_prob > options.no_speech_threshold
        return expected and (options.logprob_threshold is None or result.avg_logprob < options.logprob_threshold)

    def _needs_retry(self, result: Result) -> bool:
        ratio, logprob = self.options.compression_ratio_threshold, self.options.logprob_threshold
        repetitive = ratio is not None and result.compression_ratio > ratio
        unlikely = logprob is not None and result.avg_logprob < logprob
        return (repetitive or unlikely) and not self.is_silence(result)

    def _search(
        self,
        decoding: Decoding,
        prompts: list[list[int]],
        owed: list[int],
        temperature: float,
        keys: list[tuple[int, int, int]],
    ) -> list[Result]:
        options, vocabulary, device = self.options, self.vocabulary, self.runtime.device
        positions = self.runtime.shape.text_positions
        limits = [min(options.max_new_tokens or _WINDOW_TOKENS, positions - len(prompt)) for prompt in prompts]
        steps, width = max(limits), options.best_of if temperature else options.beam_size

        _, at_start = decoding.prefill(prompts, width, [prompt.index(vocabulary.start) for prompt in prompts])
        assert at_start is not None
        no_speech = at_start.softmax(1)[:, vocabulary.no_speech]
        owed_by_row = torch.tensor(owed, device=device).repeat_interleave(width) if owed else None
        filters = Filters(vocabulary, options, self._banned, len(prompts) * width, steps, owed_by_row)
        common = (filters, decoding.active, width, steps, vocabulary.end)
        chooser: Beams | Independent
        if temperature:
            draws = np.concatenate([np.random.default_rng(key).random((steps, width)) for key in keys], axis=1)
            chooser = Independent(*common, temperature, torch.from_numpy(draws).to(device))
        else:
            chooser = Beams(*common, round(width * options.patience)) if width > 1 else Independent(*common)

        stride = options.check_every or _CHECK_EVERY[device.type]
        for done in range(0, steps, stride):
            decoding.advance(chooser, min(stride, steps - done))
            if not decoding.active.any():
                break
        return [
            self._result(max(found, key=self._rank), limit, temperature, probability)
            for found, limit, probability in zip(chooser.hypotheses(limits), limits, no_speech.tolist(), strict=True)
        ]

    def _rank(self, hypothesis: Hypothesis) -> float:
        length, alpha = len(hypothesis.tokens), self.options.length_penalty
        return hypothesis.logprob / (max(length, 1) if alpha is None else ((5 + length) / 6) ** alpha)

    def _result(self, best: Hypothesis, limit: int, temperature: float, no_speech_prob: float) -> Result:
        if math.isnan(best.logprob):
            raise ModelError(
                f"The model's output is not finite in {self.runtime.options.dtype}. "
                "Its weights or the features hold NaN, or it overflows; dtype='fp32' has the widest range."
            )
        text = self.vocabulary.decode(best.tokens).strip().encode()
        result = Result(
            tokens=best.tokens,
            ended=len(best.tokens) < limit,
            temperature=float(temperature),
            avg_logprob=best.logprob / (len(best.tokens) + 1),
            compression_ratio=len(text) / len(zlib.compress(text)),
            no_speech_prob=no_speech_prob,
        )
        # A loop also runs to the limit, and a limit that the user set is meant.
        full = not result.ended and self.options.max_new_tokens is None
        return replace(result, overflowed=full and not self._needs_retry(result))
