"""What a run learns and what it leaves."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from shardwright import Layout, WhisperEngine
from shardwright.speech.audio import load_audio
from shardwright.tuning.data.clips import read_manifest
from shardwright.tuning.run.batches import RowOrder
from tests.marks import slow
from tests.ranks import run_ranks
from tests.tuning.small import TOKENS, finetune, metrics


def stock_batch(processor, clips):
    """Features and labels, made by transformers alone."""
    waves = [load_audio(clip.path) for clip in clips]
    prompt = [TOKENS[name] for name in ("en", "transcribe", "notimestamps")]
    texts = [processor.tokenizer.encode(clip.text, add_special_tokens=False) for clip in clips]
    rows = [torch.tensor([*prompt, *text, TOKENS["endoftext"]]) for text in texts]
    return {
        "input_features": processor.feature_extractor(waves, sampling_rate=16000, return_tensors="pt").input_features,
        "labels": torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100),
    }


def changed(flags):
    before, after = (load_file(f"{flags[name]}/model.safetensors") for name in ("model", "output"))
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parity
def test_the_curve_is_that_of_a_plain_loop_on_the_stock_model(flags):
    flags["allow_eval_overlap"] = True
    finetune(flags | {"warmup_steps": 2, "weight_decay": 5.0, "max_grad_norm": 0.5, "eval_data": flags["data"]})

    processor = transformers.WhisperProcessor.from_pretrained(flags["model"])
    model = transformers.WhisperForConditionalGeneration.from_pretrained(flags["model"])
    model.model.encoder.embed_positions.requires_grad_(False)
    groups = [[p for p in model.parameters() if (p.ndim > 1) == decayed] for decayed in (True, False)]
    optimizer = torch.optim.AdamW([{"params": groups[0], "weight_decay": 5.0}, {"params": groups[1]}], weight_decay=0)
    clips, lines = read_manifest(flags["data"]).clips, metrics(flags["output"])
    everything = stock_batch(processor, clips)
    assert lines[0]["initial_eval_loss"] == pytest.approx(model(**everything).loss.item(), rel=1e-5)
    batches = map(RowOrder([clips], (), 3, 0).rows, range(1, 6))
    for line, batch, share in zip(lines, batches, (1 / 2, 1, 1, 2 / 3, 1 / 3), strict=True):
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * share
        loss = model(**stock_batch(processor, batch)).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    saved = transformers.WhisperForConditionalGeneration.from_pretrained(flags["output"])
    for tuned in (model, saved):
        assert lines[-1]["eval_loss"] == pytest.approx(tuned(**everything).loss.item(), rel=1e-5)
    assert "model.encoder.embed_positions.weight" not in changed(flags)


@pytest.mark.slow
@pytest.mark.parity
@pytest.mark.parametrize(
    ("layout", "extra"),
    [
        (Layout(tp=2, sequence_parallel=True), {"language": None}),
        (Layout(pp=2, schedule="zbv"), {"language": None, "freeze_encoder": True}),
        (Layout(dp=3), {"lora": 2}),  # The short batch leaves a rank with no rows.
    ],
    ids=["tp", "pp", "dp"],
)
def test_a_layout_changes_neither_the_curve_nor_the_scores(flags, tmp_path, layout, extra):
    flags |= {
        "steps": 3,
        "spec_augment": True,
        "augment": ["speed", "telephone"],
        "timestamps": True,
        "eval_data": flags["data"],
        "allow_eval_overlap": True,
        **extra,
    }
    finetune(flags)
    run_ranks(layout.tp * layout.pp * layout.dp, finetune, flags | {"output": tmp_path / "sharded"}, layout)
    for sharded, alone in zip(metrics(tmp_path / "sharded"), metrics(flags["output"]), strict=True):
        assert sharded == pytest.approx(alone, rel=1e-4)


@pytest.mark.usefixtures("working_pipeline")
def test_a_learned_clip_comes_back_from_the_pipeline_and_the_engine(flags, tmp_path):
    clip = flags["data"] / "clip-5.flac"
    (tmp_path / "one.csv").write_text(f"file_name,text,language\n{clip},Ja <|de|>,German\n")
    flags["allow_eval_overlap"] = True
    data = {"data": tmp_path / "one.csv", "eval_data": tmp_path / "one.csv", "eval_every": 30, "language": None}
    finetune(flags | data | {"steps": 60, "learning_rate": 1e-2})
    lines = metrics(flags["output"])
    assert [line["step"] for line in lines if "eval_wer" in line] == [30, 60]
    assert (lines[0]["initial_eval_wer"] >= 1, lines[-1]["eval_wer"]) == (True, 0)
    pipeline = transformers.pipeline("automatic-speech-recognition", model=str(flags["output"]), device="cpu")
    assert pipeline(load_audio(clip), generate_kwargs={"max_new_tokens": 20})["text"].strip() == "Ja <|de|>"
    transcript = WhisperEngine.from_pretrained(flags["output"], "cpu", "fp32").transcribe(clip)
    assert (transcript.text.strip(), transcript.language) == ("Ja <|de|>", "de")
    assert json.loads((flags["output"] / "generation_config.json").read_text())["trained_without_timestamps"]


def test_lora_leaves_a_merged_model_and_its_adapter(flags):
    finetune(flags | {"lora": 2, "freeze_encoder": True})
    adapter = flags["output"] / "adapter"
    assert {path.stat().st_mode for path in adapter.iterdir()} == {(flags["output"] / "run.json").stat().st_mode}
    assert json.loads((adapter / "generation_config.json").read_text())["language"] == "en"
    names = changed(flags)
    assert len(names) == 2 * 10
    assert all(".decoder.layers." in name and name.endswith("weight") for name in names)
    base = transformers.WhisperForConditionalGeneration.from_pretrained(flags["model"])
    merged = peft.PeftModel.from_pretrained(base, flags["output"] / "adapter").merge_and_unload().state_dict()
    for name, weight in load_file(flags["output"] / "model.safetensors").items():
        torch.testing.assert_close(weight, merged[name])


def test_a_frozen_encoder_stays_and_tensorboard_has_the_curve(flags):
    finetune(flags | {"freeze_encoder": True, "tensorboard": True})
    assert {name.split(".")[1] for name in changed(flags)} == {"decoder"}
    events = EventAccumulator(str(flags["output"] / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in metrics(flags["output"])])


@pytest.mark.parametrize("extra", [{}, slow({"lora": 2})], ids=["full", "lora"])
def test_labels_train_a_classifier_that_the_pipeline_loads(flags, tones, extra):
    flags["allow_eval_overlap"] = True
    finetune(flags | {"data": tones, "eval_data": tones, "window": 1, "steps": 40, "learning_rate": 1e-2, **extra})
    assert metrics(flags["output"])[-1]["eval_accuracy"] == 1
    pipeline = transformers.pipeline("audio-classification", model=str(flags["output"]), device="cpu")
    assert [pipeline(load_audio(tones / name))[0]["label"] for name in ("200.wav", "3000.wav")] == ["low", "high"]
