"""A Whisper checkpoint small enough to train in a moment: random weights, byte tokens and a 5 s window."""

import json
import wave

import numpy as np
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from shardwright.tuning.run.prepare import prepare
from shardwright.tuning.run.recipe import resolve
from shardwright.tuning.run.train import train

_SPECIAL = "endoftext startoftranscript en de translate transcribe startoflm startofprev nospeech notimestamps"
TOKENS = {name: 256 + index for index, name in enumerate(_SPECIAL.split())}
LONGEST = 96


def save_small_whisper(folder):
    tokenizer = transformers.WhisperTokenizer(
        vocab={letter: index for index, letter in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])},
        merges=[],
    )
    tokenizer.add_tokens([f"<|{name}|>" for name in TOKENS], special_tokens=True)
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), TOKENS["endoftext"])
    ids["decoder_start_token_id"] = TOKENS["startoftranscript"]
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer) + 251,
        d_model=32,
        num_mel_bins=20,
        max_source_positions=250,
        max_target_positions=LONGEST,
        begin_suppress_tokens=None,
        **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()},
        **ids,
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    for convolution in (model.model.encoder.conv1, model.model.encoder.conv2):
        convolution.weight.data *= 10  # As initialised, the position table drowns the sound.
    model.generation_config = transformers.GenerationConfig(
        **ids,
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": TOKENS[code] for code in ("en", "de")},
        task_to_id={task: TOKENS[task] for task in ("translate", "transcribe")},
        no_timestamps_token_id=TOKENS["notimestamps"],
        suppress_tokens=list(range(len(tokenizer), config.vocab_size)),
        max_length=LONGEST,
    )
    for part in (model, tokenizer, transformers.WhisperFeatureExtractor(feature_size=20, chunk_length=5)):
        part.save_pretrained(folder)
    return folder


def write_tone(path, seconds, hertz=440):
    write_samples(path, 8000 / 32768 * np.sin(2 * np.pi * hertz / 16000 * np.arange(round(seconds * 16000))))


def write_samples(path, samples):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((32768 * samples).clip(max=32767).astype("<i2").tobytes())
    return path


def prepared(flags, layout=None, options=None):
    """The checked job for these flags. A resume takes the others from its run."""
    return prepare(resolve(flags, vars(layout) if layout else {}, vars(options) if options else {}))


def finetune(flags, layout=None, options=None, on_step=None):
    """Run the job as this process's rank."""
    return train(prepared(flags, layout, options), on_step)


def metrics(output):
    """The lines of metrics.jsonl, less the timings."""
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if "second" not in name} for line in lines]
