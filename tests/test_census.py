import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def results(page):
    groups = re.findall(r"^- \*\*(.*):\*\* (.*)", page.read_text(), re.MULTILINE)
    return {name: result for result, names in groups for name in names.split(", ")}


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
    found = results(page)
    assert found.keys() == set(types)
    assert found.items() <= results(ROOT / "docs/reference/model-types.md").items()
    assert [name for name in types if found[name].count("exact") != 3] == []
