"""A program that was written for a release still runs. tests/cli/test_flags.py holds the flags to the same.

`stored/interface-VERSION.json` is what `python -m tests.test_interface` printed for that release.
"""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.quick
RELEASES = sorted((Path(__file__).parent / "stored").glob("interface-*.json"))
NO_DEFAULT = "required"
# docs/migrating.md has these.
CHANGED_DEFAULTS = {("shardwright.WhisperEngine.from_pretrained", "compile")}


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [f"{p.kind.name} {p.name} {NO_DEFAULT if p.default is p.empty else repr(p.default)}" for p in found]


def interface(modules):
    """Each public name's parameters, and a class's bases in place of `NAME.bases`."""
    found = {}
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = parameters(value)
            if inspect.isclass(value):
                fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
                members = sorted({*fields, *dir(value)} - set(dir(BaseException)) | {"__call__"} & set(vars(value)))
                public = [each for each in members if not each.startswith("_") or each == "__call__"]
                found |= {f"{path}.{each}": parameters(getattr(value, each, None)) for each in public}
                found |= {
                    f"{path} is a {base.__name__}": [] for base in value.__mro__[1:] if issubclass(base, Exception)
                }
    return found


def breaks(path, released, now):
    """How calls that fitted the `released` parameters would fail, or mean something else."""
    old, new = (
        {name: (kind, default) for kind, name, default in (p.split(" ", 2) for p in each)} for each in (released, now)
    )
    places = [[name for name, (kind, _) in each.items() if kind.startswith("POSITIONAL")] for each in (old, new)]
    if places[0] != places[1][: len(places[0])]:
        yield f"{path} takes {places[1]} by position"
    for name, (kind, default) in old.items():
        if kind.startswith("VAR"):
            if kind not in [each for each, _ in new.values()]:
                yield f"{path} has lost *{name}"
        elif name not in new:
            yield f"{path} has lost {name}"
        elif default not in (NO_DEFAULT, new[name][1]) and (path, name) not in CHANGED_DEFAULTS:
            yield f"{path} has another default for {name}"
    for name, (kind, default) in new.items():
        if name not in old and default == NO_DEFAULT and not kind.startswith("VAR"):
            yield f"{path} now needs {name}"


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_every_released_name_takes_the_calls_that_it_took(release):
    released, now = json.loads(release.read_text()), interface(["shardwright", "shardwright.faster_whisper"])
    assert len(released) > 100 and set(released) - set(now) == set()
    assert [each for path in released for each in breaks(path, released[path], now[path])] == []


if __name__ == "__main__":
    offered = [name for name in ("shardwright", "shardwright.faster_whisper") if importlib.util.find_spec(name)]
    print("{", ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in interface(offered).items()), "}", sep="\n")
