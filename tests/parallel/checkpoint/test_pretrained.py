import copy
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardwright as sw
from shardwright import Layout
from shardwright.parallel.checkpoint import saving
from shardwright.parallel.checkpoint.shards import local
from shardwright.parallel.checkpoint.weights import PretrainedWeights
from shardwright.parallel.layout import world_size
from tests import zoo
from tests.marks import slow
from tests.parity import assert_close, gradients, label, share_of, weights, whole_gradients
from tests.ranks import run_ranks
from tests.zoo import WHISPER


def _load_and_save(folder, name, layout):
    read = PretrainedWeights.read
    counted = []
    PretrainedWeights.read = lambda self, key, box, into: (
        counted.append(into[box.local].numel()),
        read(self, key, box, into),
    )
    parallel = sw.ParallelModel.from_pretrained(folder / "in", layout)
    assert sum(counted) == sum(local(parameter).numel() for parameter in parallel.module.parameters())
    parallel.save_pretrained(folder / "out")
    return parallel(**zoo.batch_for(name))[1]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        (WHISPER, Layout(tp=2, dp=2)),
        slow(WHISPER, Layout(tp=2, pp=2)),
        slow("BertForPreTraining", Layout(tp=2, dp=2)),
        slow("BertForPreTraining", Layout(tp=2, pp=2)),
        ("GPT2LMHeadModel", Layout(tp=2, dp=2)),
        slow("GPT2LMHeadModel", Layout(tp=2, pp=2)),
        slow("LlamaForCausalLM", Layout(tp=2, dp=2)),
        ("LlamaForCausalLM", Layout(tp=2, pp=2)),
        slow("T5ForConditionalGeneration", Layout(tp=2, dp=2)),
        ("T5ForConditionalGeneration", Layout(tp=2, pp=2)),
    ],
    ids=label,
)
def test_each_rank_reads_its_share_and_the_saved_model_is_the_same(name, layout, tmp_path):
    stock = zoo.build(name).eval()
    stock.save_pretrained(tmp_path / "in", max_shard_size="20KB" if layout.dp > 1 else "1GB")
    (tmp_path / "in" / "tokenizer.json").write_text("{}")
    for logits in run_ranks(world_size(layout), _load_and_save, tmp_path, name, layout):
        assert_close({"logits": logits}, {"logits": stock(**zoo.batch_for(name))[1].detach()}, name)
    saved, report = type(stock).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert_close(weights(saved), weights(stock), name, tolerance=0)
    assert len(list(saved.parameters())) == len(list(stock.parameters()))
    expected = {"config.json", "model.safetensors", "tokenizer.json"}
    if stock.can_generate():
        expected.add("generation_config.json")
    assert {file.name for file in (tmp_path / "out").iterdir()} == expected


def _rewrite_file(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def _old_bert(tensors):
    names = (
        key.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
        for key in tensors
    )
    return dict(zip(names, tensors.values(), strict=True))


def _bare_gpt2(tensors):
    return {key.removeprefix("transformer."): value for key, value in tensors.items()} | {
        "h.0.attn.bias": torch.ones(2)
    }


def _own_head(tensors):
    return tensors | {"lm_head.weight": tensors["shared.weight"] + 1}


def _half(tensors):
    return {key: value.half() for key, value in tensors.items()}


@pytest.mark.parametrize(
    ("saved", "loaded", "change"),
    [
        ("BertForPreTraining", "BertForMaskedLM", _old_bert),
        ("BertForPreTraining", "BertModel", _old_bert),
        ("GPT2LMHeadModel", "GPT2LMHeadModel", _bare_gpt2),
        ("T5ForConditionalGeneration", "T5ForConditionalGeneration", _own_head),
        ("T5ForConditionalGeneration", "T5EncoderModel", dict),
        (WHISPER, "WhisperForCausalLM", _half),
    ],
)
@pytest.mark.quick
def test_files_are_read_as_transformers_reads_them(saved, loaded, change, tmp_path):
    zoo.build(saved).save_pretrained(tmp_path)
    _rewrite_file(tmp_path, change)
    kind = getattr(transformers, loaded)
    stock = kind.from_pretrained(tmp_path, dtype=torch.float32)
    parallel = sw.ParallelModel.from_pretrained(tmp_path, model_class=kind)
    parallel.save_pretrained(tmp_path / "out")
    for ours in (sw.restore(parallel), kind.from_pretrained(tmp_path / "out")):
        assert_close(
            weights(ours) | dict(ours.named_buffers()), weights(stock) | dict(stock.named_buffers()), loaded, 0
        )
        trained = ({name: p.requires_grad for name, p in model.named_parameters()} for model in (ours, stock))
        assert next(trained) == next(trained)


def _new_head(folder, layout):
    torch.manual_seed(5 + (torch.distributed.get_rank() if torch.distributed.is_initialized() else 0))
    config = transformers.AutoConfig.from_pretrained(folder, max_source_positions=4, use_weighted_layer_sum=True)
    kind = transformers.WhisperForAudioClassification
    return weights(sw.restore(sw.ParallelModel.from_pretrained(folder, layout, model_class=kind, config=config)))


def test_a_new_head_starts_the_same_under_every_layout(tmp_path):
    stock = zoo.build(WHISPER)
    stock.save_pretrained(tmp_path)
    alone = _new_head(tmp_path, Layout())
    assert torch.equal(alone["encoder.embed_positions.weight"], stock.model.encoder.embed_positions.weight[:4])
    assert 0.1 < alone["projector.weight"].std() < 0.3
    assert torch.equal(alone["layer_weights"], torch.full([4], 0.25))
    assert_close(run_ranks(4, _new_head, tmp_path, Layout(pp=2, dp=2))[3], alone, "new head", tolerance=0)


def test_parameter_rules_apply_to_what_is_read(tmp_path):
    stock = zoo.build(WHISPER)
    stock.save_pretrained(tmp_path)
    rule = sw.ReplaceParameter("WhisperEncoder", "conv1.bias", lambda bias: torch.nn.Parameter(bias + 1, False))
    policy = sw.Policy(model_type="whisper", extends="whisper", rules=[rule])
    bias = sw.ParallelModel.from_pretrained(tmp_path, policy=policy).module.model.encoder.conv1.bias
    assert torch.equal(bias, stock.model.encoder.conv1.bias + 1)
    assert not bias.requires_grad


def test_bad_folders_are_refused_with_the_cause(tmp_path):
    with pytest.raises(sw.ModelError, match="Cannot read the model"):
        sw.ParallelModel.from_pretrained(tmp_path)
    zoo.build(WHISPER).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"encoder_ffn_dim": 40}))
    with pytest.raises(sw.ModelError, match=r"fc1.weight has shape \[38, 24\]"):
        sw.ParallelModel.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(sw.ModelError, match=r"Cannot read the weights in .*model.safetensors"):
        sw.ParallelModel.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(sw.ModelError, match=r"has neither model\.safetensors nor"):
        sw.ParallelModel.from_pretrained(tmp_path)


