import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs" / "transcribing.md").read_text(encoding="utf-8")
FIRST, SECOND, *OTHERS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize("example", [FIRST, pytest.param(SECOND, marks=pytest.mark.slow), *OTHERS], ids=lambda _: "")
@pytest.mark.usefixtures("working_pipeline")
def test_the_pages_examples_transcribe(example, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(example, {})
    assert "late again" in capsys.readouterr().out
