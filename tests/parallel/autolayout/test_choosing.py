import json
import re

import pytest
import torch
import transformers

import shardwright as sw
from shardwright.parallel.api.planning import Planner
from shardwright.parallel.autolayout import hardware
from shardwright.parallel.autolayout.hardware import bytes_of
from shardwright.parallel.autolayout.search import MARGIN, Budget, LayoutSearch
from shardwright.parallel.autolayout.usage import Usage, trace
from shardwright.parallel.layers import remaking
from shardwright.parallel.layout import world_size
from shardwright.parallel.rewrite.skeleton import build_skeleton
from shardwright.tuning.run.prepare import prepare
from shardwright.tuning.run.recipe import resolve
from tests import zoo
from tests.cli.conftest import command  # noqa: F401
from tests.marks import slow
from tests.tuning.run.test_text import flags_for
from tests.tuning.small import finetune

BF16 = sw.Options(precision="bf16")


def llama(**sizes):
    return transformers.LlamaConfig(**sizes, architectures=["LlamaForCausalLM"])


@pytest.mark.parametrize(
    "name", ["LlamaForCausalLM", "GPT2LMHeadModel", zoo.WHISPER, "MixtralForCausalLM", "BloomForCausalLM"]
)
def test_the_trace_counts_what_a_real_run_keeps_in_its_layers(name, monkeypatch):
    model = zoo.build(name, **{"output_router_logits": False} if "Mixtral" in name else {})
    length = 16
    kept = {}
    policy = Planner(model, None, sw.Layout()).policy(sw.Layout())
    total = sum(trace(model, policy, sw.Options(), length, "cpu", False).layers, Usage())
    sw.parallelize(model, options=sw.Options(self_check=False))
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    pack = remaking._pack

    def keep(tensor):
        packed = pack(tensor)
        if not isinstance(packed, remaking._Remade) and tensor.untyped_storage().data_ptr() not in weights:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return packed

    monkeypatch.setattr(remaking, "_pack", keep)
    ids = torch.arange(length)[None]
    inputs = (
        {"input_features": torch.randn(1, 8, 22), "decoder_input_ids": ids}
        if name == zoo.WHISPER
        else {"input_ids": ids}
    )
    model(**inputs, use_cache=False)
    real = sum(storage.nbytes() for storage in kept.values())
    assert total.split + total.entering + total.between + total.masks == pytest.approx(real, rel=0.05)


def test_a_model_that_fits_gets_plain_data_parallelism():
    small = llama(hidden_size=1024, intermediate_size=2816, num_hidden_layers=8, num_attention_heads=8)
    layout, options = sw.choose_layout(small, processes=8, memory="80GB", batch_size=64, device="cuda")
    assert (layout.dp, layout.replicas, layout.microbatches, options) == (8, 1, None, sw.Options())


def test_on_a_cpu_weights_that_fit_are_not_sharded_and_gathering_them_is_dear():
    small = llama(hidden_size=512, intermediate_size=1408, num_hidden_layers=6, num_attention_heads=8)
    budget = Budget(processes=2, memory="8GB", batch_size=8, sequence_length=256, device="cpu")
    search = LayoutSearch(build_skeleton(small), budget, sw.Options())
    whole, sharded = (search.estimate(sw.Layout(dp=2, zero=zero), sw.Options()) for zero in (0, 3))
    assert search.best(1) == [whole]
    assert sharded.seconds > 1.1 * whole.seconds


def test_a_large_model_keeps_tp_within_a_host_and_changes_no_result():
    config = llama(hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64)
    budget = Budget(
        processes=64, memory="80GB", batch_size=16, sequence_length=8192, processes_per_host=4, device="cuda"
    )
    best = LayoutSearch(build_skeleton(config), budget, BF16).best(4)
    assert len(best) == 4
    assert best[0].seconds <= 1.03 * min(each.seconds for each in best)
    for each in best:
        layout = each.layout
        assert world_size(layout) == 64
        assert layout.tp <= 4
        assert each.memory * MARGIN <= 80e9
        assert not layout.fp8_communication
        assert layout.microbatches is None
        assert each.options == sw.Options(precision="bf16", recompute=each.options.recompute)
    rank = sw.plan(config, best[0].layout, best[0].options, processes=64).ranks[0]
    assert best[0].memory > 4 * rank.parameter_bytes


