import dataclasses
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from shardwright.speech.server.limits import Limits

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/speech/serving.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("example", re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL), ids=lambda _: "")
def test_the_pages_examples_transcribe(example, server, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(example.replace(":8000", f":{server.port}"), {})
    assert "late again" in capsys.readouterr().out


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_pages_curl_command_transcribes(server):
    command = re.search(r"^curl .*", PAGE, re.MULTILINE)[0].replace(":8000", f":{server.port}")
    assert "late again" in subprocess.check_output(shlex.split(command), cwd=ROOT, text=True)


def test_the_page_states_every_limit():
    for name, value in dataclasses.asdict(Limits()).items():
        assert f"| `--{name.replace('_', '-')}` | {value} |" in PAGE
