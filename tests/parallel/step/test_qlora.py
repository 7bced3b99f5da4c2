"""A base in 4 bits. The oracle is PEFT on the model that transformers loads with bitsandbytes."""

import copy
import math

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from hypothesis import given, settings, strategies as st

import shardwright as sw
from shardwright import Layout, Options
from shardwright.errors import ModelError, OptionError, StorageError
from shardwright.parallel.checkpoint.loading import not_finite
from shardwright.parallel.checkpoint.shards import local
from shardwright.parallel.layout import world_size
from shardwright.parallel.rewrite.packing import packed_split, window_of
from shardwright.parallel.rewrite.placement import Placement, Split
from shardwright.store.four_bit import Packing
from tests import zoo
from tests.marks import slow
from tests.parity import assert_close, core, gradients, label, share_of, whole_gradients
from tests.ranks import run_ranks

bnb = pytest.importorskip("bitsandbytes")

NF4 = Options(frozen_dtype="nf4", self_check=False)
LLAMA = "LlamaForCausalLM"
GPT2 = "GPT2LMHeadModel"


def _lora(**settings):
    return peft.LoraConfig(**{"r": 3, "target_modules": "all-linear", **settings})


def _randomised(model):
    """The same adapter, whichever class PEFT gives its layers. A zero factor would hide the other's gradient."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.copy_(0.2 * torch.randn(parameter.shape, generator=generator))
    return model.train()


def _load(name, folder, **quantisation):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **quantisation) if quantisation else None
    keywords = {"quantization_config": config, "device_map": "cpu"} if config else {}
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32, **keywords)


def _adapted(name, folder, lora=None, **quantisation):
    return _randomised(peft.get_peft_model(_load(name, folder, **quantisation), lora or _lora()))


def _oracle(name, folder, lora=None):
    return _adapted(name, folder, lora, bnb_4bit_quant_type="nf4")


def _assert_same_step(parallel, oracle, batch, what):
    oracle.zero_grad()
    expected = oracle(**batch).loss
    expected.backward()
    assert_close({"loss": parallel.forward_backward(share_of(batch, parallel))}, {"loss": expected.detach()}, what)
    assert_close(whole_gradients(parallel), gradients(core(oracle)), what)


def _check_layouts(name, folder, layouts):
    oracle = _oracle(name, folder)
    for layout in layouts:
        model = _adapted(name, folder)
        planned = sw.plan(model, layout, NF4).ranks[dist.get_rank()].parameter_bytes
        parallel = sw.parallelize(model, layout, NF4)
        assert sum(local(each).nbytes for each in model.parameters()) == planned
        _assert_same_step(parallel, oracle, zoo.batch_for(name), label(layout))
        loaded = sw.ParallelModel.from_pretrained(folder, layout, NF4, lora=_lora())
        for path, parameter in model.named_parameters():
            if not parameter.requires_grad:
                found = local(loaded.module.get_parameter(path))
                assert torch.equal(found.view(torch.int32), local(parameter).view(torch.int32)), path


@pytest.mark.parity
@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        (LLAMA, [Layout(tp=2), Layout(dp=2), Layout(pp=2)]),
        slow(LLAMA, [Layout(cp=2), Layout(tp=2, sequence_parallel=True), Layout(pp=2, schedule="zbv")]),
        slow(LLAMA, [Layout(tp=2, dp=2), Layout(tp=4), Layout(pp=2, dp=2), Layout(tp=2, pp=2)]),
        slow(GPT2, [Layout(tp=2), Layout(dp=2)]),
        slow(zoo.WHISPER, [Layout(tp=2), Layout(pp=2)]),
        slow("T5ForConditionalGeneration", [Layout(tp=2)]),
    ],
)
def test_every_layout_has_the_gradients_of_peft_on_bitsandbytes(name, layouts, tmp_path):
    zoo.build(name).save_pretrained(tmp_path)
    run_ranks(world_size(layouts[0]), _check_layouts, name, tmp_path, layouts)


def _check_experts(folder, layouts):
    name = "MixtralForCausalLM"
    lora = _lora(target_modules=["q_proj", "o_proj"])
    oracle = _oracle(name, folder, lora)
    for experts in (each for each in oracle.parameters() if each.ndim == 3):
        for matrix in experts.data:
            matrix.copy_(bnb.functional.dequantize_4bit(*bnb.functional.quantize_4bit(matrix, quant_type="nf4")))
    for layout in layouts:
        parallel = sw.ParallelModel.from_pretrained(folder, layout, NF4, lora=lora).train()
        shards = parallel._executor.shards
        for placement in (each for each in shards.held if ".lora_" in each.name):
            for box in shards.boxes(placement):
                whole = core(oracle).get_parameter(placement.name).detach()
                local(shards.model.get_parameter(placement.name))[box.local] = whole[box.whole]
        _assert_same_step(parallel, oracle, zoo.batch_for(name), label(layout))


@pytest.mark.slow
@pytest.mark.parity
def test_each_expert_is_quantised_like_a_linear(tmp_path):
    zoo.build("MixtralForCausalLM").save_pretrained(tmp_path)
    run_ranks(2, _check_experts, tmp_path, [Layout(dp=2, ep=2), Layout(tp=2), Layout(dp=2)])


def _check_loaded(name, folder, layouts, quantisation):
    oracle = _adapted(name, folder, **quantisation)
    batch = zoo.batch_for(name)
    for layout in layouts:
        model = _adapted(name, folder, **quantisation)
        with pytest.raises(OptionError):  # A refusal leaves the model as it was.
            sw.parallelize(model, Layout(dp=3))
        parallel = sw.parallelize(model, layout)
        _assert_same_step(parallel, oracle, batch, label(layout))
        parallel.save_pretrained(folder / "merged", merge_lora=True)
        assert sw.restore(parallel) is model
        assert list(map(type, model.modules())) == list(map(type, oracle.modules()))
        expected = {"logits": oracle(**batch).logits.detach()}
        assert_close({"logits": model(**batch).logits.detach()}, expected, "restored")
        assert_close({"logits": _load(name, folder / "merged")(**batch).logits.detach()}, expected, "merged")


@pytest.mark.parity
@pytest.mark.parametrize(
    ("name", "layouts", "quantisation"),
    [
        (LLAMA, [Layout(dp=2)], {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}),
        slow(GPT2, [Layout(pp=2), Layout(tp=2)], {"bnb_4bit_quant_type": "fp4"}),
        slow(
            "Qwen2ForCausalLM", [Layout(pp=2)], {"bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": torch.bfloat16}
        ),
    ],
)
def test_a_model_that_came_in_four_bits_keeps_its_codes(name, layouts, quantisation, tmp_path):
    zoo.build(name).save_pretrained(tmp_path)
    run_ranks(2, _check_loaded, name, tmp_path, layouts, quantisation)


def test_a_model_that_has_been_called_for_inference_keeps_its_weights(tmp_path):
    """On a CPU with bf16 products, bitsandbytes then rearranges the codes, and rounds the scales to bf16."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    zoo.build(LLAMA, **sizes).save_pretrained(tmp_path)
    model = _oracle(LLAMA, tmp_path)
    batch = zoo.batch_for(LLAMA)
    expected = model(**batch).logits.detach()
    with torch.no_grad():
        model.eval()(**batch)
    assert_close({"logits": sw.parallelize(model)(**batch).logits}, {"logits": expected}, "after inference", 0.05)


