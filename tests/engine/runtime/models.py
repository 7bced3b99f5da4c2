"""Small random Whisper models, and the stock model's answers for them."""

import copy
import itertools

import torch
from transformers import WhisperConfig, WhisperForConditionalGeneration

from shardwright.engine.runtime import Runtime, RuntimeOptions
from shardwright.engine.runtime.shape import parts

SIZES = {
    "vocab_size": 203,
    "num_mel_bins": 10,
    "d_model": 96,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 3,
    "decoder_attention_heads": 3,
    "encoder_ffn_dim": 160,
    "decoder_ffn_dim": 224,
    "max_source_positions": 75,
    "max_target_positions": 24,
}
PROMPTS = [[5, 9, 200, 7, 1], [3], [8, 202, 6]]


def random_model(**changes):
    torch.manual_seed(0)
    ids = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 1}
    config = WhisperConfig(**{**SIZES, **changes}, **ids, begin_suppress_tokens=None)
    model = WhisperForConditionalGeneration(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_(1.0 if "norm.weight" in name else 0.0, 0.1)
    return model


def random_features(model, windows=3):
    size = (windows, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    return torch.randn(size, generator=torch.Generator().manual_seed(1))


def runtime_of(model, **options):
    return Runtime.from_model(model, RuntimeOptions(**{"device": "cpu", "dtype": "fp32", **options}))


def stock_logits(model, features, tokens):
    """The logits after each of one window's tokens."""
    return model(input_features=features[None], decoder_input_ids=torch.tensor([tokens])).logits[0]


def relative_error(ours, theirs):
    return float((ours.double().cpu() - theirs.double().cpu()).norm() / theirs.double().norm())


def started(runtime, features, beams=1):
    """Slots that hold the windows of `features`, and the slice of those in use."""
    slots = runtime.slots(beams)
    return slots, slots.add(runtime.encode(features))


def fed(runtime, features, tokens, heads=()):
    """The logits after each of `tokens [windows, n]`, and the cross-attention scores of `heads`."""
    slots, used = started(runtime, features)
    return slots.feed(used, tokens, heads)


@torch.inference_mode()
def step(slots, tokens):
    """The logits `[slots, beams, vocab_size]` after one more token for each row."""
    slots.tokens[: len(slots)] = torch.as_tensor(tokens, device=slots.device).view(len(slots), -1)
    return slots.step()[: len(slots)].clone()


def search_error(runtime, model, beams=1, steps=5, features=None, oracle=stock_logits):
    """The worst error in any row's logits, over a search with random tokens and random parents."""
    features = random_features(model) if features is None else features
    generator = torch.Generator().manual_seed(2)
    slots, used = started(runtime, features, beams)
    logits = slots.prefill(used, PROMPTS)[0][:, None].expand(-1, beams, -1)
    rows = [[prompt] * beams for prompt in PROMPTS]
    errors = []
    for _ in range(steps):
        for slot, beam in itertools.product(range(len(rows)), range(beams)):
            errors.append(relative_error(logits[slot, beam], oracle(model, features[slot], rows[slot][beam])[-1]))
        tokens = torch.randint(model.config.vocab_size, (len(rows), beams), generator=generator)
        parents = torch.randint(beams, (len(rows), beams), generator=generator)
        rows = [
            [[*row[parents[slot, beam]], int(tokens[slot, beam])] for beam in range(beams)]
            for slot, row in enumerate(rows)
        ]
        slots.reorder(used, parents.to(runtime.device))
        logits = step(slots, tokens)
    return float(torch.tensor(errors).max())


def rounded_model(model, runtime):
    """A stock model with the values of the runtime's quantised weights."""
    rounded = copy.deepcopy(model)
    for part in parts(runtime.shape):
        if part.kind in ("linear", "vocabulary"):
            side = runtime.encoder if part.in_encoder else runtime.decoder
            values = side.kernels.restore(side.weights[part.name.partition(".")[2]]).dense(torch.float32)
            for name, rows in zip(part.sources, values.chunk(len(part.sources)), strict=True):
                rounded.model.get_submodule(name).weight.copy_(rows)
    return rounded
