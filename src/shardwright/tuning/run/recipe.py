"""A run's settings, layout and options together: stored with the run, and taken up again by a resume."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shardwright.common.files import expand_home
from shardwright.common.options import declared, flag
from shardwright.common.validation import require_count
from shardwright.errors import OptionError
from shardwright.parallel.comm.devices import can_place, use_device
from shardwright.parallel.layout import Layout, Options, world_size
from shardwright.tuning.data.hub import is_hub_name
from shardwright.tuning.run import first_release
from shardwright.tuning.run.config_file import DECLARED, PARTS, read_config_file, setting_named
from shardwright.tuning.run.folder import RunFolder
from shardwright.tuning.run.record import FIXED, RunRecord, damaged
from shardwright.tuning.settings import Settings

logger = logging.getLogger(__name__)

# Each pair has two ways to say one thing. A flag of one kind puts a config file's keys of the other out of use.
_RIVALS = (({"steps"}, {"epochs"}), ({"resume"}, {"overwrite"}), ({"processes", "memory"}, set(declared(Layout))))


class Recipe(NamedTuple):
    """All that a run is asked to do. If it is `open`, its layout only counts processes, which each have `memory`."""

    settings: Settings
    layout: Layout
    options: Options
    open: bool = False
    memory: str | None = None

    def stored(self) -> dict[str, Any]:
        """Each part as JSON has it, under its flags' names, and with paths that hold from any working folder."""
        settings = dataclasses.asdict(self.settings)
        for name in ("output", "resume", "same_data", "overwrite", "processes", "memory"):
            del settings[name]
        for name in ("data", "eval_data"):
            settings[name] = [path.as_posix() if is_hub_name(path) else path for path in settings[name]]
        parts = {"settings": settings, "layout": vars(self.layout), "options": vars(self.options)}
        return json.loads(json.dumps(parts, default=os.path.abspath))

    def flat(self) -> dict[str, Any]:
        """The `stored` parts as one mapping, which is how a config file has them."""
        return {name: value for part in self.stored().values() for name, value in part.items()}


_PLAIN = Recipe(Settings(data=(), model="", output=Path()), Layout(), Options()).flat()
DEFAULTS = {name: value for name, value in _PLAIN.items() if name not in ("data", "model")}


def recipe_for(given: Mapping[str, Any], config: str | os.PathLike[str] | None = None) -> Recipe:
    """The recipe for the flags or keywords that were `given`, and for a config file's other settings."""
    given = {setting_named(name): _expanded(setting_named(name), value) for name, value in given.items()}
    filed = read_config_file(expand_home(config)) if config is not None else {}
    if "report_to" in given:  # It is the whole list, whatever a file or a resumed run says.
        given.setdefault("tensorboard", False)
    told = {name for name, value in given.items() if value}
    for pair in _RIVALS:
        for ours, theirs in (pair, pair[::-1]):
            if told & ours:
                filed = {name: value for name, value in filed.items() if name not in theirs}
    chosen = {}
    for name, value in (filed | given).items():
        if value is not None:
            chosen[name] = value
        elif name in DEFAULTS:
            chosen[name] = DEFAULTS[name]
    if "output" not in chosen:
        raise OptionError("finetune needs --output, the folder for the model.")
    chosen["output"] = DECLARED["output"].accept("--output", chosen["output"])
    return resolve(*({name: chosen[name] for name in chosen.keys() & declared(kind).keys()} for kind in PARTS))


def _expanded(name: str, value: object) -> object:
    """A keyword's value as its flag would have it: names in one string are a list, and `~` is the home folder."""
    option = DECLARED[name]
    if isinstance(value, str) and option.item is str and not (option.single or option.repeats):
        return [] if value == "none" else value.replace(",", " ").split()
    if name != "model" and option.item is not Path:
        return value
    if isinstance(value, list | tuple):
        return [_expanded(name, each) for each in value]
    if isinstance(value, str | os.PathLike):
        return str(expand_home(value)) if os.fspath(value).startswith("~") else os.fspath(value)
    return value


