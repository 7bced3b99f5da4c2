import itertools

import pytest
import torch

from shardwright.speech.whisper.decoding.batch import SearchBatch
from shardwright.speech.whisper.decoding.search import Search
from tests.speech.whisper.requests import (
    MIXTURE,
    PROMPTS,
    decode,
    endless_engine,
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


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("options", [{}, {"timestamps": True}, {"temperature": 0.7}], ids=str)
@torch.inference_mode()
def test_a_draft_changes_no_result_and_saves_the_steps_that_it_has_right(compile, options):
    engine = endless_engine(compile=compile)
    context = engine.model.context({"temperature": 0.0, "timestamps": False, "max_new_tokens": 8, **options})

    def run(draft):
        batch = SearchBatch(engine.model.runtime, engine.model.assets.vocabulary, 1, False)
        search = Search(context=context, features=FEATURES[0].detach, language="en", draft=draft)
        batch.admit([Search(context=context, features=FEATURES[1].detach, language="en"), search])
        left = 8 - int(batch._state.step[1])
        while 1 not in batch.step():
            pass
        return search.result(*batch.outcome(1)[:2]), left

    plain, _ = run([])
    right = plain.tokens
    drafts = [[], [7], right[:3], [*right[:3], 7, *right[4:]], [*right, 7, 7]]
    results, steps = zip(*map(run, drafts), strict=True)
    assert same_results(results, [plain] * len(drafts))
    assert steps == (7, 7, 4, 4, 0)
