"""Whisper."""

from shardwright.parallel.families.terms import CLASSES, TOKENS
from shardwright.parallel.policy import Attention, Loss, Mlp, Padding, Policy, Stack, Vocabulary

WHISPER = Policy(
    model_type="whisper",
    attention=[Attention("*_attn", qkv=["q_proj", "k_proj", "v_proj"], out="out_proj", per_head=["num_heads"])],
    mlp=[Mlp("layers.*", up=["fc1"], down="fc2")],
    vocabulary=Vocabulary(embedding="decoder.embed_tokens", head="proj_out"),
    stacks=[
        Stack(
            "encoder.layers",
            stem=["conv1", "conv2", "embed_positions"],
            tail=["layer_norm"],
            positions="max_source_positions",
            layerdrop="layerdrop",
            every_layer="use_weighted_layer_sum",
            # The less sound there is, the more the padding counts.
            padding=Padding("input_features", stride=2, groups=[(0, 2), (75, 4), (200, 6)]),
        ),
        Stack(
            "decoder.layers",
            stem=["embed_tokens", "embed_positions"],
            tail=["layer_norm"],
            reads="encoder.layers",
            positions=96,  # About what 30 s of speech comes to.
            layerdrop="layerdrop",
        ),
    ],
    losses=[
        Loss("WhisperForConditionalGeneration", TOKENS, decoder_inputs=True, longest="max_target_positions"),
        Loss("WhisperForCausalLM", TOKENS),  # Unlike other causal models, it does not shift its labels.
        Loss("WhisperForAudioClassification", CLASSES),
    ],
)
