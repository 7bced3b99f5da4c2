import copy
import json
import random
import re
import shutil
import struct
import tracemalloc

import pytest
import torch
from tokenizers import Tokenizer

from shardwright import SpeechEngine
from shardwright.errors import ModelError
from shardwright.speech.whisper.family import Whisper
from shardwright.speech.whisper.model import Runtime, RuntimeOptions
from shardwright.speech.whisper.model.assets import Assets
from shardwright.speech.whisper.model.conversion import ConvertedWeights, rebuilt_tokenizer
from shardwright.speech.whisper.model.loading import open_saved
from shardwright.speech.whisper.model.shape import Shape, parts
from shardwright.store.ctranslate2 import Variables
from shardwright.store.model_folder import ModelFiles, require_checkpoint
from tests.speech.whisper import toy
from tests.speech.whisper.model.conversions import convert
from tests.speech.whisper.model.mock_hub import MockHub
from tests.speech.whisper.model.models import random_model, search_error

FP32 = RuntimeOptions(device="cpu", dtype="fp32", compile=False)


def sample(**changes):
    return random_model(vocab_size=toy.SIZE, **changes)


@pytest.fixture(scope="module")
def smallest(tmp_path_factory):
    """An int8 conversion that is mostly names and sizes."""
    sizes = {"d_model": 6, "encoder_ffn_dim": 4, "decoder_ffn_dim": 4, "encoder_layers": 1, "decoder_layers": 1}
    return convert(sample(**sizes), tmp_path_factory.mktemp("smallest") / "model", "int8")


@pytest.fixture
def folder(smallest, tmp_path):
    return shutil.copytree(smallest, tmp_path / "model")


@pytest.mark.parity
@pytest.mark.parametrize("tied", [True, False])
def test_a_float_conversion_gives_the_logits_of_its_original(tied, tmp_path):
    model = sample(tie_word_embeddings=tied, decoder_layers=11, encoder_attention_heads=2)
    layers = model.model.decoder.layers
    layers[10].fc1.load_state_dict(layers[0].fc1.state_dict())  # The converter stores equal weights once.
    runtime = Runtime.load(convert(model, tmp_path / "ct2"), FP32)
    assert runtime.shape.tied == tied
    assert search_error(runtime, model, steps=2) < 1e-5


@pytest.mark.parametrize(
    ("quantization", "step"),
    [
        ("float16", 2**-10),
        ("bfloat16", 2**-7),
        ("int16", 2**-10),
        ("int8", 1 / 127),
        ("int8_float16", 1 / 127),
        ("int8_bfloat16", 1 / 127),
    ],
)
def test_every_weight_is_within_half_a_step_of_its_original(quantization, step, tmp_path):
    model = sample()
    model.model.encoder.layers[1].fc2.load_state_dict(model.model.encoder.layers[0].fc2.state_dict())
    weights = ConvertedWeights(convert(copy.deepcopy(model), tmp_path / "ct2", quantization))
    originals = model.model.state_dict()
    for name, original in originals.items():
        stack = {re.sub("[qkv]_proj", f"{each}_proj", name) for each in "qkv"}  # In int16 these share a scale.
        largest = max(originals[each].abs().max() for each in stack if each in originals)
        assert (weights[name].float() - original).abs().max() <= 0.501 * step * largest, name


def test_int8_weights_are_not_rounded_a_second_time(tmp_path):
    folder = convert(sample(), tmp_path / "ct2", "int8")
    runtime = Runtime.load(folder, RuntimeOptions(device="cpu", dtype="fp32", quantize="int8", compile=False))
    held = runtime.decoder.kernels.restore(runtime.decoder.weights["0.mlp_up"]).dense(torch.float32)
    torch.testing.assert_close(held, ConvertedWeights(folder)["decoder.layers.0.fc1.weight"], rtol=1e-6, atol=0)


def test_the_engine_transcribes_with_a_conversion_as_with_its_original(tmp_path):
    model = toy.toy_model(alignment_heads=[[1, 2]], lang_to_id={"<|en|>": toy.EN, "<|de|>": toy.DE})
    options = {"vad_filter": False, "word_timestamps": True, "temperature": 0}
    expected = toy.toy_engine(model).transcribe(toy.toy_audio(4), **options)
    engine = SpeechEngine.from_pretrained(convert(model, tmp_path / "ct2"), device="cpu", dtype="fp32")
    assert expected.text
    assert toy.outline(engine.transcribe(toy.toy_audio(4), **options)) == toy.outline(expected)


def test_the_files_that_an_export_gets_describe_the_model_without_the_conversion(folder, tmp_path):
    (folder / "generation_config.json").write_text('{"language": "de"}')
    whisper = Whisper.load(folder, FP32)
    whisper.assets.save(tmp_path)
    files = ModelFiles(tmp_path)
    assert Assets.from_files(files).vocabulary.encode(" hi") == whisper.assets.vocabulary.encode(" hi")
    assert Assets.from_files(files).language(None) == "de"
    assert Shape.from_config(files.config(), "") == whisper.runtime.shape


