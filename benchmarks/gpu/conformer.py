"""Parakeet and Granite on a GPU beside transformers, in fp16, on random weights of their real shapes. Needs no network.

    python benchmarks/gpu/conformer.py parakeet

Both have CTC heads, since a random transducer would write ten tokens for each frame. Ours starts from the samples, and
transformers from features that are on the device.
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import common
import numpy as np
import torch
import transformers
from common import DEVICE, ON_GPU, report
from tokenizers import Tokenizer, models

from shardwright.speech.conformer.network import Conformer
from shardwright.speech.options import RuntimeOptions, TranscribeOptions
from shardwright.speech.recognizer.protocol import Utterance

SECONDS = 30
MODELS = {
    "parakeet": ("ParakeetForCTC", {}),
    "granite": ("GraniteSpeech5ForCTC", {}),
    "smoke": ("ParakeetForCTC", {"hidden_size": 32, "num_hidden_layers": 1, "subsampling_conv_channels": 4}),
}


@torch.inference_mode()
def main() -> None:
    arguments = common.parser(__doc__, MODELS).parse_args()
    name, sizes = MODELS[arguments.size]
    kind = getattr(transformers, name)
    dtype = torch.float16 if ON_GPU else torch.float32
    stock = common.random_model(kind, kind.config_class(encoder_config=sizes)).to(dtype).eval()
    with tempfile.TemporaryDirectory() as folder:
        stock.save_pretrained(folder)
        vocabulary = {f"t{token}": token for token in range(stock.config.vocab_size)}
        Tokenizer(models.WordLevel(vocabulary, "t0")).save(f"{folder}/tokenizer.json")
        ours = Conformer(Path(folder), name, RuntimeOptions(device=DEVICE, dtype=dtype))
    noise = np.random.default_rng(0).uniform(-0.1, 0.1, 16000 * SECONDS).astype(np.float32)
    for count in (1, 16):
        utterances = [Utterance(noise, None, TranscribeOptions())] * count
        features = ours.encoder.features(torch.from_numpy(noise).to(DEVICE)).to(dtype).expand(count, -1, -1)
        works = {
            "ours": lambda utterances=utterances: ours.recognize(utterances),
            "stock": lambda features=features: stock.generate(features).tolist(),
        }
        common.in_turns(works, 1)
        took = common.in_turns(works, arguments.rounds)
        speed = f"{count * SECONDS / took['ours']:.0f} times real time, {took['stock'] / took['ours']:.2f} times stock"
        report(f"{arguments.size}, {count} of {SECONDS} s", speed)


if __name__ == "__main__":
    main()
