"""A random Whisper of 400 tokens and 3 s windows, with a real tokenizer: every search rule, in milliseconds."""

from types import SimpleNamespace

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig

from shardwright import WhisperEngine
from shardwright.speech.whisper.family import Whisper
from tests.speech.whisper.model.models import random_model

SPECIAL = ["endoftext", "startoftranscript", "en", "de", "fr", "translate", "transcribe", "startoflm", "startofprev"]
SPECIAL += ["nospeech", "notimestamps"]
END, START, EN, DE, FR, TRANSLATE, TRANSCRIBE, _, PREVIOUS, NO_SPEECH, NO_TIMESTAMPS, FIRST = range(256, 268)
SIZE = FIRST + 151
ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
SPACE = ALPHABET.index("Ġ")
NON_SPEECH = [3, 5, *range(START, NO_TIMESTAMPS)]
# What every transcription by a toy engine needs, because its audio is tones and not speech.
TONE_OPTIONS = {"vad_filter": False}


def at(seconds):
    """The timestamp token."""
    return FIRST + round(seconds * 50)


def toy_processor():
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(ALPHABET)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in SPECIAL])
    return SimpleNamespace(backend_tokenizer=tokenizer)


def toy_model(**generation):
    model = random_model(vocab_size=SIZE, max_source_positions=150, max_target_positions=40, tie_word_embeddings=False)
    # Strong embeddings and sharp attention make the output follow the audio and the text so far.
    for name, parameter in model.named_parameters():
        parameter.mul_(20 if "decoder.embed" in name else 3 if "q_proj.weight" in name or "proj_out" in name else 1)
    # One constant unit gives the logits a bias: the end comes now and then, and timestamps in small steps.
    norm, head = model.model.decoder.layer_norm, model.proj_out.weight
    norm.weight[0], norm.bias[0], head[:, 0] = 0, 1, 0
    head[FIRST:] *= 0.3
    head[END] *= 0.3
    head[END, 0], head[FIRST:, 0] = 6, torch.linspace(4.5, 0, SIZE - FIRST)
    model.generation_config = GenerationConfig(suppress_tokens=NON_SPEECH, is_multilingual=True)
    for name, value in generation.items():
        setattr(model.generation_config, name, value)
    return model


class ToneWhisper(Whisper):
    def context(self, options):
        return super().context({**TONE_OPTIONS, **options})


def toy_engine(model=None, **keywords):
    engine = WhisperEngine(model or toy_model(), toy_processor(), **{"device": "cpu", "dtype": "fp32", **keywords})
    engine.model.__class__ = ToneWhisper
    return engine


def toy_features(windows):
    return torch.randn(windows, 10, 300, generator=torch.Generator().manual_seed(1))


def toy_audio(seconds, seed=0):
    """Loud tones that change five times a second."""
    pitches = np.random.default_rng(seed).uniform(100, 6000, int(seconds * 5) + 1).repeat(3200)
    return 0.3 * np.sin(np.cumsum(pitches[: int(seconds * 16000)]) * 2 * np.pi / 16000).astype(np.float32)


def outline(transcript):
    """All of a transcript that rounding does not touch."""
    segments = [
        (s.start, s.end, s.tokens, s.temperature, [(word.word, word.start, word.end) for word in s.words or ()])
        for s in transcript.segments
    ]
    return transcript.language, transcript.duration, segments
