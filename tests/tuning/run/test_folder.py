"""What --overwrite may remove, and what it may not."""

import json
import os
import shutil
from pathlib import Path

import pytest

from shardwright import JobError, OptionError
from shardwright.tuning.run import train
from tests.marks import slow
from tests.tuning.small import finetune, prepared

THEIRS = [
    "README.md",
    "checkpoints/best/weights",
    "checkpoints/step-1000/weights",
    "checkpoints/step-000002-keep/weights",
    "tensorboard/events.out.tfevents.1.host",
    "adapter/adapter_model.safetensors",
]


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_other_programs_files_outlast_two_runs(flags):
    fill(flags["output"], THEIRS)
    for _ in range(2):
        finetune(flags | {"steps": 1, "overwrite": True, "tensorboard": True})
        found = files(flags["output"])
        assert {found[name] for name in THEIRS} == {b"{}"}
        assert b"A fine-tuned model" in found["model_card.md"]
        assert sum("tfevents" in name for name in found) == 2


IN_THE_WAY = ["adapter_model.bin", "adapter/adapter_config.json", "checkpoints/step-001000/weights"]
ALSO_IN_THE_WAY = ["model-00001-of-00002.safetensors", "processor_config.json"]


@pytest.mark.parametrize(
    ("name", "after_a_run"),
    [
        *((name, False) for name in IN_THE_WAY + ALSO_IN_THE_WAY),
        *((name, True) for name in IN_THE_WAY),
        *(slow(name, True) for name in ALSO_IN_THE_WAY),
    ],
)
def test_a_file_in_the_way_is_refused(flags, name, after_a_run):
    if after_a_run:
        finetune(flags | {"steps": 1})
    fill(flags["output"], [name])
    with pytest.raises(OptionError, match=f"has {name.removesuffix('/weights')}, which no run in it wrote"):
        prepared(flags | {"overwrite": True, "lora": 2})


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "model.safetensors", "config.json"])
def test_a_file_with_one_of_our_names_does_not_make_a_run(flags, name):
    fill(flags["output"], [name])
    with pytest.raises(OptionError, match="holds no run to resume"):
        prepared(flags | {"resume": True})
    with pytest.raises(OptionError, match=f"has {name}, which no run"):
        prepared(flags | {"overwrite": True})


def test_an_edited_card_is_the_users(flags):
    finetune(flags | {"steps": 1})
    fill(flags["output"], ["README.md"])
    finetune(flags | {"steps": 2, "resume": True})
    assert (flags["output"] / "README.md").read_text() == "{}"


def test_the_old_model_stays_until_the_new_one_is_whole_and_then_all_of_it_goes(flags, tones, tmp_path, monkeypatch):
    finetune(flags | {"steps": 1, "lora": 2})
    old = {name: content for name, content in files(flags["output"]).items() if name.endswith("safetensors")}
    second = flags | {"steps": 1, "data": tones, "language": None, "window": 1}

    def fail(job, parallel, folder, *rest):
        fill(folder, ["model.safetensors"])
        raise JobError("no room")

    with monkeypatch.context() as patch, pytest.raises(JobError):
        patch.setattr(train, "save_model", fail)
        finetune(second | {"overwrite": True, "save_every": 0})
    old = {name: content for name, content in old.items() if not name.startswith("checkpoints/")}
    assert len(old) == 2
    assert old.items() <= files(flags["output"]).items()
    finetune(second | {"resume": True, "save_every": 1})
    finetune(second | {"output": tmp_path / "fresh"})
    assert files(flags["output"]).keys() == files(tmp_path / "fresh").keys()
    assert not (flags["output"] / "adapter").exists()


def test_a_kill_while_the_model_moves_in_is_made_good(flags, tmp_path, monkeypatch):
    flags |= {"steps": 1, "resume": True}
    finetune(flags | {"output": tmp_path / "unbroken"})

    def replace(self, target):
        if self.name == "model.safetensors" and self.parent.name == ".model.ready":
            raise KeyboardInterrupt
        return os.replace(self, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace)
        finetune(flags)
    finetune(flags)
    assert files(flags["output"]).keys() == files(tmp_path / "unbroken").keys()
    assert json.loads((flags["output"] / "run.json").read_text())["model_step"] == 1


def test_a_finished_folder_can_be_moved_and_overwritten(flags, tmp_path):
    finetune(flags | {"steps": 1})
    moved = Path(shutil.move(flags["output"], tmp_path / "moved"))
    (moved / "run.json").write_text('{"vers')
    assert finetune(flags | {"steps": 1, "output": moved, "overwrite": True}).step == 1
