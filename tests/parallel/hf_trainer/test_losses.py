"""Any loss under dp gives one process's run. Each launch tries several, with short last batches and fillers."""

import logging.handlers
import multiprocessing

import pytest
import transformers

from shardwright import Layout
from shardwright.parallel.hf_trainer import split_call
from shardwright.parallel.layout import world_size
from shardwright.parallel.step import gathered
from tests import zoo
from tests.marks import slow
from tests.parallel.hf_trainer import losses, runs
from tests.parity import assert_close, label
from tests.ranks import run_ranks

COMMON = ["mean over tokens", "contrastive", "packed", "KTO", "averaged sum", "meta", "hooked features"]
OF_LOGITS = ["mean over tokens", "mean over rows", "smoothed", "two calls", "packed logits", "ORPO", "GKD"]
UNSPLIT = ["model's loss_function", "smoothed images", "CLIP", "hooked features"]
SHORT = dict(max_steps=3, eval_steps=3, save_strategy="no", load_best_model_at_end=False)


def _comparable(logged, name):
    """transformers 5.0 counts each rank's tokens before the step, so as DDP would, and not as one process would."""
    if transformers.__version__ == "5.0.0" and name.startswith("averaged"):
        return {key: value for key, value in logged.items() if not key.startswith("num_input_tokens_seen")}
    return logged


def _train_each(names, folder, layout, has_room=True):
    if layout is None:
        runs.leave_process_group()
    if not has_room:  # Logits can then never be gathered, and anything else is.
        gathered.AT_ONCE = 4 * 16 * zoo.VOCABULARY
        gathered.ROOM = 0
    multiprocessing.set_start_method("fork", force=True)  # Or a loader's worker would import everything again.
    warnings = logging.handlers.BufferingHandler(100)
    split_call.logger.addHandler(warnings)
    found = {}
    for name in names:
        own_folder = folder / str(list(losses.CASES).index(name))
        found[name] = runs.train(folder=own_folder, layout=layout, **SHORT | losses.CASES[name])
        assert not warnings.buffer or name in UNSPLIT, f"with {name}, each rank ran all rows"
        warnings.flush()
    return found


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    known = {}

    def run(names):
        if missing := [name for name in names if name not in known]:
            known.update(run_ranks(1, _train_each, missing, tmp_path_factory.mktemp("stock"), None)[0])
        return known

    return run


@pytest.mark.parametrize(
    ("names", "layout", "has_room"),
    [
        (COMMON, Layout(dp=2), True),
        (OF_LOGITS[:1], Layout(dp=2), False),
        slow([name for name in losses.CASES if name not in COMMON], Layout(dp=2), True),
        slow(OF_LOGITS[1:], Layout(dp=2, zero=0), False),
        slow(["two calls", "packed", "meta"], Layout(dp=2, pp=2), True),
        slow(["two calls", "reward", "meta, tied"], Layout(dp=2, tp=2), True),
    ],
    ids=label,
)
@pytest.mark.parity
def test_any_loss_is_one_processs(names, layout, has_room, stock, tmp_path):
    expected = stock(names)
    for found in run_ranks(world_size(layout), _train_each, names, tmp_path, layout, has_room):
        for name, (logged, weights) in found.items():
            wanted = _comparable(expected[name][0], name)
            assert _comparable(logged, name) == pytest.approx(wanted, rel=2e-4, abs=2e-5), name
            assert_close(weights, expected[name][1], f"the weights after {name}")
