"""Where the decoder's alignment heads look, from its queries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shardwright.speech.whisper.decoding.search import Search


def kept_queries(search: Search, places: Sequence[int]) -> Tensor | None:
    """The queries `[layers, n + 1, width]` that chose the result's tokens at `places`, and the token after the last.

    They cost no pass, but not every search keeps them, and none keeps that of its first token.
    """
    if places[0] == 0 or places[-1] >= len(search.queries):
        return None
    return torch.stack([search.queries[index - 1] for index in [*places, places[-1] + 1]], 1)


def attention(search: Search, queries: Tensor, frames: int, pooled: int = 1) -> Iterator[Tensor]:
    """Each layer's attention `[heads, n, frames]` to the window's first frames, of `pooled` audio positions each."""
    context = search.context
    encoded = search.encoded
    assert encoded is not None
    states = encoded.unmerge(encoded.states, 0)[: frames * pooled].to(queries.device)
    if pooled > 1:
        states = states.unflatten(0, (frames, pooled)).mean(1)
    for (layer, heads), own in zip(context.heads_by_layer.items(), queries, strict=True):
        scores = context.runtime.decoder.cross_scores(layer, own[None], states, heads)[0]
        yield torch.softmax(scores, 2, out=scores)


def standardised(weights: Tensor) -> Tensor:
    """How much more than the other rows each row of `weights [heads, n, frames]` attends to each frame."""
    centred = weights.sub_(weights.mean(1, keepdim=True))
    return centred.div_(centred.square().mean(1, keepdim=True).sqrt_().clamp_(min=1e-30))
