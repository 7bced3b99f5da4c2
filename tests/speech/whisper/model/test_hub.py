import copy
import dataclasses
import shutil
from unittest import mock

import pytest
import torch
from huggingface_hub.errors import GatedRepoError

from shardwright.errors import ModelError, OptionError
from shardwright.speech.whisper.model import Runtime, RuntimeOptions
from shardwright.store.hub import find_folder
from tests.speech.whisper.model.mock_hub import MockHub
from tests.speech.whisper.model.models import random_model, runtime_of, search_error
from tests.speech.whisper.model.test_lora import EXPORT, change_config, trained


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return MockHub(tmp_path, monkeypatch)


def load(source, **where):
    return Runtime.load(source, dataclasses.replace(RuntimeOptions(device="cpu", dtype="fp32"), **where))


def publish(model, folder):
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "preprocessor_config.json", "optimizer.pt"):
        (folder / name).write_text("{}")


def test_a_model_in_shards_is_fetched_whole(hub):
    model = random_model()
    model.save_pretrained(hub.repository("me/tuned") / "best", max_shard_size="100KB")
    assert search_error(load("me/tuned", subfolder="best"), model, steps=1) < 1e-5
    with pytest.raises(ModelError, match="neither a folder nor a model"):
        load("me/absent")


def test_revision_and_subfolder_choose_the_model_and_only_its_files_are_fetched(hub):
    places = [{}, {"revision": "v2"}, {"subfolder": "runs/step[5]"}, {"revision": "v2", "subfolder": "best/"}]
    for layers, where in enumerate(places, 1):
        folder = hub.repository("me/tuned", where.get("revision")) / where.get("subfolder", "")
        publish(random_model(decoder_layers=layers), folder)
    for layers, where in enumerate(places, 1):
        hub.fetched.clear()
        assert load("me/tuned", **where).shape.decoder_layers == layers
        assert len([file for file in hub.fetched if file.endswith((".safetensors", ".pt"))]) == 1
    hub.calls = 0
    assert [load("me/tuned", **where).shape.decoder_layers for where in places] == [1, 2, 3, 4]
    assert hub.calls == 0
    with pytest.raises(ModelError, match="at revision 'v3'"):
        load("me/tuned", revision="v3")
    with pytest.raises(ModelError, match="no model in a subfolder 'worst'"):
        load("me/tuned", subfolder="worst")


def test_a_folder_has_subfolders_but_no_revisions(model, tmp_path):
    model.save_pretrained(tmp_path / "checkpoint-5")
    assert search_error(load(tmp_path, subfolder="checkpoint-5"), model, steps=1) < 1e-5
    with pytest.raises(ModelError, match="no subfolder 'checkpoint-6'"):
        load(tmp_path, subfolder="checkpoint-6")
    with pytest.raises(OptionError, match="revision='v2' is for a hub name"):
        load(tmp_path, subfolder="checkpoint-5", revision="v2")
    for outside in ("../other", str(tmp_path), 5):
        with pytest.raises(OptionError, match=r"subfolder must (name a folder within|be text)"):
            load(tmp_path, subfolder=outside)
    with pytest.raises(OptionError, match="this one is loaded"):
        runtime_of(model, revision="v2")


@pytest.mark.parametrize("safe", [True, False])
def test_an_adapter_brings_the_revision_of_its_base_model_that_it_names(model, hub, safe):
    base = hub.repository("me/base", "old")
    model.config.save_pretrained(base)
    torch.save(model.state_dict(), base / "pytorch_model.bin")
    adapted = trained(base, hub.repository("me/lora", "new") / "de", safe=safe)
    change_config(hub.repository("me/lora", "new") / "de", base_model_name_or_path="me/base", revision="old")
    assert search_error(load("me/lora", revision="new", subfolder="de"), adapted, steps=1) < 1e-5


def test_an_exports_code_is_never_fetched(model, hub):
    folder = shutil.copytree(EXPORT, hub.repository("me/both", "v2") / "int8")
    (folder / "kernels.so").write_text("")
    publish(model, folder.parent)
    assert load("me/both", revision="v2", subfolder="int8").options.quantize == "int8"
    assert "int8/kernels.so" not in hub.fetched


def test_a_cached_model_in_shards_makes_no_request_unless_one_is_missing(hub, tmp_path):
    folder = hub.repository("me/tuned")
    random_model().save_pretrained(folder, max_shard_size="100KB")
    for name in ("tokenizer.json", "preprocessor_config.json"):
        (folder / name).write_text("{}")
    cached = load("me/tuned").folder
    hub.calls = 0
    load("me/tuned")
    assert hub.calls == 0
    next(cached.glob("model-*.safetensors")).unlink()
    load("me/tuned")
    assert hub.calls == 1


def test_on_the_hub_an_adapter_is_not_applied_again_to_its_merged_model(model, hub):
    publish(model, hub.repository("me/base"))
    adapted = trained(hub.repository("me/base"), hub.repository("me/both"), safe=False)
    change_config(hub.repository("me/both"), base_model_name_or_path="me/base")
    publish(copy.deepcopy(adapted).merge_and_unload(), hub.repository("me/both"))
    assert search_error(load("me/both"), adapted, steps=1) < 1e-5


def test_a_gated_model_gets_the_hubs_own_advice(hub, monkeypatch):
    advice = "Access to model me/gated is restricted. Visit its page to ask for access."

    def refuse(*_, **__):
        raise GatedRepoError(f"403 Client Error.\n\n{advice}", response=mock.Mock(), server_message=advice)

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(ModelError, match=f"me/gated is a gated model. {advice}.*hf auth login"):
        load("me/gated")


def test_another_familys_model_comes_with_its_card_and_then_needs_no_request(hub):
    (folder := hub.repository("them/ctc")).mkdir(parents=True)
    (folder / "config.json").write_text('{"model_type": "wav2vec2"}')
    wanted = {"README.md", "model.safetensors", "vocab.json", "preprocessor_config.json", "chat_template.jinja"}
    for name in (*wanted, "model.nemo"):
        (folder / name).touch()
    cached = find_folder("them/ctc")
    assert set(hub.fetched) == {"config.json", *wanted}
    hub.calls = 0
    assert (find_folder("them/ctc"), hub.calls) == (cached, 0)
    (cached / "README.md").unlink()
    shutil.rmtree(folder)  # The hub is out of reach.
    assert find_folder("them/ctc") == cached
