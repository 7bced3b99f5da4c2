import ast
import graphlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import shardwright

SOURCE = Path(shardwright.__file__).parent
ROWS = [
    ["errors"],
    ["config", "trees", "padding", "languages", "processor_files", "weight_files"],
    ["data"],
    ["policy", "comm", "kernels", "speech"],
    ["layers"],
    ["families"],
    ["rewrite"],
    ["pipeline", "checkpoint", "checking"],
    ["derive"],
    ["training", "engine"],
    ["choosing"],
    ["jobs", "trainer", "server", "faster_whisper"],
    ["cli"],
]


def imports():
    """Each module's name within the package, and those of the package's modules that it imports."""
    files = {".".join(path.relative_to(SOURCE).with_suffix("").parts): path for path in SOURCE.rglob("*.py")}
    graph = {}
    for name, path in files.items():
        nodes = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)]
        named = {f"{node.module}{suffix}" for node in nodes for suffix in ("", *(f".{a.name}" for a in node.names))}
        graph[name] = {other for other in files if f"shardwright.{other}" in named}
    return {name: used for name, used in graph.items() if not name.startswith("__")}


def test_imports_run_one_way_with_no_cycle():
    row = {room: index for index, rooms in enumerate(ROWS) for room in rooms}
    for name, used in imports().items():
        room = name.partition(".")[0]
        for other in {other.partition(".")[0] for other in used} - {room}:
            assert row[other] < row[room], f"{name} imports {other}"
    graphlib.TopologicalSorter(imports()).prepare()


def test_no_pass_names_a_family():
    for room in ("rewrite", "layers", "pipeline", "training", "comm", "derive", "checking"):
        for path in (SOURCE / room).glob("*.py"):
            code = ast.unparse(ast.parse(path.read_bytes())).replace("openai/whisper-tiny", "")
            code = re.sub(r"BertForTokenClassification", "", code)  # Both are examples in error messages.
            assert not re.search(r"whisper|bert|gpt-?2|llama|\bt5", code, re.IGNORECASE), path


def test_every_public_name_and_method_has_a_docstring():
    for name in shardwright.__all__:
        value = getattr(shardwright, name)
        assert value.__doc__ and not value.__doc__.startswith(f"{name}("), name
        for member, function in inspect.getmembers(value, inspect.isroutine) if isinstance(value, type) else ():
            assert member.startswith("_") or function.__doc__, f"{name}.{member}"


def test_import_and_help_load_neither_torch_nor_transformers():
    code = """
import sys
from typer.testing import CliRunner
from shardwright.cli.main import app
for command in [[], *([c.callback.__name__] for c in app.registered_commands)]:
    assert CliRunner().invoke(app, [*command, "--help"]).exit_code == 0
assert not {"torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
