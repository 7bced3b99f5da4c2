"""Small random speech models of every type, saved with real processors, and what their stock code writes."""

import base64
import itertools
import json
import re
import string

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shardwright.speech.audio.arrays import at_rate
from shardwright.speech.stock.loading import recogniser_class
from tests.marks import from_transformers

WIDTH = 256  # The least at which a square matrix goes to the kernel.
SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<audio>", "<begin>", "<end>", "<blank>"]
PIECES = [
    *SPECIAL,
    "<|lang:deu_latn|>",
    "<|lang:auto|>",
    "▁",
    *string.ascii_letters,
    *(f"▁{a}{b}" for a in "bdfgklmnprst" for b in "aeiou"),
]
TOKENS = {"pad": 0, "bos": 1, "decoder_start": 1, "eos": 2, "audio": 4, "audio_bos": 5, "audio_eos": 6, "blank": 7}
SIZES = {
    r"(\w+_)?(layers)": 1,
    r"(\w+_)?(hidden_size|intermediate_size|ffn_dim)|d_model|output_dim": WIDTH,
    r"(\w+_)?(attention_heads|key_value_heads)": 4,
    r"head_dim": WIDTH // 4,
    r"(subsampling_)?conv_channels|downsample_hidden_size": 16,
    r"num_filters": 4,
    r"word_(timestamp|boundary)_layer": 0,
    r"vocab_size": len(PIECES),
    **{f"{name}_token_id": token for name, token in TOKENS.items()},
}
DERIVED = ("num_feat_extract_layers", "num_conv_layers", "layer_types")
# Every field of a message is written, so that the model reads its language and its prompt.
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{% if part.type == 'audio' %}AUDIO{% else %}{% for key in part if key != 'type' %} {{ part[key] }}{% endfor %}"
    "{% endif %}{% endfor %}{% endfor %}"
)


def shrunken(fields):
    small = {}
    for key, value in fields.items():
        if isinstance(value, dict) and key.endswith("config"):
            small[key] = shrunken(value)
        elif key == "conv_dim":
            small[key] = [32] * len(value)
        elif key not in DERIVED:
            sizes = [size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)]
            small[key] = sizes[-1] if sizes and (value is not None or "token" in key or key == "vocab_size") else value
    return small


def word_tokenizer(kind=None):
    inner = Tokenizer(models.Unigram([(piece, -1.0) for piece in PIECES], unk_id=3))
    inner.pre_tokenizer = pre_tokenizers.Metaspace()
    inner.decoder = decoders.Metaspace()
    named = {"audio_token": "<audio>", "audio_bos_token": "<begin>", "audio_eos_token": "<end>", "blank": "<blank>"}
    usual = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), SPECIAL, strict=False))
    return (kind or tf.PreTrainedTokenizerFast)(tokenizer_object=inner, extra_special_tokens=named, **usual)


def letter_tokenizer(folder):
    letters = [*SPECIAL[:4], "|", *(chr(0x100 + index) for index in range(len(PIECES) - 5))]
    (folder / "vocab.json").write_text(json.dumps({letter: index for index, letter in enumerate(letters)}))
    return tf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))