def _save_to_a_full_disk(folder):
    def fill_up(path, entries, tensors):
        next(tensors)
        raise OSError(28, "No space left on device")

    parallel = sw.parallelize(zoo.build(WHISPER), Layout(tp=2))
    parallel.save_pretrained(folder)
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    torch.distributed.barrier()  # Or rank 0 starts the next save while its peer still reads.
    saving._stream_safetensors = fill_up
    with pytest.raises(sw.StorageError, match="No space left"):
        parallel.save_pretrained(folder)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before


def test_a_failed_save_fails_on_every_rank_and_keeps_the_earlier_model(tmp_path):
    run_ranks(2, _save_to_a_full_disk, tmp_path)


def _one_rank_of_many(folder):
    torch.distributed.destroy_process_group()
    torch.distributed.init_process_group("fake", rank=0, world_size=512, store=FakeStore())
    layout = Layout(tp=8, pp=4, dp=16)
    parallel = sw.ParallelModel.from_pretrained(folder, layout)
    held = sum(local(parameter).numel() for parameter in parallel.module.parameters())
    assert held == sw.plan(folder, layout).ranks[0].parameters


def test_one_rank_of_512_is_built_on_a_fake_process_group(tmp_path):
    zoo.build("LlamaForCausalLM").save_pretrained(tmp_path)
    run_ranks(1, _one_rank_of_many, tmp_path)


def _save_with_bad_settings(folder):
    parallel = sw.parallelize(zoo.build("LlamaForCausalLM"), Layout(tp=2))
    parallel.module.generation_config.temperature = 0.5
    parallel.save_pretrained(folder)
    assert transformers.GenerationConfig.from_pretrained(folder).temperature == 0.5
    parallel.module.generation_config.max_new_tokens = -1
    with pytest.raises(sw.StorageError, match="max_new_tokens"):
        parallel.save_pretrained(folder)


def test_generation_settings_that_load_are_saved_and_others_fail_on_every_rank(tmp_path):
    run_ranks(2, _save_with_bad_settings, tmp_path)


