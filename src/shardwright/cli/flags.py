"""How every command gets its flags.

`flags_of` makes the flags of a class that declares its options, and any other flag is one `Flag`. `with_flags` hands a
command each of its groups as a dict of the flags that were given, parsed, so defaults live in the Python that is called
and a command can tell a given flag from a default:

    SHOUTING = FlagGroup("Shouting", *flags_of(Shouting).values(), Flag("json", ON, "Print JSON."))

    @with_flags(shouting=SHOUTING)
    def shout(text: Annotated[str, typer.Argument()], *, shouting: Given) -> None: ...

Each flag also has openai-whisper's spelling, hidden from the help: underscores, and True or False after a switch.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer
from typer.core import TyperCommand

from shardwright.common.files import expand_home
from shardwright.common.options import Option, declared, flag as dashed
from shardwright.errors import OptionError
from shardwright.speech.transcript.writers import escape_controls

Command: TypeAlias = Callable[..., None]
# Values by flag name, each of the type that its kind parses to.
Given: TypeAlias = dict[str, Any]

COMMON = "Common options"


@dataclass(frozen=True)
class Kind:
    """What a flag takes: its placeholder in the help (none for a switch), its description in errors, and its parser.

    A `repeatable` flag may be given several times, and its value is the list of all.
    """

    metavar: str
    expected: str
    parse: Callable[[str], object]
    negatable: bool = False
    repeatable: bool = False


def or_none(parse: Callable[[str], object], none: object = None) -> Callable[[str], object]:
    """Return a parser that also takes the word none."""
    return lambda text: none if text.strip().lower() == "none" else parse(text)


def list_of(parse: Callable[[str], object]) -> Callable[[str], object]:
    """Return a parser of items between commas or spaces."""
    return lambda text: [parse(item) for item in text.strip("[]() ").replace(",", " ").split()]


TEXT = Kind("TEXT", "text", str)
NAME = Kind("NAME", "a name", str.lower)
PATH = Kind("PATH", "a path", expand_home)
WHOLE = Kind("N", "a whole number", int)
WHOLE_OR_NONE = Kind("N", "a whole number", or_none(int))
NUMBER = Kind("X", "a number, such as 0.5", float)
NUMBER_OR_NONE = Kind("X|none", "a number, such as 0.5, or none", or_none(float))
TRUTH = Kind("True|False", "True or False", lambda text: {"true": True, "false": False}[text.lower()])
ON = Kind("", TRUTH.expected, TRUTH.parse)  # --name
SWITCH = Kind("", TRUTH.expected, TRUTH.parse, negatable=True)  # --name and --no-name


@dataclass(frozen=True)
class Flag:
    """One flag.

    Attributes:
        name: Its keyword in Python. The flag has dashes for the underscores.
        kind: What it takes.
        help: Without one, the flag is hidden.
        short: Another spelling, such as "-o".
        required: The command cannot run without it.
        envvar: An environment variable that counts as giving it.
    """

    name: str
    kind: Kind
    help: str = ""
    _: KW_ONLY
    short: str | None = None
    required: bool = False
    envvar: str | None = None


class FlagGroup:
    """Flags that share a heading in the help and reach a command together.

    Args:
        title: The heading. Groups with one title are listed as one.
        flags: The flags, in the order of the help. One replaces an earlier one of the same name.
        common: The names of those to list at the top of the help, and not with the group.
    """

    def __init__(self, title: str, *flags: Flag, common: Collection[str] = ()) -> None:
        self.title = title
        self.flags = {flag.name: flag for flag in flags}
        self.common = common


def flags_of(options: type, *, takes_none: bool = False, **kinds: Kind) -> dict[str, Flag]:
    """Return a flag for each option that a class declares.

    Args:
        options: The class.
        takes_none: Let an optional number be given as none, as openai-whisper does. Elsewhere none would mislead:
            `--dropout none` sounds like 0, and None is the model's own dropout.
        kinds: The kinds of the flags that take something other than their declarations imply.
    """
    return {
        name: Flag(name, kinds.get(name) or _kind(option, takes_none), _help(option))
        for name, option in declared(options).items()
    }


def _kind(option: Option, takes_none: bool) -> Kind:
    kinds: dict[type, Kind] = {bool: SWITCH, int: WHOLE, float: NUMBER, str: NAME if option.choices else TEXT}
    if takes_none and option.optional:
        kinds |= {int: WHOLE_OR_NONE, float: NUMBER_OR_NONE}
    kind = PATH if option.item is Path else kinds[option.item]
    if option.repeats:
        return replace(kind, repeatable=True)
    if not option.single:
        expected = f"a list such as {','.join(map(str, option.example or option.choices))}"
        parse = or_none(list_of(kind.parse), []) if option.choices else list_of(kind.parse)
        return Kind(f"{kind.metavar},...", expected, parse)
    if option.choices and kind is not SWITCH:
        return replace(kind, metavar="|".join(map(str, option.choices)))
    return kind


def _help(option: Option) -> str:
    if isinstance(option.default, bool):
        return f"{option.help} Default: {'on' if option.default else 'off'}."
    if isinstance(option.default, str | int | float):
        return f"{option.help} Default: {option.default}."
    return option.help


def with_flags(**groups: FlagGroup) -> Callable[[Command], Command]:
    """Fill each of a command's parameters named in `groups` with that group's given flags. The rest are typer's."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command, assigned=("__name__", "__doc__"))
        def run(**values: object) -> None:
            given = {keyword: _take(group, keyword, values) for keyword, group in groups.items()}
            command(**values, **given)

        own = inspect.signature(command, eval_str=True).parameters.values()
        arguments = [parameter for parameter in own if parameter.name not in groups]
        options = [parameter for keyword, group in groups.items() for parameter in _parameters(group, keyword)]
        # A signature is typer's only public way to declare options: its own classes change between releases.
        run.__signature__ = inspect.Signature([*arguments, *options])  # type: ignore[attr-defined]
        return run

    return decorate


