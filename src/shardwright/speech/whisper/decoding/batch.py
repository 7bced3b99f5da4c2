"""The searches that take their steps together."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwright.speech.kernels.native.backend import NativeKernels
from shardwright.speech.model import Probabilities, likeliest
from shardwright.speech.whisper.decoding.decoders import BeamSearchDecoder, GreedyDecoder, SamplingDecoder, TokenDecoder
from shardwright.speech.whisper.decoding.filters import FILTERS, Filters, LogitFilter, RepetitionRules, TimestampRules
from shardwright.speech.whisper.decoding.fused_filters import FusedFilters, greedy_chooser
from shardwright.speech.whisper.decoding.search import Outcome, Search
from shardwright.speech.whisper.decoding.state import SearchState
from shardwright.speech.whisper.model import Runtime
from shardwright.speech.whisper.model.graphs import Graph, bucket_size
from shardwright.speech.whisper.model.vocabulary import WhisperVocabulary

# A GPU runs ahead of the host until it is asked which searches are over. A CPU has nothing to run ahead of.
_CHECK_EVERY = {"cuda": 8, "cpu": 1}

_Needs = tuple[type[TokenDecoder], frozenset[type[LogitFilter]]]
# By whether the searches have beams. A filter leaves alone those that do not ask for it, as sampling does at 0.
_GRAPHED: dict[bool, tuple[_Needs, ...]] = {
    False: ((GreedyDecoder, frozenset([TimestampRules])), (SamplingDecoder, frozenset(FILTERS))),
    True: ((BeamSearchDecoder, frozenset([TimestampRules])), (BeamSearchDecoder, frozenset(FILTERS))),
}


class SearchBatch:
    """Searches of `width` rows each, in any mixture of options: all with beams, or all without.

    Attributes:
        searches: The one in each slot.
    """

    def __init__(self, runtime: Runtime, vocabulary: WhisperVocabulary, width: int, uses_beams: bool) -> None:
        self.searches: list[Search] = []
        self._runtime = runtime
        self._vocabulary = vocabulary
        self._uses_beams = uses_beams
        self._slots = runtime.slots(width)
        self._state = self._new_state()
        self._choose: Callable[[Tensor], None] | None = None
        self._recorded: dict[int, dict[_Needs, Callable[[Tensor], None]]] = {}

    def prepare(self, windows: int) -> None:
        """Make room for so many windows, and capture every graph that they can need."""
        self._slots.reserve(windows)
        self._grow_state()
        for size in sorted({bucket_size(count) for count in range(1, windows + 1)}, reverse=True):
            self._graphs_for(size)  # The largest first, so that the others fit into its memory.

    def release(self) -> None:
        """Give up the caches and graphs for good."""
        for owner in (self._slots, self):
            vars(owner).clear()

    def _grow_state(self) -> None:
        if len(self._state.step) < self._slots.capacity:
            held = self._state
            used = len(self.searches)
            self._state = self._new_state()
            self._state[:used].copy_(held[:used])
            self._recorded.clear()
            self._choose = None

    def admit(self, searches: Sequence[Search]) -> None:
        """Give each search a slot, and its first token."""
        if new := [search for search in searches if search.encoded is None]:
            features = torch.stack([search.features() for search in new])
            for search, encoded in zip(new, self._runtime.encode(features), strict=True):
                search.encoded = encoded
        slots = self._slots.add([search.encoded for search in searches if search.encoded is not None])
        self._grow_state()
        self.searches += searches
        self._choose = None
        if not all(search.language for search in searches):
            self._detect_languages(slots)

        prompts = [search.prompt for search in searches]
        starts = [prompt.index(self._vocabulary.start) for prompt in prompts]
        logits, at_start = self._slots.prefill(slots, prompts, starts)
        for slot, search in enumerate(searches, slots.start):
            search.begin(self._state[slot])
        self._state.no_speech_prob[slots] = at_start.softmax(1)[:, self._vocabulary.no_speech]
        self._chooser(slots, _needs(searches))(logits[:, None])
        for slot, search in enumerate(searches, slots.start):
            # A GPU replays a few steps sooner than it runs one pass that is not recorded.
            if search.draft and search.width == 1 and self._runtime.device.type == "cpu":
                self._check_draft(slice(slot, slot + 1), search)

    def _check_draft(self, slot: slice, search: Search) -> None:
        """Read the draft in one pass, and take the steps that this gives for as long as they choose its tokens."""
        slots = self._slots
        draft = search.draft[: search.max_tokens]

        def agrees(index: int) -> bool:
            return bool(slots.active[slot]) and draft[index : index + 1] == [int(slots.tokens[slot])]

        if not agrees(0):
            return
        logits, _ = slots.feed(slot, torch.tensor([draft]))
        choose = self._chooser(slot, _needs([search]))
        taken = 0
        while agrees(taken):
            choose(logits[:, taken, None])
            taken += 1
        if slots.active[slot]:
            slots.truncate(slot, len(search.prompt) + taken)

    def _detect_languages(self, slots: slice) -> None:
        searches = self.searches[slots]
        (logits,) = self._slots.prefill(slots, [[self._vocabulary.start]] * len(searches))
        for search, probabilities in zip(searches, self._probabilities(logits), strict=True):
            if search.language is None:
                probabilities = search.context.narrowed(probabilities)
                search.language = likeliest(probabilities)
                search.on_language(probabilities)

    def step(self) -> list[int]:
        """Choose a token for each row, or a few on a GPU. Gives the slots that have finished, the last one first."""
        if self._choose is None:
            if self._runtime.device.type == "cpu" and not self._slots.active.any():  # They ended as they began.
                return list(reversed(range(len(self.searches))))
            self._choose = self._step_chooser()
        default = _CHECK_EVERY[self._runtime.device.type]
        for _ in range(min(search.context.options.check_every or default for search in self.searches)):
            self._choose(self._slots.step())
            self._keep_queries()
        active = self._slots.active[: len(self.searches)].tolist()
        return [slot for slot in reversed(range(len(active))) if not active[slot]]

    def _keep_queries(self) -> None:
        if keepers := [(slot, search) for slot, search in enumerate(self.searches) if search.keeps_queries]:
            queries = self._slots.last_queries(keepers[0][1].context.heads_by_layer)
            for slot, search in keepers:
                search.queries.append(queries[slot])

    def outcome(self, slot: int) -> Outcome:
        """What a finished slot found."""
        state = self._state[slot]
        decoder = BeamSearchDecoder if self._uses_beams else GreedyDecoder
        hypotheses = decoder.hypotheses(state, self._vocabulary.end)
        forced_pass = functools.partial(self._slots.queries, slot, self.searches[slot].context.heads_by_layer)
        return Outcome(hypotheses, float(state.no_speech_prob), forced_pass, functools.partial(self.languages_of, slot))

    def languages_of(self, slot: int, parts: Sequence[tuple[int, int]]) -> list[Probabilities]:
        """The probabilities of the languages for each range of a finished slot's audio positions."""
        heard = self._probabilities(self._slots.hear_parts(slot, self._vocabulary.start, parts))
        return list(map(self.searches[slot].context.narrowed, heard))

    def _probabilities(self, logits: Tensor) -> list[Probabilities]:
        languages = self._vocabulary.languages
        rows = logits[:, list(languages.values())].softmax(1).tolist()
        return [dict(zip(languages, row, strict=True)) for row in rows]

    def free(self, slot: int) -> None:
        """Let a search leave. The last one moves into its slot."""
        last = len(self.searches) - 1
        self._slots.free(slot)
        if slot != last:
            self._state[slot].copy_(self._state[last])
            self.searches[slot] = self.searches[last]
        del self.searches[last]
        self._choose = None

    def _new_state(self) -> SearchState:
        runtime = self._runtime
        slots = self._slots
        steps = runtime.shape.text_positions + 1
        return SearchState.zeros(slots.capacity, slots.beams, steps, self._vocabulary.size, runtime.device)

    def _chooser(self, slots: slice, needs: _Needs) -> Callable[[Tensor], None]:
        """What turns the logits of `slots` into the next step's input."""
        kind, needed = needs
        state = self._state[slots]
        caches = self._slots
        kernels = self._runtime.decoder.kernels
        inputs = caches.tokens[slots]
        filters: Filters
        if isinstance(kernels, NativeKernels) and RepetitionRules not in needed:
            filters = FusedFilters(self._vocabulary, state, needed, kernels)
            if kind is GreedyDecoder:
                return greedy_chooser(self._vocabulary, state, filters, caches.active[slots], inputs)
        else:
            filters = Filters(self._vocabulary, state, needed)
        decoder = kind(state, filters, caches.active[slots], self._vocabulary.end)

        def choose(logits: Tensor) -> None:
            tokens, parents = decoder(logits)
            inputs.copy_(tokens)
            if parents is not None:
                caches.reorder(slots, parents)

        return choose

    def _step_chooser(self) -> Callable[[Tensor], None]:
        slots = self._slots.stepped
        kind, filters = _needs(self.searches)
        for (served, applied), graph in self._graphs_for(slots.stop).items():
            if issubclass(served, kind) and filters <= applied:
                return graph
        return self._chooser(slots, (kind, filters))

    def _graphs_for(self, size: int) -> dict[_Needs, Callable[[Tensor], None]]:
        """Two choosers are captured with each step: one for the usual options, and one that serves any."""
        if (graphs := self._slots.graphs) is None:
            return {}
        if size not in self._recorded:
            self._recorded[size] = {}
            if (logits := self._slots.capture(size)) is not None:
                for needs in _GRAPHED[self._uses_beams]:
                    choose = functools.partial(self._chooser(slice(0, size), needs), logits)
                    if graph := graphs.capture(choose, warm_up=False):
                        self._recorded[size][needs] = functools.partial(_replay, graph, choose)
        return self._recorded[size]


def _replay(graph: Graph[None], recorded: object, logits: Tensor) -> None:
    """The logits are where they were at the capture. What was `recorded` owns tensors that the graph still uses."""
    graph.replay()


def _needs(searches: Sequence[Search]) -> _Needs:
    """The least that serves all of `searches`."""
    filters = frozenset(kind for kind in FILTERS if any(kind.is_needed(search.context.options) for search in searches))
    if searches[0].uses_beams:
        return BeamSearchDecoder, filters
    return SamplingDecoder if any(search.temperature for search in searches) else GreedyDecoder, filters
