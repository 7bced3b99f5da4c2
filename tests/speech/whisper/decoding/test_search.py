"""The tensor searches against plain ones, written with lists over the stock model."""

import itertools
import math

import pytest
import torch

from shardwright import ModelError
from shardwright.speech.options import TranscribeOptions
from shardwright.speech.whisper.decoding.decoders import Hypothesis
from shardwright.speech.whisper.decoding.search import Search
from tests.speech.whisper import heard, toy
from tests.speech.whisper.requests import Windows, decode, finish
from tests.speech.whisper.toy import END, FIRST, toy_engine, toy_features, toy_model

FEATURES = toy_features(4)
RAGGED = [("en", []), ("de", [9, 8, 7]), ("fr", list(range(30, 49))), ("de", [])]
RULES = [
    {"timestamps": False},
    {"timestamps": True},
    {"timestamps": True, "max_initial_timestamp": 0.0, "suppress_blank": False, "suppress_tokens": list(range(200))},
    {"timestamps": True, "repetition_penalty": 1.5},
    {"timestamps": False, "repetition_penalty": 0.4, "no_repeat_ngram_size": 3, "max_new_tokens": 14},
    {"timestamps": False, "no_repeat_ngram_size": 1},
]


@pytest.fixture(scope="module")
def model():
    return toy_model()


@pytest.fixture(scope="module")
def engine(model):
    return toy_engine(model)


def ragged_prompts(engine, timestamps):
    return [engine.model.assets.vocabulary.prompt(code, "transcribe", timestamps, context) for code, context in RAGGED]


def plain_logprobs(model, states, prompt, tokens, options):
    logits = model(encoder_outputs=(states[None],), decoder_input_ids=torch.tensor([prompt + tokens])).logits[0, -1]
    text, times = [t for t in tokens if t < END], [t for t in tokens if t >= FIRST]
    banned = {t for t in options.suppress_tokens if t >= 0} | set(
        toy.NON_SPEECH if -1 in options.suppress_tokens else []
    )
    if not tokens and options.suppress_blank:
        banned |= {toy.SPACE, END}
    for token in set(text):
        logits[token] *= options.repetition_penalty ** (1 if logits[token] < 0 else -1)
    if n := options.no_repeat_ngram_size:
        grams = [text[i : i + n] for i in range(len(text) - n + 1)]
        banned |= {gram[-1] for gram in grams if gram[:-1] == text[len(text) - n + 1 :]}
    if options.timestamps:
        banned.add(toy.NO_TIMESTAMPS)
        closing = len(tokens) > 1 and tokens[-2] < FIRST <= tokens[-1]
        if not tokens:
            banned |= set(range(toy.SIZE)) - set(range(FIRST, FIRST + round(options.max_initial_timestamp * 50) + 1))
        elif closing:
            banned |= set(range(times[-1])) - {END}
        else:
            banned |= set(range(FIRST, toy.SIZE if tokens[-1] >= FIRST else times[-1] + 1))
    logits[list(banned)] = -math.inf
    if options.timestamps and logits[FIRST:].logsumexp(0) > logits[:FIRST].max():
        logits[:FIRST] = -math.inf
    return logits.log_softmax(0).tolist()


def plain_search(model, states, prompt, options):
    """Beam search, which with one beam is greedy. Gives the best tokens and their summed log-probability."""
    width, wanted = options.beam_size, round(options.beam_size * options.patience)
    beams, ended = [([], 0.0)], []
    for _ in range(min(options.max_new_tokens or 224, 40 - len(prompt))):
        candidates = [
            (tokens, token, total + logprob)
            for tokens, total in beams
            for token, logprob in enumerate(plain_logprobs(model, states, prompt, tokens, options))
            if logprob > -math.inf
        ]
        beams = []
        for tokens, token, total in sorted(candidates, key=lambda candidate: -candidate[2]):
            if token != END:
                beams.append(([*tokens, token], total))
            elif len(ended) < wanted:
                ended.append((tokens, total))
            if len(beams) == width:
                break
        if len(ended) == wanted:
            break
    alpha = options.length_penalty
    return max(
        ended + beams[: max(0, width - len(ended))],
        key=lambda beam: beam[1] / (max(len(beam[0]), 1) if alpha is None else ((5 + len(beam[0])) / 6) ** alpha),
    )


@pytest.mark.parametrize(
    "options",
    [
        *RULES,
        *({**rules, "beam_size": 3} for rules in RULES),
        {"timestamps": True, "beam_size": 3, "patience": 2.0, "length_penalty": 0.3, "check_every": 5},
        {"timestamps": False, "beam_size": 4, "patience": 0.5, "check_every": 3},
        {"timestamps": True, "check_every": 7},
    ],
    ids=lambda options: ",".join(name for name, value in options.items() if value),
)
def test_a_batch_with_ragged_prompts_gives_what_a_plain_search_gives_for_each_window(model, engine, options):
    prompts, states = ragged_prompts(engine, options["timestamps"]), model.model.encoder(FEATURES)[0]
    engines = (engine, toy_engine(model, compile=False))  # Each has its own filters.
    for window, results in enumerate(zip(*(decode(e, FEATURES, RAGGED, **options) for e in engines), strict=True)):
        tokens, total = plain_search(model, states[window], prompts[window], TranscribeOptions(**options))
        for result in results:
            assert result.tokens == tokens
            assert result.avg_logprob == pytest.approx(total / (len(tokens) + 1), abs=1e-3)


