import pytest
import transformers

import shardwright as sw
from shardwright import Layout
from tests import zoo
from tests.parity import check_parity


@pytest.mark.parametrize(
    "name",
    [*(f"{family}ForCausalLM" for family in zoo.DERIVED), "Qwen3ForSequenceClassification", "MistralModel"],
)
def test_a_derived_policy_gives_the_stock_numbers(name):
    check_parity(name, Layout(tp=2, pp=2, sequence_parallel=True))


def test_logits_that_the_model_changes_after_its_head_are_kept():
    config = dict(final_logit_softcapping=2.0, attn_logit_softcapping=1.0, attn_implementation="eager")
    check_parity("Gemma2ForCausalLM", Layout(tp=2), config=config)


@pytest.mark.parametrize("family", zoo.DERIVED)
def test_derived_norms_are_fused(family):
    replaced = {(change.old, change.new) for change in sw.plan(zoo.build(f"{family}ForCausalLM")).replacements}
    assert (f"{family}RMSNorm", "FusedRmsNorm") in replaced


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (transformers.DistilBertConfig(), "no tensor-parallel plan"),
        (transformers.Phi3Config(num_hidden_layers=2), "style"),
        (transformers.Olmo2Config(num_hidden_layers=2), "style"),
        (transformers.GPTNeoXConfig(num_hidden_layers=2), "packs several projections"),
    ],
    ids=lambda value: getattr(value, "model_type", None),
)
def test_what_cannot_be_derived_is_refused_with_the_supported_families(config, reason):
    with pytest.raises(sw.PolicyError, match=f"{reason}.*Supported: bert, gpt2, llama, t5, whisper"):
        sw.plan(config)
