"""The manual's examples run, and its tables agree with the options' declarations.

The examples of the transcription and export pages are with the tests of those subjects.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
import typer

from shardwright import Layout, Options, finetune
from shardwright.cli.main import app
from shardwright.common.options import declared, flag
from shardwright.parallel.api.verify import Check, run_check
from shardwright.speech.options import RuntimeOptions, TranscribeOptions
from shardwright.speech.server.limits import Limits
from shardwright.speech.transcript.render_options import RenderOptions
from shardwright.tuning.settings import Settings
from tests.ranks import run_ranks
from tests.speech.server.running import running

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def run(example):
    exec(example, names := {})
    return names


def test_the_readme_transcribes_and_trains(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    names = run("".join(blocks("README.md")))
    assert "late again" in capsys.readouterr().out
    assert names["optimizer"].state


@pytest.mark.slow
def test_the_runs_page_tunes_from_its_file_and_from_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "run.yaml").write_text(*blocks("docs/training/runs.md", "yaml"))
    said = str(finetune(config="run.yaml", lora_alpha=32, output="first")).splitlines()
    stated = blocks("docs/training/runs.md", "console")[0].splitlines()[1:]
    assert [line for line in stated if line not in said] == ["..."]
    assert run(*blocks("docs/training/runs.md"))["summary"].after["wer"] < 0.1


def _train_in_python():
    names = run(blocks("docs/training/layouts.md")[0])
    return names["ids"], names["tokens"]


def test_the_layouts_page_trains_generates_and_saves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids, tokens = run_ranks(2, _train_in_python)[0]
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert torch.equal(saved.generate(ids, max_new_tokens=5), tokens)


def test_the_layouts_page_accelerates():
    ids = torch.arange(8)[None]
    outputs = run(blocks("docs/training/layouts.md")[1])["model"].train()(input_ids=ids, labels=ids)
    assert outputs.logits is None
    assert outputs.loss.isfinite()


@pytest.mark.parametrize(
    "head", [pytest.param("DistilBertForMaskedLM", marks=pytest.mark.slow), "DistilBertForSequenceClassification"]
)
def test_the_policy_pages_family_passes_verify(tmp_path, head):
    (tmp_path / "my_policy.py").write_text(blocks("docs/training/policies.md")[0])
    transformers.DistilBertConfig(vocab_size=300, architectures=[head]).save_pretrained(tmp_path)
    layout, policy = Layout(tp=2, pp=2, sequence_parallel=True), f"{tmp_path}/my_policy.py:DISTILBERT"
    assert run_ranks(4, run_check, Check(str(tmp_path), layout, Options(), shrink=True, policy=policy))[0].passed


def test_the_policy_pages_rules_apply():
    model = run(blocks("docs/training/policies.md")[1])["model"].model
    assert model.encoder.layers[0].activation_fn.approximate == "tanh"
    assert model.decoder.layers[0].dropout == 0.1


@pytest.mark.slow
def test_the_text_example_learns_under_torchrun(tmp_path):
    config = transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "small")
    transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(tmp_path / "small")
    (tmp_path / "lines.txt").write_text("The ferry leaves at noon.\n\nIt rained all night, and the garden is green.\n")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    example = [ROOT / "examples/train_text.py", "small", "lines.txt", "tuned", "--tp=2", "--steps=4", "--batch-size=2"]
    output = subprocess.check_output([*launch, *example], cwd=tmp_path, text=True)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert len(losses) == 4
    assert losses[-1] < losses[0]
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").config.n_embd == 16


def _losses_of(script):
    return [entry["loss"] for entry in run(script)["trainer"].state.log_history if "loss" in entry]


@pytest.mark.slow
def test_the_trainers_page_logs_the_losses_that_it_states(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script,), (change,) = blocks("docs/training/trainers.md"), blocks("docs/training/trainers.md", "diff")
    first, old, new = (line[1:] for line in change.splitlines())
    stated = re.search(r"log the losses (.*?), and leave", (ROOT / "docs/training/trainers.md").read_text())[1]
    for ranks, text in ((1, script), (2, f"{first}\n{script.replace(old, new)}")):
        found = run_ranks(ranks, _losses_of, text)[0]
        assert found == pytest.approx([float(loss) for loss in re.findall(r"[\d.]+", stated)], abs=1e-3)


def test_the_walk_through_shows_what_its_folders_hold():
    page = "".join(blocks("docs/training/walk-through.md", "console"))
    shown = {folder: sorted(names.split()) for folder, names in re.findall(r"\$ ls (\S+)\n([^$]*)", page)}
    folders = ("examples/speech", "examples/talk")
    assert shown == {folder: sorted(path.name for path in (ROOT / folder).iterdir()) for folder in folders}


@pytest.mark.slow
def test_the_walk_through_tunes_and_serves(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    page = "".join(blocks("docs/training/walk-through.md", "console"))
    *steps, serve, curl = map(shlex.split, re.findall(r"^\$ ((?:shardwright|curl) .*)", page, re.MULTILINE))
    said = [subprocess.check_output([sys.executable, "-m", *words], cwd=tmp_path, text=True) for words in steps]
    with running(tmp_path, f"--model={tmp_path / serve[-1]}") as server:
        words = [word.replace(":8000", f":{server.port}") for word in curl]
        said.append(subprocess.check_output(words, cwd=tmp_path, text=True))
    assert [each.strip() for each in said[-2:]] == ["The library closes early on the last day of the month."] * 2


def test_every_command_in_the_manual_parses():
    commands = typer.main.get_command(app).commands
    scripts = "".join(block for page in PAGES for block in blocks(page, "(?:sh|console)")).replace("\\\n", " ")
    lines = re.findall(r"(?:^|-m |^\$ )shardwright ([^<>\n]*)", scripts, re.MULTILINE)
    assert len(lines) > 15
    for name, *words in (shlex.split(line, comments=True) for line in lines):
        commands[name].make_context(name, words)


def test_the_manual_stays_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in PAGES) <= 31_000


def option_rows(page):
    """The cells of each row in a page's tables of options, by heading, under each name that the row starts with."""
    rows = {}
    for table in re.findall(r"^(?:\|.*\n)+", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.MULTILINE):
        heading, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        if heading[0] == "Flag" or heading[1] == "Default":
            for cells in lines:
                for name in re.findall(r"`(?:--)?([\w-]+)", cells[0]):
                    rows[name.replace("-", "_")] = dict(zip(heading, cells, strict=True))
    return rows


