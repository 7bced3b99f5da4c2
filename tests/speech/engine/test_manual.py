import dataclasses
import re
from pathlib import Path

import pytest

from shardwright import Segment, Transcript, Word

ROOT = Path(__file__).parents[3]


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/speech" / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", ["transcribing.md", pytest.param("engine.md", marks=pytest.mark.slow)])
@pytest.mark.usefixtures("working_pipeline")
def test_the_pages_examples_transcribe(page, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    (example,) = blocks(page)
    exec(example, {})
    assert "late again" in capsys.readouterr().out


def test_the_alignment_pages_example_times_its_lines(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    (example,) = blocks("aligning.md")
    exec(example, names := {})
    assert capsys.readouterr().out.splitlines()[1].endswith(" so we walked to the office.")
    assert not [line for line in names["subtitles"].splitlines() if line.startswith("00:00.000")]


@pytest.mark.parametrize("kind", [Transcript, Segment, Word])
def test_the_page_names_every_field(kind):
    page = (ROOT / "docs/speech/transcribing.md").read_text("utf-8")
    section = page.partition("## What a transcript holds")[2].partition("\n#")[0]
    assert [field.name for field in dataclasses.fields(kind) if f"`{field.name}`" not in section] == []