def test_generation_settings_are_read_from_an_older_models_config(tmp_path):
    zoo.build("LlamaForCausalLM").save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_beams": 3}))
    sw.ParallelModel.from_pretrained(tmp_path).save_pretrained(tmp_path / "out")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").num_beams == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [({"quantization_config": {"quant_method": "fp8"}}, "is quantised"), ({"vocab_size": 100}, r"shape \[203, 20\]")],
)
def test_weights_that_would_lose_their_scales_or_tokens_are_refused(change, message, tmp_path):
    zoo.build("GPT2LMHeadModel").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(sw.ModelError, match=message):
        sw.ParallelModel.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("saved", "loaded", "lost"),
    [
        ("LlamaForCausalLM", "LlamaForCausalLM", "model.layers.3."),
        ("LlamaForCausalLM", "LlamaForCausalLM", "lm_head.weight"),
        ("LlamaForCausalLM", "LlamaForSequenceClassification", "model.norm.weight"),
        ("LlamaForCausalLM", "LlamaModel", "norm.weight"),
        (WHISPER, "WhisperForAudioClassification", "encoder.conv1.bias"),
        ("T5EncoderModel", "T5ForConditionalGeneration", "decoder."),
    ],
)
def test_only_a_new_head_may_be_missing(saved, loaded, lost, tmp_path):
    zoo.build(saved).save_pretrained(tmp_path)
    _rewrite_file(tmp_path, lambda tensors: {key: each for key, each in tensors.items() if lost not in key})
    with pytest.raises(sw.ModelError, match=f"lacks .*{lost}"):
        sw.ParallelModel.from_pretrained(tmp_path, model_class=getattr(transformers, loaded))


def test_a_new_pooler_and_head_are_saved_with_an_adapter(tmp_path):
    zoo.build("BertForMaskedLM").save_pretrained(tmp_path)
    kind = transformers.BertForSequenceClassification
    lora = peft.LoraConfig(target_modules=["query"], task_type="SEQ_CLS")
    parallel = sw.ParallelModel.from_pretrained(tmp_path, model_class=kind, lora=lora)
    parallel.save_pretrained(tmp_path / "adapter")
    ids = torch.arange(8)[None]
    reloaded = peft.PeftModel.from_pretrained(kind.from_pretrained(tmp_path), tmp_path / "adapter")
    torch.testing.assert_close(reloaded(input_ids=ids).logits, parallel(input_ids=ids).logits)


def test_a_class_that_transformers_lacks_must_be_given(tmp_path):
    zoo.build("LlamaForCausalLM").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": ["LLaMAForCausalLM"]}))
    with pytest.raises(sw.ModelError, match=r"saved by LLaMAForCausalLM.* Give model_class"):
        sw.ParallelModel.from_pretrained(tmp_path)
    parallel = sw.ParallelModel.from_pretrained(tmp_path, model_class=transformers.AutoModelForCausalLM)
    assert type(parallel.module) is transformers.LlamaForCausalLM


def test_a_weight_that_only_the_user_has_tied_is_saved_under_both_names(tmp_path):
    model = zoo.build("LlamaForCausalLM", tie_word_embeddings=False)
    model.lm_head.weight = model.model.embed_tokens.weight
    sw.parallelize(model).save_pretrained(tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path).lm_head.weight, model.lm_head.weight)


def test_a_bf16_model_keeps_its_type_where_it_is_frozen_and_when_it_is_saved(tmp_path):
    stock = zoo.build("LlamaForCausalLM").bfloat16()
    stock.save_pretrained(tmp_path)
    parallel = sw.ParallelModel.from_pretrained(tmp_path, lora=peft.LoraConfig(target_modules=["q_proj"]))
    core = parallel.module.get_base_model()
    assert {p.dtype for p in core.parameters() if p.ndim > 1 and not p.requires_grad} == {torch.bfloat16}
    assert {p.dtype for p in core.parameters() if p.requires_grad} == {torch.float32}
    parallel.save_pretrained(tmp_path / "out", merge_lora=True)
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (tmp_path, tmp_path / "out")))
    thawed = core.model.layers[0].mlp.up_proj.weight.requires_grad_(True)
    parallel.forward_backward(zoo.batch_for("LlamaForCausalLM"))
    assert thawed.grad.dtype == torch.float32


def _frozen_in_bf16(name, layout, targets):
    model = peft.get_peft_model(
        zoo.build(name).bfloat16(), peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    )
    stock = copy.deepcopy(model).float()
    parallel = sw.parallelize(model, layout)
    assert model.get_input_embeddings().weight.dtype == torch.bfloat16
    batch = zoo.batch_for(name)
    parallel.forward_backward(share_of(batch, parallel))
    stock(**batch).loss.backward()
    assert_close(whole_gradients(parallel), gradients(stock.get_base_model()), "the gradients")
    if layout.dp > 1:
        model.requires_grad_(True)
        with pytest.raises(sw.ModelError, match="was frozen when FSDP sharded it in bf16"):
            parallel.forward_backward(share_of(batch, parallel))


@pytest.mark.parametrize("layout", [Layout(tp=2), slow(Layout(pp=2)), slow(Layout(dp=2))], ids=label)
@pytest.mark.parity
def test_a_model_that_casts_to_its_frozen_weights_type_still_computes_in_fp32(layout):
    run_ranks(2, _frozen_in_bf16, "T5ForConditionalGeneration", layout, ["q", "wo"])


def test_an_adapter_beside_a_model_is_not_left_out_in_silence(tmp_path):
    model = zoo.build("LlamaForCausalLM")
    model.save_pretrained(tmp_path)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    with pytest.raises(sw.ModelError, match="holds an adapter"):
        sw.ParallelModel.from_pretrained(tmp_path)
