import json
import resource
import signal

import pytest
import torch

import shardwright as sw
from shardwright import Layout
from shardwright.parallel.layout import world_size
from tests import zoo
from tests.marks import slow
from tests.parallel.step.test_dropout import NOISY
from tests.parity import assert_close, share_of, weights
from tests.ranks import run_ranks
from tests.zoo import WHISPER


def _start(name, layout, options=None, **config):
    parallel = sw.parallelize(zoo.build(name, **config), layout, options)
    # With Adam's usual epsilon, rounding in a gradient that should be zero becomes a whole step.
    return parallel, torch.optim.AdamW(parallel.parameter_groups(0.1), lr=1e-2, eps=1e-3)


def _train(name, layout, steps, load=None, save=None, options=None, config=None):
    parallel, optimizer = _start(name, layout, options, **config or {})
    if load:
        parallel._executor.seed += 1
        assert parallel.load_checkpoint(load, optimizer) == {"next": steps[0]}
    losses = []
    for step in steps:
        losses.append(float(parallel.forward_backward(share_of(zoo.batch_for(name, step), parallel))))
        optimizer.step()
        optimizer.zero_grad()
        for group in optimizer.param_groups:
            group["lr"] *= 0.8
    if save:
        parallel.save_checkpoint(save, optimizer, extra={"next": steps[-1] + 1})
    return losses, parallel.loss_scale, weights(sw.restore(parallel))


@pytest.mark.parametrize(
    "name",
    [
        WHISPER,
        slow("GPT2LMHeadModel"),
        *(slow(name) for name in ("LlamaForCausalLM", "T5ForConditionalGeneration")),
    ],
)
@pytest.mark.parity
def test_a_run_goes_on_under_any_other_layout(name, tmp_path):
    expected, _, final = _train(name, Layout(), range(5))
    layouts = [Layout(pp=2), Layout(tp=4), Layout(tp=2, dp=2), Layout(pp=2, dp=2, schedule="zbv"), Layout()]
    for step, layout in enumerate(layouts):
        load = tmp_path / str(step) if step else None
        losses, _, found = run_ranks(world_size(layout), _train, name, layout, [step], load, tmp_path / str(step + 1))[
            0
        ]
        assert losses[0] == pytest.approx(expected[step], rel=1e-5)
    assert_close(found, final, name)


@pytest.mark.slow
def test_a_resumed_run_is_bit_identical_with_dropout_and_loss_scaling(tmp_path):
    def run(steps, load=None, save=None):
        return run_ranks(
            4, _train, WHISPER, Layout(tp=2, pp=2), steps, load, save, sw.Options(precision="fp16"), NOISY
        )[0]

    losses, scale, expected = run(range(6))
    run(range(4), save=tmp_path / "half")
    found = run(range(4, 6), load=tmp_path / "half")
    assert found[:2] == (losses[4:], scale)
    assert_close(found[2], expected, "resumed", tolerance=0)


@pytest.fixture
def saved(tmp_path):
    _train(WHISPER, Layout(), [0], save=tmp_path / "saved")
    return tmp_path / "saved"


def _flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def _from_the_future(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 4}))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("__0_0.distcp", _flip, "damaged: __0_0.distcp"),
        (".metadata", lambda path: path.unlink(), "damaged: .metadata"),
        ("checkpoint.json", _flip, "damaged: checkpoint.json"),
        ("checkpoint.json", lambda path: path.unlink(), "not a checkpoint"),
        ("checkpoint.json", _from_the_future, "format version 4"),
    ],
)
def test_a_damaged_checkpoint_is_refused_before_anything_is_read(saved, file, damage, message):
    damage(saved / file)
    parallel, optimizer = _start(WHISPER, Layout())
    with pytest.raises(sw.StorageError, match=message):
        parallel.load_checkpoint(saved, optimizer)
    assert_close(weights(sw.restore(parallel)), weights(zoo.build(WHISPER)), "untouched", tolerance=0)


def test_what_does_not_fit_or_would_overwrite_is_refused(saved):
    parallel, optimizer = _start(WHISPER, Layout(), encoder_ffn_dim=40)
    with pytest.raises(sw.StorageError, match=r"another model: .*fc1.weight is \[38, 24\] there and \[40, 24\] here"):
        parallel.load_checkpoint(saved, optimizer)
    parallel, optimizer = _start(WHISPER, Layout())
    with pytest.raises(sw.StorageError, match=r"written by AdamW with 2 .* into SGD with 1"):
        parallel.load_checkpoint(saved, torch.optim.SGD(parallel.parameter_groups()))
    with pytest.raises(sw.StorageError, match="already exists"):
        parallel.save_checkpoint(saved, optimizer)
    with pytest.raises(sw.StorageError, match="extra may hold only"):
        parallel.save_checkpoint(saved.with_name("other"), optimizer, extra={"path": saved})
    extra = {1: (2, "three"), "state": torch.arange(3)}
    parallel.save_checkpoint(saved.with_name("other"), optimizer, extra)
    assert repr(parallel.load_checkpoint(saved.with_name("other"), optimizer)) == repr(extra)


def _run_out_of_room(folder):
    parallel, optimizer = _start(WHISPER, Layout(tp=2))
    parallel.save_checkpoint(folder / "good", optimizer, extra=1)
    if torch.distributed.get_rank() == 1:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
    with pytest.raises(sw.StorageError, match=r"Cannot write the checkpoint .*File too large"):
        parallel.save_checkpoint(folder / "next", optimizer)
    assert parallel.load_checkpoint(folder / "good", optimizer) == 1


def test_a_failed_write_on_one_rank_leaves_only_the_last_good_checkpoint(tmp_path):
    run_ranks(2, _run_out_of_room, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["good"]