def _check_saving(folder):
    batch = zoo.batch_for(LLAMA)

    def start(layout, options=NF4):
        parallel = sw.ParallelModel.from_pretrained(folder, layout, options, lora=_lora()).train()
        return parallel, torch.optim.AdamW(parallel.parameter_groups(), lr=0.02)

    def step(parallel, optimizer):
        parallel.forward_backward(share_of(batch, parallel))
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": parallel.loss(share_of(batch, parallel))}

    first = start(Layout(tp=2))
    assert not_finite(first[0]._executor.shards) == []
    trained = step(*first)
    first[0].save_checkpoint(folder / "checkpoint", first[1])
    first[0].save_pretrained(folder / "adapter")
    in_peft = peft.PeftModel.from_pretrained(_load(LLAMA, folder, bnb_4bit_quant_type="nf4"), folder / "adapter")
    assert_close({"loss": in_peft.train()(**batch).loss.detach()}, trained, "in plain PEFT")
    second = start(Layout(dp=2))
    second[0].load_checkpoint(folder / "checkpoint", second[1])
    assert_close(step(*second), step(*first), "resumed")
    wide = start(Layout(dp=2), Options())
    with pytest.raises(StorageError, match=r"are in nf4 in the checkpoint .* but not in 4 bits here"):
        wide[0].load_checkpoint(folder / "checkpoint", wide[1])


