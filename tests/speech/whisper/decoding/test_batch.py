import itertools

import pytest
import torch

from shardwright.speech.whisper.decoding.batch import SearchBatch
from tests.speech.whisper.requests import (
    MIXTURE,
    PROMPTS,
    decode,
    finish,
    mixture,
    results_alone,
    running,
    same_results,
)
from tests.speech.whisper.toy import toy_engine, toy_features

FEATURES = toy_features(4)


@pytest.fixture(scope="module")
def alone():
    engine = toy_engine()
    return results_alone(engine, mixture(engine, FEATURES))


@pytest.mark.parametrize("compile", [False, True])
def test_searches_with_different_options_that_join_in_turn_each_give_what_they_give_alone(alone, compile):
    engine = toy_engine(batch_size=len(MIXTURE), compile=compile)
    requests = list(mixture(engine, FEATURES))
    together = set()
    while not all(request.done for request in requests):
        engine._scheduler.step()
        together.add(len(running(engine)))
    assert max(together) > len(MIXTURE) / 2
    assert same_results(finish(engine, *requests), alone)


@torch.inference_mode()
def test_searches_with_different_options_that_are_admitted_at_once_each_give_what_they_give_alone(alone):
    """As on a GPU, where the encoder takes many windows."""
    engine, found = toy_engine(), {}
    searches = [request.searches[0] for request in mixture(engine, FEATURES)]
    for kind, alike in itertools.groupby(searches, lambda search: search.kind):
        batch = SearchBatch(engine.model.runtime, engine.model.assets.vocabulary, *kind)
        batch.admit(list(alike))
        while batch.searches:
            for slot in batch.step():
                search = batch.searches[slot]
                found[search] = search.result(*batch.outcome(slot)[:2])
                batch.free(slot)
    assert same_results([found[search] for search in searches], alone)


def test_a_slot_keeps_nothing_of_the_search_that_it_held_before(alone):
    for options, window, prompt, expected in zip(MIXTURE, itertools.cycle(FEATURES), itertools.cycle(PROMPTS), alone):
        assert same_results(decode(toy_engine(), window[None], [prompt], **options), [expected])