def test_a_rebuilt_tokenizer_encodes_as_the_real_one(processor, tmp_path):
    real = processor.tokenizer.backend_tokenizer
    ids = real.get_vocab()
    (tmp_path / "vocabulary.txt").write_bytes("".join(f"{token}\r\n" for token in sorted(ids, key=ids.get)).encode())
    rebuilt = Tokenizer.from_str(json.dumps(rebuilt_tokenizer(tmp_path)))
    draws = random.Random(0)
    texts = [" Grüße, 你好 und привет! It's 1,000…\n\n ♪♪ <|de|>"]
    texts += [real.decode(draws.choices(range(50257), k=40)) for _ in range(200)]
    for text in texts:
        assert rebuilt.encode(text).ids == real.encode(text, add_special_tokens=False).ids


def test_a_repository_is_fetched_once_and_only_in_one_format(smallest, tmp_path, monkeypatch):
    hub = MockHub(tmp_path, monkeypatch)
    shutil.copytree(smallest, hub.repository("them/ct2"))
    sample().save_pretrained(shutil.copytree(smallest, hub.repository("them/both")))
    assert Runtime.load("them/ct2", FP32).shape.width == 6
    assert hub.fetched.count("model.bin") == 1
    hub.calls = 0
    Runtime.load("them/ct2", FP32)
    assert hub.calls == 0
    assert Runtime.load("them/both", FP32).shape.width == 96
    assert hub.fetched.count("model.bin") == 1


def test_training_is_told_to_name_the_original(smallest):
    with pytest.raises(ModelError, match=r"conversion for CTranslate2.*converted from"):
        require_checkpoint(smallest, "mine")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.bin", lambda old: b"", "cut short"),
        ("model.bin", lambda old: old[:-1], "cut short"),
        ("model.bin", lambda old: old + b"\0", "1 bytes after"),
        ("model.bin", lambda old: old[:4000].ljust(len(old), b"\0"), "damaged at byte"),
        ("model.bin", lambda old: b"version https://git-lfs.github.com/spec/v1", "where a CTranslate2 model has"),
        ("model.bin", lambda old: old.replace(b"WhisperSpec", b"Wav2VecSpec"), "only its Whisper"),
        ("model.bin", lambda old: old.replace(b"Spec\0\3", b"Spec\0\4"), "revision 4"),
        ("model.bin", lambda old: old.replace(b"conv2/bias", b"conv3/bias"), "which no Whisper has"),
        ("model.bin", lambda old: old.replace(b"conv2/bias", b"conv1/bias"), "the same name"),
        ("model.bin", lambda old: old.replace(b"conv2/weight_scale", b"conv3/weight_scale"), "floating point"),
        ("model.bin", lambda old: old.replace(b"encoder/num_heads", b"encoder/num_beads"), "no encoder/num_heads"),
        ("vocabulary.json", lambda old: old[:-9], "Cannot read"),
        ("vocabulary.json", lambda old: b"[" * 100_000, "Cannot read"),
        ("vocabulary.json", lambda old: b'["a"]', "1 tokens"),
        ("vocabulary.json", lambda old: old.replace(b'"b"', b'"a"'), "a token twice"),
        ("vocabulary.json", lambda old: old.replace(b"startofprev", b"x"), "not Whisper's"),
        ("config.json", lambda old: b'{"suppress_ids": [1, 999]}', "suppress_ids"),
        ("config.json", lambda old: b'{"alignment_heads": [1, 2]}', "alignment_heads"),
    ],
)
def test_damage_is_named(folder, name, change, message):
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(ModelError, match=message):
        Whisper.load(folder, FP32)


def damaged(content, fields, draws):
    """`content` after one to three faults, each at one of the offsets `fields`."""
    content = bytearray(content)
    for _ in range(draws.randint(1, 3)):
        at = draws.choice(fields)
        number = struct.pack("<I", draws.choice([0, 1, 2, 3, 255, 2**16 - 1, 2**31, 2**32 - 1]))
        length, new = draws.choice(
            [(1, draws.randbytes(1)), (1, number[:1]), (4, number), (draws.randint(1, 40), b""), (0, number)]
        )
        content[at : at + length] = new
    return content[: draws.randrange(len(content))] if draws.random() < 0.05 else content


@pytest.mark.parametrize(("seed", "rounds"), [(0, 400), pytest.param(1, 6000, marks=pytest.mark.slow)])
def test_any_damage_gets_our_error_in_bounded_memory(folder, seed, rounds):
    path = folder / "model.bin"
    content = path.read_bytes()
    places = Variables(path)._places.values()
    values = {at for place in places if place.shape for at in range(place.start + 4, place.start + place.size)}
    fields = sorted(set(range(len(content))) - values)
    draws = random.Random(seed)
    refused = 0
    tracemalloc.start()
    try:
        for _ in range(rounds):
            path.write_bytes(damaged(content, fields, draws))
            try:
                source = open_saved(folder, FP32)
                for part in parts(source.shape):
                    source.read(part)
            except ModelError:
                refused += 1
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 5_000_000
    assert 0.8 * rounds < refused < rounds  # The format has no checksum, so a changed value goes unseen.
