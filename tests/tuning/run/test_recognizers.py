"""Runs on CTC models, transducers and encoder-decoders."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import shardwright as sw
from shardwright import Layout
from shardwright.parallel.layout import world_size
from shardwright.speech.audio import load_audio
from shardwright.speech.engine.families import load_recognizer
from shardwright.speech.options import RuntimeOptions, TranscribeOptions
from shardwright.speech.recognizer.protocol import Utterance
from shardwright.tuning.data.clips import read_manifest
from shardwright.tuning.run.batches import RowOrder
from shardwright.tuning.run.train import train
from tests.marks import slow, slow_but
from tests.parity import label
from tests.ranks import run_ranks
from tests.speech.stock import models as stock
from tests.tuning.recognizers import TEXTS, load_stock, save_recognizer, stock_batch, write_clips
from tests.tuning.small import finetune, metrics, prepared, write_tone

GRANITE = "granite_speech5_ctc"
TYPES = ["wav2vec2", GRANITE, "parakeet_ctc", "parakeet_tdt", "moonshine"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("recognizers")
    return lambda name: root / name if (root / name / "config.json").exists() else save_recognizer(name, root / name)


@pytest.fixture
def run(saved, tmp_path):
    """The settings of a short run on a model. The seven clips make batches of 3, 3 and 1."""
    data = write_clips(tmp_path / "data")
    usual = {"data": data, "output": tmp_path / "run", "steps": 3, "batch_size": 3, "learning_rate": 1e-3}
    return lambda name, **others: usual | {"model": str(saved(name)), "decay": "none"} | others


def held_out(flags):
    return flags | {"eval_data": flags["data"], "allow_eval_overlap": True}


def stock_curve(flags):
    """Each step's loss and gradient norm in a plain loop, and the model that it leaves."""
    model = load_stock(Path(flags["model"]))
    model.train(bool(flags.get("train_batch_norm")))
    if hasattr(model, "freeze_feature_encoder"):
        model.freeze_feature_encoder()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0)
    curve = []
    for clips in map(RowOrder([read_manifest(flags["data"]).clips], (), 3, 0).rows, (1, 2, 3)):
        loss = model(**stock_batch(model, flags["model"], clips)).loss
        loss.backward()
        curve += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
        optimizer.step()
        optimizer.zero_grad()
    return curve, model


def assert_stock_curve(flags, curve, model):
    lines = metrics(flags["output"])
    assert [line[name] for line in lines for name in ("loss", "grad_norm")] == pytest.approx(curve, rel=1e-4)
    tuned = load_stock(flags["output"])
    torch.testing.assert_close(dict(tuned.named_buffers()), dict(model.named_buffers()), rtol=1e-3, atol=2e-3)
    batch = stock_batch(model, flags["output"], read_manifest(flags["data"]).clips)
    assert tuned(**batch).loss.item() == pytest.approx(model.eval()(**batch).loss.item(), rel=1e-3)


@pytest.mark.parity
@pytest.mark.parametrize("name", slow_but(TYPES, "parakeet_tdt"))
def test_the_curve_is_that_of_a_plain_loop_on_the_stock_model(run, name):
    flags = run(name)
    finetune(flags)
    assert_stock_curve(flags, *stock_curve(flags))


@pytest.mark.slow
@pytest.mark.parity
def test_a_transducer_cuts_a_large_batch_and_keeps_its_loss(run, monkeypatch):
    monkeypatch.setattr("shardwright.tuning.tasks.recognition._MOST_LOGITS", 1)
    flags = held_out(run("parakeet_tdt"))
    job = prepared(flags)
    train(job)
    assert len(job.task.batch([job.task.example(row, None) for row in job.training[0].rows])) == len(TEXTS)
    assert_stock_curve(flags, *stock_curve(flags))


