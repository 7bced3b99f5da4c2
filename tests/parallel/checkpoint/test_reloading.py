"""What is saved is what was trained: stock transformers and PEFT reload it to the trained loss."""

import dataclasses
import itertools
import random

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import shardwright as sw
from shardwright import Layout
from shardwright.parallel.checkpoint.loading import read_into
from shardwright.parallel.layout import world_size
from tests import zoo
from tests.marks import slow
from tests.parallel.hf_trainer import runs
from tests.parity import share_of
from tests.ranks import run_ranks

LLAMA = "LlamaForCausalLM"
ADDED = 5
ADAPTERS = ["none", "default", "named", "several", "copies", "norms", "tokens", "added to transformers"]
TWO_RANKS = [Layout(tp=2), Layout(pp=2), Layout(dp=2), Layout(cp=2), Layout(dp=2, zero=0)]
FOUR_RANKS = [Layout(tp=2, pp=2), Layout(tp=2, dp=2), Layout(pp=2, dp=2, schedule="zbv")]


@dataclasses.dataclass
class Case:
    layout: Layout
    adapter: str
    tied: bool
    resized: bool
    dtype: torch.dtype


def cases(layouts, count, seed):
    """Adapters and layouts go round, so that each is met, and the rest is drawn."""
    draw = random.Random(seed)
    pairs = itertools.islice(zip(itertools.cycle(layouts), itertools.cycle(ADAPTERS)), count)
    types = [torch.float32, torch.float32, torch.bfloat16]
    return [Case(*pair, draw.random() < 0.5, draw.random() < 0.6, draw.choice(types)) for pair in pairs]


def write_base(folder, tied=False, dtype=torch.float32):
    zoo.build(LLAMA, tie_word_embeddings=tied, num_hidden_layers=4).to(dtype).save_pretrained(folder)
    runs.tokenizer().save_pretrained(folder)


def _base(case, folder, seed, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    torch.manual_seed(seed)
    if case.resized:
        model.resize_token_embeddings(zoo.VOCABULARY + ADDED, mean_resizing=False)
    return model


def _adapted(model, kind):
    def config(**more):
        return peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **more)

    if kind == "none":
        return model
    if kind == "added to transformers":
        model.add_adapter(config(), "ours")
        return model
    more = {
        "copies": dict(modules_to_save=["embed_tokens"]),
        "several": dict(modules_to_save=["norm"]),
        "tokens": dict(trainable_token_indices=[3, 4]),
    }.get(kind, {})
    model = peft.get_peft_model(model, config(**more), adapter_name="ours" if kind == "named" else "default")
    if kind == "several":
        model.add_adapter("ours", config(**more))
        model.set_adapter("ours")
    if kind == "norms":
        model.get_base_model().model.norm.requires_grad_(True)
    return model


def _reloaded(case, base, folder):
    if case.adapter == "none":
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    home = folder / "ours" if case.adapter in ("named", "several") else folder
    return peft.PeftModel.from_pretrained(_base(case, base, 2, torch.float32), home)


def _check(case, base, folder):
    model = _adapted(_base(case, base, 1, case.dtype), case.adapter)
    parallel = sw.parallelize(model, case.layout, sw.Options(self_check=False))
    ids = torch.randint(2, model.config.vocab_size, (4, 8), generator=torch.Generator().manual_seed(0))
    ids[:, :3] = torch.tensor([3, 4, model.config.vocab_size - 1])
    batch = {"input_ids": ids, "labels": ids}
    optimizer = torch.optim.SGD(parallel.parameter_groups(), lr=0.1)
    is_first = dist.get_rank() == 0

    def step():
        parallel.forward_backward(share_of(batch, parallel))
        optimizer.step()
        optimizer.zero_grad()
        return float(parallel.loss(share_of(batch, parallel)))

    def loss_of(stock):
        return float(stock(**batch).loss.detach())

    if is_first and case.resized:
        tokenizer = runs.tokenizer()
        tokenizer.add_tokens(["<tool>"])
        tokenizer.save_pretrained(folder)
    first = step()
    parallel.save_pretrained(folder)
    trained = step()
    assert abs(first - trained) > 2e-3
    parallel.save_pretrained(folder, dtype="fp32")
    if is_first:
        assert loss_of(_reloaded(case, base, folder)) == pytest.approx(trained, rel=1e-5)
        assert len(transformers.AutoTokenizer.from_pretrained(folder)) == zoo.VOCABULARY + case.resized
    step()
    read_into(parallel._executor.shards, model, str(folder))
    assert float(parallel.loss(share_of(batch, parallel))) == pytest.approx(trained, rel=1e-6)
    if case.adapter in ("named", "several", "norms", "added to transformers"):
        parallel.save_pretrained(folder / "merged", merge_lora=True, dtype="fp32")
        if is_first:
            merged = transformers.AutoModelForCausalLM.from_pretrained(folder / "merged")
            assert loss_of(merged) == pytest.approx(trained, rel=1e-5)
    if case.dtype == torch.bfloat16:
        parallel.save_pretrained(folder / "own")
        if is_first:
            _assert_rounded_to_bf16(case, folder)


def _assert_rounded_to_bf16(case, folder):
    for file in (folder / "own").rglob("*.safetensors"):
        exact = load_file(folder / file.relative_to(folder / "own"))
        for name, tensor in load_file(file).items():
            assert tensor.dtype == torch.bfloat16 or "lora_" in name or "tokens_delta" in name, name
            assert ((tensor - exact[name]).abs() <= exact[name].abs() * torch.finfo(tensor.dtype).eps).all(), name
    if case.adapter == "none":
        assert transformers.AutoModelForCausalLM.from_pretrained(folder / "own").dtype == torch.bfloat16


def _check_all(drawn, folder):
    for index, case in enumerate(drawn):
        try:
            _check(case, folder / f"{case.tied}-{case.dtype}", folder / str(index))
        except Exception as error:
            raise AssertionError(f"{case} fails") from error


@pytest.mark.parametrize(
    "drawn", [cases(TWO_RANKS, 10, 0), slow(cases(TWO_RANKS, 40, 1)), slow(cases(FOUR_RANKS, 12, 2))]
)
@pytest.mark.parity
def test_the_saved_model_reloads_to_the_trained_loss(drawn, tmp_path):
    for tied, dtype in {(case.tied, case.dtype) for case in drawn}:
        write_base(tmp_path / f"{tied}-{dtype}", tied, dtype)
    run_ranks(world_size(drawn[0].layout), _check_all, drawn, tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_steps_that_are_smaller_than_a_half_types_gaps_are_not_rounded_away(dtype, tmp_path):
    model = zoo.build(LLAMA, hidden_size=144, intermediate_size=256).to(dtype)
    parallel = sw.parallelize(model)
    batch = zoo.batch_for(LLAMA)
    before = float(parallel.forward_backward(batch))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= parameter.grad.sign() * parameter.abs() * torch.finfo(dtype).eps / 5
    trained = float(parallel.loss(batch))
    for name in ("first", "second"):
        parallel.save_pretrained(tmp_path / name)
    first, second = (load_file(tmp_path / name / "model.safetensors") for name in ("first", "second"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert {tensor.dtype for tensor in first.values()} == {dtype}
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "first", dtype=torch.float32)
    assert float(reloaded(**batch).loss.detach()) - before == pytest.approx(trained - before, rel=0.1)
