"""Settings from a file and from Python, and the file that repeats a run."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import shardwright as sw
from shardwright.cli import finetune
from shardwright.common.options import declared
from shardwright.parallel.comm.signals import handling
from shardwright.tuning.run import api
from shardwright.tuning.run.config_file import DECLARED, PARTS, read_config_file
from shardwright.tuning.run.recipe import recipe_for
from shardwright.tuning.run.train import train
from tests.cli.conftest import command  # noqa: F401
from tests.tuning.run.test_resume import same_result
from tests.tuning.run.test_text import flags_for
from tests.tuning.small import metrics

NEEDED = "data: rows.csv\nmodel: tiny\noutput: out\n"


@pytest.fixture
def written(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "conf").mkdir(exist_ok=True)
        (tmp_path / "conf" / "run.yaml").write_bytes(text.encode(encoding))
        return tmp_path / "conf" / "run.yaml"

    return write


def test_no_two_parts_declare_one_name():
    assert len(DECLARED) == sum(len(declared(kind)) for kind in PARTS)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("learning_rate: 1e-4", {"learning_rate": 1e-4}),
        ("learning-rate: '0.001'", {"learning_rate": 1e-3}),
        ("--batch-size: 010", {"batch_size": 10}),
        ("language: no", {"language": "no"}),
        ("keep_best: Yes", {"keep_best": True}),
        ("fuse: off  # To compare.", {"fuse": False}),
        ("revision: 0123456", {"revision": "0123456"}),
        ("precision: BF16", {"precision": "bf16"}),
        ("zero: 2", {"zero": 2}),
        ("lora:", {"lora": None}),
        ("lora_targets: q_proj, v_proj", {"lora_targets": ("q_proj", "v_proj")}),
        ("lora_targets:\n  - q_proj", {"lora_targets": ("q_proj",)}),
        ("weights: [9, 1]", {"weights": (9.0, 1.0)}),
        ("report_to: none", {"report_to": ()}),
        ("ignore_column: Notes, private", {"ignore_column": ("Notes, private",)}),
        ("borrow_language: ga=cy", {"borrow_language": {"ga": "cy"}}),
        ("borrow_language: {nb: no}", {"borrow_language": {"nb": "no"}}),
        ('{"steps": 3, "epochs": null}', {"steps": 3, "epochs": None}),
    ],
)
def test_a_value_means_what_it_would_after_its_flag(written, line, expected):
    assert read_config_file(written(line)) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_the_same(written, encoding):
    assert read_config_file(written("text_column: größe\r\nseed: 2\r\n", encoding)) == {
        "text_column": "größe",
        "seed": 2,
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nlerning_rate: 1", "line 2: finetune has no setting 'lerning_rate'. Did you mean 'learning_rate'"),
        ("batch_size: 1\nbatch-size: 2", "line 2: batch_size is given twice"),
        ("learning_rate: 0,001", "line 1: learning_rate takes a number, such as 0.5, not '0,001'"),
        ("steps: 0", "line 1: steps must be a whole number of at least 1"),
        ("lora:\n  rank: 8", "line 1: lora takes one plain value"),
        ("pack: maybe", "pack takes true or false"),
        ("steps: 1\n\tseed: 2", "is not valid YAML.*line 2"),
        ("- steps", "must have a line for each setting"),
        ("", "must have a line for each setting"),
        ("data: a.csv\nmodel: tiny", "needs --output"),
    ],
)
def test_a_mistake_is_named(written, text, message):
    with pytest.raises(sw.OptionError, match=message):
        recipe_for({}, written(text))


def test_paths_start_at_the_file_and_names_stay(written, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/ann")
    path = written("data: [../a.csv, talks/*.srt, owner/set, near/set]\nnoise: ~/noise\noutput: out\nmodel: base")
    for folder in ("conf/talks", "conf/near"):
        (tmp_path / folder).mkdir()
    for name in ("b.srt", "a.srt"):
        (tmp_path / "conf/talks" / name).touch()
    data = [tmp_path / name for name in ("a.csv", "conf/talks/a.srt", "conf/talks/b.srt")]
    assert read_config_file(path.relative_to(tmp_path)) == {
        "data": [*data, Path("owner/set"), tmp_path / "conf/near/set"],
        "noise": Path("/home/ann/noise"),
        "output": tmp_path / "conf/out",
        "model": "base",
    }
    assert read_config_file(written("model: near"))["model"] == str(tmp_path / "conf/near")
    assert read_config_file(written("model: conf"))["model"] == str(tmp_path / "conf/conf")


def test_flags_win_even_where_they_say_it_another_way(written):
    path = written(NEEDED + "steps: 9\nseed: 1\nlora: 4\nspec_augment: true\ntp: 2\noverwrite: true")
    recipe = recipe_for({"epochs": 2, "lora": None, "spec_augment": False, "processes": 4, "resume": True}, path)
    settings = recipe.settings
    assert (settings.steps, settings.epochs, settings.seed) == (None, 2, 1)
    assert (settings.lora, settings.spec_augment, settings.overwrite) == (None, False, False)
    assert (recipe.open, recipe.layout) == (True, sw.Layout(dp=4))
    assert recipe_for({"pp": 2}, written(NEEDED + "processes: 8")).layout == sw.Layout(pp=2)


def test_python_the_flags_and_the_runs_own_file_give_one_result(tmp_path, command):  # noqa: F811
    flags = flags_for("chats", tmp_path)
    told = {"steps": 2, "lora": 2, "lora_targets": ["q_proj"], "decay": "cosine", "fuse": False}
    summary = sw.finetune(**flags | told | {"model": Path(flags["model"])})
    assert (summary.output, summary.steps, summary.model_step) == (flags["output"], 2, 2)
    assert summary.before["loss"] == summary.metrics[0]["initial_eval_loss"]
    assert summary.after["loss"] == metrics(flags["output"])[-1]["eval_loss"]
    status, output, messages = command("finetune", "--config", flags["output"] / "run.yaml", "--output", "again")
    assert not status, messages
    assert output.replace("again", str(flags["output"])) == f"{summary}\n"
    assert same_result(tmp_path / "again", flags["output"])
    assert "holds another run" in command("finetune", "--config", "again/run.yaml")[2]


def test_a_users_own_or_edited_file_in_the_folder_stays(flags):
    sw.finetune(**flags | {"steps": 1})
    own = flags["output"] / "run.yaml"
    sw.finetune(config=own, resume=True, steps=2)
    assert yaml.safe_load(own.read_text())["steps"] == 2
    own.write_text(edited := own.read_text() + "# Mine.\n")
    sw.finetune(config=own, resume=True, steps=3)
    assert own.read_text() == edited
    assert yaml.safe_load((flags["output"] / "run.repeat.yaml").read_text())["steps"] == 3


def test_names_may_come_in_one_string_or_in_several_flags(written, monkeypatch, command):  # noqa: F811
    path = written(NEEDED + "lora_targets: [fc1]\nreport_to: wandb\ntensorboard: true")
    expected = recipe_for({"lora_targets": "q_proj,k_proj,v_proj", "report_to": "none"}, path)
    assert (expected.settings.lora_targets, expected.settings.trackers) == (("q_proj", "k_proj", "v_proj"), [])
    recipes = []
    monkeypatch.setattr(finetune, "_run", recipes.append)
    command("finetune", "--config", path, "--lora-targets=q_proj,k_proj", "--lora-targets=v_proj", "--report-to=none")
    assert recipes == [expected]


def test_an_unknown_keyword_suggests_the_nearest(flags):
    with pytest.raises(sw.OptionError, match="Did you mean 'lora_alpha'"):
        sw.finetune(**flags, lora_alfa=4)


def test_ctrl_c_saves_and_then_interrupts_the_caller(flags, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(api, "train", lambda job, _: train(job, lambda *_: os.kill(os.getpid(), signal.SIGINT)))
    # A shell starts a background job with Ctrl-C ignored.
    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        sw.finetune(**flags, device="cpu")
    assert (flags["output"] / "checkpoints" / "step-000002").is_dir()
    assert "CUDA_VISIBLE_DEVICES" not in os.environ


@pytest.mark.slow
def test_a_script_without_a_main_guard_starts_its_ranks_and_runs_once(flags, tmp_path):
    settings = json.dumps(flags | {"steps": 2, "tp": 2}, default=str)
    (tmp_path / "tune.py").write_text(
        f"import shardwright as sw\nprint('once')\nprint(sw.finetune(**{settings}).steps)"
    )
    assert subprocess.check_output([sys.executable, tmp_path / "tune.py"], text=True) == "once\n2\n"
