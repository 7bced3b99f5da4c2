"""whisper-tiny on real recordings. Each run takes a minute or more."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers

import shardwright as sw
from shardwright.parallel.layout import world_size
from shardwright.tuning.run.model import load_model
from tests import parity
from tests.ranks import run_ranks
from tests.tuning.run.test_command import arguments
from tests.tuning.small import finetune, metrics, prepared

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

MODEL = "openai/whisper-tiny"
FP8 = [
    sw.Layout(tp=2, sequence_parallel=True, fp8_communication=True),
    sw.Layout(pp=2, fp8_communication=True),
]


@pytest.fixture(scope="module")
def base(real_speech):
    return {"data": real_speech / "librispeech" / "train.csv", "model": MODEL, "steps": 10, "batch_size": 2}


@pytest.fixture(scope="module")
def curve(base, tmp_path_factory):
    output = tmp_path_factory.mktemp("alone")
    finetune(base | {"output": output, "language": "en", "save_every": 0})
    return losses(output)


def losses(output):
    return [line["loss"] for line in metrics(output)]


def worst_gap(ours, theirs):
    gap = max(abs(one / other - 1) for one, other in zip(ours, theirs, strict=True))
    print(f"losses {ours[0]:.4f} to {ours[-1]:.4f}, worst relative gap {gap:.1e}")
    return gap


def first_rows(job):
    return job.task.batch([job.task.example(clip, None) for clip in job.training[0].rows[:2]])


def test_the_command_at_tp2_learns_and_leaves_a_plain_model(base, curve, tmp_path):
    output = tmp_path / "tuned"
    subprocess.run([sys.executable, *arguments(base | {"output": output, "tp": 2})], check=True)
    assert worst_gap(losses(output), curve) < 1e-4
    batch = first_rows(prepared(base | {"output": tmp_path / "unused"}))
    with torch.no_grad():
        models = map(transformers.WhisperForConditionalGeneration.from_pretrained, (MODEL, output))
        before, after = (model(**batch).loss.item() for model in models)
    print(f"fixed batch {before:.4f} to {after:.4f}")
    assert after < before
    script = (
        "import sys, av, numpy, transformers;"
        "sound = numpy.concatenate([f.to_ndarray()[0] for f in av.open(sys.argv[2]).decode()]) / 32768;"
        "print(transformers.pipeline('automatic-speech-recognition', model=sys.argv[1])(sound)['text'])"
    )
    command = [sys.executable, "-c", script, output, base["data"].with_name("2609-156975-0000.flac")]
    assert "was afraid" in subprocess.check_output(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, text=True).lower()


def sharded(base, layout, output):
    run_ranks(
        world_size(layout), finetune, base | {"output": output, "language": "en", "save_every": 0}, layout, timeout=3000
    )
    return losses(output)


@pytest.mark.parametrize(
    "layout",
    [
        *(sw.Layout(pp=2, schedule=schedule) for schedule in ("gpipe", "1f1b", "interleaved", "zbv")),
        sw.Layout(dp=2),
        sw.Layout(tp=2, sequence_parallel=True),
    ],
    ids=parity.label,
)
def test_a_layout_gives_the_one_process_curve(base, curve, layout, tmp_path):
    assert worst_gap(sharded(base, layout, tmp_path), curve) < 1e-4


def _gradient_cosine(flags, layout):
    job = prepared(flags, layout)
    parallel, batch = load_model(job), first_rows(job)
    parallel.forward_backward(batch)
    ours = {name: gradient for name, gradient in parity.whole_gradients(parallel).items() if gradient is not None}
    if torch.distributed.get_rank():
        return None
    stock = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL)
    stock(**batch).loss.backward()
    flat = [torch.cat([each[name].flatten() for name in ours]).double() for each in (ours, parity.gradients(stock))]
    return torch.cosine_similarity(*flat, dim=0).item()


@pytest.mark.parametrize("layout", FP8, ids=parity.label)
def test_fp8_keeps_the_gradients_direction(base, layout, tmp_path):
    cosine = run_ranks(2, _gradient_cosine, base | {"output": tmp_path}, layout, timeout=900)[0]
    print(f"cosine {cosine:.5f}")
    assert cosine >= 0.99


@pytest.mark.parametrize("layout", FP8, ids=parity.label)
def test_fp8_ends_near_the_exact_loss(base, curve, layout, tmp_path):
    assert worst_gap(sharded(base, layout, tmp_path)[-1:], curve[-1:]) < 0.05


def test_the_loss_falls_on_held_out_speakers(base, tmp_path):
    held_out = {"eval_data": base["data"].with_name("test.csv"), "batch_size": 4, "language": "en"}
    finetune(base | held_out | {"output": tmp_path})
    first, *_, last = metrics(tmp_path)
    print(first, last)
    assert last["eval_loss"] < first["initial_eval_loss"]


def test_a_classifier_learns_spoken_digits(real_speech, tmp_path):
    digits = real_speech / "fsdd"
    finetune(
        {"data": digits / "train.csv", "model": MODEL, "output": tmp_path, "window": 3, "epochs": 5, "batch_size": 16}
    )
    command = [sys.executable, "-m", "shardwright", "evaluate", digits / "test.csv", "--model", tmp_path, "--json"]
    accuracy = json.loads(subprocess.check_output(command))["accuracy"]
    print(f"accuracy {accuracy:.3f}")
    assert accuracy >= 0.9
