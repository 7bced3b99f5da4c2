"""Tiny models of every supported class, with awkward sizes, and batches with ragged labels."""

import torch
import transformers

VOCABULARY = 203
ROWS = 5
LENGTH = 7

CONFIGS = {
    "Whisper": dict(
        vocab_size=VOCABULARY, num_mel_bins=8, d_model=24, encoder_layers=3, decoder_layers=3,
        encoder_attention_heads=6, decoder_attention_heads=4, encoder_ffn_dim=38, decoder_ffn_dim=30,
        max_source_positions=11, max_target_positions=24, classifier_proj_size=8, pad_token_id=200, eos_token_id=200,
        bos_token_id=200, decoder_start_token_id=201, begin_suppress_tokens=None, init_std=0.2,
    ),
    "Bert": dict(
        vocab_size=VOCABULARY, hidden_size=20, num_hidden_layers=4, num_attention_heads=5, intermediate_size=34,
        max_position_embeddings=24, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, initializer_range=0.2,
    ),
    "GPT2": dict(
        vocab_size=VOCABULARY, n_embd=20, n_layer=4, n_head=5, n_inner=34, n_positions=24, resid_pdrop=0.0,
        embd_pdrop=0.0, attn_pdrop=0.0, summary_first_dropout=0.0, classifier_dropout=0.0, pad_token_id=0,
        bos_token_id=1, eos_token_id=1, initializer_range=0.2,
    ),
    "Llama": dict(
        vocab_size=VOCABULARY, hidden_size=36, num_hidden_layers=4, num_attention_heads=9, num_key_value_heads=3,
        head_dim=4, intermediate_size=34, max_position_embeddings=24, classifier_dropout=0.0, pad_token_id=0,
        bos_token_id=1, eos_token_id=1, initializer_range=0.2,
    ),
    "T5": dict(
        vocab_size=VOCABULARY, d_model=20, d_kv=6, d_ff=34, num_layers=4, num_decoder_layers=3, num_heads=5,
        relative_attention_num_buckets=8, dropout_rate=0.0, decoder_start_token_id=0,
    ),
}  # fmt: skip
DERIVED = ["Mistral", "Qwen2", "Qwen3", "Gemma"]
CONFIGS |= dict.fromkeys([*DERIVED, "Gemma2"], CONFIGS["Llama"])

_LLAMA = CONFIGS["Llama"]
_EVEN = {**CONFIGS["Llama"], "num_attention_heads": 6, "num_key_value_heads": 6, "head_dim": 6}
_TOKENS = dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=1, eos_token_id=1, initializer_range=0.2)
_PLAIN = dict(hidden_size=24, num_hidden_layers=3, num_attention_heads=3, intermediate_size=34, initializer_range=0.2)
_NO_DROPOUT = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
# Five experts do not divide. The grouped product needs widths that are multiples of four.
# With one label, some gradients come from the routers' loss alone. Its weight lifts them clear of rounding noise.
_MIXTURE = dict(
    _LLAMA, intermediate_size=12, num_experts_per_tok=2, router_aux_loss_coef=4.0, output_router_logits=True
)
CONFIGS |= {
    "OPT": dict(_TOKENS, **_PLAIN | dict(ffn_dim=34, word_embed_proj_dim=24, dropout=0.0, init_std=0.2)),
    "Bloom": dict(_TOKENS, hidden_size=24, n_layer=3, n_head=3),
    "Falcon": _TOKENS | _PLAIN,
    "GPTJ": dict(_TOKENS, n_embd=24, n_layer=3, n_head=3, rotary_dim=4),
    "GPTNeoX": _TOKENS | _PLAIN,
    "Phi3": _LLAMA,
    "Olmo2": _LLAMA,
    "Roberta": _TOKENS | _PLAIN | _NO_DROPOUT,
    "ModernBert": dict(_TOKENS | _PLAIN, cls_token_id=1, sep_token_id=1, local_attention=4),
    "Bart": dict(
        _TOKENS, d_model=24, encoder_layers=2, decoder_layers=2, encoder_attention_heads=3, decoder_attention_heads=3,
        encoder_ffn_dim=34, decoder_ffn_dim=34, dropout=0.0, init_std=0.2, forced_eos_token_id=None,
    ),
    "MT5": CONFIGS["T5"],
    "ViT": dict(_PLAIN, image_size=8, patch_size=4),
    "ResNet": dict(embedding_size=6, hidden_sizes=[8, 12], depths=[1, 1], layer_type="basic"),
    "Wav2Vec2": dict(
        _PLAIN, vocab_size=11, conv_dim=[8, 8], conv_kernel=[4, 3], conv_stride=[2, 2], num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2, hidden_dropout=0.0, activation_dropout=0.0, attention_dropout=0.0,
        final_dropout=0.0, layerdrop=0.0, apply_spec_augment=False,
    ),
    "Llava": dict(
        text_config=dict(_LLAMA, model_type="llama"), image_token_index=VOCABULARY - 1, image_seq_length=4,
        vision_config=dict(_PLAIN, model_type="clip_vision_model", image_size=8, patch_size=4),
    ),
    "Mixtral": dict(_MIXTURE, num_local_experts=5),
    "Qwen3Moe": dict(_MIXTURE, num_experts=5, moe_intermediate_size=8, mlp_only_layers=[0]),
    "Olmoe": dict(_MIXTURE, num_experts=5, initializer_range=0.1),
    "GptOss": dict(_MIXTURE, num_local_experts=5, sliding_window=4),
    "DeepseekV3": dict(
        _EVEN, n_routed_experts=6, n_group=2, topk_group=1, num_experts_per_tok=2, moe_intermediate_size=8,
        first_k_dense_replace=1, q_lora_rank=10, kv_lora_rank=8, qk_rope_head_dim=6, qk_nope_head_dim=4, v_head_dim=5,
    ),
}  # fmt: skip
MIXTURES = [f"{family}ForCausalLM" for family in ("Mixtral", "Qwen3Moe", "DeepseekV3", "Olmoe", "GptOss")]

