"""The decoder's KV caches for a batch that windows join and leave."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.common.cuda import upload, varying_attention
from shardwright.errors import DataError
from shardwright.speech.kernels.reference import MergedKeys
from shardwright.speech.whisper.model.graphs import CudaGraphs, bucket_size
from shardwright.speech.whisper.model.network import Caches, Decoder, Watch
from shardwright.speech.whisper.model.padding import Encoded
from shardwright.speech.whisper.model.table import Table

_UNHEARD = -60.0  # A finite bias, since a kernel may meet a whole block of positions that have it.
_RECORDED_STEPS = 32  # Each holds its own activations and logits.


@dataclass(frozen=True)
class _Rows(Table):
    """What each slot has beside its keys and values. `Kernels` gives the meaning of each."""

    active: Tensor  # [slots]
    audio_lengths: Tensor  # [slots]
    key_bias: Tensor  # [slots, audio_positions]
    tokens: Tensor  # [slots, beams]: what the next step reads.
    starts: Tensor  # [slots, beams]
    origins: Tensor  # [slots, beams, text_positions]


class _Buffers:
    """Room for `capacity` slots."""

    def __init__(self, decoder: Decoder, device: torch.device, capacity: int, beams: int) -> None:
        shape = decoder.shape
        kernels = decoder.kernels
        heads = len(decoder.heads)
        width = shape.width // shape.decoder_heads
        self.capacity = capacity
        self.cross_kv = [
            kernels.new_cross_cache(capacity, heads, shape.audio_positions, width, device)
            for _ in range(shape.decoder_layers)
        ]
        size = (shape.decoder_layers, capacity, beams, 2, heads, shape.text_positions, width)
        self.self_kv = kernels.new_self_cache(size, device)

        def integers(*size: int) -> Tensor:
            return torch.zeros(capacity, *size, dtype=torch.int64, device=device)

        self.rows = _Rows(
            active=torch.zeros(capacity, dtype=torch.bool, device=device),
            audio_lengths=integers().fill_(1),
            key_bias=torch.zeros(capacity, shape.audio_positions, dtype=torch.float32, device=device),
            tokens=integers(beams),
            starts=integers(beams),
            origins=integers(beams, shape.text_positions),
        )


class Slots:
    """Each slot holds one window, of its own audio length, and `beams` rows of text. Row `s * beams + b` is its `b`th.

    The slots in use are always the first ones, so a step does no work for windows that have left.

    Attributes:
        graphs: On a GPU, records what is replayed for each token. It is replaced whenever the buffers grow.
    """

    def __init__(self, decoder: Decoder, device: torch.device, beams: int, merging: bool, graphed: bool) -> None:
        self.beams = beams
        self.device = device
        self._decoder = decoder
        self._merging = merging
        self._graphed = graphed
        self._windows: list[Encoded] = []
        self._use(_Buffers(decoder, device, 0, beams))

    def _use(self, buffers: _Buffers) -> None:
        self._buffers = buffers
        self._steps: dict[int, Callable[[], Tensor]] = {}
        self._graph_logits: dict[int, Tensor] = {}
        self._queries: dict[int, dict[int, Tensor]] = {}  # By the step's size, and then by layer.
        self.graphs = CudaGraphs(self.device) if self._graphed else None

    def __len__(self) -> int:
        return len(self._windows)

    @property
    def capacity(self) -> int:
        """The slots that there is room for. It grows as windows are added."""
        return self._buffers.capacity

    @property
    def stepped(self) -> slice:
        """The slots that a step covers: those in use and, under CUDA graphs, idle ones up to the graph's size."""
        return slice(0, bucket_size(len(self)) if self._graphed else len(self))

    @property
    def active(self) -> Tensor:
        """bool `[capacity]`. Clear a slot's flag once it has finished: its logits are then finite but meaningless."""
        return self._buffers.rows.active

    @property
    def tokens(self) -> Tensor:
        """int64 `[capacity, beams]`: write here what the next step reads."""
        return self._buffers.rows.tokens

    @torch.inference_mode()
    def reserve(self, windows: int) -> None:
        """Make room for so many windows."""
        if windows > self.capacity:
            larger = _Buffers(self._decoder, self.device, bucket_size(max(windows, self.capacity * 3 // 2)), self.beams)
            for slot in range(len(self)):
                self._move(slot, larger, slot)
            self._use(larger)

    @torch.inference_mode()
    def add(self, windows: Sequence[Encoded]) -> slice:
        """Give each window a slot, with no text yet, and fill its cross-attention cache."""
        slots = slice(len(self), len(self) + len(windows))
        self.reserve(slots.stop)
        buffers = self._buffers
        for slot, window in enumerate(windows, slots.start):
            states = window.states.to(self.device, self._decoder.kernels.activations)
            rows = buffers.rows[slot]
            self._decoder.fill(states[None], [cache[slot : slot + 1] for cache in buffers.cross_kv])
            rows.audio_lengths.fill_(len(states))
            rows.key_bias[: len(states)] = 0 if window.sizes is None else window.sizes.float().log()
            rows.key_bias[len(states) :] = -math.inf
        self._windows += windows
        if self._decoder.kernels.reads_unfilled_slots:  # Masked positions still enter a product, so none may be NaN.
            buffers.self_kv[:, slots].zero_()
        self.truncate(slots)
        return slots

    @torch.inference_mode()
    def free(self, slot: int) -> None:
        """Let a window leave. The last one moves into its slot."""
        last = len(self) - 1
        if slot != last:
            self._move(last, self._buffers, slot)
            self._windows[slot] = self._windows[last]
        self._buffers.rows.active[last] = False
        del self._windows[last]

    @torch.inference_mode()
    def truncate(self, slots: slice, length: int = 0) -> None:
        """Forget all but the first `length` tokens of each row."""
        rows = self._buffers.rows[slots]
        rows.active.fill_(True)
        rows.starts.clamp_(max=length)
        rows.origins[..., length:] = self._row_numbers(slots)[..., None]

    @torch.inference_mode()
    def prefill(self, slots: slice, prompts: Sequence[Sequence[int]], probes: Sequence[int] = ()) -> Tensor:
        """Start each of `slots` anew with one prompt, of any length, in one pass.

        Returns:
            The logits `[1, slots, vocab_size]` after each prompt. With `probes`, a second plane has those after the
            token at that index of each prompt.
        """
        lengths = [len(prompt) for prompt in prompts]
        rows = self._buffers.rows[slots]
        if len(prompts) != len(rows.active) or min(lengths) == 0:
            raise DataError(f"Each of the {len(rows.active)} windows needs a prompt of at least one token.")
        padded = torch.tensor([[*prompt, *[0] * (max(lengths) - len(prompt))] for prompt in prompts])
        self._check(padded, 0)
        self.truncate(slots)
        x = self._decode(upload(padded, self.device), self._caches(slots, first_beams=True))
        at = upload(torch.tensor([[length - 1 for length in lengths], *([probes] if probes else [])]), self.device)
        rows.starts.copy_(at[0, :, None] + 1)
        if self.beams > 1:  # The prompt is stored once, in the slot's first row.
            rows.origins.copy_(torch.where(self._filled(rows), rows.origins[:, :1], rows.origins))
        return self._decoder.logits(x[torch.arange(len(prompts), device=self.device), at])

    @torch.inference_mode()
    def step(self) -> Tensor:
        """Add `tokens` to the `stepped` slots, with no wait for the host.

        Returns:
            The next logits `[slots, beams, vocab_size]`, which the next step may overwrite.
        """
        return self._recorded(self.stepped.stop)()

    def last_queries(self, layers: Iterable[int]) -> Tensor:
        """A copy of some layers' cross-attention queries in the last step: `[rows, layers, width]`."""
        return torch.cat([self._queries[self.stepped.stop][layer] for layer in layers], 1)

    @torch.inference_mode()
    def capture(self, size: int) -> Tensor | None:
        """Capture the step over `size` slots. If it is a graph, gives the tensor that it writes its logits to."""
        self._recorded(size)
        return self._graph_logits.get(size)

    def _recorded(self, size: int) -> Callable[[], Tensor]:
        if size not in self._steps:
            if len(self._steps) >= _RECORDED_STEPS and self.graphs is None:
                self._steps.clear()
                self._queries.clear()
            self._steps[size] = self._record(slice(0, size))
        return self._steps[size]

    def _decode(self, tokens: Tensor, caches: Caches, watch: Watch | None = None, until: int | None = None) -> Tensor:
        with varying_attention(self.device):
            return self._decoder(tokens, caches, watch, until)

    @torch.inference_mode()
    def reorder(self, slots: slice, parents: Tensor) -> None:
        """Let each beam continue the history of the beam of its slot that `parents [slots, beams]` names."""
        rows = self._buffers.rows[slots]
        inherited = rows.origins.take_along_dim(parents[..., None], 1)
        rows.origins.copy_(torch.where(self._filled(rows), inherited, rows.origins))

    @torch.inference_mode()
    def feed(self, slots: slice, tokens: Tensor, heads: Sequence[tuple[int, int]] = ()) -> tuple[Tensor, Tensor | None]:
        """Add given `tokens [rows, n]` in one pass: to each row of all slots, or to each slot's first row alone.

        Returns:
            The logits `[rows, n, vocab_size]` after each token and, for the `(layer, head)` pairs in `heads`, the
            cross-attention scores before the softmax, `[rows, len(heads), n, audio_positions]`.
        """
        windows = self._windows[slots]
        starts = self._buffers.rows.starts[slots]
        first_beams = len(tokens) == len(windows)
        if tokens.dim() != 2 or not tokens.numel() or not (first_beams or len(tokens) == len(self) * self.beams):
            raise DataError(f"The tokens must have the shape [{starts.numel()}, n], not {list(tokens.shape)}.")
        self._check(tokens, int(starts.max()))
        scores: dict[tuple[int, int], Tensor] = {}

        def watch(layer: int, q: Tensor) -> None:
            if chosen := [head for index, head in heads if index == layer]:
                by_window = zip(windows, q.chunk(len(windows)), strict=True)
                found = [w.unmerge(self._decoder.cross_scores(layer, own, w.states, chosen), 3) for w, own in by_window]
                scores.update(zip(((layer, head) for head in chosen), torch.cat(found).unbind(1), strict=True))

        x = self._decode(upload(tokens.long(), self.device), self._caches(slots, first_beams), watch)
        starts += tokens.shape[1]
        return self._decoder.logits(x), torch.stack([scores[pair] for pair in heads], 1) if heads else None

    @torch.inference_mode()
    def queries(self, slot: int, layers: Collection[int], tokens: list[int]) -> Tensor:
        """Read `tokens` in place of a slot's text. Gives some layers' cross-attention queries `[layers, n, width]`."""
        slots = slice(slot, slot + 1)
        read = torch.tensor([tokens])
        self._check(read, 0)
        self.truncate(slots)
        queries: dict[int, Tensor] = {}
        self._decode(upload(read, self.device), self._caches(slots, True), queries.__setitem__, max(layers))
        return torch.cat([queries[layer] for layer in layers])

    @torch.inference_mode()
    def hear_parts(self, slot: int, token: int, parts: Sequence[tuple[int, int]]) -> Tensor:
        """The logits `[len(parts), vocab_size]` after `token` alone, with only one range of audio positions heard."""
        slots = slice(slot, slot + 1)
        rows = self._buffers.rows[slots]
        window = self._windows[slot]
        count = len(window.states)
        sizes = torch.ones(count, device=self.device) if window.sizes is None else window.sizes
        positions = sizes.cumsum(0) - sizes
        tokens = upload(torch.tensor([[token]]), self.device)
        states = []
        for start, end in parts:
            self.truncate(slots)
            bias = rows.key_bias.clone()
            bias[0, :count] += _UNHEARD * ((positions < start) | (positions >= end))
            caches = dataclasses.replace(self._caches(slots, True), merged=MergedKeys(rows.audio_lengths, bias))
            states.append(self._decode(tokens, caches)[0].clone())
        return self._decoder.logits(torch.cat(states))

    def _caches(self, slots: slice, first_beams: bool = False) -> Caches:
        """What a pass over `slots` uses. `origins` count rows from slot 0, so a pass over beams starts there."""
        buffers = self._buffers
        rows = buffers.rows[slots]
        beams = 1 if first_beams else self.beams
        return Caches(
            self_kv=buffers.self_kv[:, slots, :beams].flatten(1, 2).unbind(),
            cross_kv=[cache[slots] for cache in buffers.cross_kv],
            starts=rows.starts[:, :beams].flatten().contiguous(),
            origins=None if beams == 1 else rows.origins,
            active=rows.active,
            merged=MergedKeys(rows.audio_lengths, rows.key_bias) if self._merging else None,
        )

    def _record(self, slots: slice) -> Callable[[], Tensor]:
        decoder = self._decoder
        tokens = self.tokens[slots].view(-1, 1)
        caches = self._caches(slots)
        size = (-1, self.beams, decoder.shape.vocab_size)
        device = self.device
        queries = self._queries[slots.stop] = {}

        def forward() -> Tensor:  # Running it twice changes nothing, so it can be warmed up.
            with varying_attention(device):
                return decoder.logits(decoder(tokens, caches, queries.__setitem__)).view(size)

        replay: Callable[[], Tensor] = forward
        if self.graphs is not None:
            if graph := self.graphs.capture(forward, warm_up=True):
                replay = graph.replay
                self._graph_logits[slots.stop] = graph.result
        else:  # A backend records only its own kernels, so it would leave out the sums over ranks.
            replay = decoder.kernels.capture(forward) if decoder.ranks.size == 1 else forward

        def step() -> Tensor:
            logits = replay()
            caches.starts.add_(1)
            return logits

        return step

    def _move(self, source: int, buffers: _Buffers, target: int) -> None:
        held = self._buffers
        for old, new in zip(held.cross_kv, buffers.cross_kv, strict=True):
            new[target] = old[source]
        filled = None if self._decoder.kernels.reads_unfilled_slots else int(held.rows.starts[source].max())
        buffers.self_kv[:, target, ..., :filled, :] = held.self_kv[:, source, ..., :filled, :]
        buffers.rows[target].copy_(held.rows[source])
        buffers.rows.origins[target] += (target - source) * self.beams

    def _row_numbers(self, slots: slice) -> Tensor:
        return torch.arange(slots.start * self.beams, slots.stop * self.beams, device=self.device).view(-1, self.beams)

    def _filled(self, rows: _Rows) -> Tensor:
        return torch.arange(rows.origins.shape[2], device=self.device) < rows.starts[..., None]

    def _check(self, tokens: Tensor, before: int) -> None:
        shape = self._decoder.shape
        length = before + tokens.shape[1]
        if length > shape.text_positions:
            raise DataError(
                f"A sequence of {length} tokens is too long: this model holds at most {shape.text_positions}."
            )
        low = int(tokens.min())
        high = int(tokens.max())
        if low < 0 or high >= shape.vocab_size:
            raise DataError(f"Token {low if low < 0 else high} is outside the vocabulary, 0 to {shape.vocab_size - 1}.")
