import copy
import inspect
import logging

import peft
import pytest
import torch
import transformers

import shardwright as sw
from tests import zoo
from tests.marks import slow
from tests.parity import assert_close, check_parity, gradients, oracle_loss, weights
from tests.zoo import WHISPER


def compare(stock, model, name, **extra):
    batch = zoo.batch_for(name) | extra
    losses = [oracle_loss(each, batch, zoo.loss_fn_for(name)) for each in (model, stock)]
    torch.autograd.backward(losses)
    assert_close(*({"loss": loss.detach()} for loss in losses), name)
    assert_close(gradients(model), gradients(stock), name)


@pytest.mark.parametrize("name", zoo.CLASSES)
@pytest.mark.quick
@pytest.mark.parity
def test_every_class_keeps_its_numbers_and_keys(name):
    stock = zoo.build(name, attn_implementation="eager")
    model = sw.accelerate(copy.deepcopy(stock), sw.Options(recompute=0.5))
    assert model.config._attn_implementation == ("sdpa" if stock._supports_sdpa else "eager")
    assert list(model.state_dict()) == list(stock.state_dict())
    compare(stock, model, name)
    assert [type(m) for m in sw.restore(model).modules()] == [type(m) for m in stock.modules()]


@pytest.mark.parametrize("name", [WHISPER, "LlamaForCausalLM", "GPT2DoubleHeadsModel"])
@pytest.mark.parity
def test_logits_are_none_only_in_training_with_labels(name):
    stock = zoo.build(name)
    batch = zoo.batch_for(name)
    model = sw.accelerate(copy.deepcopy(stock))
    expected = stock(**batch)
    outputs = model(**batch)
    assert outputs.logits is None
    assert list(outputs) == [key for key in expected if key != "logits"]
    assert outputs.loss.item() == pytest.approx(expected.loss.item(), rel=1e-5)
    assert model(**batch, return_dict=False)[0] == outputs.loss
    assert sw.accelerate(copy.deepcopy(stock), sw.Options(fuse=False))(**batch).logits is not None
    assert_close({"logits": model.eval()(**batch).logits.detach()}, {"logits": expected.logits.detach()}, name)


@pytest.mark.parametrize("name", [*zoo.LEADERS, "BertLMHeadModel", "GPT2DoubleHeadsModel", "WhisperForCausalLM"])
@pytest.mark.parity
def test_trainers_count_of_items_is_honoured_exactly_where_the_stock_model_does(name):
    stock = zoo.build(name)
    compare(stock, sw.accelerate(copy.deepcopy(stock)), name, num_items_in_batch=torch.tensor(50))


@pytest.mark.parity
def test_a_deep_copy_is_a_model_of_its_own():
    stock = zoo.build("LlamaForCausalLM")
    first = sw.accelerate(copy.deepcopy(stock), sw.Options(recompute=1.0))
    second = copy.deepcopy(first)
    compare(stock, second, "LlamaForCausalLM")
    assert all(parameter.grad is None for parameter in first.parameters())
    assert "forward" not in vars(sw.restore(second))
    assert "forward" in vars(first)


@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]])
@pytest.mark.parity
def test_adapters_can_be_added_afterwards(targets):
    models = []
    for change in (lambda model: model, sw.accelerate):
        config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
        models.append(peft.get_peft_model(change(zoo.build("LlamaForCausalLM")), config))
    compare(*models, "LlamaForCausalLM")


@pytest.mark.parametrize("name", [WHISPER, "GPT2LMHeadModel", "T5ForConditionalGeneration"])
@pytest.mark.parity
def test_it_trains_in_trainer_as_the_stock_model_does(name, tmp_path):
    batch = zoo.batch_for(name, rows=9)
    rows = [{key: value[row] for key, value in batch.items()} | {"unused": "text"} for row in (0, *range(2, 9))]
    seq2seq = name != "GPT2LMHeadModel"
    results = []
    for change in (lambda model: model, sw.accelerate):
        model = change(zoo.build(name))
        settings = dict(max_steps=2, per_device_train_batch_size=2, gradient_accumulation_steps=2, optim="sgd")
        settings |= dict(learning_rate=0.5, report_to=[], use_cpu=True, disable_tqdm=True, save_steps=2)
        if seq2seq:
            arguments = transformers.Seq2SeqTrainingArguments(tmp_path, predict_with_generate=True, **settings)
            trainer = transformers.Seq2SeqTrainer(model, arguments, train_dataset=rows)
        else:
            trainer = transformers.Trainer(
                model, transformers.TrainingArguments(tmp_path, **settings), train_dataset=rows
            )
        trainer.train()
        predicted = trainer.predict(rows).predictions
        saved = type(model).from_pretrained(tmp_path / "checkpoint-2")
        results.append(weights(saved) | {"predicted": torch.tensor(predicted).float()})
    assert_close(*results, name)
    assert not torch.equal(saved.get_input_embeddings().weight, zoo.build(name).get_input_embeddings().weight)


@pytest.mark.parametrize("backend", ["aot_eager", slow("inductor")])
@pytest.mark.parity
def test_compiled_layers_keep_the_numbers(backend):
    torch.compiler.reset()
    stock = zoo.build("LlamaForCausalLM")
    model = sw.accelerate(copy.deepcopy(stock), sw.Options(compile=True, recompute=1.0))
    torch._dynamo.utils.counters.clear()
    with torch.compiler.set_stance(force_backend=backend):
        compare(stock, model, "LlamaForCausalLM", use_cache=False)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@pytest.mark.slow
@pytest.mark.parity
def test_compiled_layers_keep_the_numbers_in_parallel():
    layout = sw.Layout(tp=2, pp=2, sequence_parallel=True, schedule="zbv")
    check_parity("LlamaForCausalLM", layout, sw.Options(compile=True, recompute=0.5))


def test_it_logs_its_replacements_and_refuses_a_precision(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("shardwright"), "propagate", True)
    with caplog.at_level(logging.INFO, "shardwright"):
        sw.accelerate(zoo.build("LlamaForCausalLM"))
    assert "LlamaRMSNorm fused 9" in " ".join(caplog.text.split())
    with pytest.raises(sw.OptionError, match="leaves precision to its caller"):
        sw.accelerate(zoo.build(WHISPER), sw.Options(precision="bf16"))


def test_a_batch_without_any_label_gives_zero_gradients_as_the_stock_model_does():
    model = sw.accelerate(zoo.build("BertForMaskedLM"))
    batch = zoo.batch_for("BertForMaskedLM")
    loss = model(**batch | {"labels": torch.full_like(batch["labels"], -100)}).loss
    loss.backward()
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients(model).values())


def test_a_deep_copy_is_its_own_after_trainers_mixed_precision(tmp_path):
    model = sw.accelerate(zoo.build("LlamaForCausalLM"))
    batch = zoo.batch_for("LlamaForCausalLM")
    signature = inspect.signature(model.forward)
    arguments = transformers.TrainingArguments(tmp_path, bf16=True, use_cpu=True, report_to=[])
    accelerator = transformers.Trainer(model, arguments).accelerator
    try:
        second = copy.deepcopy(accelerator.prepare_model(model))
    finally:
        type(accelerator.state)._reset_state(reset_partial_state=True)
    outputs = second(**batch)
    outputs.loss.backward()
    assert outputs.logits is None
    assert inspect.signature(second.forward) == signature
    assert model.lm_head.weight.grad is None
    assert second.lm_head.weight.grad is not None
