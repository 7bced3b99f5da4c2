import copy
import json
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import WhisperForConditionalGeneration

from shardwright.errors import ModelError
from shardwright.speech.whisper.model import Runtime, RuntimeOptions
from tests.marks import broken_before
from tests.speech.whisper.model.models import random_model, search_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
FP32 = RuntimeOptions(device="cpu", dtype="fp32")
EXPORT = Path(__file__).parents[3] / "stored" / "v2" / "export-int8"
ATTENTION = ["q_proj", "k_proj", "v_proj"]


@pytest.fixture(scope="module")
def base(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    model.save_pretrained(folder)
    return folder


def trained(base, folder, tokens=None, safe=True, **settings):
    """Save an adapter in which all that training would change has changed."""
    model = WhisperForConditionalGeneration.from_pretrained(base)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
        model.proj_out.out_features = tokens  # PEFT goes by it, and transformers 5.0.0 leaves it as it was.
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": ATTENTION, **settings}))
    torch.manual_seed(1)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(folder, safe_serialization=safe)
    return adapted.eval().requires_grad_(False)


def change_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "settings",
    [
        {"safe": False},
        {"target_modules": "all-linear", "use_rslora": True},
        {"target_modules": ["fc1", "conv1", "conv2"]},
        {"target_modules": ["fc2", "conv2"], "use_dora": True},
        {
            "rank_pattern": {"q_proj": 2, r"^model\.decoder.*v_proj": 6},
            "alpha_pattern": {"layers.1.self_attn.q_proj": 3},
        },
        {"modules_to_save": ["layer_norm", "fc1", "proj_out"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"bias": "all", "modules_to_save": ["fc1"]},
        pytest.param({"bias": "lora_only"}, marks=broken_before("peft", "0.21", "PEFT does not save those biases")),
        {"target_modules": ["q_proj", "conv1"], "lora_bias": True},
        {"tokens": 210},
        {"tokens": 210, "modules_to_save": ["embed_tokens", "proj_out"]},
    ],
    ids=str,
)
def test_an_adapter_gives_the_logits_of_pefts_merge(base, tmp_path, settings):
    merged = trained(base, tmp_path, **settings).merge_and_unload()
    assert search_error(Runtime.load(tmp_path, FP32), merged, steps=1) < 1e-5


@pytest.mark.parametrize("dora", [False, True])
def test_the_table_and_the_head_of_an_untied_model_merge_as_in_peft(tmp_path, dora):
    random_model(tie_word_embeddings=False).save_pretrained(tmp_path / "base")
    adapted = trained(tmp_path / "base", tmp_path, target_modules=["embed_tokens", "proj_out"], use_dora=dora)
    assert search_error(Runtime.load(tmp_path, FP32), adapted.merge_and_unload(), steps=1) < 1e-5


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["proj_out"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens", "proj_out"], "tokens": 210},
    ],
    ids=str,
)
def test_a_tied_table_and_head_act_as_they_did_in_training(base, tmp_path, settings):
    adapted = trained(base, tmp_path, **settings)
    assert search_error(Runtime.load(tmp_path, FP32), adapted, steps=1) < 1e-5


@pytest.fixture
def adapter(base, tmp_path):
    trained(base, tmp_path)
    return tmp_path


def test_loading_an_adapter_imports_neither_peft_nor_transformers(adapter):
    code = (
        "import sys; sys.modules.update(peft=None, transformers=None)\n"
        "from shardwright.speech.whisper.model import Runtime; Runtime.load(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", code, adapter], check=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "ADALORA"}, "peft_type='ADALORA'.*merge_and_unload"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"use_what_comes_next": True}, "use_what_comes_next"),
        ({"use_dora": True}, r"lacks encoder.*lora_magnitude_vector"),
        ({"r": 8}, "has rank 4 .* but 8 by its config"),
        ({"lora_alpha": None}, "adapter_config.json .* is damaged"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "./gone"}, "needs its base model.*gone is not a folder"),
        ({"base_model_name_or_path": str(EXPORT)}, "needs its base model.*is an export"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused_by_name(adapter, changes, message):
    change_config(adapter, **changes)
    with pytest.raises(ModelError, match=message):
        Runtime.load(adapter, FP32)


@pytest.mark.parametrize(
    ("sizes", "message"), [({"d_model": 48}, "does not fit encoder"), ({"decoder_layers": 1}, "layers.1.* no place")]
)
def test_an_adapter_of_another_model_is_refused(adapter, sizes, message):
    random_model(**sizes).save_pretrained(adapter / "other")
    change_config(adapter, base_model_name_or_path=str(adapter / "other"))
    with pytest.raises(ModelError, match=message):
        Runtime.load(adapter, FP32)


def test_an_adapter_that_lacks_weights_is_refused(adapter):
    path = adapter / "adapter_model.safetensors"
    save_file({key: value.clone() for key, value in load_file(path).items() if "lora_B" not in key}, path)
    with pytest.raises(ModelError, match=r"lacks .*lora_B"):
        Runtime.load(adapter, FP32)
    save_file({}, path)
    with pytest.raises(ModelError, match="holds no weights"):
        Runtime.load(adapter, FP32)
    path.unlink()
    with pytest.raises(ModelError, match=r"has no adapter_model\.safetensors"):
        Runtime.load(adapter, FP32)


@pytest.mark.parametrize("named", ["moved/away", None])
def test_an_adapter_is_applied_to_the_model_beside_it(model, base, tmp_path, named):
    adapted = trained(base, tmp_path)
    copy.deepcopy(model).save_pretrained(tmp_path)
    change_config(tmp_path, base_model_name_or_path=named)
    assert search_error(Runtime.load(tmp_path, FP32), adapted, steps=1) < 1e-5
    assert search_error(Runtime.load(tmp_path, FP32), model, steps=1) > 1e-3
