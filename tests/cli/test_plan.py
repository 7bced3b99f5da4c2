import json
import sys

import pytest

from shardwright.cli.main import main
from tests import zoo


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    zoo.build(zoo.WHISPER).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    monkeypatch.setattr("shardwright.cli.main.show_log", lambda: None)

    def run(*flags):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["shardwright", "plan", str(tmp_path), *flags])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_flags_become_the_layout(run):
    status, out, _ = run("--tp", "2", "--pp", "2", "--layers-per-stage", "1,-1", "--no-fuse", "--json")
    plan = json.loads(out)
    assert (status, [len(stage["layers"]) for stage in plan["stages"]], len(plan["ranks"])) == (0, [1, 5], 4)
    assert not plan["options"]["fuse"]
    assert "column-parallel" in run("--tp", "2")[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tp", "2", "--processes", "3"], "tp=3 pp=1 dp=1"),
        (["--schedule", "fast"], "gpipe, 1f1b, interleaved, zbv"),
        (["--pp", "2", "--layers-per-stage", "a,b"], "such as 3,-1"),
        (["--model-class", "Nothing"], "no model class 'Nothing'"),
    ],
)
def test_a_mistake_gives_one_message(run, flags, message):
    status, out, error = run(*flags)
    assert (status, out, error.count("\n")) == (1, "", 1)
    assert message in error