def _finetune_each(runs):
    for flags, layout in runs:
        finetune(flags, layout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "trains_norms"),
    [
        pytest.param(GRANITE, True, marks=pytest.mark.parity),
        pytest.param("parakeet_tdt", False, marks=pytest.mark.parity),
        pytest.param("wav2vec2", False, marks=pytest.mark.parity),
        (GRANITE, False),
        ("parakeet_tdt", True),
        ("parakeet_ctc", True),
        ("moonshine", False),
    ],
)
def test_every_layout_has_the_stock_curve_and_the_same_scores(run, tmp_path, name, trains_norms):
    """Under dp the ranks' longest clips differ, and the last batch leaves one with no row."""
    layouts = [Layout(tp=2), Layout(pp=2), Layout(dp=2)]
    flags = held_out(run(name, train_batch_norm=trains_norms))
    runs = [(flags | {"output": tmp_path / label(layout)}, layout) for layout in layouts]
    run_ranks(world_size(layouts[0]), _finetune_each, runs)
    curve, model = stock_curve(flags)
    for own, _ in runs:
        assert_stock_curve(own, curve, model)
        assert metrics(own["output"])[0] == pytest.approx(metrics(runs[0][0]["output"])[0], rel=1e-4)


def test_a_summed_loss_is_held_out_as_the_mean_over_clips(run, tmp_path):
    data = write_clips(tmp_path / "even", TEXTS[:3])
    for number in range(3):  # Of one length, as the model hears padding.
        write_tone(data / f"{number}.wav", 1, 300 * (number + 1))
    flags = held_out(run("wav2vec2", data=data, steps=1, batch_size=2, save_every=0))
    finetune(flags)
    model = load_stock(Path(flags["model"]))
    summed = model(**stock_batch(model, flags["model"], read_manifest(data).clips)).loss.item()
    assert metrics(flags["output"])[0]["initial_eval_loss"] == pytest.approx(summed / 3, rel=1e-5)


def test_batch_norms_train_in_microbatches_only_with_their_saved_statistics(run):
    assert prepared(run("parakeet_ctc"), Layout(microbatches=2))
    with pytest.raises(sw.OptionError, match="is a batch norm"):
        prepared(run("parakeet_ctc", train_batch_norm=True), Layout(microbatches=2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text"),
    [("wav2vec2", "BÄR 7"), *((name, "ba de") for name in (*TYPES[1:], "canary", "cohere_asr", "speecht5"))],
)
def test_a_learned_clip_comes_back_from_the_engine(run, tmp_path, name, text):
    data = write_clips(tmp_path / "one", [text.lower()])
    steps = 180 if name == "wav2vec2" else 80  # It has 49 frames in which to place its letters.
    flags = held_out(
        run(
            name,
            data=data,
            steps=steps,
            learning_rate=2e-3 if name == "wav2vec2" else 5e-3,
            keep_best=True,
            language="de",
        )
    )
    finetune(flags)
    assert metrics(flags["output"])[-1]["eval_wer"] == 0
    samples = load_audio(data / "0.wav")
    network = load_recognizer(flags["output"], name, RuntimeOptions(device="cpu", dtype="fp32")).network
    (tokens,) = network.recognize([Utterance(samples, "de", TranscribeOptions())])
    assert "".join(token.text for token in tokens).strip() == text
    if name == "wav2vec2":
        model = load_stock(flags["output"])
        processor = transformers.AutoProcessor.from_pretrained(flags["output"])
        path = model(**processor(samples, sampling_rate=16000, return_tensors="pt")).logits.argmax(-1)
        assert processor.batch_decode(path) == [text]


@pytest.mark.parametrize("name", slow_but(TYPES, "wav2vec2"))
def test_lora_adapts_the_layers_and_can_go_on_from_its_adapter(run, tmp_path, name):
    data = write_clips(tmp_path / "more", ["ba dé" if name == "wav2vec2" else "ba de", "ki"])
    flags = held_out(run(name, data=data, lora=2, steps=2, spec_augment=True, augment=["speed"]))
    finetune(flags)
    before, after = (load_file(f"{flags[key]}/model.safetensors") for key in ("model", "output"))
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    head = {"lm_head.weight", "lm_head.bias"} if name == "wav2vec2" else set()
    assert {key for key in changed if ".layers." not in key} == head
    assert any("q_proj" in key for key in changed)
    finetune(flags | {"model": str(flags["output"] / "adapter"), "output": tmp_path / "again", "steps": 1})
    expected = metrics(flags["output"])[-1]["eval_loss"]
    assert metrics(tmp_path / "again")[0]["initial_eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "again")) == len(
        transformers.AutoTokenizer.from_pretrained(flags["output"])
    )
    if name == "wav2vec2":
        further = {"model": str(flags["output"] / "adapter"), "output": tmp_path / "further"}
        with pytest.raises(sw.ModelError, match="cannot gain letters"):
            prepared(flags | further | {"data": write_clips(tmp_path / "new", ["ö"])})


@pytest.mark.slow
def test_a_resumed_run_is_the_unbroken_one(run, tmp_path):
    flags = run("wav2vec2", data=write_clips(tmp_path / "more", ["ö", *TEXTS]), dropout=0.1, steps=4)
    finetune(flags)
    finetune(flags | {"output": tmp_path / "broken", "steps": 2})
    finetune(flags | {"output": tmp_path / "broken", "resume": True})
    assert metrics(tmp_path / "broken") == metrics(flags["output"])


@pytest.mark.slow
def test_an_encoder_without_a_head_gets_one_for_the_letters_of_the_data(run, saved, tmp_path):
    load_stock(saved("wav2vec2")).wav2vec2.save_pretrained(tmp_path / "bare")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path / "bare")
    flags = run("wav2vec2", model=str(tmp_path / "bare"), data=write_clips(tmp_path / "more", ["да", "нет"]))
    finetune(flags)
    assert list(json.loads((flags["output"] / "vocab.json").read_text()))[5:] == list("адент")
    assert load_stock(flags["output"]).lm_head.out_features == 10


