import json
import shutil
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from shardwright import ModelError, OptionError, SpeechEngine, WhisperEngine
from shardwright.speech.engine import families
from shardwright.speech.options import TranscribeOptions
from shardwright.speech.recognizer.protocol import Utterance
from shardwright.speech.stock.packed import PackedWeight
from tests.marks import slow_but
from tests.speech.stock.models import PROCESSORS, save_small, stock_inputs, stock_tokens

# A random decoder would repeat one token, whatever it heard.
SEARCH = {"max_new_tokens": 12, "no_repeat_ngram_size": 1}
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(autouse=True)
def no_tuned_paths(monkeypatch):
    monkeypatch.setattr(families, "_TUNED", {})


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The folder, the stock model and the processor of a type."""
    saved = {}

    def get(model_type):
        if model_type not in saved:
            folder = tmp_path_factory.mktemp(model_type)
            saved[model_type] = (folder, *save_small(model_type, folder))
        return saved[model_type]

    return get


@pytest.fixture
def clip(spoken):
    return spoken[0][0][:24000]


@pytest.fixture
def copied(small, tmp_path):
    return shutil.copytree(small("wav2vec2")[0], tmp_path / "copy")


def heard(engine, samples, language="de", **options):
    network = engine.model.network
    return network.recognize([Utterance(samples, language, TranscribeOptions(**options))])[0]


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


@pytest.mark.parametrize(
    "model_type",
    slow_but(PROCESSORS, "wav2vec2", "wavlm", "parakeet_ctc", "parakeet_tdt", "moonshine", "canary", "qwen3_asr"),
)
def test_in_fp32_each_type_gives_its_stock_tokens(small, model_type, clip):
    folder, model, processor = small(model_type)
    engine = SpeechEngine.from_pretrained(folder, dtype="fp32")
    expected = stock_tokens(model, stock_inputs(model, processor, clip), **SEARCH)
    assert [token.id for token in heard(engine, clip, **SEARCH)] == expected
    assert len(set(expected)) > 2
    assert any(
        isinstance(getattr(layer, "weight", None), PackedWeight) for layer in engine.model.network.model.modules()
    )


@pytest.mark.parametrize("model_type", ["wav2vec2", "parakeet_ctc"])
def test_a_ctc_transcript_is_the_stock_text_with_timed_words(small, model_type, clip):
    folder, model, processor = small(model_type)
    path = model(**stock_inputs(model, processor, clip)).logits.argmax(-1)
    engine = SpeechEngine.from_pretrained(folder, dtype="fp32")
    transcript = engine.transcribe(clip, word_timestamps=True, vad_filter=False)
    assert transcript.text.split() == processor.batch_decode(path, skip_special_tokens=True)[0].split()
    assert 1.3 < transcript.segments[-1].words[-1].end <= 1.5


@pytest.mark.parametrize("keywords", [{}, {"compile": False}])
def test_int8_is_the_default_and_close_to_the_stock_model(small, clip, keywords):
    folder, model, processor = small("parakeet_ctc")
    inputs = stock_inputs(model, processor, clip)
    network = SpeechEngine.from_pretrained(folder, quantize="auto", **keywords).model.network
    expected = model(**inputs).logits
    error = (network.model(**inputs.to(network.model.dtype)).logits - expected).norm() / expected.norm()
    assert 1e-3 < error < 0.06
    assert isinstance(network.model.encoder.layers[0].conv.pointwise_conv1.weight, PackedWeight)


@pytest.mark.parametrize(
    ("model_type", "ours", "asked", "search"),
    [
        ("moonshine", {"beam_size": 3}, {}, {"num_beams": 3}),
        ("canary", {"task": "translate"}, {"target_language": "en"}, {}),
        ("qwen3_asr", {"initial_prompt": "ba du", "hotwords": "ki"}, {"prompt": "ba du ki"}, {}),
    ],
)
def test_options_reach_generate(small, clip, model_type, ours, asked, search):
    folder, model, processor = small(model_type)
    engine = SpeechEngine.from_pretrained(folder, dtype="fp32")
    expected = stock_tokens(model, stock_inputs(model, processor, clip, **asked), **SEARCH, **search)
    transcript = engine.transcribe(clip, "de", vad_filter=False, **SEARCH, **ours)
    assert list(transcript.segments[0].tokens) == expected
    assert expected != [token.id for token in heard(engine, clip, **SEARCH)]


@pytest.mark.parametrize("beams", [1, 3])
def test_tokens_have_the_stock_log_probabilities(small, clip, beams):
    folder, model, processor = small("moonshine")
    inputs = stock_inputs(model, processor, clip)
    tokens = heard(SpeechEngine.from_pretrained(folder, dtype="fp32"), clip, beam_size=beams, max_new_tokens=8)
    ids = torch.tensor([[1, *(token.id for token in tokens)]])
    expected = model(**inputs, decoder_input_ids=ids).logits[0, :-1].log_softmax(-1).gather(1, ids[:, 1:].T)
    assert [token.logprob for token in tokens] == pytest.approx(expected.flatten().tolist(), abs=1e-4)


def test_a_text_does_not_depend_on_the_other_recordings(small, spoken):
    engine = SpeechEngine.from_pretrained(small("wav2vec2")[0])
    clips = [spoken[0][0][:16000], spoken[1][0][:40000]]
    assert list(engine.transcribe_many(clips)) == [engine.transcribe(samples) for samples in clips]


def test_a_text_that_meets_the_decoders_last_position_is_noticed(small, clip, tmp_path):
    edit_config(folder := shutil.copytree(small("moonshine")[0], tmp_path / "short"), max_position_embeddings=8)
    engine = SpeechEngine.from_pretrained(folder)
    transcript = engine.transcribe(clip, "de", vad_filter=False, no_repeat_ngram_size=1)
    assert len(transcript.segments[0].tokens) < 8
    assert ["limit of tokens" in notice.message for notice in transcript.notices] == [True]


def test_what_a_model_cannot_be_told_is_refused(small, clip):
    with pytest.raises(OptionError, match="hotwords='a' and beam_size=2 cannot be honoured"):
        SpeechEngine.from_pretrained(small("wav2vec2")[0]).transcribe(clip, hotwords="a", beam_size=2)
    canary = SpeechEngine.from_pretrained(small("canary")[0])
    with pytest.raises(OptionError, match="cannot detect a language"):
        canary.transcribe(clip)
    with pytest.raises(OptionError, match="does not have the language 'ja'"):
        canary.transcribe(clip, "ja")


def test_a_vocabulary_for_each_language_limits_the_model_to_the_loaded_one(copied):
    letters = json.loads((copied / "vocab.json").read_text())
    (copied / "vocab.json").write_text(json.dumps({"eng": letters, "fra": letters}))
    transformers.Wav2Vec2CTCTokenizer(str(copied / "vocab.json"), target_lang="eng").save_pretrained(copied)
    (copied / "README.md").write_text("---\nlanguage: [en, fr]\n---\n")
    assert SpeechEngine.from_pretrained(copied).model.network.languages == {"en"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "bert"}, "'bert' model, which does not transcribe"),
        ({"model_type": "dia"}, "does not transcribe"),
        ({"architectures": ["Wav2Vec2ForPreTraining"]}, "Wav2Vec2ForPreTraining, which has no head"),
        ({"model_type": "tomorrow"}, "A newer one may"),
        ({"model_type": "own", "auto_map": {"AutoModel": "code.Model"}}, "needs code from its own repository"),
        ({"num_hidden_layers": 2}, r"lacks weights .*layers\.1"),
        ({"num_conv_pos_embeddings": 64}, "other sizes than its config"),
    ],
)
def test_a_model_that_cannot_transcribe_is_refused(copied, fields, message):
    edit_config(copied, **fields)
    with pytest.raises(ModelError, match=message):
        SpeechEngine.from_pretrained(copied)


@pytest.mark.parametrize(
    ("name", "message"),
    [("lm_head.bias", "not numbers in fp32"), ("wav2vec2.encoder.layers.1.layer_norm.bias", "more layers than")],
)
def test_damaged_or_unused_weights_are_refused(copied, name, message):
    tensors = load_file(copied / "model.safetensors")
    save_file(tensors | {name: torch.nan * tensors["lm_head.bias"]}, copied / "model.safetensors")
    with pytest.raises(ModelError, match=message):
        SpeechEngine.from_pretrained(copied, dtype="fp32")


def test_a_missing_library_or_processor_is_named(copied, monkeypatch):
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", mock.Mock(side_effect=ImportError("phonemizer")))
    with pytest.raises(ModelError, match=r"needs a library that is not installed.*phonemizer"):
        SpeechEngine.from_pretrained(copied)
    (copied / "processor_config.json").unlink()
    with pytest.raises(ModelError, match=r"has no preprocessor_config.json"):
        SpeechEngine.from_pretrained(copied)


def test_whispers_own_engine_refuses_another_model(copied):
    with pytest.raises(ModelError, match=r"'wav2vec2' model.*SpeechEngine\.from_pretrained"):
        WhisperEngine.from_pretrained(copied)


@pytest.mark.slow
def test_real_wav2vec2_gives_its_stock_text(real_speech):
    from shardwright.speech.audio import load_audio

    name = "facebook/wav2vec2-base-960h"
    samples = load_audio(real_speech / "librispeech" / "1688-142285-0001.flac")
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForCTC.from_pretrained(name).eval().requires_grad_(False)
    path = model(**stock_inputs(model, processor, samples)).logits.argmax(-1)
    transcript = SpeechEngine.from_pretrained(name, dtype="fp32").transcribe(samples, vad_filter=False)
    assert transcript.text == processor.batch_decode(path)[0]
    assert transcript.language == "en"
