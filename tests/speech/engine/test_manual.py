import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/speech/transcribing.md").read_text(encoding="utf-8")
FIRST, SECOND, *OTHERS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize("example", [FIRST, pytest.param(SECOND, marks=pytest.mark.slow), *OTHERS], ids=lambda _: "")
@pytest.mark.usefixtures("working_pipeline")
def test_the_pages_examples_transcribe(example, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(example, {})
    assert "late again" in capsys.readouterr().out


def test_the_alignment_pages_example_times_its_lines(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/speech/aligning.md").read_text("utf-8"), re.DOTALL)
    exec(example, names := {})
    assert capsys.readouterr().out.splitlines()[1].endswith(" so we walked to the office.")
    assert not [line for line in names["subtitles"].splitlines() if line.startswith("00:00.000")]