def tekken(folder, **audio):
    """Voxtral's tokenizer: 40 special tokens and 256 bytes."""
    pytest.importorskip("mistral_common")
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    special = [{**token, "token_str": token["token_str"].value} for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    names = {24: "[AUDIO]", 25: "[BEGIN_AUDIO]", 32: "[STREAMING_PAD]", 33: "[STREAMING_WORD]", 34: "[TRANSCRIBE]"}
    for rank in range(len(special), 40):
        special.append({"rank": rank, "token_str": names.get(rank, f"<SPECIAL_{rank}>"), "is_control": True})
    vocab = [{"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None} for n in range(256)]
    spectrogram = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
    content = {
        "config": {"pattern": r"\S+|\s", "default_vocab_size": 296, "default_num_special_tokens": 40, "version": "v7"},
        "vocab": vocab,
        "special_tokens": special,
        "audio": {"sampling_rate": 16000, "frame_rate": 12.5, "audio_encoding_config": spectrogram, **audio},
    }
    (folder / "tekken.json").write_text(json.dumps(content))
    return tf.MistralCommonBackend.from_pretrained(folder)


def chat(name, extractor, audio="<audio>", *tokenizers, **keywords):
    template = TEMPLATE.replace("AUDIO", audio)
    return getattr(tf, name)(extractor, word_tokenizer(), *tokenizers, chat_template=template, **keywords)


def mel():
    return tf.WhisperFeatureExtractor(feature_size=128, return_attention_mask=True)


def waves(folder):
    return tf.Wav2Vec2Processor(tf.Wav2Vec2FeatureExtractor(), letter_tokenizer(folder))


def waves_to_words(folder):
    return tf.Wav2Vec2Processor(tf.Wav2Vec2FeatureExtractor(return_attention_mask=True), word_tokenizer())


def parakeet(folder):
    return tf.ParakeetProcessor(from_transformers("ParakeetFeatureExtractor")(), word_tokenizer(tf.ParakeetTokenizer))


def nemotron(name):
    return getattr(tf, name)(tf.NemotronAsrStreamingFeatureExtractor(), word_tokenizer(tf.ParakeetTokenizer))


def seamless(folder):
    return tf.SeamlessM4TProcessor(tf.SeamlessM4TFeatureExtractor(), word_tokenizer())


AUDIO = {"audio_token": "<audio>"}
FRAMED = {**AUDIO, "audio_bos_token": "<begin>", "audio_eos_token": "<end>"}
STREAMING = {
    "transcription_format": "streaming",
    "transcription_delay_ms": 480,
    "streaming_look_ahead_ms": 2.5,
    "streaming_look_back_ms": 52.5,
    "streaming_n_left_pad_tokens": 32,
}
WAVE_TYPES = [
    "wav2vec2",
    "wav2vec2-conformer",
    "data2vec-audio",
    "hubert",
    "sew",
    "sew-d",
    "unispeech",
    "unispeech-sat",
    "wavlm",
]
PROCESSORS = {
    **dict.fromkeys(WAVE_TYPES, waves),
    "wav2vec2-bert": lambda folder: tf.Wav2Vec2BertProcessor(
        tf.SeamlessM4TFeatureExtractor(), letter_tokenizer(folder)
    ),
    "lasr_ctc": lambda _: tf.LasrProcessor(tf.LasrFeatureExtractor(), word_tokenizer(tf.ParakeetTokenizer)),
    "omniasr_ctc": lambda _: tf.OmniASRCTCProcessor(tf.OmniASRFeatureExtractor(), word_tokenizer()),
    **dict.fromkeys(["parakeet_ctc", "parakeet_rnnt", "parakeet_tdt"], parakeet),
    "nemotron_asr_streaming": lambda _: nemotron("NemotronAsrStreamingProcessor"),
    "nemotron3_5_asr": lambda _: nemotron("Nemotron3_5AsrProcessor"),
    **dict.fromkeys(["moonshine", "speech-encoder-decoder"], waves_to_words),
    "moonshine_streaming": lambda _: tf.MoonshineStreamingProcessor(tf.Wav2Vec2FeatureExtractor(), word_tokenizer()),
    "canary": lambda _: chat("CanaryProcessor", tf.ParakeetFeatureExtractor(feature_size=128), audio="<s>"),
    "cohere_asr": lambda _: tf.CohereAsrProcessor(tf.CohereAsrFeatureExtractor(), word_tokenizer()),
    "cohere_asr_v2": lambda _: chat(
        "CohereAsrV2Processor", tf.CohereAsrFeatureExtractor(), "", word_tokenizer(), word_start_token="<s>"
    ),
    **dict.fromkeys(["seamless_m4t", "seamless_m4t_v2"], seamless),
    "speech_to_text": lambda _: tf.Speech2TextProcessor(tf.Speech2TextFeatureExtractor(), word_tokenizer()),
    "speecht5": lambda _: tf.SpeechT5Processor(tf.SpeechT5FeatureExtractor(), word_tokenizer()),
    "qwen3_asr": lambda _: chat("Qwen3ASRProcessor", tf.Qwen3ASRFeatureExtractor()),
    "omniasr": lambda _: chat("OmniASRProcessor", tf.OmniASRFeatureExtractor(), **AUDIO),
    "glmasr": lambda _: chat("GlmAsrProcessor", mel(), **AUDIO),
    "audioflamingo3": lambda _: chat("AudioFlamingo3Processor", mel(), **AUDIO),
    "voxtral": lambda folder: tf.VoxtralProcessor(mel(), tekken(folder, chunk_length_s=30.0)),
    "voxtral_realtime": lambda folder: tf.VoxtralRealtimeProcessor(
        tf.VoxtralRealtimeFeatureExtractor(), tekken(folder, **STREAMING)
    ),
    "moss_transcribe_diarize": lambda _: chat(
        "MossTranscribeDiarizeProcessor", tf.MossTranscribeDiarizeFeatureExtractor(), **FRAMED
    ),
    "vibevoice_asr": lambda _: chat("VibeVoiceAsrProcessor", tf.VibeVoiceAcousticTokenizerFeatureExtractor(), **FRAMED),
    "kyutai_speech_to_text": lambda _: tf.KyutaiSpeechToTextProcessor(
        tf.KyutaiSpeechToTextFeatureExtractor(), word_tokenizer()
    ),
}


def config_of(model_type):
    if model_type == "speech-encoder-decoder":
        decoder = tf.BertConfig(**shrunken(tf.BertConfig().to_dict()))
        tokens = {f"{name}_token_id": TOKENS[name] for name in ("pad", "eos", "decoder_start")}
        return tf.SpeechEncoderDecoderConfig.from_encoder_decoder_configs(config_of("wav2vec2"), decoder, **tokens)
    kind = tf.CONFIG_MAPPING[model_type]
    fields = shrunken(kind().to_dict())
    if model_type in ("voxtral", "glmasr"):  # Their projectors read four frames at once.
        fields["audio_config"]["intermediate_size"] = 4 * WIDTH
    if model_type == "voxtral":
        fields["audio_token_id"] = 24
        fields["text_config"]["vocab_size"] = 296
    if model_type == "voxtral_realtime":
        fields["text_config"]["vocab_size"] = 296
    if model_type == "moonshine_streaming":
        fields["num_key_value_heads"] = 4
    if model_type == "kyutai_speech_to_text":
        fields["codec_config"] |= {"upsample_groups": WIDTH}
        fields["audio_pad_token_id"] = len(PIECES) + fields["num_codebooks"] * fields["codebook_vocab_size"]
    return kind(**fields)


def save_small(model_type, folder):
    """Save a model whose text varies with its sound. Gives the stock model and its processor."""
    if model_type not in tf.CONFIG_MAPPING:
        pytest.skip(f"transformers {tf.__version__} has no {model_type}")
    folder.mkdir(exist_ok=True)
    processor = PROCESSORS[model_type](folder)
    config = config_of(model_type)
    config.save_pretrained(folder)
    torch.manual_seed(0)
    model = recogniser_class(folder, model_type)[0](config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 and "embed_positions" not in name:
            parameter.normal_(0, 1.5 * parameter[0].numel() ** -0.5)
        elif name.endswith("bias"):
            parameter.normal_(0, 0.1)
    if model_type.startswith(("parakeet_rnnt", "parakeet_tdt", "nemotron")):
        model.generation_config.decoder_start_token_id = TOKENS["blank"]
        model.generation_config.suppress_tokens = list(range(len(PIECES), model.joint.head.out_features)) or None
    if model_type == "kyutai_speech_to_text":
        model.generation_config._from_model_config = False
        model.generation_config.update(audio_window_size=1, codec_use_cache=True, allow_custom_entries=True)
    if model_type.startswith("seamless"):
        model.generation_config._from_model_config = False
        model.generation_config.text_decoder_lang_to_code_id = {"eng": 5, "deu": 6}
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def stock_inputs(model, processor, samples, **asked):
    """As each model's page in transformers' documentation calls it, for German."""
    asked["return_tensors"] = "pt"
    rate = processor.feature_extractor.sampling_rate
    samples = at_rate(samples, rate)
    match model.config.model_type:
        case "voxtral":
            asked |= {"model_id": "voxtral", "sampling_rate": 16000, "format": ["wav"]}
            return processor.apply_transcription_request(audio=[samples], language="de", **asked)
        case "canary":
            return processor.apply_transcription_request(samples, source_language="de", **asked)
        case "qwen3_asr" | "omniasr" | "cohere_asr_v2":
            return processor.apply_transcription_request(samples, language="de", **asked)
        case "glmasr" | "audioflamingo3" | "moss_transcribe_diarize" | "vibevoice_asr":
            return processor.apply_transcription_request(samples, **asked)
        case "cohere_asr" | "nemotron3_5_asr":
            asked["language"] = "de"
    inputs = processor(audio=samples, sampling_rate=rate, **asked)
    return {**inputs, "tgt_lang": "deu"} if model.config.model_type.startswith("seamless") else inputs


def stock_tokens(model, inputs, **search):
    """The ids of the text that the stock model writes."""
    torch.manual_seed(0)
    if type(model).__name__.endswith("CTC"):
        blank = getattr(model.config, "blank_token_id", TOKENS["pad"])
        path = model(**inputs).logits[0].argmax(-1).tolist()
        return [token for token, _ in itertools.groupby(path) if token != blank]
    if hasattr(model, "joint"):
        written = model.generate(**inputs, max_new_tokens=999).sequences[0].tolist()
        return [token for token in written if token != TOKENS["blank"]]
    prompt = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    start = (1 + ("tgt_lang" in inputs)) if prompt is None else prompt.shape[1]
    if "decoder_input_ids" in inputs and prompt[0, 0] != TOKENS["decoder_start"]:
        start += model.generation_config.decoder_start_token_id is not None
    written = model.generate(**inputs, **search)[0, start:].tolist()
    return list(itertools.takewhile(lambda token: token != TOKENS["eos"], written))
