import subprocess
import sys

import pytest
import transformers

from shardwright import Layout, Options, PolicyError
from shardwright.parallel.api.verify import Check, run_check
from shardwright.parallel.layout import world_size
from tests import zoo
from tests.marks import slow
from tests.ranks import run_ranks

# NeoX interleaves its packed projection by head, so this fits the model's structure and is wrong.
WRONG = """
import shardwright as sw
NEOX = sw.Policy(
    model_type="gpt_neox",
    attention=[sw.Attention("attention", qkv=["query_key_value"], out="dense", head_size="head_size")],
    stacks=[sw.Stack("layers", stem=["embed_in"])],
    losses=[sw.Loss("GPTNeoXForCausalLM", [sw.Term("classes", shift=True)])],
)
"""


def report_of(check):
    return run_ranks(world_size(check.layout), run_check, check)[-1]


def _check_all(folder, names):
    for name in names:
        report = run_check(Check(str(folder), Layout(tp=2), Options(), name))
        assert report.passed, (name, report)
        assert max(report.errors.values()) > 0


@pytest.mark.parametrize("family", [slow("Whisper"), slow("Bert"), "GPT2", slow("T5")])
@pytest.mark.parity
def test_it_passes_for_every_head_on_saved_weights(family, tmp_path):
    leader = next(name for name in zoo.LEADERS if name.startswith(family))
    zoo.build(leader, num_labels=2, dropout=0.1, resid_pdrop=0.1, dropout_rate=0.1).save_pretrained(tmp_path)
    run_ranks(2, _check_all, tmp_path, [family + head for head in zoo.HEADS[family]])


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (transformers.WhisperConfig(d_model=1280, encoder_attention_heads=20, decoder_attention_heads=20), zoo.WHISPER),
        slow(transformers.Qwen2Config(vocab_size=1000, num_key_value_heads=4), "Qwen2ForCausalLM"),
    ],
    ids=["whisper", "qwen2"],
)
@pytest.mark.parity
def test_a_large_config_is_checked_on_a_shrunken_copy(config, name, tmp_path):
    config.save_pretrained(tmp_path)
    assert report_of(Check(str(tmp_path), Layout(pp=2), Options(), name, shrink=True)).passed


@pytest.mark.parity
def test_lossy_options_pass_only_at_their_own_tolerance(tmp_path):
    zoo.build("GPT2LMHeadModel", initializer_range=0.02).save_pretrained(tmp_path)
    report = report_of(Check(str(tmp_path), Layout(tp=2, fp8_communication=True), Options(precision="fp16")))
    assert report.passed
    assert max(report.errors.values()) > 1e-3


@pytest.mark.slow
@pytest.mark.parity
def test_the_command_catches_a_wrong_policy(tmp_path):
    sizes = dict(vocab_size=99, hidden_size=32, num_attention_heads=4, intermediate_size=64, num_hidden_layers=2)
    transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**sizes)).save_pretrained(tmp_path)
    (tmp_path / "wrong.py").write_text(WRONG)
    policy = f"{tmp_path / 'wrong.py'}:NEOX"
    assert report_of(Check(str(tmp_path), Layout(pp=2), Options(), policy=policy)).passed
    command = [sys.executable, "-m", "shardwright", "verify", str(tmp_path), "--tp", "2", "--policy", policy]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert "MISMATCH" in done.stdout
    assert "attention.query_key_value" in done.stdout
    with pytest.raises(PolicyError, match=r"no policy named 'NEO'. It has: NEOX"):
        run_check(Check(str(tmp_path), Layout(), Options(), policy=policy[:-1]))
