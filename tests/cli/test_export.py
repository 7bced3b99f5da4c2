import csv
import os
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from shardwright import StorageError, WhisperEngine
from shardwright.cli.main import app

# Runs the command in a process that cannot import transformers.
ALONE = "import sys; sys.modules['transformers'] = None; from shardwright.cli.main import main; main()"


@pytest.mark.slow
def test_an_export_transcribes_offline_with_no_compiler_and_no_transformers(tmp_path, example_speech):
    folder = tmp_path / "export"
    with open(example_speech / "metadata.csv", encoding="utf-8") as file:
        clips = [str(example_speech / row["file_name"]) for row in csv.DictReader(file)][:3]
    flags = ["--device", "cpu", "--quantize", "int8", "--batch-size", "2", "--max-length", "64"]
    subprocess.run([sys.executable, "-m", "shardwright", "export", "tiny", folder, *flags], check=True)

    bare = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "PATH": "", "CXX": ""}
    command = [sys.executable, "-c", ALONE, "transcribe", *clips, "--model", folder, "--device", "cpu"]
    result = subprocess.run(command, env={**os.environ, **bare}, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    engine = WhisperEngine.from_pretrained("tiny", "cpu", quantize="int8", compile=True)
    for transcript in engine.transcribe_many(clips):
        assert transcript.segments[0].text.strip() in result.stdout


def test_a_taken_folder_is_refused_before_the_model_is_read(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(StorageError, match="not an empty folder"):
        CliRunner().invoke(app, ["export", "./no-such-model", str(tmp_path)], catch_exceptions=False)


def test_the_manuals_examples_run(tmp_path, monkeypatch, request):
    page = (request.config.rootpath / "docs/speech/export.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert names["logits"].shape == (2, 51865)
    assert names["logits"].isfinite().all()
    assert names["cache"][..., 0, :].any()
    assert not names["cache"][..., 1:, :].any()
