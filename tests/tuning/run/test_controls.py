"""LoRA's settings, what a run may start from, the optimisers and the saved type."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import shardwright as sw
from shardwright.store import hub
from shardwright.store.checkpoint_tensors import CheckpointTensors
from shardwright.tuning.evaluate.plain import plain_folder
from tests import zoo
from tests.cli.conftest import command  # noqa: F401
from tests.marks import slow
from tests.ranks import run_ranks
from tests.tuning.recognizers import save_recognizer, write_clips
from tests.tuning.run.test_recipe import bare
from tests.tuning.run.test_recognizers import TYPES
from tests.tuning.run.test_resume import _stopped_after, same_result
from tests.tuning.run.test_text import figures, flags_for
from tests.tuning.small import finetune, metrics, prepared


def weights(folder):
    return load_file(folder / "model.safetensors")


def adapter_config(run):
    return json.loads((run / "adapter" / "adapter_config.json").read_text())


def merged_by_peft(base, adapter):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    return peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().state_dict()


def assert_holds(state, folder):
    for name, weight in weights(folder).items():
        torch.testing.assert_close(weight, state[name])


def test_alpha_dropout_and_targets_reach_the_adapter_and_its_checkpoint(tmp_path):
    flags = flags_for(
        "chats", tmp_path, lora=2, lora_alpha=7, lora_dropout=0.5, lora_targets=["q_proj", "1.mlp.up_proj"]
    )
    finetune(flags)
    config = adapter_config(flags["output"])
    assert (config["r"], config["lora_alpha"], config["lora_dropout"]) == (2, 7, 0.5)
    before, after = weights(tmp_path / "model"), weights(flags["output"])
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if "q_proj" in name} | {"model.layers.1.mlp.up_proj.weight"}
    for adapter in ("adapter", "checkpoints/step-000004"):
        assert_holds(merged_by_peft(flags["model"], flags["output"] / adapter), flags["output"])
    finetune(flags | {"lora_dropout": 0, "output": tmp_path / "still"})
    assert figures(tmp_path / "still", "grad_norm")[0] != figures(flags["output"], "grad_norm")[0]


@pytest.mark.parametrize(
    ("told", "message"),
    [
        ({"lora": 2, "lora_targets": ["q_proj", "v_prj"]}, "'v_prj', which is no linear.*Did you mean 'v_proj'"),
        ({"lora": 2, "lora_targets": ["proj_out"]}, "not frozen, tied or in a new head"),
        ({"lora_alpha": 4}, "--lora-alpha is for adapters"),
        ({"frozen_dtype": "nf4"}, "Add --lora"),
        ({"revision": "v2"}, "is for a hub name"),
    ],
)
def test_settings_that_would_have_no_effect_are_refused(flags, told, message):
    with pytest.raises(sw.OptionError, match=message):
        sw.finetune(**flags, **told)
    assert not flags["output"].exists()


def test_a_resume_may_not_change_what_its_checkpoint_means(flags):
    finetune(flags | {"steps": 1, "lora": 2})
    for told in ({"lora_alpha": 3}, {"lora_targets": ["fc1"]}, {"optimizer": "adafactor"}, {"frozen_dtype": "nf4"}):
        with pytest.raises(sw.OptionError, match="must resume so"):
            sw.finetune(**bare(flags), **told)


@pytest.fixture
def runs(flags, tones, tmp_path):
    """The settings of a scored run of each kind."""

    def settings(kind):
        if kind not in ("transcripts", "sounds"):
            return flags_for(kind, tmp_path, steps=2)
        own = {"data": tones, "window": 1, "language": None} if kind == "sounds" else {}
        chosen = flags | {"steps": 2, "learning_rate": 1e-2, "allow_eval_overlap": True} | own
        return chosen | {"eval_data": chosen["data"]}

    return settings


@pytest.mark.filterwarnings("error::UserWarning:peft.(mapping_func|tuners)")
@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        slow("labels", 2),
        ("plain", None),
        slow("sounds", 2),
        slow("transcripts", 2),
        slow("transcripts", None),
        slow("sounds", None),
        slow("labels", None),
        ("plain", 2),
        slow("targets", 2),
        slow("targets", None),
    ],
)
def test_a_run_and_evaluate_take_an_adapter_or_a_checkpoint_as_its_model(runs, kind, lora, tmp_path, command):  # noqa: F811
    flags = runs(kind) | ({"lora": lora, "lora_alpha": 30} if lora else {})
    last = finetune(flags).result.after

    def report(model):
        exact = ["--quantize", "none", "--temperature", "0", "--max-new-tokens", "4"] if kind == "transcripts" else []
        status, output, messages = command("evaluate", flags["data"], "--model", model, "--json", *exact)
        assert not status, messages
        return {name: value for name, value in json.loads(output).items() if isinstance(value, float)} | {"seconds": 0}

    expected = report(flags["output"])
    for number, inner in enumerate(["checkpoints/step-000002", "adapter"][: 2 if lora else 1]):
        moved = shutil.copytree(flags["output"] / inner, tmp_path / f"moved-{number}")
        assert report(moved) == pytest.approx(expected, rel=1e-5)
        told = {
            "model": str(moved),
            "output": tmp_path / f"next-{number}",
            "steps": 1,
            "lora": None,
            "lora_alpha": None,
        }
        assert finetune(flags | told).result.before == pytest.approx(last, rel=1e-5)
        if lora:
            assert adapter_config(told["output"])["lora_alpha"] == 30
            assert adapter_config(told["output"])["base_model_name_or_path"] == flags["model"]


def test_evaluate_names_a_checkpoint_or_a_base_that_is_gone(tmp_path, command):  # noqa: F811
    flags = flags_for("plain", tmp_path, lora=2, steps=1, eval_data=())
    finetune(flags)
    shutil.rmtree(flags["model"])
    for inner, message in (
        ("checkpoints/step-000009", "is not a folder"),
        ("checkpoints/step-000001", "which is gone"),
    ):
        assert message in command("evaluate", flags["data"], "--model", f"run/{inner}")[2]


def test_a_classifiers_adapter_keeps_its_shortened_window(runs):
    flags = runs("sounds") | {"lora": 2}
    finetune(flags)
    with plain_folder(str(flags["output"] / "adapter")) as folder:
        torch.testing.assert_close(load_file(f"{folder}/model.safetensors"), weights(flags["output"]))


def test_another_programs_adapter_goes_on_training(tmp_path):
    flags = flags_for("chats", tmp_path, steps=1)
    config = peft.LoraConfig(r=4, use_rslora=True, init_lora_weights=False, task_type="CAUSAL_LM")
    base = transformers.AutoModelForCausalLM.from_pretrained(flags["model"])
    adapted = peft.get_peft_model(base, config)
    adapted.save_pretrained(tmp_path / "theirs")
    merged = shutil.copytree(flags["model"], tmp_path / "merged")
    adapted.merge_and_unload().save_pretrained(merged)
    expected = finetune(flags | {"model": str(merged), "output": tmp_path / "whole"}).result.before
    flags["model"] = str(tmp_path / "theirs")
    with pytest.raises(sw.OptionError, match=r"adapter of rank 4.*Leave out --lora"):
        prepared(flags | {"lora": 8})
    summary = finetune(flags).result
    assert summary.before == pytest.approx(expected, rel=1e-5)
    assert summary.after["loss"] < summary.before["loss"]
    assert_holds(merged_by_peft(tmp_path / "model", flags["output"] / "adapter"), flags["output"])


@pytest.mark.parametrize("inner", ["adapter", "checkpoints/step-000001"])
def test_a_run_may_not_overwrite_what_it_starts_from(flags, inner):
    finetune(flags | {"steps": 1, "lora": 2})
    with pytest.raises(sw.OptionError, match="needs it unchanged"):
        prepared(flags | {"model": str(flags["output"] / inner), "overwrite": True})


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_the_factors_in_a_checkpoint_without_adapter_files_are_merged(name, tmp_path):
    targets = ["c_attn", "c_proj"] if "GPT2" in name else ["q_proj", "down_proj"]
    config = peft.LoraConfig(r=2, lora_alpha=4, init_lora_weights=False, target_modules=targets)
    parallel = sw.parallelize(peft.get_peft_model(zoo.build(name), config))
    parallel.save_checkpoint(tmp_path / "saved", torch.optim.SGD(parallel.parameter_groups()))
    expected = dict(sw.restore(parallel).merge_and_unload().named_parameters())
    tensors = CheckpointTensors(tmp_path / "saved")
    torch.testing.assert_close(dict(tensors), expected)
    for key, whole in expected.items():
        index = (slice(1, 3), slice(2, 5))[: whole.ndim]
        torch.testing.assert_close(tensors.part(key, index), whole[index])


def test_a_revision_is_what_trains_and_what_the_adapter_names(tmp_path, monkeypatch):
    flags = flags_for("chats", tmp_path, lora=2, steps=1)
    revisions = {("ann/model", "v2"): tmp_path / "model"}
    find = hub.find_folder
    monkeypatch.setattr(hub, "find_folder", lambda name, at: find(name) if hub.is_local(name) else revisions[name, at])
    first = finetune(flags | {"model": "ann/model", "revision": "v2"}).result
    config = adapter_config(flags["output"])
    assert (config["base_model_name_or_path"], config["revision"]) == ("ann/model", "v2")
    told = {"model": str(flags["output"] / "adapter"), "output": tmp_path / "next"}
    assert finetune(flags | told).result.before == pytest.approx(first.after, rel=1e-5)


def test_the_saved_type_can_be_chosen_afterwards(flags):
    finetune(flags | {"steps": 1})
    exact = weights(flags["output"])
    finetune(bare(flags, save_dtype="bf16"))
    torch.testing.assert_close(weights(flags["output"]), {name: each.bfloat16() for name, each in exact.items()})
    assert json.loads((flags["output"] / "config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize("optimizer", ["adafactor", "adamw_8bit", "muon"])
@pytest.mark.slow
def test_an_optimiser_learns_and_resumes_to_the_same_weights(flags, optimizer, tmp_path):
    flags |= {"optimizer": optimizer, "steps": 4, "batch_size": 8, "weight_decay": 0.1}
    finetune(flags | {"output": tmp_path / "unbroken"})
    _stopped_after(2, flags)
    finetune(bare(flags))
    assert same_result(flags["output"], tmp_path / "unbroken")
    losses = [line["loss"] for line in metrics(flags["output"])]
    assert losses == sorted(set(losses), reverse=True)
    manifest = json.loads((flags["output"] / "checkpoints/step-000004/checkpoint.json").read_text())
    assert optimizer.replace("_", "") in str(manifest["optimizer"]).lower()


@pytest.mark.parity
@pytest.mark.parametrize("optimizer", ["muon", "adafactor"])
def test_an_optimisers_curve_is_that_of_a_plain_loop(optimizer, tmp_path):
    told = {"optimizer": optimizer, "weight_decay": 0.5, "decay": "none", "max_grad_norm": 0, "eval_data": ()}
    flags = flags_for("plain", tmp_path, [{"text": "w5 w6 w7 w9"}], batch_size=1, **told)
    finetune(flags)
    model = transformers.AutoModelForCausalLM.from_pretrained(flags["model"])
    layers = [each for each in model.transformer.h.parameters() if each.ndim == 2]
    tables = [model.transformer.wte.weight, model.transformer.wpe.weight]
    vectors = {"params": [each for each in model.parameters() if each.ndim == 1], "weight_decay": 0}
    usual = {"lr": 1e-2, "weight_decay": 0.5}
    if optimizer == "muon":
        muon = torch.optim.Muon(layers, adjust_lr_fn="match_rms_adamw", **usual)
        optimizers = [muon, torch.optim.AdamW([{"params": tables}, vectors], **usual)]
    else:
        groups = [{"params": layers + tables}, vectors]
        optimizers = [transformers.Adafactor(groups, scale_parameter=False, relative_step=False, **usual)]
    ids = torch.tensor([[5, 6, 7, 9, 1]])
    losses = []
    for _ in range(4):
        loss = model(ids, labels=ids).loss
        loss.backward()
        losses.append(loss.item())
        for each in optimizers:
            each.step()
            each.zero_grad()
    assert figures(flags["output"], "loss") == pytest.approx(losses, rel=1e-3)


@pytest.mark.slow
def test_a_base_in_4_bits_trains_resumes_and_is_started_from(tmp_path, command):  # noqa: F811
    flags = flags_for("chats", tmp_path, lora=2, lora_dropout=0.1, frozen_dtype="nf4", decay="none")
    exact = sw.finetune(**flags | {"frozen_dtype": None, "steps": 1, "output": tmp_path / "exact"})
    unbroken = sw.finetune(**flags | {"output": tmp_path / "unbroken"})
    assert unbroken.before["loss"] != exact.before["loss"]
    assert unbroken.after["loss"] < unbroken.before["loss"]
    sw.finetune(**flags | {"steps": 2})
    assert sw.finetune(**bare(flags), steps=4).after == unbroken.after
    _, output, _ = command("evaluate", flags["data"], "--model", "run/checkpoints/step-000004", "--json")
    assert json.loads(output)["loss"] == pytest.approx(unbroken.after["loss"], rel=1e-5)
    del flags["frozen_dtype"]
    further = sw.finetune(**flags | {"model": flags["output"] / "adapter", "output": tmp_path / "next", "steps": 1})
    assert further.before == pytest.approx(unbroken.after, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("name", [*TYPES, "speecht5"])
def test_a_recognisers_checkpoint_is_its_model(name, lora, tmp_path, command):  # noqa: F811
    """wav2vec2 gains a letter, and the batch norms move."""
    data = write_clips(tmp_path / "data", ["ba dé" if name == "wav2vec2" else "ba de", "ki"])
    told = {"steps": 2, "learning_rate": 1e-2, "lora": lora, "train_batch_norm": "parakeet" in name or None}
    flags = {"data": data, "eval_data": data, "allow_eval_overlap": True, **told}
    first = sw.finetune(**flags, model=save_recognizer(name, tmp_path / "model"), output=tmp_path / "run")
    checkpoint = tmp_path / "run/checkpoints/step-000002"
    with plain_folder(str(checkpoint)) as folder:
        found = load_file(f"{folder}/model.safetensors")
    for key, weight in weights(first.output).items():
        if weight.is_floating_point():  # An adapter has a batch norm's statistics, and not its count of batches.
            torch.testing.assert_close(found[key], weight)
    status, output, messages = command("evaluate", data, "--model", checkpoint, "--baseline", first.output, "--json")
    assert not status, messages
    assert json.loads(output)["baseline"]["before"] == json.loads(output)["wer"]
    second = sw.finetune(**flags | {"steps": 1}, model=checkpoint, output=tmp_path / "next")
    assert second.before == pytest.approx(first.after, rel=1e-5)


@pytest.mark.slow
def test_a_checkpoint_of_a_model_that_transformers_converts_as_it_loads(tmp_path):
    flags = flags_for("chats", tmp_path, steps=1)
    zoo.build("MixtralForCausalLM").save_pretrained(flags["model"])
    first = sw.finetune(**flags)
    told = {"model": first.output / "checkpoints/step-000001", "output": tmp_path / "next", "learning_rate": 0}
    torch.testing.assert_close(weights(sw.finetune(**flags | told).output), weights(first.output))


def _finetune_all(each_flags, layout):
    for flags in each_flags:
        finetune(flags, layout)


@pytest.mark.slow
@pytest.mark.parity
@pytest.mark.parametrize("layout", [sw.Layout(tp=2), sw.Layout(pp=2), sw.Layout(dp=2)], ids=["tp", "pp", "dp"])
def test_the_controls_give_one_processs_curve_under_a_layout(layout, tmp_path):
    flags = flags_for("chats", tmp_path, steps=3, eval_data=())
    finetune(flags | {"output": tmp_path / "full"})
    finetune(flags | {"output": tmp_path / "lora", "lora": 2, "lora_alpha": 9, "lora_targets": ["v_proj", "o_proj"]})
    starts = [tmp_path / "full/checkpoints/step-000003", tmp_path / "lora/adapter"]
    cases = [{"model": str(starts[0]), "optimizer": "muon"}, {"model": str(starts[1]), "optimizer": "adafactor"}]
    for kind, run in (("one", _finetune_all), ("two", lambda each, _: run_ranks(2, _finetune_all, each, layout))):
        run([flags | case | {"output": tmp_path / f"{kind}-{number}"} for number, case in enumerate(cases)], None)
    for number, case in enumerate(cases):
        for name in ("loss", "grad_norm"):
            one, two = (figures(tmp_path / f"{kind}-{number}", name) for kind in ("one", "two"))
            assert two == pytest.approx(one, rel=1e-4), case