def resolve(settings: Mapping[str, Any], layout: Mapping[str, Any], options: Mapping[str, Any]) -> Recipe:
    """The recipe for the flags that were given. A resume takes the others from its run. It chooses the device."""
    folder = RunFolder(settings["output"])
    record = folder.read_record() if settings.get("resume") and not settings.get("overwrite") else None
    if settings.keys() & {"processes", "memory"}:
        return _for_processes(dict(settings), layout, options, record)
    if record is None:
        use_device(settings.get("device"))
        return Recipe(_settings(settings), Layout(**layout), Options(**options))
    known = known_settings(record, folder)
    try:
        was = Layout(**record.layout)
        Options(**record.options)
        _settings({"data": (), "output": folder.path} | known)
    except (TypeError, OptionError) as error:
        raise damaged(folder.record, str(error).rstrip(".")) from None
    use_device(settings.get("device", known.get("device")))
    if settings.keys() & {"steps", "epochs"}:
        known |= {"steps": None, "epochs": None}
    # Its parts suit one another, so another number of ranks starts from the defaults.
    keeps_layout = all(layout.get(axis) is None for axis in ("tp", "pp", "dp", "cp")) and can_place(world_size(was))
    keeps_layout |= all(layout.get(axis, 1) == getattr(was, axis) for axis in ("tp", "pp", "dp", "cp"))
    return Recipe(
        _settings(known | dict(settings)),
        Layout(**{**(record.layout if keeps_layout else {}), **layout}),
        Options(**{**record.options, **options}),
    )


def _for_processes(
    settings: dict[str, Any], layout: Mapping[str, Any], options: Mapping[str, Any], record: RunRecord | None
) -> Recipe:
    """A run that resumes on as many processes, and is told no memory, keeps its layout."""
    processes = settings.pop("processes", None)
    memory = settings.pop("memory", None)
    if processes is None:
        raise OptionError("--memory is what each process has. Add --processes.")
    require_count("--processes", processes)
    if layout:
        raise OptionError(f"With --processes the layout is chosen, so leave out {flag(min(layout))}.")
    recipe = resolve(settings, {}, options)
    if record and record.layout and world_size(recipe.layout) == processes and memory is None:
        return recipe
    return Recipe(recipe.settings, Layout(dp=processes), recipe.options, open=True, memory=memory)


def known_settings(record: RunRecord, folder: RunFolder) -> dict[str, Any]:
    """The settings that a run has followed, as far as they can be told."""
    if record.version == 1:
        return record.settings | first_release.unrecorded_settings(folder)
    # Version 2 took every .txt for plain text, and a run cannot turn to another task.
    texts = [str(path).lower().endswith(".txt") for path in record.settings.get("data", ())]
    if record.version == 2 and any(texts) and not record.audio:
        return record.settings | {"plain_text": True}
    if record.version == 2 and record.classifier:  # It took 0.25 and a|b for classes.
        return record.settings | {"labels_as_written": True}
    return record.settings


def _settings(flags: Mapping[str, Any]) -> Settings:
    for name, what in (("data", "DATA"), ("model", "--model")):
        if flags.get(name) is None:
            raise OptionError(f"finetune needs {what}. Only --resume can take it from the run, if that recorded it.")
    return Settings(**flags)


def compare(record: RunRecord, recipe: Recipe, folder: RunFolder) -> None:
    """Refuse a resume that changes what cannot change, and name every other change."""
    then = {name: DEFAULTS[name] for name in FIXED if name in DEFAULTS}
    then |= known_settings(record, folder) | record.layout | record.options
    now = recipe.flat()
    changed = [name for name in then if name in now and then[name] != now[name]]
    fixed = (*FIXED, "frozen_dtype") if "nf4" in (then.get("frozen_dtype"), now["frozen_dtype"]) else FIXED
    if name := next((name for name in changed if name in fixed), None):
        was = f"without {flag(name)}" if _is_off(then[name]) else f"with {flag(name)} {_shown(then[name])}"
        raise OptionError(
            f"The run in {folder.path} was started {was.removesuffix(' on')}, and must resume so. {start_anew(folder)}"
        )
    if record.version == 1:
        logger.warning(first_release.UNRECORDED)
    if changes := [f"{_name(name)} from {_shown(then[name])} to {_shown(now[name])}" for name in changed]:
        logger.info("This resume changes %s.", "; ".join(changes))


def start_anew(folder: RunFolder) -> str:
    """The advice for a run that cannot go on as asked."""
    return f"To start a new run from its result, give --model {folder.path} and another --output."


def _name(name: str) -> str:
    return "DATA" if name == "data" else flag(name)


def _is_off(value: object) -> bool:
    return value is None or value is False or value in ([], {})


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    if _is_off(value):
        return "its default"
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