def test_the_toy_model_ends_at_many_lengths_and_pairs_timestamps(engine):
    lengths = {len(tokens) for tokens in engine.generate(toy_features(12), "en")}
    assert min(lengths) < 15
    assert len(lengths) > 3
    timed = engine.generate(toy_features(12), "en", timestamps=True)
    assert any(min(pair) >= FIRST for tokens in timed for pair in itertools.pairwise(tokens))


def test_only_sound_text_that_runs_out_of_room_counts_as_overflowing(engine):
    rooms = (9, 9, 1, 1)
    prompts = [("en", list(range(30, 65 - room))) for room in rooms]
    lenient = {"logprob_threshold": None}
    results = decode(engine, FEATURES, prompts, **lenient)
    full = [len(result.tokens) == room for room, result in zip(rooms, results, strict=True)]
    assert [result.overflowed for result in results] == full
    assert set(full) == {False, True}
    for options in ({"max_new_tokens": 1}, {"compression_ratio_threshold": 0.0}):
        assert not any(result.overflowed for result in decode(engine, FEATURES, prompts, **lenient, **options))


def test_no_speech_is_read_at_the_start_token_wherever_it_stands(model, engine):
    prompts = ragged_prompts(engine, True)
    results = decode(engine, FEATURES, RAGGED, timestamps=True)
    for features, prompt, result in zip(FEATURES, prompts, results, strict=True):
        logits = model(input_features=features[None], decoder_input_ids=torch.tensor([prompt])).logits[0]
        expected = logits[prompt.index(toy.START)].softmax(0)[toy.NO_SPEECH]
        assert result.no_speech_prob == pytest.approx(float(expected), rel=1e-2)


def test_samples_depend_on_the_seed_and_not_on_the_batch(engine):
    sample = {"language": "en", "temperature": 1.0, "best_of": 2}
    together = engine.generate(FEATURES, **sample)
    assert together == [engine.generate(features, **sample)[0] for features in FEATURES]
    assert together != engine.generate(FEATURES, seed=1, **sample)


def test_the_best_of_many_samples_is_likelier_than_one(engine):
    one, many = (decode(engine, FEATURES, RAGGED, temperature=1.5, best_of=count) for count in (1, 16))
    assert sum(result.avg_logprob for result in many) > sum(result.avg_logprob for result in one)


def test_only_the_windows_below_a_threshold_are_retried(engine):
    first = decode(engine, FEATURES, RAGGED)
    threshold = sorted(result.avg_logprob for result in first)[2]
    thresholds = {"logprob_threshold": threshold, "compression_ratio_threshold": None}
    finish(engine, again := Windows(engine, FEATURES, RAGGED, temperature=(0, 0.4), **thresholds))
    assert [search.temperature for search in again.searches] == [
        0.4 * (result.avg_logprob < threshold) for result in first
    ]
    repetitive = Windows(engine, FEATURES, RAGGED, temperature=(0, 0.2, 0.6), compression_ratio_threshold=0.0)
    finish(engine, repetitive)
    assert {search.temperature for search in repetitive.searches} == {0.6}


def test_a_window_taken_for_silence_is_not_retried(engine):
    options = {"temperature": (0, 0.4), "logprob_threshold": 0.0, "no_speech_threshold": 0.0}
    assert {result.temperature for result in decode(engine, FEATURES, RAGGED, **options)} == {0.0}


@pytest.mark.parametrize("search", [{}, {"beam_size": 3}, {"temperature": 0.5}], ids=str)
def test_features_that_are_not_finite_are_an_error_and_not_text(engine, search):
    with pytest.raises(ModelError, match="not finite"):
        engine.generate(torch.full((1, 10, 300), math.nan), "en", **search)


@pytest.mark.parametrize(
    ("attempts", "kept"),
    [([(-1.2, 1), (-0.1, 9), (-1.1, 1), (-3, 1)], 2), ([(-0.1, 9), (-0.3, 4), (-0.2, 6), (-0.2, 5)], 1)],
    ids=["unlikely", "all loop"],
)
def test_if_every_attempt_fails_the_likeliest_that_does_not_loop_is_kept(monkeypatch, attempts, kept):
    def answer(search, *_):
        logprob, ratio = attempts[search.attempt]
        return heard.result([search.attempt], avg_logprob=logprob, compression_ratio=ratio)

    monkeypatch.setattr(Search, "result", answer)
    (found,) = decode(toy_engine(), toy_features(1), temperature=(0, 0.2, 0.4, 1))
    assert found.tokens == [kept]


@pytest.mark.parametrize(("tokens", "overflowed"), [(list(range(40, 76)), True), ([64] * 36, False)])
def test_a_full_window_overflows_however_unlikely_its_text_unless_it_loops(tokens, overflowed):
    search = Search(context=toy_engine().model.context({"timestamps": False}), features=None, language="en")
    assert search.result([Hypothesis(tokens, -99.0)], 0.0).overflowed == overflowed
