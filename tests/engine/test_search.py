"""The tensor searches against plain ones, written with lists over the stock model."""

import itertools
import math

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from shardwright import ModelError, OptionError
from shardwright.engine.choosers import Beams, Independent
from shardwright.engine.filters import Filters, banned_by_phase
from shardwright.engine.options import TranscribeOptions
from shardwright.engine.search import Encoded, Search
from tests.engine import toy
from tests.engine.toy import END, FIRST, toy_engine, toy_features, toy_model

FEATURES = toy_features(4)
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


def decode(engine, prompts, features=FEATURES, **options):
    search = Search(engine._runtime, engine._vocabulary, TranscribeOptions(**{"temperature": 0.0, **options}))
    with torch.inference_mode():
        return search.decode(Encoded(engine._runtime, features), prompts, [0] * len(prompts))


def ragged_prompts(engine, timestamps):
    contexts = [[], [9, 8, 7], list(range(30, 49)), []]
    languages = ["en", "de", "fr", "de"]
    return [
        engine._vocabulary.prompt(*row)
        for row in zip(languages, ["transcribe"] * 4, [timestamps] * 4, contexts, strict=True)
    ]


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
    for window, result in enumerate(decode(engine, prompts, **options)):
        tokens, total = plain_search(model, states[window], prompts[window], TranscribeOptions(**options))
        assert result.tokens == tokens
        assert result.avg_logprob == pytest.approx(total / (len(tokens) + 1), abs=1e-3)


def test_the_toy_model_ends_at_many_lengths_and_pairs_timestamps(engine):
    lengths = {len(tokens) for tokens in engine.generate(toy_features(12), "en")}
    assert min(lengths) < 15 and len(lengths) > 3
    timed = engine.generate(toy_features(12), "en", timestamps=True)
    assert any(min(pair) >= FIRST for tokens in timed for pair in itertools.pairwise(tokens))


def test_only_sound_text_that_runs_out_of_room_counts_as_overflowing(engine):
    prompts = [[toy.PREVIOUS, *range(30, 62 + extra), toy.START] for extra in (0, 0, 5, 5)]
    lenient = {"logprob_threshold": None}
    results = decode(engine, prompts, **lenient)
    full = [len(prompt) + len(result.tokens) == 40 for prompt, result in zip(prompts, results, strict=True)]
    assert [result.overflowed for result in results] == full and set(full) == {False, True}
    for options in ({"max_new_tokens": 1}, {"compression_ratio_threshold": 0.0}):
        assert not any(result.overflowed for result in decode(engine, prompts, **lenient, **options))


def test_a_later_segment_opened_before_the_owed_time_cannot_be_left_empty(engine):
    options, logits = TranscribeOptions(timestamps=True), torch.zeros(3, toy.SIZE)
    logits[:, END] = 20
    banned = banned_by_phase(engine._vocabulary, options, "cpu")
    filters, may_end = Filters(engine._vocabulary, options, banned, 3, 9, FIRST + torch.tensor([59, 60, 61])), []
    for token in (FIRST, 64, FIRST + 60, FIRST + 60, 64):
        filters.record(torch.full((3,), token))
        may_end.append(filters.apply(logits)[:, END].isfinite().tolist())
    assert may_end == [[True] * 3] * 3 + [[True, True, False], [True] * 3]


def test_no_speech_is_read_at_the_start_token_wherever_it_stands(model, engine):
    prompts = ragged_prompts(engine, True)
    for features, prompt, result in zip(FEATURES, prompts, decode(engine, prompts, timestamps=True), strict=True):
        logits = model(input_features=features[None], decoder_input_ids=torch.tensor([prompt])).logits[0]
        expected = logits[prompt.index(toy.START)].softmax(0)[toy.NO_SPEECH]
        assert result.no_speech_prob == pytest.approx(float(expected), rel=1e-2)


