"""Llama."""

from shardwright.parallel.families.terms import CLASSES, NEXT_TOKENS, SEQUENCE, SPAN
from shardwright.parallel.policy import Attention, Loss, Mlp, Policy, RmsNorm, Stack, Vocabulary

LLAMA = Policy(
    model_type="llama",
    attention=[Attention("self_attn", qkv=["q_proj", "k_proj", "v_proj"], out="o_proj")],
    mlp=[Mlp("layers.*.mlp", up=["gate_proj", "up_proj"], down="down_proj")],
    norms=[RmsNorm("LlamaRMSNorm")],
    vocabulary=Vocabulary(embedding="embed_tokens", head="lm_head"),
    stacks=[Stack("layers", stem=["embed_tokens"], tail=["norm"], positions=2048)],
    losses=[
        Loss("LlamaForCausalLM", NEXT_TOKENS, loss_kwargs=True),
        Loss("LlamaForSequenceClassification", SEQUENCE),
        Loss("LlamaForTokenClassification", CLASSES),
        Loss("LlamaForQuestionAnswering", SPAN),
    ],
)