def test_each_remedy_for_a_model_that_does_not_fit_makes_it_fit():
    config = llama(hidden_size=512, intermediate_size=1024, num_hidden_layers=4, num_attention_heads=8)
    given = dict(processes=2, memory="1.5GB", batch_size=64, sequence_length=2048, device="cuda")
    with pytest.raises(sw.OptionError, match="No layout") as caught:
        sw.choose_layout(config, **given)
    size, finer, more = re.search(r"with ([\d.]+ GB) for each.*=(\d+).*or (\d+) proc", str(caught.value)).groups()
    for change in ({"memory": size}, {"microbatches": int(finer)}, {"processes": int(more)}):
        assert world_size(sw.choose_layout(config, **given | change)[0]) == (given | change)["processes"]


def test_an_axis_that_the_model_refuses_is_not_chosen():
    model = zoo.build("BloomForCausalLM")
    best = LayoutSearch(model, Budget(processes=2, memory="1GB", batch_size=1, sequence_length=512), sw.Options()).best(
        9
    )
    assert {each.layout.cp for each in best} == {1}
    assert len(best) == 3


def test_sizes_are_read_as_people_write_them():
    assert list(map(bytes_of, ["80GB", " 80 gb", "80G", "1.5GiB", 10**9])) == [80e9, 80e9, 80e9, 1.5 * 2**30, 1e9]
    for bad in (80, "80", "0GB", "lots", None):
        with pytest.raises(sw.OptionError, match="with its unit"):
            bytes_of(bad)


def test_plan_lists_layouts_that_it_then_accepts(command, tmp_path):  # noqa: F811
    llama(hidden_size=512, intermediate_size=1024, num_hidden_layers=4, num_attention_heads=8).save_pretrained(tmp_path)
    given = ("plan", tmp_path, "--processes", 4, "--memory", "4GB", "--batch-size", 4, "--sequence-length", 256)
    choices = json.loads(command(*given, "--json")[1])["choices"]
    lines = command(*given)[1].splitlines()
    flags = [line.split("  ")[0].split() for line in lines if line.startswith("--")]
    assert len(flags) == len(choices) == 4
    assert "fastest" in choices[0]["reason"]
    for words, choice in zip(flags, choices, strict=True):
        assert (
            json.loads(command("plan", tmp_path, *words, "--processes", 4, "--json")[1])["layout"] == choice["layout"]
        )
    assert "leave out --tp" in command(*given, "--tp", 2)[2]
    assert "Add --memory" in command("plan", tmp_path, "--batch-size", 2)[2]


@pytest.mark.parametrize("lora", [{}, slow({"lora": 2})])
def test_finetune_chooses_for_its_processes_and_a_resume_keeps_the_choice(lora, tmp_path):
    flags = flags_for("chats", tmp_path, steps=1, **lora)
    chosen = prepare(resolve(flags | {"processes": 2}, {}, {})).recipe.layout
    assert world_size(chosen) == 2
    assert chosen != sw.Layout(dp=2)  # So small a model is not worth sharding.
    with pytest.raises(sw.OptionError, match="It would fit with"):
        prepare(resolve(flags | {"processes": 2, "memory": "0.05MB"}, {}, {}))
    with pytest.raises(sw.OptionError, match="leave out --tp"):
        resolve(flags | {"processes": 2}, {"tp": 2}, {})
    finetune(flags, sw.Layout(microbatches=3))
    assert resolve({"output": flags["output"], "resume": True, "processes": 1}, {}, {}).layout.microbatches == 3