def test_samples_follow_the_tempered_distribution(engine):
    options, rows = TranscribeOptions(timestamps=False, suppress_tokens=[7]), 4000
    logits = torch.full((rows, toy.SIZE), -40.0)
    logits[:, [7, 10, 11, 300]] = torch.tensor([9.0, 0.0, -0.5, -1.0])
    filters = Filters(engine._vocabulary, options, banned_by_phase(engine._vocabulary, options, "cpu"), rows, 1)
    draws = torch.arange(0.5, rows, dtype=torch.float64)[None] / rows
    tokens, _ = Independent(filters, torch.ones(rows, dtype=torch.bool), 1, 1, END, 0.5, draws)(logits)
    shares = torch.bincount(tokens)[[10, 11, 300]] / rows
    assert torch.allclose(shares, torch.tensor([0.0, -1.0, -2.0]).softmax(0), atol=1e-3)


def test_samples_depend_on_the_seed_and_not_on_the_batch(engine):
    sample = {"language": "en", "temperature": 1.0, "best_of": 2}
    together = engine.generate(FEATURES, **sample)
    assert together == [engine.generate(features, **sample)[0] for features in FEATURES]
    assert together != engine.generate(FEATURES, seed=1, **sample)


def test_the_best_of_many_samples_is_likelier_than_one(engine):
    prompts = ragged_prompts(engine, False)
    one, many = (decode(engine, prompts, temperature=1.5, best_of=count) for count in (1, 16))
    assert sum(result.avg_logprob for result in many) > sum(result.avg_logprob for result in one)


def test_only_the_windows_below_a_threshold_are_retried(engine):
    prompts = ragged_prompts(engine, False)
    first = decode(engine, prompts)
    threshold = sorted(result.avg_logprob for result in first)[2]
    again = decode(engine, prompts, temperature=(0, 0.4), logprob_threshold=threshold, compression_ratio_threshold=None)
    assert [result.temperature for result in again] == [0.4 * (result.avg_logprob < threshold) for result in first]
    repetitive = decode(engine, prompts, temperature=(0, 0.2, 0.6), compression_ratio_threshold=0.0)
    assert {result.temperature for result in repetitive} == {0.6}


def test_a_window_taken_for_silence_is_not_retried(engine):
    options = {"temperature": (0, 0.4), "logprob_threshold": 0.0, "no_speech_threshold": 0.0}
    assert {result.temperature for result in decode(engine, ragged_prompts(engine, False), **options)} == {0.0}


@pytest.mark.parametrize("kind", ["greedy", "sampling", "beams"])
def test_choosing_reads_nothing_on_the_host_and_rebinds_no_state(engine, kind):
    """Fake tensors have no values to read; and a CUDA graph would not replay a Python assignment."""
    options = TranscribeOptions(timestamps=True, repetition_penalty=1.2, no_repeat_ngram_size=3)
    banned = banned_by_phase(engine._vocabulary, options, "cpu")
    with FakeTensorMode() as mode:
        filters = Filters(
            engine._vocabulary, options, mode.from_tensor(banned), 6, 9, torch.zeros(6, dtype=torch.int64)
        )
        common = (filters, torch.ones(2, dtype=torch.bool), 3, 9, END)
        draws = torch.rand(9, 6, dtype=torch.float64) if kind == "sampling" else None
        chooser = Beams(*common, 3) if kind == "beams" else Independent(*common, 0.5, draws)
        before = [dict(vars(part)) for part in (chooser, filters)]
        tokens, _ = chooser(torch.empty(6, toy.SIZE))
    assert tokens.shape == (6,)
    for part, state in zip((chooser, filters), before, strict=True):
        assert all(value is state[name] for name, value in vars(part).items())


@pytest.mark.parametrize("search", [{}, {"beam_size": 3}, {"temperature": 0.5}], ids=str)
def test_features_that_are_not_finite_are_an_error_and_not_text(engine, search):
    with pytest.raises(ModelError, match="not finite"):
        engine.generate(torch.full((1, 10, 300), math.nan), "en", **search)


@pytest.mark.parametrize(("tokens", "message"), [([END], "end token"), ([toy.SIZE], "ids end at 417")])
def test_tokens_that_cannot_be_suppressed_are_refused(engine, tokens, message):
    with pytest.raises(OptionError, match=message):
        engine.generate(FEATURES, suppress_tokens=tokens)
