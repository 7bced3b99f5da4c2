"""Recognisers small enough to train in a moment, and batches for them that transformers alone has made."""

import csv

import pytest
import torch
import transformers as tf
from torch.nn.utils.rnn import pad_sequence

from shardwright.parallel.miniature.miniature import without_randomness
from shardwright.speech.audio import load_audio
from shardwright.speech.stock.loading import recogniser_class
from tests.speech.conformer import models as conformers
from tests.speech.stock import models as stock
from tests.tuning.small import write_samples

TEXTS = ["ba de", "ki lo mu", "ta", "ro see fa", "nu pi", "go da li bo", "me"]
_NARROW = {stock.WIDTH: 32, stock.WIDTH // 4: 8}


def write_clips(folder, texts=TEXTS):
    """An audiofolder whose clips all differ in length."""
    folder.mkdir(exist_ok=True)
    with open(folder / "metadata.csv", "w", newline="", encoding="utf-8") as file:
        index = csv.writer(file)
        index.writerow(["file_name", "text"])
        for number, text in enumerate(texts):
            write_samples(folder / f"{number}.wav", conformers.sound(16000 + 2777 * (number * 3 % 7)))
            index.writerow([f"{number}.wav", text])
    return folder


def _narrow(fields):
    narrow = {}
    for key, value in fields.items():
        if isinstance(value, dict) and key.endswith("config"):
            narrow[key] = _narrow(value)
        elif key.endswith("layers") and type(value) is int and "feat" not in key and "conv" not in key:
            narrow[key] = 2
        elif key == "conv_dim":
            narrow[key] = [12] * len(value)
        elif key == "max_symbols_per_step":  # A random transducer writes as many as it may.
            narrow[key] = 1
        elif key not in stock.DERIVED:
            narrow[key] = _NARROW.get(value, value) if type(value) is int else value
    return narrow


def save_recognizer(model_type, folder):
    """A model that draws nothing at random, and whose batch norms have statistics of their own."""
    if model_type not in tf.CONFIG_MAPPING:
        pytest.skip(f"transformers {tf.__version__} has no {model_type}")
    folder.mkdir(exist_ok=True)
    if model_type == "granite_speech5_ctc":
        conformers.save(conformers.random_model("granite", max_position_embeddings=20, conv_expansion_factor=1), folder)
        tf.ParakeetTokenizer(tokenizer_object=conformers.tokenizer(), pad_token="<blank>").save_pretrained(folder)
        extractor = '{"feature_extractor": {"feature_extractor_type": "GraniteSpeech5FeatureExtractor"}}'
        (folder / "processor_config.json").write_text(extractor)
        return folder
    processor = stock.PROCESSORS[model_type](folder)
    config = stock.config_of(model_type)
    if model_type != "speech-encoder-decoder":
        config = type(config)(**_narrow(config.to_dict()))
    if model_type == "moonshine":  # A random decoder seldom ends its text.
        config.max_position_embeddings = 8
    if isinstance(processor.tokenizer, tf.Wav2Vec2CTCTokenizer):
        letters = [*stock.SPECIAL[:4], "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ'"]
        processor.tokenizer.encoder.clear()
        processor.tokenizer.encoder.update({letter: number for number, letter in enumerate(letters)})
        config.vocab_size = len(letters)
    without_randomness(config).save_pretrained(folder)
    torch.manual_seed(0)
    model = recogniser_class(folder, model_type)[0](config).requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 2)
        elif name.endswith(("bias", "running_mean")):
            tensor.normal_(0, 0.1)
        elif tensor.dim() > 1 and "embed_positions" not in name:
            tensor.normal_(0, tensor[0].numel() ** -0.5)
    if hasattr(model, "joint"):
        model.generation_config.decoder_start_token_id = config.blank_token_id
        model.generation_config.suppress_tokens = list(range(config.vocab_size, model.joint.head.out_features)) or None
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def load_stock(folder):
    return recogniser_class(folder, str(folder))[0].from_pretrained(folder)


def stock_batch(model, folder, clips):
    """Each sound's own features, padded, with the labels that the model's page in transformers describes."""
    waves = [load_audio(clip.path) for clip in clips]
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    texts = [clip.text.upper() if isinstance(tokenizer, tf.Wav2Vec2CTCTokenizer) else clip.text for clip in clips]
    ids = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    if hasattr(model, "joint"):
        processor = tf.AutoProcessor.from_pretrained(folder)
        return dict(processor(audio=waves, text=texts, sampling_rate=16000))
    if "granite" in model.config.model_type:
        rows = [conformers.stock_inputs(model, wave)["input_features"][0].float() for wave in waves]
        masks = [torch.ones(len(row), dtype=torch.long) for row in rows]
        batch = {"input_features": pad_sequence(rows, True), "attention_mask": pad_sequence(masks, True)}
    else:
        extractor = tf.AutoFeatureExtractor.from_pretrained(folder)
        rows = [extractor(wave, sampling_rate=16000, return_tensors="pt") for wave in waves]
        batch = {name: pad_sequence([row[name][0] for row in rows], True) for name in rows[0]}
    end = [model.config.eos_token_id] if model.config.is_encoder_decoder else []
    padding = model.config.pad_token_id if hasattr(model, "ctc_head") else -100
    return batch | {"labels": pad_sequence([torch.tensor([*row, *end]) for row in ids], True, padding)}