def test_bad_rows_are_listed_before_the_first_step(run, tmp_path):
    data = write_clips(tmp_path / "bad", ["ba", "bä", "ba " * 14, "ba", "a" * 6, "a" * 7])
    write_tone(data / "2.wav", 1)
    write_tone(data / "3.wav", 31)
    for name in ("4.wav", "5.wav"):  # A mark of the word's start, and a blank between each two letters.
        write_tone(data / name, 0.96)
    flags = run("parakeet_ctc", data=data)
    with pytest.raises(sw.DataError, match="4 rows cannot be used") as error:
        prepared(flags)
    assert "row 3: the model's vocabulary lacks 'ä'" in str(error.value)
    assert "row 4: its transcript needs 27 of the model's frames, and its 1.00 s of sound give 13" in str(error.value)
    assert "the model hears 30 s" in str(error.value)
    assert "row 7: its transcript needs 14 of" in str(error.value)
    assert not flags["output"].exists()


@pytest.mark.slow
def test_subtitles_become_windows(run, example_speech, tmp_path):
    flags = run("wav2vec2", data=shutil.copytree(example_speech.parent / "talk", tmp_path / "talk"), steps=1)
    job = prepared(flags | {"drop_punctuation": True})
    assert all(row.timing and row.duration <= 30 for row in job.training[0].rows)
    finetune(flags)
    assert metrics(flags["output"])[0]["loss"] > 0


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({"timestamps": True}, "--timestamps is for Whisper"),
        ({"score_column": "mos"}, "--score-column is for a text model"),
        ({"task": "translate"}, "translate is for Whisper"),
        slow({"freeze_encoder": True, "lora": 2}, "leaves nothing"),
    ],
)
def test_what_a_model_cannot_honour_is_refused(run, others, message):
    with pytest.raises(sw.OptionError, match=message):
        prepared(run("wav2vec2", **others))


def test_no_layer_is_skipped(run, saved, tmp_path):
    folder = shutil.copytree(saved("parakeet_ctc"), tmp_path / "skipping")
    config = transformers.AutoConfig.from_pretrained(folder)
    config.encoder_config.layerdrop = 0.1
    config.save_pretrained(folder)
    tuned = prepared(run("parakeet_ctc", model=str(folder), dropout=0.2)).config.encoder_config
    assert tuned.layerdrop == 0
    assert tuned.attention_dropout == 0.2


def test_labels_are_refused(run, tones):
    with pytest.raises(sw.ModelError, match="only Whisper becomes a classifier"):
        prepared(run("wav2vec2", data=tones))


@pytest.mark.parametrize(
    ("name", "reason"),
    [("glmasr", "language model"), slow("seamless_m4t_v2", "translator"), slow("parakeet_rnnt", "transducer")],
)
def test_a_recogniser_that_cannot_be_tuned_is_refused(run, tmp_path, name, reason):
    stock.save_small(name, tmp_path / name)
    with pytest.raises(sw.ModelError, match=f"{name}, cannot be tuned: it is a {reason}"):
        prepared(run("wav2vec2", model=str(tmp_path / name)))
