"""Small random models of each tuned kind, and what transformers makes of them."""

import itertools
import string

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import audio_utils

from shardwright.speech.conformer.network import Conformer
from shardwright.speech.options import RuntimeOptions, TranscribeOptions
from shardwright.speech.recognizer.protocol import Utterance
from tests.marks import from_transformers

KINDS = ["tdt", "rnnt", "ctc", "granite"]
PIECES = ["<unk>", "▁", *string.ascii_lowercase, *(f"▁{letter}" for letter in "abcdefgh"), "an", "▁an", "A", "<blank>"]
BLANK = len(PIECES) - 1


def tokenizer():
    made = Tokenizer(models.BPE({piece: index for index, piece in enumerate(PIECES)}, [], unk_token="<unk>"))
    made.pre_tokenizer = pre_tokenizers.Metaspace()
    made.decoder = decoders.Metaspace()
    made.add_special_tokens(["<unk>", "<blank>"])
    return made


def random_model(kind, **changes):
    """Every weight, bias and running statistic matters."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 80}
    common = {"vocab_size": len(PIECES), "pad_token_id": BLANK}
    if kind == "granite":
        encoder = sizes | {"vocab_size": len(PIECES), "num_hidden_layers": 4, "context_size": 20} | changes
        model = from_transformers("GraniteSpeech5ForCTC")(
            transformers.GraniteSpeech5CTCConfig(encoder_config=encoder, **common)
        )
    else:
        plain = dict.fromkeys(["attention_bias", "convolution_bias", "scale_input"], kind != "tdt")
        encoder = sizes | plain | {"subsampling_conv_channels": 12} | changes
        if kind != "ctc":
            common |= {"decoder_hidden_size": 24, "blank_token_id": BLANK, "max_symbols_per_step": 10}
        config = from_transformers(f"Parakeet{kind.upper()}Config")(encoder_config=encoder, **common)
        model = getattr(transformers, f"ParakeetFor{kind.upper()}")(config)
    for name, tensor in model.state_dict().items():
        if name.endswith(("running_var", "weight")) and tensor.dim() == 1:
            tensor.uniform_(0.7, 1.3)
        elif tensor.is_floating_point():
            tensor.normal_(std=0.1 if tensor.dim() == 1 else 1.5 * tensor[0].numel() ** -0.5)
    model.eval().requires_grad_(False)
    # What all frames share would drown what tells them apart.
    head = model.ctc_head if kind in ("ctc", "granite") else model.encoder_projector
    head.weight *= 3
    for _ in range(4):  # Granite's encoder reads its head too.
        head.bias -= head(model.encoder(**stock_inputs(model, sound(32000)))[0]).mean((0, 1))
    if kind in ("tdt", "rnnt"):
        model.decoder.embedding.weight.normal_(std=3)
        model.decoder.decoder_projector.weight *= 8
        model.joint.head.bias[BLANK] = 5
        model.joint.head.bias[BLANK + 1 : BLANK + 2] = -2  # transformers lets a TDT stick on a frame for ever.
        model.generation_config.decoder_start_token_id = BLANK
        model.generation_config.suppress_tokens = list(range(len(PIECES), model.joint.head.out_features)) or None
    return model


def save(model, folder):
    model.save_pretrained(folder)
    tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def load(folder, **options):
    return Conformer(folder, "small", RuntimeOptions(**{"device": "cpu", "dtype": "fp32", **options}))


def sound(count):
    """Notes in noise, so that one frame is unlike the next."""
    random = np.random.default_rng(count)
    pitches = random.uniform(0.05, 2, count // 1000 + 1).repeat(1000)[:count]
    return (0.3 * np.sin(pitches.cumsum()) + 0.01 * random.standard_normal(count)).astype(np.float32)


def recognize(network, sounds, **options):
    return network.recognize([Utterance(samples, None, TranscribeOptions(**options)) for samples in sounds])


def stock_inputs(model, samples):
    if "granite" not in model.config.model_type:
        extractor = from_transformers("ParakeetFeatureExtractor")(feature_size=model.config.encoder_config.num_mel_bins)
        return extractor(samples, sampling_rate=16000, return_tensors="pt")
    # Granite's own extractor needs torchaudio, so this is its recipe in transformers' NumPy functions.
    frames = (len(samples) // 160 + 1) // 2 * 2
    padded = np.pad(samples, (0, max((frames - 1) * 160 + 1 - len(samples), 0)))
    filters = audio_utils.mel_filter_bank(257, 80, 0, 8000, 16000)
    window = audio_utils.window_function(400, "hann", frame_length=512)
    levels = audio_utils.spectrogram(padded, window, 512, 160, power=2, mel_filters=filters, log_mel="log10").T[:frames]
    levels = np.maximum(levels, levels.max() - 8) / 4 + 1
    slopes = np.gradient(np.pad(levels, ((1, 1), (0, 0)), "edge"), axis=0)[1:-1]
    return {"input_features": torch.from_numpy(np.hstack([levels, slopes]).reshape(1, -1, 320))}


def stock_tokens(model, samples):
    """Each token with its first frame."""
    limit = {"max_new_tokens": 1000} if hasattr(model, "joint") else {}
    found = model.generate(**stock_inputs(model, samples), **limit)
    if isinstance(found, torch.Tensor):
        runs = [next(run) for _, run in itertools.groupby(enumerate(found[0].tolist()), key=lambda pair: pair[1])]
        return [(token, frame) for frame, token in runs if token != model.config.pad_token_id]
    frames = (found.durations.cumsum(1) - found.durations)[0].tolist()
    return [
        pair for pair in zip(found.sequences[0].tolist(), frames, strict=True) if pair[0] != model.config.blank_token_id
    ]
