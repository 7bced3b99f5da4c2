"""Small random Whisper models, and the stock model's answers for them."""

import copy
import functools

import torch
import torch.nn.functional as F
from transformers import WhisperConfig, WhisperForConditionalGeneration

from shardwright.common.merged_padding import Grouping
from shardwright.speech.whisper.model import Runtime, RuntimeOptions
from shardwright.speech.whisper.model.shape import parts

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
EIGHTS = Grouping({0: 8})  # What `merged_states` spells out.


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


def padded_features(model, frames=(21, 150, 2)):
    """Windows with that many frames of sound, and one constant frame after those."""
    features = random_features(model, len(frames))
    for window, count in zip(features, frames, strict=True):
        window[:, count:] = -0.7
    return features


def runtime_of(model, **options):
    return Runtime.from_model(model, RuntimeOptions(**{"device": "cpu", "dtype": "fp32", **options}))


def merging_runtime(model, **options):
    runtime = runtime_of(model, merge_padding=True, **options)
    runtime.grouping = EIGHTS
    return runtime


def stock_logits(model, features, tokens):
    """The logits after each of one window's tokens."""
    return model(input_features=features[None], decoder_input_ids=torch.tensor([tokens])).logits[0]


def merged_states(model, features):
    """One window's encoder states with merged padding, and the positions that each stands for, in plain torch."""
    encoder = model.model.encoder
    x = F.gelu(encoder.conv2(F.gelu(encoder.conv1(features)))).T + encoder.embed_positions.weight
    frames = features.shape[1]
    while frames and torch.equal(features[:, frames - 1], features[:, -1]):
        frames -= 1
    kept = -(-frames // 2) + 16
    groups, spare = divmod(len(x) - kept - 4, 8)
    sizes = [1] * kept + [spare] * (spare > 0) + [8] * groups + [1] * 4 if groups > 0 else [1] * len(x)
    x = torch.stack([group.mean(0) for group in x.split(sizes)])
    sizes = torch.tensor(sizes)
    for layer in encoder.layers:
        block, normed = layer.self_attn, layer.self_attn_layer_norm(x)
        projections = (block.q_proj, block.k_proj, block.v_proj)
        q, k, v = (project(normed).unflatten(1, (block.num_heads, -1)).transpose(0, 1) for project in projections)
        weights = (q @ k.mT / q.shape[2] ** 0.5 + sizes.log()).softmax(2)
        x = x + block.out_proj((weights @ v).transpose(0, 1).flatten(1))
        x = x + layer.fc2(F.gelu(layer.fc1(layer.final_layer_norm(x))))
    return encoder.layer_norm(x), sizes


def repeated_states(model, features):
    """`merged_states` with each state repeated, so that a decoder that knows no merging can attend to them."""
    states, sizes = merged_states(model, features)
    return states.repeat_interleave(sizes, 0)


def merged_logits(model, features, tokens):
    """As `stock_logits`, with merged padding."""
    encoded = (repeated_states(model, features)[None],)
    return model(encoder_outputs=encoded, decoder_input_ids=torch.tensor([tokens])).logits[0]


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


class Follower:
    """Slots that take random tokens and random parents, and the errors of their logits against an oracle's."""

    def __init__(self, runtime, model, beams, oracle):
        self.slots = runtime.slots(beams)
        self.errors = []
        self._runtime = runtime
        self._oracle = functools.partial(oracle, model)
        self._generator = torch.Generator().manual_seed(2)
        self._windows = []  # Each slot's features, and the tokens of each of its rows.

    def add(self, features, prompts):
        new = self.slots.add(self._runtime.encode(features))
        for window, prompt, logits in zip(features, prompts, self.slots.prefill(new, prompts)[0], strict=True):
            self._windows.append((window, [prompt] * self.slots.beams))
            self.errors.append(relative_error(logits, self._oracle(window, prompt)[-1]))

    def free(self, slot):
        self.slots.free(slot)
        self._windows[slot] = self._windows[-1]
        self._windows.pop()

    def step(self):
        size = (len(self.slots), self.slots.beams)
        tokens = torch.randint(self._runtime.shape.vocab_size, size, generator=self._generator)
        parents = torch.randint(self.slots.beams, size, generator=self._generator)
        self.slots.reorder(slice(0, len(self.slots)), parents.to(self.slots.device))
        logits = step(self.slots, tokens)
        for slot, (window, rows) in enumerate(self._windows):
            rows[:] = [[*rows[parent], int(token)] for parent, token in zip(parents[slot], tokens[slot], strict=True)]
            for row, ours in zip(rows, logits[slot], strict=True):
                self.errors.append(relative_error(ours, self._oracle(window, row)[-1]))

    @property
    def worst(self):
        return float(torch.tensor(self.errors).max())  # Unlike Python's, this maximum keeps a NaN.


def search_error(runtime, model, beams=1, steps=5, features=None, oracle=stock_logits):
    """The worst error in any row's logits, over a search with random tokens and random parents."""
    follower = Follower(runtime, model, beams, oracle)
    follower.add(random_features(model) if features is None else features, PROMPTS)
    for _ in range(steps - 1):
        follower.step()
    return follower.worst


def turnover_error(runtime, model, beams=1, features=None, oracle=stock_logits):
    """As `search_error`, while three windows join, outgrow the buffers, move, and take used slots."""
    features = random_features(model) if features is None else features
    follower = Follower(runtime, model, beams, oracle)
    for leaving, joining in [(None, 0), (None, 1), (None, 2), (0, None), (None, 0), (1, None), (1, 1)]:
        if leaving is not None:
            follower.free(leaving)
        if joining is not None:
            follower.add(features[joining][None], [PROMPTS[joining]])
        follower.step()
    return follower.worst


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
