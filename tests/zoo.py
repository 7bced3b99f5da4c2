"""Tiny models of every supported class, with awkward sizes, and batches with ragged labels."""

import torch
import transformers

VOCABULARY, ROWS, LENGTH = 203, 5, 7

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
    if name in ("WhisperModel", "T5Model"):
        batch["decoder_input_ids"] = integers(0, VOCABULARY, length - 2)
    if head == "ForConditionalGeneration":
        batch["labels"] = tokens(length - 2)
    elif head in ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForPreTraining", "DoubleHeadsModel"):
        batch["labels"] = tokens(length, *choices)
    elif head == "ForTokenClassification":
        batch["labels"] = tokens(length, classes=3)
    elif head == "ForQuestionAnswering":
        batch["start_positions"], batch["end_positions"] = integers(0, length), integers(0, length)
        batch["end_positions"][1:2] = length + 3  # Beyond the sequence, so the two means have different counts.
    elif not head.endswith("Model"):
        batch["labels"] = integers(0, 2 if head == "ForNextSentencePrediction" else 3)
    if head == "ForPreTraining":
        batch["next_sentence_label"] = integers(0, 2)
    if head == "DoubleHeadsModel":
        batch["mc_labels"], batch["mc_token_ids"] = integers(0, 3), ends[..., 0] - 1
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