def spellings(default):
    if isinstance(default, bool):
        return ("on", "true") if default else ("off", "false")
    return (default if isinstance(default, str) else f"{default:g}",)


@pytest.mark.parametrize(
    ("page", "kinds", "others"),
    [
        ("speech/transcribing.md", [TranscribeOptions], {"language"}),
        ("speech/engine.md", [RuntimeOptions], set()),
        ("speech/subtitles.md", [RenderOptions], set()),
        ("speech/serving.md", [Limits], set()),
        ("training/layouts.md", [Layout, Options], set()),
        ("training/runs.md", [Settings], set()),
    ],
)
def test_the_tables_have_each_options_name_default_and_choices(page, kinds, others):
    rows = option_rows(page)
    options = {name: option for kind in kinds for name, option in declared(kind).items()}
    assert rows.keys() - options.keys() == others
    for name, option in options.items():
        if Settings in kinds and name not in rows:  # Flags about data and scores are explained in paragraphs.
            prose = "".join(
                (ROOT / "docs" / each).read_text(encoding="utf-8")
                for each in (page, "training/finetuning.md", "training/text.md")
            )
            assert name == "data" or re.search(rf"{flag(name)}(?![\w-])", prose), name
            continue
        assert name in rows
        row = rows[name]
        if isinstance(option.default, str | int | float) and "Default" in row:
            assert row["Default"].split(",")[0].strip("`").lower() in spellings(option.default), name
        if option.item is not bool:
            words = re.findall(r"\w+", " ".join(row.values()))
            assert [choice for choice in option.choices if str(choice) not in words] == [], name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
