"""BERT."""

from shardwright.parallel.families.terms import CLASSES, NEXT_TOKENS, SEQUENCE, SPAN, TOKENS
from shardwright.parallel.policy import Attention, Loss, Mlp, Policy, Stack, Term, Vocabulary

BERT = Policy(
    model_type="bert",
    attention=[
        Attention(
            "layer.*.*attention",  # Also `crossattention`, in a decoder.
            qkv=["self.query", "self.key", "self.value"],
            out="output.dense",
            head_size="attention_head_size",
            per_head=["num_attention_heads", "all_head_size"],
        )
    ],
    mlp=[Mlp("encoder.layer.*", up=["intermediate.dense"], down="output.dense")],
    vocabulary=Vocabulary(embedding="embeddings.word_embeddings", head="predictions.decoder"),
    stacks=[Stack("encoder.layer", stem=["embeddings"], positions=256)],
    losses=[
        Loss(
            "BertForPreTraining",
            [
                Term("tokens", logits="prediction_logits"),
                Term("classes", logits="seq_relationship_logits", labels="next_sentence_label"),
            ],
        ),
        Loss("BertLMHeadModel", NEXT_TOKENS, loss_kwargs=True),
        Loss("BertForMaskedLM", TOKENS),
        Loss("BertForNextSentencePrediction", CLASSES),
        Loss("BertForSequenceClassification", SEQUENCE),
        Loss("BertForMultipleChoice", CLASSES),
        Loss("BertForTokenClassification", CLASSES),
        Loss("BertForQuestionAnswering", SPAN),
    ],
)
