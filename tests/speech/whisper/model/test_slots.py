import os
import subprocess
import sys

import pytest
import torch

from shardwright.errors import DataError
from shardwright.speech import devices
from shardwright.speech.kernels.reference import Kernels
from tests.marks import slow
from tests.speech.whisper.model.models import (
    PROMPTS,
    random_features,
    random_model,
    relative_error,
    rounded_model,
    runtime_of,
    search_error,
    started,
    step,
    stock_logits,
    turnover_error,
)


def prefilled(runtime, features, prompts, beams=1):
    slots, used = started(runtime, features, beams)
    slots.prefill(used, prompts)
    return slots


@pytest.mark.parametrize("beams", [1, 3])
def test_ragged_prompts_steps_and_reordered_beams_give_the_stock_logits(model, compile, beams):
    assert search_error(runtime_of(model, compile=compile), model, beams) < 1e-5


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.quick
def test_the_reference_kernels_give_the_stock_logits(model, beams, monkeypatch):
    monkeypatch.setattr(devices, "EagerKernels", Kernels)
    assert search_error(runtime_of(model), model, beams) < 1e-5


def test_bf16_and_fp16_stay_near_the_stock_logits(model, compile):
    assert search_error(runtime_of(model, dtype="bf16", compile=compile), model, 2) < 2e-2
    assert compile or search_error(runtime_of(model, dtype="fp16"), model, 2) < 3e-3


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "int8"},
        {"quantize": "int8", "dtype": "bf16"},
        {"quantize": "int4"},
        {"quantize": "int4", "group_size": 16, "quantize_scope": "all"},
    ],
    ids=str,
)
def test_a_quantised_model_gives_the_logits_of_its_rounded_weights(model, compile, options):
    runtime = runtime_of(model, compile=compile, **options)
    assert search_error(runtime, rounded_model(model, runtime), 2) < 3e-2


def test_an_untied_head_and_unequal_head_counts(compile):
    model = random_model(tie_word_embeddings=False, encoder_attention_heads=2, decoder_attention_heads=8)
    assert search_error(runtime_of(model, compile=compile), model) < 1e-5


@pytest.mark.parametrize("options", [{}, {"quantize": "int8"}], ids=str)
def test_slices_change_no_logit(model, compile, options):
    whole = runtime_of(model, compile=compile, **options)
    sliced = runtime_of(model, compile=compile, attention_slice=20, vocabulary_slice=50, **options)
    both = [started(runtime, random_features(model)) for runtime in (sliced, whole)]
    logits = [slots.prefill(used, PROMPTS) for slots, used in both]
    assert relative_error(*logits) < 1e-5


def test_feed_gives_every_logit_and_the_cross_attention_of_chosen_heads(compile):
    model, tokens = random_model(attn_implementation="eager"), torch.tensor([[4, 9, 2, 77, 1]] * 3)
    stock = model(input_features=random_features(model), decoder_input_ids=tokens, output_attentions=True)
    slots, used = started(runtime_of(model, compile=compile), random_features(model))
    first, scores = slots.feed(used, tokens[:, :3], [(1, 2), (0, 1), (1, 0)])
    assert relative_error(torch.cat([first, slots.feed(used, tokens[:, 3:])[0]], 1), stock.logits) < 1e-5
    expected = torch.stack([stock.cross_attentions[layer][:, head, :3] for layer, head in [(1, 2), (0, 1), (1, 0)]], 1)
    assert relative_error(scores.softmax(3), expected) < 1e-5


def test_prefill_gives_the_logits_at_the_probed_tokens(model, compile):
    slots, used = started(runtime_of(model, compile=compile), random_features(model), beams=2)
    _, probed = slots.prefill(used, PROMPTS, probes=[2, 0, 1])
    for features, prompt, index, ours in zip(random_features(model), PROMPTS, [2, 0, 1], probed, strict=True):
        assert relative_error(ours, stock_logits(model, features, prompt)[index]) < 1e-5


