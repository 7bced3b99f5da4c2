import pytest

from shardwright import OptionError
from shardwright.jobs.finetune.folder import RunFolder

OURS = [
    "checkpoints/step-000002/weights",
    "checkpoints/step-000004.damaged/weights",
    "checkpoints/.step-000006.partial/weights",
    "tensorboard/events.out.tfevents.1.host",
    "adapter/adapter_config.json",
    "adapter/adapter_model.safetensors",
    "model.safetensors",
]
THEIRS = ["checkpoints/best/weights", "checkpoints/step-000002-keep/weights", "tensorboard/a.png", "adapter/notes.txt"]


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_a_new_run_removes_only_what_the_last_one_wrote(tmp_path):
    RunFolder(tmp_path).begin({"settings": {}})
    fill(tmp_path, OURS + THEIRS)
    RunFolder(tmp_path).begin({"settings": {}})
    assert files(tmp_path) == {"run.json", *THEIRS}


def test_another_programs_run_json_is_not_taken_for_a_run_to_resume(tmp_path):
    fill(tmp_path, ["run.json", "metrics.jsonl"])
    with pytest.raises(OptionError, match="holds no run to resume"):
        RunFolder(tmp_path).earlier_run(resume=True, overwrite=False)