class GroupedHelp(TyperCommand):
    """A command whose plain help has a section for each group. Typer's own does that only in boxes."""

    # The arguments' classes are click's or typer's private copies, depending on the release.
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse as typer does. Its errors quote arguments, such as a file's name that it took for a flag."""
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if hasattr(error, "message"):
                error.message = escape_controls(error.message)
            raise

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write the arguments, the common flags, and then each group."""
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], COMMON: []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                title = getattr(parameter, "rich_help_panel", None) or COMMON
                if parameter.param_type_name == "argument":
                    title = "Arguments"
                sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


def _keys(keyword: str, flag: Flag) -> tuple[str, str]:
    """What typer calls the values of a flag's two spellings."""
    return f"{keyword}_{flag.name}", f"{keyword}_{flag.name}_underscored"


def _parameters(group: FlagGroup, keyword: str) -> Iterator[inspect.Parameter]:
    for flag in group.flags.values():
        ours, theirs = _keys(keyword, flag)
        spelling = dashed(flag.name) + (f"/{dashed('no_' + flag.name)}" if flag.kind.negatable else "")
        option = typer.Option(
            *filter(None, (spelling, flag.short)),
            help=flag.help,
            hidden=not flag.help,
            metavar=flag.kind.metavar or None,
            envvar=flag.envvar,
            show_default=False,
            rich_help_panel=COMMON if flag.name in group.common else group.title,
        )
        text: Any = list[str] | None if flag.kind.repeatable else str | None
        yield _parameter(ours, Annotated[text if flag.kind.metavar else bool | None, option], flag)
        if "_" in flag.name and not flag.required:
            yield _parameter(theirs, Annotated[text, typer.Option(f"--{flag.name}", hidden=True)], flag)


def _parameter(key: str, annotation: object, flag: Flag) -> inspect.Parameter:
    default = inspect.Parameter.empty if flag.required else None
    return inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _take(group: FlagGroup, keyword: str, values: dict[str, object]) -> Mapping[str, object]:
    """Remove a group's flags from typer's `values`, and parse those that were given."""
    given: dict[str, Any] = {}
    for flag in group.flags.values():
        for key in _keys(keyword, flag):
            value = values.pop(key, None)
            if isinstance(value, list | tuple):
                for text in value:
                    given.setdefault(flag.name, []).append(_parse(flag, text))
            elif value is not None:
                given[flag.name] = _parse(flag, value) if isinstance(value, str) else value
    return given


def _parse(flag: Flag, text: str) -> object:
    try:
        return flag.kind.parse(text)
    except OptionError:
        raise
    except (ValueError, KeyError):
        if flag.kind.metavar:
            raise OptionError(f"{dashed(flag.name)} takes {flag.kind.expected}, not {text!r}.") from None
        raise OptionError(
            f"--{flag.name} takes {flag.kind.expected}, not {text!r}. {dashed(flag.name)} takes nothing."
        ) from None
