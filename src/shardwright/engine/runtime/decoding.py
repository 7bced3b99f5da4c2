"""One batch of windows being decoded."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwright.engine.runtime.workspace import Workspace
from shardwright.errors import DataError

Chooser = Callable[[Tensor], tuple[Tensor, Tensor | None]]
"""From logits `[rows, vocab_size]` to the next tokens `[rows]` and, for beams, the row that each one continues."""


class Decoding:
    """The caches of `windows` windows with `beams` rows each; row `w * beams + b` is beam `b` of window `w`.

    The cross cache is filled once and serves any number of searches, each begun by `prefill` or `reset`.

    Attributes:
        active: bool `[windows]`, all true when a search begins. Clear a window's flag, in place, once it has
            finished: kernels then skip it, and its logits are finite but meaningless.
    """

    def __init__(self, workspace: Workspace, encoded: Tensor, bucket: int) -> None:
        self.windows, self.beams = len(encoded), 1
        self.active = workspace.active[: self.windows]
        self._space, self._decoder, self._encoded, self._bucket = workspace, workspace.decoder, encoded, bucket
        size = 1 if encoded.is_cpu else self.windows  # One window's keys and values stay in a processor's cache.
        for first in range(0, self.windows, size):
            self._decoder.fill(
                encoded[first : first + size], [cache[first : first + size] for cache in workspace.cross]
            )
        self.reset()

    @torch.inference_mode()
    def reset(self, beams: int = 1) -> None:
        """Forget all tokens, and go on with `beams` rows a window."""
        self.beams, self._rows, self._length = beams, self.windows * beams, 0
        self._space.clear(self._bucket * beams)
        self._space.active.zero_()
        self.active.fill_(True)
        self._unchosen: Tensor | None = None
        self._recorded: dict[Chooser, Callable[[], None]] = {}

    @torch.inference_mode()
    def prefill(
        self, prompts: Sequence[Sequence[int]], beams: int = 1, probes: Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Begin a search with one prompt a window, of any lengths, in one pass.

        Returns:
            The logits `[rows, vocab_size]` after each prompt, and those `[windows, vocab_size]` after the token at
            index `probes[w]` of each prompt, if asked for.
        """
        space, lengths = self._space, [len(prompt) for prompt in prompts]
        if len(prompts) != self.windows or min(lengths) == 0:
            raise DataError(f"Each of the {self.windows} windows needs a prompt of at least one token.")
        self.reset(beams)
        self._take(max(lengths))
        padded = torch.tensor([[*prompt, *[0] * (max(lengths) - len(prompt))] for prompt in prompts])
        self._check(padded)
        x = self._decoder(padded.to(space.device), space.caches(self.windows, beams, first_beams=True))
        wanted = [[length - 1 for length in lengths], *([] if probes is None else [list(probes)])]
        windows = torch.arange(self.windows, device=space.device)
        at = torch.tensor(wanted, device=space.device)
        logits = self._decoder.logits(x[windows, at])

        starts = space.starts[: self._rows].copy_((at[0] + 1).repeat_interleave(beams))
        if beams > 1:  # The prompt is stored once, in the window's first row.
            origins = space.origins[: self._rows]
            in_prompt = torch.arange(origins.shape[1], device=space.device) < starts[:, None]
            origins.copy_(torch.where(in_prompt, origins // beams * beams, origins))
        self._unchosen = logits[0].repeat_interleave(beams, 0)
        return self._unchosen, None if probes is None else logits[1]

    @torch.inference_mode()
    def step(self, tokens: Tensor) -> Tensor:
        """Add `tokens [rows]`, and give the next logits `[rows, vocab_size]`, which the next step may overwrite."""
        self._space.tokens[: self._rows, 0] = tokens
        return self._step()

    @torch.inference_mode()
    def reorder(self, parents: Tensor) -> None:
        """Let row `r` continue the history of row `parents[r]`, a beam of the same window."""
        if self.beams > 1:
            origins = self._space.origins[: self._rows]
            past = torch.arange(origins.shape[1], device=origins.device) < self._space.starts[: self._rows, None]
            origins.copy_(torch.where(past, origins[parents], origins))

    @torch.inference_mode()
    def advance(self, choose: Chooser, count: int = 1) -> None:
        """After `prefill`, let `choose` pick `count` more tokens for each row, with no wait for the host.

        Under CUDA graphs `choose` is recorded once a search and replayed. So it must keep all its state in tensors
        that it changes in place, and must not read a tensor on the host.
        """
        for _ in range(count):
            if self._unchosen is not None:
                logits, self._unchosen = self._unchosen, None
                self._choose(choose, logits)
            elif self._space.graphs is None:
                self._choose(choose, self._step())
            else:
                logits = self._step()  # Always at the same address.
                if choose not in self._recorded:
                    choice = functools.partial(self._choose, choose, logits)
                    self._recorded[choose] = self._space.graphs.capture(choice, warm_up=False)
                self._recorded[choose]()

    @torch.inference_mode()
    def feed(self, tokens: Tensor, heads: Sequence[tuple[int, int]] = ()) -> tuple[Tensor, Tensor | None]:
        """Add given `tokens [rows, n]` in one pass.

        Returns:
            The logits `[rows, n, vocab_size]` after each token and, for the `(layer, head)` pairs in `heads`, the
            cross-attention scores before the softmax, `[rows, len(heads), n, audio_positions]`.
        """
        if tokens.dim() != 2 or len(tokens) != self._rows or not tokens.numel():
            raise DataError(f"The tokens must have the shape [{self._rows}, n], not {list(tokens.shape)}.")
        self._check(tokens)
        self._take(tokens.shape[1])
        scores: dict[tuple[int, int], Tensor] = {}

        def watch(layer: int, q: Tensor) -> None:
            if chosen := [head for index, head in heads if index == layer]:
                found = self._decoder.cross_scores(
                    layer, q.reshape(self.windows, -1, q.shape[2]), self._encoded, chosen
                )
                found = found.unflatten(2, (self.beams, -1)).transpose(0, 1).flatten(1, 2)
                scores.update(zip(zip(itertools.repeat(layer), chosen), found, strict=True))

        x = self._decoder(
            tokens.to(self._space.device, torch.int64), self._space.caches(self.windows, self.beams), watch
        )
        self._space.starts[: self._rows] += tokens.shape[1]
        return self._decoder.logits(x), torch.stack(
            [scores[layer, head] for layer, head in heads], 1
        ) if heads else None

    def _step(self) -> Tensor:
        logits = self._space.step(self._bucket, self.beams)
        self._space.starts[: self._rows] += 1
        self._length += 1
        return logits[: self._rows]

    def _choose(self, choose: Chooser, logits: Tensor) -> None:
        tokens, parents = choose(logits)
        self._space.tokens[: self._rows, 0] = tokens
        if parents is not None:
            self.reorder(parents)

    def _take(self, count: int) -> None:
        self._length += count
        if self._length > (limit := self._decoder.shape.text_positions):
            raise DataError(f"A sequence of {self._length} tokens is too long: this model holds at most {limit}.")

    def _check(self, tokens: Tensor) -> None:
        low, high, size = int(tokens.min()), int(tokens.max()), self._decoder.shape.vocab_size
        if low < 0 or high >= size:
            raise DataError(f"Token {low if low < 0 else high} is outside the vocabulary, 0 to {size - 1}.")
