"""A run's settings as YAML: reading a user's file, and writing the one that repeats a run."""

from __future__ import annotations

import difflib
import glob
import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from shardwright.common.files import expand_home
from shardwright.common.options import Option, declared
from shardwright.common.text_files import open_text
from shardwright.errors import OptionError
from shardwright.parallel.layout import Layout, Options
from shardwright.store.hub import is_local
from shardwright.store.model_folder import CONFIG
from shardwright.store.names import full_model_name
from shardwright.tuning.data.hub import is_hub_name
from shardwright.tuning.settings import Settings

PARTS = (Settings, Layout, Options)
DECLARED = {name: option for kind in PARTS for name, option in declared(kind).items()}

_LONGEST = 2**23  # Characters. A list of 50,000 files fits.
_NULL = "tag:yaml.org,2002:null"
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number, such as 0.5"}
_HEADER = "# To repeat this run: shardwright finetune --config THIS_FILE --output NEW_FOLDER (checksum {:08x})\n"


def setting_named(key: str) -> str:
    """The setting that `key` names, as a flag or as a keyword."""
    name = key.strip().lstrip("-").replace("-", "_")
    if name in DECLARED:
        return name
    close = difflib.get_close_matches(name.lower(), DECLARED, n=1, cutoff=0.5)
    hint = f"Did you mean {close[0]!r}?" if close else "`shardwright finetune --help` lists them."
    raise OptionError(f"finetune has no setting {key!r}. {hint}")


def read_config_file(path: Path) -> dict[str, Any]:
    """The settings in a file, by name. Its relative paths start at its folder."""
    start = path.parent.resolve()
    settings: dict[str, Any] = {}
    for key, node in _entries(path):
        try:
            name = setting_named(_text("A key", key))
            if name in settings:
                raise OptionError(f"{name} is given twice. Keep one.")
            settings[name] = _value(name, node, start)
        except OptionError as error:
            raise OptionError(f"{path}, line {key.start_mark.line + 1}: {error}") from None
    return settings


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    """YAML's own types are not used: to it, 1e-4 is text, 010 is eight, and the code of Norwegian is False."""
    with open_text(path) as file:
        text = file.read(_LONGEST + 1)
    if len(text) > _LONGEST:
        raise OptionError(f"{path} is too long for a config file, which may have {_LONGEST:,} characters.")
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise OptionError(f"{path} is not valid YAML: {cause}") from None
    if not isinstance(root, yaml.MappingNode):
        raise OptionError(f"{path} must have a line for each setting, such as `batch_size: 16`.")
    return root.value


def _value(name: str, node: yaml.Node, start: Path) -> object:
    option = DECLARED[name]
    if node.tag == _NULL:
        return None
    if name == "borrow_language" and isinstance(node, yaml.MappingNode):
        return {_text(name, code): _text(name, lender) for code, lender in node.value}
    if name == "borrow_language":
        return dict(text.partition("=")[::2] for text in _items(name, node, divided=True))
    if name == "model":
        return _model(_text(name, node), start)
    if option.single:
        return option.accept(name, _parsed(name, option, _text(name, node), start))
    texts = _items(name, node, divided=not option.repeats)
    if option.item is Path:
        return [path for text in texts for path in _data_sets(text, start)]
    if option.choices and [text.lower() for text in texts] == ["none"]:
        return ()
    return option.accept(name, [_parsed(name, option, text, start) for text in texts])


def _text(name: str, node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode) or not node.value.strip():
        raise OptionError(f"{name} takes one plain value here. Put text with a colon or brackets in quotes.")
    return node.value


def _items(name: str, node: yaml.Node, divided: bool) -> list[str]:
    """The items of a list. One value is a list of one or, as after a flag, is `divided` at its commas."""
    if isinstance(node, yaml.SequenceNode):
        return [_text(name, item) for item in node.value]
    return re.findall(r"[^\s,]+", _text(name, node)) if divided else [_text(name, node)]


def _parsed(name: str, option: Option, text: str, start: Path) -> object:
    if option.item is Path:
        return _path(text, start)
    try:
        if option.item is bool:
            return yaml.SafeLoader.bool_values[text.lower()]
        return option.item(text.lower() if option.choices or name == "device" else text)
    except (KeyError, ValueError):
        raise OptionError(f"{name} takes {_EXPECTED[option.item]}, not {text!r}.") from None


def _path(text: str, start: Path) -> Path:
    return Path(os.path.normpath(start / expand_home(text)))


def _data_sets(text: str, start: Path) -> list[Path]:
    """A data set on the hub, a path, or those that a pattern matches, as a shell would give them."""
    if text == Path(text).as_posix() and is_hub_name(Path(text), start) and is_hub_name(Path(text)):
        return [Path(text)]
    path = _path(text, start)
    matches = [] if os.path.exists(path) else sorted(glob.glob(os.path.expanduser(text), root_dir=start))
    return [_path(match, start) for match in matches] or [path]


def _model(text: str, start: Path) -> str:
    """A folder's path, or else the hub name or the short name as it is. No folder is sought where the command runs."""
    name = full_model_name(text)
    is_folder = is_local(name) or os.path.isdir(start / name) or os.path.exists(start / text / CONFIG)
    return str(_path(text, start)) if is_folder else text


def config_text(settings: Mapping[str, Any]) -> str:
    """A config file for a run's folder. It starts with a checksum, by which `is_unedited` knows it."""
    body = yaml.safe_dump({"output": ".", **settings}, allow_unicode=True, sort_keys=False, width=2**16)
    return _HEADER.format(zlib.crc32(body.encode())) + body


def is_unedited(content: bytes) -> bool:
    """Whether a file is as `config_text` wrote it."""
    header, _, body = content.partition(b"\n")
    return header.endswith(f"(checksum {zlib.crc32(body):08x})".encode())