def test_a_frozen_base_in_bf16_is_counted_in_bf16():
    def memory(dtype, options):
        model = build_skeleton(llama(num_hidden_layers=4, vocab_size=1024)).to(dtype).requires_grad_(False)
        model.model.norm.requires_grad_(True)
        budget = Budget(processes=1, memory="80GB", batch_size=1, sequence_length=8)
        return LayoutSearch(model, budget, options).best(1)[0].memory

    narrow = memory(torch.bfloat16, sw.Options())
    assert narrow == memory(torch.float32, sw.Options(frozen_dtype="bf16"))
    assert narrow < 0.6 * memory(torch.float32, sw.Options())


def llama_8b():
    sizes = dict(hidden_size=4096, intermediate_size=14336, num_key_value_heads=8, vocab_size=128256)
    return llama(**sizes, dtype=torch.bfloat16)


def test_the_same_tokens_take_less_time_in_shorter_rows():
    def seconds(length):
        budget = Budget(processes=8, memory="80GB", batch_size=2**17 // length, sequence_length=length, device="cuda")
        return LayoutSearch(build_skeleton(llama_8b()), budget, BF16).estimate(sw.Layout(cp=8), BF16).seconds

    assert seconds(512) < seconds(2048) < seconds(8192)


def test_on_gpus_plan_takes_bf16_and_accumulates_before_it_recomputes(command, tmp_path):  # noqa: F811
    llama_8b().save_pretrained(tmp_path)
    given = ("plan", tmp_path, "--processes", 8, "--memory", "80GB", "--batch-size", 64, "--sequence-length", 4096)

    def best(*flags):
        return json.loads(command(*given, "--device", "cuda", "--json", *flags)[1])["choices"][0]

    usual = best()
    assert usual["options"] == vars(BF16)
    assert usual["layout"]["dp"] == 8
    assert "accumulates" in usual["reason"]
    fixed = best("--microbatches", 1, "--precision", "fp16")
    assert fixed["options"]["precision"] == "fp16"
    assert fixed["options"]["recompute"] > 0


@pytest.mark.parametrize(("half", "expected"), [("bf16", True), ("fp16", False)])
def test_bf16_is_for_a_gpu_that_has_it(half, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(hardware, "half_precision", lambda _: half)
    assert hardware.has_bf16("cuda") == expected
    assert not hardware.has_bf16("cpu")


def test_in_python_microbatches_are_chosen_only_if_asked_for_and_may_have_one_row_each():
    given = dict(processes=1, memory="80GB", batch_size=6, sequence_length=8192, device="cuda")
    config = llama(num_hidden_layers=8)
    assert sw.choose_layout(config, **given)[0].microbatches is None
    layout, options = sw.choose_layout(config, **given, microbatches="auto")
    assert (layout.microbatches, options.recompute) == (6, 0)


def test_plan_counts_adapters_and_a_base_in_4_bits(command, tmp_path):  # noqa: F811
    config = llama(hidden_size=512, intermediate_size=1024, num_hidden_layers=2, num_attention_heads=8, vocab_size=64)
    config.save_pretrained(tmp_path)
    matrices = 2 * (4 * 512 * 512 + 3 * 512 * 1024)
    others = 2 * 64 * 512 + 5 * 512

    def rank(*flags):
        return json.loads(command("plan", tmp_path, "--lora", 4, "--json", *flags)[1])["ranks"][0]

    def memory(*flags):
        budget = ("--processes", 1, "--memory", "1GB", "--batch-size", 1, "--sequence-length", 2, "--device", "cpu")
        return json.loads(command("plan", tmp_path, "--lora", 4, "--json", *budget, *flags)[1])["choices"][0]["memory"]

    adapters = 2 * 4 * (4 * 1024 + 3 * 1536)
    assert rank("--frozen-dtype", "nf4")["parameter_bytes"] == matrices * 9 / 16 + 4 * (others + adapters)
    assert rank("--lora-targets", "q_proj")["optimizer_bytes"] == 8 * 2 * 4 * 1024
    assert memory("--frozen-dtype", "nf4") < memory("--frozen-dtype", "bf16") < memory()
    assert "Add --lora" in command("plan", tmp_path, "--frozen-dtype", "nf4")[2]
    assert "in a new head are: q_proj," in command("plan", tmp_path, "--lora", 4, "--lora-targets", "query")[2]
