"""The decoder's static buffers, and the steps captured on them."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from shardwright.engine.runtime.graphs import CudaGraphs
from shardwright.engine.runtime.network import Caches, Decoder


class Workspace:
    """Caches for up to `windows` windows. Smaller batches use their first rows, so all share one allocation."""

    def __init__(self, decoder: Decoder, device: torch.device, windows: int, graphed: bool) -> None:
        shape = decoder.shape
        self.decoder, self.device, self.windows, self._graphed = decoder, device, windows, graphed
        self._head = (len(decoder.heads), shape.audio_positions, shape.width // shape.decoder_heads)
        self.cross = [
            decoder.kernels.new_cross_cache(windows, *self._head, device) for _ in range(shape.decoder_layers)
        ]
        self.active = torch.zeros(windows, dtype=torch.bool, device=device)
        self._allocate_rows(windows)

    def _allocate_rows(self, rows: int) -> None:
        shape, (heads, _, width) = self.decoder.shape, self._head
        self._steps: dict[tuple[int, int], Callable[[], Tensor]] = {}
        self.graphs = CudaGraphs(self.device) if self._graphed else None
        size = (shape.decoder_layers, rows, 2, heads, shape.text_positions, width)
        self.own = torch.empty(size, dtype=self.decoder.kernels.dtype, device=self.device)
        self.tokens = torch.zeros(rows, 1, dtype=torch.int64, device=self.device)
        self.starts = torch.zeros(rows, dtype=torch.int64, device=self.device)
        self.origins = torch.zeros(rows, shape.text_positions, dtype=torch.int64, device=self.device)

    def clear(self, rows: int) -> None:
        """Make room for `rows` empty histories."""
        if rows > len(self.starts):
            self._allocate_rows(rows)
        if self.decoder.kernels.reads_unfilled_slots:  # Masked slots still enter a product, so they must be finite.
            self.own[:, :rows].zero_()
        self.tokens.zero_()
        self.starts.zero_()
        self.origins.copy_(torch.arange(len(self.origins), device=self.device)[:, None])

    def caches(self, windows: int, beams: int, first_beams: bool = False) -> Caches:
        """The buffers of `windows * beams` rows, or only those of each window's first beam."""
        rows = slice(0, windows * beams, beams if first_beams else 1)
        return Caches(
            own=self.own[:, rows].unbind(),
            cross=[cache[:windows] for cache in self.cross],
            starts=self.starts[rows].contiguous(),
            origins=None if beams == 1 or first_beams else self.origins[rows],
            active=self.active[:windows],
        )

    def step(self, windows: int, beams: int) -> Tensor:
        """The logits after `tokens`, placed at `starts`. Running it twice changes nothing."""
        if (windows, beams) not in self._steps:
            decoder, tokens, caches = self.decoder, self.tokens[: windows * beams], self.caches(windows, beams)

            def step() -> Tensor:
                return decoder.logits(decoder(tokens, caches))

            if self.graphs is not None:
                self._steps[windows, beams] = self.graphs.capture(step, warm_up=True)
            else:  # A backend records only its own kernels, so it would leave out the sums over ranks.
                self._steps[windows, beams] = decoder.kernels.capture(step) if decoder.ranks.size == 1 else step
        return self._steps[windows, beams]()[:, 0]
