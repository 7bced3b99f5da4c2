import dataclasses
import re
from pathlib import Path

import pytest

from shardwright.speech.options import TranscribeOptions

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs" / "transcribing.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("example", re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL), ids=lambda _: "")
@pytest.mark.usefixtures("working_pipeline")
def test_the_pages_examples_transcribe(example, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(example, {})
    assert "late again" in capsys.readouterr().out


def test_the_page_has_a_row_for_every_option():
    assert [field.name for field in dataclasses.fields(TranscribeOptions) if f"\n| `{field.name}` |" not in PAGE] == []