_TEXT_HEADS = ["ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"]
HEADS = {
    "Whisper": ["Model", "ForConditionalGeneration", "ForAudioClassification", "ForCausalLM"],
    "Bert": [
        "Model", "ForPreTraining", "LMHeadModel", "ForMaskedLM", "ForNextSentencePrediction", "ForMultipleChoice",
        *_TEXT_HEADS,
    ],
    "GPT2": ["Model", "LMHeadModel", "DoubleHeadsModel", *_TEXT_HEADS],
    "Llama": ["Model", "ForCausalLM", *_TEXT_HEADS],
    "T5": ["Model", "ForConditionalGeneration", "EncoderModel", *_TEXT_HEADS],
}  # fmt: skip
CLASSES = [family + head for family, heads in HEADS.items() for head in heads]
WHISPER = "WhisperForConditionalGeneration"
LEADERS = [WHISPER, "BertForPreTraining", "GPT2LMHeadModel", "LlamaForCausalLM", "T5ForConditionalGeneration"]


def family_of(name):
    return max((family for family in CONFIGS if name.startswith(family)), key=len)


def build(name, **changes):
    """A model in training mode. Its biases and norms are random: a zero bias hides one that is added twice."""
    family = family_of(name)
    settings = {**CONFIGS[family], "num_labels": 2 if name.endswith("Answering") else 3, **changes}
    if name == "BertLMHeadModel":
        settings["is_decoder"] = True
    torch.manual_seed(0)
    model = getattr(transformers, name)(getattr(transformers, f"{family}Config")(**settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.train()


def batch_for(name, seed=0, rows=ROWS, length=LENGTH):
    """Different rows, padding, and labels that are ragged, with none at all in the second row."""
    generator = torch.Generator().manual_seed(seed)
    head = name.removeprefix(family_of(name))

    def integers(low, high, *shape):
        return torch.randint(low, high, (rows, *shape), generator=generator)

    def tokens(size, *shape, classes=VOCABULARY):
        labels = integers(0, classes, *shape, size)
        labels[torch.arange(size) >= integers(2, size + 1, *shape, 1)] = -100
        labels[1:2] = -100
        return labels

    choices = (3,) if head in ("ForMultipleChoice", "DoubleHeadsModel") else ()
    ends = integers(3, length + 1, *choices, 1)
    mask = (torch.arange(length) < ends).long()
    batch = {"input_ids": (integers(2, VOCABULARY, *choices, length) * mask).scatter(-1, ends - 1, 1)}
    batch["attention_mask"] = mask
    if name.startswith("Whisper") and head != "ForCausalLM":
        batch = {"input_features": torch.randn(rows, 8, 22, generator=generator)}
    if head == "ForImageClassification":
        batch = {"pixel_values": torch.randn(rows, 3, *[8 if name.startswith("ViT") else 24] * 2, generator=generator)}
    if head == "ForCTC":
        heard = (torch.arange(90) < integers(60, 91, 1)).long()
        labels = tokens(length - 2, classes=10)
        labels = labels.where(labels < 0, labels + 1)  # 0 is the blank.
        return {"input_values": torch.randn(rows, 90, generator=generator), "attention_mask": heard, "labels": labels}
    if name in ("WhisperModel", "T5Model"):
        batch["decoder_input_ids"] = integers(0, VOCABULARY, length - 2)
    if name.startswith("Llava"):
        batch["input_ids"] = batch["input_ids"].clamp(max=VOCABULARY - 2)
        batch["labels"] = tokens(length)
    elif head == "ForConditionalGeneration":
        batch["labels"] = tokens(length - 2)
    elif head in ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForPreTraining", "DoubleHeadsModel"):
        batch["labels"] = tokens(length, *choices)
    elif head == "ForTokenClassification":
        batch["labels"] = tokens(length, classes=3)
    elif head == "ForQuestionAnswering":
        batch["start_positions"] = integers(0, length)
        batch["end_positions"] = integers(0, length)
        batch["end_positions"][1:2] = length + 3  # Beyond the sequence, so the two means have different counts.
    elif not head.endswith("Model"):
        batch["labels"] = integers(0, 2 if head == "ForNextSentencePrediction" else 3)
    if head == "ForPreTraining":
        batch["next_sentence_label"] = integers(0, 2)
    if head == "DoubleHeadsModel":
        batch["mc_labels"] = integers(0, 3)
        batch["mc_token_ids"] = ends[..., 0] - 1
    return batch


def hidden_loss(outputs, batch):
    """A sum and a count for a model that has no loss of its own."""
    hidden = outputs.last_hidden_state
    total = (hidden * torch.linspace(-1, 2, hidden.shape[-1])).sin().sum()
    if outputs.get("pooler_output") is not None:
        total = total + outputs.pooler_output.square().sum()
    return total, hidden[..., 0].numel()


def loss_fn_for(name):
    return hidden_loss if name.removeprefix(family_of(name)) in ("Model", "EncoderModel") else None
