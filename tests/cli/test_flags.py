import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import pytest
import typer
from typer.testing import CliRunner

from shardwright import Layout, OptionError, Options
from shardwright.cli import finetune, main
from shardwright.cli.flags import ON, Flag, FlagGroup, Given, GroupedHelp, flags_of, with_flags
from shardwright.common.options import check_options, declared, flag, option
from shardwright.speech.options import RuntimeOptions, TranscribeOptions
from shardwright.speech.server.limits import Limits
from shardwright.speech.transcript.render_options import RenderOptions
from shardwright.tuning.settings import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Toy:
    beam_size: int = option(1, "Beams.", low=1, high=9)
    energy_gate: bool = option(True, "Gate.")
    limit: float | None = option(0.5, "Limit.", high=1)
    mode: Literal["fast", "slow"] | None = option(None, "Mode.")
    tokens: Sequence[int] = option((), "Tokens.", low=-1, example=(-1, 13))
    files: Sequence[Path] = option((), "Files.")

    def __post_init__(self):
        check_options(self)


@pytest.fixture
def toy():
    """Runs a small command. Gives the result of that, and what the command received."""
    received = []
    first = FlagGroup("First", *flags_of(Toy, takes_none=True).values())
    second = FlagGroup("Second", Flag("all", ON, "All."), Flag("json", ON, "JSON."), Flag("old", ON), common=["json"])

    @with_flags(first=first, second=second)
    def command(name: Annotated[str, typer.Argument(help="Name.")], *, first: Given, second: Given) -> None:
        received.extend([name, first, second])

    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(cls=GroupedHelp)(command)
    return lambda line: (CliRunner().invoke(app, line.split(), catch_exceptions=False), received)


@pytest.mark.parametrize(
    ("line", "first", "second"),
    [
        ("", {}, {}),
        ("--beam-size 1 --energy-gate", {"beam_size": 1, "energy_gate": True}, {}),
        ("--beam_size 3 --energy_gate False", {"beam_size": 3, "energy_gate": False}, {}),
        ("--no-energy-gate --limit none --old", {"energy_gate": False, "limit": None}, {"old": True}),
        ("--mode FAST --tokens -1,2", {"mode": "fast", "tokens": [-1, 2]}, {}),
        ("--files a --files b", {"files": [Path("a"), Path("b")]}, {}),
    ],
)
def test_a_command_gets_just_the_given_flags_even_at_their_defaults(toy, line, first, second):
    assert toy(f"x {line}")[1] == ["x", first, second]


def test_a_bad_value_names_its_flag(toy):
    with pytest.raises(OptionError, match="--beam-size takes a whole number, not 'none'"):
        toy("x --beam_size none")


def test_the_help_has_common_flags_first_then_groups_with_defaults(toy):
    text = toy("--help")[0].stdout
    order = ["Arguments:", "Common options:", "--json", "First:", "Beams. Default: 1.", "Default: on.", "fast|slow"]
    order.append("Second:")
    assert sorted(order, key=text.index) == order
    assert "--old" not in text
    assert "--beam_size" not in text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"beam_size": 0}, "beam_size must be a whole number of at least 1, not 0."),
        ({"beam_size": True}, "beam_size must be a whole number of at least 1, not True."),
        ({"beam_size": None}, "beam_size must be a whole number of at least 1, not None."),
        ({"beam_size": 10**400}, f"beam_size must be from 1 to 9, not {10**400}."),
        ({"energy_gate": "no"}, "energy_gate must be one of True, False, not 'no'."),
        ({"limit": float("nan")}, "limit must be from 0 to 1, not nan."),
        ({"limit": "0.5"}, "limit must be a number, not '0.5'."),
        ({"mode": "quick"}, "mode must be one of fast, slow, not 'quick'."),
        ({"tokens": "-1"}, "tokens is a list of numbers, such as [-1, 13], not '-1'."),
        ({"tokens": [1, -2]}, "tokens must be a whole number of at least -1, not -2."),
        ({"files": [3]}, "files must each be a path, not 3."),
    ],
    ids=lambda value: "" if isinstance(value, str) else next(iter(value)),
)
def test_a_declaration_refuses_a_bad_value(fields, message):
    with pytest.raises(OptionError) as refusal:
        Toy(**fields)
    assert str(refusal.value) == message


def test_lists_become_tuples_and_paths_become_paths():
    assert vars(Toy(tokens=[1], files="a", limit=None)) == vars(Toy()) | {
        "tokens": (1,),
        "files": (Path("a"),),
        "limit": None,
    }


def test_none_is_refused_where_it_could_be_taken_for_zero(command):
    status, _, messages = command("finetune", "--output", "out", "--dropout", "none")
    assert status == 1
    assert "--dropout takes a number" in messages


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("transcribe", [TranscribeOptions, RuntimeOptions, RenderOptions]),
        ("serve", [RuntimeOptions, Limits]),
        ("finetune", [Settings, Layout, Options]),
    ],
)
def test_every_field_is_declared_and_has_its_flag(name, kinds):
    parameters = typer.main.get_command(main.app).commands[name].params
    spellings = {spelling for parameter in parameters for spelling in parameter.opts}
    for kind in kinds:
        assert {field.name for field in dataclasses.fields(kind)} == declared(kind).keys()
        assert {flag(field) for field in declared(kind).keys() - {"data"}} <= spellings


def test_finetunes_flags_become_its_settings(monkeypatch, tmp_path):
    runs = []
    monkeypatch.setattr(main, "show_log", lambda: None)
    monkeypatch.setattr(finetune, "_run", lambda *arguments: runs.extend(arguments))
    words = ["finetune", str(tmp_path), "--model", "tiny", "--output", str(tmp_path / "out"), "--learning-rate", "1e-4"]
    CliRunner().invoke(main.app, [*words, "--spec-augment", "--tp", "2", "--no-fuse"], catch_exceptions=False)
    settings = Settings(data=tmp_path, model="tiny", output=tmp_path / "out", learning_rate=1e-4, spec_augment=True)
    assert [run[:3] for run in runs] == [(settings, Layout(tp=2), Options(fuse=False))]