@pytest.mark.parametrize("options", [{}, {"dtype": "bf16"}, {"quantize": "int8"}, {"quantize": "int4"}], ids=str)
def test_a_short_window_is_the_same_alone_in_a_batch_and_after_a_long_or_broken_one(model, compile, options):
    runtime, features = runtime_of(model, compile=compile, **options), random_features(model)

    def logits(slots, windows, row):
        while len(slots):
            slots.free(0)
        slots.prefill(slots.add(runtime.encode(features[windows])), PROMPTS[windows])
        return [step(slots, [token] * len(slots))[row] for token in (4, 8)][-1]

    alone = logits(runtime.slots(), slice(1, 2), 0)
    used = prefilled(runtime, features * torch.nan, [[7] * 24] * 3)
    assert torch.equal(logits(used, slice(1, 2), 0), alone)
    # Our own kernels add in one order at any batch size. Those of torch do not.
    limit = 0 if compile else 2e-2 if options else 1e-5
    assert relative_error(logits(used, slice(None), 1), alone) <= limit


def test_two_sets_of_slots_do_not_share_caches_and_a_freed_slot_is_reused(model, compile):
    runtime, features = runtime_of(model, compile=compile), random_features(model)
    first = prefilled(runtime, features[:1], PROMPTS[:1])
    prefilled(runtime, features[2:], PROMPTS[2:])
    expected = stock_logits(model, features[0], [*PROMPTS[0], 6])[-1]
    assert relative_error(step(first, [6])[0, 0], expected) < 1e-5
    buffers = first._buffers
    first.free(0)
    first.add(runtime.encode(features[1:2]))
    assert first._buffers is buffers


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("kernels", ["reference", "eager", "native"])
def test_windows_keep_their_histories_while_others_join_and_leave(model, kernels, beams, monkeypatch):
    if kernels == "reference":
        monkeypatch.setattr(devices, "EagerKernels", Kernels)
    assert turnover_error(runtime_of(model, compile=kernels == "native"), model, beams) < 1e-5


def test_a_truncated_row_goes_on_from_its_first_tokens(model, compile):
    features = random_features(model, 1)
    slots = prefilled(runtime_of(model, compile=compile), features, PROMPTS[:1], beams=2)
    step(slots, [3, 4])
    slots.truncate(slice(0, 1), 2)
    for token, logits in zip((6, 7), step(slots, [6, 7])[0], strict=True):
        assert relative_error(logits, stock_logits(model, features[0], [*PROMPTS[0][:2], token])[-1]) < 1e-5


def test_steps_past_the_last_position_do_not_harm_the_other_rows(model, compile):
    slots = prefilled(runtime_of(model, compile=compile), random_features(model)[:2], [[7] * 23, [3]])
    logits = [step(slots, [5, 5]) for _ in range(4)][-1]
    assert relative_error(logits[1, 0], stock_logits(model, random_features(model)[1], [3, 5, 5, 5, 5])[-1]) < 1e-5


def test_bad_input_is_refused(model, compile):
    runtime = runtime_of(model, compile=compile)
    slots, used = started(runtime, random_features(model, 1))
    for call, message in [
        (lambda: runtime.encode(torch.zeros(1, 10, 100)), r"\[windows, 10, 150\], not \[1, 10, 100\]"),
        (lambda: slots.prefill(used, [[1] * 25]), "25 tokens is too long.*at most 24"),
        (lambda: slots.prefill(used, [[]]), "at least one token"),
        (lambda: slots.prefill(used, [[203]]), "Token 203 is outside the vocabulary"),
        (lambda: slots.feed(used, torch.ones(2, 1, dtype=torch.int64)), r"\[1, n\]"),
    ]:
        with pytest.raises(DataError, match=message):
            call()


CAPPED = """
from shardwright.common.cpu import instruction_set
from tests.speech.whisper.model.models import *
model = random_model()
for compile in (False, True):
    runtime = runtime_of(model, dtype=None, compile=compile)
    assert runtime.options.dtype == "fp32" and search_error(runtime, model, 2) < 1e-5
    for quantize in ("int8", "int4"):
        runtime = runtime_of(model, dtype=None, compile=compile, quantize=quantize)
        assert search_error(runtime, rounded_model(model, runtime), 2) < 3e-2
print(instruction_set(), type(runtime.decoder.kernels).__name__)
"""


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs x86-64")
@pytest.mark.parametrize(("cap", "path"), [("avx2", "avx2 NativeKernels"), slow("default", "None EagerKernels")])
def test_a_processor_with_fewer_instructions_gets_right_results(cap, path, request):
    environment = {**os.environ, "ATEN_CPU_CAPABILITY": cap, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    result = subprocess.run(
        [sys.executable, "-c", CAPPED], env=environment, cwd=request.config.rootpath, capture_output=True, text=True
    )
    assert result.stdout.strip() == path, result.stderr
