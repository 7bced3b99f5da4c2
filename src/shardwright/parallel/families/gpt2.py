"""GPT-2."""

from shardwright.parallel.families.terms import CLASSES, NEXT_TOKENS, SEQUENCE, SPAN
from shardwright.parallel.policy import Attention, Loss, Mlp, Policy, Stack, Term, Vocabulary

_PER_HEAD = ["num_heads", "split_size"]

GPT2 = Policy(
    model_type="gpt2",
    attention=[
        Attention("h.*.attn", qkv=["c_attn"], out="c_proj", per_head=_PER_HEAD),
        Attention("h.*.crossattention", qkv=["q_attn", "c_attn"], out="c_proj", per_head=_PER_HEAD, optional=True),
    ],
    mlp=[Mlp("h.*.mlp", up=["c_fc"], down="c_proj")],
    vocabulary=Vocabulary(embedding="wte", head="lm_head"),
    stacks=[Stack("h", stem=["wte", "wpe"], tail=["ln_f"], positions="n_positions")],
    losses=[
        Loss("GPT2LMHeadModel", NEXT_TOKENS, loss_kwargs=True),
        Loss(
            "GPT2DoubleHeadsModel",
            [*NEXT_TOKENS, Term("classes", logits="mc_logits", labels="mc_labels", output="mc_loss")],
        ),
        Loss("GPT2ForSequenceClassification", SEQUENCE),
        Loss("GPT2ForTokenClassification", CLASSES),
        Loss("GPT2ForQuestionAnswering", SPAN),
    ],
)
