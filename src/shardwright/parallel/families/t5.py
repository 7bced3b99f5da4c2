"""T5, with its plain or gated MLP and its tied or untied head."""

from shardwright.parallel.families.terms import CLASSES, SEQUENCE, SPAN, TOKENS
from shardwright.parallel.policy import Attention, Loss, Mlp, Policy, RmsNorm, Stack, Vocabulary

T5 = Policy(
    model_type="t5",
    attention=[
        Attention(
            "layer.*.*Attention",
            qkv=["q", "k", "v"],
            out="o",
            head_size="key_value_proj_dim",
            per_head=["n_heads", "inner_dim"],
            head_tables=["relative_attention_bias"],
        )
    ],
    mlp=[Mlp("DenseReluDense", up=["wi", "wi_0", "wi_1"], down="wo")],
    norms=[RmsNorm("T5LayerNorm")],
    vocabulary=Vocabulary(embedding=["shared", "embed_tokens"], head="lm_head"),
    stacks=[
        Stack("encoder.block", stem=["shared", "embed_tokens"], tail=["final_layer_norm"]),
        Stack("decoder.block", stem=["embed_tokens"], tail=["final_layer_norm"], reads="encoder.block", positions=128),
    ],
    losses=[
        Loss("T5ForConditionalGeneration", TOKENS, decoder_inputs=True),
        Loss("T5ForSequenceClassification", SEQUENCE),
        Loss("T5ForTokenClassification", CLASSES),
        Loss("T5ForQuestionAnswering", SPAN),
    ],
)