def test_the_adapter_loads_in_peft_and_a_checkpoint_resumes_under_another_layout(tmp_path):
    zoo.build(LLAMA).save_pretrained(tmp_path)
    run_ranks(2, _check_saving, tmp_path)


def _check_bytes():
    model = peft.get_peft_model(zoo.build(LLAMA, hidden_size=576, head_dim=64, intermediate_size=1376 * 2), _lora())
    paths = [path for path, _ in model.named_parameters() if ".base_layer." in path]
    shares = []
    for layout, options in ((Layout(tp=2), Options(frozen_dtype="bf16")), (Layout(tp=2), NF4)):
        held = sw.parallelize(copy.deepcopy(model), layout, options).module
        shares.append(sum(local(held.get_parameter(path)).untyped_storage().nbytes() for path in paths))
    assert shares[1] <= 0.3 * shares[0]


@pytest.mark.slow
def test_frozen_matrices_take_under_a_third_of_bf16s_bytes_even_if_a_cut_splits_blocks():
    run_ranks(2, _check_bytes)


@pytest.mark.parity
def test_dora_reads_the_values_of_a_packed_weight(tmp_path):
    zoo.build(LLAMA).save_pretrained(tmp_path)
    lora = _lora(use_dora=True)
    parallel = sw.parallelize(_adapted(LLAMA, tmp_path, lora), options=NF4)
    _assert_same_step(parallel, _oracle(LLAMA, tmp_path, lora), zoo.batch_for(LLAMA), "DoRA")


def test_what_would_spoil_the_codes_is_refused():
    with pytest.raises(OptionError, match="Give it LoRA"):
        sw.parallelize(zoo.build(LLAMA), options=NF4)
    parallel = sw.parallelize(peft.get_peft_model(zoo.build(LLAMA), _lora()), options=NF4)
    parallel.module.requires_grad_(True)
    with pytest.raises(ModelError, match="stored in 4 bits, so it cannot train"):
        parallel.forward_backward(zoo.batch_for(LLAMA))
    parallel.module.half()
    with pytest.raises(ModelError, match="has spoilt the model's 4-bit weights"):
        parallel.loss(zoo.batch_for(LLAMA))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(2, 70), st.sampled_from([2, 24, 64, 100, 192]), st.booleans(), st.integers(0, 1), st.data())
def test_any_cut_has_the_values_that_bitsandbytes_gives_the_whole(rows, width, transposed, dim, data):
    matrix = torch.randn(rows, width, generator=torch.Generator().manual_seed(rows))
    expected = bnb.functional.dequantize_4bit(*bnb.functional.quantize_4bit(matrix, quant_type="nf4"))
    matrix, expected = (each.T if transposed else each for each in (matrix, expected))
    packing = Packing(tuple(matrix.shape), transposed)
    end = data.draw(st.integers(1, matrix.shape[dim] - 1))
    cut = Split(dim, ((range(end),), (range(end, matrix.shape[dim]),)))
    placement = Placement(("w",), packing.packed_shape, packed_split(packing, cut), packing=packing, cut=cut)
    for part in range(2):
        own = torch.empty(placement.local_shape(part))
        for box in placement.boxes(part):
            packing.pack(lambda box: matrix[box.whole], box, own)
        found = packing.unpack(own, window=window_of(packing, cut, part))
        assert torch.equal(found, placement.unpacked.take(expected, part))
    owned = [box for part in range(2) for box in placement.boxes(part, owned=True)]
    assert sum(math.prod(box.size) for box in owned) == math.prod(placement.shape)
