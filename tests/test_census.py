import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "types",
    [["gpt_bigcode", "deit"], pytest.param(["sam", "blip-2", "qwen2_audio", "wavlm"], marks=pytest.mark.slow)],
    ids=" ".join,
)
def test_a_sample_of_default_configs_is_exact_under_each_axis(types, tmp_path):
    page = tmp_path / "page.md"
    page.write_text((ROOT / "docs/reference/model-types.md").read_text())
    command = [sys.executable, ROOT / "benchmarks" / "census.py", *types, "--table", page, "--workers", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    published = (ROOT / "docs/reference/model-types.md").read_text().splitlines()
    rows = [line for line in page.read_text().splitlines() if line.removeprefix("| ").partition(" ")[0] in types]
    assert len(rows) == len(types)
    assert all(row.count("exact") == 3 and row in published for row in rows), rows
